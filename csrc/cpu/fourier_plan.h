// How the Fourier transform of a real field is done on one grid.
//
// If the last axis is even, neighbouring points along it are the real and imaginary parts of a
// complex field of half the size. Otherwise the imaginary parts are zero. That field is transformed
// in place and never sorted, since the inverse takes it in the same order.
#pragma once

#include <vector>

#include "../calls.h"

namespace mno::cpu {

struct Rotation {
  float cosine, sine;
};

// Butterflies on blocks (radix, steps, width) of complex numbers.
struct FourierPass {
  Index radix, steps, width;
  const Rotation* twiddles;  // (steps, radix)
  const Rotation* roots;     // (radix)
};

// Where the wave vectors k and -k lie in the transformed field.
struct Opposites {
  Index here, there;
  Rotation shift;  // of wave k by one point along the last axis
};

struct FourierPlan {
  Index points, size;  // of the real and of the complex field
  Index pass_count, largest_radix;
  const FourierPass* passes;
  // The first `edge_count` pairs have no wave along the last axis.
  Index edge_count, pair_count;
  const Opposites* pairs;
  // The modes of rfftn, in the order in which the pairs hold them.
  Index mode_count;
  const Index* modes;

  MNO_INLINE bool halved() const { return size != points; }
};

// A plan with the arrays that it points to.
class OwnedFourierPlan : public FourierPlan {
 public:
  explicit OwnedFourierPlan(const std::vector<Index>& grid);
  OwnedFourierPlan(const OwnedFourierPlan&) = delete;

 private:
  std::vector<Index> add_axis(Index length, Index width);
  const Rotation* table(Index rows, Index columns, Index period);

  std::vector<std::vector<Rotation>> tables_;
  std::vector<FourierPass> passes_;
  std::vector<Opposites> pairs_;
  std::vector<Index> modes_;
};

}  // namespace mno::cpu
