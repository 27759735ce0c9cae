// The activations and the clip, for a float on the GPU or a vector of floats on the CPU.
#pragma once

#include "calls.h"

namespace mno {

template <class T>
struct Activated {
  T value, slope;
};

// The normal tail of Abramowitz and Stegun 26.2.17 is the density times a polynomial in
// t = 1 / (1 + kStretch |z|). It errs by under 7.5e-8, and shares GELU's one exponential with the
// slope.
struct NormalTail {
  static constexpr float kStretch = 0.2316419f;
  static constexpr float k1 = 0.31938153f, k2 = -0.35656378f, k3 = 1.78147794f, k4 = -1.82125598f,
                         k5 = 1.33027443f;
};

// `Math` provides exp2 and reciprocal. NaN passes through every activation, as in torch.
template <Activation kActivation, class Math, class T>
MNO_INLINE Activated<T> activate(T z) {
  constexpr float kLog2E = 1.44269504f;
  const T zero{}, one = zero + 1.0f;
  if constexpr (kActivation == Activation::kRelu) {
    return {z < zero ? zero : z, z > zero ? one : zero};
  } else if constexpr (kActivation == Activation::kGelu) {
    using N = NormalTail;
    const T density = 0.39894228f * Math::exp2(z * z * (-0.5f * kLog2E));
    const T t = Math::reciprocal(one + N::kStretch * Math::abs(z));
    const T series = N::k1 + t * (N::k2 + t * (N::k3 + t * (N::k4 + t * N::k5)));
    const T tail = density * t * series;
    const T below = z < zero ? tail : one - tail;
    return {z * below, below + z * density};
  } else if constexpr (kActivation == Activation::kSilu) {
    const T sigmoid = Math::reciprocal(one + Math::exp2(z * -kLog2E));
    const T value = z * sigmoid;
    return {value, sigmoid + value * (one - sigmoid)};
  } else {
    // Near zero the exponential form cancels, and three terms of the series are exact.
    const T square = z * z;
    const T series = z + z * square * (square * (2.0f / 15) - 1.0f / 3);
    const T closed = one - 2.0f * Math::reciprocal(one + Math::exp2(z * (2 * kLog2E)));
    const T value = square < zero + 0.01f ? series : closed;
    return {value, one - value * value};
  }
}

// The map from the head's raw value to one channel's output.
struct Channel {
  float scale = 1, shift = 0, low, high;

  MNO_INLINE Channel(const Network& net, int channel) : low(-net.clip), high(net.clip) {
    if (!net.channel_table) return;
    const float* column = net.channel_table + channel;
    const Index pitch = net.channels;
    shift = column[0];
    scale = column[pitch];
    low = column[2 * pitch];
    high = column[3 * pitch];
  }

  // Clip_a of Section 2.4. NaN fails both comparisons, so it passes through.
  template <class T>
  MNO_INLINE Activated<T> operator()(T raw) const {
    const T zero{}, y = raw * scale + shift;
    const T value = y < zero + low ? zero + low : y > zero + high ? zero + high : y;
    return {value, y < zero + low ? zero : y > zero + high ? zero : zero + scale};
  }
};

}  // namespace mno
