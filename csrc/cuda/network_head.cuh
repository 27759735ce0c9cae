// The head of the network kernel: product with the coefficients, clip, loss and their gradients.
#pragma once

#include "network_block.cuh"

namespace mno::cuda {

// One row of the head, at the tile's points.
struct OutputRow {
  const Network& net;
  Channel channel;
  Index first;  // of the mask
  int c;

  // `row` counts within the group, where the host has checked that it fits 32 bits.
  MNO_DEVICE OutputRow(const Network& net, Index group, unsigned row, Index point)
      : OutputRow(net, group, net.channels == 1 ? row : row / net.channels, row, point) {}
  MNO_DEVICE OutputRow(const Network& net, Index group, unsigned sample, unsigned row, Index point)
      : net(net),
        channel(net, row - sample * net.channels),
        first((group * net.samples + sample) * net.points + point),
        c(row - sample * net.channels) {}

  MNO_DEVICE Index at(int j) const { return (first + j) * net.channels + c; }
  MNO_DEVICE bool counts(int j) const { return !net.mask || net.mask[first + j]; }
  MNO_DEVICE const float* given(int j) const {
    return (net.target ? net.target : net.upstream) + at(j);
  }

  // Clips, then writes or compares the output at point j. Returns the gradient of `raw`.
  MNO_DEVICE float finish(int j, float raw, float norm, float& squares) const {
    const Activated<float> y = channel(raw);
    const bool counted = counts(j);
    if (net.y) {
      net.y[at(j)] = counted ? y.value : 0.0f;
      return 0;
    }
    float gradient = !counted ? 0.0f : net.target ? y.value - *given(j) : *given(j);
    if (net.target) {
      squares += gradient * gradient;
      gradient *= 2 * norm;
      if (net.target_gradient) net.target_gradient[at(j)] = -gradient;
    }
    return y.slope == 0 ? 0.0f : gradient * y.slope;
  }
};

// A few rows for each group: dot products with the activations, straight from the registers.
template <class S>
struct NarrowHead {
  using Values = typename Block<S>::Values;
  static constexpr int kPoints = S::kPoints, kWidth = S::kWidth;

  Block<S>& b;

  MNO_DEVICE int rows() const { return b.net.rows(); }
  MNO_DEVICE float* dots(int r, int warp_column) const {
    return b.floats(b.layout.head) + (r * (S::kWarpColumns + 2) + warp_column) * kPoints;
  }
  MNO_DEVICE float* gradients(int r) const { return dots(r, S::kWarpColumns); }
  MNO_DEVICE float* bias_sums(int r) const { return dots(r, S::kWarpColumns + 1); }

  MNO_DEVICE void begin_item() const {
    const Linear<const float> head = b.net.head.values.from_row(b.item.group * rows());
    barrier();
    MNO_UNROLL_BY(1) for (int i = thread_index(); i < rows() * kWidth; i += S::kThreads) {
      const int r = i / kWidth, column = i % kWidth;
      b.vector(b.head_vector(r))[column] =
          column < b.net.head.inputs ? head.weight[r * head.pitch + column] : 0.0f;
    }
    MNO_UNROLL_BY(1) for (int i = thread_index(); i < rows() * kPoints; i += S::kThreads) {
      bias_sums(i / kPoints)[i % kPoints] = 0;
    }
    barrier();
  }

  // Replaces the activations h by their gradient.
  MNO_DEVICE void apply(Values& h, float norm, float& squares) const {
    MNO_UNROLL_BY(1) for (int r = 0; r < rows(); ++r) {
      float weights[Values::kColumns];
      h.columns_of(b.vector(b.head_vector(r)), weights);
      h.row_sums(weights, [&](int row, float sum) { dots(r, b.warp_column())[row] = sum; });
    }
    barrier();
    MNO_UNROLL_BY(1) for (int i = thread_index(); i < rows() * kPoints; i += S::kThreads) {
      const int r = i / kPoints, j = i % kPoints;
      float gradient = 0;
      if (j < b.count) {
        const OutputRow row(b.net, b.item.group, r, b.point);
        float raw = *b.net.head.values.from_row(b.item.group * rows() + r).bias;
        MNO_UNROLL for (int w = 0; w < S::kWarpColumns; ++w) raw += dots(r, w)[j];
        gradient = row.finish(j, raw, norm, squares);
      }
      gradients(r)[j] = gradient;
      bias_sums(r)[j] += gradient;
    }
    barrier();
    if (!b.net.backward) return;
    Values of_h = b.zeros();
    MNO_UNROLL_BY(1) for (int r = 0; r < rows(); ++r) {
      float weights[Values::kColumns], g[Values::kRows];
      h.columns_of(b.vector(b.head_vector(r)), weights);
      MNO_UNROLL for (int i = 0; i < Values::kRows; ++i) g[i] = gradients(r)[h.row(i)];
      b.add_column_sums(b.head_vector(r), h, [&](int i) { return g[i]; });
      h.each([&](int i, int j) { of_h.v[i][j] += g[i] * weights[j]; });
    }
    h = of_h;
  }

  MNO_DEVICE void end_item() const {
    if (!b.net.backward) return;
    const Linear<float> to = b.net.head.part(b.item.point_split).from_row(b.item.group * rows());
    barrier();
    MNO_UNROLL_BY(1) for (int i = thread_index(); i < rows() * kWidth; i += S::kThreads) {
      const int r = i / kWidth, column = i % kWidth;
      const float sum = b.take_sum(b.head_vector(r), column);
      if (column < b.net.head.inputs) to.weight[r * to.pitch + column] = sum;
    }
    MNO_UNROLL_BY(1) for (int r = warp_index(); r < rows(); r += S::kWarps) {
      float sum = 0;
      for (int j = lane_index(); j < kPoints; j += kWarp) sum += bias_sums(r)[j];
      sum = warp_sum(sum);
      if (lane_index() == 0) to.bias[r * to.bias_pitch] = sum;
    }
  }
};

// Many rows for each group: tile products, kWidth rows at a time.
template <class S>
struct MatrixHead {
  using Values = typename Block<S>::Values;

  Block<S>& b;

  MNO_DEVICE void begin_item() const {}
  MNO_DEVICE void end_item() const {}

  // Replaces the activations h by their gradient.
  MNO_DEVICE void apply(Values& h, float norm, float& squares) const {
    const Network& net = b.net;
    const auto activations = b.tile(0), gradients = b.tile(net.backward ? net.depth : 0);
    const bool add = b.point > b.item.point_begin;
    barrier();
    h.store(activations);
    h = b.zeros();
    MNO_UNROLL_BY(1) for (Index row = b.item.row_begin; row < b.item.row_end; row += S::kWidth) {
      const Index first = b.item.group * net.rows() + row;
      const int rows = lesser<Index>(b.item.row_end - row, S::kWidth);
      const Linear<const float> head = net.head.values.from_row(first);
      const typename Block<S>::Weights weights{head.weight, head.pitch, rows, net.head.inputs};

      // The biases and targets travel to L1 during the product.
      static_assert(S::kThreads >= S::kWidth);
      if (const int r = thread_index(); r < rows) {
        const OutputRow output(net, b.item.group, row + r, b.point);
        prefetch(head.bias + r * head.bias_pitch);
        if (!net.y) prefetch(output.given(0)), prefetch(output.given(b.count - 1));
      }
      Values y = b.zeros();
      b.template apply<Along::kDepth>(y, activations, weights);
      y.each_column([&](int r, float (&column)[Values::kRows]) {
        const OutputRow output(net, b.item.group, row + r, b.point);
        const float bias = load_if(r < rows, head.bias + r * head.bias_pitch);
        MNO_UNROLL for (int i = 0; i < Values::kRows; ++i) {
          const bool inside = r < rows && y.row(i) < b.count;
          column[i] = inside ? output.finish(y.row(i), column[i] + bias, norm, squares) : 0;
        }
      });
      if (!net.backward) continue;

      const Linear<float> to = net.head.part(b.item.point_split).from_row(first);
      y.column_sums([](int) { return 1.0f; },
                    [&](int r, float sum) {
                      if (r < rows)
                        to.bias[r * to.bias_pitch] = add ? to.bias[r * to.bias_pitch] + sum : sum;
                    });
      y.store(gradients);
      b.template apply<Along::kOuter>(h, gradients, weights);
      b.weight_gradient(gradients, activations, to.weight, to.pitch, rows, net.head.inputs, add);
    }
  }
};

}  // namespace mno::cuda
