// What only the CPU module has.
#include "../soap_arguments.h"
#include "runtime.h"
#include "soap.h"
#include "spectral.h"

namespace mno {
namespace {

void soap(const py::tuple& context, const std::vector<Stack>& stacks, const Tensors& parameters,
          const Tensors& gradients, const Tensors& subspaces, double rate, double beta1,
          double beta2, double eps, Index number, double factor_share, double damping, float shrink,
          bool refresh) {
  Call call(context);
  std::vector<SoapParameter> slices;
  for (const SoapParameter& p : soap_parameters(call, stacks, parameters, gradients, subspaces)) {
    for (Index i = 0; i < p.count; ++i) slices.push_back(p.slice(i));
  }
  py::gil_scoped_release release;
  cpu::soap(std::move(slices),
            {rate, beta1, beta2, eps, number, factor_share, damping, shrink, refresh}, call);
}

// The tensors of `spectral_layers` after h, or their gradients.
template <class Float>
cpu::SpectralWeights<Float> spectral_weights(Call& call, const Tensors& t, const Shape& grid,
                                             const cpu::SpectralStack& s) {
  const Index channels = s.channels, hidden = s.hidden;
  Shape modes{s.layers, s.rank};
  modes.insert(modes.end(), grid.begin(), grid.end() - 1);
  modes.insert(modes.end(), {grid.back() / 2 + 1, 2, channels});
  return {call.floats(t.at(0), {s.samples, s.layers, s.rank}, "tasks"),
          call.floats(t.at(1), modes, "multipliers"),
          call.floats(t.at(2), {s.samples, s.layers, 2 * hidden}, "shifts"),
          call.floats(t.at(3), {s.layers, 2 * hidden, 2 * channels}, "up"),
          call.floats(t.at(4), {s.layers, channels, hidden}, "down")};
}

// With `gradients` this is the backward pass, from the result's gradient to that of h.
void spectral(const py::tuple& context, const py::object& in, const Tensors& weights,
              const py::object& kept, const py::object& out, const Tensors& gradients) {
  Call call(context);
  const Shape field = Call::shape(in, greater<std::size_t>(py::len(in.attr("shape")), 3), "h");
  const Shape grid(field.begin() + 1, field.end() - 1);
  const Shape tasks = Call::shape(weights.at(0), 3, "tasks");
  const Index hidden = Call::shape(weights.at(4), 3, "down")[2];
  require(greater(field.back(), hidden) <= INT_MAX / 2, "too many channels");
  cpu::SpectralStack s{field[0], tasks[1], tasks[2], static_cast<int>(field.back()),
                       static_cast<int>(hidden)};
  s.in = call.floats(in, field, "h");
  s.out = call.floats(out, field, "the result");
  s.weights = spectral_weights<const float>(call, weights, grid, s);
  const cpu::OwnedFourierPlan plan(grid);
  s.plan = plan;
  s.kept = call.optional(kept, {s.layers, s.samples, s.kept_size()}, "what is kept");
  s.backward = !gradients.empty();
  require(s.kept || !s.backward, "the forward pass kept nothing for a backward pass");
  if (s.backward) s.gradients = spectral_weights<float>(call, gradients, grid, s);
  py::gil_scoped_release release;
  cpu::run(s, call);
}

}  // namespace

void bind_one_sample(pybind11::module_& module);

void bind_backend(pybind11::module_& module) {
  bind_one_sample(module);
  module.def("configure", [](std::uintptr_t parallel_for, const std::string& isa) {
    cpu::configure(reinterpret_cast<cpu::ParallelFor>(parallel_for), isa);
  });
  module.def("soap", soap);
  module.def("spectral", spectral);
  module.def("isa", [] { return cpu::kernels().name; });
  module.def("available_isas", [] {
    std::vector<std::string> names;
    for (const cpu::Kernels* set : cpu::available()) names.emplace_back(set->name);
    return names;
  });
  // The operations done; timing this call gives the processor's FMA peak.
  module.def("peak", [](Index rounds, Index threads) {
    const cpu::Kernels& kernels = cpu::kernels();
    cpu::parallel(threads, [&](Index) { kernels.peak(rounds); });
    return kernels.peak(1) * rounds * threads;
  });
}

}  // namespace mno
