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
  kPlus,           // `gate`
};

// c (rows, columns) from a (rows, depth) b (depth, columns), plus a bias for each row. The entries
// of a are broadcast, so it can have any strides. The rows of b are read in whole vectors.
struct TileProduct {
  Index rows, depth;  // the depth is at least one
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
  // An array shaped like c that is about to be used. Rows that lie far apart defeat the hardware's
  // prefetcher, so each block asks for its own, and its arithmetic hides the wait.
  const float* ahead = nullptr;
  Index ahead_pitch = 0;
};

template <int kRows, int kVectors>
MNO_INLINE void multiply_block(const TileProduct& p, Index first, int column) {
  if (p.ahead) {
    MNO_UNROLL for (int r = 0; r < kRows; ++r) {
      MNO_UNROLL for (int j = 0; j < kVectors * kLanes; j += kMostLanes) {
        __builtin_prefetch(p.ahead + (first + r) * p.ahead_pitch + column + j, 0, 2);
      }
    }
  }
  Vector sum[kRows][kVectors];
  MNO_UNROLL for (int r = 0; r < kRows; ++r) {
    const Vector start = p.bias ? splat(p.bias[(first + r) * p.bias_pitch]) : Vector{};
    MNO_UNROLL for (int v = 0; v < kVectors; ++v) sum[r][v] = start;
  }
  const Index a_row = p.a_row, a_depth = p.a_depth, b_pitch = p.b_pitch, c_pitch = p.c_pitch;
  const float *a = p.a + first * a_row, *b = p.b + column;
  Index left_to_add = p.depth;
  do {
    Vector right[kVectors];
    MNO_UNROLL for (int v = 0; v < kVectors; ++v) right[v] = load(b + v * kLanes);
    MNO_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vector left = splat(a[r * a_row]);
      MNO_UNROLL for (int v = 0; v < kVectors; ++v) sum[r][v] += left * right[v];
    }
    a += a_depth, b += b_pitch;
  } while (--left_to_add > 0);

  const bool whole = __builtin_constant_p(p.columns % kLanes) && p.columns % kLanes == 0;
  const int last = whole ? kLanes : lesser(p.columns - column - (kVectors - 1) * kLanes, kLanes);
  float* c = p.c;
  const auto finish = [&](const float* other, auto combine) __attribute__((always_inline)) {
    MNO_UNROLL for (int r = 0; r < kRows; ++r) {
      const Index start = (first + r) * c_pitch + column;
      MNO_UNROLL for (int v = 0; v < kVectors; ++v) {
        float* to = c + start + v * kLanes;
        const float* from = other + start + v * kLanes;
        if (v < kVectors - 1 || __builtin_expect(last == kLanes, 1)) {
          store(to, combine(sum[r][v], load(from)));
        } else {
          store(to, combine(sum[r][v], load(from, last)), last);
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
      return finish(p.gate, [&](Vector s, Vector g) { return g > zero ? s : zero; });
    case Store::kTimes:
      return finish(p.gate, [](Vector s, Vector g) { return s * g; });
    case Store::kPlus:
      return finish(p.gate, [](Vector s, Vector g) { return s + g; });
  }
}

template <int kVectors>
MNO_INLINE void multiply_rows(const TileProduct& p, int column) {
  const Index rows = p.rows;
  Index row = 0;
  // Blocks of under four rows wait on their own sums, so 8 or 9 rows end as 4 + 4 or 5 + 4.
  for (; rows - row >= kBlockRows && (rows - row) / 2 != 4; row += kBlockRows) {
    multiply_block<kBlockRows, kVectors>(p, row, column);
  }
  for (; rows - row == 5 || rows - row == 9; row += 5) multiply_block<5, kVectors>(p, row, column);
  for (; rows - row >= 4; row += 4) multiply_block<4, kVectors>(p, row, column);
  for (; row < rows; ++row) multiply_block<1, kVectors>(p, row, column);
}

template <int kVectors>
__attribute__((noinline)) void multiply_columns(const TileProduct& p, int column) {
  if constexpr (kVectors > 1) {
    if (p.columns - column <= (kVectors - 1) * kLanes) {
      return multiply_columns<kVectors - 1>(p, column);
    }
  }
  multiply_rows<kVectors>(p, column);
}

// Three vectors of columns on 16 registers. As two and one, a third would wait on its loads.
__attribute__((noinline)) inline void multiply_three_columns(const TileProduct& p) {
  Index row = 0;
  for (; p.rows - row >= 4; row += 4) multiply_block<4, 3>(p, row, 0);
  for (; row < p.rows; ++row) multiply_block<1, 3>(p, row, 0);
}

inline void multiply(const TileProduct& p) {
  if (kBlockVectors == 2 && ceil_div(p.columns, kLanes) == 3) return multiply_three_columns(p);
  for (int column = 0; column < p.columns; column += kBlockVectors * kLanes) {
    multiply_columns<kBlockVectors>(p, column);
  }
}

// `multiply`, compiled in place for `kColumns` columns, or called if that is zero. A block of a
// shallow product is so short that its choices and strides matter, and here they are constants.
template <int kColumns>
MNO_INLINE void multiply_fixed(const TileProduct& p) {
  constexpr int kVectors = lesser<int>(ceil_div(kColumns, kLanes), kBlockVectors);
  if constexpr (kColumns == 0) {
    multiply(p);
  } else if constexpr (kVectors == 1) {
    Index row = 0;
    for (; p.rows - row >= 8; row += 8) multiply_block<8, 1>(p, row, 0);
    for (; row < p.rows; ++row) multiply_block<1, 1>(p, row, 0);
  } else {
    static_assert(kColumns % (kVectors * kLanes) == 0);
    for (int column = 0; column < kColumns; column += kVectors * kLanes) {
      multiply_rows<kVectors>(p, column);
    }
  }
}

// Copies `from` (rows, columns <= kTile) as a tile, with zeros up to a whole vector.
inline void pack(const float* from, Index pitch, int rows, int columns, float* tile) {
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < columns; j += kLanes) {
      store(tile + i * kTile + j, load(from + i * pitch + j, lesser(columns - j, kLanes)));
    }
  }
}

// Writes the transpose of `from` (rows <= kTile, columns) as a tile, with zeros up to a whole
// vector.
inline void transpose(const float* from, Index pitch, Index rows, Index columns, float* tile) {
  for (int row = 0; row < rows; row += kLanes) {
    const int high = lesser<Index>(rows - row, kLanes);
    for (Index column = 0; column < columns; column += kLanes) {
      const int wide = lesser<Index>(columns - column, kLanes);
      const float* source = from + row * pitch + column;
      float* to = tile + column * kTile + row;
      Vector square[kLanes];
      if (wide == kLanes && high == kLanes) {
        MNO_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(source + i * pitch);
        transpose(square);
        MNO_UNROLL for (int i = 0; i < kLanes; ++i) store(to + i * kTile, square[i]);
      } else {
        MNO_UNROLL for (int i = 0; i < kLanes; ++i) {
          square[i] = i < high ? load(source + i * pitch, wide) : Vector{};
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
