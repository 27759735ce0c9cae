// Everything that the kernels take from CUDA. tests/emulation/platform.cuh has the same names for
// a host compiler, so that the kernels can be tested where there is no GPU.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#define MNO_DEVICE __device__ __forceinline__
#define MNO_KERNEL(threads, blocks) __global__ __launch_bounds__(threads, blocks)
#define MNO_PARAMETERS const __grid_constant__
#define MNO_PRAGMA(text) _Pragma(#text)
#define MNO_UNROLL _Pragma("unroll")
#define MNO_UNROLL_BY(count) MNO_PRAGMA(unroll(count))

namespace mno::cuda {

using Word = std::uint32_t;

MNO_DEVICE int thread_index() { return threadIdx.x; }
MNO_DEVICE int block_index() { return blockIdx.x; }
MNO_DEVICE void barrier() { __syncthreads(); }
MNO_DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
template <class T>
MNO_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}

MNO_DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

// Hides a value from the optimiser. Otherwise it computes every address that derives from the value
// before the loop over tiles, and holds them all in registers.
MNO_DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Global memory under a predicate. Written as conditions, each access is a branch until the very
// end of the compilation, and the thousands of them slow it down.
MNO_DEVICE float load_if(bool wanted, const float* from) {
  float value = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.f32 %0, [%1]; }"
               : "+f"(value)
               : "l"(from), "r"(int{wanted}));
  return value;
}
MNO_DEVICE void store_if(bool wanted, float* to, float value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.f32 [%1], %0; }"
               :
               : "f"(value), "l"(to), "r"(int{wanted})
               : "memory");
}

MNO_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// The special-function unit: errors of about 2^-22.
struct ScalarMath {
  static MNO_DEVICE float abs(float x) { return fabsf(x); }
  static MNO_DEVICE float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  static MNO_DEVICE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  // sin(2 pi (turns + quarters / 4))
  static MNO_DEVICE float sine(float turns, int quarters) {
    turns = turns - rintf(turns) + 0.25f * quarters;
    return __sinf(6.28318531f * (turns - rintf(turns)));
  }
};

MNO_DEVICE float bits_to_float(Word bits) { return __uint_as_float(bits); }

MNO_DEVICE float round_to_tf32(float x) {
  Word bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

MNO_DEVICE Word round_to_bf16(float low, float high) {
  Word bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// Four 8 x 8 matrices of 16-bit entries. Lane 8 q + r gives the address of row r of matrix q.
template <bool kTranspose>
MNO_DEVICE void load_matrices(Word (&to)[4], const void* row) {
  const auto address = static_cast<Word>(__cvta_generic_to_shared(row));
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }
}

// A warp's (16, 8) += (16, k) (k, 8). `upper` and `lower` each point at two accumulators.
MNO_DEVICE void mma(float* upper, float* lower, const Word (&a)[4], Word b0, Word b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

MNO_DEVICE void mma(float* upper, float* lower, const float (&a)[4], float b0, float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

struct Gpu {
  int index, multiprocessors, shared_per_block;

  explicit Gpu(int device) : index(device) {
    check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
    check(
        cudaDeviceGetAttribute(&shared_per_block, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  }

  // Python has made this device torch's current one, and restores the previous one afterwards.
  template <class Kernel>
  void prepare(Kernel kernel) const {
    check(cudaSetDevice(index));
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_per_block));
  }

  template <class Kernel>
  int blocks_per_multiprocessor(Kernel kernel, int threads, int shared) const {
    int blocks = 0;
    if (shared > shared_per_block) return 0;
    prepare(kernel);
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared));
    return blocks;
  }

  template <class Parameters>
  void launch(void (*kernel)(Parameters), std::int64_t blocks, int threads, int shared,
              void* stream, const Parameters& parameters) const {
    if (blocks > INT32_MAX) throw std::length_error("mno_ext: the batch is too large; split it");
    prepare(kernel);
    kernel<<<blocks, threads, shared, static_cast<cudaStream_t>(stream)>>>(parameters);
    check(cudaGetLastError());
  }
};

}  // namespace mno::cuda
