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

int thread_index();
int block_index();
char* shared_memory();
void barrier(Site site);
const Slot* exchange(const void* value, std::size_t size, Site site);
void check_shared_row(const void* row);

void launch(void (*entry)(const void*), const void* parameters, std::size_t parameter_size,
            std::int64_t blocks, int threads, int shared);

}  // namespace emulation
