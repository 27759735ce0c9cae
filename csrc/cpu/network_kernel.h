// The fused network: Fourier features, hidden layers, head, clip, loss and backward pass, for one
// tile of points at a time. Nothing of size points x width leaves the cache.
#pragma once

#include "gelu.h"
#include "weight_gradient.h"

namespace mno::cpu::MNO_ISA {

class NetworkWorker {
 public:
  static Index scratch_size(const Network& net) { return NetworkWorker(net, nullptr).used_; }

  static void run(const Job& job, Index worker, float* scratch) {
    NetworkWorker(job.network, scratch).run(job.schedule, worker);
  }

 private:
  NetworkWorker(const Network& net, float* scratch) : net_(net), scratch_(scratch) {
    const int features = net.layers[0].inputs;
    int width = 0;
    for (int l = 0; l < net.depth; ++l) width = greater(width, net.layers[l].outputs);
    stride_ = tile_size(width);
    keeps_slopes_ = net.backward && net.activation != Activation::kRelu;
    bare_ = !net.target && !net.mask && !net.channel_table && net.channels == 1 &&
            net.clip == __builtin_inff();
    features_ = take(tile_size(features));
    head_ = take(tile_size(kTile));
    hidden_ = take(stride_ * (net.backward ? net.depth : 2));
    if (!net.backward) return;
    slopes_ = take(keeps_slopes_ ? stride_ * net.depth : 0);
    delta_ = take(stride_);
    transposed_ = take(round_up(width, kTile) * kTile);
    feature_gradient_ = take(net.x_gradient ? tile_size(features) : 0);
  }

  static Index tile_size(Index rows) { return round_up(rows, kMostLanes) * kTile; }

  float* take(Index size) {
    used_ += size;
    return scratch_ ? scratch_ + used_ - size : nullptr;
  }

  // The output of layer l. A forward pass alone alternates between two tiles.
  float* hidden(int l) const {
    return l < 0 ? features_ : hidden_ + (net_.backward ? l : l % 2) * stride_;
  }

  void run(const Schedule& schedule, Index worker) {
    bool first = true;
    for (Index i = schedule.first_item(worker); i < schedule.first_item(worker + 1); ++i) {
      item_ = schedule.item(net_, i);
      for (point_ = item_.point_begin; point_ < item_.point_end; point_ += kTile) {
        count_ = lesser<Index>(item_.point_end - point_, kTile);
        padded_ = round_up(count_, kLanes);
        load_features();
        for (int l = 0; l < net_.depth; ++l) forward(l);
        apply_head();
        if (net_.backward) backward(worker, first);
        first = false;
      }
    }
    if (net_.loss) net_.loss[worker] = squares_ / net_.outputs();
  }

  const float* given() const { return net_.target ? net_.target : net_.upstream; }
  Index first_row() const { return item_.group * net_.rows(); }
  Index first_coordinate() const { return (item_.group * net_.points + point_) * net_.dim; }

  void load_features() {
    const int dim = net_.dim, count = net_.frequency_count;
    transpose(net_.x + first_coordinate(), dim, count_, dim, features_);
    for (Index f = 0; f < count; ++f) {
      for (int j = 0; j < padded_; j += kLanes) {
        Vector turns{}, sine, cosine;
        for (Index i = 0; i < dim; ++i) {
          turns += net_.frequencies[f * dim + i] * load(features_ + i * kTile + j);
        }
        VectorMath::sincos(turns, sine, cosine);
        store(features_ + (dim + f) * kTile + j, sine);
        store(features_ + (dim + count + f) * kTile + j, cosine);
      }
    }
  }

  TileProduct product(const Linear<const float>& layer, Index rows, Index inputs, const float* from,
                      float* to, Store store) const {
    return {rows, inputs, padded_, layer.weight, layer.pitch,     1, from, kTile,
            to,   kTile,  store,   layer.bias,   layer.bias_pitch};
  }

  void apply_transposed(const Linear<const float>& layer, Index rows, Index inputs,
                        const float* from, float* to, Store store,
                        const float* gate = nullptr) const {
    multiply({inputs, rows, padded_, layer.weight, 1, layer.pitch, from, kTile, to, kTile, store,
              nullptr, 0, gate});
  }

  template <Activation kActivation>
  void activate_rows(int l) {
    float *values = hidden(l), *slopes = keeps_slopes_ ? slopes_ + l * stride_ : nullptr;
    const Index end = Index{net_.layers[l].outputs} * kTile;
    const int padded = padded_;
    for (Index row = 0; row < end; row += kTile) {
      for (Index at = row; at < row + padded; at += kLanes) {
        const auto result = activate<kActivation, VectorMath>(load(values + at));
        store(values + at, result.value);
        if (slopes) store(slopes + at, result.slope);
      }
    }
  }

  __attribute__((noinline)) void gelu_rows(int l) {
    constexpr int kTogether = 4;
    float *values = hidden(l), *slopes = keeps_slopes_ ? slopes_ + l * stride_ : nullptr;
    const Index end = Index{net_.layers[l].outputs} * kTile;
    const int padded = padded_;
    for (Index row = 0; row < end; row += kTile) {
      Index at = row;
      for (; at + kTogether * kLanes <= row + padded; at += kTogether * kLanes) {
        gelus<kTogether>(values + at, slopes ? slopes + at : nullptr);
      }
      for (; at < row + padded; at += kLanes) gelus<1>(values + at, slopes ? slopes + at : nullptr);
    }
  }

  void forward(int l) {
    const Layer& layer = net_.layers[l];
    const Store store = net_.activation == Activation::kRelu ? Store::kRelu : Store::kSet;
    multiply(product(layer.values, layer.outputs, layer.inputs, hidden(l - 1), hidden(l), store));
    if (net_.activation == Activation::kGelu) gelu_rows(l);
    if (net_.activation == Activation::kSilu) activate_rows<Activation::kSilu>(l);
    if (net_.activation == Activation::kTanh) activate_rows<Activation::kTanh>(l);
  }

  // How a product multiplies its result by the slope of layer l's activation.
  Store through_slope() const { return keeps_slopes_ ? Store::kTimes : Store::kWherePositive; }
  const float* slope(int l) const { return keeps_slopes_ ? slopes_ + l * stride_ : hidden(l); }

  // Runs the head kTile rows at a time. A backward pass replaces the last hidden layer with its
  // gradient before the activation.
  void apply_head() {
    const int last = net_.depth - 1, width = net_.head.inputs;
    const bool one_chunk = item_.row_end - item_.row_begin <= kTile;
    for (Index row = item_.row_begin; row < item_.row_end; row += kTile) {
      const Index rows = lesser<Index>(item_.row_end - row, kTile), first = first_row() + row;
      const Index at = first * net_.points + point_;
      const Linear<const float> head = net_.head.values.from_row(first);
      if (bare_ && net_.backward) {
        pack(net_.upstream + at, net_.points, rows, count_, head_);
      } else {
        TileProduct raw = product(head, rows, width, hidden(last), head_, Store::kSet);
        if (bare_) raw.c = net_.y + at, raw.c_pitch = net_.points, raw.columns = count_;
        if (net_.channels == 1) raw.ahead = (net_.y ? net_.y : given()) + at;
        raw.ahead_pitch = net_.points;
        multiply(raw);
        if (!bare_) finish_rows(first, rows);
      }
      if (!net_.backward) continue;
      head_gradient(net_.head.part(item_.point_split).from_row(first), head_, rows, hidden(last),
                    width, count_, point_ > item_.point_begin, transposed_, row > item_.row_begin);
      if (one_chunk) {
        return apply_transposed(head, rows, width, head_, hidden(last), through_slope(),
                                slope(last));
      }
      apply_transposed(head, rows, width, head_, delta_,
                       row > item_.row_begin ? Store::kAdd : Store::kSet);
    }
    for (Index i = 0; net_.backward && i < width; ++i) {
      for (Index at = i * kTile; at < i * kTile + padded_; at += kLanes) {
        const Vector d = load(delta_ + at), gate = load(slope(last) + at);
        store(hidden(last) + at, keeps_slopes_ ? d * gate : gate > Vector{} ? d : Vector{});
      }
    }
  }

  // Outputs of one channel are `channels` floats apart.
  MNO_INLINE Vector read(const float* from, int count) const {
    if (net_.channels == 1) return load(from, count);
    Vector v{};
    for (int i = 0; i < count; ++i) v[i] = from[Index{i} * net_.channels];
    return v;
  }

  MNO_INLINE void write(float* to, Vector v, int count) const {
    if (net_.channels == 1) return store(to, v, count);
    for (int i = 0; i < count; ++i) to[Index{i} * net_.channels] = v[i];
  }

  // Clips the raw values in head_, writes them or compares them, and leaves their gradient there.
  void finish_rows(Index first, Index rows) {
    const Index channels = net_.channels;
    const float norm = 2.0 / net_.outputs();
    const Vector zero{};
    Vector squares{};
    Index sample = first / channels;
    int c = first % channels;
    for (float* raw = head_; raw < head_ + rows * kTile; raw += kTile) {
      const Channel channel(net_, c);
      for (int j = 0; j < count_; j += kLanes) {
        const int count = lesser(count_ - j, kLanes);
        const Index point = sample * net_.points + point_ + j, at = point * channels + c;
        Vector counts = splat(count) - lane_numbers();  // positive where the point counts
        for (int i = 0; net_.mask && i < count; ++i) counts[i] = net_.mask[point + i];
        const Activated<Vector> y = channel(load(raw + j));
        if (net_.y) {
          write(net_.y + at, counts > zero ? y.value : zero, count);
          continue;
        }
        if (channels > 1) __builtin_prefetch(given() + at + kTile * channels, 0, 2);
        Vector gradient = read(given() + at, count);
        if (net_.target) gradient = y.value - gradient;
        gradient = counts > zero ? gradient : zero;
        if (net_.target) {
          squares += gradient * gradient;
          gradient *= norm;
          if (net_.target_gradient) write(net_.target_gradient + at, -gradient, count);
        }
        store(raw + j, y.slope == zero ? zero : gradient * y.slope);
      }
      if (++c == channels) c = 0, ++sample;
    }
    squares_ += lane_sum(squares);
  }

  // Each gradient replaces its layer's activations, which are in the cache and no longer needed.
  void backward(Index worker, bool first) {
    for (int l = net_.depth - 1; l >= 0; --l) {
      const Layer& layer = net_.layers[l];
      const float* delta = hidden(l);
      // The first tile writes every entry.
      layer_gradient(layer.part(worker), delta, layer.outputs, hidden(l - 1), layer.inputs, count_,
                     !first, transposed_);
      if (l > 0) {
        apply_transposed(layer.values, layer.outputs, layer.inputs, delta, hidden(l - 1),
                         through_slope(), slope(l - 1));
      } else if (net_.x_gradient) {
        apply_transposed(layer.values, layer.outputs, layer.inputs, delta, feature_gradient_,
                         Store::kSet);
        store_x_gradient();
      }
    }
  }

  void store_x_gradient() {
    const Index dim = net_.dim, count = net_.frequency_count;
    float* d = feature_gradient_;
    for (Index f = 0; f < count; ++f) {
      for (int j = 0; j < padded_; j += kLanes) {
        const Index sine = (dim + f) * kTile + j, cosine = sine + count * kTile;
        const Vector of_turns = 6.28318531f * (load(d + sine) * load(features_ + cosine) -
                                               load(d + cosine) * load(features_ + sine));
        for (Index i = 0; i < dim; ++i) {
          float* entry = d + i * kTile + j;
          store(entry, load(entry) + net_.frequencies[f * dim + i] * of_turns);
        }
      }
    }
    float* to =
        net_.x_gradient + item_.row_split * net_.groups * net_.points * dim + first_coordinate();
    for (Index j = 0; j < count_; ++j) {
      for (Index i = 0; i < dim; ++i) to[j * dim + i] = d[i * kTile + j];
    }
  }

  const Network& net_;
  float* scratch_;
  Index used_ = 0, stride_;
  bool keeps_slopes_;
  bool bare_;  // the head's rows are the outputs, as in a branch
  float *features_, *head_, *hidden_;
  float *slopes_ = nullptr, *delta_ = nullptr, *transposed_ = nullptr, *feature_gradient_ = nullptr;

  Item item_{};
  Index point_ = 0;             // the tile's first point
  int count_ = 0, padded_ = 0;  // its points, and that rounded up to whole vectors
  double squares_ = 0;
};

}  // namespace mno::cpu::MNO_ISA
