// What one thread block of the network kernel holds, and the operations that its passes share.
#pragma once

#include "../pointwise.h"
#include "network_shape.cuh"

namespace mno::cuda {

template <class S>
struct Block {
  using Math = typename S::Math;
  static constexpr int kWidth = S::kWidth, kPoints = S::kPoints, kThreads = S::kThreads;
  using Activations = Tile<Math, kWidth>;  // [point][feature]
  using Values = Fragment<Math, S::kWarpPoints, S::kWarpWidth>;
  using Gradient = Fragment<Math, S::kGradientHeight, S::kGradientWidth, Along::kOuter>;

  const DeviceJob& job;
  const Network& net;
  const Layout& layout;
  const float* staged = nullptr;  // the corner of what the transient panel holds

  // The tile in hand.
  Item item{};
  Index point = 0;
  int count = 0;

  MNO_DEVICE Block(const DeviceJob& job, const Layout& layout)
      : job(job), net(job.network), layout(layout) {}

  static MNO_DEVICE unsigned warp() { return opaque(warp_index()); }
  static MNO_DEVICE int warp_row() { return warp() / S::kWarpColumns; }
  static MNO_DEVICE int warp_column() { return warp() % S::kWarpColumns; }
  static MNO_DEVICE Values zeros() {
    return {warp_row() * S::kWarpPoints, warp_column() * S::kWarpWidth};
  }
  static MNO_DEVICE Activations tile(int i) {
    return Activations(shared_memory() + i * S::kTileBytes);
  }
  static MNO_DEVICE float* floats(int offset) {
    return reinterpret_cast<float*>(shared_memory() + offset);
  }

  MNO_DEVICE bool narrow_input() const { return S::kNarrowInput && job.narrow_input; }

  // The layout's vectors, and a sum for the gradient of each from each row of warps.
  MNO_DEVICE int input_vector(int i) const { return net.depth + i; }
  MNO_DEVICE int head_vector(int r) const { return net.depth + kNarrow + r; }
  MNO_DEVICE float* vector(int i) const { return floats(layout.vectors) + i * kWidth; }
  MNO_DEVICE float* sums(int i) const { return floats(layout.sums) + i * S::kWarpRows * kWidth; }

  template <class Weight>
  MNO_DEVICE void add_column_sums(int i, const Values& values, Weight weight) const {
    float* own = sums(i) + warp_row() * kWidth;
    values.column_sums(weight, [&](int column, float sum) { own[column] += sum; });
  }

  MNO_DEVICE float take_sum(int i, int column) const {
    float total = 0;
    MNO_UNROLL for (int w = 0; w < S::kWarpRows; ++w) {
      total += sums(i)[w * kWidth + column];
      sums(i)[w * kWidth + column] = 0;
    }
    return total;
  }

  template <int kRows, int kColumns>
  static MNO_DEVICE void stage(Tile<Math, kColumns> panel, const float* from, Index pitch, int rows,
                               int columns) {
    panel.template fill<kRows, kThreads>(padded(from, rows, columns, pitch));
  }

  // A block of weights: at most kWidth rows and columns of a layer or of the head.
  struct Weights {
    const float* corner;
    Index pitch;
    int rows, columns;
    int panel = -1;  // which resident panel holds it, if any
  };

  MNO_DEVICE Weights weights(int l, int first_input = 0) const {
    const Layer& layer = job.layers[l];
    return {layer.values.weight + first_input, layer.values.pitch, layer.outputs,
            lesser(layer.inputs - first_input, kWidth), layout.resident ? l - 1 : -1};
  }

  MNO_DEVICE char* resident_panel(int i) const {
    return shared_memory() + layout.panels + i * S::kPanelBytes;
  }

  // Adds `input` times the transposed weights, or with Along::kOuter, times the weights. The
  // block must have finished writing `input`, though it need not have met at a barrier since.
  template <Along kAlong>
  MNO_DEVICE void apply(Values& to, Activations input, const Weights& w) {
    constexpr bool kForward = kAlong == Along::kDepth;
    constexpr int kStep = S::kPanelDepth, kRows = kForward ? kWidth : kStep;
    using Panel = Tile<Math, kForward ? kStep : kWidth>;
    const int depth = kForward ? w.columns : w.rows;
    const Panel panel(w.panel < 0 ? shared_memory() + layout.transient_panel
                                  : resident_panel(w.panel));
    if constexpr (S::kWholeLayers) {
      if (w.panel < 0 && staged != w.corner) {
        barrier();
        stage<kRows>(panel, staged = w.corner, w.pitch, w.rows, w.columns);
      }
      barrier();  // the input and the panel are complete
      to.template multiply<kAlong>(input, panel, depth);
    } else {
      // Each panel travels from global memory while the one before it is multiplied.
      MNO_UNROLL_BY(1) for (int k = 0;; k += kStep) {
        const int rows = w.rows - (kForward ? 0 : k), columns = w.columns - (kForward ? k : 0);
        typename Panel::template Batch<kRows, kThreads> next;
        next.fetch(padded(w.corner + (kForward ? k : k * w.pitch), rows, columns, w.pitch));
        if (k > 0)
          to.template multiply<kAlong>(input, panel, lesser(depth - k + kStep, kStep), k - kStep);
        if (k >= depth) break;
        barrier();
        next.store(panel);
        barrier();
      }
    }
  }

  // The blocks of a kWidth x kWidth weight gradient, counted along its rows.
  static constexpr int kGradientColumns = kWidth / S::kGradientWidth;
  static MNO_DEVICE Gradient gradient_block(int i) {
    return {i / kGradientColumns * S::kGradientHeight, i % kGradientColumns * S::kGradientWidth};
  }

  // The transpose of `delta` times `input`, summed over the tile before it reaches `to`.
  static MNO_DEVICE void weight_gradient(Activations delta, Activations input, float* to,
                                         Index pitch, int rows, int columns, bool add) {
    const int blocks = (rows + S::kGradientHeight - 1) / S::kGradientHeight * kGradientColumns;
    MNO_UNROLL_BY(1) for (int i = warp(); i < blocks; i += S::kWarps) {
      Gradient g = gradient_block(i);
      if (g.left >= columns) continue;
      g.template multiply<Along::kOuter>(delta, input, kPoints);
      g.write(to, pitch, rows, columns, add);
    }
  }

  // Replaces pre-activations by activations.
  MNO_DEVICE void activate(Values& values, Values& slopes) const {
    if (net.activation == Activation::kRelu) {
      activate_as<Activation::kRelu>(values, slopes);
    } else if (net.activation == Activation::kGelu) {
      activate_as<Activation::kGelu>(values, slopes);
    } else if (net.activation == Activation::kSilu) {
      activate_as<Activation::kSilu>(values, slopes);
    } else {
      activate_as<Activation::kTanh>(values, slopes);
    }
  }

  template <Activation kActivation>
  static MNO_DEVICE void activate_as(Values& values, Values& slopes) {
    values.each([&](int i, int j) {
      const Activated<float> result = mno::activate<kActivation, ScalarMath>(values.v[i][j]);
      values.v[i][j] = result.value;
      slopes.v[i][j] = result.slope;
    });
  }
};

}  // namespace mno::cuda
