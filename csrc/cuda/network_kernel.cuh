// The fused network: Fourier features, hidden layers, head, clip, loss and backward pass, for one
// tile of points at a time. Activations never leave shared memory and registers.
//
// Tile 0 holds the operand of the next product. For the backward pass, tile l + 1 keeps hidden
// layer l: its activations for ReLU, whose slope they tell, and otherwise its pre-activations, from
// which both are computed again. That takes half the memory of keeping the slopes.
#pragma once

#include <type_traits>

#include "network_head.cuh"
#include "network_input.cuh"

namespace mno::cuda {

template <class S>
class NetworkWorker {
  using B = Block<S>;
  using Values = typename B::Values;
  using Gradient = typename B::Gradient;
  using Head = std::conditional_t<S::kNarrowHead, NarrowHead<S>, MatrixHead<S>>;

  // Tensor cores round a sum towards zero, so gradients leave the registers before that adds up.
  static constexpr int kTilesPerFlush = 256;

 public:
  MNO_DEVICE NetworkWorker(const DeviceJob& job, const Layout& layout, int worker)
      : b_(job, layout), job_(job), net_(job.network), worker_(worker) {}

  MNO_DEVICE void run() {
    const Schedule& schedule = job_.schedule;
    const float norm = 1.0f / net_.outputs();
    const Head head{b_};
    float squares = 0;
    load_constants();
    const Index end = schedule.first_item(worker_ + 1);
    MNO_UNROLL_BY(1) for (Index i = schedule.first_item(worker_); i < end; ++i) {
      b_.item = schedule.item(net_, i);
      head.begin_item();
      for (b_.point = b_.item.point_begin; b_.point < b_.item.point_end; b_.point += S::kPoints) {
        b_.count = lesser<Index>(b_.item.point_end - b_.point, S::kPoints);
        if constexpr (S::kNarrowHead) prefetch_next_tile();
        Values values = B::zeros(), slopes = B::zeros();
        forward(values, slopes);
        head.apply(values, norm, squares);
        if (net_.backward) backward(values, slopes);
        const bool last = i + 1 == end && b_.point + b_.count == b_.item.point_end;
        if (++tiles_ % kTilesPerFlush == 0 || last) flush(first_, 1), flush(second_, 2);
      }
      head.end_item();
    }
    barrier();
    if (net_.backward) write_sums();
    if (net_.loss) write_loss(squares * norm);
  }

 private:
  MNO_DEVICE bool keeps_activations() const { return net_.activation == Activation::kRelu; }

  MNO_DEVICE void load_constants() {
    const int depth = net_.depth;
    MNO_UNROLL_BY(1)
    for (int i = thread_index(); i < b_.layout.vector_count * S::kWidth; i += S::kThreads) {
      const int v = i / S::kWidth, column = i % S::kWidth;
      const Layer& layer = job_.layers[v < depth ? v : 0];
      float value = 0;
      if (column < layer.outputs) {
        if (v < depth) {
          value = layer.values.bias[column];
        } else if (b_.narrow_input() && v - depth < layer.inputs) {
          value = layer.values.weight[column * layer.values.pitch + v - depth];
        }
      }
      b_.vector(v)[column] = value;
      for (int w = 0; w < S::kWarpRows; ++w) b_.sums(v)[w * S::kWidth + column] = 0;
    }
    if constexpr (S::kWholeLayers) {
      MNO_UNROLL_BY(1) for (int l = 1; l < depth && b_.layout.resident; ++l) {
        const auto w = b_.weights(l);
        B::template stage<S::kWidth>(typename B::Activations(b_.resident_panel(w.panel)), w.corner,
                                     w.pitch, w.rows, w.columns);
      }
    }
    barrier();
  }

  // With one sample in a group, the next tile's points and targets follow this one's in memory.
  MNO_DEVICE void prefetch_next_tile() const {
    constexpr int kSector = 8;
    const Index next = b_.item.group * net_.points + b_.point + b_.count;
    const int i = thread_index() * kSector;
    const Index x = next * net_.dim + i, y = next * net_.rows() + i;
    if (i < S::kPoints * net_.dim && x < net_.groups * net_.points * net_.dim) prefetch(net_.x + x);
    if (!net_.y && i < S::kPoints * net_.rows() && y < net_.outputs()) {
      prefetch((net_.target ? net_.target : net_.upstream) + y);
    }
  }

  MNO_DEVICE void start_at_bias(Values& z, int l) const {
    float bias[Values::kColumns];
    z.columns_of(b_.vector(l), bias);
    z.each([&](int i, int j) { z.v[i][j] = bias[j]; });
  }

  // The passes take the first layer kWidth inputs at a time, and the others whole, all in one loop:
  // each copy of a product or of the activations adds a tenth to nvcc's time.
  MNO_DEVICE int next_inputs(int l, int from) const {
    return l == 0 && from + S::kWidth < job_.layers[0].inputs ? from + S::kWidth : 0;
  }

  // Ends with the last hidden layer's activations and slopes.
  MNO_DEVICE void forward(Values& values, Values& slopes) {
    const Input<S> first{b_};
    const bool fresh_tile = net_.backward && keeps_activations();
    start_at_bias(values, 0);
    MNO_UNROLL_BY(1) for (int l = 0, from = 0;;) {
      if (l == 0 && b_.narrow_input()) {
        first.narrow_forward(values);
      } else {
        const auto weights = b_.weights(l, from);
        if (l == 0) {
          barrier();
          first.write_features(b_.tile(0), from, weights.columns);
        }
        b_.template apply<Along::kDepth>(values, b_.tile(fresh_tile ? l : 0), weights);
        if ((from = next_inputs(l, from))) continue;
      }
      const bool last = ++l == net_.depth;
      if (!last && (l == 1 || !fresh_tile)) barrier();  // the last reader of these tiles is done
      if (!last && net_.backward && !keeps_activations()) values.store(b_.tile(l));
      b_.activate(values, slopes);
      if (last) break;
      values.store(b_.tile(fresh_tile ? l : 0));
      start_at_bias(values, l);
    }
  }

  // Starts with the gradient of the last hidden layer's activations.
  MNO_DEVICE void backward(Values& delta, Values& slopes) {
    const Input<S> first{b_};
    MNO_UNROLL_BY(1) for (int l = net_.depth - 1, from = 0; l >= 0; l -= from == 0) {
      if (from == 0) {
        delta.each([&](int i, int j) { delta.v[i][j] *= slopes.v[i][j]; });
        b_.add_column_sums(l, delta, [](int) { return 1.0f; });
      }
      if (l == 0 && b_.narrow_input()) return first.narrow_backward(delta);

      const auto input = b_.tile(greater(l, 1));
      const auto weights = b_.weights(l, from);
      barrier();  // the last reader of tile 0 is done
      if (from == 0) delta.store(b_.tile(0));
      if (l > 0) {
        delta.load(input);
        b_.activate(delta, slopes);
        if (!keeps_activations()) delta.store(input);
      } else {
        first.write_features(input, from, weights.columns);
      }
      delta = B::zeros();
      if (l > 0 || net_.x_gradient) {
        b_.template apply<Along::kOuter>(delta, b_.tile(0), weights);
      } else {
        barrier();
      }

      if (S::kLayersInRegisters >= 1 && l == 1) {
        first_.template multiply<Along::kOuter>(b_.tile(0), input, S::kPoints);
      } else if (S::kLayersInRegisters >= 2 && l == 2) {
        second_.template multiply<Along::kOuter>(b_.tile(0), input, S::kPoints);
      } else {
        const Linear<float> to = job_.layers[l].part(worker_);
        b_.weight_gradient(b_.tile(0), input, to.weight + from, to.pitch, weights.rows,
                           weights.columns, tiles_ > 0);
      }
      if (l == 0 && net_.x_gradient) first.write_x_gradient(delta, from, weights.columns);
      from = next_inputs(l, from);
    }
  }

  MNO_DEVICE void flush(Gradient& gradient, int l) {
    if (l > S::kLayersInRegisters || l >= net_.depth || !net_.backward) return;
    const Layer& layer = job_.layers[l];
    gradient.write(layer.part(worker_).weight, layer.gradient.pitch, layer.outputs, layer.inputs,
                   tiles_ > kTilesPerFlush);
    gradient = B::gradient_block(warp_index());
  }

  MNO_DEVICE void write_sums() const {
    const int depth = net_.depth, count = depth + (b_.narrow_input() ? job_.layers[0].inputs : 0);
    MNO_UNROLL_BY(1) for (int i = thread_index(); i < count * S::kWidth; i += S::kThreads) {
      const int v = i / S::kWidth, column = i % S::kWidth;
      const Layer& layer = job_.layers[v < depth ? v : 0];
      if (column >= layer.outputs) continue;
      const Linear<float> to = layer.part(worker_).from_row(column);
      *(v < depth ? to.bias : to.weight + v - depth) = b_.take_sum(v, column);
    }
  }

  MNO_DEVICE void write_loss(float own) const {
    float* warps = B::floats(0);
    own = warp_sum(own);
    if (lane_index() == 0) warps[warp_index()] = own;
    barrier();
    if (thread_index() != 0) return;
    for (int w = 1; w < S::kWarps; ++w) own += warps[w];
    net_.loss[worker_] = own;
  }

  B b_;
  const DeviceJob& job_;
  const Network& net_;
  const int worker_;
  unsigned tiles_ = 0;
  Gradient first_ = B::gradient_block(warp_index()), second_ = first_;
};

template <class S>
MNO_KERNEL(S::kThreads, S::kBlocks)
void network_kernel(MNO_PARAMETERS NetworkParameters p) {
  // A narrow head has one job; saying so makes its parameters immediate operands.
  const int first_workers = p.jobs[0].schedule.workers;
  const bool second = !S::kNarrowHead && block_index() >= first_workers;
  NetworkWorker<S>(p.jobs[second], p.layout, block_index() - (second ? first_workers : 0)).run();
}

}  // namespace mno::cuda
