// The sparse triple sum and its gradients. Samples lie across the lanes, and each warp streams the
// non-zeros that meet one index of one axis, so every sum is a gather.
#pragma once

#include "tile.cuh"

namespace mno::cuda {

// Two samples a lane share the cost of passing each non-zero around the warp. A block's factors,
// 64 samples of each, then still fit in L1 at ranks of a few hundred.
constexpr int kSamplesPerLane = 2, kSparseTile = kSamplesPerLane * kWarp;
constexpr int kSparseThreads = 384, kSparseWarps = kSparseThreads / kWarp;

// Blocks are numbered by (pass, sample split, index split). The backward pass has two passes, over
// the axes of l and of b; the second also gives each sample split's part of the values' gradient.
struct SparseParameters {
  SparseSum sum;
  int sample_splits, index_splits;
};

// A factor (rank, pitch), at this lane's samples.
struct Factor {
  const float* samples[kSamplesPerLane];
  Index pitch;
  MNO_DEVICE float at(std::uint32_t index, int s) const { return samples[s][index * pitch]; }
};

template <bool kValueGradient>
MNO_DEVICE void gather(const SparseSum& sum, const SparseAxis& axis, const Factor& first,
                       const Factor& second, const Factor& own, float* out, Index tile, Index index,
                       float* value_gradient, bool add) {
  float total[kSamplesPerLane] = {}, weight[kSamplesPerLane] = {};
  const auto sample = [&](int s) { return tile * kSparseTile + s * kWarp + lane_index(); };
  MNO_UNROLL for (int s = 0; s < kSamplesPerLane; ++s) {
    if (kValueGradient && sample(s) < sum.samples()) weight[s] = own.at(index, s);
  }
  for (Index e = axis.begin(index), end = axis.begin(index + 1); e < end; e += kWarp) {
    const int count = lesser<Index>(end - e, kWarp);
    const SparseAxis::Entry entry = axis.entry(e + lesser(lane_index(), count - 1));
    const float value = sum.values ? sum.values[entry.value] : 1.0f;
    float gradient = 0;
    MNO_UNROLL_BY(4) for (int i = 0; i < count; ++i) {
      const std::uint32_t a = shuffle(entry.first, i), b = shuffle(entry.second, i);
      const float v = shuffle(value, i);
      float dot = 0;
      MNO_UNROLL for (int s = 0; s < kSamplesPerLane; ++s) {
        const float pair = first.at(a, s) * second.at(b, s);
        total[s] += v * pair;
        dot += pair * weight[s];
      }
      if constexpr (kValueGradient) {
        dot = warp_sum(dot);
        if (lane_index() == i) gradient = dot;
      }
    }
    if (kValueGradient && lane_index() < count) {
      value_gradient[entry.value] = add ? value_gradient[entry.value] + gradient : gradient;
    }
  }
  MNO_UNROLL for (int s = 0; s < kSamplesPerLane; ++s) {
    if (sample(s) < sum.samples()) out[index * sum.samples() + sample(s)] = total[s];
  }
}

MNO_KERNEL(kSparseThreads, 2) void sparse_kernel(MNO_PARAMETERS SparseParameters p) {
  const SparseSum& sum = p.sum;
  const int index_split = block_index() % p.index_splits, rest = block_index() / p.index_splits;
  const int sample_split = rest % p.sample_splits, axis = sum.z ? 2 : rest / p.sample_splits;
  const Index samples = sum.samples();
  for (Index tile = sample_split; tile * kSparseTile < samples; tile += p.sample_splits) {
    Factor l{{}, sum.groups * sum.tasks}, b{{}, sum.groups * sum.inputs}, dz{{}, samples};
    MNO_UNROLL for (int s = 0; s < kSamplesPerLane; ++s) {
      const Index sample = lesser(tile * kSparseTile + s * kWarp + lane_index(), samples - 1);
      l.samples[s] = sum.left + sum.task_of(sample);
      b.samples[s] = sum.right + sum.input_of(sample);
      dz.samples[s] = sum.z_gradient + sample;
    }
    const SparseAxis& plan = sum.axes[axis];
    for (Index i = index_split * kSparseWarps + warp_index(); i < plan.rank;
         i += p.index_splits * kSparseWarps) {
      if (axis == 2) {
        gather<false>(sum, plan, l, b, b, sum.z, tile, i, nullptr, false);
      } else if (axis == 0) {
        gather<false>(sum, plan, b, dz, b, sum.left_gradient, tile, i, nullptr, false);
      } else if (!sum.value_gradient) {
        gather<false>(sum, plan, l, dz, b, sum.right_gradient, tile, i, nullptr, false);
      } else {
        gather<true>(sum, plan, l, dz, b, sum.right_gradient, tile, i,
                     sum.value_gradient + Index{sample_split} * plan.count, tile != sample_split);
      }
    }
  }
}

}  // namespace mno::cuda
