// Shares each call among torch's threads.
#include "../backend.h"

#include <atomic>

#include "sharing.h"

namespace mno::backend {
namespace {

using cpu::kTile, cpu::kWorkPerLoad, cpu::share, cpu::workers_for;

// A long job is cut into several parts for each thread, so that a slow core takes fewer. A part of
// this much work hides the cost of its own copy of the gradients.
constexpr double kWorkPerPart = 2e7, kPartsPerThread = 16;
// A part adds at most this many tiles into one float, which bounds the rounding error.
constexpr Index kTilesPerPart = 1024;
// Each sparse tile reads all of the head and of its gradient, so both must stay in L2. Tiles also
// take the head only if there are enough samples to fill one for each thread.
constexpr Index kLargestTiledHead = 1 << 16;

Index runs_per_tile(const SparseSum& sum) {
  return cpu::sparse_sets(sum.run) * cpu::kernels().lanes;
}

}  // namespace

// 1 MB, so that the matrices are still in L2 when the inputs meet them.
const Index kContractionBudget = 1 << 18;

bool fits(int, int, Precision, int) { return true; }

std::vector<Grain> grains(const std::vector<Network>& networks, Context& context) {
  std::vector<Grain> found;
  for (const Network& net : networks) {
    double work = static_cast<double>(net.rows()) * net.head.inputs;
    for (int l = 0; l < net.depth; ++l) work += 1.0 * net.layers[l].inputs * net.layers[l].outputs;
    work *= static_cast<double>(net.groups) * round_up(net.points, cpu::kMostLanes);
    // Many rows at few points are better split by rows, so that tiles stay whole.
    const Index points = net.rows() > 4 * kTile ? kTile : cpu::kMostLanes;
    const Index threads = workers_for(work, context.threads);
    // Each part of a shared group also needs a copy of the head's gradient.
    const Index balance =
        net.groups == 1 ? 1 : lesser(kPartsPerThread, 1 + work / kWorkPerPart / threads);
    const Index tiles = net.groups * ceil_div(net.points, kTile);
    const Index parts = greater(balance, ceil_div(tiles, kTilesPerPart * threads));
    found.push_back({parts * threads, points, 4 * kTile});
  }
  return found;
}

void run(const std::vector<Job>& jobs, Context& context) {
  const cpu::Kernels& kernels = cpu::kernels();
  Index size = 0, workers = 0;
  for (const Job& job : jobs) {
    size = greater(size, kernels.network_scratch(job.network));
    workers = greater(workers, job.schedule.workers);
  }
  const Index threads = lesser<Index>(workers, context.threads);
  float* scratch = context.allocate(threads * size);
  // Which thread does a worker's share changes no bit of the result.
  std::atomic<Index> next = 0;
  cpu::parallel(threads, [&](Index thread) {
    for (Index worker; (worker = next++) < workers;) {
      for (const Job& job : jobs) {
        if (worker < job.schedule.workers) kernels.network(job, worker, scratch + thread * size);
      }
    }
  });
}

void run(const std::vector<Product>& products, Context& context) {
  cpu::multiply(products, context.threads);
}

void run(const std::vector<Sum>& sums, Context& context) {
  const cpu::Kernels& kernels = cpu::kernels();
  double work = 0;
  for (const Sum& s : sums) work += kWorkPerLoad * s.parts * s.rows * s.columns;
  const Index workers = workers_for(work, context.threads);
  cpu::parallel(workers, [&](Index worker) {
    for (const Sum& s : sums) {
      kernels.sum(s, share(s.rows, worker, workers), share(s.rows, worker + 1, workers));
    }
  });
}

void arrange(SparseSum& sum, Context& context) {
  SparseSum trial = sum;
  Index best = 0, least = 0;
  for (const Index run : {1, 4, 8}) {
    trial.run = run;
    const Index tiles = ceil_div(trial.runs(), runs_per_tile(trial));
    // In loads of a vector: decoding a non-zero, then each set's l and inputs.
    const Index cost = ceil_div(tiles, context.threads) * (2 + cpu::sparse_sets(run) * (2 + run));
    if (!best || cost < least) best = run, least = cost;
  }
  sum.run = best;
  const bool small = sum.axes[2].rank * sum.head.size <= kLargestTiledHead;
  if (!small || sum.samples() < kTile * context.threads) sum.head = {};
}

void run(const SparseSum& sum, Context& context) {
  const cpu::Kernels& kernels = cpu::kernels();
  const Index runs = runs_per_tile(sum), tiles = ceil_div(sum.runs(), runs);
  const Index count = sum.axes[0].count;
  const double work =
      (kWorkPerLoad * count + 1.0 * sum.head.size * sum.axes[2].rank) * sum.samples();
  const Index workers = lesser(tiles, workers_for(work, context.threads));
  const Index rows = 2 * Index{sum.axes[0].rank} +
                     sum.run * (Index{sum.axes[1].rank} + sum.axes[2].rank + sum.head.size);
  const Index size = round_up(rows * runs + count, kTile);
  float* scratch = context.allocate(workers * size);
  // Each worker has its own part of the gradients that all samples share.
  const Index area = sum.axes[2].rank * sum.head.size;
  SparseSum parts = sum;
  std::vector<Sum> sums;
  split_array(parts.value_gradient, count, workers, context, sums);
  split_array(parts.head.gradient, area, workers, context, sums);
  cpu::parallel(workers, [&](Index worker) {
    SparseSum own = parts;
    if (own.value_gradient) own.value_gradient += worker * count;
    if (own.head.gradient) own.head.gradient += worker * area;
    kernels.sparse(own, share(tiles, worker, workers) * runs,
                   lesser(share(tiles, worker + 1, workers) * runs, sum.runs()),
                   scratch + worker * size);
  });
  if (!sums.empty()) run(sums, context);
}

}  // namespace mno::backend
