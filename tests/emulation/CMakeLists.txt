# The CUDA sources as host C++. GCC's instrumentation reports their every load and store to
# machine.cpp, which stands in for the sanitizers' run-time libraries.
set(kernels backend.cu launchers.cu soap.cu spectral.cu)
list(TRANSFORM kernels PREPEND ../../csrc/cuda/)
set(checks -xc++ -O1 -fno-strict-aliasing -fsanitize=kernel-address,alignment
    --param=asan-instrumentation-with-call-threshold=0 --param=asan-stack=0 --param=asan-globals=0)
mno_cuda_module(_emulated ${CMAKE_CURRENT_SOURCE_DIR} machine.cpp)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${checks}")
# Fortified longjmp refuses to switch between stacks.
set_source_files_properties(machine.cpp PROPERTIES COMPILE_OPTIONS "-O2;-U_FORTIFY_SOURCE")
