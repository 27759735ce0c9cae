// The instruction set and the threads that the CPU back end runs on.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace mno::cpu {

// torch_parallel_for of torch/csrc/stable/c/shim.h.
using ParallelFor = int (*)(Index begin, Index end, Index grain, void (*body)(Index, Index, void*),
                            void* data);

// The sets that this processor can run, best last.
std::vector<const Kernels*> available();

// Takes the set called `isa`, or the best if that is empty.
void configure(ParallelFor parallel_for, const std::string& isa);
const Kernels& kernels();

// Calls body(worker, data) for each worker, on torch's threads.
void parallel(Index workers, void (*body)(Index, void*), void* data);

template <class Body>
void parallel(Index workers, Body body) {
  parallel(workers, [](Index worker, void* data) { (*static_cast<Body*>(data))(worker); }, &body);
}

}  // namespace mno::cpu
