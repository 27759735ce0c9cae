// The dense products and the sums of parts.
#pragma once

#include "tile.h"

namespace mno::cpu::MNO_ISA {

// The rows of the right operand that are packed at a time: 32 KB, which stays in L1.
constexpr int kPanelDepth = 128;

// Past this stride, in floats, consecutive reads tend to fall in one cache set.
constexpr Index kFarStride = 256;

// Some rows of one of the products, at up to kTile columns.
inline void panel(const Product& p, Index batch, Index row, Index rows, Index column, int columns) {
  alignas(64) float left[kPanelDepth * kTile], right[kPanelDepth * kTile];
  const Index outer = batch / p.inner, inner = batch % p.inner;
  for (Index k = 0; k < p.depth; k += kPanelDepth) {
    const int depth = lesser<Index>(p.depth - k, kPanelDepth);
    const float* a = p.a.at(outer, inner) + row * p.a.row_stride + k * p.a.column_stride;
    const float* b = p.b.at(outer, inner) + k * p.b.row_stride + column * p.b.column_stride;
    float* c = p.c.at(outer, inner) + row * p.c.row_stride + column;
    const Store store = p.accumulate || k > 0 ? Store::kAdd : Store::kSet;
    TileProduct tile{rows,  depth, columns,        a,    p.a.row_stride, p.a.column_stride, right,
                     kTile, c,     p.c.row_stride, store};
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
}

// Pieces are in the order (batch, panel of columns, chunk of rows), so that neighbouring chunks
// share one packing. The panels are about equally wide, since a narrow one would wait on its sums.
inline void product(const Product& p, Index begin, Index end) {
  const Index chunks = ceil_div(p.rows, kProductRows), panels = ceil_div(p.columns, kTile);
  const Index vectors = ceil_div(p.columns, kMostLanes);
  for (Index batch = begin / (chunks * vectors); batch * chunks * vectors < end; ++batch) {
    for (Index i = 0, vector = 0, wide; i < panels; ++i, vector += wide) {
      wide = vectors / panels + (i < vectors % panels);
      const Index start = (batch * vectors + vector) * chunks;
      if (start >= end) return;
      if (start + chunks * wide <= begin) continue;
      const Index first = ceil_div(greater<Index>(begin - start, 0), wide) * kProductRows;
      const Index last = lesser(ceil_div(end - start, wide) * kProductRows, p.rows);
      const Index column = vector * kMostLanes;
      if (first >= last) continue;
      panel(p, batch, first, last - first, column, lesser(wide * kMostLanes, p.columns - column));
    }
  }
}

inline void sum(const Sum& s, Index first_row, Index last_row) {
  for (Index row = first_row; row < last_row; ++row) {
    const float* in = s.in + row * s.pitch;
    float* out = s.out + row * s.out_pitch;
    if (s.columns == 1 && s.part_size == 1) {
      Vector total{};
      for (Index part = 0; part < s.parts; part += kLanes) {
        total += load(in + part, lesser<Index>(s.parts - part, kLanes));
      }
      *out = lane_sum(total);
      continue;
    }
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
