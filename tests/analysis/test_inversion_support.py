"""Inversion follows all that a model has seen, and no more."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest

import mno_ext as mno
from mno_ext.analysis.inversion.posterior import InversionWarning

X = np.linspace(0, 1, 16)


def decays(*rates):
    alpha = np.concatenate(rates)[:, None]
    return mno.Dataset(alpha=alpha, x=X, y=np.exp(-alpha * X))


def recover(model, rate):
    return mno.invert(model, None, X, np.exp(-rate * X), noise=0.01)


@pytest.fixture(scope="module")
def first():
    return mno.fit(decays(np.linspace(1, 2, 60)), steps=150, progress=False)


@pytest.mark.filterwarnings("error::mno_ext.analysis.inversion.posterior.InversionWarning")
@pytest.mark.parametrize("has_record", [True, False])
def test_an_adapted_model_inverts_old_and_new_tasks(first, has_record):
    model = copy.deepcopy(first)
    model.support = model.support if has_record else None
    model.statistics = old = replace(model.statistics, error=model.statistics.error + 0.01)
    mno.fit(decays(np.linspace(3, 4, 40)), model, steps=150, progress=False)
    assert model.statistics.error >= old.error
    for rate in (1.5, 3.5):
        found = recover(model, rate)
        assert found.low < rate < found.high < found.low + 0.5 and not found.unsupported


def test_training_further_on_the_same_tasks_drops_the_old_error(first):
    model = copy.deepcopy(first)
    model.statistics = replace(model.statistics, error=model.statistics.error + 1)
    mno.fit(decays(np.linspace(1, 2, 60)), model, steps=20, progress=False)
    assert model.statistics.error < 0.1


def test_an_estimate_in_a_gap_is_marked(mno_shell):
    data = decays(np.linspace(0, 1, 50), np.linspace(9, 10, 50))
    model = mno.fit(data, steps=100, output_scale="linear", progress=False)
    with pytest.warns(InversionWarning, match="unsupported: alpha lies in a gap"):
        assert recover(model, 4).unsupported
    mno.save(model, "model.safetensors")
    np.savez("read.npz", alpha=[[4], [0.5]], x=X, y=decays([4, 0.5]).y)
    command = "invert model.safetensors read.npz --noise 0.01"
    assert mno_shell(f"{command} --out found.npz").count("Unsupported:") == 1
    marks = [task["unsupported"] for task in json.loads(mno_shell(f"{command} --json"))["tasks"]]
    assert marks == np.load("found.npz")["unsupported"].tolist() and sorted(marks) == [False, True]
