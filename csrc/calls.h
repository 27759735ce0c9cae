// Plain descriptions of the work that a back end does. Shapes use the letters of
// python/mno_ext/ops/__init__.py. Every array is float32 unless it says otherwise.
#pragma once

#include <cstdint>

// Always inlined: an out-of-line copy from an AVX-512 file could be linked into baseline code.
#ifdef __CUDACC__
#define MNO_INLINE __host__ __device__ __forceinline__
#else
#define MNO_INLINE inline __attribute__((always_inline))
#endif

namespace mno {

using Index = std::int64_t;

enum class Activation { kRelu, kGelu, kSilu, kTanh };
enum class Precision { kFloat32, kTf32, kBf16 };

template <class T>
MNO_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
MNO_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
MNO_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
MNO_INLINE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// weight[row * pitch + column] and bias[row * bias_pitch].
template <class Float>
struct Linear {
  Float* weight;
  Float* bias;
  Index pitch, bias_pitch;

  MNO_INLINE Linear from_row(Index row) const {
    return {weight + row * pitch, bias + row * bias_pitch, pitch, bias_pitch};
  }
};

struct Layer {
  int inputs, outputs;
  Linear<const float> values;
  Linear<float> gradient;
  Index part_size;  // from one partial gradient to the next, once the call is scheduled

  MNO_INLINE Linear<float> part(Index i) const {
    return {gradient.weight + i * part_size, gradient.bias + i * part_size, gradient.pitch,
            gradient.bias_pitch};
  }
};

// Hidden layers on Fourier features of x, then a linear head for each group, then the clip.
//
// The point stage is this with the coefficients as the head. So is a branch network, with one
// group, its rows as the points, and its output layer as a head of `samples` rows.
struct Network {
  Index groups, samples, points;  // G, T, J
  int channels, dim;              // C, d
  const float* x;                 // (G, J, d)
  const float* frequencies;       // (frequency_count, d), in cycles
  int frequency_count;

  int depth;
  Layer* layers;  // in host memory
  Activation activation;
  Layer head;  // G T C rows; `outputs` is unused

  // Each channel's output is raw * scale + shift, clipped to [low, high].
  const float* channel_table;  // (4, C): shift, scale, low, high; or null for 0, 1, -clip, clip
  float clip;                  // infinite for none
  const std::uint8_t* mask;    // (G, T, J), or null

  // Exactly one of these three, each (G, T, J, C), says what to do.
  float* y;               // write the output
  const float* upstream;  // take the gradient of the output
  const float* target;    // take the mean squared error against this

  bool backward;           // write the gradients of the layers and the head
  float* loss;             // with a target
  float* target_gradient;  // or null
  float* x_gradient;       // or null

  MNO_INLINE Index rows() const { return samples * channels; }
  MNO_INLINE Index outputs() const { return groups * rows() * points; }
};

// One piece of a Network: some of a group's head rows at some of its points.
struct Item {
  Index group, row_split, point_split;
  Index row_begin, row_end, point_begin, point_end;
};

// How a Network is shared among workers, which are threads or thread blocks. No two workers write
// one address: each has its own part of the layers' gradients and of the loss, each point split
// its part of the head's gradient, and each row split its part of the gradient of x. The parts
// are then added in a fixed order, so results repeat bit for bit.
struct Schedule {
  Index workers, items;
  Index row_splits, rows_per_split, point_splits, points_per_split;

  MNO_INLINE Index first_item(Index worker) const {
    return worker * (items / workers) + lesser(worker, items % workers);
  }
  MNO_INLINE Item item(const Network& net, Index i) const {
    const Index p = i % point_splits, r = i / point_splits % row_splits;
    return {i / point_splits / row_splits,
            r,
            p,
            r * rows_per_split,
            lesser((r + 1) * rows_per_split, net.rows()),
            p * points_per_split,
            lesser((p + 1) * points_per_split, net.points)};
  }
};

struct Job {
  Network network;
  Schedule schedule;
};

// data[outer * outer_stride + inner * inner_stride + row * row_stride + column * column_stride].
template <class Float>
struct Matrices {
  Float* data;
  Index row_stride, column_stride, outer_stride = 0, inner_stride = 0;

  MNO_INLINE Matrices transposed() const {
    return {data, column_stride, row_stride, outer_stride, inner_stride};
  }
  MNO_INLINE Float* at(Index outer, Index inner) const {
    return data + outer * outer_stride + inner * inner_stride;
  }
};

// outer x inner products c = a b, each (rows, depth) by (depth, columns). The columns of c are
// adjacent, and so are the rows or the columns of a and of b.
struct Product {
  Index rows, columns, depth;
  Matrices<const float> a, b;
  Matrices<float> c;
  Index outer = 1, inner = 1;
  bool accumulate = false;
};

// out[row * out_pitch + column] = sum over part of in[part * part_size + row * pitch + column].
struct Sum {
  const float* in;
  float* out;
  Index parts, part_size, rows, columns, pitch, out_pitch;
};

// The non-zeros of theta sorted along one axis; python/mno_ext/ops/sparse.py makes them.
// A plan can reach an operator from anywhere, so reading one clamps every index.
struct SparseAxis {
  struct Entry {
    std::uint32_t first, second, value;
  };
  const std::uint32_t* offsets;
  const Entry* entries;
  std::uint32_t rank, first_rank, second_rank, count;

  MNO_INLINE std::uint32_t begin(Index i) const { return lesser(offsets[i], count); }
  MNO_INLINE Entry entry(Index e) const {
    return {lesser(entries[e].first, first_rank - 1), lesser(entries[e].second, second_rank - 1),
            lesser(entries[e].value, count - 1)};
  }
};

// z_l = sum_pk theta_pkl l_p b_k for each of the S = G T I samples, or its gradients.
struct SparseSum {
  Index groups, tasks, inputs;
  SparseAxis axes[3];
  const float* values;  // null for ones
  const float* left;    // l (P, G T)
  const float* right;   // b (H, G I)
  float* z;             // (N, S); null for the backward pass

  const float* z_gradient;  // (N, S)
  float* left_gradient;     // (P, runs), for each run
  float* right_gradient;    // (H, S), for each sample
  float* value_gradient;    // null with the values

  Index run;  // each task's inputs are taken in runs of this many

  // If `size` is not zero, the sum goes on to the coefficients z head, and its backward pass starts
  // from their gradient.
  struct Head {
    Index size;           // K
    const float* values;  // (N, K)
    const float* z;       // from the forward pass
    float* coefficients;  // (S, K), or their gradient
    float* gradient;
  } head;

  MNO_INLINE Index runs() const { return groups * tasks * ceil_div(inputs, run); }
  MNO_INLINE Index samples() const { return groups * tasks * inputs; }
  MNO_INLINE Index task_of(Index sample) const { return sample / inputs; }
  MNO_INLINE Index input_of(Index sample) const {
    return sample / (tasks * inputs) * inputs + sample % inputs;
  }
};

}  // namespace mno
