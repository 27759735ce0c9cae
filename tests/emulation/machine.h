// An emulated GPU: one fibre for each CUDA thread, one block at a time.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulation {

// A place in the source; threads that wait together must wait at the same one.
struct Site {
  const char* file;
  int line;
};

// What each lane of a warp handed to `exchange`.
struct alignas(16) Slot {
  char bytes[32];
};

// The GPU that harness.py has chosen.
struct Hardware {
  int multiprocessors, shared_per_block;
  int blocks_per_multiprocessor;  // at most, if shared memory allows
  int runs;                       // whether a launch is run, or only recorded
};
const Hardware& hardware();

int thread_index();
int block_index();
char* shared_memory();
void barrier(Site site);
const Slot* exchange(const void* value, std::size_t size, Site site);
void check_shared_row(const void* row);

// `name` holds the type of the kernel's parameters.
void launch(const char* name, void (*entry)(const void*), const void* parameters,
            std::size_t parameter_size, std::int64_t blocks, int threads, int shared);

}  // namespace emulation
