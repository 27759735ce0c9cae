// The first layer of the network kernel, on x and its Fourier features, forward and backward.
#pragma once

#include "network_block.cuh"

namespace mno::cuda {

template <class S>
struct Input {
  using B = Block<S>;
  using Values = typename B::Values;

  B& b;

  MNO_DEVICE Index first() const { return (b.item.group * b.net.points + b.point) * b.net.dim; }

  // Rows past the end of a tile repeat its last point; the head gives them no gradient.
  MNO_DEVICE const float* coordinates(int row) const {
    return b.net.x + first() + Index{lesser(row, b.count - 1)} * b.net.dim;
  }

  // Feature dim + f is a sine for f < frequency_count, and a cosine after that. One more quarter
  // turn gives its derivative.
  MNO_DEVICE const float* frequency(int f) const {
    return b.net.frequencies +
           Index{f < b.net.frequency_count ? f : f - b.net.frequency_count} * b.net.dim;
  }
  MNO_DEVICE float wave(const float* x, int f, int quarters) const {
    const float* cycles = frequency(f);
    float turns = 0;
    MNO_UNROLL_BY(1) for (int i = 0; i < b.net.dim; ++i) turns += cycles[i] * x[i];
    return ScalarMath::sine(turns, quarters + (f >= b.net.frequency_count));
  }

  // Writes `columns` features from `from` on, with zeros as far as a product may read.
  MNO_DEVICE void write_features(typename B::Activations to, int from, int columns) const {
    const int dim = b.net.dim;
    if (!S::kNarrowHead && !b.net.frequency_count) {  // a branch's long rows
      return B::template stage<S::kPoints>(to, b.net.x + first() + from, dim, b.count, columns);
    }
    const unsigned thread = opaque(thread_index());
    const int row = thread % S::kPoints, end = round_up(columns, kDepthStep);
    const float* x = coordinates(row);
    const auto feature = [&](int c) {
      return c >= columns ? 0.0f : from + c < dim ? x[from + c] : wave(x, from + c - dim, 0);
    };
    constexpr int kStride = 2 * S::kThreads / S::kPoints;
    MNO_UNROLL_BY(1) for (int c = thread / S::kPoints * 2; c < end; c += kStride) {
      S::Math::write(to.at(0, row, c), feature(c), feature(c + 1));
    }
  }

  // Adds a narrow first layer's weights times x to z.
  MNO_DEVICE void narrow_forward(Values& z) const {
    MNO_UNROLL_BY(1) for (int d = 0; d < b.net.dim; ++d) {
      float weights[Values::kColumns], x[Values::kRows];
      z.columns_of(b.vector(b.input_vector(d)), weights);
      MNO_UNROLL for (int i = 0; i < Values::kRows; ++i) x[i] = coordinates(z.row(i))[d];
      z.each([&](int i, int j) { z.v[i][j] += x[i] * weights[j]; });
    }
  }

  MNO_DEVICE void narrow_backward(const Values& delta) const {
    MNO_UNROLL_BY(1) for (int d = 0; d < b.net.dim; ++d) {
      float x[Values::kRows];
      MNO_UNROLL for (int i = 0; i < Values::kRows; ++i) x[i] = coordinates(delta.row(i))[d];
      b.add_column_sums(b.input_vector(d), delta, [&](int i) { return x[i]; });
    }
  }

  // From the gradient of `columns` features, from `from` on.
  MNO_DEVICE void write_x_gradient(const Values& g, int from, int columns) const {
    const unsigned thread = opaque(thread_index());
    const Network& net = b.net;
    const int dim = net.dim;
    float* to = net.x_gradient + b.item.row_split * net.groups * net.points * dim + first();
    if (!net.frequency_count) {
      g.each([&](int i, int j) {
        store_if((g.row(i) < b.count) & (g.column(j) < columns),
                 to + Index{g.row(i)} * dim + from + g.column(j), g.v[i][j]);
      });
      return;
    }
    barrier();
    g.store(b.tile(1));
    barrier();
    const int row = thread % S::kPoints;
    if (row >= b.count) return;
    MNO_UNROLL_BY(1)
    for (int i = thread / S::kPoints; i < dim; i += S::kThreads / S::kPoints) {
      float total = from ? to[Index{row} * dim + i] : 0.0f;
      MNO_UNROLL_BY(1) for (int c = 0; c < columns; ++c) {
        const Pair pair = S::Math::read(b.tile(1).at(0, row, c & ~1));
        const int f = from + c - dim;
        const float slope =
            f < 0 ? from + c == i : 6.28318531f * frequency(f)[i] * wave(coordinates(row), f, 1);
        total += slope * (c % 2 ? pair.v[1] : pair.v[0]);
      }
      to[Index{row} * dim + i] = total;
    }
  }
};

}  // namespace mno::cuda
