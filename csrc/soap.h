// What a step of python/mno_ext/training/soap.py works on, for every back end.
#pragma once

#include <vector>

#include "calls.h"

namespace mno {

// Multiplies the middle axis of (before, from, after) by `matrix` (from, to).
struct Turn {
  Index before, from, to, after;
  float* matrix;
  float* factor;  // (to, to), if the matrix is its basis, and null for a subspace
};

// One parameter: `count` slices that move independently, and follow each other in every array.
struct SoapParameter {
  Index count, size, turned_size;
  float* values;
  const float* gradient;
  float *mean, *square;  // Adam's moments of the turned gradient
  std::vector<Turn> turns;
  bool decays;
  bool small;  // the CPU finds its new bases natively

  SoapParameter slice(Index i) const {
    SoapParameter one = *this;
    one.count = 1;
    one.values += i * size, one.gradient += i * size;
    one.mean += i * turned_size, one.square += i * turned_size;
    for (Turn& turn : one.turns) {
      if (turn.factor) turn.matrix += i * turn.to * turn.to, turn.factor += i * turn.to * turn.to;
    }
    return one;
  }
};

}  // namespace mno
