// Compiled once for each instruction set, with MNO_ISA as its name.
#include "contraction_kernels.h"
#include "network_kernel.h"
#include "row_kernels.h"
#include "sparse_kernel.h"

#define MNO_QUOTE(name) #name
#define MNO_NAME(name) MNO_QUOTE(name)

namespace mno::cpu::MNO_ISA {
namespace {

double peak(Index rounds) {
  constexpr int kChains = 12;
  volatile float opaque = 0.5f;
  const Vector half = splat(opaque);
  Vector chains[kChains];
  MNO_UNROLL for (int i = 0; i < kChains; ++i) chains[i] = splat(opaque);
  for (Index round = 0; round < rounds; ++round) {
    MNO_UNROLL for (int i = 0; i < kChains; ++i) chains[i] = chains[i] * half + half;
  }
  MNO_UNROLL for (int i = 0; i < kChains; ++i) opaque = lane_sum(chains[i]);
  return 2.0 * kChains * kLanes * rounds;
}

}  // namespace

// In spectral_kernel.cpp.
Index spectral_scratch(const SpectralStack& stack, Index members);
void spectral(const SpectralStack& stack, const SpectralShare& share);

extern const Kernels kernels{MNO_NAME(MNO_ISA),
                             kLanes,
                             NetworkWorker::scratch_size,
                             NetworkWorker::run,
                             product,
                             sparse,
                             sum,
                             apply_layer,
                             add_rows,
                             spectral_scratch,
                             spectral,
                             peak};

}  // namespace mno::cpu::MNO_ISA
