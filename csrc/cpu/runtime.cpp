#include "runtime.h"

#include <atomic>
#include <stdexcept>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace mno::cpu {
namespace {

std::atomic<ParallelFor> torch_parallel_for;
std::atomic<const Kernels*> chosen;

// Subnormal gradients make late training several times slower on x86, so the kernels flush them.
// The flags belong to the thread, which is torch's, so they are put back.
struct FlushSubnormals {
#ifdef __x86_64__
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

struct Task {
  void (*body)(Index, void*);
  void* data;
};

void run_workers(Index begin, Index end, void* data) {
  [[maybe_unused]] const FlushSubnormals flush;
  const Task& task = *static_cast<Task*>(data);
  for (Index worker = begin; worker < end; ++worker) task.body(worker, task.data);
}

}  // namespace

std::vector<const Kernels*> available() {
  std::vector<const Kernels*> sets{&baseline::kernels};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back(&avx2::kernels);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
      sets.push_back(&avx512::kernels);
    }
  }
#endif
  return sets;
}

void configure(ParallelFor parallel_for, const std::string& isa) {
  const Kernels* found = nullptr;
  std::string names;
  for (const Kernels* set : available()) {
    if (isa.empty() || isa == set->name) found = set;
    names += std::string(names.empty() ? "" : ", ") + set->name;
  }
  if (!found) {
    throw std::invalid_argument("MNO_EXT_ISA is '" + isa + "', but this processor runs " + names);
  }
  torch_parallel_for = parallel_for;
  chosen = found;
}

const Kernels& kernels() {
  if (!chosen) throw std::logic_error("mno_ext: the CPU back end is not configured");
  return *chosen;
}

void parallel(Index workers, void (*body)(Index, void*), void* data) {
  Task task{body, data};
  if (workers == 1) return run_workers(0, 1, &task);
  if (torch_parallel_for.load()(0, workers, 1, run_workers, &task) != 0) {
    throw std::runtime_error("mno_ext: torch_parallel_for failed");
  }
}

}  // namespace mno::cpu
