// The CPU kernels, compiled once for each instruction set. Each call is one worker's share.
#pragma once

#include "../calls.h"

namespace mno::cpu {

// A tile holds 64 points, or samples, of each feature: [feature][kTile]. That is four AVX-512
// vectors a row, and a layer of 64 features takes 16 KB, so a product's operands stay in L1.
constexpr int kTile = 64;
// The widest vector. Tiles are padded to this many rows, and splits to this many points.
constexpr int kMostLanes = 16;
// A Product is cut into pieces of this many rows and kTile columns. Packing a panel of the right
// operand costs as much as multiplying it by about four rows.
constexpr int kProductRows = 48;

struct Kernels {
  const char* name;
  Index (*network_scratch)(const Network& net);
  void (*network)(const Job& job, Index worker, float* scratch);
  void (*product)(const Product& product, Index first_piece, Index last_piece);
  // `scratch` has kTile floats for each index of each axis, and one for each non-zero.
  void (*sparse)(const SparseSum& sum, Index first_sample, Index last_sample, float* scratch);
  void (*sum)(const Sum& sum, Index first_row, Index last_row);
  // Runs `rounds` of independent multiply-adds, and returns the number of operations.
  double (*peak)(Index rounds);
};

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

}  // namespace mno::cpu
