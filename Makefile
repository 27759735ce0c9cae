# Each target sets up what it needs in .venv. To test other versions, give them a folder of their own:
#   make test PYTHON=python3.10 TORCH=2.10.0 VENV=/tmp/oldest
PYTHON ?= python3
TORCH := 2.13.0
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install
PYTEST := $(BIN)/python -m pytest
export PATH := $(abspath $(BIN)):$(PATH)

# Folders are listed too, so that deleting a file rebuilds.
SOURCES := CMakeLists.txt pyproject.toml $(shell find csrc python -name __pycache__ -prune -o -print)
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# A kept build folder and fixed build tools make a rebuild compile only what changed.
# $(call install,AUTO) builds the CUDA kernels if there is a toolkit, and $(call install,OFF) does not.
install = CMAKE_ARGS="-DMNO_EXT_CUDA=$(1) $$CMAKE_ARGS" SKBUILD_BUILD_DIR=$(VENV)/build \
	$(PIP) --no-build-isolation
TOOLS := $(VENV)/tools-$(TORCH).stamp

# The demo needs the CUDA kernels only where there is a GPU. Run there later, it adds them.
DEMO_CUDA := $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU),AUTO,OFF)

.PHONY: demo test lint develop tools
.NOTPARALLEL:

demo: $(VENV)/package-$(DEMO_CUDA).stamp
	$(BIN)/mno demo

test: develop
	OMP_NUM_THREADS=1 $(PYTEST) -n auto --maxprocesses 8 --dist worksteal

lint: develop
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

develop: $(VENV)/develop.stamp

tools: $(TOOLS)

# torch comes first, so that nothing else pulls in another version of it.
$(TOOLS): Makefile
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) torch==$(TORCH)
	$(PIP) scikit-build-core pybind11 cmake ninja
	rm -f $(VENV)/*.stamp
	touch $@

$(VENV)/package-%.stamp: $(TOOLS) $(SOURCES)
	$(call install,$*) .
	touch $@ $(VENV)/package-OFF.stamp

$(VENV)/develop.stamp: $(TOOLS) $(SOURCES)
	$(call install,AUTO) '.[test,lint]'
	touch $@ $(VENV)/package-AUTO.stamp $(VENV)/package-OFF.stamp
