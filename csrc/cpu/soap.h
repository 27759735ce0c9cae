// A step of the optimiser in python/mno_ext/training/soap.py.
#pragma once

#include <vector>

#include "../backend.h"
#include "../soap.h"

namespace mno::cpu {

struct SoapStep {
  double rate, beta1, beta2, eps;
  Index number;         // from one
  double factor_share;  // of this gradient in the factors; zero leaves them
  double damping;
  float shrink;  // the weight decay's multiplier
  bool refresh;  // the bases of small tensors, before the step
};

// Each of the tensors is one slice.
void soap(std::vector<SoapParameter> tensors, const SoapStep& step, Context& context);

}  // namespace mno::cpu
