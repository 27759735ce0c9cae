// How work is shared among threads. Work is counted in multiply-adds.
#pragma once

#include "runtime.h"

namespace mno::cpu {

// Waking a thread takes a few microseconds, in which a core does about this much.
constexpr double kWorkPerThread = 2e5;
// A float that is only read and added takes as long as this.
constexpr double kWorkPerLoad = 16;

inline Index workers_for(double work, Index threads) {
  return static_cast<Index>(lesser<double>(threads, 1 + work / kWorkPerThread));
}

// Where worker `i` of `workers` starts among `count` pieces.
inline Index share(Index count, Index i, Index workers) { return count * i / workers; }

// Packing a panel of b costs as much as about four more rows, or twelve if it is transposed. A
// single vector of columns waits on its sums, and takes nearly as long as two.
inline double work_of(const Product& p) {
  const Index rows = p.rows + (p.b.column_stride == 1 ? 4 : 12);
  const Index columns = greater<Index>(round_up(p.columns, kMostLanes), 2 * kMostLanes);
  return 1.0 * p.outer * p.inner * rows * columns * p.depth;
}

// The products lie along a line, each as long as its work, and every worker
// takes an equal stretch.
inline void multiply(const std::vector<Product>& products, Index threads) {
  double work = 0;
  for (const Product& p : products) work += work_of(p);
  const Index workers = workers_for(work, threads);
  parallel(workers, [&](Index worker) {
    double before = 0;
    for (const Product& p : products) {
      const auto start = [&](Index i) {
        const double fraction = i < workers ? (work * i / workers - before) / work_of(p) : 1;
        return static_cast<Index>(greater(0.0, lesser(fraction, 1.0)) * length_of(p) + 0.5);
      };
      kernels().product(p, start(worker), start(worker + 1));
      before += work_of(p);
    }
  });
}

}  // namespace mno::cpu
