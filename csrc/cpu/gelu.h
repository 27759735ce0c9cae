// The GELU of pointwise.h for several vectors, a step of each in turn: a processor looks too little
// ahead to overlap one vector's long chain with the next one's.
#pragma once

#include "../pointwise.h"
#include "vector.h"

namespace mno::cpu::MNO_ISA {

// Replaces kCount vectors at `values`, and writes their slopes unless `slopes` is null.
template <int kCount>
MNO_INLINE void gelus(float* values, float* slopes) {
  using N = NormalTail;
  constexpr float kRound = VectorMath::kRound;
  // The density is 2^(kFall z^2 + kPeak), and kPower is the minimax 2^f on [-1/2, 1/2], to 2e-7.
  constexpr float kFall = -0.72134752f, kPeak = -1.32574806f;
  constexpr float kPower[] = {1.3276472e-3f, 9.6755413e-3f, 5.5507133e-2f,
                              0.24022120f,   0.69314697f,   1.00000007f};
  constexpr float kTail[] = {N::k5, N::k4, N::k3, N::k2, N::k1};
  Vector a[kCount], b[kCount], c[kCount];
  const auto z = [&](int i) { return load(values + i * kLanes); };
  const auto step = [](Vector(&to)[kCount], auto value) __attribute__((always_inline)) {
    MNO_UNROLL for (int i = 0; i < kCount; ++i) {
      to[i] = value(i);
#if defined(__AVX2__)
      asm volatile("" : "+v"(to[i]));  // keeps the compiler to this order
#endif
    }
  };
  step(a, [&](int i) { return z(i) * z(i); });
  step(a, [&](int i) { return VectorMath::at_least(a[i] * kFall + kPeak, -126); });
  step(b, [&](int i) { return a[i] + kRound; });
  step(a, [&](int i) { return a[i] - (b[i] - kRound); });
  MNO_UNROLL for (int k = 1; k < 6; ++k) {
    step(c, [&](int i) { return (k > 1 ? c[i] : splat(kPower[0])) * a[i] + kPower[k]; });
  }
  step(a, [&](int i) { return 1.0f / (1.0f + N::kStretch * VectorMath::abs(z(i))); });
  step(c, [&](int i) { return (Vector)((Bits)c[i] + ((Bits)b[i] << 23)); });  // the density
  MNO_UNROLL for (int k = 1; k < 5; ++k) {
    step(b, [&](int i) { return (k > 1 ? b[i] : splat(kTail[0])) * a[i] + kTail[k]; });
  }
  step(b, [&](int i) { return b[i] * (a[i] * c[i]); });
  step(b, [&](int i) { return z(i) < Vector{} ? b[i] : 1.0f - b[i]; });
  MNO_UNROLL for (int i = 0; i < kCount; ++i) {
    const Vector given = z(i);
    if (slopes) store(slopes + i * kLanes, b[i] + given * c[i]);
    store(values + i * kLanes, given * b[i]);
  }
}

}  // namespace mno::cpu::MNO_ISA
