// The dense products, the sparse triple sum and the sums of parts.
#pragma once

#include "tile.h"

namespace mno::cpu::MNO_ISA {

// The rows of the right operand that are packed at a time: 32 KB, which stays in L1.
constexpr int kPanelDepth = 128;

// Pieces are numbered by (batch, column panel, row chunk). Neighbouring chunks share one packing.
inline void product(const Product& p, Index piece, Index last_piece) {
  alignas(64) float panel[kPanelDepth * kTile];
  const Index chunks = ceil_div(p.rows, kProductRows), panels = ceil_div(p.columns, kTile);
  while (piece < last_piece) {
    const Index chunk = piece % chunks, taken = lesser(chunks - chunk, last_piece - piece);
    const Index row = chunk * kProductRows, rows = lesser(taken * kProductRows, p.rows - row);
    const Index column = piece / chunks % panels * kTile, batch = piece / chunks / panels;
    const int columns = lesser<Index>(p.columns - column, kTile);
    const Index outer = batch / p.inner, inner = batch % p.inner;
    for (Index k = 0; k < p.depth; k += kPanelDepth) {
      const int depth = lesser<Index>(p.depth - k, kPanelDepth);
      const float* b = p.b.at(outer, inner) + k * p.b.row_stride + column * p.b.column_stride;
      const bool in_place = p.b.column_stride == 1 && columns % kLanes == 0 && rows <= kBlockRows;
      if (p.b.column_stride != 1) {
        transpose(b, p.b.column_stride, columns, depth, panel);
      } else if (!in_place) {
        for (int i = 0; i < depth; ++i) {
          for (int j = 0; j < columns; j += kLanes) {
            store(panel + i * kTile + j,
                  load(b + i * p.b.row_stride + j, lesser(columns - j, kLanes)));
          }
        }
      }
      multiply({rows, depth, columns,
                p.a.at(outer, inner) + row * p.a.row_stride + k * p.a.column_stride, p.a.row_stride,
                p.a.column_stride, in_place ? b : panel, in_place ? p.b.row_stride : kTile,
                p.c.at(outer, inner) + row * p.c.row_stride + column, p.c.row_stride,
                p.accumulate || k > 0 ? Store::kAdd : Store::kSet});
    }
    piece += taken;
  }
}

// For each index i of `axis`, out[i] = the sum over its non-zeros of value * first * second, with a
// tile of samples across the lanes. `own` is the factor on this axis, for the values' gradient.
template <bool kValueGradient>
void gather(const SparseSum& sum, const SparseAxis& axis, const float* first, const float* second,
            const float* own, float* out, int count) {
  constexpr int kVectors = 4;  // independent sums, to hide the latency of an FMA
  const Index pitch = sum.samples();
  const float* values = sum.values;
  float* value_gradient = sum.value_gradient;
  const SparseAxis plan = axis;
  for (int j = 0; j < count; j += kVectors * kLanes) {
    for (Index i = 0; i < plan.rank; ++i) {
      Vector total[kVectors] = {};
      for (Index e = plan.begin(i), end = plan.begin(i + 1); e < end; ++e) {
        const SparseAxis::Entry entry = plan.entry(e);
        const float* a = first + Index{entry.first} * kTile + j;
        const float* b = second + Index{entry.second} * kTile + j;
        const float value = values ? values[entry.value] : 1.0f;
        Vector dot{};
        MNO_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Vector pair = load(a + v * kLanes) * load(b + v * kLanes);
          total[v] += value * pair;
          if constexpr (kValueGradient) dot += pair * load(own + i * kTile + j + v * kLanes);
        }
        if constexpr (kValueGradient) value_gradient[entry.value] += lane_sum(dot);
      }
      MNO_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int at = j + v * kLanes;
        if (at < count) store(out + i * pitch + at, total[v], lesser(count - at, kLanes));
      }
    }
  }
}

// tile[i][j] = features[i][rows[j]], and zero past `count`.
inline void load_factor(const float* features, Index rank, Index pitch, const Index* rows,
                        int count, float* tile) {
  bool adjacent = count == kTile;
  for (int j = 0; j < count; ++j) adjacent = adjacent && rows[j] == rows[0] + j;
  for (Index i = 0; i < rank; ++i, features += pitch, tile += kTile) {
    if (adjacent) {
      for (int j = 0; j < kTile; j += kLanes) store(tile + j, load(features + rows[0] + j));
    } else {
      for (int j = 0; j < count; ++j) tile[j] = features[rows[j]];
      for (int j = count; j < kTile; ++j) tile[j] = 0;
    }
  }
}

inline void sparse(const SparseSum& s, Index first_tile, Index last_tile, float* scratch) {
  const SparseAxis* axes = s.axes;
  float *l = scratch, *b = l + Index{axes[0].rank} * kTile, *dz = b + Index{axes[1].rank} * kTile;
  for (Index e = 0; s.value_gradient && e < axes[0].count; ++e) s.value_gradient[e] = 0;
  for (Index first = first_tile * kTile; first < last_tile * kTile; first += kTile) {
    const int count = lesser<Index>(s.samples() - first, kTile);
    Index rows[kTile] = {};
    for (int j = 0; j < count; ++j) rows[j] = s.task_of(first + j);
    load_factor(s.left, axes[0].rank, s.groups * s.tasks, rows, count, l);
    for (int j = 0; j < count; ++j) rows[j] = s.input_of(first + j);
    load_factor(s.right, axes[1].rank, s.groups * s.inputs, rows, count, b);
    if (s.z) {
      gather<false>(s, axes[2], l, b, nullptr, s.z + first, count);
      continue;
    }
    for (int j = 0; j < count; ++j) rows[j] = first + j;
    load_factor(s.z_gradient, axes[2].rank, s.samples(), rows, count, dz);
    gather<false>(s, axes[0], b, dz, nullptr, s.left_gradient + first, count);
    (s.value_gradient ? gather<true> : gather<false>)(s, axes[1], l, dz, b,
                                                      s.right_gradient + first, count);
  }
}

inline void sum(const Sum& s, Index first_row, Index last_row) {
  for (Index row = first_row; row < last_row; ++row) {
    const float* in = s.in + row * s.pitch;
    float* out = s.out + row * s.out_pitch;
    if (s.columns == 1) {
      double total = 0;
      for (Index part = 0; part < s.parts; ++part) total += in[part * s.part_size];
      *out = total;
      continue;
    }
    for (Index j = 0; j < s.columns; j += kLanes) {
      const int count = lesser<Index>(s.columns - j, kLanes);
      Vector total{};
      for (Index part = 0; part < s.parts; ++part)
        total += load(in + part * s.part_size + j, count);
      store(out + j, total, count);
    }
  }
}

}  // namespace mno::cpu::MNO_ISA
