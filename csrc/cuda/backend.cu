// The CUDA back end. Every launch goes to the caller's stream, and nothing here allocates or
// synchronises, so CUDA graphs capture it. There are no atomics, so it is always deterministic.
#include "launchers.h"
#include "sparse_kernel.cuh"
#include "sum_kernel.cuh"

namespace mno::cuda {
namespace {

const Launchers& launchers_for(Precision precision) {
  if (precision == Precision::kBf16) return launchers_Bf16();
  return precision == Precision::kTf32 ? launchers_Tf32() : launchers_Fma();
}

}  // namespace

std::string problem(int device) {
  try {
    Gpu(device).prepare(sum_kernel);
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace mno::cuda

namespace mno::backend {

using namespace cuda;

// 32 MB holds the matrices of a default batch's 512 tasks. A second slab is five more launches.
const Index kContractionBudget = 1 << 23;

bool fits(int width, int depth, Precision precision, int device) {
  return launchers_for(precision).fits(width, depth, device);
}

std::vector<Grain> grains(const std::vector<Network>& networks, Context& context) {
  return launchers_for(context.precision).grains(networks, context);
}

void run(const std::vector<Job>& jobs, Context& context) {
  launchers_for(context.precision).networks(jobs, context);
}

void run(const std::vector<Product>& products, Context& context) {
  launchers_for(context.precision).products(products, context);
}

void run(const std::vector<Sum>& sums, Context& context) {
  const Gpu gpu(context.device);
  for (std::size_t next = 0; next < sums.size();) {
    SumParameters parameters{};
    Index blocks = 0;
    while (next < sums.size() && parameters.count < kMaxSums) {
      const Sum& sum = sums[next++];
      // About 16 parts a thread, but no fewer than eight neighbouring entries, a memory sector.
      int ways = 1;
      while (ways * 16 < sum.parts && ways < kSumThreads / 8) ways *= 2;
      parameters.jobs[parameters.count++] = {sum, static_cast<int>(blocks), ways};
      blocks += ceil_div(sum.rows * sum.columns, kSumThreads / ways);
    }
    gpu.launch(sum_kernel, blocks, kSumThreads, kSumThreads * sizeof(float), context.stream,
               parameters);
  }
}

void arrange(SparseSum& sum, Context&) {
  sum.run = 1;
  sum.head = {};
}

void run(const SparseSum& sum, Context& context) {
  const Gpu gpu(context.device);
  const Index tiles = ceil_div(sum.samples(), kSparseTile), count = sum.axes[0].count;
  const Index wanted = 2 * gpu.multiprocessors;
  const Index rank = sum.z ? sum.axes[2].rank : greater(sum.axes[0].rank, sum.axes[1].rank);
  // Each sample split holds a copy of the values' gradient.
  const Index most = sum.value_gradient ? greater<Index>(kContractionBudget / count, 1) : wanted;
  const Index sample_splits = lesser(tiles, lesser(wanted, most));
  const Index index_splits = lesser(ceil_div(rank, kSparseWarps), wanted / sample_splits);
  SparseParameters parameters{sum, static_cast<int>(sample_splits), static_cast<int>(index_splits)};
  std::vector<Sum> sums;
  split_array(parameters.sum.value_gradient, count, sample_splits, context, sums);
  gpu.launch(sparse_kernel, (sum.z ? 1 : 2) * sample_splits * index_splits, kSparseThreads, 0,
             context.stream, parameters);
  if (!sums.empty()) run(sums, context);
}

}  // namespace mno::backend
