// Chooses and launches the kernels of a spectral layer.
#include "gated_kernel.cuh"
#include "multiplier_kernel.cuh"

namespace mno::cuda {
namespace {

struct GatedPlan {
  void (*kernel)(GatedParameters);
  int threads, points, warp_rows, bytes;
};

template <class Math, int kWidth>
GatedPlan plan_as(bool backward) {
  using G = Gated<Math, kWidth>;
  static_assert(G::bytes(true) <= (kWidth == 32 ? 99 : 163) * 1024);
  return {backward ? gated_kernel<Math, kWidth, true> : gated_kernel<Math, kWidth, false>,
          G::kThreads, G::kPoints, G::kWarpRows, G::bytes(backward)};
}

template <class Math>
GatedPlan plan_as(int width, bool backward) {
  return width <= 32 ? plan_as<Math, 32>(backward) : plan_as<Math, 64>(backward);
}

GatedPlan make_plan(int width, Precision precision, bool backward) {
  if (precision == Precision::kBf16) return plan_as<Bf16>(width, backward);
  if (precision == Precision::kTf32) return plan_as<Tf32>(width, backward);
  return plan_as<Fma>(width, backward);
}

}  // namespace

bool block_fits(int width, Precision precision, int device) {
  return width <= 64 && make_plan(width, precision, true).bytes <= Gpu(device).shared_per_block;
}

void run(const GatedBlock& s, Context& context) {
  const int width = greater(s.channels, s.hidden);
  if (!block_fits(width, context.precision, context.device)) {
    throw std::invalid_argument("mno_ext: this block does not fit the GPU's shared memory");
  }
  const Gpu gpu(context.device);
  const GatedPlan plan = make_plan(width, context.precision, s.upstream);
  const Index room =
      gpu.multiprocessors *
      greater(gpu.blocks_per_multiprocessor(plan.kernel, plan.threads, plan.bytes), 1);
  const Index splits = lesser(ceil_div(s.points, plan.points), greater<Index>(room / s.samples, 1));
  const Index blocks = lesser(room, s.samples * splits), area = s.channels * s.hidden;
  GatedParameters parameters{s, static_cast<int>(blocks), static_cast<int>(splits)};
  GatedBlock& parts = parameters.call;
  std::vector<Sum> sums;
  split_array(parts.shift_gradient, s.samples * 2 * s.hidden, splits * plan.warp_rows, context,
              sums);
  split_array(parts.up_gradient, 4 * area, blocks, context, sums);
  split_array(parts.down_gradient, area, blocks, context, sums);
  gpu.launch(plan.kernel, blocks, plan.threads, plan.bytes, context.stream, parameters);
  if (!sums.empty()) backend::run(sums, context);
}

void run(const Multiplication& s, Context& context) {
  const Gpu gpu(context.device);
  const Index tiles = ceil_div(s.entries, kMultiplierThreads);
  const Index splits = lesser(s.samples, ceil_div(8 * gpu.multiprocessors, tiles));
  MultiplierParameters parameters{s, static_cast<int>(splits)};
  Multiplication& parts = parameters.call;
  std::vector<Sum> sums;
  split_array(parts.task_gradient, s.samples * s.rank, ceil_div(s.entries, kWarp), context, sums);
  split_array(parts.multiplier_gradient, s.rank * s.entries * 2, splits, context, sums);
  gpu.launch(multiplier_kernel, tiles * splits, kMultiplierThreads, 0, context.stream, parameters);
  if (!sums.empty()) backend::run(sums, context);
}

}  // namespace mno::cuda
