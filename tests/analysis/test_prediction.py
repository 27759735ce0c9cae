import json
import warnings

import numpy as np
import pytest
import torch

import mno_ext as mno
from mno_ext.analysis import PredictionWarning
from mno_ext.models import Affine
from mno_ext.training.scaling import fit_scaling


def draw(seed, tasks=100, shared=True):
    rng = np.random.default_rng(seed)
    waves = np.sin(np.arange(1, 4)[:, None] * np.linspace(0, np.pi, 16))
    return {
        "alpha": rng.uniform(0.9, 1.1, (tasks, 2)) * [1, 1e-3],
        "u": rng.normal(size=(tasks, 3, 3)) @ waves,
        "x": np.linspace(0, 1, 11)[:, None] if shared else rng.random((tasks, 3, 11, 1)),
        "y": rng.normal(size=(tasks, 3, 11, 2)),
    }


def untrained(clip=None):
    torch.manual_seed(0)
    model = mno.SeparableMNO(2, 16, 1, ranks=(2, 3, 4), width=8, channels=2, clip=clip)
    model.scaling = fit_scaling(mno.Dataset(**draw(0)), torch.arange(300))
    return model


@pytest.mark.parametrize("shared", [True, False])
def test_chunked_equals_unchunked(shared, monkeypatch):
    monkeypatch.setattr("mno_ext.models.datasets.CALL_SAMPLES", 5)
    monkeypatch.setattr("mno_ext.models.datasets.CALL_POINTS", 4)
    mask = np.random.default_rng(0).random((4, 3, 11)) < 0.7
    mask[1, 2] = False
    arrays, model = draw(1, 4, shared) | {"y": None, "mask": mask}, untrained()
    if not shared:
        arrays["x"][~mask] = np.nan
    data = mno.Dataset(**arrays)
    expected = model(data.alpha[:, None], data.u, data.x, mask=data.mask)
    expected = expected.masked_fill(~data.mask[..., None], torch.nan)
    found = mno.predict(model, data)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6, equal_nan=True)
    assert model.training


def test_fresh_data_from_the_training_distribution_gets_no_warning():
    finer = np.linspace(-0.04, 1.04, 30)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        y = mno.predict(untrained(clip=50), mno.Dataset(**draw(1) | {"x": finer, "y": None}))
    assert y.shape == (100, 3, 30, 2)


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("alpha", (2, 1), 1.2e-3, "in 3 of 15 samples .sample 6 has alpha.1. = 0.0012"),
        ("u", (1, 1, 4), 20, "in 1 of 15 samples .sample 4 has u.4. = 20"),
        ("x", (3, 0), 1.5, "in 15 of 15 samples .* trained on 0 to 1"),
    ],
)
def test_inputs_outside_the_training_range_are_reported(name, place, value, message):
    arrays = draw(1, 5)
    arrays[name][place] = value
    with pytest.warns(PredictionWarning, match=f"{name} lies outside the training range {message}"):
        mno.predict(untrained(), mno.Dataset(**arrays))


def test_clipped_outputs_are_counted():
    model, data = untrained(), mno.Dataset(**draw(1, 5))
    free = mno.predict(model, data)
    model.clip = float(free.abs().quantile(0.8))
    count = int((free.abs() >= model.clip).sum())
    with pytest.warns(PredictionWarning, match=f"^{count} of 330 outputs were clipped"):
        assert torch.equal(mno.predict(model, data), free.clamp(-model.clip, model.clip))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alpha": None}, "has no alpha"),
        ({"u": np.zeros((5, 3, 8))}, "u with 8 column.*takes u with 16"),
        ({"x": np.zeros((11, 2))}, "x with 2 column"),
        ({"y": np.zeros((5, 3, 11))}, "takes y with 2 channel"),
        ({"u": np.full((5, 3, 16), 1e300)}, "sample 0 is not finite"),
    ],
)
def test_other_data_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        mno.predict(untrained(), mno.Dataset(**draw(1, 5) | change))


def test_an_enormous_output_is_refused():
    data = mno.Dataset(alpha=np.ones((9999, 2)), u=np.ones((1, 9999, 16)), x=np.ones(9999))
    with pytest.raises(ValueError, match="passes the limit"):
        mno.predict(untrained(), data)


def test_errors_match_a_loop():
    arrays, model = draw(1, 7), untrained()
    mask = np.random.default_rng(0).random((7, 3, 11)) < 0.7
    arrays["y"][~mask] = np.nan
    data = mno.Dataset(**arrays, mask=mask)
    predicted, y = mno.predict(model, data).numpy(), arrays["y"]
    report = mno.evaluate(model, data).to_dict()
    for found, channel in ((report, slice(None)), (report["channels"][1], 1)):
        parts = [(predicted[s][mask[s], channel], y[s][mask[s], channel]) for s in np.ndindex(7, 3)]
        errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in parts]
        expected = [np.mean(errors), *np.percentile(errors, [50, 95, 100])]
        assert list(found["relative_l2"].values()) == pytest.approx(expected)
        assert found["rmse"] ** 2 == pytest.approx(
            np.mean([((a - b) ** 2).mean() for a, b in parts])
        )


def test_all_zero_targets_give_valid_json():
    arrays = draw(1, 5)
    arrays["y"][0, 0] = arrays["y"][..., 1] = 0
    report = mno.evaluate(untrained(), mno.Dataset(**arrays)).to_dict()
    report = json.loads(json.dumps(report, allow_nan=False))
    assert report["zero_targets"] == 1 and report["relative_l2"]["max"] < 10
    assert report["channels"][1]["relative_l2"]["mean"] is None
    assert report["channels"][1]["rmse"] > 0


def test_a_column_that_spans_decades_is_judged_by_its_logarithm():
    model, arrays = untrained(), draw(1, 5)
    model.scaling.alpha = Affine([12, 0], [4, 1], [1e-3, -1], [1e3, 1], knee=[1e-5, 0])
    arrays["alpha"][:2, 0] = 2e3, 1e-9
    with pytest.warns(PredictionWarning, match="in 3 of 15 samples .sample 3 has alpha.0. = 1e-09"):
        mno.predict(model, mno.Dataset(**arrays))


@pytest.mark.filterwarnings("error")
def test_a_periodic_axis_has_no_outside():
    model = mno.SeparableMNO(2, 16, 1, ranks=(2, 3, 4), width=8, channels=2, periodic={0: 1.0})
    model.scaling = untrained().scaling
    y = mno.predict(model, mno.Dataset(**draw(1, 5) | {"x": [0.25, 3.25], "y": None}))
    torch.testing.assert_close(y[:, :, 0], y[:, :, 1], rtol=1e-4, atol=1e-5)
