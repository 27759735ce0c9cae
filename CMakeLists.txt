cmake_minimum_required(VERSION 3.24)
project(mno_ext LANGUAGES CXX)

set(MNO_EXT_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO, ON or OFF")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# Link-time optimisation could move AVX-512 code into functions that every processor runs.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wall>)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# The bindings and the stages, which every back end shares.
function(mno_module name)
  set(shared bindings.cpp network.cpp sample_stage.cpp)
  list(TRANSFORM shared PREPEND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/csrc/)
  pybind11_add_module(${name} ${shared} ${ARGN})
  target_compile_definitions(${name} PRIVATE MNO_MODULE=${name})
endfunction()

function(mno_instruction_set name)
  add_library(${name} OBJECT csrc/cpu/kernels.cpp)
  target_compile_definitions(${name} PRIVATE MNO_ISA=${name})
  target_compile_options(${name} PRIVATE -ffp-contract=fast ${ARGN})
  target_link_libraries(_cpu PRIVATE ${name})
endfunction()

mno_module(_cpu csrc/cpu/backend.cpp csrc/cpu/bindings.cpp csrc/cpu/runtime.cpp)
mno_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  mno_instruction_set(avx2 -mavx2 -mfma)
  mno_instruction_set(avx512 -mavx512f -mavx512dq -mfma)
endif()
install(TARGETS _cpu LIBRARY DESTINATION mno_ext)
