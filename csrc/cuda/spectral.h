// The two halves of a spectral layer that lie between torch's transforms; python/mno_ext/ops/
// spectral.py defines the layer. Channels come before points and modes here, as cuFFT wants them.
#pragma once

#include "../backend.h"

namespace mno::cuda {

// out = m modes / points, where m = sum_p tasks_p multipliers_p. With `kept`, this is the backward
// pass: `modes` is the transform of g's gradient, and m is conjugated.
struct Multiplication {
  Index samples, rank, entries;  // B, P, and C times the number of modes
  Index points, length;          // of the grid, and of its last axis
  const float* tasks;            // (B, P)
  const float* multipliers;      // (P, entries, 2)
  const float* modes;            // (B, entries, 2)
  float* out;                    // the same shape

  const float* kept;  // the modes of the forward pass
  float *task_gradient, *multiplier_gradient;
};

// out = h + down (tanh(p) q), where (p, q) = up [h, g] + shifts. With `upstream`, this is the
// backward pass, and `out` is the gradient of h.
struct GatedBlock {
  Index samples, points;
  int channels, hidden;
  const float *h, *g;   // (B, C, points)
  const float* shifts;  // (B, 2 H)
  const float* up;      // (2 H, 2 C)
  const float* down;    // (C, H)
  float* out;

  const float *upstream, *more_upstream;  // the result's gradient is their sum; one may be null
  float *g_gradient, *shift_gradient, *up_gradient, *down_gradient;
};

void run(const Multiplication& multiplication, Context& context);
void run(const GatedBlock& block, Context& context);
// Whether a block can run whose channels and hidden units number at most `width`.
bool block_fits(int width, Precision precision, int device);

}  // namespace mno::cuda
