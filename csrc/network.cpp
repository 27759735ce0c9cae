#include "network.h"

namespace mno {
namespace {

// A row split repeats the hidden layers, which cost about as much as 256 rows of the head. A point
// split needs its own copy of the head's gradient. So many rows are split first, down to this.
constexpr Index kRowsWorthSplitting = 2048;
// With this many groups for each worker, whole groups balance well enough.
constexpr Index kGroupsToBalance = 4;
// Rows of partial gradients start on a cache line.
constexpr Index kLine = 16;

Schedule schedule(const Network& net, const Grain& grain) {
  const bool balanced =
      net.groups % grain.workers == 0 || net.groups >= kGroupsToBalance * grain.workers;
  Index wanted = 1;
  if (!balanced) {
    const Index items = net.groups == 1 ? grain.workers : kGroupsToBalance * grain.workers;
    wanted = ceil_div(items, net.groups);
  }
  const Index early = lesser(wanted, greater<Index>(net.rows() / kRowsWorthSplitting, 1));
  Schedule s{};
  s.points_per_split = round_up(ceil_div(net.points, wanted / early), grain.points);
  s.point_splits = ceil_div(net.points, s.points_per_split);
  s.rows_per_split = round_up(ceil_div(net.rows(), wanted / s.point_splits), grain.rows);
  s.row_splits = ceil_div(net.rows(), s.rows_per_split);
  s.items = net.groups * s.row_splits * s.point_splits;
  s.workers = lesser(s.items, grain.workers);
  return s;
}

// Points a layer's gradient at `parts` copies, which `sums` will add into the real one.
Index split_gradient(Layer& layer, Index rows, Index parts, float* room, std::vector<Sum>& sums) {
  if (parts == 1) return 0;
  const Index pitch = layer.inputs < kLine ? layer.inputs : round_up(layer.inputs, kLine);
  const Index size = round_up(rows * (pitch + 1), kLine);
  if (room) {
    const Linear<float> whole = layer.gradient;
    layer.gradient = {room, room + rows * pitch, pitch, 1};
    layer.part_size = size;
    sums.push_back({room, whole.weight, parts, size, rows, layer.inputs, pitch, whole.pitch});
    sums.push_back({layer.gradient.bias, whole.bias, parts, size, rows, 1, 1, whole.bias_pitch});
  }
  return parts * size;
}

// Returns the floats that the parts need; with no room, it only counts them.
Index split_gradients(Job& job, float* room, std::vector<Sum>& sums) {
  Network& net = job.network;
  Index used = 0;
  const auto split = [&](Layer& layer, Index rows, Index parts) {
    used += split_gradient(layer, rows, parts, room ? room + used : nullptr, sums);
  };
  for (int l = 0; l < net.depth; ++l) {
    split(net.layers[l], net.layers[l].outputs, job.schedule.workers);
  }
  split(net.head, net.groups * net.rows(), job.schedule.point_splits);
  return used;
}

}  // namespace

void run_networks(const std::vector<Network>& networks, Context& context) {
  if (networks.empty()) return;
  const std::vector<Grain> grains = backend::grains(networks, context);
  std::vector<Job> jobs;
  std::vector<Sum> sums;
  for (std::size_t i = 0; i < networks.size(); ++i) {
    Job job{networks[i], schedule(networks[i], grains[i])};
    Network& net = job.network;
    if (const Index size = net.backward ? split_gradients(job, nullptr, sums) : 0) {
      split_gradients(job, context.allocate(size), sums);
    }
    split_array(net.loss, 1, job.schedule.workers, context, sums);
    split_array(net.x_gradient, net.groups * net.points * net.dim, job.schedule.row_splits, context,
                sums);
    jobs.push_back(job);
  }
  backend::run(jobs, context);
  if (!sums.empty()) backend::run(sums, context);
}

}  // namespace mno
