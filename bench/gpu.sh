#!/usr/bin/env bash
# On a machine with a GPU: builds the package, runs the GPU tests and compute-sanitizer, and prints
# the benchmark table. It needs no network, and so uses what `python3` already has: torch, the
# package's dependencies, scikit-build-core, pybind11, cmake, ninja, pytest, pytest-xdist and
# hypothesis.
set -euo pipefail
cd "$(dirname "$0")/.."
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export PATH=$PATH:/usr/local/cuda/bin

CUDAARCHS=native python3 -m pip install --quiet --no-index --no-deps --no-build-isolation \
  --config-settings=cmake.define.MNO_EXT_CUDA=ON --target "$site" .
# Without a GPU that the kernels run on, the tests would be skipped and plain torch would be timed.
python3 -c 'import torch; from mno_ext.ops.libraries import library; library(torch.device("cuda:0"))'

# A failed check does not stop the later ones.
status=0
python3 -m mno_ext info --check || status=1
OMP_NUM_THREADS=1 python3 -m pytest --quiet --numprocesses 8 tests/kernels -k gpu || status=1

# Without torch's caching allocator each tensor is its own allocation, so an overrun shows. The
# package checks its own API calls, and CUDA's libraries make some that are meant to fail.
sanitizers=()
for tool in memcheck racecheck synccheck; do
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 OMP_NUM_THREADS=1 compute-sanitizer --tool $tool \
    --error-exitcode 1 --report-api-errors no --kernel-name kns=mno \
    python3 -m pytest --quiet -p no:cacheprovider tests/kernels/test_{agreement,spectral_kernels}.py \
    -k "gpu and (separable or widths or narrow or grids or wide_layers) and not broadcasting" &
  sanitizers+=($!)
done
for sanitizer in "${sanitizers[@]}"; do wait "$sanitizer" || status=1; done

python3 bench/speed.py --device cuda
exit $status
