// What only the CPU module has.
#include "../arguments.h"
#include "runtime.h"
#include "soap.h"
#include "spectral.h"

namespace mno {
namespace {

// The state of G tensors of one shape: Adam's moments (G, ...), then for each axis a factor and a
// basis (G, size, size), or None twice. Then whether its new bases are found here.
using Stack = std::tuple<py::object, py::object, Tensors, Tensors, bool>;

Index entries(const Shape& shape, std::size_t begin, std::size_t end) {
  Index count = 1;
  for (std::size_t axis = begin; axis < end; ++axis) count *= shape[axis];
  return count;
}

// The parameters come stack after stack, each with a gradient and a subspace or None. One with
// the shape of a whole stack stands for all its rows.
void soap(const py::tuple& context, const std::vector<Stack>& stacks, const Tensors& parameters,
          const Tensors& gradients, const Tensors& subspaces, double rate, double beta1,
          double beta2, double eps, Index number, double factor_share, double damping, float shrink,
          bool refresh) {
  Call call(context);
  std::vector<cpu::SoapTensor> tensors;
  std::size_t i = 0;
  for (const auto& [mean, square, factors, bases, small] : stacks) {
    require(factors.size() == bases.size(), "one basis for each factor");
    const Shape stacked = Call::shape(mean, factors.size() + 1, "a mean");
    const std::size_t axes = stacked.size();
    const Index count = stacked[0], size = entries(stacked, 1, axes);
    float* means = call.floats(mean, stacked, "a mean");
    float* squares = call.floats(square, stacked, "a mean square");
    std::vector<cpu::Turn> turns;
    for (std::size_t axis = 1; axis < axes; ++axis) {
      if (factors[axis - 1].is_none()) continue;
      const Index n = stacked[axis];
      turns.push_back({entries(stacked, 1, axis), n, n, entries(stacked, axis + 1, axes),
                       call.floats(bases[axis - 1], {count, n, n}, "a basis"),
                       call.floats(factors[axis - 1], {count, n, n}, "a factor")});
    }
    for (Index g = 0; g < count; ++i) {
      const bool whole = py::len(parameters.at(i).attr(Names::get().shape)) == axes;
      require(!whole || g == 0, "a stacked parameter needs a stack of its own");
      Shape shape(stacked.begin() + !whole, stacked.end());
      std::vector<cpu::Turn> subspace;
      if (!subspaces.at(i).is_none()) {
        require(shape.size() == 2 && !whole, "only a matrix can have a subspace");
        const Index rank = std::exchange(shape[1], Call::shape(subspaces[i], 2, "a subspace")[0]);
        subspace.push_back({shape[0], shape[1], rank, 1,
                            call.floats(subspaces[i], {shape[1], rank}, "a subspace"), nullptr});
      }
      float* values = call.floats(parameters[i], shape, "a parameter");
      const float* gradient = call.floats(gradients.at(i), shape, "a gradient");
      const Index own = entries(shape, whole, shape.size());
      for (Index row = 0; row < (whole ? count : 1); ++row, ++g) {
        cpu::SoapTensor t{own,
                          size,
                          values + row * own,
                          gradient + row * own,
                          means + g * size,
                          squares + g * size,
                          subspace,
                          axes > 2 ? shrink : 1,
                          refresh && small};
        for (cpu::Turn turn : turns) {
          turn.matrix += g * turn.to * turn.to;
          turn.factor += g * turn.to * turn.to;
          t.turns.push_back(turn);
        }
        tensors.push_back(std::move(t));
      }
    }
  }
  require(i == parameters.size(), "one row of a stack for each parameter");
  py::gil_scoped_release release;
  cpu::soap(std::move(tensors), {rate, beta1, beta2, eps, number, factor_share, damping}, call);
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

void bind_backend(pybind11::module_& module) {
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
