"""What is new about alpha or u is noticed, and named."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import qmc

import mno_ext as mno
from mno_ext.analysis import PredictionWarning
from mno_ext.training.support import regions
from support_cases import KINDS, LINE, MODES, dataset, knowing, marked, smooth


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def warning_of(model, **arrays):
    with pytest.warns(PredictionWarning) as caught:
        mno.predict(model, dataset(arrays))
    return str(caught[0].message)


@pytest.mark.parametrize("kind", ["4 modes", "noisy", "amplitudes", "40 modes"])
def test_a_new_shape(kind, rng):
    model, u = knowing(KINDS[kind](rng, 300)), KINDS[kind](rng, 100)["u"]
    u += 0.6 * u.std(1, keepdims=True) * MODES[22]
    assert marked(model, u=u) >= 0.95
    assert "u has a new shape in" in warning_of(model, u=u)


def test_a_new_shape_of_a_long_input(rng):
    modes = np.sin(np.pi * np.arange(1, 6)[:, None] * np.linspace(0, 1, 20_000))
    model, fresh = knowing({"u": rng.normal(size=(80, 4)) @ modes[:4]}), rng.normal(size=(50, 4))
    assert marked(model, u=fresh @ modes[:4]) == 0
    assert marked(model, u=fresh @ modes[:4] + 0.3 * modes[4]) == 1


def test_rounding_and_slight_noise_are_no_new_shape(rng):
    model, u = knowing({"u": smooth(rng, (200,))}), smooth(rng, (100,))
    assert marked(model, u=u.round(2) + 0.01 * rng.normal(size=u.shape)) == 0


def test_a_rough_field_of_another_size(rng):
    model = knowing({"u": rng.normal(size=(100, 256))})
    assert marked(model, u=1.5 * rng.normal(size=(20, 256))) == 1


def test_amplitudes_beyond_the_decades_of_training(rng):
    model, u = knowing(KINDS["amplitudes"](rng, 300)), smooth(rng, (20,))
    assert [marked(model, u=size * u) for size in (1e-7, 1e-2, 10, 1e5)] == [1, 0, 0, 1]


@pytest.mark.parametrize("others", [0, 2, 28])
def test_parameters_that_were_tied(others, rng):
    def draw(count):
        return rng.uniform(0.1, 2, (count, 2 + others))

    alpha, names = draw(100), ["w [m]", "k", *(f"p{at}" for at in range(others))]
    alpha[:, 1] = 2.1 - alpha[:, 0]
    model = knowing({"alpha": alpha, "schema": mno.Schema(alpha=names)})
    assert marked(model, alpha=draw(200)) > 0.85
    alpha[:, :2] = 1.5
    found = warning_of(model, alpha=alpha[:1])
    assert (
        "new combination of values in 1 of 1 samples (sample 0 has w [m] = 1.5, k = 1.5," in found
    )


def test_parameters_that_lay_on_a_ring(rng):
    angle = rng.uniform(0, 2 * np.pi, 100)
    model = knowing({"alpha": np.c_[np.cos(angle), np.sin(angle)]})
    assert marked(model, alpha=rng.uniform(-0.3, 0.3, (50, 2))) == 1


def test_an_input_that_was_tied_to_its_task(rng):
    alpha = rng.uniform(1, 2, (100, 1))
    model = knowing({"alpha": alpha, "u": alpha * MODES[0]})
    assert marked(model, alpha=[[1.3]], u=1.3 * MODES[:1]) == 0
    assert "alpha and u are paired" in warning_of(model, alpha=[[1.3]], u=1.8 * MODES[:1])


@pytest.mark.parametrize("others", [0, 2, 29])
def test_a_hole_between_two_clusters(others, rng):
    alpha = rng.random((60, 1 + others))
    alpha[::2, 0] += 3
    model = knowing({"alpha": alpha})
    alpha[:, 0] = rng.uniform(1.6, 2.4, 60)
    assert marked(model, alpha=alpha) == 1
    assert "trained on nothing between 0.9" in warning_of(model, alpha=alpha)


def test_a_corner_that_was_left_out(rng):
    model = knowing({"alpha": rng.random((150, 2)) + np.tile([[0, 0], [2, 0], [0, 2]], (50, 1))})
    assert marked(model, alpha=2 + rng.random((50, 2))) == 1


@pytest.mark.parametrize("count", [1, 3, 10])
@pytest.mark.parametrize("is_log", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_values_beyond_the_range(count, is_log, seed):
    rng = np.random.default_rng(seed)
    alpha = 10 ** rng.uniform(-6, -2, (100, count)) if is_log else rng.uniform(0.1, 2, (100, count))
    model = knowing({"alpha": alpha})
    alpha[:, 0] = 0.05 if is_log else 3
    assert marked(model, alpha=alpha) == 1


@pytest.mark.parametrize(("scale", "offset"), [(1e-200, 0), (1e200, 0), (1, 1e9), (-1, 0)])
def test_units_do_not_matter(scale, offset, rng):
    def arrays(size, modes):
        u = smooth(rng, (200,), modes) * scale + offset
        return {"alpha": rng.uniform(size, 2 * size, (200, 2)) * scale + offset, "u": u}

    model = knowing(arrays(1, 4))
    assert marked(model, **arrays(1, 4)) <= 0.02
    assert marked(model, **arrays(3, 4)) == 1 and marked(model, **arrays(1, 8)) > 0.95


def test_what_was_constant(rng):
    def arrays(gravity, mode):
        return {"alpha": np.c_[rng.random(40), np.full(40, gravity)], "u": MODES[[mode] * 40]}

    model = knowing(arrays(9.80665123, 0))
    assert marked(model, **arrays(9.80665, 0)) == 0
    assert marked(model, **arrays(9.9, 0)) == marked(model, **arrays(9.80665, 1)) == 1


def test_an_unused_label_but_not_a_rare_one(rng):
    schema = mno.Schema(alpha=["load", mno.Quantity("metal", labels=["steel", "tin", "zinc"])])
    alpha = np.c_[rng.random(5000), np.eye(3)[[1] + [0] * 4999]]
    model = knowing({"alpha": alpha, "schema": schema})
    assert marked(model, alpha=alpha[:100]) == 0
    found = warning_of(model, alpha=[[0.5, 0, 0, 1]])
    assert "label that was not trained on in 1 of 1 samples (sample 0 has metal = zinc)" in found


def test_a_function_is_named(rng):
    schema = mno.Schema(u=[mno.Quantity("start", "K", sensors={"x": LINE}), "gain"])
    u = np.c_[smooth(rng, (100,)), rng.random(100)]
    model = knowing({"u": u, "schema": schema})
    assert "has values of start [K], " in warning_of(model, u=[[*MODES[9], 0.5]])
    assert "has the maximum of start [K] = " in warning_of(model, u=[[*50 * MODES[0], 0.5]])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("runs", "is_log"), [(12, False), (20, True)])
def test_a_latin_hypercube_ends_sharply(runs, is_log, seed, rng):
    def scaled(unit):
        return 10 ** (4 * unit) if is_log else 0.1 + 1.9 * unit

    alpha = scaled(qmc.LatinHypercube(3, seed=seed).random(runs))
    model = knowing({"alpha": alpha})
    assert marked(model, alpha=scaled(rng.random((500, 3)))) <= 0.02
    alpha[:, 0] = alpha[:, 0].max() * (5 if is_log else 1.5)
    assert marked(model, alpha=alpha) == 1


def test_numbers_that_all_but_underflow(rng, tmp_path):
    arrays = {"alpha": 10 ** rng.uniform(-310, 0, (60, 2))}
    mno.save(model := knowing(arrays), tmp_path / "model.safetensors")
    assert marked(model, **arrays) == 0


@pytest.mark.parametrize("limit", [np.nan, np.inf, 1e-9])
def test_a_failed_measurement_leaves_the_ranges(limit, rng, monkeypatch, tmp_path):
    def spoilt(*arguments, measure=regions.measure_input):
        found = measure(*arguments)
        return replace(found, cloud=replace(found.cloud, limit=limit))

    monkeypatch.setattr(regions, "measure_input", spoilt)
    arrays = KINDS["rows"](rng, 50)
    with pytest.warns(UserWarning, match="only the ranges"):
        mno.save(knowing(arrays), tmp_path / "model.safetensors")
    model = mno.load(tmp_path / "model.safetensors")
    assert marked(model, **arrays) == 0
    assert marked(model, alpha=3 * arrays["alpha"], u=arrays["u"]) == 1
    assert model.support.examples(5)[1].shape == (5, 48)
