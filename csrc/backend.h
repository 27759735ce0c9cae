// What a back end provides. cpu/backend.cpp and cuda/backend.cu each define all of it, and each
// is linked with the same stages and bindings into a module of its own.
#pragma once

#include <vector>

#include "calls.h"

namespace mno {

struct Context {
  int device;
  void* stream;
  Precision precision;
  int threads;

  // Uninitialised floats from torch's allocator, which live until the call returns.
  virtual float* allocate(Index count) = 0;
  virtual ~Context() = default;
};

// Points `array` at `parts` copies of itself, which `sums` will add into the real one.
inline void split_array(float*& array, Index size, Index parts, Context& context,
                        std::vector<Sum>& sums) {
  if (!array || parts == 1) return;
  float* room = context.allocate(parts * size);
  sums.push_back({room, array, parts, size, 1, size, 0, 0});
  array = room;
}

// How finely a back end wants a Network cut.
struct Grain {
  Index workers;
  Index points, rows;  // splits are multiples of these
};

namespace backend {

// Whether `depth` hidden layers of `width` units can run.
bool fits(int width, int depth, Precision precision, int device);

// The floats of per-task intermediate that the dense contraction holds at a time, or as many as
// theta has if that is more.
extern const Index kContractionBudget;

// Sets the sum's `run`, and clears its head if that is better left to a Product.
void arrange(SparseSum& sum, Context& context);

// The entries of one list are independent, so a back end may run them together.
std::vector<Grain> grains(const std::vector<Network>& networks, Context& context);
void run(const std::vector<Job>& jobs, Context& context);
void run(const std::vector<Product>& products, Context& context);
void run(const std::vector<Sum>& sums, Context& context);
void run(const SparseSum& sum, Context& context);

}  // namespace backend
}  // namespace mno
