// The CPU kernels, compiled once for each instruction set. Each call is one worker's share.
#pragma once

#include "../calls.h"

namespace mno::cpu {

// A tile holds 64 points, or samples, of each feature: [feature][kTile]. That is four AVX-512
// vectors a row, and a layer of 64 features takes 16 KB, so a product's operands stay in L1.
constexpr int kTile = 64;
// The widest vector. Tiles are padded to this many rows, and splits to this many points.
constexpr int kMostLanes = 16;
// A Product is cut into pieces of this many rows and up to kTile columns.
constexpr int kProductRows = 48;

// A product's pieces lie end to end, each as long as it has widest vectors in a row.
MNO_INLINE Index length_of(const Product& p) {
  return p.outer * p.inner * ceil_div(p.rows, kProductRows) * ceil_div(p.columns, kMostLanes);
}

// A sparse tile has this many vectors of runs, so that decoding a non-zero serves four loads or
// more.
MNO_INLINE constexpr int sparse_sets(Index run) { return run == 1 ? 4 : 1; }

struct SpectralStack;
struct SpectralShare;

struct Kernels {
  const char* name;
  int lanes;
  Index (*network_scratch)(const Network& net);
  void (*network)(const Job& job, Index worker, float* scratch);
  // Does the pieces that start in this stretch of the product's length.
  void (*product)(const Product& product, Index begin, Index end);
  // `scratch` has tiles of l, its gradient, b, z and the coefficients, then a float for each
  // non-zero.
  void (*sparse)(const SparseSum& sum, Index first_run, Index last_run, float* scratch);
  void (*sum)(const Sum& sum, Index first_row, Index last_row);
  // For one sample: out = activation(weight in + bias), where a null activation is none.
  void (*apply_layer)(const Layer& layer, const float* in, const Activation* activation,
                      float* out);
  // For one sample: out (columns) += weights (count) times rows (count, columns).
  void (*add_rows)(const float* weights, const float* rows, Index count, Index columns, float* out);
  Index (*spectral_scratch)(const SpectralStack& stack, Index members);
  void (*spectral)(const SpectralStack& stack, const SpectralShare& share);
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
