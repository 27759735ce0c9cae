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
        if (share.block) worker.block_backward(sample);
        if (share.convolution) worker.convolve_backward(sample);
      } else {
        if (share.convolution) worker.convolve(sample);
        if (share.block) worker.block(sample);
      }
    }
    if (share.convolution && stack.backward) worker.unpack_multiplier_gradients();
  }

 private:
  // The block takes this many points at a time, a multiple of every register block's rows.
  static constexpr Index kPoints = 48;

  // Where each array starts in the scratch, after the transformed field.
  struct Layout {
    Index per_vector, spare, sums, multipliers, gradients, gated, sides, size;

    Layout(const SpectralStack& s, Index members) {
      per_vector = s.plan.mode_count * s.rank * kComplex;
      const Index packed = ceil_div(ceil_div(s.channels, kLanes), members) * per_vector;
      spare = s.plan.size * kComplex;
      sums = spare + (2 * s.plan.largest_radix + 1) * kComplex;
      multipliers = sums + 2 * s.rank * kLanes;
      gradients = multipliers + packed;
      gated = gradients + (s.backward ? packed : 0);
      sides = gated + kPoints * round_up(s.hidden, kLanes);
      size = round_up(sides + kPoints * 2 * s.hidden, kMostLanes);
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
  // [p, q] (points, 2 H), before their shifts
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

  // Transforms some channels of `from`, filters their modes, and transforms back. `emit` gets each
  // point's number and value. If `copy` is not null, it gets the channels at a pitch of 2 C.
  template <class Filter, class Emit>
  MNO_INLINE void through_modes(const float* from, Index pitch, int lanes, float* copy,
                                Filter filter, Emit emit) const {
    const FourierPlan& plan = s.plan;
    float* const field = w.scratch;
    const auto address = reinterpret_cast<std::uintptr_t>(w.scratch + at.spare);
    auto* spare = reinterpret_cast<Complex*>(round_up(address, sizeof(Vector)));
    const Index count = points, step = plan.halved() ? kLanes : kComplex, wide = 2 * channels;
    for (Index j = 0; !plan.halved() && j < count; ++j) store(field + j * step + kLanes, Vector{});
    with_lanes(lanes, [&](int lanes) __attribute__((always_inline)) {
      for (Index j = 0; j < count; ++j) {
        const Vector value = load(from + j * pitch, lanes);
        store(field + j * step, value);
        if (copy) store(copy + j * wide, value, lanes);
      }
    });
    transform<false>(plan, 0, field, plan.size, spare);
    filter_modes(plan, field, filter);
    transform<true>(plan, 0, field, plan.size, spare);
    with_lanes(lanes, [&](int lanes) __attribute__((always_inline)) {
      for (Index j = 0; j < count; ++j) emit(j, load(field + j * step), lanes);
    });
  }

  float transform_scale() const { return 1 / (mode_gain(s.plan) * points); }

  // The sample's tasks as vectors, times the scale that the two transforms need.
  const float* scaled_tasks(Index sample) const {
    const float* tasks = s.weights.tasks + (sample * s.layers + w.layer) * s.rank;
    float* to = w.scratch + at.sums + s.rank * kLanes;
    for (Index p = 0; p < s.rank; ++p) store(to + p * kLanes, splat(tasks[p] * transform_scale()));
    return to;
  }

  void convolve(Index sample) const {
    const Index rank = s.rank, wide = 2 * channels;
    const float* tasks = scaled_tasks(sample);
    float* both = inputs(w.layer, sample);
    const bool first = w.layer == 0;
    const float* h = first ? s.in + sample * points * channels : both;
    each_vector([&](Index c, int lanes, Index offset) {
      const float* parts = w.scratch + at.multipliers + offset;
      float *kept = s.kept ? kept_modes(sample, c) : nullptr, *g = both + channels + c;
      const auto filter = [&](Complex z, float share) __attribute__((always_inline)) {
        if (kept) store(kept, z * share), kept += kComplex;
        Complex m{};
        for (Index p = 0; p < rank; ++p, parts += kComplex) {
          const Vector task = load(tasks + p * kLanes);
          m.re += task * load(parts), m.im += task * load(parts + kLanes);
        }
        return z * m;
      };
      through_modes(h + c, first ? channels : wide, lanes, first ? both + c : nullptr, filter,
                    [&](Index j, Vector value, int lanes)
                        __attribute__((always_inline)) { store(g + j * wide, value, lanes); });
    });
  }

  void convolve_backward(Index sample) const {
    const Index rank = s.rank, pitch = channels;
    const float* tasks = scaled_tasks(sample);
    float* sums = w.scratch + at.sums;
    for (Index p = 0; p < rank; ++p) store(sums + p * kLanes, Vector{});
    each_vector([&](Index c, int lanes, Index offset) {
      const float *parts = w.scratch + at.multipliers + offset, *kept = kept_modes(sample, c);
      float* of_parts = w.scratch + at.gradients + offset;
      float* of_h = s.out + sample * points * channels + c;
      const auto filter = [&](Complex z, float) __attribute__((always_inline)) {
        const Complex of_m = z * conjugate(load_complex(kept));
        kept += kComplex;
        Complex m{};
        for (Index p = 0; p < rank; ++p, parts += kComplex, of_parts += kComplex) {
          const Vector task = load(tasks + p * kLanes);
          const Complex part = load_complex(parts);
          m.re += task * part.re, m.im += task * part.im;
          store(of_parts, load(of_parts) + task * of_m.re);
          store(of_parts + kLanes, load(of_parts + kLanes) + task * of_m.im);
          float* sum = sums + p * kLanes;
          store(sum, load(sum) + (part.re * of_m.re + part.im * of_m.im));
        }
        return z * conjugate(m);
      };
      through_modes(w.field + c, pitch, lanes, nullptr, filter,
                    [&](Index j, Vector value, int lanes) __attribute__((always_inline)) {
                      store(of_h + j * pitch, load(of_h + j * pitch, lanes) + value, lanes);
                    });
    });
    float* of_tasks = w.gradients.tasks + (sample * s.layers + w.layer) * rank;
    const float scale = 2 / mode_gain(s.plan) * transform_scale();
    for (Index p = 0; p < rank; ++p) of_tasks[p] = scale * lane_sum(load(sums + p * kLanes));
  }

  // Calls body(first point, count) for this member's tiles.
  template <class Body>
  MNO_INLINE void each_tile(Body body) const {
    const Index end = points * (w.member + 1) / w.members;
    for (Index j = points * w.member / w.members; j < end; j += kPoints) {
      body(j, lesser(end - j, kPoints));
    }
  }

  void copy_rows(const float* from, Index from_pitch, float* to, Index pitch, Index rows) const {
    for (Index c = 0; from != to && c < channels; c += kLanes) {
      with_lanes(channels - c, [&](int lanes) __attribute__((always_inline)) {
        for (Index j = 0; j < rows; ++j) {
          store(to + j * pitch + c, load(from + j * from_pitch + c, lanes), lanes);
        }
      });
    }
  }

  // Calls body(row, q, tanh(p)) for `lanes` hidden units of each row of a tile.
  template <class Body>
  MNO_INLINE void each_gate(const float* sides, const float* shifts, Index rows, int lanes,
                            Body body) const {
    constexpr int kTogether = 4;
    const Index n = hidden;
    const Vector p_shift = load(shifts, lanes), q_shift = load(shifts + n, lanes);
    const auto visit = [&](Index first, auto& gates) __attribute__((always_inline)) {
      constexpr int kCount = sizeof gates / sizeof(Vector);
      const auto p = [&](int i) { return load(sides + (first + i) * 2 * n, lanes) + p_shift; };
      MNO_UNROLL for (int i = 0; i < kCount; ++i) gates[i] = p(i);
      VectorMath::tangents(gates);
      MNO_UNROLL for (int i = 0; i < kCount; ++i) {
        body(first + i, load(sides + (first + i) * 2 * n + n, lanes) + q_shift, gates[i]);
      }
    };
    Index row = 0;
    for (Vector several[kTogether]; row + kTogether <= rows; row += kTogether) visit(row, several);
    for (Vector one[1]; row < rows; ++row) visit(row, one);
  }

  // What is kept outgrows the caches, so each product fetches as much of it as it writes itself.
  static MNO_INLINE void multiply_and_fetch(TileProduct product, const float* ahead) {
    product.ahead = ahead, product.ahead_pitch = product.columns;
    multiply(product);
  }

  void block(Index sample) const {
    const Index c = channels, n = hidden, pitch = round_up(n, kLanes);
    const bool last = w.layer + 1 == s.layers;
    const Index next_pitch = last ? c : 2 * c;
    float* next = last ? s.out + sample * points * c : inputs(w.layer + 1, sample);
    float* gated = w.scratch + at.gated;
    const float* shifts = s.weights.shifts + (sample * s.layers + w.layer) * 2 * n;
    each_tile([&](Index first, Index rows) {
      const float* both = inputs(w.layer, sample) + first * 2 * c;
      float* sides = s.kept ? kept_sides(sample) + first * 2 * n : w.scratch + at.sides;
      multiply_and_fetch({rows, 2 * c, 2 * s.hidden, both, 2 * c, 1, w.up,
                          round_up(2 * n, kMostLanes), sides, 2 * n},
                         next + first * next_pitch);
      for (Index i = 0; i < n; i += kLanes) {
        with_lanes(n - i, [&](int lanes) __attribute__((always_inline)) {
          each_gate(sides + i, shifts + i, rows, lanes,
                    [&](Index j, Vector q, Vector gate)
                        __attribute__((always_inline)) { store(gated + j * pitch + i, gate * q); });
        });
      }
      float* h = next + first * next_pitch;
      copy_rows(both, 2 * c, h, next_pitch, rows);
      multiply_and_fetch({rows, n, s.channels, gated, pitch, 1, w.down, round_up(c, kMostLanes), h,
                          next_pitch, Store::kAdd},
                         sides + rows * 2 * n);
    });
  }

  void block_backward(Index sample) const {
    const Index c = channels, n = hidden, pitch = round_up(n, kLanes);
    const Index call = (sample * s.layers + w.layer) * 2 * n;
    const float* shifts = s.weights.shifts + call;
    float *gated = w.scratch + at.gated, *of_sides = w.scratch + at.sides;
    float* of_shifts = w.gradients.shifts + call;
    each_tile([&](Index first, Index rows) {
      const float* both = inputs(w.layer, sample) + first * 2 * c;
      const float* sides = kept_sides(sample) + first * 2 * n;
      const Index start = (sample * points + first) * c;
      float* of_h = s.out + start;
      if (w.layer + 1 == s.layers) copy_rows(s.in + start, c, of_h, c, rows);
      // `gated` first holds its own gradient.
      multiply_and_fetch(
          {rows, c, s.hidden, of_h, c, 1, w.down, round_up(n, kMostLanes), gated, pitch}, both);
      for (Index i = 0; i < n; i += kLanes) {
        with_lanes(n - i, [&](int lanes) __attribute__((always_inline)) {
          Vector p_sum{}, q_sum{};
          each_gate(sides + i, shifts + i, rows, lanes,
                    [&](Index j, Vector q, Vector gate) __attribute__((always_inline)) {
                      const Vector of_gated = load(gated + j * pitch + i, lanes);
                      const Vector of_p = of_gated * q * (1.0f - gate * gate),
                                   of_q = of_gated * gate;
                      store(gated + j * pitch + i, gate * q);
                      store(of_sides + j * 2 * n + i, of_p, lanes),
                          store(of_sides + j * 2 * n + n + i, of_q, lanes);
                      p_sum += of_p, q_sum += of_q;
                    });
          store(of_shifts + i, load(of_shifts + i, lanes) + p_sum, lanes);
          store(of_shifts + n + i, load(of_shifts + n + i, lanes) + q_sum, lanes);
        });
      }
      multiply({c, rows, s.hidden, of_h, 1, c, gated, pitch, w.gradients.down + w.layer * c * n, n,
                Store::kAdd});
      multiply_and_fetch({2 * n, rows, 2 * s.channels, of_sides, 1, 2 * n, both, 2 * c,
                          w.gradients.up + w.layer * 4 * c * n, 2 * c, Store::kAdd},
                         kept_modes(sample, 0) + first * c);
      const Index up_pitch = round_up(2 * c, kMostLanes);
      multiply_and_fetch(
          {rows, 2 * n, s.channels, of_sides, 2 * n, 1, w.up, up_pitch, of_h, c, Store::kAdd},
          sides + rows * 2 * n);
      multiply_and_fetch(
          {rows, 2 * n, s.channels, of_sides, 2 * n, 1, w.up + c, up_pitch, w.field + first * c, c},
          sides + rows * (2 * n + c));
    });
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
