// Hands the emulated mma and ldmatrix their operands as NVIDIA's CuTe lays them out over the lanes,
// and reads the results by CuTe's layouts too. Prints the entries that are right, and the others.
#include <cstdio>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

#include "platform.cuh"

extern "C" void choose_hardware(int multiprocessors, int shared, int blocks, int runs);

namespace {

namespace emulated = mno::cuda;
using emulated::Word;

struct Counts {
  int* right;
  int* wrong;
  void expect(bool condition) const { ++*(condition ? right : wrong); }
};

// Integers that bf16 holds exactly, in no pattern that a wrong layout would keep.
float entry(int matrix, int index) { return (index + 300 * matrix) * 2654435761u >> 25; }

// CuTe numbers an entry of a as m + 16 k, of b as n + 8 k, and of the result as m + 16 n.
template <class Instruction, class Register>
void check_mma(Counts counts) {
  using Traits = cute::MMA_Traits<Instruction>;
  const int lane = emulated::thread_index(), depth = cute::size<2>(typename Traits::Shape_MNK{});
  const auto operand = [&](auto layout, int matrix, int i) -> Register {
    const auto value = [&](int v) { return entry(matrix, layout(lane, v)); };
    if constexpr (std::is_same_v<Register, float>)
      return value(i);
    else
      return emulated::round_to_bf16(value(2 * i), value(2 * i + 1));
  };
  const typename Traits::ALayout of_a;
  const typename Traits::BLayout of_b;
  const typename Traits::CLayout of_c;
  Register a[4];
  float c[4];
  for (int i = 0; i < 4; ++i) a[i] = operand(of_a, 0, i), c[i] = entry(2, of_c(lane, i));
  emulated::mma(c, c + 2, a, operand(of_b, 1, 0), operand(of_b, 1, 1));
  for (int i = 0; i < 4; ++i) {
    const int at = of_c(lane, i), m = at % 16, n = at / 16;
    float sum = entry(2, at);
    for (int k = 0; k < depth; ++k) sum += entry(0, m + 16 * k) * entry(1, n + 8 * k);
    counts.expect(c[i] == sum);
  }
}

// These layouts count bits. Each 16-bit entry holds its own number.
template <class Instruction, bool kTranspose>
void check_ldmatrix(Counts counts) {
  using Traits = cute::Copy_Traits<Instruction>;
  const int lane = emulated::thread_index();
  auto* row = reinterpret_cast<std::uint16_t*>(emulated::shared_memory()) + 8 * (31 - lane);
  for (int i = 0; i < 8; ++i) row[i] = typename Traits::SrcLayout{}(lane, 16 * i) / 16;
  Word words[4];
  emulated::load_matrices<kTranspose>(words, row);
  for (int i = 0; i < 8; ++i) {
    const int found = words[i / 2] >> 16 * (i % 2) & 0xffff;
    counts.expect(found == typename Traits::DstLayout{}(lane, 16 * i) / 16);
  }
}

void report(const char* name, void (*kernel)(Counts)) {
  int right = 0, wrong = 0;
  emulated::Gpu(0).launch(kernel, 1, 32, 512, nullptr, Counts{&right, &wrong});
  std::printf("%s: %d right, %d wrong\n", name, right, wrong);
}

}  // namespace

int main() {
  choose_hardware(1, 512, 1, true);
  report("mma, tf32", check_mma<cute::SM80_16x8x8_F32TF32TF32F32_TN, float>);
  report("mma, bf16", check_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN, Word>);
  report("ldmatrix", check_ldmatrix<cute::SM75_U32x4_LDSM_N, false>);
  report("ldmatrix, transposed", check_ldmatrix<cute::SM75_U16x8_LDSM_T, true>);
}
