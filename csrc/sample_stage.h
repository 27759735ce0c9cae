// The sample stage: both branches, the triple sum over theta, and the trunk's last layer.
#pragma once

#include "backend.h"

namespace mno {

struct Branch {
  Index rank;
  Network network;          // depth is zero if the caller supplied the features
  float* features;          // (rank, rows)
  float* feature_gradient;  // (rank, rows), for the backward pass
};

struct SampleStage {
  Index groups, tasks, inputs;  // G, T, I
  Branch left, right;           // l(alpha) and b(u)
  Index rank, size;             // N and K
  bool sparse;
  SparseAxis axes[3];
  const float* theta;   // (P, H, N), or the sparse values, or null for sparse ones
  const float* head;    // (N, K)
  float* z;             // (S, N) if dense and (N, S) if sparse
  float* coefficients;  // (S, K); in the backward pass, their gradient
  float* theta_gradient;
  float* head_gradient;
};

void sample_forward(const SampleStage& stage, Context& context);
void sample_backward(const SampleStage& stage, Context& context);

}  // namespace mno
