// The dense contraction's matrix products, several independent ones in a launch.
#pragma once

#include "tile.cuh"

namespace mno::cuda {

// A block of eight warps makes a 64 x 64 tile of the result, 64 deep at a time.
constexpr int kProductTile = 64, kProductThreads = 256, kMaxProducts = 3;

struct ProductJob {
  Product product;
  int first_block, row_tiles, column_tiles;
  // A deep product with few tiles is split along its depth, into parts of c this far apart.
  Index depth_per_split, part_size;
};

struct ProductParameters {
  ProductJob jobs[kMaxProducts];
  int count;
};

// Stages (rows, depth) of a matrix whose rows or columns are adjacent, with coalesced reads.
template <class Math>
MNO_DEVICE void stage_operand(Tile<Math, kProductTile> tile, const float* corner, Index row_stride,
                              Index depth_stride, int rows, int depth) {
  if (depth_stride == 1) {
    tile.template fill<kProductTile, kProductThreads>(padded(corner, rows, depth, row_stride));
  } else {
    tile.template fill<kProductTile, kProductThreads, true>(
        padded(corner, rows, depth, 1, depth_stride));
  }
}

template <class Math>
MNO_KERNEL(kProductThreads, 2)
void product_kernel(MNO_PARAMETERS ProductParameters parameters) {
  const ProductJob& job = own_job(parameters.jobs, parameters.count);
  const Product& p = job.product;
  unsigned rest = block_index() - job.first_block;
  const auto digit = [&](unsigned base) {
    const unsigned value = rest % base;
    rest /= base;
    return Index{value};
  };
  const Index column = digit(job.column_tiles) * kProductTile;
  const Index row = digit(job.row_tiles) * kProductTile;
  const Index inner = digit(p.inner), outer = digit(p.outer), split = rest;
  const int rows = lesser<Index>(p.rows - row, kProductTile);
  const int columns = lesser<Index>(p.columns - column, kProductTile);

  using Operand = Tile<Math, kProductTile>;
  const Operand a(shared_memory()), b(shared_memory() + Operand::bytes(kProductTile));
  Fragment<Math, 32, 16> sum(warp_index() / 4 * 32, warp_index() % 4 * 16);
  const Index end = lesser((split + 1) * job.depth_per_split, p.depth);
  for (Index k = split * job.depth_per_split; k < end; k += kProductTile) {
    const int depth = lesser<Index>(end - k, kProductTile);
    stage_operand(a, p.a.at(outer, inner) + row * p.a.row_stride + k * p.a.column_stride,
                  p.a.row_stride, p.a.column_stride, rows, depth);
    stage_operand(b, p.b.at(outer, inner) + column * p.b.column_stride + k * p.b.row_stride,
                  p.b.column_stride, p.b.row_stride, columns, depth);
    barrier();
    if (sum.top < rows && sum.left < columns) sum.template multiply<Along::kDepth>(a, b, depth);
    barrier();
  }

  float* c = p.c.at(outer, inner) + split * job.part_size + row * p.c.row_stride + column;
  sum.write(c, p.c.row_stride, rows, columns, p.accumulate);
}

}  // namespace mno::cuda
