// The sparse triple sum and its gradients. Samples lie across the lanes and the non-zeros are
// streamed, in the order of the axis that a pass keeps, so every sum is a gather.
#pragma once

#include "tile.h"

namespace mno::cpu::MNO_ISA {

// The samples that the sparse kernel takes at a time. Its reads are random, so fewer would keep
// more of the factors in L1, but would pay more often to decode each non-zero.
constexpr int kSparseVectors = 4, kSparseTile = kSparseVectors * kLanes;

// For each index i of `axis`, out[i] = the sum over its non-zeros of value * first * second, with a
// tile of samples across the lanes. `own` is the factor on this axis, for the values' gradient,
// which is kept in the order of this axis. With kScalarFirst, `first` has one float for each
// vector.
template <bool kValueGradient, bool kScalarFirst>
void gather(const SparseSum& sum, const SparseAxis plan, const float* first, const float* second,
            const float* own, float* out, int count, float* value_gradient) {
  const Index pitch = sum.samples();
  const float* values = sum.values;
  Vector dots[kLanes] = {};
  Index e = 0;
  const auto add_dots = [&](Index start, int lanes) {
    store(value_gradient + start, load(value_gradient + start, lanes) + lane_sums(dots), lanes);
  };
  for (Index i = 0; i < plan.rank; ++i, out += pitch) {
    Vector total[kSparseVectors] = {}, weight[kSparseVectors];
    MNO_UNROLL for (int v = 0; v < kSparseVectors; ++v) {
      __builtin_prefetch(out + v * kLanes, 1);
      weight[v] = kValueGradient ? load(own + i * kSparseTile + v * kLanes) : Vector{};
    }
    for (const Index end = plan.begin(i + 1); e < end; ++e) {
      const SparseAxis::Entry entry = plan.entry(e);
      const float* a = first + Index{entry.first} * (kScalarFirst ? kSparseVectors : kSparseTile);
      const float* b = second + Index{entry.second} * kSparseTile;
      const float value = values ? values[entry.value] : 1.0f;
      Vector dot{};
      MNO_UNROLL for (int v = 0; v < kSparseVectors; ++v) {
        const Vector pair =
            (kScalarFirst ? splat(a[v]) : load(a + v * kLanes)) * load(b + v * kLanes);
        total[v] += value * pair;
        dot += pair * weight[v];
      }
      if constexpr (kValueGradient) {
        dots[e % kLanes] = dot;
        if (e % kLanes == kLanes - 1) add_dots(e + 1 - kLanes, kLanes);
      }
    }
    MNO_UNROLL for (int v = 0; v < kSparseVectors; ++v) {
      if (v * kLanes < count) store(out + v * kLanes, total[v], lesser(count - v * kLanes, kLanes));
    }
  }
  if (kValueGradient && e % kLanes) add_dots(e - e % kLanes, e % kLanes);
}

// tile[i][j] = features[i][row(j)], and zero past `count`.
template <class Row>
void load_factor(const float* features, Index rank, Index pitch, int count, float* tile, Row row) {
  for (int j = 0; j < kSparseTile; j += kLanes) {
    const int lanes = greater(lesser(count - j, kLanes), 0);
    Index rows[kLanes] = {};
    bool adjacent = lanes == kLanes, equal = adjacent;
    for (int lane = 0; lane < lanes; ++lane) {
      rows[lane] = row(j + lane);
      adjacent = adjacent && rows[lane] == rows[0] + lane;
      equal = equal && rows[lane] == rows[0];
    }
    for (Index i = 0; i < rank; ++i) {
      const float* from = features + i * pitch;
      float* to = tile + i * kSparseTile + j;
      store(to, adjacent ? load(from + rows[0]) : equal ? splat(from[rows[0]]) : Vector{});
      for (int lane = 0; !adjacent && !equal && lane < lanes; ++lane) to[lane] = from[rows[lane]];
    }
  }
}

// kTaskPerVector: the samples of each vector share their task. Then l is small enough to stay in
// L1.
template <bool kTaskPerVector>
void sparse_tiles(const SparseSum& s, Index begin, Index end, float* scratch) {
  const SparseAxis* axes = s.axes;
  float *l = scratch, *b = l + Index{axes[0].rank} * kSparseTile;
  float* dz = b + Index{axes[1].rank} * kSparseTile;
  float* sorted = dz + Index{axes[2].rank} * kSparseTile;
  const Index values = s.value_gradient ? axes[1].count : 0;
  for (Index e = 0; e < values; ++e) sorted[e] = s.value_gradient[e] = 0;
  for (Index first = begin; first < end; first += kSparseTile) {
    const int count = lesser<Index>(end - first, kSparseTile);
    if constexpr (kTaskPerVector) {
      for (int v = 0; v < kSparseVectors; ++v) {
        const float* task = s.left + s.task_of(lesser(first + v * kLanes, end - 1));
        for (Index p = 0; p < axes[0].rank; ++p) {
          l[p * kSparseVectors + v] = task[p * s.groups * s.tasks];
        }
      }
    } else {
      load_factor(s.left, axes[0].rank, s.groups * s.tasks, count, l,
                  [&](int j) { return s.task_of(first + j); });
    }
    load_factor(s.right, axes[1].rank, s.groups * s.inputs, count, b,
                [&](int j) { return s.input_of(first + j); });
    if (s.z) {
      gather<false, kTaskPerVector>(s, axes[2], l, b, nullptr, s.z + first, count, nullptr);
      continue;
    }
    load_factor(s.z_gradient, axes[2].rank, s.samples(), count, dz,
                [&](int j) { return first + j; });
    gather<false, false>(s, axes[0], b, dz, nullptr, s.left_gradient + first, count, nullptr);
    (values ? gather<true, kTaskPerVector>
            : gather<false, kTaskPerVector>)(s, axes[1], l, dz, b, s.right_gradient + first, count,
                                             sorted);
  }
  for (Index e = 0; e < values; ++e) s.value_gradient[axes[1].entry(e).value] = sorted[e];
}

inline void sparse(const SparseSum& s, Index begin, Index end, float* scratch) {
  (s.inputs % kLanes ? sparse_tiles<false> : sparse_tiles<true>)(s, begin, end, scratch);
}

}  // namespace mno::cpu::MNO_ISA
