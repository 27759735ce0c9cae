// Tiles in shared memory, fragments in registers, and the one product between them.
//
// `Math` chooses how the product is done: Fma, Tf32 or Bf16. All three accumulate in float32.
#pragma once

#include <platform.cuh>

#include "../calls.h"

namespace mno::cuda {

constexpr int kWarp = 32;
// The depth of a product is padded with zeros to a multiple of this.
constexpr int kDepthStep = 16;

MNO_DEVICE int lane_index() { return static_cast<unsigned>(thread_index()) % kWarp; }
MNO_DEVICE int warp_index() { return static_cast<unsigned>(thread_index()) / kWarp; }

template <int kCount>
struct alignas(4 * kCount) Floats {
  float v[kCount];
};
using Pair = Floats<2>;

template <int kCount>
MNO_DEVICE Floats<kCount> load(const float* from) {
  return *reinterpret_cast<const Floats<kCount>*>(from);
}

// The entries of a (rows, columns) matrix in global memory, and zeros around it.
MNO_DEVICE auto padded(const float* from, int rows, int columns, Index pitch, Index stride = 1) {
  return [=](int r, int c) {
    return load_if((r < rows) & (c < columns), from + r * pitch + c * stride);
  };
}

// Which index of an operand runs along a tile's rows: the summed one, or the other.
enum class Along { kDepth, kOuter };

// The position of a lane's i-th row or column, where `kLanes` lanes take turns in runs of `kRun`.
template <int kRun, int kLanes>
MNO_DEVICE int spread(int lane, int i) {
  return kRun * lane + (i / kRun * kLanes * kRun + i % kRun);
}

// A warp is 8 x 4 lanes. In a fragment, a lane has 2 of every 16 rows and 2 of every 8 columns.
struct MmaLanes {
  static constexpr int kRowBit = 4, kColumnBits[2] = {1, 2};
  static MNO_DEVICE int lane_row() { return lane_index() / 4; }
  static MNO_DEVICE int lane_column() { return lane_index() % 4; }
  // A lane's rows and columns come in runs of this many.
  static MNO_INLINE constexpr int row_run(Along, int) { return 1; }
  static constexpr int kColumnRun = 2;
};

struct Bf16 : MmaLanes {
  using Element = std::uint16_t;
  // 16 bytes of padding put the eight rows of an ldmatrix in different banks.
  static MNO_INLINE constexpr int row_start(int row, int columns) { return row * (columns + 8); }
  static MNO_DEVICE void write(Element* to, float a, float b) {
    *reinterpret_cast<Word*>(to) = round_to_bf16(a, b);
  }
  static MNO_DEVICE Pair read(const Element* from) {
    const Word bits = *reinterpret_cast<const Word*>(from);
    return {bits_to_float(bits << 16), bits_to_float(bits & 0xffff0000u)};
  }

  template <Along kA, Along kB, int kM, int kN, class A, class B>
  static MNO_DEVICE void step(float (&sum)[kM][kN], A a, int m, B b, int n, int k) {
    const int lane = lane_index(), low = lane % 16, high = lane / 16 * 8;
    const int crossed = lane % 8 + high, middle = lane / 8 % 2 * 8;
    Word left[kM / 2][4], right[kN / 4][4];
    MNO_UNROLL for (int i = 0; i < kM / 2; ++i) {
      load_matrices<kA == Along::kOuter>(left[i], kA == Along::kDepth
                                                      ? a.at(m + 16 * i, low, k + high)
                                                      : a.at(k, crossed, m + 16 * i + middle));
    }
    MNO_UNROLL for (int j = 0; j < kN / 4; ++j) {
      load_matrices<kB == Along::kOuter>(right[j], kB == Along::kDepth
                                                       ? b.at(n + 16 * j, crossed, k + middle)
                                                       : b.at(k, low, n + 16 * j + high));
    }
    MNO_UNROLL for (int i = 0; i < kM; i += 2) {
      MNO_UNROLL for (int j = 0; j < kN; j += 2) {
        mma(&sum[i][j], &sum[i + 1][j], left[i / 2], right[j / 4][j % 4], right[j / 4][j % 4 + 1]);
      }
    }
  }
  static constexpr int kStep = 16;
};

struct Tf32 : MmaLanes {
  using Element = float;
  // Rows 0-3, rows 4-7, the even rows and the odd rows each start in four different groups of eight
  // banks, so that reads along and across the rows are both free of conflicts.
  static MNO_INLINE constexpr int row_start(int row, int columns) {
    return row * (columns + 8) + row / 4 * 8;
  }
  static MNO_DEVICE void write(float* to, float a, float b) {
    *reinterpret_cast<Pair*>(to) = {round_to_tf32(a), round_to_tf32(b)};
  }
  static MNO_DEVICE Pair read(const float* from) { return load<2>(from); }

  // The order of a sum is free, so a lane takes two adjacent depths, not mma's t and t + 4.
  template <Along kAlong, class T>
  static MNO_DEVICE Pair two_depths(T tile, int outer, int k) {
    const int g = lane_row(), t = 2 * lane_column();
    if constexpr (kAlong == Along::kDepth) return load<2>(tile.at(outer, g, k + t));
    const float* first = tile.at(k, t, outer + g);
    return {first[0], first[row_start(1, T::kColumns)]};
  }

  template <Along kA, Along kB, int kM, int kN, class A, class B>
  static MNO_DEVICE void step(float (&sum)[kM][kN], A a, int m, B b, int n, int k) {
    Pair left[kM], right[kN / 2];
    MNO_UNROLL for (int i = 0; i < kM; ++i) left[i] = two_depths<kA>(a, m + 8 * i, k);
    MNO_UNROLL for (int j = 0; j < kN / 2; ++j) right[j] = two_depths<kB>(b, n + 8 * j, k);
    MNO_UNROLL for (int i = 0; i < kM; i += 2) {
      const float rows[4] = {left[i].v[0], left[i + 1].v[0], left[i].v[1], left[i + 1].v[1]};
      MNO_UNROLL for (int j = 0; j < kN; j += 2) {
        mma(&sum[i][j], &sum[i + 1][j], rows, right[j / 2].v[0], right[j / 2].v[1]);
      }
    }
  }
  static constexpr int kStep = 8;
};

struct Fma {
  using Element = float;
  static MNO_INLINE constexpr int row_start(int row, int columns) { return row * (columns + 4); }
  static MNO_DEVICE void write(float* to, float a, float b) {
    *reinterpret_cast<Pair*>(to) = {a, b};
  }
  static MNO_DEVICE Pair read(const float* from) { return load<2>(from); }

  // A 16-byte load from shared memory takes half as long when lanes that differ in bit 0, or in
  // bit 1, read one address. So one of those bits counts rows and the other columns.
  static constexpr int kRowBit = 2, kColumnBits[2] = {1, 16};
  static MNO_DEVICE int lane_row() { return lane_index() / 2 % 8; }
  static MNO_DEVICE int lane_column() { return lane_index() % 2 + lane_index() / 16 * 2; }
  static MNO_INLINE constexpr int row_run(Along a, int rows) {
    return a == Along::kDepth ? 1 : lesser(rows, 4);
  }
  static constexpr int kColumnRun = 4;

  // Four depths of each of a lane's rows or columns, which lie `position(i)` after `outer`.
  template <Along kAlong, int kCount, class T, class Position>
  static MNO_DEVICE void four_depths(Floats<4> (&to)[kCount], T tile, int outer, int k,
                                     Position position) {
    constexpr int kRun = lesser(kCount, 4);
    if constexpr (kAlong == Along::kDepth) {
      MNO_UNROLL for (int i = 0; i < kCount; ++i) to[i] = load<4>(tile.at(outer, position(i), k));
    } else {
      MNO_UNROLL for (int d = 0; d < 4; ++d) {
        MNO_UNROLL for (int i = 0; i < kCount; i += kRun) {
          const Floats<kRun> run = load<kRun>(tile.at(0, k + d, outer + position(i)));
          MNO_UNROLL for (int r = 0; r < kRun; ++r) to[i + r].v[d] = run.v[r];
        }
      }
    }
  }

  template <Along kA, Along kB, int kM, int kN, class A, class B>
  static MNO_DEVICE void step(float (&sum)[kM][kN], A a, int m, B b, int n, int k) {
    Floats<4> left[kM], right[kN];
    four_depths<kA>(left, a, m, k, [](int i) { return spread<row_run(kA, kM), 8>(lane_row(), i); });
    four_depths<kB>(right, b, n, k, [](int j) { return spread<kColumnRun, 4>(lane_column(), j); });
    MNO_UNROLL for (int d = 0; d < 4; ++d) {
      MNO_UNROLL for (int i = 0; i < kM; ++i) {
        MNO_UNROLL for (int j = 0; j < kN; ++j) sum[i][j] += left[i].v[d] * right[j].v[d];
      }
    }
  }
  static constexpr int kStep = 4;
};

template <class Math, int kWidth>
struct Tile {
  using Element = typename Math::Element;
  static constexpr int kColumns = kWidth;
  static MNO_INLINE constexpr int bytes(int rows) {
    return Math::row_start(rows, kColumns) * sizeof(Element);
  }

  Element* data;

  MNO_DEVICE explicit Tile(char* memory) : data(reinterpret_cast<Element*>(memory)) {}

  // Row `eights + row`, where `eights` is a multiple of 8; apart, it folds into an immediate.
  MNO_DEVICE Element* at(int eights, int row, int column) const {
    return data + eights * (Math::row_start(8, kColumns) / 8) + Math::row_start(row, kColumns) +
           column;
  }

  // The block sets every entry of `kRows` rows to value(row, column).
  template <int kRows, int kThreads, bool kByRows = false, class Value>
  MNO_DEVICE void fill(Value value) const {
    constexpr int kPairs = kRows * kColumns / 2 / kThreads, kBatch = lesser(kPairs, 8);
    static_assert(kPairs % kBatch == 0);
    MNO_UNROLL_BY(1) for (int first = 0; first < kPairs; first += kBatch) {
      Batch<kRows, kThreads, kByRows, kBatch> batch;
      batch.fetch(value, first);
      batch.store(*this, first);
    }
  }

  // Some of a thread's pairs of entries, which are fetched together so that their loads overlap.
  // Neighbouring threads take neighbouring columns, or with `kByRows`, rows.
  template <int kRows, int kThreads, bool kByRows = false,
            int kPairs = kRows * kColumns / 2 / kThreads>
  struct Batch {
    static constexpr int kRun = kByRows ? kRows : kColumns / 2;
    static_assert(kThreads % kRun == 0 && kPairs > 0);

    const unsigned thread = opaque(thread_index());
    Pair pairs[kPairs];

    MNO_DEVICE int slow(int i) const { return thread / kRun + i * (kThreads / kRun); }
    MNO_DEVICE int row(int i) const { return kByRows ? thread % kRun : slow(i); }
    MNO_DEVICE int column(int i) const { return 2 * (kByRows ? slow(i) : thread % kRun); }

    template <class Value>
    MNO_DEVICE void fetch(Value value, int first = 0) {
      MNO_UNROLL for (int i = 0; i < kPairs; ++i) {
        const int r = row(first + i), c = column(first + i);
        pairs[i] = {value(r, c), value(r, c + 1)};
      }
    }
    MNO_DEVICE void store(Tile tile, int first = 0) const {
      MNO_UNROLL for (int i = 0; i < kPairs; ++i) {
        Math::write(tile.at(0, row(first + i), column(first + i)), pairs[i].v[0], pairs[i].v[1]);
      }
    }
  };
};

// A warp's (kHeight, kWidth) block of a result, whose corner is (top, left).
template <class Math, int kHeight, int kWidth, Along kA = Along::kDepth>
struct Fragment {
  static constexpr int kRows = kHeight / 8, kColumns = kWidth / 4;  // of one lane

  static constexpr int kRowRun = Math::row_run(kA, kRows);

  int top, left;
  float v[kRows][kColumns] = {};

  MNO_DEVICE Fragment(int top, int left) : top(top), left(left) {}
  MNO_DEVICE int row(int i) const { return top + spread<kRowRun, 8>(Math::lane_row(), i); }
  MNO_DEVICE int column(int j) const {
    return left + spread<Math::kColumnRun, 4>(Math::lane_column(), j);
  }

  template <class Visit>
  static MNO_DEVICE void each(Visit visit) {
    MNO_UNROLL for (int i = 0; i < kRows; ++i) {
      MNO_UNROLL for (int j = 0; j < kColumns; ++j) visit(i, j);
    }
  }

  // Lets visit(column, entries) change each of this lane's columns. Registers have no index, so
  // they pass by one copy of a long `visit`, and are back in their places at the end.
  template <class Visit>
  MNO_DEVICE void each_column(Visit visit) {
    MNO_UNROLL_BY(1) for (int turn = 0; turn < kColumns; ++turn) {
      float entries[kRows];
      MNO_UNROLL for (int i = 0; i < kRows; ++i) entries[i] = v[i][0];
      visit(column(turn), entries);
      each([&](int i, int j) {
        v[i][j] = j + 1 < kColumns ? v[i][(j + 1) % kColumns] : entries[i];
      });
    }
  }

  // The tile product: adds a b over `depth`, starting at depth `a_from` of a and 0 of b.
  template <Along kB, class A, class B>
  MNO_DEVICE void multiply(A a, B b, int depth, int a_from = 0) {
    a.data += a_from;
    // Enough for loads to overlap arithmetic. Unrolling further is most of nvcc's time.
    constexpr int kUnrolled = lesser(2 * Math::kStep, kDepthStep);
    MNO_UNROLL_BY(1) for (int k = 0; k < depth; k += kUnrolled) {
      MNO_UNROLL for (int step = 0; step < kUnrolled; step += Math::kStep) {
        Math::template step<kA, kB>(v, a, top, b, left, k + step);
      }
    }
  }

  template <class T>
  MNO_DEVICE void store(T tile) const {
    each([&](int i, int j) {
      if (j % 2 == 0)
        Math::write(tile.at(top + 8 * i, Math::lane_row(), column(j)), v[i][j], v[i][j + 1]);
    });
  }

  template <class T>
  MNO_DEVICE void load(T tile) {
    each([&](int i, int j) {
      if (j % 2) return;
      const Pair pair = Math::read(tile.at(top + 8 * i, Math::lane_row(), column(j)));
      v[i][j] = pair.v[0];
      v[i][j + 1] = pair.v[1];
    });
  }

  // Sets or adds to the (rows, columns) matrix `to` in global memory. The same thread always has
  // the same entry, so adding needs no atomics.
  MNO_DEVICE void write(float* to, Index pitch, int rows, int columns, bool add) {
    // A lane's entries lie at fixed distances from its first.
    const int first_row = opaque(row(0)), first_column = opaque(column(0));
    to += first_row * pitch + first_column;
    rows -= first_row;
    columns -= first_column;
    const auto down = [](int i) { return spread<kRowRun, 8>(0, i); };
    const auto right = [](int j) { return spread<Math::kColumnRun, 4>(0, j); };
    const auto inside = [&](int i, int j) { return (down(i) < rows) & (right(j) < columns); };
    const auto entry = [&](int i, int j) { return to + down(i) * pitch + right(j); };
    if (add) each([&](int i, int j) { v[i][j] += load_if(inside(i, j), entry(i, j)); });
    each([&](int i, int j) { store_if(inside(i, j), entry(i, j), v[i][j]); });
  }

  // This lane's columns of a vector in shared memory.
  MNO_DEVICE void columns_of(const float* vector, float (&to)[kColumns]) const {
    MNO_UNROLL for (int j = 0; j < kColumns; j += 2) {
      const Pair pair = cuda::load<2>(vector + column(j));
      to[j] = pair.v[0];
      to[j + 1] = pair.v[1];
    }
  }

  // Calls sink(column, sum over rows of weight(i) v) in exactly one lane for each column.
  template <class Weight, class Sink>
  MNO_DEVICE void column_sums(Weight weight, Sink sink) const {
    float sums[kColumns];
    MNO_UNROLL for (int j = 0; j < kColumns; ++j) {
      sums[j] = weight(0) * v[0][j];
      MNO_UNROLL for (int i = 1; i < kRows; ++i) sums[j] += weight(i) * v[i][j];
    }
    reduce<Math::kRowBit, 2 * Math::kRowBit, 4 * Math::kRowBit>(
        sums, 0, true, [&](int j, float sum) { sink(column(j), sum); });
  }

  // Calls sink(row, sum over columns of weights[j] v) in exactly one lane for each row.
  template <class Sink>
  MNO_DEVICE void row_sums(const float (&weights)[kColumns], Sink sink) const {
    float sums[kRows] = {};
    each([&](int i, int j) { sums[i] += weights[j] * v[i][j]; });
    reduce<Math::kColumnBits[0], Math::kColumnBits[1]>(
        sums, 0, true, [&](int i, float sum) { sink(row(i), sum); });
  }

 private:
  // Adds across the lanes that differ in the given bits. At each bit, a lane passes on half of its
  // sums and keeps the others, so n sums cost n shuffles and not n for each bit.
  template <int kBit, int... kRest, int kCount, class Sink>
  static MNO_DEVICE void reduce(const float (&sums)[kCount], int first, bool owner, Sink sink) {
    constexpr int kKept = greater(kCount / 2, 1);
    const bool upper = lane_index() & kBit;
    float kept[kKept];
    if constexpr (kCount == 1) {
      kept[0] = sums[0] + shuffle_xor(sums[0], kBit);
      owner = owner && !upper;
    } else {
      MNO_UNROLL for (int i = 0; i < kKept; ++i) {
        const float low = sums[i], high = sums[i + kKept];
        kept[i] = (upper ? high : low) + shuffle_xor(upper ? low : high, kBit);
      }
      first += upper ? kKept : 0;
    }
    if constexpr (sizeof...(kRest) > 0) {
      reduce<kRest...>(kept, first, owner, sink);
    } else if (owner) {
      MNO_UNROLL for (int i = 0; i < kKept; ++i) sink(first + i, kept[i]);
    }
  }
};

// Of the jobs of a launch, each with consecutive blocks, the one that this block works on.
template <class Job>
MNO_DEVICE const Job& own_job(const Job* jobs, int count) {
  int i = 0;
  MNO_UNROLL_BY(1) while (i + 1 < count && block_index() >= int(jobs[i + 1].first_block))++ i;
  return jobs[i];
}

MNO_DEVICE float warp_sum(float value) {
  MNO_UNROLL for (int bit = 1; bit < kWarp; bit *= 2) value += shuffle_xor(value, bit);
  return value;
}

}  // namespace mno::cuda
