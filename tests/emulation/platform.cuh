// The names of csrc/cuda/platform/platform.cuh for a host compiler, with the lane layouts that the
// PTX manual gives for ldmatrix and mma.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>
#include <typeinfo>

#include "machine.h"

#define MNO_DEVICE inline
#define MNO_KERNEL(threads, blocks) inline
#define MNO_PARAMETERS const
#define MNO_UNROLL
#define MNO_UNROLL_BY(count)
#define MNO_HERE emulation::Site site = {__builtin_FILE(), __builtin_LINE()}
// The emulation's own loads and stores are not the kernel's.
#define MNO_UNCHECKED __attribute__((no_sanitize("kernel-address", "alignment"), noinline))

namespace mno::cuda {

using Word = std::uint32_t;
using emulation::block_index;
using emulation::shared_memory;
using emulation::thread_index;

inline void barrier(MNO_HERE) { emulation::barrier(site); }
inline int opaque(int value) { return value; }
inline float load_if(bool wanted, const float* from) { return wanted ? *from : 0; }
inline void store_if(bool wanted, float* to, float value) {
  if (wanted) *to = value;
}
inline void prefetch(const void* address) { (void)*static_cast<const volatile char*>(address); }

template <class T>
MNO_UNCHECKED T shuffle(T value, int lane, MNO_HERE) {
  return *reinterpret_cast<const T*>(emulation::exchange(&value, sizeof value, site) + lane);
}
inline float shuffle_xor(float value, int mask, MNO_HERE) {
  return shuffle(value, thread_index() % 32 ^ mask, site);
}

struct ScalarMath {
  static float abs(float x) { return std::fabs(x); }
  static float exp2(float x) { return std::exp2(x); }
  static float reciprocal(float x) { return 1 / x; }
  static float sine(float turns, int quarters) {
    return std::sin(M_PI * (2.0 * turns + 0.5 * quarters));
  }
};

#define MNO_FLOAT(bits) __builtin_bit_cast(float, static_cast<Word>(bits))

inline float bits_to_float(Word bits) { return MNO_FLOAT(bits); }

inline Word round_away(float x, int dropped) {
  const Word bits = __builtin_bit_cast(Word, x), half = 1u << (dropped - 1);
  return x != x ? 0x7fc00000u : (bits + half - 1 + (bits >> dropped & 1)) >> dropped << dropped;
}
inline float round_to_tf32(float x) { return MNO_FLOAT(round_away(x, 13)); }
inline Word round_to_bf16(float low, float high) {
  return round_away(low, 16) >> 16 | round_away(high, 16);
}

template <bool kTranspose>
MNO_UNCHECKED void load_matrices(Word (&to)[4], const void* row, MNO_HERE) {
  emulation::check_shared_row(row);
  const emulation::Slot* rows = emulation::exchange(row, 16, site);
  const int g = thread_index() % 32 / 4, t = thread_index() % 4;
  for (int q = 0; q < 4; ++q) {
    to[q] = 0;
    for (int half = 0; half < 2; ++half) {
      const int r = kTranspose ? 2 * t + half : g, c = kTranspose ? g : 2 * t + half;
      to[q] |= Word{reinterpret_cast<const std::uint16_t*>(rows + 8 * q + r)[c]} << 16 * half;
    }
  }
}

// Lane 4 g + t holds rows g and g + 8 of a, and column g of b, at words t and t + 4 of the depth.
// A word is two bf16 values or one TF32 value.
template <class T>
MNO_UNCHECKED void mma(float* upper, float* lower, const T (&a)[4], T b0, T b1, MNO_HERE) {
  const T own[6] = {a[0], a[1], a[2], a[3], b0, b1};
  const emulation::Slot* lanes = emulation::exchange(own, sizeof own, site);
  const int g = thread_index() % 32 / 4, t = thread_index() % 4;
  for (int entry = 0; entry < 4; ++entry) {
    const int low = entry / 2, column = 2 * t + entry % 2;
    float& sum = (low ? lower : upper)[entry % 2];
    for (int k = 0; k < 8; ++k) {
      const Word x = reinterpret_cast<const Word*>(lanes + 4 * g + k % 4)[k / 4 * 2 + low];
      const Word y = reinterpret_cast<const Word*>(lanes + 4 * column + k % 4)[4 + k / 4];
      if constexpr (std::is_same_v<T, float>) {
        sum += MNO_FLOAT(x >> 13 << 13) * MNO_FLOAT(y >> 13 << 13);
      } else {
        sum += MNO_FLOAT(x << 16) * MNO_FLOAT(y << 16);
        sum += MNO_FLOAT(x >> 16 << 16) * MNO_FLOAT(y >> 16 << 16);
      }
    }
  }
}

struct Gpu {
  int multiprocessors = emulation::hardware().multiprocessors;
  int shared_per_block = emulation::hardware().shared_per_block;

  explicit Gpu(int) {}
  template <class Kernel>
  void prepare(Kernel) const {}
  // A multiprocessor has 1 KB more than a block may use, and each block costs it that much more.
  template <class Kernel>
  int blocks_per_multiprocessor(Kernel, int, int shared) const {
    return std::min((shared_per_block + 1024) / (shared + 1024),
                    emulation::hardware().blocks_per_multiprocessor);
  }

  template <class Parameters>
  void launch(void (*kernel)(Parameters), std::int64_t blocks, int threads, int shared, void*,
              const Parameters& parameters) const {
    static_assert(sizeof(Parameters) <= 4096);
    if (shared > shared_per_block) throw std::runtime_error("too much shared memory");
    const struct Call {
      void (*kernel)(Parameters);
      Parameters parameters;
    } call{kernel, parameters};
    const auto entry = [](const void* data) {
      static_cast<const Call*>(data)->kernel(static_cast<const Call*>(data)->parameters);
    };
    emulation::launch(typeid(Parameters).name(), entry, &call, sizeof call, blocks, threads,
                      shared);
  }
};

}  // namespace mno::cuda
