// Shares a stack of spectral layers among torch's threads.
#include "spectral.h"

#include <algorithm>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "../backend.h"
#include "sharing.h"

namespace mno::cpu {
namespace {

// A team takes its samples through one layer after another, so that a layer's multipliers stay in
// the cache. If nothing is kept, it takes this many at a time, which bounds the memory.
constexpr Index kSamplesAtOnce = 8;

// malloc maps a large array afresh for every call, and faulting in its small pages would take a
// good part of the forward pass. So this asks for large pages, as NumPy does.
void prefer_large_pages([[maybe_unused]] float* array, [[maybe_unused]] Index count) {
#ifdef __linux__
  constexpr Index kPage = 2 << 20;
  const Index address = reinterpret_cast<std::uintptr_t>(array), begin = round_up(address, kPage);
  const Index bytes = (address + count * Index{sizeof(float)} - begin) / kPage * kPage;
  if (bytes > kPage) madvise(reinterpret_cast<void*>(begin), bytes, MADV_HUGEPAGE);
#endif
}

// The L matrices of `from` (L, rows, columns), or their transposes, with padded rows.
class PaddedMatrices {
 public:
  PaddedMatrices(const float* from, Index count, Index rows, Index columns, bool transposed,
                 Context& context) {
    const Index high = transposed ? columns : rows, wide = transposed ? rows : columns;
    const Index pitch = round_up(wide, kMostLanes);
    const Index row_step = transposed ? 1 : columns, column_step = transposed ? columns : 1;
    size_ = high * pitch;
    float* to = data_ = context.allocate(count * size_ + kMostLanes);  // rows are read from within
    for (Index l = 0; l < count; ++l, from += rows * columns) {
      for (Index i = 0; i < high; ++i, to += pitch) {
        for (Index j = 0; j < wide; ++j) to[j] = from[i * row_step + j * column_step];
        std::fill(to + wide, to + pitch, 0);
      }
    }
  }

  const float* operator[](Index layer) const { return data_ + layer * size_; }

 private:
  float* data_;
  Index size_;
};

// An array of which each of several workers has a copy, to be added up at the end.
struct Parts {
  float* data;
  Index size;

  Parts(float* array, Index size, Index count, bool zero, Context& context, std::vector<Sum>& sums)
      : data(array), size(array ? size : 0) {
    split_array(data, size, count, context, sums);
    if (zero) std::fill_n(data, count * this->size, 0);
  }

  float* operator[](Index i) const { return data + i * size; }
};

}  // namespace

void run(const SpectralStack& s, Context& context) {
  const Kernels& set = kernels();
  const Index channels = s.channels, hidden = s.hidden, points = s.plan.points;
  const double layer_work = points * channels * (5.0 * hidden + 100);
  const Index teams =
      lesser(s.samples, workers_for(layer_work * s.layers * s.samples, context.threads));
  // Members wait for each other twice in a layer.
  const Index members =
      teams < s.samples ? 1 : workers_for(layer_work / 2, context.threads / teams);
  const Index workers = teams * members, most = ceil_div(s.samples, teams);
  const Index at_once = s.kept ? most : lesser(most, kSamplesAtOnce);

  if (s.kept && !s.backward) prefer_large_pages(s.kept, s.layers * s.samples * s.kept_size());
  const PaddedMatrices up(s.weights.up, s.layers, 2 * hidden, 2 * channels, !s.backward, context);
  const PaddedMatrices down(s.weights.down, s.layers, channels, hidden, !s.backward, context);
  const Index fields = s.backward ? 1 : s.kept ? 0 : 2 * at_once;
  const Index field_size = round_up(fields * points * channels, kMostLanes);
  const Index scratch_size = set.spectral_scratch(s, members);
  float* const scratch = context.allocate(workers * scratch_size + teams * field_size);

  std::vector<Sum> sums;
  const SpectralWeights<float>& g = s.gradients;
  const Index calls = s.samples * s.layers, modes = s.layers * s.rank * s.plan.mode_count;
  const Parts of_tasks(g.tasks, calls * s.rank, members, true, context, sums);
  const Parts of_multipliers(g.multipliers, modes * 2 * channels, teams, false, context, sums);
  const Parts of_shifts(g.shifts, calls * 2 * hidden, members, true, context, sums);
  const Parts of_up(g.up, s.layers * 4 * hidden * channels, workers, true, context, sums);
  const Parts of_down(g.down, s.layers * hidden * channels, workers, true, context, sums);

  // Does the first half, the last half or both of a layer, counted in the order of the pass.
  const auto work = [&](Index worker, Index start, Index step, bool first, bool last) {
    const Index team = worker / members, member = worker % members;
    const Index layer = s.backward ? s.layers - 1 - step : step;
    const Index begin = share(s.samples, team, teams) + start;
    const Index end = lesser(begin + at_once, share(s.samples, team + 1, teams));
    if (begin >= end) return;
    set.spectral(s, {layer,
                     begin,
                     end,
                     member,
                     members,
                     s.backward ? last : first,
                     s.backward ? first : last,
                     up[layer],
                     down[layer],
                     scratch + workers * scratch_size + team * field_size,
                     scratch + worker * scratch_size,
                     {of_tasks[member], of_multipliers[team], of_shifts[member], of_up[worker],
                      of_down[worker]}});
  };
  if (members == 1) {
    parallel(workers, [&](Index worker) {
      for (Index start = 0; start < most; start += at_once) {
        for (Index step = 0; step < s.layers; ++step) work(worker, start, step, true, true);
      }
    });
  } else {
    for (Index half = 0; half < 2 * s.layers; ++half) {
      parallel(workers, [&](Index worker) { work(worker, 0, half / 2, half % 2 == 0, half % 2); });
    }
  }
  if (!sums.empty()) backend::run(sums, context);
}

}  // namespace mno::cpu
