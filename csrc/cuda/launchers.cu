// Chooses and launches the network and product kernels. Compiled once for each MNO_MATH.
#include "launchers.h"
#include "network_kernel.cuh"
#include "product_kernel.cuh"

namespace mno::cuda {
namespace {

using Math = MNO_MATH;

// A narrow head comes with many points, so its tiles are large, for the most products per load.
// A matrix head often has few, and small tiles spread them over the multiprocessors. Below 16
// points a tile would take no less time, which then goes into reading the weights.
template <int kWidth>
using Narrow = Shape<Math, kWidth, true, 64, 32, 32, kWidth == 64 ? 2 : 1>;
template <int kWidth>
using Matrix = Shape<Math, kWidth, false, 16, 16, kWidth == 64 ? 16 : 32, kWidth == 256 ? 1 : 2>;

struct Plan {
  void (*kernel)(NetworkParameters);
  int threads, points, rows, blocks_per_multiprocessor;
  Layout layout;
};

template <class S>
Plan plan_as(const Needs& needs, const Gpu& gpu) {
  const auto plan = [&](bool resident) {
    const Layout layout = make_layout<S>(needs, resident);
    return Plan{network_kernel<S>,
                S::kThreads,
                S::kPoints,
                S::kWidth,
                lesser(gpu.blocks_per_multiprocessor(network_kernel<S>, S::kThreads, layout.bytes),
                       S::kBlocks),
                layout};
  };
  if (S::kWholeLayers) {
    const Plan resident = plan(true);
    if (resident.blocks_per_multiprocessor > 0) return resident;
  }
  return plan(false);
}

Plan make_plan(const Needs& needs, const Gpu& gpu) {
  if (needs.width > 256 || needs.depth > kMaxDepth) return {};
  if (needs.narrow_head && needs.width <= 128) {
    const Plan plan =
        needs.width <= 64 ? plan_as<Narrow<64>>(needs, gpu) : plan_as<Narrow<128>>(needs, gpu);
    if (plan.blocks_per_multiprocessor > 0) return plan;
  }
  if (needs.width <= 64) return plan_as<Matrix<64>>(needs, gpu);
  return needs.width <= 128 ? plan_as<Matrix<128>>(needs, gpu) : plan_as<Matrix<256>>(needs, gpu);
}

Plan make_plan(const std::vector<Network>& networks, const Gpu& gpu) {
  Needs needs{
      0,     0,    networks[0].backward, networks.size() == 1 && networks[0].rows() <= kNarrow,
      false, false};
  for (const Network& net : networks) {
    for (int l = 0; l < net.depth; ++l) needs.width = greater(needs.width, net.layers[l].outputs);
    needs.depth = greater(needs.depth, net.depth);
    (narrow_input(net) ? needs.narrow_input : needs.wide_input) = true;
    if (net.rows() > INT32_MAX / 2)
      throw std::length_error("mno_ext: the batch is too large; split it");
  }
  const Plan plan = make_plan(needs, gpu);
  if (plan.blocks_per_multiprocessor == 0 || networks.size() > kMaxJobs) {
    throw std::invalid_argument("mno_ext: this network does not fit the GPU's shared memory");
  }
  return plan;
}

bool fits(int width, int depth, int device) {
  return width <= 256 && depth <= kMaxDepth &&
         (width <= 64    ? make_layout<Matrix<64>>
          : width <= 128 ? make_layout<Matrix<128>>
                         : make_layout<Matrix<256>>)({width, depth}, false)
                 .bytes <= Gpu(device).shared_per_block;
}

std::vector<Grain> grains(const std::vector<Network>& networks, Context& context) {
  const Gpu gpu(context.device);
  const Plan plan = make_plan(networks, gpu);
  const Grain grain{gpu.multiprocessors * plan.blocks_per_multiprocessor, plan.points, plan.rows};
  return std::vector<Grain>(networks.size(), grain);
}

void run_networks(const std::vector<Job>& jobs, Context& context) {
  std::vector<Network> networks;
  for (const Job& job : jobs) networks.push_back(job.network);
  const Gpu gpu(context.device);
  const Plan plan = make_plan(networks, gpu);
  NetworkParameters parameters{};
  parameters.layout = plan.layout;
  Index blocks = 0;
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    DeviceJob& job = parameters.jobs[i];
    job = {networks[i], jobs[i].schedule, {}, narrow_input(networks[i])};
    for (int l = 0; l < job.network.depth; ++l) job.layers[l] = job.network.layers[l];
    blocks += job.schedule.workers;
  }
  gpu.launch(plan.kernel, blocks, plan.threads, plan.layout.bytes, context.stream, parameters);
}

void run_products(const std::vector<Product>& products, Context& context) {
  const Gpu gpu(context.device);
  ProductParameters parameters{};
  std::vector<Sum> sums;
  Index blocks = 0;
  if (products.size() > kMaxProducts) throw std::logic_error("mno_ext: too many products");
  for (Product p : products) {
    const Index row_tiles = ceil_div(p.rows, kProductTile);
    const Index column_tiles = ceil_div(p.columns, kProductTile);
    const Index batch = p.outer * p.inner, tiles = batch * row_tiles * column_tiles;
    const Index size = p.rows * p.c.row_stride;
    const bool stacked =
        batch == 1 || (p.c.inner_stride == size && p.c.outer_stride == p.inner * size);
    // Adding the parts is one more launch, which costs as much as four steps along the depth.
    const bool split = stacked && !p.accumulate && p.depth > 4 * kProductTile;
    const Index wanted = split ? ceil_div(gpu.multiprocessors, tiles) : 1;
    const Index depth_per_split = round_up(ceil_div(p.depth, wanted), kProductTile);
    const Index splits = ceil_div(p.depth, depth_per_split), area = p.rows * p.columns;
    if (splits > 1) {
      float* parts = context.allocate(splits * batch * area);
      sums.push_back({parts, p.c.data, splits, batch * area, batch * p.rows, p.columns, p.columns,
                      p.c.row_stride});
      p.c = {parts, p.columns, 1, p.inner * area, area};
    }
    parameters.jobs[parameters.count++] = {p,
                                           static_cast<int>(blocks),
                                           static_cast<int>(row_tiles),
                                           static_cast<int>(column_tiles),
                                           depth_per_split,
                                           batch * area};
    blocks += tiles * splits;
  }
  gpu.launch(product_kernel<Math>, blocks, kProductThreads,
             2 * Tile<Math, kProductTile>::bytes(kProductTile), context.stream, parameters);
  if (!sums.empty()) backend::run(sums, context);
}

}  // namespace

#define MNO_JOIN(a, b) a##b
#define MNO_LAUNCHERS(math) MNO_JOIN(launchers_, math)

const Launchers& MNO_LAUNCHERS(MNO_MATH)() {
  static const Launchers table{fits, grains, run_networks, run_products};
  return table;
}

}  // namespace mno::cuda
