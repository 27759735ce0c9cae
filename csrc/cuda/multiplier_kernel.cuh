// A spectral layer's multiplier, contracted with each sample's tasks and applied to its modes.
// A thread has one mode of one channel, for some of the samples, and m is never stored.
#pragma once

#include "spectral.h"
#include "tile.cuh"

namespace mno::cuda {

constexpr int kMultiplierThreads = 128;

// The tasks' gradient has a part for each warp of entries, and the multipliers' for each split.
struct MultiplierParameters {
  Multiplication call;
  int splits;  // of the samples
};

MNO_KERNEL(kMultiplierThreads, 8) void multiplier_kernel(MNO_PARAMETERS MultiplierParameters p) {
  const Multiplication& s = p.call;
  const Index split = block_index() % p.splits;
  const Index entry = Index{block_index() / p.splits} * kMultiplierThreads + thread_index();
  const Index begin = s.samples * split / p.splits, end = s.samples * (split + 1) / p.splits;
  const bool inside = entry < s.entries;
  const auto read = [&](const float* array, Index row) {
    return inside ? load<2>(array + 2 * (row * s.entries + entry)) : Pair{};
  };
  const auto write = [&](float* array, Index row, float re, float im) {
    if (inside) *reinterpret_cast<Pair*>(array + 2 * (row * s.entries + entry)) = {re, im};
  };

  const float scale = 1.0f / s.points;
  for (Index b = begin; b < end; ++b) {
    float re = 0, im = 0;
    for (Index r = 0; r < s.rank; ++r) {
      const Pair part = read(s.multipliers, r);
      re += s.tasks[b * s.rank + r] * part.v[0], im += s.tasks[b * s.rank + r] * part.v[1];
    }
    re *= scale, im *= s.kept ? -scale : scale;
    const Pair z = read(s.modes, b);
    write(s.out, b, re * z.v[0] - im * z.v[1], re * z.v[1] + im * z.v[0]);
  }
  if (!s.kept) return;

  // A mode also stands for its opposite, unless rfftn lists that too.
  const Index wave = entry % (s.length / 2 + 1);
  const float weight = wave == 0 || 2 * wave == s.length ? scale : 2 * scale;
  for (Index r = 0; r < s.rank; ++r) {
    const Pair part = read(s.multipliers, r);
    float total_re = 0, total_im = 0;
    for (Index b = begin; b < end; ++b) {
      const Pair z = read(s.modes, b), x = read(s.kept, b);
      const float re = weight * (z.v[0] * x.v[0] + z.v[1] * x.v[1]);
      const float im = weight * (z.v[1] * x.v[0] - z.v[0] * x.v[1]);
      total_re += s.tasks[b * s.rank + r] * re, total_im += s.tasks[b * s.rank + r] * im;
      const float sum = warp_sum(part.v[0] * re + part.v[1] * im);
      if (inside && lane_index() == 0) {
        s.task_gradient[(entry / kWarp * s.samples + b) * s.rank + r] = sum;
      }
    }
    write(s.multiplier_gradient, split * s.rank + r, total_re, total_im);
  }
}

}  // namespace mno::cuda
