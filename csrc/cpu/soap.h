// A step of the optimiser in python/mno_ext/training/soap.py.
#pragma once

#include <vector>

#include "../backend.h"

namespace mno::cpu {

// Multiplies the middle axis of (before, from, after) by `matrix` (from, to).
struct Turn {
  Index before, from, to, after;
  float* matrix;
  float* factor;  // (to, to), if the matrix is its basis, and null for a subspace
};

struct SoapTensor {
  Index size, turned_size;
  float* values;
  const float* gradient;
  float *mean, *square;  // Adam's moments of the turned gradient
  std::vector<Turn> turns;
  float shrink;  // the weight decay's multiplier
  bool refresh;  // the bases, before the step
};

struct SoapStep {
  double rate, beta1, beta2, eps;
  Index number;         // from one
  double factor_share;  // of this gradient in the factors; zero leaves them
  double damping;
};

void soap(std::vector<SoapTensor> tensors, const SoapStep& step, Context& context);

}  // namespace mno::cpu
