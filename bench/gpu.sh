#!/usr/bin/env bash
# Usage: bench/gpu.sh [STAGE...]
#
# Checks and times the package on a GPU, in stages. With no argument it runs them all, the most
# telling first. Each has a time limit, which LIMIT=SECONDS replaces, and writes a log to $OUT as it
# goes. The build is kept, so the stages can be spread over several commands.
#
# It needs no network, and so uses what `python3` already has: torch, the package's dependencies,
# scikit-build-core, pybind11, cmake, ninja, pytest, pytest-xdist and hypothesis.
set -euo pipefail
out=$(realpath --canonicalize-missing "${OUT:-$(dirname "$0")/../build/gpu/results}")
cd "$(dirname "$0")/.."
kept=$PWD/build/gpu
stages=(agreement fit speed commands sanitizers)
# In seconds. The first three fit into a command of ten minutes, and so do the last two.
declare -A limits=([build]=270 [agreement]=180 [fit]=120 [speed]=420 [commands]=150 [sanitizers]=300)

run_build() {
  local sources
  sources=$({
    find csrc CMakeLists.txt pyproject.toml -type f -print0 | sort -z | xargs -0 cksum
    python3 --version
    nvidia-smi --query-gpu=name --format=csv,noheader
  } | cksum)
  if [[ ! -f $kept/site/sources || $(<"$kept/site/sources") != "$sources" ]]; then
    rm -rf "$kept/site"
    CUDAARCHS=native python3 -m pip install --no-index --no-deps --no-build-isolation \
      --config-settings=cmake.define.MNO_EXT_CUDA=ON --config-settings=build-dir="$kept/cmake" \
      --target "$kept/site" .
    echo "$sources" >"$kept/site/sources"
  fi
  # A change to Python alone needs no compiler.
  find "$kept/site/mno_ext" -type f ! -name '*.so' -delete
  tar --create --directory python --exclude '*.so' --exclude __pycache__ mno_ext |
    tar --extract --directory "$kept/site"
  # Without a GPU that the kernels run on, the tests would be skipped and plain torch would be timed.
  python3 -c 'import torch; from mno_ext.ops.libraries import library; library(torch.device("cuda:0"))'
}

# A line for each test, so that a stage that is cut off shows how far it came.
tests() { OMP_NUM_THREADS=1 python3 -m pytest --verbose --tb=short -p no:cacheprovider "$@"; }

run_agreement() {
  local status=0
  python3 -m mno_ext info --check || status=1
  tests --numprocesses 8 tests/kernels -k gpu || status=1
  return $status
}

run_fit() { python3 bench/fit_steps.py --device cuda; }

run_speed() {
  # A table starts only when torch.compile is through with all its rows, so one workload goes ahead.
  python3 bench/speed.py --device cuda large
  python3 bench/speed.py --device cuda
}

run_commands() { tests --numprocesses 8 tests/on_device/check_*.py; }

run_sanitizers() {
  local status=0 tool running=()
  # Without torch's caching allocator each tensor is its own allocation, so an overrun shows. The
  # package checks its own API calls, and CUDA's libraries make some that are meant to fail.
  for tool in memcheck racecheck synccheck; do
    # In a subshell, since waiting for a pipeline that has ended gives only its last status.
    (PYTORCH_NO_CUDA_MEMORY_CACHING=1 OMP_NUM_THREADS=1 compute-sanitizer --tool $tool \
      --error-exitcode 1 --report-api-errors no --kernel-name kns=mno \
      python3 -m pytest --verbose -p no:cacheprovider tests/kernels/test_{agreement,spectral_kernels}.py \
      -k "gpu and (separable or widths or narrow or grids or wide_layers) and not broadcasting" \
      2>&1 | sed --unbuffered "s/^/$tool: /") &
    running+=($!)
  done
  for tool in "${running[@]}"; do wait "$tool" || status=1; done
  return $status
}

# Runs one stage under its limit, and notes its start and its end in the summary.
stage() {
  local limit=${LIMIT:-${limits[$1]}} start=$SECONDS status=0 verdict
  echo "$1: started" | tee --append "$out/summary.txt"
  timeout --kill-after 5 "$limit" bash -euo pipefail -c "$(declare -f); run_$1" </dev/null \
    > >(tee "$out/$1.log") 2>&1 &
  current=$!
  wait $current || status=$?
  case $status in
    0) verdict=passed ;;
    124 | 137) verdict="cut off" ;;
    *) verdict=failed ;;
  esac
  echo "$1: $verdict after $((SECONDS - start)) s" >>"$out/summary.txt"
  return $status
}

for name in "$@"; do
  if [[ " build ${stages[*]} " != *" $name "* || $name == *" "* ]]; then
    echo "bench/gpu.sh: '$name' is no stage; choose from build ${stages[*]}" >&2
    exit 2
  fi
done
(($#)) || set -- "${stages[@]}"

export kept PYTHONPATH=$kept/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export PATH=$PATH:/usr/local/cuda/bin TORCHINDUCTOR_CACHE_DIR=$kept/inductor
mkdir -p "$out" "$kept"
# `timeout` has a process group of its own, which a signal to this script would not reach.
trap 'kill "${current:-}" 2>/dev/null; exit 130' INT TERM HUP
trap 'cat "$out/summary.txt"' EXIT

stage build || exit 1
failures=0 # a failed stage does not stop the later ones
for name in "$@"; do
  [[ $name == build ]] || stage "$name" || failures=1
done
exit $failures
