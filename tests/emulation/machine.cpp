#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

extern "C" char __ehdr_start[], _end[];  // the bounds of this library, which holds its constants

namespace emulation {
namespace {

constexpr int kWarp = 32, kMaxThreads = 1024, kStack = 64 * 1024;

enum class State { kNew, kAtBarrier, kAtExchange, kDone };

struct Fibre {
  State state;
  Site site;
  int exchanges;
  jmp_buf resume;
};

struct Range {
  const char* begin;
  std::size_t size;
  bool holds(const char* address, std::size_t count) const {
    return address >= begin && address + count <= begin + size;
  }
};

// Who touched a word of shared memory since the last barrier.
struct Use {
  static constexpr int kNobody = -1, kMany = -2;
  int epoch, writer, reader;
};

std::mt19937 random_order(0);
std::vector<Range> tensors;
Hardware chosen;
std::string skipped, error, launches;
std::vector<char> stacks(std::size_t{kMaxThreads} * kStack);
std::vector<Use> uses;
alignas(128) char shared[256 * 1024];
Fibre fibres[kMaxThreads];
Slot slots[2][kWarp];  // two sets, because a lane may run on to its next exchange
jmp_buf scheduler;
void (*entry)(const void*);
Range parameters, block_memory;
int current = -1, block, epoch, skipping_thread;

std::string where(Site site) {
  return std::strrchr(site.file, '/') + 1 + (":" + std::to_string(site.line));
}

void suspend(State state, Site site) {
  Fibre& fibre = fibres[current];
  fibre.state = state;
  fibre.site = site;
  if (!_setjmp(fibre.resume)) _longjmp(scheduler, 1);
}

void fail(const char* what) {
  error = what + (" in thread " + std::to_string(current) + " of block " + std::to_string(block));
  _longjmp(scheduler, 1);
}

void run_fibre() {
  entry(parameters.begin);
  suspend(State::kDone, {"/end", 0});
}

void resume(int thread) {
  current = thread;
  if (!_setjmp(scheduler)) {
    if (fibres[thread].state != State::kNew) _longjmp(fibres[thread].resume, 1);
    static ucontext_t context;
    if (!context.uc_stack.ss_sp) getcontext(&context);
    context.uc_stack = {&stacks[std::size_t{kStack} * thread], 0, kStack};
    makecontext(&context, run_fibre, 0);
    setcontext(&context);
  }
  current = -1;
  if (!error.empty()) throw std::runtime_error(std::exchange(error, ""));
}

std::vector<int> shuffled(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random_order);
  return order;
}

State common_state(int first, int count) {
  const Fibre& one = fibres[first];
  for (const Fibre* other = &one; other < &one + count; ++other) {
    if (other->state != one.state || other->site.line != one.site.line) {
      throw std::runtime_error("divergent threads at " + where(one.site) + " and " +
                               where(other->site));
    }
  }
  return one.state;
}

void run_block(int threads) {
  std::memset(shared, 0xff, block_memory.size);  // NaN in every format
  for (int i = 0; i < threads; ++i) fibres[i].state = State::kNew, fibres[i].exchanges = 0;
  do {
    ++epoch;
    for (const int warp : shuffled(threads / kWarp)) {
      const std::vector<int> lanes = shuffled(kWarp);
      do {
        for (const int lane : lanes) resume(warp * kWarp + lane);
      } while (common_state(warp * kWarp, kWarp) == State::kAtExchange);
    }
  } while (common_state(0, threads) == State::kAtBarrier);
}

void touch_shared(const char* address, std::size_t size, bool write) {
  for (const char* at = address; at < address + size; at += 4) {
    Use& use = uses[(at - shared) / 4];
    if (use.epoch != epoch) use = {epoch, Use::kNobody, Use::kNobody};
    const auto other = [](int user) { return user != Use::kNobody && user != current; };
    if (other(use.writer) || (write && other(use.reader))) fail("race on shared memory");
    if (write) use.writer = current;
    if (!write) use.reader = other(use.reader) ? Use::kMany : current;
  }
}

inline void access(const char* address, std::size_t size, bool write) {
  if (current < 0 || Range{&stacks[std::size_t{kStack} * current], kStack}.holds(address, size))
    return;
  if (block_memory.holds(address, size)) return touch_shared(address, size, write);
  if (Range{shared, sizeof shared}.holds(address, 1)) fail("shared access out of bounds");
  if (!write && (parameters.holds(address, size) || (address >= __ehdr_start && address < _end)))
    return;
  for (Range& range : tensors) {
    if (range.holds(address, size)) return std::swap(range, tensors.front());
  }
  fail("global access out of bounds");
}

}  // namespace

const Hardware& hardware() { return chosen; }
int thread_index() { return current; }
int block_index() { return block; }
char* shared_memory() { return shared; }

void barrier(Site site) {
  const bool skips = !skipped.empty() && (skipping_thread < 0 || skipping_thread == current);
  if (!skips || skipped != where(site)) suspend(State::kAtBarrier, site);
}

const Slot* exchange(const void* value, std::size_t size, Site site) {
  Slot* set = slots[fibres[current].exchanges++ % 2];
  std::memcpy(set + current % kWarp, value, size);
  suspend(State::kAtExchange, site);
  return set;
}

void check_shared_row(const void* row) {
  const char* address = static_cast<const char*>(row);
  if (!block_memory.holds(address, 16) || (address - shared) % 16) fail("bad row for ldmatrix");
  touch_shared(address, 16, false);
}

void launch(const char* name, void (*kernel)(const void*), const void* data, std::size_t size,
            std::int64_t blocks, int threads, int bytes) {
  if (blocks < 1 || threads % kWarp || threads > kMaxThreads)
    throw std::runtime_error("bad launch");
  launches += name + (" " + std::to_string(blocks) + "\n");
  if (!chosen.runs) return;
  entry = kernel;
  parameters = {static_cast<const char*>(data), size};
  block_memory = {shared, static_cast<std::size_t>(bytes)};
  uses.assign(bytes / 4, {});
  for (const int index : shuffled(blocks)) {
    block = index;
    run_block(threads);
  }
}

extern "C" {

// What the instrumented kernels call.
#define MNO_ACCESS(size)                                                        \
  void __asan_load##size##_noabort(const char* at) { access(at, size, false); } \
  void __asan_store##size##_noabort(const char* at) { access(at, size, true); }
MNO_ACCESS(1);
MNO_ACCESS(2);
MNO_ACCESS(4);
MNO_ACCESS(8);
MNO_ACCESS(16);
void __asan_loadN_noabort(const char* at, std::size_t size) { access(at, size, false); }
void __asan_storeN_noabort(const char* at, std::size_t size) { access(at, size, true); }
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}
void __ubsan_handle_type_mismatch_v1(void*, void*) { fail("misaligned access"); }

// What harness.py calls.
#pragma GCC visibility push(default)
void choose_hardware(int multiprocessors, int shared, int blocks, int runs) {
  chosen = {multiprocessors, shared, blocks, runs};
}
// A line for each launch since the last call.
const char* take_launches() {
  static std::string taken;
  return (taken = std::exchange(launches, "")).c_str();
}
void forget_tensors() { tensors.clear(); }
void allow_tensor(const char* begin, std::size_t size) { tensors.push_back({begin, size}); }
// `site` is "file:line", or empty for none. A negative thread means every thread.
void skip_barrier(const char* site, int thread) {
  skipped = site;
  skipping_thread = thread;
}
#pragma GCC visibility pop
}

}  // namespace emulation
