import json
import time

import numpy as np
import pytest
import torch

import mno_ext as mno
from mno_ext.models import MODELS
from mno_ext.training import DivergenceError, budget, fit_with_history

SMALL = {"width": 16, "depth": 2, "progress": False}
TINY = SMALL | {"ranks": (4, 4, 8)}
GRID = np.linspace(0, 1, 9)[:, None]
pytestmark = pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")


def toy(seed=0, tasks=30, x=GRID):
    """y = alpha u_0 sin(2 x) + u_1 x + 1, in the grouped layout."""
    rng = np.random.default_rng(seed)
    alpha, u = rng.uniform(1, 2, (tasks, 1)), rng.uniform(-1, 1, (tasks, 4, 2))
    y = alpha[..., None] * u[..., :1] * np.sin(2 * x[..., 0]) + u[..., 1:] * x[..., 0] + 1
    return {"alpha": alpha, "u": u, "x": x, "y": y}


def error(model, arrays):
    return mno.evaluate(model, mno.Dataset(**arrays)).relative_l2["mean"]


@pytest.mark.parametrize("name", MODELS)
def test_each_model_learns_new_tasks_also_between_the_points(name):
    model = mno.fit(mno.Dataset(**toy()), name, steps=200, learning_rate=0.02, **SMALL)
    assert type(model) is MODELS[name]
    assert error(model, toy(1, x=np.linspace(0, 1, 50)[:, None])) < 0.04


def test_masked_points_of_each_sample_with_nan_padding():
    rng = np.random.default_rng(0)
    arrays = toy(x=rng.random((30, 4, 12, 1)))
    mask = np.arange(12) < rng.integers(0, 13, (30, 4, 1))
    arrays["x"][~mask] = arrays["y"][~mask] = np.nan
    model = mno.fit(mno.Dataset(**arrays, mask=mask), steps=200, learning_rate=0.02, **TINY)
    assert error(model, toy(1)) < 0.04


@pytest.mark.parametrize("absent", ["alpha", "u"])
def test_one_input_absent_and_channels_of_very_different_size(absent):
    values = np.random.default_rng(0).uniform(1, 2, (100, 1))
    y = np.stack([1e-6 * np.sin(values * GRID.T), 1e6 * values * GRID.T, 0 * values * GRID.T], -1)
    data = mno.Dataset(**{"u" if absent == "alpha" else "alpha": values}, x=GRID, y=y)
    found = mno.evaluate(mno.fit(data, steps=200, learning_rate=0.02, **TINY), data)
    assert (found.channel_errors[:, :2].mean(0) < 0.02).all()
    assert found.channel_rmse[2] < 1e-12


@pytest.mark.parametrize(("offset", "size"), [(1e10, 1), (0, 1e-120), (0, 1e120)])
@pytest.mark.parametrize("clipped", [False, True])
def test_units_do_not_matter(offset, size, clipped):
    data = mno.Dataset(**{name: offset + size * values for name, values in toy().items()})
    clip = offset + 4 * size if clipped else None
    model = mno.fit(data, steps=100, learning_rate=0.02, clip=clip, **TINY)
    assert mno.evaluate(model, data).rmse / size < 0.06


def test_a_clipped_model_starts_inside_the_clip():
    arrays = toy()
    arrays["y"] = 1 - 0.01 * arrays["y"] ** 2  # just under the bound
    model = mno.SeparableMNO(1, 2, 1, ranks=(4, 4, 8), width=16, clip=1.0)
    model.trunk.layers[-1].weight.data *= 1000
    data = mno.Dataset(**arrays)
    mno.fit(data, model, steps=1, learning_rate=1e-12, progress=False)
    assert mno.predict(model, data).abs().max() < 1


def test_a_clip_that_contradicts_the_data():
    with pytest.warns(UserWarning, match="a clip of 2 cuts off"):
        mno.fit(mno.Dataset(**toy()), steps=1, clip=2.0, **TINY)
    with pytest.raises(ValueError, match="would cut off most of y"):
        mno.fit(mno.Dataset(**toy()), steps=1, clip=0.1, **TINY)


def test_the_same_seed_gives_the_same_bits_and_global_state_is_kept():
    state = torch.get_rng_state()
    a, b, c = (mno.fit(mno.Dataset(**toy()), steps=45, seed=seed, **TINY) for seed in (1, 1, 2))
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)
    assert not torch.equal(a.theta, c.theta)
    assert torch.equal(torch.get_rng_state(), state)


def test_validation_targets_reach_neither_the_scaling_nor_the_weights():
    arrays = toy()
    clean, history = fit_with_history(mno.Dataset(**arrays), steps=20, **TINY)
    for name in ("u", "y"):
        arrays[name].reshape(120, -1)[history.split.validation] += 100
    changed = mno.fit(mno.Dataset(**arrays), steps=20, **TINY)
    torch.testing.assert_close(changed.state_dict(), clean.state_dict(), rtol=0, atol=0)


def test_the_best_weights_are_kept_and_the_history_is_json(tmp_path):
    arrays = toy(tasks=10)
    arrays["y"] = np.random.default_rng(0).normal(size=arrays["y"].shape)  # can only overfit
    data = mno.Dataset(**arrays)
    model, history = fit_with_history(data, steps=200, learning_rate=0.02, **TINY)
    assert history.best.step < history.records[-1].step == 200
    rmse = mno.evaluate(model, data, history.split.validation).rmse / float(model.scaling.y.scale)
    assert rmse**2 == pytest.approx(history.best.validation_loss, rel=1e-4)
    history.save(tmp_path / "history.json")
    written = json.loads((tmp_path / "history.json").read_text())
    assert written["best"]["step"] == history.best.step
    assert written["split"]["validation"] == history.split.validation.tolist()


def test_seconds_cover_the_set_up(monkeypatch):
    class SlowStart(budget.Budget):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            time.sleep(1)

    monkeypatch.setattr("mno_ext.training.fitting.Budget", SlowStart)
    start = time.perf_counter()
    mno.fit(mno.Dataset(**toy()), seconds=1.5, **TINY)
    assert 1.2 < time.perf_counter() - start < 2.3


@pytest.mark.parametrize(("rate", "clip"), [(5.0, None), (1e12, None), (1e3, 4.0)])
def test_divergence_is_an_error(rate, clip):
    with pytest.raises(DivergenceError, match="diverged"):
        mno.fit(mno.Dataset(**toy()), steps=60, learning_rate=rate, clip=clip, **TINY)


def test_a_users_float64_model_with_its_own_frozen_branch():
    torch.manual_seed(0)
    branch = torch.nn.Linear(2, 4).requires_grad_(False)
    model = mno.SeparableMNO(1, 2, 1, ranks=(4, 4, 8), width=16, u_branch=branch).double()
    frozen = branch.weight.clone()
    data = mno.Dataset(**toy())
    assert mno.fit(data, model, steps=200, learning_rate=0.02, progress=False) is model
    assert torch.equal(branch.weight, frozen) and error(model, toy(1)) < 0.1
    scaling = model.scaling
    assert mno.fit(mno.Dataset(**toy(2)), model, steps=1, progress=False).scaling is scaling


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seconds": 1, "steps": 1}, "not both"),
        ({"seconds": float("nan")}, "seconds must be positive"),
        ({"steps": 0}, "steps must be a positive integer"),
        ({"model": "fno"}, "one of auto, separable"),
        ({"seed": -1}, "seed"),
        ({"model": mno.MIONet(1, 3, 1, width=4)}, "u with 2 column"),
        ({"model": mno.MIONet(1, 2, 1, width=4), "clip": 1.0}, "clip: give this to the model"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        mno.fit(mno.Dataset(**toy()), **arguments)
