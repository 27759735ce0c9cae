"""An adapted model keeps its old tasks."""

import copy
import functools

import numpy as np
import pytest

import mno_ext as mno
from mno_ext.training import Interrupted
from named_cases import EVEN, heat, modes
from run_cases import same_bits, signal_at

pytestmark = pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")


def tasks(count, seed, low=0.1, high=1.0, factor=1.0):
    rng = np.random.default_rng(seed)
    alpha, c = rng.uniform(low, high, (count, 2)).repeat(6, 0), rng.uniform(-1, 1, (6 * count, 3))
    x = EVEN[::2]
    return mno.Dataset(alpha=alpha, u=modes(c, x), x=x, y=factor * heat(alpha, c, x))


@functools.cache
def original():
    return mno.fit(tasks(100, 0), steps=300, ranks=(8, 8, 16), width=32, depth=2, progress=False)


def adapted(data, model=None, steps=200, **options):
    return mno.fit(data, copy.deepcopy(model or original()), steps=steps, progress=False, **options)


def error(model, data):
    return mno.evaluate(model, data).relative_l2["mean"]


def test_old_tasks_stay_within_twice_their_error_unless_they_are_let_go(tmp_path):
    mno.save(original(), tmp_path / "model")
    old, new, far = tasks(30, 1), tasks(12, 2, 2, 3), tasks(20, 3, 2, 3)
    model = adapted(new, mno.load(tmp_path / "model"))
    assert error(model, old) < 2 * error(original(), old)
    assert error(model, far) < 0.2 < 1 < error(original(), far)
    assert error(adapted(new, forget=True), old) > 10 * error(original(), old)


def test_a_model_without_examples_rehearses_tasks_from_its_prior():
    bare, old = copy.deepcopy(original()), tasks(30, 1)
    bare.support = bare.accuracy = None  # as in a file of version 1
    assert error(adapted(tasks(12, 2, 2, 3), bare), old) < 2 * error(bare, old)


def test_new_outputs_for_the_old_tasks_replace_the_old_ones():
    assert error(adapted(tasks(40, 2, factor=1.3)), tasks(30, 1, factor=1.3)) < 0.03


def test_an_interrupted_call_is_repeated_on_the_same_model(tmp_path):
    new, model = tasks(12, 2, 2, 3), copy.deepcopy(original())
    options = {"steps": 50, "progress": False, "checkpoint": tmp_path / "state", "resume": True}
    with signal_at(45), pytest.raises(Interrupted):
        mno.fit(new, model, **options)
    same_bits(mno.fit(new, model, **options), adapted(new, steps=50))
