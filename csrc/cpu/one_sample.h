// The arithmetic of a prediction for one sample; python/mno_ext/models/one_sample/ prepares it.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "../calls.h"

namespace mno::cpu {

using Doubles = std::vector<double>;

// A model at fixed points: from alpha and u side by side to outputs (C, J), in physical units.
// Several threads may run it at once.
struct Predictor {
  Index inputs, channels, points;  // m + q, C, J

  virtual void run(const double* row, double* y) = 0;
  virtual ~Predictor() = default;
};

// The sign that each channel keeps, or 0, and then the clip.
struct Limits {
  Doubles signs;
  double clip;

  void apply(double* y, Index points) const;
};

// The maps of python/mno_ext/models/scaling.py for alpha and u side by side, and for y.
struct Units {
  struct Columns {
    Doubles shift, scale, knee;
  };

  Index tasks;  // m
  Columns in, out;
  Doubles radial;  // `Radial.weights`, with zeros for alpha; or empty
  Doubles growth;  // `OutputScale.growth`, or empty
  Limits limits;

  Doubles standardized(const double* row) const;
  void restore(const Doubles& standardized, double* y, Index points) const;
};

// From standardized alpha and u, side by side, to the coefficients (C, W + 1) of a separable model.
// Every array is read in place, at each call.
struct NetworkBranches {
  struct Term {
    Index p, k, l;
  };

  std::vector<Layer> left, right;  // no layers stand for the constant one
  Activation activation;
  Index rank, channels, width;  // N, C, W
  const float* theta;           // dense (P, H, N); with terms, their values or null for ones
  std::vector<Term> terms;
  const float *head, *bias;  // (N, C W) and (N, C)

  static Index inputs(const std::vector<Layer>& of) { return of.empty() ? 0 : of[0].inputs; }
  static Index outputs(const std::vector<Layer>& of) { return of.empty() ? 1 : of.back().outputs; }
  void run(const float* row, float* coefficients) const;
};

// A separable model. The first call runs the point stage, since most points are never asked for
// again. The second keeps the trunk's last hidden layer. Both ways give the same bits.
class NetworkPredictor final : public Predictor {
 public:
  // `trunk` has the points, frequencies and activation; these and the layers must not change.
  NetworkPredictor(const NetworkBranches& branches, const Units& units, const Network& trunk,
                   std::vector<Layer> layers, int threads);
  void run(const double* row, double* y) override;

 private:
  std::vector<float> point_stage(const std::vector<float>& coefficients) const;

  const NetworkBranches& branches_;
  const Units& units_;
  Network trunk_;
  std::vector<Layer> layers_;
  int threads_;
  std::atomic<bool> is_new_ = true;
  std::once_flag keeping_;
  std::vector<float> hidden_;  // (W, J)
};

// One kernel of python/mno_ext/models/kernel/covariance.py, between a sample and the n runs.
class RunKernel {
 public:
  static Index settings_size(Index columns, Index factors) { return 7 * columns + 4 * factors + 1; }

  // centres (n, D), and factors (F, D + 2). It keeps none of these pointers.
  RunKernel(const double* centres, Index runs, Index columns, const double* settings,
            const double* factors, Index factor_count);

  // The n values for the features z (D).
  Doubles operator()(const double* z) const;

 private:
  struct Column {
    double sharpness, slope, bend, up, down, focus, centre, low, high, blends[2];
    double warped(double z) const;
  };
  struct Factor {
    double share, rough, ratio, smooth;
    Doubles columns;
  };

  // Writes the D warped features and then the D + 2 places, `pitch` apart.
  void locate(const double* z, double* to, Index pitch) const;

  Index runs_;
  std::vector<Column> columns_;
  std::vector<Factor> factors_;
  Doubles located_;  // (2 D + 2, n)
};

// `Branches` of python/mno_ext/models/kernel/model.py. The arrays are read in place, at each call.
struct KernelBranches {
  struct Term {
    RunKernel kernel;
    const double* theta;  // (n, the channels and modes below)
    Index first_channel, last_channel, first_mode, last_mode;
  };

  Index inputs, columns, channels, size;  // m + q, D, C, 1 + N
  const double *reading, *axes, *mean;
  std::vector<Term> terms;

  void run(const double* row, double* coefficients) const;
};

// The way from values at the nodes of a mesh to J points, each with a stencil of k nodes. Models
// keep this and not their modes' values at the points, since checking that those are current
// would cost twice as much as reading the modes, unless a model is frozen.
struct Stencils {
  Index points, size;                // J, k
  std::vector<Index> nodes;          // those in any stencil, in rising order
  std::vector<std::int32_t> places;  // (J, k), in `nodes`
  Doubles weights;                   // (J, k)

  void apply(const Doubles& values, double* y) const;  // one value for each of `nodes`
};

struct KernelPredictor final : Predictor {
  const KernelBranches* branches;
  const Units* units;
  const double *table, *offsets;  // those of `MeshTrunk`
  double largest_log;
  Stencils stencils;

  void run(const double* row, double* y) override;
};

// `Ring` of python/mno_ext/models/modal/ring.py.
struct Ring {
  std::vector<Index> shape, columns, others;
  Index size, leading;
  double tilt;
  const double* table;  // (2, fields, size)

  Index outputs() const { return others.size() + columns.size() + 2 * shape.size(); }
  // Replaces the row with what the network reads, and returns the shift.
  Index shift(Doubles& row) const;
  // Where each place lies after `sign` times the shift.
  std::vector<Index> moved(Index shift, int sign) const;
};

// A modal model. The weights and the table are read in place, at each call.
struct ModalPredictor final : Predictor {
  const Units* units;
  std::optional<Ring> ring;
  const float* centre;
  std::vector<Layer> layers;
  Activation activation;
  Index modes;                // N
  Index rank;                 // R if the coefficients are affine in u, or else 0
  const float* axes;          // (q, R)
  const float *head, *table;  // (N, R + 1, W + 1) and (slots, C, 1 + N)
  Stencils stencils;
  std::vector<std::pair<Index, Index>> slots;  // of its nodes: a ring's start, and a place in it
  bool is_frozen;  // the table never changes, so its values at the points may be kept

  void run(const double* row, double* y) override;

 private:
  // (J, C, 1 + N) for this shift, or null if that is not to be kept.
  const float* table_at_points(Index shift, const std::vector<Index>& back);

  std::mutex keeping_;
  std::map<Index, std::vector<float>> kept_;
};

struct MeanPredictor final : Predictor {
  std::vector<Predictor*> members;
  std::vector<Doubles> shares;  // (members, C)
  Limits limits;

  void run(const double* row, double* y) override;
};

}  // namespace mno::cpu
