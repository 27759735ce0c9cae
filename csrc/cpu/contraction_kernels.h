// The dense products, the sparse triple sum and the sums of parts.
#pragma once

#include "tile.h"

namespace mno::cpu::MNO_ISA {

// The rows of the right operand that are packed at a time: 32 KB, which stays in L1.
constexpr int kPanelDepth = 128;

// Past this stride, in floats, consecutive reads tend to fall in one cache set.
constexpr Index kFarStride = 256;

inline void pack(const float* from, Index pitch, int rows, int columns, float* tile) {
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < columns; j += kLanes) {
      store(tile + i * kTile + j, load(from + i * pitch + j, lesser(columns - j, kLanes)));
    }
  }
}

// Pieces are numbered by (batch, column panel, row chunk). Neighbouring chunks share one packing.
inline void product(const Product& p, Index piece, Index last_piece) {
  alignas(64) float left[kPanelDepth * kTile], right[kPanelDepth * kTile];
  const Index chunks = ceil_div(p.rows, kProductRows), panels = ceil_div(p.columns, kTile);
  while (piece < last_piece) {
    const Index chunk = piece % chunks, taken = lesser(chunks - chunk, last_piece - piece);
    const Index row = chunk * kProductRows, rows = lesser(taken * kProductRows, p.rows - row);
    const Index column = piece / chunks % panels * kTile, batch = piece / chunks / panels;
    const int columns = lesser<Index>(p.columns - column, kTile);
    const Index outer = batch / p.inner, inner = batch % p.inner;
    for (Index k = 0; k < p.depth; k += kPanelDepth) {
      const int depth = lesser<Index>(p.depth - k, kPanelDepth);
      const float* a = p.a.at(outer, inner) + row * p.a.row_stride + k * p.a.column_stride;
      const float* b = p.b.at(outer, inner) + k * p.b.row_stride + column * p.b.column_stride;
      float* c = p.c.at(outer, inner) + row * p.c.row_stride + column;
      TileProduct tile{rows,
                       depth,
                       columns,
                       a,
                       p.a.row_stride,
                       p.a.column_stride,
                       right,
                       kTile,
                       c,
                       p.c.row_stride,
                       p.accumulate || k > 0 ? Store::kAdd : Store::kSet};
      if (p.b.column_stride != 1) {
        transpose(b, p.b.column_stride, columns, depth, right);
      } else if (columns % kLanes || rows > kBlockRows) {
        pack(b, p.b.row_stride, depth, columns, right);
      } else {
        tile.b = b;
        tile.b_pitch = p.b.row_stride;
      }
      if (p.a.row_stride != 1 || p.a.column_stride < kFarStride) {
        multiply(tile);
        continue;
      }
      tile.a = left;
      tile.a_depth = kTile;
      for (Index r = 0; r < rows; r += kProductRows) {
        tile.rows = lesser<Index>(rows - r, kProductRows);
        tile.c = c + r * p.c.row_stride;
        pack(a + r, p.a.column_stride, depth, tile.rows, left);
        multiply(tile);
      }
    }
    piece += taken;
  }
}

// The samples that the sparse kernel takes at a time. Its reads are random, so fewer would keep
// more of the factors in L1, but would pay more often to decode each non-zero.
constexpr int kSparseVectors = 4, kSparseTile = kSparseVectors * kLanes;

// For each index i of `axis`, out[i] = the sum over its non-zeros of value * first * second, with a
// tile of samples across the lanes. `own` is the factor on this axis, for the values' gradient,
// which is kept in the order of this axis.
template <bool kValueGradient>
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
      const float* a = first + Index{entry.first} * kSparseTile;
      const float* b = second + Index{entry.second} * kSparseTile;
      const float value = values ? values[entry.value] : 1.0f;
      Vector dot{};
      MNO_UNROLL for (int v = 0; v < kSparseVectors; ++v) {
        const Vector pair = load(a + v * kLanes) * load(b + v * kLanes);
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

inline void sparse(const SparseSum& s, Index begin, Index end, float* scratch) {
  const SparseAxis* axes = s.axes;
  float *l = scratch, *b = l + Index{axes[0].rank} * kSparseTile;
  float* dz = b + Index{axes[1].rank} * kSparseTile;
  float* sorted = dz + Index{axes[2].rank} * kSparseTile;
  const Index values = s.value_gradient ? axes[1].count : 0;
  for (Index e = 0; e < values; ++e) sorted[e] = s.value_gradient[e] = 0;
  for (Index first = begin; first < end; first += kSparseTile) {
    const int count = lesser<Index>(end - first, kSparseTile);
    load_factor(s.left, axes[0].rank, s.groups * s.tasks, count, l,
                [&](int j) { return s.task_of(first + j); });
    load_factor(s.right, axes[1].rank, s.groups * s.inputs, count, b,
                [&](int j) { return s.input_of(first + j); });
    if (s.z) {
      gather<false>(s, axes[2], l, b, nullptr, s.z + first, count, nullptr);
      continue;
    }
    load_factor(s.z_gradient, axes[2].rank, s.samples(), count, dz,
                [&](int j) { return first + j; });
    gather<false>(s, axes[0], b, dz, nullptr, s.left_gradient + first, count, nullptr);
    (values ? gather<true> : gather<false>)(s, axes[1], l, dz, b, s.right_gradient + first, count,
                                            sorted);
  }
  for (Index e = 0; e < values; ++e) s.value_gradient[axes[1].entry(e).value] = sorted[e];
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
