// What only the CUDA module has.
#include "../soap_arguments.h"
#include "launchers.h"
#include "soap.h"
#include "spectral.h"

namespace mno {
namespace {

// Complex numbers are read eight bytes at a time.
float* complex_numbers(Call& call, const py::object& tensor, const Shape& shape, const char* name) {
  float* data = call.floats(tensor, shape, name);
  require(reinterpret_cast<std::uintptr_t>(data) % 8 == 0, "complex numbers must be aligned");
  return data;
}

// For the backward pass, `backward` is [kept modes, the gradients of the tasks and multipliers].
void multiply_modes(const py::tuple& context, const py::object& tasks,
                    const py::object& multipliers, const py::object& modes, Index points,
                    Index length, const py::object& out, const Tensors& backward) {
  Call call(context);
  const Shape weights = Call::shape(tasks, 2, "tasks");
  const Index entries = Call::shape(modes, 3, "the modes")[1];
  const Shape parts{weights[1], entries, 2}, each{weights[0], entries, 2};
  require(points > 0 && length > 0, "the grid is empty");
  cuda::Multiplication s{weights[0], weights[1], entries, points, length};
  s.tasks = call.floats(tasks, weights, "tasks");
  s.multipliers = complex_numbers(call, multipliers, parts, "multipliers");
  s.modes = complex_numbers(call, modes, each, "the modes");
  s.out = complex_numbers(call, out, each, "the result");
  if (!backward.empty()) {
    s.kept = complex_numbers(call, backward.at(0), each, "the kept modes");
    s.task_gradient = call.floats(backward.at(1), weights, "the tasks' gradient");
    s.multiplier_gradient = complex_numbers(call, backward.at(2), parts, "their gradient");
  }
  py::gil_scoped_release release;
  cuda::run(s, call);
}

// `inputs` is [h, g, shifts, up, down], and `results` is [the new h]. For the backward pass, the
// one or two tensors in `upstream` add up to its gradient, and `results` gets those of `inputs`.
void gated_block(const py::tuple& context, const Tensors& inputs, const Tensors& upstream,
                 const Tensors& results) {
  Call call(context);
  const Shape field = Call::shape(inputs.at(0), 3, "h");
  const Index channels = field[1], hidden = Call::shape(inputs.at(4), 2, "down")[1];
  const Shape shifts{field[0], 2 * hidden}, up{2 * hidden, 2 * channels}, down{channels, hidden};
  cuda::GatedBlock s{field[0], field[2], static_cast<int>(channels), static_cast<int>(hidden)};
  s.h = call.floats(inputs[0], field, "h");
  s.g = call.floats(inputs[1], field, "g");
  s.shifts = call.floats(inputs[2], shifts, "shifts");
  s.up = call.floats(inputs[3], up, "up");
  s.down = call.floats(inputs[4], down, "down");
  s.out = call.floats(results.at(0), field, "the result");
  if (!upstream.empty()) {
    s.upstream = call.floats(upstream[0], field, "the result's gradient");
    if (upstream.size() > 1) s.more_upstream = call.floats(upstream[1], field, "a gradient");
    s.g_gradient = call.floats(results.at(1), field, "the gradient of g");
    s.shift_gradient = call.floats(results.at(2), shifts, "the shifts' gradient");
    s.up_gradient = call.floats(results.at(3), up, "the gradient of up");
    s.down_gradient = call.floats(results.at(4), down, "the gradient of down");
  }
  py::gil_scoped_release release;
  cuda::run(s, call);
}

// `rate` is a number or a tensor of one, and `clock` holds the number of earlier steps.
void soap_in_rounds(const py::tuple& context, const std::vector<Stack>& stacks,
                    const Tensors& parameters, const Tensors& gradients, const Tensors& subspaces,
                    const py::object& rate, double beta1, double beta2, float eps,
                    const py::object& clock, float factor_share, float damping, float decay,
                    bool refresh) {
  Call call(context);
  const auto found = soap_parameters(call, stacks, parameters, gradients, subspaces);
  const bool is_number = py::isinstance<py::float_>(rate);
  const cuda::SoapStep step{call.pointer<int>(clock, "int32", {}, "the clock"),
                            is_number ? nullptr : call.floats(rate, {}, "the rate"),
                            is_number ? rate.cast<float>() : 0,
                            eps,
                            float(1 - beta1),
                            float(1 - beta2),
                            decay,
                            factor_share,
                            damping,
                            refresh};
  py::gil_scoped_release release;
  cuda::run(found, step, call);
}

}  // namespace

void bind_backend(pybind11::module_& module) {
  module.def("problem", cuda::problem);
  module.def("multiply_modes", multiply_modes);
  module.def("gated_block", gated_block);
  module.def("soap_in_rounds", soap_in_rounds);
  module.def("block_fits", [](int width, int precision, int device) {
    return cuda::block_fits(width, precision_of(precision), device);
  });
}

}  // namespace mno
