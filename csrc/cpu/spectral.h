// A stack of spectral layers; python/mno_ext/ops/spectral.py defines it.
#pragma once

#include "fourier_plan.h"
#include "kernels.h"

namespace mno {
struct Context;
}

namespace mno::cpu {

template <class Float>
struct SpectralWeights {
  Float* tasks;        // (B, L, P)
  Float* multipliers;  // (L, P, modes, 2, C)
  Float* shifts;       // (B, L, 2 H)
  Float* up;           // (L, 2 H, 2 C)
  Float* down;         // (L, C, H)
};

struct SpectralStack {
  Index samples, layers, rank;  // B, L, P
  int channels, hidden;         // C, H
  FourierPlan plan;
  SpectralWeights<const float> weights;
  // Both are (B, points, C). In the backward pass, they are the gradients of the result and of h.
  const float* in;
  float* out;
  float* kept;  // (L, B, kept_size()), or null if no backward pass will follow
  bool backward;
  SpectralWeights<float> gradients;

  // A layer keeps [h, g] and [tanh(p), q] at each point, and then the modes of h.
  MNO_INLINE Index kept_size() const {
    return round_up(2 * plan.points * (Index{channels} + hidden), kMostLanes) +
           2 * plan.mode_count * round_up(channels, kMostLanes);
  }
};

// One worker's share of one layer. The samples are shared among teams. A team's members share the
// channels of the convolution, and the points of the block.
struct SpectralShare {
  Index layer, first_sample, last_sample, member, members;
  bool convolution, block;  // which halves of the layer to do
  // Copies of the layer's matrices, with rows of whole widest vectors. Forward, they are
  // transposed.
  const float *up, *down;
  // The team's. Backward, the gradient of g; if nothing is kept, [h, g] for each sample.
  float* field;
  float* scratch;
  SpectralWeights<float> gradients;  // this worker's part; all but the multipliers' start at zero
};

void run(const SpectralStack& stack, Context& context);

}  // namespace mno::cpu
