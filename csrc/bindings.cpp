// The operators of python/mno_ext/ops/native.py, which documents their arguments.
#include <limits>

#include "arguments.h"
#include "network.h"
#include "sample_stage.h"

namespace mno {
namespace {

using Tensor = const py::object&;

Activation activation(int code) {
  require(code >= 0 && code <= static_cast<int>(Activation::kTanh), "unknown activation");
  return static_cast<Activation>(code);
}

// The sample stage.

Branch branch(Call& call, const Tensors& tensors, Tensor features, const Tensors* gradients,
              int code) {
  const Shape shape = Call::shape(tensors.at(0), 3, "a branch's input");
  const Index rows = shape[0] * shape[1];
  require(!gradients || gradients->size() == tensors.size(), "one gradient for each tensor");
  Branch b{shape[2]};
  if (tensors.size() > 1) {
    std::vector<Layer>& layers =
        call.layers(tensors, 1, gradients ? gradients->data() + 1 : nullptr, shape[2]);
    require(layers.size() > 1, "a branch needs a hidden layer");
    b.rank = layers.back().outputs;
    Network& net = b.network;
    net = {1, b.rank,           rows,
           1, layers[0].inputs, call.floats(tensors[0], shape, "a branch's input")};
    net.depth = static_cast<int>(layers.size()) - 1;
    net.layers = layers.data();
    net.activation = activation(code);
    net.head = layers.back();
    net.clip = std::numeric_limits<float>::infinity();
    if (gradients) {
      net.x_gradient = call.optional((*gradients)[0], shape, "the input's gradient");
      b.feature_gradient = call.allocate(b.rank * rows);
    }
  } else if (gradients) {
    b.feature_gradient = call.floats((*gradients)[0], shape, "the features' gradient");
  }
  b.features = call.floats(features, {b.rank, rows}, "features");
  return b;
}

// Returns the number of non-zeros.
Index read_plan(Call& call, Tensor plan, SampleStage& s) {
  const Index ranks[] = {s.left.rank, s.right.rank, s.rank};
  const Index size = Call::shape(plan, 1, "plan")[0];
  const Index words = size - 6 - ranks[0] - ranks[1] - ranks[2], count = words / 12;
  require(words > 0 && words % 12 == 0, "the sparse plan was made for other ranks");
  const auto* next =
      call.pointer<const std::uint32_t>(plan, "int32", {size}, "plan") + 3 + 3 * count;
  for (int axis = 0; axis < 3; ++axis) {
    const auto rank = [&](int a) { return static_cast<std::uint32_t>(ranks[a]); };
    s.axes[axis] = {next,
                    reinterpret_cast<const SparseAxis::Entry*>(next + ranks[axis] + 1),
                    rank(axis),
                    rank(axis == 0 ? 1 : 0),
                    rank(axis == 2 ? 1 : 2),
                    static_cast<std::uint32_t>(count)};
    next += ranks[axis] + 1 + 3 * count;
  }
  return count;
}

struct SampleGradients {
  py::object head, theta;
  Tensors alpha, u;
};

void run_samples(const py::tuple& context, const Tensors& alpha, const Tensors& u, Tensor head,
                 Tensor theta, Tensor plan, int code, const Tensors& kept,
                 const SampleGradients* gradients) {
  Call call(context);
  const Shape left = Call::shape(alpha.at(0), 3, "alpha"), right = Call::shape(u.at(0), 3, "u");
  const Shape folded = Call::shape(head, 2, "head");
  require(left[0] == right[0], "alpha and u must have equally many groups");
  SampleStage s{left[0], left[1], right[1]};
  s.left = branch(call, alpha, kept.at(1), gradients ? &gradients->alpha : nullptr, code);
  s.right = branch(call, u, kept.at(2), gradients ? &gradients->u : nullptr, code);
  s.rank = folded[0];
  s.size = folded[1];
  s.sparse = !plan.is_none();
  s.head = call.floats(head, folded, "head");
  s.coefficients = call.floats(kept.at(0), {s.groups, s.tasks, s.inputs, s.size}, "coefficients");
  s.z = call.floats(kept.at(3), {s.groups * s.tasks * s.inputs * s.rank}, "contracted");
  const Shape shape =
      s.sparse ? Shape{read_plan(call, plan, s)} : Shape{s.left.rank, s.right.rank, s.rank};
  if (!s.sparse || !theta.is_none()) s.theta = call.floats(theta, shape, "theta");
  if (gradients) {
    s.head_gradient = call.floats(gradients->head, folded, "the head's gradient");
    if (s.theta) s.theta_gradient = call.floats(gradients->theta, shape, "theta's gradient");
  }
  py::gil_scoped_release release;
  gradients ? sample_backward(s, call) : sample_forward(s, call);
}

void samples(const py::tuple& context, const Tensors& alpha, const Tensors& u, Tensor head,
             Tensor theta, Tensor plan, int code, const Tensors& outputs) {
  run_samples(context, alpha, u, head, theta, plan, code, outputs, nullptr);
}

void samples_backward(const py::tuple& context, const Tensors& alpha, const Tensors& u, Tensor head,
                      Tensor theta, Tensor plan, int code, const Tensors& kept, Tensor of_head,
                      Tensor of_theta, const Tensors& of_alpha, const Tensors& of_u) {
  const SampleGradients gradients{of_head, of_theta, of_alpha, of_u};
  run_samples(context, alpha, u, head, theta, plan, code, kept, &gradients);
}

// The point stage. One of `y`, `upstream` and `target` is given.

void points(const py::tuple& context, Tensor x, Tensor coefficients, const Tensors& layers,
            Tensor frequencies, Tensor table, Tensor mask, int code, float clip, Tensor y,
            Tensor upstream, Tensor target, Tensor loss, Tensor of_target,
            const Tensors& gradients) {
  Call call(context);
  const Shape where = Call::shape(x, 3, "x"), rows = Call::shape(coefficients, 4, "coefficients");
  Network net{where[0], rows[1], where[1], static_cast<int>(rows[2]), static_cast<int>(where[2])};
  net.x = call.floats(x, where, "x");
  if (!frequencies.is_none()) {
    net.frequency_count = static_cast<int>(Call::shape(frequencies, 2, "frequencies")[0]);
    net.frequencies = call.floats(frequencies, {net.frequency_count, net.dim}, "frequencies");
  }
  net.backward = !gradients.empty();
  require(!net.backward || gradients.size() == layers.size() + 2, "one gradient for each tensor");
  std::vector<Layer>& hidden = call.layers(layers, 0, net.backward ? gradients.data() + 2 : nullptr,
                                           net.dim + Index{2} * net.frequency_count);
  net.depth = static_cast<int>(hidden.size());
  net.layers = hidden.data();
  net.activation = activation(code);

  const Index width = net.head.inputs = hidden.back().outputs;
  const Shape head{net.groups, net.samples, net.channels, width + 1};
  const float* values = call.floats(coefficients, head, "coefficients");
  net.head.values = {values, values + width, width + 1, width + 1};
  if (net.backward) {
    float* gradient = call.floats(gradients[1], head, "the coefficients' gradient");
    net.head.gradient = {gradient, gradient + width, width + 1, width + 1};
    net.x_gradient = call.optional(gradients[0], where, "the gradient of x");
  }

  require(clip > 0, "clip must be positive");
  net.clip = clip;
  if (!table.is_none()) net.channel_table = call.floats(table, {4, net.channels}, "table");
  if (!mask.is_none()) {
    net.mask =
        call.pointer<std::uint8_t>(mask, "bool", {net.groups, net.samples, net.points}, "mask");
  }
  const Shape output{net.groups, net.samples, net.points, net.channels};
  if (!target.is_none()) {
    net.target = call.floats(target, output, "target");
    net.loss = call.floats(loss, {}, "loss");
    net.target_gradient = call.optional(of_target, output, "the target's gradient");
  } else if (net.backward) {
    net.upstream = call.floats(upstream, output, "the output's gradient");
  } else {
    net.y = call.floats(y, output, "y");
  }
  py::gil_scoped_release release;
  run_networks({net}, call);
}

void matmul(const py::tuple& context, Tensor a, Tensor b, Tensor c) {
  Call call(context);
  const Shape shape = Call::shape(c, 4, "the product");
  const Index outer = shape[0], inner = shape[1], rows = shape[2], columns = shape[3];
  const Index depth = Call::shape(a, 4, "a")[3], area = rows * columns;
  const std::vector<Product> products{
      {rows, columns, depth, call.matrices(a, {outer, inner, rows, depth}, "a"),
       call.matrices(b, {outer, inner, depth, columns}, "b"),
       Matrices<float>{call.floats(c, shape, "the product"), columns, 1, inner * area, area}, outer,
       inner}};
  py::gil_scoped_release release;
  backend::run(products, call);
}

}  // namespace

// Adds what only this back end has.
void bind_backend(py::module_& module);

}  // namespace mno

PYBIND11_MODULE(MNO_MODULE, module) {
  module.def("samples", mno::samples);
  module.def("samples_backward", mno::samples_backward);
  module.def("points", mno::points);
  module.def("matmul", mno::matmul);
  module.def("fits", [](int width, int depth, int precision, int device) {
    return mno::backend::fits(width, depth, mno::precision_of(precision), device);
  });
  mno::bind_backend(module);
}
