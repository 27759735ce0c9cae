// What only the CPU module has.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "runtime.h"

namespace mno {

void bind_backend(pybind11::module_& module) {
  module.def("configure", [](std::uintptr_t parallel_for, const std::string& isa) {
    cpu::configure(reinterpret_cast<cpu::ParallelFor>(parallel_for), isa);
  });
  module.def("isa", [] { return cpu::kernels().name; });
  module.def("available_isas", [] {
    std::vector<std::string> names;
    for (const cpu::Kernels* set : cpu::available()) names.emplace_back(set->name);
    return names;
  });
  // The operations done; timing this call gives the processor's FMA peak.
  module.def("peak", [](Index rounds, Index threads) {
    const cpu::Kernels& kernels = cpu::kernels();
    cpu::parallel(threads, [&](Index) { kernels.peak(rounds); });
    return kernels.peak(1) * rounds * threads;
  });
}

}  // namespace mno
