// Each tensor goes through its whole step while it is in one core's cache.
#include "soap.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>

#include "sharing.h"

namespace mno::cpu {
namespace {

Product product(const Turn& t, const float* in, float* out, bool back) {
  const Matrices<const float> forth{t.matrix, t.to, 1}, matrix = back ? forth.transposed() : forth;
  const Index from = back ? t.to : t.from, to = back ? t.from : t.to;
  if (t.after == 1) return {t.before, to, from, {in, from, 1}, matrix, {out, to, 1}};
  return {to,
          t.after,
          from,
          matrix.transposed(),
          {in, t.after, 1, from * t.after},
          {out, t.after, 1, to * t.after},
          t.before};
}

double work_of(const SoapParameter& tensor) {
  double work = 4 * kWorkPerLoad * tensor.size;
  for (const Turn& turn : tensor.turns)
    work += 2 * cpu::work_of(product(turn, nullptr, nullptr, false));
  return work;
}

// Writes the Q of a QR factorisation of `factor` (n, n), with its columns taken in `order`. The
// signs are LAPACK's. In double precision no square of a float overflows or is flushed to zero.
void orthogonalise(const float* factor, const std::vector<Index>& order, float* q) {
  const Index n = order.size();
  std::vector<double> a(n * n), result(n * n), scales(n), sums(n);
  for (Index i = 0; i < n; ++i) {
    result[i * (n + 1)] = 1;
    for (Index j = 0; j < n; ++j) a[i * n + j] = factor[i * n + order[j]];
  }
  // Applies the reflection whose vector is column k of a, from row k on, to columns from `first`
  // on.
  const auto reflect = [&](Index k, double* rows, Index first) {
    double* __restrict sum = sums.data();
    std::fill(sum + first, sum + n, 0);
    for (Index i = k; i < n; ++i) {
      const double v = a[i * n + k];
      for (Index j = first; j < n; ++j) sum[j] += v * rows[i * n + j];
    }
    for (Index i = k; i < n; ++i) {
      const double v = a[i * n + k] * scales[k];
      for (Index j = first; j < n; ++j) rows[i * n + j] -= v * sum[j];
    }
  };
  for (Index k = 0; k < n; ++k) {
    double below = 0, &pivot = a[k * (n + 1)];
    for (Index i = k + 1; i < n; ++i) below += a[i * n + k] * a[i * n + k];
    if (below < 1e-200) continue;  // far below any float
    pivot += std::copysign(std::sqrt(pivot * pivot + below), pivot);
    scales[k] = 2 / (pivot * pivot + below);
    reflect(k, a.data(), k + 1);
  }
  for (Index k = n - 1; k >= 0; --k) reflect(k, result.data(), k);
  std::copy(result.begin(), result.end(), q);
}

class Update {
 public:
  // Two turned gradients and a factor.
  static Index scratch_size(const SoapParameter& tensor) {
    Index longest = 0;
    for (const Turn& turn : tensor.turns) longest = greater(longest, turn.factor ? turn.to : 0);
    return 2 * buffer_size(tensor) + round_up(longest * longest, kMostLanes);
  }

  Update(const SoapParameter& tensor, const SoapStep& step, Index threads, float* scratch)
      : tensor_(tensor),
        step_(step),
        threads_(threads),
        turned_(scratch),
        spare_(scratch + buffer_size(tensor)),
        gram_(scratch + 2 * buffer_size(tensor)) {}

  void run() {
    for (const Turn& turn : tensor_.turns) {
      if (step_.refresh && tensor_.small && turn.factor) refresh_basis(turn);
    }
    const float* gradient = tensor_.gradient;
    for (const Turn& turn : tensor_.turns) {
      multiply({product(turn, gradient, spare_, false)}, threads_);
      std::swap(turned_, spare_);
      gradient = turned_;
    }
    if (step_.factor_share > 0) update_factors();
    if (const float shrink = step_.shrink; tensor_.decays && shrink != 1) {
      each(tensor_.size, 1, [shrink, values = tensor_.values](Index i) { values[i] *= shrink; });
    }
    if (tensor_.turns.empty()) return adam<true>(gradient, tensor_.values);
    adam<false>(gradient, spare_);
    for (Index i = tensor_.turns.size() - 1; i >= 0; --i) {
      std::swap(turned_, spare_);
      Product back = product(tensor_.turns[i], turned_, i ? spare_ : tensor_.values, true);
      back.accumulate = i == 0;
      multiply({back}, threads_);
    }
  }

 private:
  static Index buffer_size(const SoapParameter& tensor) {
    return tensor.turns.empty() ? 0 : round_up(tensor.turned_size, kMostLanes);
  }

  // body(i) for each i below `count`, which touches `floats` floats.
  template <class Body>
  void each(Index count, Index floats, Body body) const {
    const Index workers = workers_for(kWorkPerLoad * count * floats, threads_);
    parallel(workers, [=](Index worker) {
      const Body own = body;  // so that the compiler knows that no store changes it
      const Index end = share(count, worker + 1, workers);
      for (Index i = share(count, worker, workers); i < end; ++i) own(i);
    });
  }

  template <bool kAdd>
  void adam(const float* gradient, float* out) const {
    const float fresh1 = 1 - step_.beta1, fresh2 = 1 - step_.beta2, beta2 = step_.beta2;
    const double unbias = std::sqrt(1 - std::pow(step_.beta2, step_.number));
    const float rate = -step_.rate * unbias / (1 - std::pow(step_.beta1, step_.number));
    const float eps = step_.eps * unbias;
    float *means = tensor_.mean, *squares = tensor_.square;
    each(tensor_.turned_size, 4, [=](Index i) {
      const float g = gradient[i], mean = means[i] + fresh1 * (g - means[i]);
      const float square = beta2 * squares[i] + fresh2 * g * g;
      const float change = rate * mean / (std::sqrt(square) + eps);
      means[i] = mean;
      squares[i] = square;
      out[i] = kAdd ? out[i] + change : change;
    });
  }

  // One step of orthogonal iteration, carrying Adam's moments over to the new basis.
  void refresh_basis(const Turn& turn) {
    const Index n = turn.to, size = tensor_.turned_size;
    std::vector<Index> order(n);
    std::iota(order.begin(), order.end(), 0);
    const auto value = [&](Index i) {
      return std::fmin(turn.factor[i * (n + 1)], HUGE_VALF);  // NaN counts as the largest
    };
    std::stable_sort(order.begin(), order.end(),
                     [&](Index i, Index j) { return value(i) > value(j); });
    std::vector<float> q(n * n);
    orthogonalise(turn.factor, order, q.data());
    const auto rotate = [&](Index before, Index after, const float* in, float* out) {
      multiply({product({before, n, n, after, q.data()}, in, out, false)}, threads_);
    };
    rotate(n, 1, turn.matrix, gram_), std::copy_n(gram_, n * n, turn.matrix);
    rotate(n, 1, turn.factor, gram_), rotate(1, n, gram_, turn.factor);
    rotate(turn.before, turn.after, tensor_.mean, spare_), std::copy_n(spare_, size, tensor_.mean);
    std::copy_n(tensor_.square, size, spare_);
    float* to = tensor_.square;
    for (const float* from = spare_; from < spare_ + size; from += n * turn.after) {
      for (const Index i : order) {
        for (Index a = 0; a < turn.after; ++a) *to++ = from[i * turn.after + a];
      }
    }
  }

  // The inverse square roots of a factor's eigenvalues, relative to their mean.
  std::vector<float> whitening(const Turn& turn) const {
    std::vector<float> weights(turn.to, 1);
    if (!turn.factor) return weights;
    double mean = 0;
    for (Index i = 0; i < turn.to; ++i)
      mean += weights[i] = std::abs(turn.factor[i * (turn.to + 1)]);
    mean = greater(mean / turn.to, 1e-30);
    for (float& weight : weights) weight = 1 / std::sqrt(weight / mean + step_.damping);
    return weights;
  }

  void update_factors() {
    std::vector<std::vector<float>> weights;
    for (const Turn& turn : tensor_.turns) weights.push_back(whitening(turn));
    for (const Turn& turn : tensor_.turns) {
      if (!turn.factor) continue;
      std::vector<float> before(turn.before, 1), after(turn.after, 1);
      for (const Turn& other : tensor_.turns) {
        if (&other == &turn || !other.factor) continue;
        const float* weight = weights[&other - tensor_.turns.data()].data();
        const Index run = &other < &turn ? other.after / (turn.to * turn.after) : other.after;
        std::vector<float>& side = &other < &turn ? before : after;
        for (auto at = side.begin(); at < side.end();) {
          for (Index i = 0; i < other.to; ++i) {
            for (Index j = 0; j < run; ++j) *at++ *= weight[i];
          }
        }
      }
      update_factor(turn, before.data(), after.data());
    }
  }

  // From the turned gradient, times a weight for each index before and after the turn's axis.
  void update_factor(const Turn& turn, const float* before, const float* after) {
    const Index size = turn.to, run = turn.after, rest = turn.before * run;
    const float* in = turned_;
    float *out = spare_, *gram = gram_, *factor = turn.factor;
    Matrices<const float> slices{out, rest, 1};
    if (run == 1) {
      slices = {out, 1, size};
      each(rest, size, [=](Index b) {
        for (Index i = b * size; i < (b + 1) * size; ++i) out[i] = in[i] * before[b];
      });
    } else {
      each(turn.before * size, run, [=](Index row) {
        float* to = out + row % size * rest + row / size * run;
        const float weight = before[row / size];
        for (Index a = 0; a < run; ++a) to[a] = in[row * run + a] * weight * after[a];
      });
    }
    multiply({{size, size, rest, slices, slices.transposed(), {gram, size, 1}}}, threads_);
    const float fresh = step_.factor_share;
    each(size * size, 2, [=](Index i) { factor[i] += fresh * (gram[i] - factor[i]); });
  }

  const SoapParameter& tensor_;
  const SoapStep& step_;
  const Index threads_;
  float *turned_, *spare_, *gram_;
};

}  // namespace

void soap(std::vector<SoapParameter> tensors, const SoapStep& step, Context& context) {
  std::sort(tensors.begin(), tensors.end(),
            [](const auto& a, const auto& b) { return work_of(a) > work_of(b); });
  double left = 0;
  for (const SoapParameter& tensor : tensors) left += work_of(tensor);
  // A tensor that is more than one thread's share of what is left gets all the threads.
  std::size_t large = 0;
  for (; large < tensors.size() && work_of(tensors[large]) * context.threads > left; ++large) {
    left -= work_of(tensors[large]);
  }
  Index all = 0, each = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    Index& size = i < large ? all : each;
    size = greater(size, Update::scratch_size(tensors[i]));
  }
  const Index workers = workers_for(left, context.threads);
  float* scratch = context.allocate(greater<Index>(greater(all, workers * each), 1));
  for (std::size_t i = 0; i < large; ++i) Update(tensors[i], step, context.threads, scratch).run();
  std::atomic<std::size_t> next = large;
  parallel(workers, [&](Index worker) {
    for (std::size_t i; (i = next++) < tensors.size();) {
      Update(tensors[i], step, 1, scratch + worker * each).run();
    }
  });
}

}  // namespace mno::cpu
