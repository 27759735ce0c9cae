"""These files run on a GPU if there is one, and else on the stand-in. Their names keep them out of
the other tests' processes; tests/test_on_device.py runs them, and so does naming one to pytest."""

import importlib
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from mno_ext.training import defaults
from mno_ext.training.kernel.effort import Plan

# The optimiser's first step costs as much for each shape of tensor, and here few shapes differ.
TINY = replace(defaults.SMALL, ranks=(16, 16, 16), width=(16, 16, 16))


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    """These take the most time, and more rounds of them would show nothing new about devices."""
    plan = Plan(48, ("plain",), True, evaluations=2, seconds=0.0)
    monkeypatch.setattr("mno_ext.training.kernel.effort.choose_plan", lambda *_: plan)
    monkeypatch.setattr("mno_ext.training.kernel.effort.TRIAL_EVALUATIONS", 2)
    monkeypatch.setattr("mno_ext.training.defaults.SMOOTHNESS", ())
    monkeypatch.setattr(defaults, "SMALL", TINY)
    monkeypatch.setattr("mno_ext.analysis.design.suggestion._DRAWN", 32)
    monkeypatch.setattr("mno_ext.analysis.inversion.search.MAX_STEPS", 2)


@pytest.fixture
def standin():
    if torch.cuda.is_available():
        pytest.skip("the stand-in is for machines without a GPU")
    return importlib.import_module("standin")


@pytest.fixture
def gpu():
    """`with gpu():` around the code that uses cuda:0."""
    return nullcontext if torch.cuda.is_available() else importlib.import_module("standin").gpu


@pytest.fixture
def on_gpu(gpu, mno_shell, any_model_will_do, monkeypatch):
    """Runs a command with `--device cuda`."""
    monkeypatch.setattr("mno_ext.training.auto.ending.check_skill", lambda *_: True)
    monkeypatch.setattr("mno_ext.training.auto.choice.check_skill", lambda *_: True)
    monkeypatch.setattr("mno_ext.analysis.report.baselines.KERNEL_SECONDS", 0.05)

    def run(line, status=0):
        with gpu():
            return mno_shell(f"{line} --device cuda", status)

    return run
