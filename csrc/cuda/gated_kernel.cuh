// The block that a spectral layer runs at every point. The weights stay in shared memory, and their
// gradients in registers. The backward pass computes p and q again, so they are never stored.
#pragma once

#include "../pointwise.h"
#include "spectral.h"
#include "tile.cuh"

namespace mno::cuda {

// An item is one split of one sample's tiles. The weights' gradients have a part for each block,
// and the shifts' have one for each split and row of warps.
struct GatedParameters {
  GatedBlock call;
  int blocks, splits;
};

// For at most `kWidth` channels and hidden units. The warps stand in two rows, 16 columns apart.
template <class Math, int kWidth>
class Gated {
 public:
  static constexpr int kWarpRows = 2, kThreads = kWarpRows * kWidth / 16 * kWarp;
  // With these the backward pass fits 99 KB of shared memory at width 32, and 163 KB at width 64.
  static constexpr int kPoints = 2048 / kWidth;

  static MNO_INLINE constexpr int bytes(bool backward) {
    return kMatrices * Rows::bytes(kWidth) + (backward ? 6 : 3) * Rows::bytes(kPoints);
  }

  template <bool kBackward>
  static MNO_DEVICE void run(const GatedParameters& parameters) {
    const GatedBlock& s = parameters.call;
    load_weights(s);
    Gradient of_weights[kMatrices] = {gradient(), gradient(), gradient(), gradient(), gradient()};
    const Index splits = parameters.splits, tiles = ceil_div(s.points, kPoints);
    for (Index item = block_index(); item < s.samples * splits; item += parameters.blocks) {
      const Index sample = item / splits, split = item % splits;
      Values of_shifts[2] = {values(), values()};
      for (Index tile = split; tile < tiles; tile += splits) {
        const Place place{s, sample * s.channels * s.points + tile * kPoints,
                          static_cast<int>(lesser<Index>(s.points - tile * kPoints, kPoints))};
        place.stage(points(kH), s.h), place.stage(points(kG), s.g);
        if (kBackward) place.stage(points(kUpstream), s.upstream, s.more_upstream);
        barrier();
        Values p = side(s, sample, 0), q = side(s, sample, 1);
        if constexpr (kBackward) {
          backward(place, p, q, of_weights, of_shifts);
        } else {
          forward(place, p, q);
        }
      }
      if constexpr (kBackward) {
        const Index part = split * kWarpRows + warp_index() % kWarpRows;
        MNO_UNROLL for (int i = 0; i < 2; ++i) {
          float* to = s.shift_gradient + ((part * s.samples + sample) * 2 + i) * s.hidden;
          of_shifts[i].column_sums([](int) { return 1.0f; },
                                   [&](int column, float sum) {
                                     if (column < s.hidden) to[column] = sum;
                                   });
        }
      }
    }
    if constexpr (kBackward) {
      const Index area = s.channels * s.hidden;
      MNO_UNROLL for (int i = 0; i < kDown; ++i) {
        of_weights[i].write(s.up_gradient + block_index() * 4 * area + quarter(s, i),
                            2 * s.channels, s.hidden, s.channels, false);
      }
      of_weights[kDown].write(s.down_gradient + block_index() * area, s.hidden, s.channels,
                              s.hidden, false);
    }
  }

 private:
  using Rows = Tile<Math, kWidth>;
  using Values = Fragment<Math, kPoints / kWarpRows, 16>;  // points x features
  using Gradient = Fragment<Math, kWidth / kWarpRows, 16, Along::kOuter>;

  // The quarters of `up` are numbered 2 (0 for p, 1 for q) + (0 for h, 1 for g).
  static constexpr int kDown = 4, kMatrices = 5;
  enum { kH, kG, kGated, kUpstream, kOfP, kOfQ };

  static MNO_DEVICE Rows weights(int i) { return Rows(shared_memory() + i * Rows::bytes(kWidth)); }
  static MNO_DEVICE Rows points(int i) {
    return Rows(shared_memory() + kMatrices * Rows::bytes(kWidth) + i * Rows::bytes(kPoints));
  }
  static MNO_DEVICE Values values() {
    return {warp_index() % kWarpRows * (kPoints / kWarpRows), warp_index() / kWarpRows * 16};
  }
  static MNO_DEVICE Gradient gradient() {
    return {warp_index() % kWarpRows * (kWidth / kWarpRows), warp_index() / kWarpRows * 16};
  }
  // Knowing that a product takes one step, nvcc holds operands for the next one, and spills.
  static MNO_DEVICE int depth() { return opaque(kWidth); }
  static MNO_DEVICE int quarter(const GatedBlock& s, int i) {
    return (i / 2 * 2 * s.hidden + i % 2) * s.channels;
  }

  // Where a tile lies in the fields.
  struct Place {
    const GatedBlock& s;
    Index start;
    int count;

    MNO_DEVICE bool holds(int point, int channel) const {
      return (point < count) & (channel < s.channels);
    }
    MNO_DEVICE Index at(int point, int channel) const { return start + channel * s.points + point; }

    // An entry of the sum of some fields, with zeros for padding and for a null field.
    template <class... Fields>
    MNO_DEVICE float read(int point, int channel, Fields... fields) const {
      return (load_if(holds(point, channel) & (fields != nullptr), fields + at(point, channel)) +
              ...);
    }
    template <class... Fields>
    MNO_DEVICE void stage(Rows tile, Fields... fields) const {
      tile.template fill<kPoints, kThreads, true>(
          [&](int point, int channel) { return read(point, channel, fields...); });
    }
    // The residuals come from global memory, since the tiles may hold them rounded.
    template <class... Fields>
    MNO_DEVICE void write(float* to, Values sum, Fields... residuals) const {
      const int top = opaque(sum.row(0)), left = opaque(sum.column(0));
      const auto channel = [&](int j) { return left + spread<Math::kColumnRun, 4>(0, j); };
      if constexpr (sizeof...(Fields) > 0) {
        Values::each(
            [&](int i, int j) { sum.v[i][j] += read(top + 8 * i, channel(j), residuals...); });
      }
      Values::each([&](int i, int j) {
        store_if(holds(top + 8 * i, channel(j)), to + at(top + 8 * i, channel(j)), sum.v[i][j]);
      });
    }
  };

  static MNO_DEVICE void load_weights(const GatedBlock& s) {
    MNO_UNROLL_BY(1) for (int i = 0; i < kMatrices; ++i) {
      const bool up = i < kDown;
      const float* from = up ? s.up + quarter(s, i) : s.down;
      const int rows = up ? s.hidden : s.channels, columns = up ? s.channels : s.hidden;
      const int pitch = up ? 2 * columns : columns;
      weights(i).template fill<kWidth, kThreads>(padded(from, rows, columns, pitch));
    }
  }

  // p for 0, and q for 1.
  static MNO_DEVICE Values side(const GatedBlock& s, Index sample, int which) {
    Values sum = values();
    const float* shifts = s.shifts + (2 * sample + which) * s.hidden;
    Values::each([&](int i, int j) {
      sum.v[i][j] = i ? sum.v[0][j] : load_if(sum.column(j) < s.hidden, shifts + sum.column(j));
    });
    MNO_UNROLL_BY(1) for (int input = kH; input <= kG; ++input) {
      sum.template multiply<Along::kDepth>(points(input), weights(2 * which + input), depth());
    }
    return sum;
  }

  static MNO_DEVICE Activated<float> gate_of(float p) {
    return activate<Activation::kTanh, ScalarMath>(p);
  }

  static MNO_DEVICE void forward(const Place& place, const Values& p, Values& q) {
    Values::each([&](int i, int j) { q.v[i][j] *= gate_of(p.v[i][j]).value; });
    q.store(points(kGated));
    barrier();
    Values sum = values();
    sum.template multiply<Along::kDepth>(points(kGated), weights(kDown), depth());
    place.write(place.s.out, sum, place.s.h);
  }

  // The upstream gradient is zero at the padding's points, so they add to no sum.
  static MNO_DEVICE void backward(const Place& place, Values& p, Values& q,
                                  Gradient (&of_weights)[kMatrices], Values (&of_shifts)[2]) {
    const GatedBlock& s = place.s;
    Values gated = values();
    gated.template multiply<Along::kOuter>(points(kUpstream), weights(kDown), depth());
    // p and q become their gradients, and the gradient in `gated` becomes the value.
    Values::each([&](int i, int j) {
      const Activated<float> gate = gate_of(p.v[i][j]);
      const float of_gated = gated.v[i][j];
      gated.v[i][j] = gate.value * q.v[i][j];
      of_shifts[0].v[i][j] += p.v[i][j] = of_gated * q.v[i][j] * gate.slope;
      of_shifts[1].v[i][j] += q.v[i][j] = of_gated * gate.value;
    });
    gated.store(points(kGated)), p.store(points(kOfP)), q.store(points(kOfQ));
    barrier();
    MNO_UNROLL for (int i = 0; i < kDown; ++i) {
      of_weights[i].template multiply<Along::kOuter>(points(kOfP + i / 2), points(kH + i % 2),
                                                     kPoints);
    }
    of_weights[kDown].template multiply<Along::kOuter>(points(kUpstream), points(kGated), kPoints);
    const auto pull_back = [](int input) {
      Values sum = values();
      MNO_UNROLL_BY(1) for (int i = 0; i < 2; ++i) {
        sum.template multiply<Along::kOuter>(points(kOfP + i), weights(2 * i + input), depth());
      }
      return sum;
    };
    place.write(s.out, pull_back(kH), s.upstream, s.more_upstream);
    place.write(s.g_gradient, pull_back(kG));
    barrier();
  }
};

template <class Math, int kWidth, bool kBackward>
MNO_KERNEL((Gated<Math, kWidth>::kThreads), 64 / kWidth)
void gated_kernel(MNO_PARAMETERS GatedParameters parameters) {
  Gated<Math, kWidth>::template run<kBackward>(parameters);
}

}  // namespace mno::cuda
