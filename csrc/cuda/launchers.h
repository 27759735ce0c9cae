// The kernels that are compiled once for each precision.
#pragma once

#include <string>

#include "../backend.h"

namespace mno::cuda {

struct Launchers {
  bool (*fits)(int width, int depth, int device);
  std::vector<Grain> (*grains)(const std::vector<Network>&, Context&);
  void (*networks)(const std::vector<Job>&, Context&);
  void (*products)(const std::vector<Product>&, Context&);
};

const Launchers& launchers_Fma();
const Launchers& launchers_Tf32();
const Launchers& launchers_Bf16();

// Why the kernels cannot run on a device, such as too old a driver; empty if they can.
std::string problem(int device);

}  // namespace mno::cuda
