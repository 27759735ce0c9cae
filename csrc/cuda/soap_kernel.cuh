// The optimiser's products and entrywise passes. A launch runs a list of independent tasks, from
// all of a model's tensors. The products are float32 at every precision.
#pragma once

#include "soap.h"
#include "tile.cuh"

namespace mno::cuda {

// The matrices are small, so the tiles are too: a layer of 256 x 256 gets 64 blocks.
constexpr int kSoapTile = 32, kSoapThreads = 128, kSoapEntries = kSoapTile * kSoapTile;
constexpr int kMaxSoapTasks = 48;  // a kernel's parameters hold 4 KB

// An array (before, length, after) as its before * after fibres along the middle axis.
struct Fibres {
  unsigned count, length, after;

  MNO_INLINE Index size() const { return Index{count} * length; }
  MNO_INLINE unsigned at(unsigned fibre, unsigned i) const {
    return fibre + (fibre / after * (length - 1) + i) * after;
  }
};

// The same work on each of several slices, which follow each other in every array.
struct SoapTask {
  enum Kind : std::uint8_t {
    kTurn,  // the result is each fibre of `in` times `matrix`
    kGram,  // the result's part i is the Gram matrix of share i of the fibres
    kSum,   // the result is the sum of the parts of `in`
    kTick,  // advances the clock
  } kind;
  enum Sink : std::uint8_t {
    kStore,     // out = result
    kAdam,      // out = Adam's step for this gradient
    kMove,      // out += result, after the weight decay
    kAdamMove,  // both
    kAverage,   // `out` is a factor, and moves towards the result
  } sink;
  bool decays, transposed;  // the matrix is (to, length) if transposed, and else (length, to)
  Fibres fibres;            // of `in`
  unsigned to, parts;
  unsigned first_block, blocks_per_slice;
  const float *in, *matrix;
  const float*
      factor;  // if given, a turn whitens its axis with this, and a Gram matrix undoes that
  float *out, *mean, *square;
};

struct SoapParameters {
  SoapTask tasks[kMaxSoapTasks];
  int count;
  SoapStep step;
};

class SoapWorker {
 public:
  using Operand = Tile<Fma, kSoapTile>;
  static constexpr int kBytes = 2 * Operand::bytes(kSoapTile);

  MNO_DEVICE SoapWorker(const SoapTask& task, const SoapStep& step)
      : t_(task),
        step_(step),
        slice_((block_index() - task.first_block) / task.blocks_per_slice),
        block_((block_index() - task.first_block) % task.blocks_per_slice),
        rate_(step.device_rate ? *step.device_rate : step.rate) {
    if (!has_adam()) return;
    const float number = *step.clock + 1;
    const float unbias = sqrtf(-expm1f(number * log1pf(-step.fresh2)));
    gain_ = rate_ * unbias / expm1f(number * log1pf(-step.fresh1));
    eps_ = step.eps * unbias;
  }

  MNO_DEVICE void sum() const {
    const Index size = t_.fibres.size(), end = lesser<Index>(size, (block_ + 1) * kSoapEntries);
    MNO_UNROLL_BY(1)
    for (Index i = block_ * kSoapEntries + thread_index(); i < end; i += kSoapThreads) {
      const float* parts = t_.in + slice_ * t_.parts * size + i;
      float total = 0;
      MNO_UNROLL_BY(4) for (unsigned p = 0; p < t_.parts; ++p) total += parts[p * size];
      finish(slice_ * size + i, total);
    }
  }

  MNO_DEVICE void product() const {
    const bool gram = t_.kind == SoapTask::kGram;
    const Fibres in = t_.fibres, out{gram ? t_.to : in.count, t_.to, gram ? 1 : in.after};
    const Fibres matrix{t_.to, in.length, t_.transposed ? 1 : t_.to};
    const unsigned across = ceil_div(t_.to, kSoapTile), down = ceil_div(out.count, kSoapTile);
    const unsigned left = block_ % across * kSoapTile, top = block_ / across % down * kSoapTile;
    const unsigned part = block_ / across / down;
    const float* values = t_.in + slice_ * in.size();

    const Operand a(shared_memory()), b(shared_memory() + Operand::bytes(kSoapTile));
    Fragment<Fma, 16, 16> sum(warp_index() / 2 * 16, warp_index() % 2 * 16);
    const unsigned depth = gram ? in.count : in.length;
    MNO_UNROLL_BY(1) for (unsigned k = part * kSoapTile; k < depth; k += t_.parts * kSoapTile) {
      stage(a, values, in, top, k, gram);
      stage(b, gram ? values : t_.matrix + slice_ * matrix.size(), gram ? in : matrix, left, k,
            gram);
      barrier();
      if (top + sum.top < out.count && left + sum.left < t_.to) {
        sum.multiply<Along::kDepth>(a, b, lesser<unsigned>(depth - k, kSoapTile));
      }
      barrier();
    }

    // Through shared memory, so that neighbouring threads write neighbouring entries.
    sum.store(a);
    const float mean = t_.factor ? mean_eigenvalue() : 0;
    barrier();
    MNO_UNROLL_BY(1) for (int slow = warp_index(); slow < kSoapTile; slow += kWarps) {
      const int r = out.after == 1 ? slow : lane_index(), c = out.after == 1 ? lane_index() : slow;
      if (top + r >= out.count || left + c >= t_.to) continue;
      float result = *a.at(0, r, c);
      if (t_.factor) {
        const float own = deviation(left + c, mean);
        result *= gram ? own * deviation(top + r, mean) : 1 / own;
      }
      finish((slice_ * t_.parts + part) * out.size() + out.at(top + r, left + c), result);
    }
  }

 private:
  static constexpr int kWarps = kSoapThreads / kWarp;

  MNO_DEVICE bool has_adam() const {
    return t_.sink == SoapTask::kAdam || t_.sink == SoapTask::kAdamMove;
  }

  // A row of the tile is a fibre, or with `across`, one entry of several fibres. The lanes run
  // along whichever of the two is adjacent in memory.
  static MNO_DEVICE void stage(Operand tile, const float* from, Fibres fibres, unsigned first_row,
                               unsigned first_depth, bool across) {
    constexpr int kCount = kSoapTile / kWarps;
    const bool by_rows = (fibres.after == 1) == across;
    const auto row = [&](int i) { return by_rows ? lane_index() : warp_index() + i * kWarps; };
    const auto depth = [&](int i) { return by_rows ? warp_index() + i * kWarps : lane_index(); };
    float values[kCount];
    MNO_UNROLL for (int i = 0; i < kCount; ++i) {
      const unsigned r = first_row + row(i), k = first_depth + depth(i);
      const unsigned fibre = across ? k : r, entry = across ? r : k;
      values[i] =
          load_if((fibre < fibres.count) & (entry < fibres.length), from + fibres.at(fibre, entry));
    }
    MNO_UNROLL for (int i = 0; i < kCount; ++i) * tile.at(0, row(i), depth(i)) = values[i];
  }

  // A factor is held in its own basis, so its diagonal estimates its eigenvalues.
  MNO_DEVICE float eigenvalue(unsigned i) const {
    return fabsf(t_.factor[(slice_ * t_.to + i) * t_.to + i]);
  }
  MNO_DEVICE float mean_eigenvalue() const {
    float total = 0;
    MNO_UNROLL_BY(4) for (unsigned i = lane_index(); i < t_.to; i += kWarp) total += eigenvalue(i);
    return fmaxf(warp_sum(total) / t_.to, 1e-30f);
  }
  MNO_DEVICE float deviation(unsigned i, float mean) const {
    return sqrtf(eigenvalue(i) / mean + step_.damping);
  }

  MNO_DEVICE void finish(Index i, float result) const {
    if (has_adam()) {
      const float mean = t_.mean[i] + step_.fresh1 * (result - t_.mean[i]);
      const float square = (1 - step_.fresh2) * t_.square[i] + step_.fresh2 * result * result;
      t_.mean[i] = mean, t_.square[i] = square;
      result = gain_ * mean / (sqrtf(square) + eps_);
    }
    if (t_.sink == SoapTask::kMove || t_.sink == SoapTask::kAdamMove) {
      result += t_.out[i] * (t_.decays ? 1 - rate_ * step_.decay : 1);
    } else if (t_.sink == SoapTask::kAverage) {
      result = t_.out[i] + step_.factor_share * (result - t_.out[i]);
    }
    t_.out[i] = result;
  }

  const SoapTask& t_;
  const SoapStep& step_;
  const Index slice_;
  const unsigned block_;
  const float rate_;
  float gain_ = 0, eps_ = 0;
};

MNO_KERNEL(kSoapThreads, 4) void soap_kernel(MNO_PARAMETERS SoapParameters p) {
  const SoapTask& task = own_job(p.tasks, p.count);
  if (task.kind == SoapTask::kTick) {
    if (thread_index() == 0) ++*p.step.clock;
    return;
  }
  const SoapWorker worker(task, p.step);
  task.kind == SoapTask::kSum ? worker.sum() : worker.product();
}

}  // namespace mno::cuda
