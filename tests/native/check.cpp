// Checks the CPU kernels against plain loops in float64, with no Python, so that it can be
// cross-compiled. Gradients are checked against differences of those loops.
#include <cmath>
#include <complex>
#include <cstdio>
#include <deque>
#include <numeric>
#include <random>

#include "../../csrc/cpu/runtime.h"
#include "../../csrc/cpu/spectral.h"
#include "../../csrc/network.h"
#include "../../csrc/sample_stage.h"

namespace {

using namespace mno;
using Doubles = std::vector<double>;

// No size is a multiple of a vector or a tile.
constexpr int kTasks = 3, kInputs = 7, kSamples = kTasks * kInputs, kPoints = 77;
constexpr int kP = 5, kH = 19, kN = 13, kWidth = 23, kDim = 2, kFrequencies = 3;
constexpr int kFeatures = kDim + 2 * kFrequencies;
constexpr double kTolerance = 1e-4, kStep = 1e-7;
constexpr float kClip = 1.5f;

std::mt19937 generator(0);

// The kernels read `values` and write `gradient`; the loops read `exact`.
struct Array {
  std::vector<float> values, gradient;
  Doubles exact;

  Array(int size, float scale) : gradient(size, NAN) {
    std::uniform_real_distribution<float> uniform(-scale, scale);
    for (int i = 0; i < size; ++i) exact.push_back(values.emplace_back(uniform(generator)));
  }
};

struct Workspace : Context {
  std::deque<std::vector<float>> arrays;
  float* allocate(Index count) override { return arrays.emplace_back(count, NAN).data(); }
};

double activate(Activation activation, double z) {
  if (activation == Activation::kRelu) return std::fmax(z, 0);
  if (activation == Activation::kGelu) return z * std::erfc(-z / std::sqrt(2.0)) / 2;
  return activation == Activation::kSilu ? z / (1 + std::exp(-z)) : std::tanh(z);
}

struct Problem {
  Activation activation;
  bool sparse, shared;
  Array l{kP * kTasks, 1}, b{kH * kSamples, 1}, theta{kP * kH * kN, 0.4f};
  Array head{kN * (kWidth + 1), 0.4f}, x{kSamples * kPoints * kDim, 1};
  Array w1{kWidth * kFeatures, 0.7f}, b1{kWidth, 0.3f}, w2{kWidth * kWidth, 0.4f}, b2{kWidth, 0.3f};
  Array frequencies{kFrequencies * kDim, 1}, target{kSamples * kPoints, 1};

  Doubles layer(const Array& weight, const Array& bias, const Doubles& in) const {
    Doubles out = bias.exact;
    for (int i = 0; i < kWidth; ++i) {
      for (std::size_t j = 0; j < in.size(); ++j) out[i] += weight.exact[i * in.size() + j] * in[j];
      out[i] = activate(activation, out[i]);
    }
    return out;
  }

  Doubles trunk(const double* point) const {
    Doubles features(point, point + kDim);
    features.resize(kFeatures);
    for (int f = 0; f < kFrequencies; ++f) {
      const double* cycles = &frequencies.exact[f * kDim];
      const double phase = 2 * M_PI * (cycles[0] * point[0] + cycles[1] * point[1]);
      features[kDim + f] = std::sin(phase);
      features[kDim + kFrequencies + f] = std::cos(phase);
    }
    return layer(w2, b2, layer(w1, b1, features));
  }

  double exact_loss() const {
    double squares = 0;
    for (int s = 0; s < kSamples; ++s) {
      Doubles c(kWidth + 1);
      for (int e = 0; e < kP * kH * kN; ++e) {
        const double term = theta.exact[e] * l.exact[e / kN / kH * kTasks + s / kInputs] *
                            b.exact[e / kN % kH * kSamples + s];
        for (int w = 0; w <= kWidth; ++w) c[w] += term * head.exact[e % kN * (kWidth + 1) + w];
      }
      for (int j = 0; j < kPoints; ++j) {
        const Doubles hidden = trunk(&x.exact[((shared ? 0 : s * kPoints) + j) * kDim]);
        double y = c[kWidth];
        for (int w = 0; w < kWidth; ++w) y += c[w] * hidden[w];
        y = std::fmin(std::fmax(y, -kClip), kClip);
        squares += std::pow(y - target.exact[s * kPoints + j], 2);
      }
    }
    return squares / (kSamples * kPoints);
  }

  double kernel_loss() {
    Workspace context;
    context.threads = 2;
    SampleStage stage{kTasks, 1, kInputs};
    stage.left = {kP, {}, l.values.data(), l.gradient.data()};
    stage.right = {kH, {}, b.values.data(), b.gradient.data()};
    stage.rank = kN, stage.size = kWidth + 1, stage.sparse = sparse;
    stage.theta = theta.values.data(), stage.theta_gradient = theta.gradient.data();
    stage.head = head.values.data(), stage.head_gradient = head.gradient.data();
    stage.z = context.allocate(kSamples * kN);
    float* const c = stage.coefficients = context.allocate(kSamples * (kWidth + 1));
    float* const dc = context.allocate(kSamples * (kWidth + 1));

    // A plan that lists every entry of theta.
    const std::uint32_t ranks[] = {kP, kH, kN}, count = kP * kH * kN;
    std::vector<std::uint32_t> offsets[3];
    std::vector<SparseAxis::Entry> entries[3];
    for (int axis = 0; axis < 3; ++axis) {
      const int first = axis == 0, second = axis == 2 ? 1 : 2;
      for (std::uint32_t i = 0; i <= ranks[axis]; ++i) {
        offsets[axis].push_back(entries[axis].size());
        for (std::uint32_t e = 0; e < count; ++e) {
          const std::uint32_t index[] = {e / kN / kH, e / kN % kH, e % kN};
          if (index[axis] == i) entries[axis].push_back({index[first], index[second], e});
        }
      }
      stage.axes[axis] = {offsets[axis].data(), entries[axis].data(), ranks[axis],
                          ranks[first],         ranks[second],        count};
    }
    sample_forward(stage, context);

    const auto linear = [](Array& weight, Array& bias, int inputs) {
      return Layer{inputs,
                   kWidth,
                   {weight.values.data(), bias.values.data(), inputs, 1},
                   {weight.gradient.data(), bias.gradient.data(), inputs, 1}};
    };
    Layer layers[] = {linear(w1, b1, kFeatures), linear(w2, b2, kWidth)};
    float loss;
    Network net{shared ? 1 : kSamples, shared ? kSamples : 1, kPoints, 1, kDim, x.values.data()};
    net.frequencies = frequencies.values.data(), net.frequency_count = kFrequencies;
    net.depth = 2, net.layers = layers, net.activation = activation, net.clip = kClip;
    net.head = {kWidth,
                0,
                {c, c + kWidth, kWidth + 1, kWidth + 1},
                {dc, dc + kWidth, kWidth + 1, kWidth + 1}};
    net.target = target.values.data(), net.backward = true, net.loss = &loss;
    x.gradient.assign(x.values.size(), 0);  // shared points use only the start of x
    net.x_gradient = x.gradient.data();
    run_networks({net}, context);

    stage.coefficients = dc;
    sample_backward(stage, context);
    return loss;
  }

  std::vector<Array*> arrays() { return {&l, &b, &theta, &head, &x, &w1, &b1, &w2, &b2}; }
};

// Two spectral layers on a grid of rows and columns. The loss is a weighted sum of the result.
struct SpectralProblem {
  static constexpr int kB = 2, kL = 2, kC = 5, kHidden = 7;
  int rows, columns, points = rows * columns, waves = columns / 2 + 1, modes = rows * waves;
  Array h{kB * points * kC, 1}, tasks{kB * kL * kP, 1}, multipliers{kL * kP * modes * 2 * kC, 0.5f};
  Array shifts{kB * kL * 2 * kHidden, 1}, up{kL * 4 * kHidden * kC, 0.4f};
  Array down{kL * kC * kHidden, 0.4f}, upstream{kB * points * kC, 1};

  Doubles convolve(const double* field, int sample, int layer) const {
    Doubles g(points * kC);
    for (int k = 0; k < modes; ++k) {
      std::vector<std::complex<double>> wave;
      for (int j = 0; j < points; ++j) {
        const double turns =
            1.0 * (k / waves) * (j / columns) / rows + 1.0 * (k % waves) * (j % columns) / columns;
        wave.push_back(std::polar(1.0, 2 * M_PI * turns));
      }
      const double copies = 2 * (k % waves) % columns ? 2 : 1;
      for (int c = 0; c < kC; ++c) {
        std::complex<double> mode, m;
        for (int j = 0; j < points; ++j) mode += field[j * kC + c] * std::conj(wave[j]);
        for (int p = 0; p < kP; ++p) {
          const double* part = &multipliers.exact[((layer * kP + p) * modes + k) * 2 * kC + c];
          m += tasks.exact[(sample * kL + layer) * kP + p] * std::complex(part[0], part[kC]);
        }
        for (int j = 0; j < points; ++j)
          g[j * kC + c] += copies * (m * mode * wave[j]).real() / points;
      }
    }
    return g;
  }

  double exact_loss() const {
    Doubles y = h.exact;
    for (int call = 0; call < kB * kL; ++call) {
      const int sample = call / kL, layer = call % kL;
      double* field = &y[sample * points * kC];
      const Doubles g = convolve(field, sample, layer);
      for (int j = 0; j < points; ++j) {
        double sides[2 * kHidden];
        for (int i = 0; i < 2 * kHidden; ++i) {
          const double* row = &up.exact[(layer * 2 * kHidden + i) * 2 * kC];
          sides[i] = shifts.exact[call * 2 * kHidden + i];
          for (int c = 0; c < kC; ++c)
            sides[i] += row[c] * field[j * kC + c] + row[kC + c] * g[j * kC + c];
        }
        for (int e = 0; e < kC * kHidden; ++e) {
          const double gated = std::tanh(sides[e % kHidden]) * sides[kHidden + e % kHidden];
          field[j * kC + e / kHidden] += down.exact[layer * kC * kHidden + e] * gated;
        }
      }
    }
    return std::inner_product(y.begin(), y.end(), upstream.exact.begin(), 0.0);
  }

  double kernel_loss() {
    Workspace context;
    context.threads = 2;
    const cpu::OwnedFourierPlan plan({rows, columns});
    cpu::SpectralStack s{kB, kL, kP, kC, kHidden, plan};
    s.weights = {tasks.values.data(), multipliers.values.data(), shifts.values.data(),
                 up.values.data(), down.values.data()};
    s.in = h.values.data(), s.out = context.allocate(h.values.size());
    s.kept = context.allocate(kL * kB * s.kept_size());
    cpu::run(s, context);
    const double loss =
        std::inner_product(upstream.exact.begin(), upstream.exact.end(), s.out, 0.0);
    s.backward = true, s.in = upstream.values.data(), s.out = h.gradient.data();
    s.gradients = {tasks.gradient.data(), multipliers.gradient.data(), shifts.gradient.data(),
                   up.gradient.data(), down.gradient.data()};
    cpu::run(s, context);
    return loss;
  }

  std::vector<Array*> arrays() { return {&h, &tasks, &multipliers, &shifts, &up, &down}; }
};

// Along its own gradient, the exact loss must rise at the gradient's squared length. Along a
// random direction it must rise at their dot product, which also shows a missing term.
template <class P>
bool passes(P problem) {
  const double loss = problem.exact_loss();
  bool passed = std::abs(problem.kernel_loss() / loss - 1) < kTolerance;
  for (Array* array : problem.arrays()) {
    const Doubles start = array->exact, gradient(array->gradient.begin(), array->gradient.end());
    double length = 0;
    for (const double entry : gradient) length = std::hypot(length, entry);
    Doubles along = gradient;
    for (double& entry : along) entry /= length;
    for (const Doubles& direction : {along, Array(start.size(), 1).exact}) {
      double slope = 0;
      for (std::size_t i = 0; i < start.size(); ++i) {
        array->exact[i] = start[i] + kStep * direction[i];
        slope += gradient[i] * direction[i];
      }
      passed &= std::abs((problem.exact_loss() - loss) / kStep - slope) < kTolerance * length;
    }
    array->exact = start;
  }
  return passed;
}

int one_after_another(Index begin, Index end, Index, void (*body)(Index, Index, void*),
                      void* data) {
  body(begin, end, data);
  return 0;
}

}  // namespace

int main() {
  cpu::configure(one_after_another, "");
  int failures = 0;
  for (int i = 0; i < 4; ++i) {
    Problem problem{static_cast<Activation>(i), i % 2 == 1, i / 2 == 1};
    const bool passed = passes(problem);
    std::printf("%s: activation %d, %s theta, %s points\n", passed ? "ok" : "FAILED", i,
                problem.sparse ? "sparse" : "dense", problem.shared ? "shared" : "per-sample");
    failures += !passed;
  }
  for (const int columns : {8, 7}) {
    const bool passed = passes(SpectralProblem{6, columns});
    std::printf("%s: spectral layers on 6 x %d points\n", passed ? "ok" : "FAILED", columns);
    failures += !passed;
  }
  return failures;
}
