# Each target sets up what it needs in .venv. PYTHON=... chooses the interpreter for a new .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install
PYTEST := $(BIN)/python -m pytest
export PATH := $(CURDIR)/$(BIN):$(PATH)

# Folders are listed too, so that deleting a file rebuilds.
SOURCES := CMakeLists.txt pyproject.toml $(shell find csrc python -name __pycache__ -prune -o -print)
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# A kept build folder and fixed build tools make a rebuild compile only what changed.
INSTALL := SKBUILD_BUILD_DIR=$(VENV)/build $(PIP) --no-build-isolation

.PHONY: demo test lint develop
.NOTPARALLEL:

demo: $(VENV)/package.stamp
	$(BIN)/mno demo

test: develop
	OMP_NUM_THREADS=1 $(PYTEST) -m "not serial" -n auto --maxprocesses 8 --dist loadfile
	$(PYTEST) -m serial

lint: develop
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

develop: $(VENV)/develop.stamp

# torch comes first, so that nothing else pulls in another version of it.
$(VENV)/tools.stamp: Makefile
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0
	$(PIP) scikit-build-core pybind11 cmake ninja
	touch $@

$(VENV)/package.stamp: $(VENV)/tools.stamp $(SOURCES)
	$(INSTALL) .
	touch $@

$(VENV)/develop.stamp: $(VENV)/tools.stamp $(SOURCES)
	$(INSTALL) '.[test,lint]'
	touch $@ $(VENV)/package.stamp
