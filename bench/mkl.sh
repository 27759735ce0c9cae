#!/usr/bin/env bash
# Runs a command with torch's MKL at full speed: bench/mkl.sh python bench/speed.py
# MKL keeps its AVX-512 code for Intel processors, so on AMD's it would be too easy a rival. This
# answers its question about the maker with yes. It needs Linux, and on Intel it changes nothing.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cc -shared -fPIC -x c -o "$scratch/mkl.so" - <<<'int mkl_serv_intel_cpu_true(void) { return 1; }'
LD_PRELOAD="$scratch/mkl.so ${LD_PRELOAD:-}" "$@"
