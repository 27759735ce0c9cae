// Products of a matrix and one vector. A tile would fill a single lane with one sample.
#pragma once

#include "../pointwise.h"
#include "vector.h"

namespace mno::cpu::MNO_ISA {

// out[j] += sum_k weights[k] rows[k * columns + j], for kRows rows, in the order of a tile product.
template <int kRows>
MNO_INLINE void add_row_block(const float* weights, const float* rows, Index columns, float* out) {
  Vector left[kRows];
  MNO_UNROLL for (int k = 0; k < kRows; ++k) left[k] = splat(weights[k]);
  const auto add = [&](Index j, int count) __attribute__((always_inline)) {
    Vector sum = load(out + j, count);
    MNO_UNROLL for (int k = 0; k < kRows; ++k) sum += left[k] * load(rows + k * columns + j, count);
    store(out + j, sum, count);
  };
  Index j = 0;
  for (; j + kLanes <= columns; j += kLanes) add(j, kLanes);
  if (j < columns) add(j, columns - j);
}

inline void add_rows(const float* weights, const float* rows, Index count, Index columns,
                     float* out) {
  Index k = 0;
  for (; k + 4 <= count; k += 4) add_row_block<4>(weights + k, rows + k * columns, columns, out);
  for (; k < count; ++k) add_row_block<1>(weights + k, rows + k * columns, columns, out);
}

MNO_INLINE Vector activated(Vector z, Activation activation) {
  if (activation == Activation::kRelu) return activate<Activation::kRelu, VectorMath>(z).value;
  if (activation == Activation::kGelu) return activate<Activation::kGelu, VectorMath>(z).value;
  if (activation == Activation::kSilu) return activate<Activation::kSilu, VectorMath>(z).value;
  return activate<Activation::kTanh, VectorMath>(z).value;
}

inline void apply_layer(const Layer& layer, const float* in, const Activation* activation,
                        float* out) {
  const Index inputs = layer.inputs;
  for (int row = 0; row < layer.outputs; row += kLanes) {
    const int high = lesser(layer.outputs - row, kLanes);
    const float* weights = layer.values.weight + row * inputs;
    Vector sums[kLanes] = {};
    const auto add = [&](Index j, int count, int rows) __attribute__((always_inline)) {
      const Vector right = load(in + j, count);
      MNO_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (i < rows) sums[i] += load(weights + i * inputs + j, count) * right;
      }
    };
    Index j = 0;
    for (; high == kLanes && j + kLanes <= inputs; j += kLanes) add(j, kLanes, kLanes);
    for (; j < inputs; j += kLanes) add(j, lesser<Index>(inputs - j, kLanes), high);
    const Vector z = lane_sums(sums) + load(layer.values.bias + row, high);
    store(out + row, activation ? activated(z, *activation) : z, high);
  }
}

}  // namespace mno::cpu::MNO_ISA
