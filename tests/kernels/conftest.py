"""`machine` runs a test on every instruction set, on the emulated GPU and on a real one."""

import sys
from functools import partial
from typing import NamedTuple

import pytest
import torch

import mno_ext as mno
from emulation.harness import emulated
from mno_ext.ops import choice, libraries

# Rounding the operands of each product to 24, 11 or 8 bits, over a dozen products.
TOLERANCES = {"float32": 1e-4, "tf32": 6e-3, "bf16": 5e-2}
NAMES = [f"cpu-{isa}" for isa in ("baseline", "avx2", "avx512")]
NAMES += [f"{kind}-{precision}" for kind in ("emulated", "gpu") for precision in TOLERANCES]


class Machine(NamedTuple):
    kind: str
    precision: str

    @property
    def device(self):
        return "cuda" if self.kind == "gpu" else "cpu"

    @property
    def tolerance(self):
        return TOLERANCES[self.precision]

    def fits(self, width, depth):
        """Only a real GPU may have less shared memory than the tests were sized for."""
        return self.kind != "gpu" or libraries.library(torch.device("cuda:0")).fits(
            width, depth, choice.PRECISIONS.index(self.precision), 0
        )


@pytest.fixture(params=NAMES)
def machine(request, monkeypatch):
    kind, variant = request.param.split("-")
    if kind == "cpu":
        library = libraries.library(torch.device("cpu"))
        if variant not in library.available_isas():
            pytest.skip(f"this processor has no {variant}")
        request.addfinalizer(partial(libraries.use_instruction_set, library.isa()))
        libraries.use_instruction_set(variant)
        # The kernels cut their work for this many threads, however many torch really runs.
        monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    else:
        if kind == "gpu" and not torch.cuda.is_available():
            pytest.skip("no GPU")
        if kind == "emulated":
            if sys.platform != "linux":
                pytest.skip("the emulation needs Linux and GCC")
            monkeypatch.setattr(libraries, "library", lambda device: emulated())
        monkeypatch.setattr(choice, "precision", lambda device: variant)
    # With this flag torch fills new tensors with NaN, so an entry that no kernel writes shows.
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    with mno.backend("native"):
        yield Machine(kind, "float32" if kind == "cpu" else variant)
