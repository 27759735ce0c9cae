// The optimiser's new bases: the Q of each factor, whose columns are first sorted by its diagonal.
// These are Householder's reflections, with LAPACK's signs. A warp holds a column in registers.
#pragma once

#include "tile.cuh"

namespace mno::cuda {

constexpr int kLongestBasis = 512, kMaxBases = 64;
constexpr int kReflectorThreads = 512, kReflectorBytes = 4 * kLongestBasis * sizeof(float);
constexpr int kBasisThreads = 128, kBasisColumns = kBasisThreads / kWarp;

// Each array holds a (size, size) matrix for each slice.
struct BasisJob {
  const float* factor;
  float* reflectors;  // row k is v, for the reflection I - v v^T
  float* order;       // row j is the unit vector of the factor's j-th column in the new order
  float* turn;        // row j is column j of Q
  int size, slices, first_block;
};

struct BasisParameters {
  BasisJob jobs[kMaxBases];
  int count;
};

class Column {
 public:
  template <class Value>
  MNO_DEVICE Column(int size, Value value) : size_(size) {
    MNO_UNROLL for (int r = 0; r < kCount; ++r) v_[r] = 0;
    each([&](int i, float& entry) { entry = value(i); });
  }

  template <class Visit>
  MNO_DEVICE void each(Visit visit) {
    MNO_UNROLL for (int r = 0; r < kCount; ++r) {
      if (r * kWarp + lane_index() < size_) visit(r * kWarp + lane_index(), v_[r]);
    }
  }

  MNO_DEVICE void write(float* to) {
    each([&](int i, float entry) { to[i] = entry; });
  }

  // A column's scale does not change Q, and at this one a square neither overflows nor vanishes.
  MNO_DEVICE void normalise() {
    float largest = 1e-30f;
    each([&](int, float entry) { largest = fmaxf(largest, fabsf(entry)); });
    MNO_UNROLL for (int bit = 1; bit < kWarp; bit *= 2) {
      largest = fmaxf(largest, shuffle_xor(largest, bit));
    }
    const float scale = 1 / largest;
    each([&](int, float& entry) { entry = flushed(entry * scale); });
  }

  MNO_DEVICE void reflect(const float* vector) {
    Column v(size_, [&](int i) { return vector[i]; });
    float dot = 0;
    MNO_UNROLL for (int r = 0; r < kCount; ++r) dot += v.v_[r] * v_[r];
    dot = warp_sum(dot);
    MNO_UNROLL for (int r = 0; r < kCount; ++r) v_[r] -= dot * v.v_[r];
  }

  // Becomes the vector of the reflection that clears it below row k; zero if it is clear already.
  MNO_DEVICE void become_reflector(int k) {
    float pivot = 0, below = 0;
    each([&](int i, float& entry) {
      entry = i < k ? 0 : flushed(entry);
      pivot += i == k ? entry : 0;
      below += i == k ? 0 : entry * entry;
    });
    pivot = warp_sum(pivot), below = warp_sum(below);
    pivot += copysignf(sqrtf(pivot * pivot + below), pivot);
    const float scale = below == 0 ? 0 : sqrtf(2 / (pivot * pivot + below));
    each([&](int i, float& entry) { entry = scale * (i == k ? pivot : entry); });
  }

 private:
  static constexpr int kCount = kLongestBasis / kWarp;

  // What remains has a normal square.
  static MNO_DEVICE float flushed(float x) { return fabsf(x) < 1e-18f ? 0 : x; }

  const int size_;
  float v_[kCount];
};

// A block for each matrix. Its warps take a column each, apply the earlier reflections without
// waiting for one another, and then make their own in turn.
MNO_KERNEL(kReflectorThreads, 1) void reflector_kernel(MNO_PARAMETERS BasisParameters p) {
  constexpr int kWarps = kReflectorThreads / kWarp;
  static_assert(kReflectorThreads >= kLongestBasis);
  const BasisJob& job = own_job(p.jobs, p.count);
  const int n = job.size, thread = thread_index();
  const Index start = Index{block_index() - job.first_block} * n * n;
  const float* factor = job.factor + start;
  float* reflectors = job.reflectors + start;
  float* diagonal = reinterpret_cast<float*>(shared_memory());
  int* order = reinterpret_cast<int*>(diagonal + kLongestBasis);
  const auto latest = [&](int k) { return diagonal + (2 + k % 2) * kLongestBasis; };

  if (thread < n) diagonal[thread] = fminf(factor[thread * (n + 1)], INFINITY);  // NaN is largest
  barrier();
  if (thread < n) {
    const float own = diagonal[thread];
    int rank = 0;
    MNO_UNROLL_BY(4) for (int i = 0; i < n; ++i) {
      rank += diagonal[i] > own || (diagonal[i] == own && i < thread);
    }
    order[rank] = thread;
  }
  barrier();

  MNO_UNROLL_BY(1) for (int first = 0; first < n; first += kWarps) {
    const int own = first + warp_index(), source = order[lesser(own, n - 1)];
    Column column(n, [&](int i) { return factor[i * n + source]; });
    if (own < n) column.normalise();
    MNO_UNROLL_BY(1) for (int k = 0; k < lesser(first + kWarps, n); ++k) {
      if (k == own) {
        column.become_reflector(k);
        column.write(latest(k)), column.write(reflectors + k * n);
        column.each([&](int i, float) { job.order[start + k * n + i] = i == source; });
      }
      if (k >= first) barrier();
      if (k < own && own < n) column.reflect(k < first ? reflectors + k * n : latest(k));
    }
  }
}

// A warp for each column of Q, which is a unit vector after the reflections up to its own.
MNO_KERNEL(kBasisThreads, 4) void basis_kernel(MNO_PARAMETERS BasisParameters p) {
  const BasisJob& job = own_job(p.jobs, p.count);
  const int n = job.size, row = (block_index() - job.first_block) * kBasisColumns + warp_index();
  if (row >= job.slices * n) return;
  const int own = row % n;
  Column column(n, [&](int i) { return i == own; });
  MNO_UNROLL_BY(1) for (int k = 0; k <= own; ++k) {
    column.reflect(job.reflectors + Index{row - k} * n);
  }
  column.write(job.turn + Index{row} * n);
}

}  // namespace mno::cuda
