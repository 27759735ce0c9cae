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

// A layer's inputs, with those that have ever been other than zero first. A gradient whose columns
// are kept in this order needs a product only as wide as those. This is a view of scratch memory.
class InputOrder {
 public:
  static Index scratch_size(Index inputs) { return round_up(2 * inputs + 1, kMostLanes); }

  InputOrder(int inputs, int* scratch)
      : inputs_(inputs), seen_(*scratch), order_(scratch + 1), place_(order_ + inputs) {}

  void start() const {
    seen_ = 0;
    for (int i = 0; i < inputs_; ++i) order_[i] = place_[i] = i;
  }

  // The inputs seen so far, or with `all` the others too. Columns that change places are still
  // zero.
  Subset see(Subset live, bool all) const {
    for (Index i = 0; i < live.count; ++i) {
      const int input = live[i], from = place_[input];
      if (from < seen_) continue;
      order_[from] = order_[seen_];
      place_[order_[from]] = from;
      order_[seen_] = input;
      place_[input] = seen_++;
    }
    return {all ? inputs_ : seen_, order_};
  }

  // Puts a gradient's columns back. `spare` has room for a row.
  void undo(const Linear<float>& gradient, Index rows, float* spare) const {
    for (Index row = 0; row < rows; ++row) {
      float* weight = gradient.weight + row * gradient.pitch;
      __builtin_memcpy(spare, weight, sizeof(float) * inputs_);
      for (int i = 0; i < inputs_; ++i) weight[i] = spare[place_[i]];
    }
  }

 private:
  const int inputs_;
  int& seen_;
  int *const order_, *const place_;  // the input in each column, and the column of each input
};

// For a hidden layer at one tile. Column i of the gradient is that of inputs[i].
inline void layer_gradient(const Linear<float>& to, const float* delta, int rows, Subset live_rows,
                           const float* input, Subset inputs, int points, bool add, float* panel) {
  row_sums(delta, rows, points, nullptr, to.bias, to.bias_pitch, add);
  for (Index i = 0; inputs.count <= kNarrow && i < inputs.count; ++i) {
    row_sums(delta, rows, points, input + inputs[i] * kTile, to.weight + i, to.pitch, add);
  }
  for (Index i = 0; inputs.count > kNarrow && i < inputs.count; i += kTile) {
    const int columns = lesser<Index>(inputs.count - i, kTile);
    if (inputs.list) {
      transpose(input, kTile, {columns, inputs.list + i}, points, panel);
    } else {
      transpose(input + i * kTile, kTile, columns, points, panel);
    }
    multiply({add ? live_rows : Subset(rows), points, columns, delta, kTile, 1, panel, kTile,
              to.weight + i, to.pitch, add ? Store::kAdd : Store::kSet});
  }
}

}  // namespace mno::cpu::MNO_ISA
