// Reads the optimiser's tensors.
#pragma once

#include "arguments.h"
#include "soap.h"

namespace mno {

// The state of G tensors of one shape: Adam's moments (G, ...), then for each axis a factor and a
// basis (G, size, size), or None twice. Then whether the CPU finds its new bases.
using Stack = std::tuple<py::object, py::object, Tensors, Tensors, bool>;

// The parameters come stack after stack, each with a gradient and a subspace or None. One with
// the shape of a whole stack stands for all its rows.
inline std::vector<SoapParameter> soap_parameters(Call& call, const std::vector<Stack>& stacks,
                                                  const Tensors& parameters,
                                                  const Tensors& gradients,
                                                  const Tensors& subspaces) {
  const auto entries = [](const Shape& shape, std::size_t begin, std::size_t end) {
    Index count = 1;
    for (std::size_t axis = begin; axis < end; ++axis) count *= shape[axis];
    return count;
  };
  std::vector<SoapParameter> found;
  for (const auto& [mean, square, factors, bases, small] : stacks) {
    require(factors.size() == bases.size(), "one basis for each factor");
    const Shape stacked = Call::shape(mean, factors.size() + 1, "a mean");
    const std::size_t axes = stacked.size();
    const Index count = stacked[0];
    SoapParameter all{count, 0, entries(stacked, 1, axes)};
    all.mean = call.floats(mean, stacked, "a mean");
    all.square = call.floats(square, stacked, "a mean square");
    all.decays = axes > 2, all.small = small;
    for (std::size_t axis = 1; axis < axes; ++axis) {
      if (factors[axis - 1].is_none()) continue;
      const Index n = stacked[axis];
      all.turns.push_back({entries(stacked, 1, axis), n, n, entries(stacked, axis + 1, axes),
                           call.floats(bases[axis - 1], {count, n, n}, "a basis"),
                           call.floats(factors[axis - 1], {count, n, n}, "a factor")});
    }
    for (Index row = 0; row < count; row += found.back().count) {
      const std::size_t i = found.size();
      const bool whole = py::len(parameters.at(i).attr(Names::get().shape)) == axes;
      require(!whole || row == 0, "a stacked parameter needs a stack of its own");
      SoapParameter& p = found.emplace_back(whole ? all : all.slice(row));
      Shape shape(stacked.begin() + !whole, stacked.end());
      if (!subspaces.at(i).is_none()) {
        require(shape.size() == 2 && !whole, "only a matrix can have a subspace");
        const Index rank = std::exchange(shape[1], Call::shape(subspaces[i], 2, "a subspace")[0]);
        float* basis = call.floats(subspaces[i], {shape[1], rank}, "a subspace");
        p.turns.insert(p.turns.begin(), {shape[0], shape[1], rank, 1, basis, nullptr});
      }
      p.size = entries(shape, whole, shape.size());
      p.values = call.floats(parameters[i], shape, "a parameter");
      p.gradient = call.floats(gradients.at(i), shape, "a gradient");
    }
  }
  require(found.size() == parameters.size(), "one row of a stack for each parameter");
  return found;
}

}  // namespace mno
