// Fourier transforms of one vector of channels. Every lane is a field of its own, so nothing is
// ever shuffled. fourier_plan.h describes the method.
#pragma once

#include "fourier_plan.h"
#include "vector.h"

namespace mno::cpu::MNO_ISA {

// Whether common cases get code of their own. SSE2 is for old processors, and not worth the time
// that this takes to compile.
constexpr bool kSpecialised = kLanes > 4 || kRegisters > 16;

struct Complex {
  Vector re, im;
};
constexpr Index kComplex = 2 * kLanes;  // floats

MNO_INLINE Complex load_complex(const float* at) { return {load_once(at), load_once(at + kLanes)}; }
MNO_INLINE void store(float* at, Complex z) { store(at, z.re), store(at + kLanes, z.im); }
MNO_INLINE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
MNO_INLINE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
MNO_INLINE Complex operator*(Complex a, float b) { return {a.re * b, a.im * b}; }
MNO_INLINE Complex operator*(Complex a, Vector b) { return {a.re * b, a.im * b}; }
MNO_INLINE Complex operator*(Complex a, Complex b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
MNO_INLINE Complex operator*(Complex a, Rotation b) {
  return a * Complex{splat(b.cosine), splat(b.sine)};
}
MNO_INLINE Complex conjugate(Complex z) { return {z.re, -z.im}; }
MNO_INLINE Complex times_i(Complex z) { return {-z.im, z.re}; }

// The transform of `radix` numbers, in place. An odd radix needs as many in `spare`.
template <int kRadix>
MNO_INLINE void butterfly(Complex* x, Complex* spare, Index radix, const Rotation* roots) {
  if constexpr (kRadix == 2) {
    const Complex sum = x[0] + x[1];
    x[1] = x[0] - x[1], x[0] = sum;
  } else if constexpr (kRadix == 4) {
    const Complex a = x[0] + x[2], b = x[0] - x[2], c = x[1] + x[3], d = times_i(x[1] - x[3]);
    x[0] = a + c, x[1] = b - d, x[2] = a - c, x[3] = b + d;
  } else if constexpr (kRadix == 6) {
    // Two and three have no common factor, so no twiddle comes between them.
    Complex sums[] = {x[0] + x[3], x[2] + x[5], x[4] + x[1]};
    Complex differences[] = {x[0] - x[3], x[2] - x[5], x[4] - x[1]};
    const Rotation thirds[] = {roots[0], roots[2], roots[4]};
    butterfly<3>(sums, spare, 3, thirds), butterfly<3>(differences, spare, 3, thirds);
    MNO_UNROLL for (int k = 0; k < 6; ++k) x[k] = k % 2 ? differences[k % 3] : sums[k % 3];
  } else if constexpr (kRadix == 8) {
    constexpr float kRootHalf = 0.70710678f;
    Complex even[] = {x[0], x[2], x[4], x[6]}, odd[] = {x[1], x[3], x[5], x[7]};
    butterfly<4>(even, spare, 4, roots), butterfly<4>(odd, spare, 4, roots);
    odd[1] = (odd[1] - times_i(odd[1])) * kRootHalf;
    odd[3] = (odd[3] + times_i(odd[3])) * kRootHalf;
    odd[2] = times_i(odd[2]);
    MNO_UNROLL for (int k = 0; k < 4; ++k) {
      x[k + k / 2 * 4] = even[k] + odd[k], x[k + 4 - k / 2 * 4] = even[k] - odd[k];
    }
  } else {
    // The sums of opposite entries meet only cosines, and their differences only sines.
    const Complex first = x[0];
    _Pragma("GCC unroll 2") for (Index j = 1; j <= radix / 2; ++j) {
      spare[j] = x[j] + x[radix - j], spare[radix - j] = x[j] - x[radix - j];
      x[0] = x[0] + spare[j];
    }
    _Pragma("GCC unroll 2") for (Index k = 1; k <= radix / 2; ++k) {
      Complex even = first + spare[1] * roots[k].cosine, odd = spare[radix - 1] * roots[k].sine;
      for (Index j = 2, turn = k; j <= radix / 2; ++j) {
        turn += turn + k < radix ? k : k - radix;
        even = even + spare[j] * roots[turn].cosine;
        odd = odd + spare[radix - j] * roots[turn].sine;
      }
      x[k] = even + times_i(odd), x[radix - k] = even - times_i(odd);
    }
  }
}

// The real field that a transform starts from or ends in: a vector at every `pitch` floats.
struct RealField {
  float* data;
  Index pitch;
  int lanes;
  bool add;  // the result, in place of setting it
};

// One pass over `size` numbers. A `kRadix` of zero stands for any odd radix, whose numbers are held
// in `spare`. The inverse exchanges real and imaginary parts, and twiddles first. With `kOutermost`
// the pass reads `real`, or its inverse writes that, which saves a copy.
template <int kRadix, bool kInverse, bool kOutermost>
__attribute__((noinline)) void fourier_pass(const FourierPass pass, float* field, Index size,
                                            Complex* spare, const RealField real) {
  const Index radix = kRadix ? kRadix : pass.radix;
  const Index run = pass.width * kComplex, leg = pass.steps * run;
  const Index real_leg = 2 * pass.steps * pass.width * real.pitch;
  float* outside = real.data;
  const auto each = [&](auto body) __attribute__((always_inline)) {
    if constexpr (kRadix) {
      MNO_UNROLL for (int k = 0; k < kRadix; ++k) body(k);
    } else {
      for (Index k = 0; k < radix; ++k) body(k);
    }
  };
  const auto one = [&](float* at, const Rotation* twiddles,
                       bool turn) __attribute__((always_inline)) {
    Complex held[kRadix ? 2 * kRadix : 1];
    Complex* x = kRadix ? held : spare;
    each([&](Index k) __attribute__((always_inline)) {
      if constexpr (kOutermost && !kInverse) {
        x[k] = {load_once(outside + k * real_leg), load_once(outside + k * real_leg + real.pitch)};
      } else {
        x[k] = load_complex(at + k * leg);
      }
      if (kInverse) x[k] = {x[k].im, x[k].re};
      if (kInverse && turn && k) x[k] = x[k] * twiddles[k];
    });
    butterfly<kRadix>(x, x + radix, radix, pass.roots);
    each([&](Index k) __attribute__((always_inline)) {
      Complex z = kInverse ? Complex{x[k].im, x[k].re} : turn && k ? x[k] * twiddles[k] : x[k];
      if constexpr (kOutermost && kInverse) {
        float* to = outside + k * real_leg;
        if (real.add) z = z + Complex{load(to), load(to + real.pitch)};
        store(to, z.re), store(to + real.pitch, z.im);
      } else {
        store(at + k * leg, z);
      }
    });
    if (kOutermost) outside += 2 * real.pitch;
  };
  for (float* block = field; block < field + size * kComplex; block += radix * leg) {
    float* at = block;
    for (; at < block + run; at += kComplex) one(at, nullptr, false);
    for (const Rotation* twiddles = pass.twiddles + radix; at < block + leg; twiddles += radix) {
      for (const float* end = at + run; at < end; at += kComplex) one(at, twiddles, true);
    }
  }
}

template <bool kInverse, bool kOutermost>
auto pass_for(Index radix) {
  return radix == 8   ? fourier_pass<8, kInverse, kOutermost>
         : radix == 4 ? fourier_pass<4, kInverse, kOutermost>
         : radix == 2 ? fourier_pass<2, kInverse, kOutermost>
         : radix == 3 ? fourier_pass<3, kInverse, kOutermost>
         : radix == 5 ? fourier_pass<5, kInverse, kOutermost>
         : radix == 6 ? fourier_pass<6, kInverse, kOutermost>
                      : fourier_pass<0, kInverse, kOutermost>;
}

// Parts of the field that are this small take all their remaining passes in L1.
constexpr Index kCachedFloats = 4096;

// The passes from `first` on. If `real` has data, the first is the outermost.
template <bool kInverse>
void passes(const FourierPlan& plan, Index first, float* field, Index size, Complex* spare,
            const RealField& real) {
  if (first == plan.pass_count) return;
  const FourierPass& pass = plan.passes[first];
  const auto rest = [&] {
    const Index part = size * kComplex > kCachedFloats ? size / pass.radix : size;
    for (Index i = 0; i < size; i += part) {
      passes<kInverse>(plan, first + 1, field + i * kComplex, part, spare, {});
    }
  };
  if (kInverse) rest();
  const auto run = real.data ? pass_for<kInverse, kSpecialised> : pass_for<kInverse, false>;
  run(pass.radix)(pass, field, size, spare, real);
  if (!kInverse) rest();
}

// From `real` to `field`, or back, without any scaling. `spare` holds twice the largest radix.
template <bool kInverse>
void transform(const FourierPlan& plan, const RealField real, float* field, Complex* spare) {
  if (kSpecialised && plan.halved() && plan.pass_count && real.lanes == kLanes) {
    return passes<kInverse>(plan, 0, field, plan.size, spare, real);
  }
  const Index points = plan.points, step = plan.halved() ? kLanes : kComplex;
  for (Index j = 0; !kInverse && j < points; ++j) {
    store(field + j * step, load(real.data + j * real.pitch, real.lanes));
    if (step == kComplex) store(field + j * step + kLanes, Vector{});
  }
  passes<kInverse>(plan, 0, field, plan.size, spare, {});
  for (Index j = 0; kInverse && j < points; ++j) {
    float* to = real.data + j * real.pitch;
    store(to, load(field + j * step) + (real.add ? load(to, real.lanes) : Vector{}), real.lanes);
  }
}

// What `filter_modes` multiplies the modes by before `filter` sees them.
MNO_INLINE float mode_gain(const FourierPlan& plan) { return plan.halved() ? 2 : 1; }

// Replaces each mode z of the transformed field by filter(z, share), in the order of `plan.modes`.
// The share is 1/2 where rfftn also lists the opposite mode, and otherwise 1. As in irfftn, only
// the Hermitian part of the result counts.
template <class Filter>
MNO_INLINE void filter_modes(const FourierPlan& plan, float* field, Filter filter) {
  const Opposites *pair = plan.pairs, *edge_end = pair + plan.edge_count;
  const Opposites* end = pair + plan.pair_count;
  if (!plan.halved()) {
    for (; pair < end; ++pair) {
      float* here = field + pair->here * kComplex;
      const Complex z = filter(load_complex(here), pair < edge_end ? 0.5f : 1.0f);
      store(here, z);
      if (pair >= edge_end) store(field + pair->there * kComplex, conjugate(z));
    }
    return;
  }
  // Two opposite entries hold a mode of the even points and one of the odd points, which make two
  // modes of the real field.
  const auto both = [&](Complex& a, Complex& b, Rotation shift, float share,
                        bool same) __attribute__((always_inline)) {
    Complex even = a + conjugate(b), odd = times_i((a - conjugate(b)) * shift);
    const Complex low = filter(even - odd, share);
    const Complex high = conjugate(same ? low : filter(conjugate(even + odd), share));
    even = low + high, odd = times_i((low - high) * Rotation{shift.cosine, -shift.sine});
    a = even + odd, b = conjugate(even - odd);
  };
  for (; pair < edge_end; ++pair) {
    float *here = field + pair->here * kComplex, *there = field + pair->there * kComplex;
    Complex a = load_complex(here), b = load_complex(there), c = a, d = b;
    both(a, b, {1, 0}, 0.5f, false);
    if (here == there) {
      c = b, d = a;
    } else {
      both(d, c, {1, 0}, 0.5f, false);
    }
    store(here, (a + c) * 0.5f), store(there, (b + d) * 0.5f);
  }
  for (; pair < end; ++pair) {
    float *here = field + pair->here * kComplex, *there = field + pair->there * kComplex;
    Complex a = load_complex(here), b = load_complex(there);
    both(a, b, pair->shift, 1, here == there);
    store(here, a), store(there, b);
  }
}

}  // namespace mno::cpu::MNO_ISA
