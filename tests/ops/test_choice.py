"""The host's side of running on a GPU: precision, threads and the current device."""

import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

import mno_ext as mno
from mno_ext.ops import choice, libraries

MATMUL = torch.backends.cuda.matmul


@pytest.mark.parametrize(
    "allow",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(MATMUL, "allow_tf32", True),
        lambda: setattr(MATMUL, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
    ids=["matmul-precision", "allow_tf32", "fp32_precision", "every-back-end"],
)
def test_each_way_to_allow_tf32_is_followed(allow):
    assert choice.precision(torch.device("cuda")) == "float32"
    try:
        allow()
        assert choice.precision(torch.device("cuda")) == "tf32"
        assert choice.precision(torch.device("cpu")) == "float32"
    finally:
        torch.set_float32_matmul_precision("highest")
        for setting in (torch.backends, MATMUL, torch.backends.mkldnn.matmul):
            setting.fp32_precision = "none"


@pytest.mark.parametrize("name", choice.BACKENDS)
def test_the_backward_pass_stays_on_the_thread_that_chose_a_back_end(name):
    with mno.backend(name):
        assert torch.autograd.is_multithreading_enabled() == (name == "auto")
    assert torch.autograd.is_multithreading_enabled()


def test_probing_a_gpu_leaves_the_current_device_alone(monkeypatch):
    state = SimpleNamespace(current=0)

    @contextmanager
    def device(index):
        previous, state.current = state.current, index
        yield
        state.current = previous

    def problem(index):
        state.current = index
        return ""

    module = SimpleNamespace(problem=problem, __spec__=ModuleSpec("mno_ext._cuda", None))
    monkeypatch.setitem(sys.modules, "mno_ext._cuda", module)
    monkeypatch.setattr(torch.cuda, "device", device)
    assert libraries._cuda.__wrapped__(1) is module
    assert state.current == 0
