// One spectral layer, forward or backward; compiled once for each instruction set. Channels lie
// along the vectors throughout, so that the transforms and all the products read the same arrays.
#include "fourier_kernel.h"
#include "spectral.h"
#include "tile.h"

namespace mno::cpu::MNO_ISA {
namespace {

class SpectralWorker {
 public:
  static Index scratch_size(const SpectralStack& stack, Index members) {
    return Layout(stack, members).size;
  }

  static void run(const SpectralStack& stack, const SpectralShare& share) {
    SpectralWorker worker(stack, share);
    if (share.convolution) worker.pack_multipliers();
    for (Index sample = share.first_sample; sample < share.last_sample; ++sample) {
      if (stack.backward) {
        if (share.block) worker.any_block(sample);
        if (share.convolution) worker.any_convolution(sample);
      } else {
        if (share.convolution) worker.any_convolution(sample);
        if (share.block) worker.any_block(sample);
      }
    }
    if (share.convolution && stack.backward) worker.unpack_multiplier_gradients();
  }

 private:
  // The block takes this many points at a time, a multiple of every register block's rows.
  static constexpr Index kPoints = 48;

  // The kept modes are fetched this many floats before they are used.
  static constexpr Index kAhead = 256;

  // Where each array starts in the scratch, after the transformed field.
  struct Layout {
    Index per_vector, spare, sums, multipliers, gradients, gated, sides, result, size;

    Layout(const SpectralStack& s, Index members) {
      per_vector = s.plan.mode_count * s.rank * kComplex;
      const Index packed = ceil_div(ceil_div(s.channels, kLanes), members) * per_vector;
      spare = s.plan.size * kComplex;
      sums = spare + (2 * s.plan.largest_radix + 1) * kComplex;
      multipliers = sums + 2 * s.rank * kLanes;
      gradients = multipliers + packed;
      gated = gradients + (s.backward ? packed : 0);
      sides = gated + kPoints * round_up(s.hidden, kLanes);
      result = sides + kPoints * 2 * s.hidden;
      size = round_up(result + kPoints * 2 * s.channels, kMostLanes);
    }
  };

  SpectralWorker(const SpectralStack& stack, const SpectralShare& share)
      : s(stack),
        w(share),
        at(stack, share.members),
        channels(stack.channels),
        hidden(stack.hidden),
        points(stack.plan.points) {}

  // [h, g] (points, 2 C)
  float* inputs(Index layer, Index sample) const {
    if (!s.kept) return w.field + (sample - w.first_sample) * points * 2 * channels;
    return s.kept + (layer * s.samples + sample) * s.kept_size();
  }
  // [tanh(p), q] (points, 2 H)
  float* kept_sides(Index sample) const { return inputs(w.layer, sample) + points * 2 * channels; }
  float* kept_modes(Index sample, Index channel) const {
    return inputs(w.layer, sample) + round_up(2 * points * (channels + hidden), kMostLanes) +
           2 * channel * s.plan.mode_count;
  }

  // Calls body(count) with the lanes in use, in a way that compiles whole vectors on their own.
  template <class Body>
  static MNO_INLINE void with_lanes(Index left, Body body) {
    left >= kLanes ? body(kLanes) : body(static_cast<int>(left));
  }

  // Calls body(first channel, lanes, offset among the packed multipliers) for this member's
  // vectors.
  template <class Body>
  MNO_INLINE void each_vector(Body body) const {
    Index offset = 0;
    for (Index c = w.member * kLanes; c < channels; c += w.members * kLanes) {
      body(c, static_cast<int>(lesser<Index>(channels - c, kLanes)), offset);
      offset += at.per_vector;
    }
  }

  // Calls body(offset in the tensor, offset among the packed, lanes) for each multiplier.
  template <class Body>
  MNO_INLINE void each_multiplier(Body body) const {
    const Index modes = s.plan.mode_count, rank = s.rank;
    for (Index i = 0; i < modes; ++i) {
      for (Index p = 0; p < rank; ++p) {
        const Index row = ((w.layer * rank + p) * modes + s.plan.modes[i]) * 2 * channels;
        each_vector([&](Index c, int lanes, Index offset) __attribute__((always_inline)) {
          body(row + c, offset + (i * rank + p) * kComplex, lanes);
        });
      }
    }
  }

  // Each vector's multipliers become one stream (modes, P), in the order of `filter_modes`.
  void pack_multipliers() const {
    const float* from = s.weights.multipliers;
    float *to = w.scratch + at.multipliers, *gradients = w.scratch + at.gradients;
    each_multiplier([&](Index outer, Index inner, int lanes) __attribute__((always_inline)) {
      store(to + inner, Complex{load(from + outer, lanes), load(from + outer + channels, lanes)});
      if (s.backward) store(gradients + inner, Complex{});
    });
  }

  void unpack_multiplier_gradients() const {
    float* to = w.gradients.multipliers;
    const float* from = w.scratch + at.gradients;
    const float scale = 2 / mode_gain(s.plan);
    each_multiplier([&](Index outer, Index inner, int lanes) __attribute__((always_inline)) {
      const Complex z = load_complex(from + inner) * scale;
      store(to + outer, z.re, lanes), store(to + outer + channels, z.im, lanes);
    });
  }

  template <class Filter>
  MNO_INLINE void through_modes(const RealField& from, Filter filter, const RealField& to) const {
    const auto address = reinterpret_cast<std::uintptr_t>(w.scratch + at.spare);
    auto* spare = reinterpret_cast<Complex*>(round_up(address, sizeof(Vector)));
    transform<false>(s.plan, from, w.scratch, spare);
    filter_modes(s.plan, w.scratch, filter);
    transform<true>(s.plan, to, w.scratch, spare);
  }

  float transform_scale() const { return 1 / (mode_gain(s.plan) * points); }

  // The sample's tasks as vectors, times the scale that the two transforms need.
  const float* scaled_tasks(Index sample) const {
    const float* tasks = s.weights.tasks + (sample * s.layers + w.layer) * s.rank;
    float* to = w.scratch + at.sums + s.rank * kLanes;
    for (Index p = 0; p < s.rank; ++p) store(to + p * kLanes, splat(tasks[p] * transform_scale()));
    return to;
  }

  // kRank is P, or zero for any.
  template <int kRank>
  __attribute__((noinline)) void convolve(Index sample) const {
    const Index rank = kRank ? kRank : s.rank, wide = 2 * channels;
    const float* tasks = scaled_tasks(sample);
    float* both = inputs(w.layer, sample);
    each_vector([&](Index c, int lanes, Index offset) __attribute__((always_inline)) {
      if (w.layer == 0) {
        copy_rows(s.in + sample * points * channels + c, channels, both + c, wide, points, lanes);
      }
      const float* parts = w.scratch + at.multipliers + offset;
      float* kept = s.kept ? kept_modes(sample, c) : nullptr;
      const auto filter = [&](Complex z, float share) __attribute__((always_inline)) {
        if (kept) __builtin_prefetch(kept + kAhead), store(kept, z * share), kept += kComplex;
        Complex m = load_complex(parts) * load(tasks);
        for (Index p = 1; p < rank; ++p) {
          m = m + load_complex(parts + p * kComplex) * load(tasks + p * kLanes);
        }
        parts += rank * kComplex;
        return z * m;
      };
      through_modes({both + c, wide, lanes}, filter, {both + channels + c, wide, lanes});
    });
  }

  template <int kRank>
  __attribute__((noinline)) void convolve_backward(Index sample) const {
    const Index rank = kRank ? kRank : s.rank;
    const float* tasks = scaled_tasks(sample);
    float* sums = w.scratch + at.sums;
    for (Index p = 0; p < rank; ++p) store(sums + p * kLanes, Vector{});
    each_vector([&](Index c, int lanes, Index offset) __attribute__((always_inline)) {
      const float *parts = w.scratch + at.multipliers + offset, *kept = kept_modes(sample, c);
      float* of_parts = w.scratch + at.gradients + offset;
      const auto filter = [&](Complex z, float) __attribute__((always_inline)) {
        const Complex of_m = z * conjugate(load_complex(kept));
        __builtin_prefetch(kept + kAhead), kept += kComplex;
        Complex m{};
        for (Index p = 0; p < rank; ++p, parts += kComplex, of_parts += kComplex) {
          const Vector task = load(tasks + p * kLanes);
          const Complex part = load_complex(parts);
          m = p ? m + part * task : part * task;
          store(of_parts, load_complex(of_parts) + of_m * task);
          float* sum = sums + p * kLanes;
          store(sum, load(sum) + (part.re * of_m.re + part.im * of_m.im));
        }
        return z * conjugate(m);
      };
      through_modes({w.field + c, channels, lanes}, filter,
                    {s.out + sample * points * channels + c, channels, lanes, true});
    });
    float* of_tasks = w.gradients.tasks + (sample * s.layers + w.layer) * rank;
    const float scale = 2 / mode_gain(s.plan) * transform_scale();
    for (Index p = 0; p < rank; ++p) of_tasks[p] = scale * lane_sum(load(sums + p * kLanes));
  }

  void any_convolution(Index sample) const {
    if (kSpecialised && s.rank == 1) {
      return s.backward ? convolve_backward<1>(sample) : convolve<1>(sample);
    }
    s.backward ? convolve_backward<0>(sample) : convolve<0>(sample);
  }

  // Calls body(first point, count) for this member's tiles.
  template <class Body>
  MNO_INLINE void each_tile(Body body) const {
    const Index end = points * (w.member + 1) / w.members;
    for (Index j = points * w.member / w.members; j < end; j += kPoints) {
      body(j, lesser(end - j, kPoints));
    }
  }

  static void copy_rows(const float* from, Index from_pitch, float* to, Index pitch, Index rows,
                        Index columns) {
    for (Index c = 0; c < columns; c += kLanes) {
      with_lanes(columns - c, [&](int lanes) __attribute__((always_inline)) {
        for (Index j = 0; j < rows; ++j) {
          store(to + j * pitch + c, load(from + j * from_pitch + c, lanes), lanes);
        }
      });
    }
  }

  // What is kept outgrows the caches, so each product fetches as much of it as it writes itself.
  template <int kColumns>
  static MNO_INLINE void multiply_and_fetch(TileProduct product, const float* ahead) {
    product.ahead = ahead, product.ahead_pitch = product.columns;
    multiply_fixed<kColumns>(product);
  }

  // For `lanes` hidden units of `kRows` points, replaces p and q by tanh(p) and q after their
  // shifts, and writes the product.
  template <int kRows>
  static MNO_INLINE void gate(float* sides, const float* shifts, Index n, int lanes, float* gated) {
    Vector gates[kRows];
    const Vector p_shift = load(shifts, lanes);
    MNO_UNROLL for (int j = 0; j < kRows; ++j) gates[j] = load(sides + j * 2 * n, lanes) + p_shift;
    VectorMath::tangents(gates);
    const Vector q_shift = load(shifts + n, lanes);
    MNO_UNROLL for (int j = 0; j < kRows; ++j) {
      float* p = sides + j * 2 * n;
      const Vector q = load(p + n, lanes) + q_shift;
      store(p, gates[j], lanes), store(p + n, q, lanes);
      store(gated + j * round_up(n, kLanes), gates[j] * q);
    }
  }

  // Inlined, its constants would take registers from the products.
  template <int kH>
  __attribute__((noinline)) void gate_tile(float* sides, const float* shifts, Index rows,
                                           float* gated) const {
    constexpr int kTogether = kRegisters == 16 ? 3 : 6;  // each takes four registers
    const Index n = kH ? kH : hidden, pitch = round_up(n, kLanes);
    for (Index i = 0; i < n; i += kLanes) {
      with_lanes(n - i, [&](int lanes) __attribute__((always_inline)) {
        Index j = 0;
        for (; j + kTogether <= rows; j += kTogether)
          gate<kTogether>(sides + j * 2 * n + i, shifts + i, n, lanes, gated + j * pitch + i);
        for (; j < rows; ++j)
          gate<1>(sides + j * 2 * n + i, shifts + i, n, lanes, gated + j * pitch + i);
      });
    }
  }

  // kC and kH are the channels and hidden units, or zero for any.
  template <int kC, int kH>
  __attribute__((noinline)) void block(Index sample) const {
    const int c = kC ? kC : channels, n = kH ? kH : hidden;
    const Index pitch = round_up(n, kLanes), up_pitch = round_up(2 * n, kMostLanes);
    const float *inputs_now = inputs(w.layer, sample), *up = w.up, *down = w.down;
    const float* shifts = s.weights.shifts + (sample * s.layers + w.layer) * 2 * n;
    const bool last = w.layer + 1 == s.layers;
    float* gated = w.scratch + at.gated;
    each_tile([&](Index first, Index rows) __attribute__((always_inline)) {
      const float* both = inputs_now + first * 2 * c;
      float* sides = s.kept ? kept_sides(sample) + first * 2 * n : w.scratch + at.sides;
      float* next = last ? w.scratch + at.result : inputs(w.layer + 1, sample) + first * 2 * c;
      multiply_and_fetch<2 * kH>({rows, 2 * c, 2 * n, both, 2 * c, 1, up, up_pitch, sides, 2 * n},
                                 next);
      gate_tile<kH>(sides, shifts, rows, gated);
      multiply_and_fetch<kC>({rows, n, c, gated, pitch, 1, down, round_up(c, kMostLanes), next,
                              2 * c, Store::kPlus, nullptr, 0, both},
                             sides + rows * 2 * n);
      if (last) copy_rows(next, 2 * c, s.out + (sample * points + first) * c, c, rows, c);
    });
  }

  template <int kC, int kH>
  __attribute__((noinline)) void block_backward(Index sample) const {
    const int c = kC ? kC : channels, n = kH ? kH : hidden;
    const Index pitch = round_up(n, kLanes), up_pitch = round_up(2 * c, kMostLanes);
    const float *up = w.up, *down = w.down;
    float *gated = w.scratch + at.gated, *of_sides = w.scratch + at.sides;
    float* of_shifts = w.gradients.shifts + (sample * s.layers + w.layer) * 2 * n;
    float* of_up = w.gradients.up + w.layer * 4 * c * n;
    float* of_down = w.gradients.down + w.layer * c * n;
    each_tile([&](Index first, Index rows) __attribute__((always_inline)) {
      const float* both = inputs(w.layer, sample) + first * 2 * c;
      const float* sides = kept_sides(sample) + first * 2 * n;
      const Index start = (sample * points + first) * c;
      float* of_h = s.out + start;
      if (w.layer + 1 == s.layers) copy_rows(s.in + start, c, of_h, c, rows, c);
      // `gated` first holds its own gradient.
      multiply_and_fetch<kH>({rows, c, n, of_h, c, 1, down, round_up(n, kMostLanes), gated, pitch},
                             kept_modes(sample, 0) + first * c);
      for (Index i = 0; i < n; i += kLanes) {
        with_lanes(n - i, [&](int lanes) __attribute__((always_inline)) {
          Vector p_sum{}, q_sum{};
          for (Index j = 0; j < rows; ++j) {
            const Index p = j * 2 * n + i;
            const Vector gate = load(sides + p, lanes), q = load(sides + p + n, lanes);
            const Vector of_gated = load(gated + j * pitch + i, lanes), product = gate * q;
            const Vector of_p = of_gated * (q - product * gate), of_q = of_gated * gate;
            store(gated + j * pitch + i, product);
            store(of_sides + p, of_p, lanes), store(of_sides + p + n, of_q, lanes);
            p_sum += of_p, q_sum += of_q;
          }
          store(of_shifts + i, load(of_shifts + i, lanes) + p_sum, lanes);
          store(of_shifts + n + i, load(of_shifts + n + i, lanes) + q_sum, lanes);
        });
      }
      multiply_fixed<kH>({c, rows, n, of_h, 1, c, gated, pitch, of_down, n, Store::kAdd});
      multiply_and_fetch<kC>(
          {rows, 2 * n, c, of_sides, 2 * n, 1, up, up_pitch, of_h, c, Store::kAdd}, both);
      multiply_and_fetch<kC>(
          {rows, 2 * n, c, of_sides, 2 * n, 1, up + c, up_pitch, w.field + first * c, c},
          both + rows * c);
      multiply_and_fetch<2 * kC>(
          {2 * n, rows, 2 * c, of_sides, 1, 2 * n, both, 2 * c, of_up, 2 * c, Store::kAdd},
          sides + rows * 2 * n);
    });
  }

  template <int kC, int kH>
  void block_as(Index sample) const {
    s.backward ? block_backward<kC, kH>(sample) : block<kC, kH>(sample);
  }

  // The thinnest layers have code of their own.
  template <bool kThin = kSpecialised>
  void any_block(Index sample) const {
    if constexpr (kThin) {
      if (channels == 8 && hidden == 8) return block_as<8, 8>(sample);
      if (channels == 16 && hidden == 8) return block_as<16, 8>(sample);
      if (channels == 16 && hidden == 16) return block_as<16, 16>(sample);
    }
    block_as<0, 0>(sample);
  }

  const SpectralStack& s;
  const SpectralShare& w;
  const Layout at;
  const Index channels, hidden, points;
};

}  // namespace

Index spectral_scratch(const SpectralStack& stack, Index members) {
  return SpectralWorker::scratch_size(stack, members);
}

void spectral(const SpectralStack& stack, const SpectralShare& share) {
  SpectralWorker::run(stack, share);
}

}  // namespace mno::cpu::MNO_ISA
