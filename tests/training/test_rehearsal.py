"""An adapted model keeps its old tasks."""

import copy
import functools

import numpy as np
import pytest

import mno_ext as mno
from mno_ext.training import FitWarning, Interrupted
from named_cases import EVEN, heat, modes
from run_cases import same_bits, signal_at

pytestmark = pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")


def tasks(count, seed, low=0.1, high=1.0, factor=1.0, noise=0.0):
    rng = np.random.default_rng(seed)
    alpha, c = rng.uniform(low, high, (count, 2)).repeat(6, 0), rng.uniform(-1, 1, (6 * count, 3))
    x = EVEN[::2]
    y = factor * heat(alpha, c, x)
    return mno.Dataset(alpha=alpha, u=modes(c, x), x=x, y=y + noise * rng.normal(size=y.shape))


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
    assert mno.unsupported(model, old).double().mean() < 0.05
    model = adapted(new, forget=True)
    assert error(model, old) > 10 * error(original(), old)
    assert mno.unsupported(model, old).all()


def test_a_model_without_examples_rehearses_tasks_from_its_prior():
    bare, old = copy.deepcopy(original()), tasks(30, 1)
    bare.support = bare.accuracy = None  # as in a file of version 1
    once = adapted(tasks(12, 2, 2, 3), bare)
    assert error(once, old) < 2 * error(bare, old)
    assert error(adapted(tasks(12, 4, 3, 4), once), old) < 3 * error(bare, old)


def test_new_outputs_for_the_old_tasks_replace_the_old_ones():
    with pytest.warns(FitWarning, match="other outputs for tasks that the model knows"):
        model = adapted(tasks(40, 2, factor=1.3))
    assert error(model, tasks(30, 1, factor=1.3)) < 0.03


def test_noisy_samples_of_the_old_tasks_do_not():
    old = tasks(30, 1)
    assert error(adapted(tasks(40, 2, noise=0.2)), old) < 2 * error(original(), old)


def test_training_further_on_the_same_data_is_not_held_back():
    data = tasks(100, 0)
    early = mno.fit(data, steps=30, ranks=(8, 8, 16), width=32, depth=2, progress=False)
    same_bits(adapted(data, early, 20), adapted(data, early, 20, forget=True))


def test_new_bands_cover_the_old_tasks_too():
    rough = mno.fit(tasks(20, 0), steps=60, ranks=(8, 8, 16), width=32, depth=2, progress=False)
    old = tasks(40, 1, 0.2, 0.9)
    _, low, high = mno.predict_band(adapted(tasks(60, 2, 1.5, 1.6), rough, coverage=0.9), old)
    assert ((low <= old.y) & (old.y <= high)).double().mean() > 0.85


def test_an_interrupted_call_is_repeated_on_the_same_model(tmp_path):
    new, model = tasks(12, 2, 2, 3), copy.deepcopy(original())
    options = {"steps": 50, "progress": False, "checkpoint": tmp_path / "state", "resume": True}
    with signal_at(45), pytest.raises(Interrupted):
        mno.fit(new, model, **options)
    same_bits(mno.fit(new, model, **options), adapted(new, steps=50))
