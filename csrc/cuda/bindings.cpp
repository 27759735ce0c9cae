// What only the CUDA module has.
#include <pybind11/pybind11.h>

#include "launchers.h"

namespace mno {

void bind_backend(pybind11::module_& module) { module.def("problem", cuda::problem); }

}  // namespace mno
