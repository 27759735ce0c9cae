// How the network kernel divides a tile among warps, and its shared memory among uses.
#pragma once

#include "tile.cuh"

namespace mno::cuda {

// A kernel's parameters hold 4 KB, which is two networks of this depth.
constexpr int kMaxDepth = 16, kMaxJobs = 2;
// Up to this many coordinates, or rows of a head, are cheaper on plain FMAs than padded to a tile.
constexpr int kNarrow = 4;

// kNarrowHead: a group's head has at most kNarrow rows, as when each sample has its own points.
// Otherwise the head is a matrix, as in a branch or with shared points.
template <class Math_, int kWidth_, bool kNarrowHead_, int kPoints_, int kWarpPoints_,
          int kWarpWidth_, int kBlocks_>
struct Shape {
  using Math = Math_;
  static constexpr int kWidth = kWidth_;  // every layer is padded to this
  static constexpr bool kNarrowHead = kNarrowHead_;
  static constexpr int kPoints = kPoints_, kWarpPoints = kWarpPoints_, kWarpWidth = kWarpWidth_;
  static constexpr int kBlocks = kBlocks_;  // for each multiprocessor; this bounds the registers
  static constexpr int kWarpRows = kPoints / kWarpPoints, kWarpColumns = kWidth / kWarpWidth;
  static constexpr int kWarps = kWarpRows * kWarpColumns, kThreads = kWarps * kWarp;
  static_assert(kNarrowHead || kWarpRows == 1);

  // Weights are staged in panels of this depth. Layers that are too large to stay in shared memory
  // pass through a thin one, so that three of the widest fit 99 KB.
  static constexpr bool kWholeLayers =
      kWidth == 64 || (kNarrowHead && sizeof(typename Math::Element) == 2);
  static constexpr int kPanelDepth = kWholeLayers ? kWidth : kWarpPoints;
  // Whether a first layer may run on plain FMAs. The widest networks have no room for its weights.
  static constexpr bool kNarrowInput = kWidth < 256;
  static constexpr int kPanelBytes =
      greater(Tile<Math, kPanelDepth>::bytes(kWidth), Tile<Math, kWidth>::bytes(kPanelDepth));
  static constexpr int kTileBytes = Tile<Math, kWidth>::bytes(kPoints);

  // A warp's block of a weight gradient.
  static constexpr int kGradientWidth = 32;
  static constexpr int kGradientHeight =
      lesser(kWidth * kWidth / kGradientWidth / kWarps, kWarpPoints);
  // The layers after the first whose weight gradients stay in registers from tile to tile.
  static constexpr int kLayersInRegisters = kNarrowHead && kWidth == 64 ? 2 : 0;
};

// Offsets in bytes. The activation tiles come first.
struct Layout {
  bool resident;     // the layers after the first have a panel each, staged once
  int vector_count;  // a bias for each layer, then a narrow first layer, then a narrow head
  int panels, transient_panel, vectors, sums, head, bytes;
};

// Whether the first layer can run on plain FMAs.
MNO_INLINE bool narrow_input(const Network& net) {
  return net.layers[0].inputs <= kNarrow && !net.frequency_count && !net.x_gradient;
}

// What the networks of one launch need between them.
struct Needs {
  int width = 0, depth = 0;
  bool backward = true, narrow_head = false;
  bool narrow_input = true, wide_input = true;  // whether any has one
};

template <class S>
Layout make_layout(const Needs& needs, bool resident) {
  const int depth = needs.depth;
  // The backward pass keeps each hidden layer but the last, and needs a tile to work in.
  const int tiles = needs.backward ? greater(depth + !S::kNarrowHead, 2) : 1;
  const bool narrow_input = S::kNarrowInput && needs.narrow_input;
  const int count = depth + (S::kNarrowHead ? 2 : narrow_input) * kNarrow;
  const int vectors = count * S::kWidth * sizeof(float);
  const bool transient = !resident || needs.wide_input || !S::kNarrowHead;
  Layout l{resident, count};
  l.panels = tiles * S::kTileBytes;
  l.transient_panel = l.panels + (resident ? depth - 1 : 0) * S::kPanelBytes;
  l.vectors = l.transient_panel + (transient ? S::kPanelBytes : 0);
  l.sums = l.vectors + vectors;
  l.head = l.sums + S::kWarpRows * vectors;
  // For each row of a narrow head: each warp's dot products, their gradient, and its sums.
  l.bytes = l.head + S::kNarrowHead * (S::kWarpColumns + 2) * kNarrow * S::kPoints * sizeof(float);
  return l;
}

struct DeviceJob {
  Network network;
  Schedule schedule;
  Layer layers[kMaxDepth];
  bool narrow_input;
};

struct NetworkParameters {
  DeviceJob jobs[kMaxJobs];  // the first job's workers are the first blocks
  Layout layout;
};

}  // namespace mno::cuda
