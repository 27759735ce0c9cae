cmake_minimum_required(VERSION 3.24)
project(mno_ext LANGUAGES CXX)

set(MNO_EXT_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO, ON or OFF")
option(MNO_EXT_STRICT "Fail the build if a CUDA kernel spills registers" OFF)
option(MNO_EXT_EMULATION "Build only the tests' host emulation of the CUDA kernels" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# Link-time optimisation could move AVX-512 code into functions that every processor runs.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wall>)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# A module: the stages and bindings that every back end shares, the bindings in csrc/<folder>, and
# the sources that follow.
function(mno_module name folder)
  set(csrc ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/csrc)
  pybind11_add_module(${name} ${csrc}/network.cpp ${csrc}/sample_stage.cpp ${ARGN})
  # pybind11 is slow to compile, so it is compiled once, and lightly: the bindings spend their time
  # inside Python.
  add_library(${name}_bindings OBJECT ${csrc}/bindings.cpp ${csrc}/${folder}/bindings.cpp)
  set_target_properties(${name}_bindings PROPERTIES UNITY_BUILD ON)
  target_compile_options(${name}_bindings PRIVATE $<$<CONFIG:Release>:-O1>)
  target_compile_definitions(${name}_bindings PRIVATE MNO_MODULE=${name})
  target_link_libraries(${name}_bindings PRIVATE pybind11::module)
  target_link_libraries(${name} PRIVATE ${name}_bindings)
endfunction()

# The CUDA back end. Its largest kernels are compiled once for each precision, so that they build
# in parallel. `platform` is the folder of the platform.cuh to compile them against.
function(mno_cuda_module name platform)
  set(cuda ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/csrc/cuda)
  mno_module(${name} cuda ${cuda}/backend.cu ${cuda}/soap.cu ${cuda}/spectral.cu ${ARGN})
  target_include_directories(${name} PRIVATE ${platform})
  foreach(math Fma Tf32 Bf16)
    add_library(${math} OBJECT ${cuda}/launchers.cu)
    target_compile_definitions(${math} PRIVATE MNO_MATH=${math})
    target_include_directories(${math} PRIVATE ${platform})
    target_link_libraries(${name} PRIVATE ${math})
  endforeach()
endfunction()

if(MNO_EXT_EMULATION)
  add_subdirectory(tests/emulation)
  return()
endif()

# CUDA comes first, so that the longest jobs start first.
if(MNO_EXT_CUDA)
  include(CheckLanguage)
  # NVIDIA's installer puts nvcc here, and leaves PATH alone.
  set(ENV{PATH} "$ENV{PATH}:/usr/local/cuda/bin")
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
  endif()
  if("${nvcc_banner}" MATCHES "release ([0-9]+)" AND CMAKE_MATCH_1 GREATER_EQUAL 12)
    # Making PTX takes most of the time, so that of sm_80 serves every target. It is also kept in
    # the module, where the driver compiles it for any GPU that was not a target.
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      include(csrc/cuda_targets.cmake)
      mno_cuda_targets(targets ${CMAKE_CUDA_COMPILER})
      if(MNO_EXT_STRICT)
        set(targets sm_80 sm_90)
      endif()
      message(STATUS "Building the CUDA kernels for ${targets}, with PTX for other GPUs")
      list(TRANSFORM targets PREPEND -gencode=arch=compute_80,code=)
      set(CMAKE_CUDA_ARCHITECTURES OFF)
      foreach(flag ${targets} -gencode=arch=compute_80,code=compute_80)
        add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:${flag}>)
      endforeach()
    endif()
    enable_language(CUDA)
    set(CMAKE_CUDA_STANDARD 17)
    set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
    set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
    if(MNO_EXT_STRICT)
      add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=-v,-warn-spills,-Werror>)
    endif()
    mno_cuda_module(_cuda csrc/cuda/platform)
    # nvcc takes seconds over the headers of each file, so the smaller ones are compiled as one.
    set_target_properties(_cuda PROPERTIES UNITY_BUILD ON)
    install(TARGETS _cuda LIBRARY DESTINATION mno_ext)
  elseif(NOT MNO_EXT_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "MNO_EXT_CUDA is ON, but no working CUDA toolkit 12 or newer was found")
  else()
    message(STATUS "No working CUDA toolkit 12 or newer; building the CPU kernels alone")
  endif()
endif()

function(mno_instruction_set name)
  add_library(${name} OBJECT csrc/cpu/kernels.cpp csrc/cpu/spectral_kernel.cpp)
  target_compile_definitions(${name} PRIVATE MNO_ISA=${name})
  target_compile_options(${name} PRIVATE -ffp-contract=fast ${ARGN})
  target_link_libraries(_cpu PRIVATE ${name})
endfunction()

set(cpu backend.cpp fourier_plan.cpp one_sample.cpp runtime.cpp soap.cpp spectral.cpp)
list(TRANSFORM cpu PREPEND csrc/cpu/)
mno_module(_cpu cpu ${cpu})
target_sources(_cpu_bindings PRIVATE csrc/cpu/one_sample_bindings.cpp)
# A square root that may set errno is never vectorised.
set_source_files_properties(csrc/cpu/soap.cpp PROPERTIES COMPILE_OPTIONS -fno-math-errno)
mno_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  mno_instruction_set(avx2 -mavx2 -mfma)
  mno_instruction_set(avx512 -mavx512f -mavx512dq -mfma)
endif()
install(TARGETS _cpu LIBRARY DESTINATION mno_ext)
