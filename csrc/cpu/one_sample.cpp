#include "one_sample.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>

#include "../network.h"
#include "runtime.h"

namespace mno::cpu {
namespace {

std::vector<float> features(const std::vector<Layer>& layers, const float* row,
                            Activation activation) {
  std::vector<float> values{1};
  for (const Layer& layer : layers) {
    std::vector<float> next(layer.outputs);
    kernels().apply_layer(layer, row, &layer == &layers.back() ? nullptr : &activation,
                          next.data());
    values = std::move(next);
    row = values.data();
  }
  return values;
}

// The constants of covariance.py, which gives their reasons.
constexpr double kFar = 12, kFarWarped = 30, kLeastBend = 1e-3, kTiny = 1e-12;
constexpr double kLargestSquare = 400, kLargestReach = 200;

// Those of scaling.py.
constexpr double kLeastSize = 1e-4, kFarTask = 4;

// NaN passes through.
double clamped(double value, double bound) {
  return value < -bound ? -bound : value > bound ? bound : value;
}
double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }
double plain_asinh(double value) { return std::log(value + std::sqrt(value * value + 1)); }

void add_scaled(double weight, const double* from, Index count, double* __restrict to) {
  for (Index i = 0; i < count; ++i) to[i] += weight * from[i];
}

// The sum of term(i), in four chains so that no addition waits for the one before.
template <class Term>
double sum_of(Index count, Term term) {
  double sums[4] = {};
  Index i = 0;
  for (; i + 4 <= count; i += 4) {
    for (int chain = 0; chain < 4; ++chain) sums[chain] += term(i + chain);
  }
  for (; i < count; ++i) sums[0] += term(i);
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

template <class T>
T dot(const T* a, const T* b, Index count) {
  constexpr Index kLanes = 16 / sizeof(T);  // every instruction set has vectors of 16 bytes
  typedef T Vector __attribute__((vector_size(16)));
  const auto product = [&](Index at) {
    Vector left, right;
    std::memcpy(&left, a + at, sizeof left), std::memcpy(&right, b + at, sizeof right);
    return left * right;
  };
  Vector even{}, odd{};
  Index i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) even += product(i), odd += product(i + kLanes);
  even += odd;
  T sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += even[lane];
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

template <class Value>
double radial_size(const Doubles& weights, Value value) {
  const auto square = [&](Index i) { return std::pow(weights[i] * value(i), 2); };
  return std::sqrt(sum_of(weights.size(), square) + kLeastSize * kLeastSize);
}

// Memory that is not torch's, so that a call needs no GIL.
struct HeapContext final : Context {
  struct alignas(64) Line {
    float values[16];
  };
  std::vector<std::unique_ptr<Line[]>> held;

  float* allocate(Index count) override {
    held.push_back(std::unique_ptr<Line[]>(new Line[ceil_div(count, 16)]));
    return reinterpret_cast<float*>(held.back().get());
  }
};

}  // namespace

void Limits::apply(double* y, Index points) const {
  for (const double sign : signs) {
    for (const double* end = y + points; y < end; ++y) *y = *y * sign < 0 ? 0 : clamped(*y, clip);
  }
}

Doubles Units::standardized(const double* given) const {
  Doubles row(given, given + in.shift.size());
  if (!radial.empty()) {
    const double size = radial_size(radial, [&](Index i) { return row[i]; });
    const double factor = std::asinh(size) / size;
    for (std::size_t i = 0; i < row.size(); ++i) row[i] *= radial[i] > 0 ? factor : 1;
  }
  for (std::size_t i = 0; i < row.size(); ++i) {
    const double warped = in.knee[i] > 0 ? std::asinh(row[i] / in.knee[i]) : row[i];
    row[i] = (warped - in.shift[i]) / in.scale[i];
  }
  return row;
}

void Units::restore(const Doubles& row, double* y, Index points) const {
  const std::size_t channels = out.shift.size();
  Doubles logs(channels);  // of the amplitudes
  if (!growth.empty()) {
    Doubles terms{1, 0};
    if (!radial.empty()) {
      const auto unscaled = [&](Index i) { return row[i] * in.scale[i] + in.shift[i]; };
      const double size = radial_size(radial, unscaled);
      terms[1] = std::log(std::sinh(size) / size);
    }
    terms.insert(terms.end(), row.begin(), row.end());
    for (Index i = 0; terms.size() * channels < growth.size(); ++i) {
      terms.push_back(clamped(row[i / tasks], kFarTask) * clamped(row[i % tasks], kFarTask));
    }
    for (std::size_t i = 0; i < terms.size(); ++i) {
      add_scaled(terms[i], &growth[i * channels], channels, logs.data());
    }
  }
  for (std::size_t c = 0; c < channels; ++c) {
    const double shift = out.shift[c], scale = out.scale[c], knee = out.knee[c];
    const double amplitude = std::exp(logs[c]);
    for (double* at = y + c * points; at < y + (c + 1) * points; ++at) {
      const double value = *at * scale + shift;
      *at = (knee > 0 ? knee * std::sinh(value) : value) * amplitude;
    }
  }
  limits.apply(y, points);
}

void NetworkBranches::run(const float* row, float* coefficients) const {
  const std::vector<float> l = features(left, row, activation);
  std::vector<float> b = features(right, row + inputs(left), activation);
  const auto add_rows = kernels().add_rows;
  std::vector<float> z(rank), weights(channels * width), biases(channels);
  if (terms.empty()) {
    // Summing over p first keeps the sums as short as those of the sample stage.
    std::vector<float> per_task(b.size() * rank);
    add_rows(l.data(), theta, l.size(), per_task.size(), per_task.data());
    add_rows(b.data(), per_task.data(), b.size(), rank, z.data());
  }
  for (std::size_t i = 0; i < terms.size(); ++i) {
    z[terms[i].l] += (theta ? theta[i] : 1) * l[terms[i].p] * b[terms[i].k];
  }
  add_rows(z.data(), head, rank, channels * width, weights.data());
  add_rows(z.data(), bias, rank, channels, biases.data());
  for (Index c = 0; c < channels; ++c) {
    *std::copy_n(&weights[c * width], width, coefficients + c * (width + 1)) = biases[c];
  }
}

NetworkPredictor::NetworkPredictor(const NetworkBranches& branches, const Units& units,
                                   const Network& trunk, std::vector<Layer> layers, int threads)
    : branches_(branches),
      units_(units),
      trunk_(trunk),
      layers_(std::move(layers)),
      threads_(threads) {
  inputs = units.in.shift.size();
  channels = branches.channels;
  points = trunk.points;
}

// (R, J) for coefficients (R, W + 1).
std::vector<float> NetworkPredictor::point_stage(const std::vector<float>& coefficients) const {
  const Index size = branches_.width + 1;
  std::vector<Layer> layers = layers_;
  Network net = trunk_;
  net.groups = net.channels = 1;
  net.samples = coefficients.size() / size;
  net.depth = layers.size();
  net.layers = layers.data();
  net.head.inputs = branches_.width;
  net.head.values = {coefficients.data(), &coefficients[size - 1], size, size};
  net.clip = INFINITY;
  std::vector<float> y(net.outputs());
  net.y = y.data();
  HeapContext context{};
  context.threads = threads_;
  run_networks({net}, context);
  return y;
}

void NetworkPredictor::run(const double* given, double* y) {
  const Index width = branches_.width;
  const Doubles row = units_.standardized(given);
  std::vector<float> coefficients(channels * (width + 1)), raw;
  branches_.run(std::vector<float>(row.begin(), row.end()).data(), coefficients.data());
  if (is_new_.exchange(false)) {
    raw = point_stage(coefficients);
  } else {
    std::call_once(keeping_, [&] {
      std::vector<float> identity(width * (width + 1));
      for (Index i = 0; i < width; ++i) identity[i * (width + 2)] = 1;
      hidden_ = point_stage(identity);
    });
    for (Index c = 0; c < channels; ++c) {
      const float* own = &coefficients[c * (width + 1)];
      raw.insert(raw.end(), points, own[width]);
      kernels().add_rows(own, hidden_.data(), width, points, &raw[c * points]);
    }
  }
  std::copy(raw.begin(), raw.end(), y);
  units_.restore(row, y, points);
}

RunKernel::RunKernel(const double* centres, Index runs, Index columns, const double* settings,
                     const double* factors, Index factor_count)
    : runs_(runs), located_((2 * columns + 2) * runs) {
  for (Index i = 0; i < columns; ++i) {
    const auto own = [&](int row) { return settings[row * columns + i]; };
    const double bend = own(2) + (own(2) >= 0 ? kLeastBend : -kLeastBend);
    const double focus = std::exp(own(3)), centre = own(4);
    columns_.push_back({std::exp(own(0)),
                        std::exp(2 * own(1)),
                        bend,
                        std::exp(bend),
                        std::exp(-bend),
                        focus,
                        centre,
                        plain_asinh(focus * (-1 - centre)),
                        plain_asinh(focus * (1 - centre)),
                        {own(5), own(6)}});
  }
  for (Index f = 0; f < factor_count; ++f, factors += columns + 2) {
    const auto own = [&](int row) { return settings[7 * columns + row * factor_count + f]; };
    factors_.push_back({sigmoid(own(0)), sigmoid(own(1)), std::exp(own(2)), sigmoid(own(3)) / 3,
                        Doubles(factors, factors + columns + 2)});
  }
  for (Index run = 0; run < runs; ++run) locate(centres + run * columns, &located_[run], runs);
}

double RunKernel::Column::warped(double z) const {
  const double w = (2 * std::exp(bend * clamped(z, kFar)) - up - down) / (up - down);
  return (2 * plain_asinh(focus * (clamped(w, kFarWarped) - centre)) - low - high) / (high - low);
}

void RunKernel::locate(const double* z, double* to, Index pitch) const {
  const Index count = columns_.size();
  for (Index i = 0; i < count; ++i) {
    const Column& column = columns_[i];
    const double w = to[i * pitch] = column.warped(z[i]);
    to[(count + i) * pitch] = w * column.sharpness;
    for (int b : {0, 1}) to[(2 * count + b) * pitch] += w * column.blends[b];
  }
}

Doubles RunKernel::operator()(const double* z) const {
  const Index count = columns_.size();
  Doubles own(2 * count + 2), values(runs_, 1), squares;
  locate(z, own.data(), 1);
  for (Index i = 0; i < count; ++i) {
    add_scaled(own[i] * columns_[i].slope, &located_[i * runs_], runs_, values.data());
  }
  for (const Factor& factor : factors_) {
    squares.assign(runs_, 0);
    for (Index i = 0; i < count + 2; ++i) {
      const double weight = factor.columns[i], place = own[count + i];
      const double* places = &located_[(count + i) * runs_];
      if (weight == 0) continue;
      for (Index run = 0; run < runs_; ++run) {
        squares[run] += weight * (places[run] - place) * (places[run] - place);
      }
    }
    for (Index run = 0; run < runs_; ++run) {
      const double square = clamped(squares[run], kLargestSquare) + kTiny;
      const double reach = clamped(std::sqrt(square) * factor.ratio, kLargestReach);
      const double matern = std::exp(-reach) * (1 + reach * (1 + reach * factor.smooth));
      const double gauss = std::exp(-0.5 * square);
      values[run] *= 1 + factor.share * (gauss + factor.rough * (matern - gauss) - 1);
    }
  }
  return values;
}

void KernelBranches::run(const double* row, double* coefficients) const {
  Doubles z(columns);
  for (Index i = 0; i < inputs; ++i) {
    const double moved = row[i] - reading[i], knee = reading[inputs + i];
    const double value = knee > 0 ? std::asinh(moved / knee) : moved;
    add_scaled(value - reading[2 * inputs + i], axes + i * columns, columns, z.data());
  }
  std::copy_n(mean, channels * size, coefficients);
  for (const Term& term : terms) {
    const Index modes = term.last_mode - term.first_mode;
    const double* theta = term.theta;
    for (const double value : term.kernel(z.data())) {
      for (Index c = term.first_channel; c < term.last_channel; ++c, theta += modes) {
        add_scaled(value, theta, modes, coefficients + c * size + term.first_mode);
      }
    }
  }
}

void Stencils::apply(const Doubles& values, double* y) const {
  for (Index at = 0; at < points * size; at += size) {
    *y++ = sum_of(size, [&](Index i) { return weights[at + i] * values[places[at + i]]; });
  }
}

void KernelPredictor::run(const double* given, double* y) {
  const Index size = branches->size;
  const std::vector<Index>& nodes = stencils.nodes;
  const Doubles row = units->standardized(given);
  Doubles coefficients(channels * size), values(nodes.size());
  branches->run(row.data(), coefficients.data());
  for (Index c = 0; c < channels; ++c) {
    const double* own = &coefficients[c * size];
    for (std::size_t i = 0; i < nodes.size(); ++i) {
      const double* modes = table + (nodes[i] * channels + c) * size;
      values[i] = modes[0] + dot(modes + 1, own + 1, size - 1);
    }
    const double scale = std::exp(clamped(own[0], largest_log));
    const double bound = units->out.knee[c] > 0 ? largest_log / units->out.scale[c] : INFINITY;
    stencils.apply(values, y + c * points);
    for (double* at = y + c * points; at < y + (c + 1) * points; ++at) {
      *at = clamped(*at * scale - offsets[c], bound);
    }
  }
  units->restore(row, y, points);
}

std::vector<Index> Ring::moved(Index shift, int sign) const {
  std::vector<Index> places{0};
  Index stride = size;
  for (const Index length : shape) {
    stride /= length;
    const Index first = (length + sign * (shift / stride % length)) % length;
    std::vector<Index> finer;
    finer.reserve(size / stride);
    for (const Index place : places) {
      for (Index at = first; at < first + length; ++at) {
        finer.push_back(place + (at < length ? at : at - length) * stride);
      }
    }
    places = std::move(finer);
  }
  return places;
}

Index Ring::shift(Doubles& row) const {
  const Index count = columns.size();
  Doubles fields(count), lead(size), read;
  for (Index i = 0; i < count; ++i) fields[i] = row[columns[i]] * table[i] + table[count + i];
  for (Index f = 0; f < leading; ++f) add_scaled(1, &fields[f * size], size, lead.data());
  for (Index r = 0; r < size; ++r) lead[r] = lead[r] / leading - r * (tilt / size);
  const Index shift = std::max_element(lead.begin(), lead.end()) - lead.begin();

  read.reserve(outputs());
  for (const Index column : others) read.push_back(row[column]);
  const std::vector<Index> places = moved(shift, 1);
  for (Index start = 0; start < count; start += size) {
    for (const Index place : places) read.push_back(fields[start + place]);
  }
  Index stride = size;
  for (const Index length : shape) {
    stride /= length;
    const float turn = static_cast<float>(2 * M_PI / length) * (shift / stride % length);
    read.insert(read.end(), {std::cos(turn), std::sin(turn)});
  }
  row = std::move(read);
  return shift;
}

const float* ModalPredictor::table_at_points(Index shift, const std::vector<Index>& back) {
  constexpr std::size_t kMostKept = 1 << 23;  // floats, for all shifts together
  const Index size = channels * (1 + modes);
  if (!is_frozen || stencils.size == 1) return nullptr;
  // All shifts must fit, or a result's bits would depend on those that came before.
  if (back.size() * points * size > kMostKept) return nullptr;
  const std::lock_guard lock(keeping_);
  if (!kept_.count(shift)) {
    std::vector<float> values(points * size);
    for (Index at = 0; at < points * stencils.size; ++at) {
      const auto [start, place] = slots[stencils.places[at]];
      const float weight = stencils.weights[at];
      kernels().add_rows(&weight, table + (start + back[place]) * size, 1, size,
                         &values[at / stencils.size * size]);
    }
    kept_[shift] = std::move(values);
  }
  return kept_[shift].data();
}

void ModalPredictor::run(const double* given, double* y) {
  const Doubles row = units->standardized(given);
  Doubles read = row;
  const Index shift = ring ? ring->shift(read) : 0;
  const std::vector<Index> back = ring ? ring->moved(shift, -1) : std::vector<Index>{0};
  std::vector<float> hidden(read.begin(), read.end()), coefficients(modes);
  for (std::size_t i = 0; i < hidden.size(); ++i) hidden[i] -= centre[i];
  std::vector<float> factors(rank + 1);
  factors[rank] = 1;
  const Index tasks = units->tasks;
  if (rank) kernels().add_rows(&hidden[tasks], axes, inputs - tasks, rank, factors.data());
  for (const Layer& layer : layers) {
    std::vector<float> next(layer.outputs + 1, 1);  // the one meets the head's bias
    kernels().apply_layer(layer, hidden.data(), &activation, next.data());
    hidden = std::move(next);
  }
  const float* weights = head;
  for (float& coefficient : coefficients) {
    for (const float factor : factors) {
      coefficient += factor * dot(weights, hidden.data(), hidden.size());
      weights += hidden.size();
    }
  }
  const float* kept = table_at_points(shift, back);
  Doubles values(kept ? 0 : slots.size());
  for (Index c = 0; c < channels; ++c) {
    const auto value = [&](const float* rows, Index row) {
      const float* own = rows + (row * channels + c) * (1 + modes);
      return own[0] + dot(own + 1, coefficients.data(), modes);
    };
    if (kept) {
      for (Index j = 0; j < points; ++j) y[c * points + j] = value(kept, j);
      continue;
    }
    for (std::size_t i = 0; i < slots.size(); ++i) {
      values[i] = value(table, slots[i].first + back[slots[i].second]);
    }
    stencils.apply(values, y + c * points);
  }
  units->restore(row, y, points);
}

void MeanPredictor::run(const double* row, double* y) {
  Doubles own(channels * points);
  std::fill_n(y, own.size(), 0);
  for (std::size_t i = 0; i < members.size(); ++i) {
    members[i]->run(row, own.data());
    for (Index c = 0; c < channels; ++c) {
      add_scaled(shares[i][c], &own[c * points], points, y + c * points);
    }
  }
  limits.apply(y, points);
}

}  // namespace mno::cpu
