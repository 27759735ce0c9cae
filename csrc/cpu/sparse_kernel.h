// The sparse triple sum, the head, and their gradients. The non-zeros are streamed past a tile of
// samples.
//
// Each lane holds a run: up to kRun inputs of one task, one in each of kRun vectors. They share
// the product of a non-zero with l, so each vector costs one load and one multiply-add, and their
// part of l's gradient adds up without leaving the lane.
#pragma once

#include "contraction_kernels.h"

namespace mno::cpu::MNO_ISA {

template <int kRun>
class SparseWorker {
 public:
  SparseWorker(const SparseSum& sum, float* scratch)
      : s_(sum),
        l_(scratch),
        dl_(l_ + Index{sum.axes[0].rank} * kRuns),
        b_(dl_ + Index{sum.axes[0].rank} * kRuns),
        z_(b_ + Index{sum.axes[1].rank} * kSamples),
        coefficients_(z_ + Index{sum.axes[2].rank} * kSamples),
        sorted_(coefficients_ + sum.head.size * kSamples) {}

  void run(Index begin, Index end) {
    const SparseAxis* axes = s_.axes;
    const Index values = s_.value_gradient ? axes[1].count : 0;
    for (Index e = 0; e < values; ++e) sorted_[e] = s_.value_gradient[e] = 0;
    for (Index first = begin; first < end; first += kRuns) {
      place(first, end);
      load_tile<1>(s_.left, axes[0].rank, s_.groups * s_.tasks, task_, l_);
      load_tile<kRun>(s_.right, axes[1].rank, s_.groups * s_.inputs, input_, b_);
      if (s_.z) {
        forward();
        if (s_.head.size) head_forward();
        continue;
      }
      if (s_.head.size) {
        head_backward(first > begin);
      } else {
        load_tile<kRun>(s_.z_gradient, axes[2].rank, s_.samples(), sample_, z_);
      }
      for (Index at = 0; at < Index{axes[0].rank} * kRuns; at += kLanes) store(dl_ + at, Vector{});
      backward();
      for (Index p = 0; p < axes[0].rank; ++p) {
        for (int j = 0; j < count_; j += kLanes) {
          store(s_.left_gradient + p * s_.runs() + first + j, load(dl_ + p * kRuns + j),
                lesser(count_ - j, kLanes));
        }
      }
    }
    for (Index e = 0; e < values; ++e) s_.value_gradient[axes[1].entry(e).value] = sorted_[e];
  }

 private:
  static constexpr int kSets = sparse_sets(kRun), kRuns = kSets * kLanes, kSamples = kRuns * kRun;
  static constexpr int kRowsAhead = 4;

  // Where each run starts in a row of some array.
  struct Starts {
    Index at[kRuns];
    bool adjacent;
  };

  void place(Index first, Index end) {
    const Index per_task = ceil_div(s_.inputs, kRun);
    count_ = lesser<Index>(end - first, kRuns);
    for (int j = 0; j < kRuns; ++j) {
      const Index run = first + lesser(j, count_ - 1), input = run % per_task * kRun;
      task_.at[j] = run / per_task;
      sample_.at[j] = task_.at[j] * s_.inputs + input;
      input_.at[j] = s_.input_of(sample_.at[j]);
      lengths_[j] = j < count_ ? lesser<Index>(s_.inputs - input, kRun) : 0;
    }
    Starts* all[] = {&task_, &sample_, &input_};
    for (Starts* starts : all) {
      starts->adjacent = count_ == kRuns;
      for (int j = 0; j < kRuns; ++j) starts->adjacent &= starts->at[j] == starts->at[0] + j;
    }
  }

  // tile[row][set][i][lane] is entry i of a run in that row of `from`, or zero past the run's end.
  template <int kLength>
  void load_tile(const float* from, Index rank, Index pitch, const Starts& starts, float* tile) {
    for (Index row = 0; row < rank; ++row, from += pitch) {
      for (int j = 0; j < kRuns; j += kLanes) {
        if constexpr (kLength == 1) {
          __builtin_prefetch(from + kRowsAhead * pitch + starts.at[j]);
          if (starts.adjacent) {
            store(tile, load(from + starts.at[j]));
          } else {
            for (int i = 0; i < kLanes; ++i) tile[i] = j + i < count_ ? from[starts.at[j + i]] : 0;
          }
          tile += kLanes;
          continue;
        }
        MNO_UNROLL for (int done = 0; done < kLength; done += kLanes) {
          Vector square[kLanes];
          MNO_UNROLL for (int i = 0; i < kLanes; ++i) {
            const int length = lesser(lengths_[j + i] - done, kLanes);
            __builtin_prefetch(from + kRowsAhead * pitch + starts.at[j + i]);
            square[i] = length > 0 ? load(from + starts.at[j + i] + done, length) : Vector{};
          }
          transpose(square);
          MNO_UNROLL for (int i = 0; i < kLanes; ++i) {
            if (i < kLength) store(tile, square[i]), tile += kLanes;
          }
        }
      }
    }
  }

  // Transposes between their tile and their rows, which are samples.
  template <bool kOut>
  void move_coefficients(int columns) {
    for (int column = 0; column < columns; column += kLanes) {
      const int j = column / (kRun * kLanes) * kLanes, input = column / kLanes % kRun;
      for (Index k = 0; k < s_.head.size; k += kLanes) {
        const int count = lesser<Index>(s_.head.size - k, kLanes);
        float* tile = coefficients_ + k * kSamples + column;
        const auto row = [&](int i) {
          return s_.head.coefficients + (sample_.at[j + i] + input) * s_.head.size + k;
        };
        Vector square[kLanes] = {};
        MNO_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (kOut && i < count) square[i] = load(tile + i * kSamples);
          if (!kOut && input < lengths_[j + i]) square[i] = load(row(i), count);
        }
        transpose(square);
        MNO_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (kOut && input < lengths_[j + i]) store(row(i), square[i], count);
          if (!kOut && i < count) store(tile + i * kSamples, square[i]);
        }
      }
    }
  }

  void head_forward() {
    const SparseSum::Head& head = s_.head;
    const int columns = round_up(count_, kLanes) * kRun;
    multiply({head.size, s_.axes[2].rank, columns, head.values, 1, head.size, z_, kSamples,
              coefficients_, kSamples});
    move_coefficients<true>(columns);
  }

  // Leaves the gradient of z in its tile. The tile's samples are consecutive.
  void head_backward(bool add) {
    const SparseSum::Head& head = s_.head;
    const Index rank = s_.axes[2].rank, size = head.size, start = sample_.at[0];
    const Index samples = sample_.at[count_ - 1] + lengths_[count_ - 1] - start;
    Product gradient{rank,
                     size,
                     samples,
                     {head.z + start, s_.samples(), 1},
                     {head.coefficients + start * size, size, 1},
                     {head.gradient, size, 1}};
    gradient.accumulate = add;
    product(gradient, 0, length_of(gradient));
    move_coefficients<false>(kSamples);
    multiply({rank, size, kSamples, head.values, size, 1, coefficients_, kSamples, z_, kSamples});
  }

  // Writes one row of z or of b's gradient.
  MNO_INLINE void store_row(const Vector (&sums)[kSets][kRun], float* row) const {
    const float* ahead = row + s_.samples();
    MNO_UNROLL for (int set = 0; set < kSets; ++set) {
      const int j = set * kLanes;
      if constexpr (kRun == 1) {
        __builtin_prefetch(ahead + sample_.at[j], 1);
        if (j < count_) store(row + sample_.at[j], sums[set][0], lesser(count_ - j, kLanes));
        continue;
      }
      MNO_UNROLL for (int done = 0; done < kRun; done += kLanes) {
        Vector square[kLanes] = {};
        MNO_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (i < kRun) square[i] = sums[set][done + i];
        }
        transpose(square);
        MNO_UNROLL for (int i = 0; i < kLanes; ++i) {
          const int length = lesser(lengths_[j + i] - done, kLanes);
          __builtin_prefetch(ahead + sample_.at[j + i], 1);
          if (length > 0) store(row + sample_.at[j + i] + done, square[i], length);
        }
      }
    }
  }

  // In the order of z's axis.
  void forward() {
    const SparseAxis plan = s_.axes[2];
    const float *values = s_.values, *l = l_, *b = b_;
    Index e = 0;
    for (Index n = 0; n < plan.rank; ++n) {
      Vector z[kSets][kRun] = {};
      for (const Index end = plan.begin(n + 1); e < end; ++e) {
        const SparseAxis::Entry entry = plan.entry(e);
        const float value = values ? values[entry.value] : 1.0f;
        const float* right = b + Index{entry.second} * kSamples;
        MNO_UNROLL for (int set = 0; set < kSets; ++set) {
          const Vector weight = value * load(l + Index{entry.first} * kRuns + set * kLanes);
          MNO_UNROLL for (int i = 0; i < kRun; ++i) {
            z[set][i] += weight * load(right + (set * kRun + i) * kLanes);
          }
        }
      }
      MNO_UNROLL for (int i = 0; i < kSets * kRun; ++i) {
        store(z_ + n * kSamples + i * kLanes, z[i / kRun][i % kRun]);
      }
      store_row(z, s_.z + n * s_.samples());
    }
  }

  // In the order of b's axis. One read of z's gradient serves all three gradients; that of the
  // values is kept in this order too.
  void backward() {
    const SparseAxis plan = s_.axes[1];
    const float *values = s_.values, *l = l_, *dz = z_;
    float *dl = dl_, *sorted = sorted_;
    Vector dots[kLanes] = {};
    const auto add_dots = [&](Index start, int lanes) __attribute__((always_inline)) {
      store(sorted + start, load(sorted + start, lanes) + lane_sums(dots), lanes);
    };
    Index e = 0;
    for (Index h = 0; h < plan.rank; ++h) {
      Vector b[kSets][kRun], db[kSets][kRun] = {};
      MNO_UNROLL for (int i = 0; i < kSets * kRun; ++i) {
        b[i / kRun][i % kRun] = load(b_ + h * kSamples + i * kLanes);
      }
      for (const Index end = plan.begin(h + 1); e < end; ++e) {
        const SparseAxis::Entry entry = plan.entry(e);
        const float value = values ? values[entry.value] : 1.0f;
        const float* gradient = dz + Index{entry.second} * kSamples;
        Vector dot{};
        MNO_UNROLL for (int set = 0; set < kSets; ++set) {
          const Index at = Index{entry.first} * kRuns + set * kLanes;
          const Vector left = load(l + at), weight = value * left;
          Vector of_weight{};
          MNO_UNROLL for (int i = 0; i < kRun; ++i) {
            const Vector g = load_once(gradient + (set * kRun + i) * kLanes);
            db[set][i] += weight * g;
            of_weight += b[set][i] * g;
          }
          store(dl + at, load(dl + at) + value * of_weight);
          dot += left * of_weight;
        }
        if (!values) continue;
        dots[e & (kLanes - 1)] = dot;
        if ((e + 1) % kLanes == 0) add_dots(e + 1 - kLanes, kLanes);
      }
      store_row(db, s_.right_gradient + h * s_.samples());
    }
    if (values && e % kLanes) add_dots(e - e % kLanes, e % kLanes);
  }

  const SparseSum& s_;
  float *l_, *dl_, *b_;
  float *z_, *coefficients_;  // or their gradients
  float* sorted_;
  int count_ = 0;  // the tile's runs
  int lengths_[kRuns];
  Starts task_, sample_, input_;
};

inline void sparse(const SparseSum& s, Index first_run, Index last_run, float* scratch) {
  if (s.run == 1) SparseWorker<1>(s, scratch).run(first_run, last_run);
  if (s.run == 4) SparseWorker<4>(s, scratch).run(first_run, last_run);
  if (s.run == 8) SparseWorker<8>(s, scratch).run(first_run, last_run);
}

}  // namespace mno::cpu::MNO_ISA
