// A vector of floats for the instruction set that this file is compiled for.
//
// Everything is in that set's own namespace and uses no template of the standard library, so the
// linker cannot hand AVX-512 code to a processor without it.
#pragma once

#include "../calls.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace mno::cpu::MNO_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#define MNO_ZIP(o) MNO_ZIP4(o), MNO_ZIP4(o + 2), MNO_ZIP4(o + 4), MNO_ZIP4(o + 6)
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#define MNO_ZIP(o) MNO_ZIP4(o), MNO_ZIP4(o + 2)
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#define MNO_ZIP(o) MNO_ZIP4(o)
#else
constexpr int kLanes = 4, kRegisters = 16;
#define MNO_ZIP(o) MNO_ZIP4(o)
#endif
#define MNO_ZIP4(o) (o), (o) + kLanes, (o) + 1, (o) + 1 + kLanes
#define MNO_UNROLL _Pragma("GCC unroll 16")

typedef float Vector __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));

MNO_INLINE Vector splat(float value) { return value - Vector{}; }
MNO_INLINE Vector load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
MNO_INLINE void store(float* to, Vector value) { *reinterpret_cast<Unaligned*>(to) = value; }

// For a value with several uses, each of which GCC would otherwise load again.
MNO_INLINE Vector load_once(const float* from) {
  Vector value = load(from);
#if defined(__AVX2__)
  asm("" : "+v"(value));
#endif
  return value;
}

MNO_INLINE Vector lane_numbers() {
  Vector numbers{};
  MNO_UNROLL for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// The first `count` lanes, from 1 to kLanes; the others load as zero.
MNO_INLINE Vector load(const float* from, int count) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#else
  if (count == kLanes) return load(from);
#if defined(__AVX2__)
  return _mm256_maskload_ps(from, (__m256i)(lane_numbers() < splat(count)));
#else
  return Vector{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
#endif
#endif
}

MNO_INLINE void store(float* to, Vector value, int count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
#else
  if (count == kLanes) return store(to, value);
  for (int i = 0; i < count; ++i) to[i] = value[i];
#endif
}

// Interleaves half of a with the same half of b.
template <int kHalf>
MNO_INLINE Vector zip(Vector a, Vector b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, MNO_ZIP(kHalf * kLanes / 2));
#else
  return __builtin_shuffle(a, b, Bits{MNO_ZIP(kHalf * kLanes / 2)});
#endif
}

// log2(kLanes) perfect shuffles transpose a square.
MNO_INLINE void transpose(Vector (&rows)[kLanes]) {
  MNO_UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Vector next[kLanes];
    MNO_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2]);
      next[2 * i + 1] = zip<1>(rows[i], rows[i + kLanes / 2]);
    }
    MNO_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

MNO_INLINE float lane_sum(Vector v) {
  MNO_UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    v = zip<0>(v, v) + zip<1>(v, v);
  }
  return v[0];
}

// Lane i of the result is the sum of the lanes of rows[i], for two shuffles a row.
MNO_INLINE Vector lane_sums(Vector (&rows)[kLanes]) {
  MNO_UNROLL for (int round = 1; round <= __builtin_ctz(kLanes); ++round) {
    const int half = kLanes >> round;
    MNO_UNROLL for (int i = 0; i < half; ++i) {
      rows[i] = zip<0>(rows[i], rows[i + half]) + zip<1>(rows[i], rows[i + half]);
    }
  }
  return rows[0];
}

struct VectorMath {
  // Adding this rounds a float below 2^22 to an integer, which lands in the low bits.
  static constexpr float kRound = 12582912.0f;

  static MNO_INLINE Vector abs(Vector v) { return (Vector)((Bits)v & 0x7fffffffu); }
  static MNO_INLINE Vector reciprocal(Vector v) { return 1.0f / v; }

  // The Taylor series of 2^f on [-1/2, 1/2], to 2e-7.
  static MNO_INLINE Vector exp2_near_zero(Vector f) {
    Vector series = 1.5403530e-4f * f + 1.3333558e-3f;
    series = (((series * f + 9.6181291e-3f) * f + 5.5504109e-2f) * f + 0.24022651f) * f;
    return (series + 0.69314718f) * f + 1.0f;
  }

  // NaN passes through.
  static MNO_INLINE Vector clamp(Vector v, float low, float high) {
#if defined(__AVX512F__)
    return _mm512_maskz_min_ps(0xffff, splat(high), _mm512_maskz_max_ps(0xffff, splat(low), v));
#elif defined(__AVX2__)
    return _mm256_min_ps(splat(high), _mm256_max_ps(splat(low), v));
#else
    v = splat(low) > v ? splat(low) : v;
    return splat(high) < v ? splat(high) : v;
#endif
  }

  // NaN becomes `low`.
  static MNO_INLINE Vector at_least(Vector v, float low) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return _mm256_max_ps(v, splat(low));
#else
    return v > splat(low) ? v : splat(low);
#endif
  }

  static MNO_INLINE Vector exp2(Vector v) {
#if defined(__AVX512F__)
    const Vector f = _mm512_reduce_ps(v, _MM_FROUND_TO_NEAREST_INT);
    return _mm512_maskz_scalef_ps(0xffff, exp2_near_zero(f), v - f);
#else
    v = clamp(v, -126, 127);
    const Vector shifted = v + kRound;
    return exp2_near_zero(v - (shifted - kRound)) * (Vector)(((Bits)shifted + 127) << 23);
#endif
  }

  // Replaces several vectors by their hyperbolic tangents, to 4e-7, a step of each in turn: a
  // processor looks too little ahead to overlap one vector's long chain with the next one's.
  template <int kCount>
  static MNO_INLINE void tangents(Vector (&v)[kCount]) {
    // The minimax ratio of polynomials in x^2 for tanh(x) / x up to 8, where tanh is 1 - 2e-7.
    constexpr float kAbove[] = {1.52924464e-08f, 2.1939115e-05f, 0.00357431266f, 0.134467945f, 1};
    constexpr float kBelow[] = {8.54768871e-07f, 0.000341571751f, 0.0261748023f, 0.467801243f, 1};
    Vector square[kCount], above[kCount], below[kCount];
    const auto step = [](Vector(&to)[kCount], auto value) __attribute__((always_inline)) {
      MNO_UNROLL for (int i = 0; i < kCount; ++i) {
        to[i] = value(i);
#if defined(__AVX2__)
        asm volatile("" : "+v"(to[i]));  // keeps the compiler to this order
#endif
      }
    };
    step(v, [&](int i) { return clamp(v[i], -8, 8); });
    step(square, [&](int i) { return v[i] * v[i]; });
    MNO_UNROLL for (int k = 1; k < 5; ++k) {
      step(above,
           [&](int i) { return (k > 1 ? above[i] : splat(kAbove[0])) * square[i] + kAbove[k]; });
      step(below,
           [&](int i) { return (k > 1 ? below[i] : splat(kBelow[0])) * square[i] + kBelow[k]; });
    }
    step(v, [&](int i) { return v[i] * above[i] / below[i]; });
  }

  // The sine and cosine of 2 pi `turns`, from the series at half the angle.
  static MNO_INLINE void sincos(Vector turns, Vector& sine, Vector& cosine) {
    const Vector fraction = turns - ((turns + kRound) - kRound);
    const Vector a = 3.14159265f * (abs(turns) > splat(1 << 22) ? turns * 0.0f : fraction);
    const Vector q = a * a;
    Vector s = splat(1), c = splat(1);
    MNO_UNROLL for (int n = 12; n > 0; n -= 2) {
      s = 1.0f - q * (1.0f / (n * (n + 1))) * s;
      c = 1.0f - q * (1.0f / (n * (n - 1))) * c;
    }
    s *= a;
    sine = 2.0f * s * c;
    cosine = 1.0f - 2.0f * s * s;
  }
};

}  // namespace mno::cpu::MNO_ISA
