// A step of the optimiser in python/mno_ext/training/soap.py.
#pragma once

#include "../backend.h"
#include "../soap.h"

namespace mno::cuda {

// What changes with every step can come from device memory, so that a captured step replays.
struct SoapStep {
  int* clock;                // the steps so far; the kernels advance it
  const float* device_rate;  // or null for `rate`
  float rate, eps;
  float fresh1, fresh2;  // 1 - beta
  float decay;           // a matrix shrinks by this times the rate
  float factor_share;    // of this gradient in the factors; zero leaves them
  float damping;
  bool refresh;  // the bases, before the step
};

void run(const std::vector<SoapParameter>& parameters, const SoapStep& step, Context& context);

}  // namespace mno::cuda
