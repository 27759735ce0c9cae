// The operations on tiles that every CPU kernel is written in.
#pragma once

#include "kernels.h"
#include "vector.h"

namespace mno::cpu::MNO_ISA {

// The register block: 6 x 4 accumulators of 32 registers, or 6 x 2 of 16. That hides the latency
// of two FMA pipes and leaves registers for the operands.
constexpr int kBlockRows = 6, kBlockVectors = kRegisters / 8;

// What happens to a sum on its way to memory.
enum class Store {
  kSet,
  kAdd,
  kRelu,
  kWherePositive,  // of `gate`
  kTimes,          // `gate`
};

// c (rows, columns) from a (rows, depth) b (depth, columns), plus a bias for each row. The entries
// of a are broadcast, so it can have any strides. The rows of b are read in whole vectors.
struct TileProduct {
  Index rows, depth;
  int columns;
  const float* a;
  Index a_row, a_depth;
  const float* b;
  Index b_pitch;
  float* c;
  Index c_pitch;
  Store store = Store::kSet;
  const float* bias = nullptr;
  Index bias_pitch = 0;
  const float* gate = nullptr;  // laid out like c
};

template <int kRows, int kVectors>
MNO_INLINE void multiply_block(const TileProduct& p, Index row, int column) {
  Vector sum[kRows][kVectors];
  MNO_UNROLL for (int r = 0; r < kRows; ++r) {
    const Vector start = p.bias ? splat(p.bias[(row + r) * p.bias_pitch]) : Vector{};
    MNO_UNROLL for (int v = 0; v < kVectors; ++v) sum[r][v] = start;
  }
  const Index a_row = p.a_row, a_depth = p.a_depth, b_pitch = p.b_pitch, c_pitch = p.c_pitch;
  const float *a = p.a + row * a_row, *b = p.b + column;
  Index k = p.depth;
  do {
    Vector right[kVectors];
    MNO_UNROLL for (int v = 0; v < kVectors; ++v) right[v] = load(b + v * kLanes);
    MNO_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vector left = splat(a[r * a_row]);
      MNO_UNROLL for (int v = 0; v < kVectors; ++v) sum[r][v] += left * right[v];
    }
    a += a_depth;
    b += b_pitch;
  } while (--k);

  const int last = lesser(p.columns - column - (kVectors - 1) * kLanes, kLanes);
  const Index corner = row * c_pitch + column;
  float* c = p.c + corner;
  const auto finish = [&](const float* other, auto combine) __attribute__((always_inline)) {
    MNO_UNROLL for (int r = 0; r < kRows; ++r) {
      MNO_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Index at = r * c_pitch + v * kLanes;
        if (v < kVectors - 1 || last == kLanes) {
          store(c + at, combine(sum[r][v], load(other + at)));
        } else {
          store(c + at, combine(sum[r][v], load(other + at, last)), last);
        }
      }
    }
  };
  const Vector zero{};
  switch (p.store) {
    case Store::kSet:
      return finish(c, [](Vector s, Vector) { return s; });
    case Store::kAdd:
      return finish(c, [](Vector s, Vector old) { return s + old; });
    case Store::kRelu:
      return finish(c, [&](Vector s, Vector) { return zero > s ? zero : s; });
    case Store::kWherePositive:
      return finish(p.gate + corner, [&](Vector s, Vector g) { return g > zero ? s : zero; });
    case Store::kTimes:
      return finish(p.gate + corner, [](Vector s, Vector g) { return s * g; });
  }
}

template <int kVectors>
__attribute__((noinline)) void multiply_columns(const TileProduct& p, int column) {
  if constexpr (kVectors > 1) {
    if (p.columns - column <= (kVectors - 1) * kLanes) {
      return multiply_columns<kVectors - 1>(p, column);
    }
  }
  Index row = 0;
  // Eight rows left run better as 4 + 4 than as 6 + 2.
  for (; p.rows - row >= kBlockRows && p.rows - row != 8; row += kBlockRows) {
    multiply_block<kBlockRows, kVectors>(p, row, column);
  }
  for (; p.rows - row >= 4; row += 4) multiply_block<4, kVectors>(p, row, column);
  for (; row < p.rows; ++row) multiply_block<1, kVectors>(p, row, column);
}

inline void multiply(const TileProduct& p) {
  for (int column = 0; column < p.columns; column += kBlockVectors * kLanes) {
    multiply_columns<kBlockVectors>(p, column);
  }
}

// Writes the transpose of `from` (rows <= kTile, columns) as a tile, with zeros up to a whole
// vector.
inline void transpose(const float* from, Index pitch, int rows, Index columns, float* tile) {
  for (Index column = 0; column < columns; column += kLanes) {
    const int wide = lesser<Index>(columns - column, kLanes);
    for (int row = 0; row < rows; row += kLanes) {
      const float* source = from + row * pitch + column;
      float* to = tile + column * kTile + row;
      Vector square[kLanes];
      if (wide == kLanes && row + kLanes <= rows) {
        MNO_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(source + i * pitch);
        transpose(square);
        MNO_UNROLL for (int i = 0; i < kLanes; ++i) store(to + i * kTile, square[i]);
      } else {
        MNO_UNROLL for (int i = 0; i < kLanes; ++i) {
          square[i] = row + i < rows ? load(source + i * pitch, wide) : Vector{};
        }
        transpose(square);
        MNO_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (i < wide) store(to + i * kTile, square[i]);
        }
      }
    }
  }
}

// out[r * pitch] gets, or with `add` gains, the sum over row r of `tile`, weighted by `weights`
// unless that is null. The tile's padding must be zero, and its rows readable to a whole vector.
inline void row_sums(const float* tile, Index rows, int columns, const float* weights, float* out,
                     Index pitch, bool add) {
  for (Index row = 0; row < rows; row += kLanes) {
    Vector sums[kLanes] = {};
    for (int column = 0; column < columns; column += kLanes) {
      const Vector weight = weights ? load(weights + column) : splat(1);
      MNO_UNROLL for (int i = 0; i < kLanes; ++i) {
        sums[i] += weight * load(tile + (row + i) * kTile + column);
      }
    }
    const Vector total = lane_sums(sums);
    const int count = lesser<Index>(rows - row, kLanes);
    if (pitch == 1) {
      store(out + row, add ? total + load(out + row, count) : total, count);
    } else {
      for (int i = 0; i < count; ++i) {
        float& entry = out[(row + i) * pitch];
        entry = add ? entry + total[i] : total[i];
      }
    }
  }
}

}  // namespace mno::cpu::MNO_ISA
