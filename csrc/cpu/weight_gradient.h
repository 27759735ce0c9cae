// The gradients of a network's weights: delta (outputs, points) times the transpose of the input
// (inputs, points), and for the bias the row sums of delta. The padding of delta must be zero.
#pragma once

#include "tile.h"

namespace mno::cpu::MNO_ISA {

// Up to this many rows or columns, a gradient is cheaper as dot products along the points than as
// a transpose and a product.
constexpr int kNarrow = 4;

// For some rows of a head at one tile. Its other rows share the transposed input in `panels`.
inline void head_gradient(const Linear<float>& to, const float* delta, Index rows,
                          const float* input, int inputs, int points, bool add, float* panels,
                          bool already_transposed) {
  row_sums(delta, rows, points, nullptr, to.bias, to.bias_pitch, add);
  for (Index r = 0; rows <= kNarrow && r < rows; ++r) {
    row_sums(input, inputs, points, delta + r * kTile, to.weight + r * to.pitch, 1, add);
  }
  for (Index i = 0; rows > kNarrow && i < inputs; i += kTile) {
    const int columns = lesser<Index>(inputs - i, kTile);
    float* panel = panels + i * kTile;
    if (!already_transposed) transpose(input + i * kTile, kTile, columns, points, panel);
    multiply({rows, points, columns, delta, kTile, 1, panel, kTile, to.weight + i, to.pitch,
              add ? Store::kAdd : Store::kSet});
  }
}

// For a hidden layer at one tile.
inline void layer_gradient(const Linear<float>& to, const float* delta, int rows,
                           const float* input, int inputs, int points, bool add, float* panel) {
  row_sums(delta, rows, points, nullptr, to.bias, to.bias_pitch, add);
  for (Index i = 0; inputs <= kNarrow && i < inputs; ++i) {
    row_sums(delta, rows, points, input + i * kTile, to.weight + i, to.pitch, add);
  }
  for (Index i = 0; inputs > kNarrow && i < inputs; i += kTile) {
    const int columns = lesser<Index>(inputs - i, kTile);
    transpose(input + i * kTile, kTile, columns, points, panel);
    multiply({rows, points, columns, delta, kTile, 1, panel, kTile, to.weight + i, to.pitch,
              add ? Store::kAdd : Store::kSet});
  }
}

}  // namespace mno::cpu::MNO_ISA
