// Adds partial results in a fixed order, several independent sums in a launch.
#pragma once

#include "tile.cuh"

namespace mno::cuda {

constexpr int kSumThreads = 256, kMaxSums = 24;

struct SumJob {
  Sum sum;
  int first_block;
  int ways;  // the threads that share one entry, each adding every `ways`-th part
};

struct SumParameters {
  SumJob jobs[kMaxSums];
  int count;
};

MNO_KERNEL(kSumThreads, 4) void sum_kernel(MNO_PARAMETERS SumParameters p) {
  const SumJob& job = own_job(p.jobs, p.count);
  const Sum& s = job.sum;
  const int entries = kSumThreads / job.ways, way = thread_index() / entries;
  const Index entry = Index{block_index() - job.first_block} * entries + thread_index() % entries;
  const Index row = entry / s.columns, column = entry - row * s.columns;
  float total = 0;
  if (row < s.rows) {
    const float* in = s.in + row * s.pitch + column;
    MNO_UNROLL_BY(8) for (Index i = way; i < s.parts; i += job.ways) total += in[i * s.part_size];
  }
  float* totals = reinterpret_cast<float*>(shared_memory());
  totals[thread_index()] = total;
  barrier();
  if (way != 0 || row >= s.rows) return;
  for (int w = 1; w < job.ways; ++w) total += totals[thread_index() + w * entries];
  s.out[row * s.out_pitch + column] = total;
}

}  // namespace mno::cuda
