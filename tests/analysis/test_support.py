"""Unsupported predictions of fitted models are marked, counted and left without a band."""

import copy
import json
import warnings
from pathlib import Path

import h5py
import numpy as np
import pandas
import pytest
import torch

import mno_ext as mno
from mno_ext.analysis import PredictionWarning
from mno_ext.models.support import record
from run_cases import TINY
from support_cases import LINE, MODES, knowing, marked
from surrogate_cases import run

pytestmark = pytest.mark.filterwarnings("ignore::mno_ext.training.FitWarning")


def heat(tasks, seed, low=0.1, high=1.0, inputs=5, size=1.0):
    rng = np.random.default_rng(seed)
    alpha, c = rng.uniform(low, high, (tasks, 2)), size * rng.uniform(-1, 1, (tasks, inputs, 4))
    rates = 0.2 * alpha[:, None, :1] * np.arange(1, 5) ** 2 + alpha[:, None, 1:]
    return {"alpha": alpha, "u": c @ MODES[:4], "x": LINE, "y": c * np.exp(-rates) @ MODES[:4]}


@pytest.fixture(scope="module")
def model():
    return mno.fit(mno.Dataset(**heat(100, 0)), steps=20, coverage=0.9, clip=5.0, **TINY)


@pytest.fixture
def mixed():
    """Fresh samples, of which the last input of each task has a new shape."""
    arrays = heat(8, 1)
    arrays["u"][:, -1] += 0.5 * MODES[4]
    return arrays


EXPECTED = np.broadcast_to(np.arange(5) == 4, (8, 5))


def test_no_band_covers_a_new_shape(model, mixed):
    mask = np.broadcast_to(LINE < 0.9, (8, 5, 48))
    data = mno.Dataset(**mixed, mask=mask)
    with pytest.warns(PredictionWarning, match="u has a new shape in 8 of 40 samples .sample 4 "):
        y, low, high = mno.predict_band(model, data)
    assert (mno.unsupported(model, data).numpy() == EXPECTED).all() and data.y is not None
    unbounded = EXPECTED[..., None] & mask
    assert ((low == -np.inf).numpy() == unbounded).all() and y[..., 0].isfinite().all()
    assert ((high == np.inf).numpy() == unbounded).all() and low[..., -1].isnan().all()


def test_coverage_is_that_of_the_supported_samples(model, mixed):
    data, numbers = mno.Dataset(**mixed), torch.arange(40).view(8, 5)
    with pytest.warns(PredictionWarning):
        whole, none = mno.evaluate(model, data), mno.evaluate(model, data, numbers[:, 4])
    supported = mno.evaluate(model, data, numbers[:, :4].flatten())
    assert whole.bands == pytest.approx(supported.bands) and none.bands is None
    assert whole.unsupported.tolist() == EXPECTED.flatten().tolist()


def test_the_commands_mark_and_count(model, mixed, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    mno.save(model, "model")
    np.savez("test.npz", **mixed)
    for name in ("y.npz", "y.h5", "y.csv"):
        assert run("predict", "model", "test.npz", "--out", name) == 0
        assert "8 of 40 samples are unsupported" in capsys.readouterr().out
    with h5py.File("y.h5") as file:
        for arrays in (file, np.load("y.npz")):
            assert np.array_equal(arrays["unsupported"], EXPECTED)
            assert arrays["unsupported"].dtype == bool
            assert np.array_equal(np.isinf(arrays["low"]).all(-1), EXPECTED)
    table = pandas.read_csv("y.csv")
    assert np.array_equal(table["unsupported"], EXPECTED.repeat(48))
    assert np.array_equal(table["y_high"] == np.inf, table["unsupported"])
    assert run("evaluate", "model", "test.npz", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["unsupported"], report["outside_training_range"]) == (8, {"u": 8})
    assert run("evaluate", "model", "test.npz") == 0
    assert "u has a new shape in 8 of 40" in capsys.readouterr().out


def test_between_snapshots():
    def snapshots(times, seed):
        alpha = np.random.default_rng(seed).uniform(1, 2, (40, 1))
        x = np.stack(np.meshgrid(times, LINE, indexing="ij"), -1).reshape(-1, 2)
        schema = mno.Schema(x=["t [s]", "x"])
        return mno.Dataset(alpha=alpha, x=x, y=np.exp(-alpha * x[:, 0]), schema=schema)

    model = mno.fit(snapshots([0, 0.05, 0.1, 1], 0), steps=1, **TINY)
    with pytest.warns(
        PredictionWarning, match=r"t \[s\] = 0.3, trained on nothing between 0.1 and"
    ):
        report = mno.evaluate(model, snapshots([0.3, 0.5], 1)).to_dict()
    assert (report["unsupported"], report["outside_training_range"]) == (40, {"x": 40})


def test_a_residual_gives_no_support():
    few, many = mno.Dataset(**heat(20, 0, size=0.3)), mno.Dataset(**heat(100, 1))
    physics = mno.Physics(lambda model, *batch: model(*batch), many)
    models = [mno.fit(few, steps=1, physics=each, **TINY) for each in (None, physics)]
    alone, helped = (mno.unsupported(each, mno.Dataset(**heat(30, 2))) for each in models)
    assert torch.equal(alone, helped) and helped.double().mean() > 0.75


def test_a_label_that_only_validation_had():
    alpha = np.c_[np.linspace(1, 2, 40), np.ones(40), np.zeros(40)]
    schema = mno.Schema(alpha=["load", mno.Quantity("metal", labels=["steel", "tin"])])
    arrays = {"alpha": alpha, "x": LINE, "y": alpha[:, :1] * LINE, "schema": schema}
    held = int(mno.data.split_data(mno.Dataset(**arrays)).validation[0])
    alpha[held, 1:] = 0, 1
    data = mno.Dataset(**arrays)
    assert mno.unsupported(mno.fit(data, steps=1, **TINY), data).nonzero().tolist() == [[held]]


def test_adapting_supports_old_and_new_tasks_but_not_the_gap(model, tmp_path):
    new = mno.Dataset(**heat(10, 2, 2, 3, inputs=10))
    mno.save(mno.fit(new, copy.deepcopy(model), steps=1, progress=False), tmp_path / "model")
    adapted = mno.load(tmp_path / "model")
    assert marked(adapted, **heat(50, 3)) <= 0.02 and marked(adapted, **heat(50, 4, 2, 3)) <= 0.02
    assert marked(adapted, **heat(50, 5, 1.3, 1.7)) >= 0.9
    alpha, _, _ = adapted.support.examples(100, torch.Generator().manual_seed(0))
    assert 10 < (alpha[:, 0] > 2).sum() < 50


def test_examples_are_real_samples(model):
    arrays = heat(100, 0)
    alpha, u, x = model.support.examples(200, torch.Generator().manual_seed(0))
    rows = np.c_[arrays["alpha"].repeat(5, 0), arrays["u"].reshape(500, -1)]
    distances, found = torch.cdist(torch.cat([alpha, u], 1), torch.from_numpy(rows)).min(1)
    assert distances.max() < 1e-5 and len(found.unique()) == 200
    assert np.array_equal(x[:, 0], LINE) and len(model.support.examples(2000)[0]) == 2000


def test_the_file_stays_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "MAX_REGIONS", 3)
    rng = np.random.default_rng(0)
    sets = [
        {"alpha": rng.random((3000, 1)) + start, "u": rng.normal(size=(3000, 600)).cumsum(1)}
        for start in (0, 5, 5, 10)
    ]
    model = knowing(sets[0])
    for arrays in sets[1:]:
        mno.set_support(model, mno.Dataset(**arrays, x=[0, 0.5, 1]), add=True)
    mno.save(model, tmp_path / "model")
    assert len(model.support.regions) == 3 and (tmp_path / "model").stat().st_size < 2e6
    assert all(marked(model, **arrays) < 0.02 for arrays in sets)


def test_a_wrapper_is_supported_where_all_its_members_are(model, tmp_path):
    other = mno.fit(mno.Dataset(**heat(100, 1, 0.6, 1.5)), steps=1, **TINY)
    mno.save(mno.Mean([model, other]), tmp_path / "mean")
    mean = mno.load(tmp_path / "mean")
    tests = [heat(10, 2, low, low + 0.2) for low in (0.1, 0.7, 1.3)]
    assert [marked(mean, **each) for each in tests] == [1, 0, 1]
    assert mean.support.examples(3)[0].shape == (3, 2)


def test_a_version_1_model_is_judged_by_its_ranges_and_keeps_them():
    folder = Path(__file__).parents[1] / "released" / "0.1.0"
    model, data = mno.load(folder / "model.safetensors"), mno.load_data(folder / "data.npz")

    def moved(widths):
        alpha = data.alpha + widths * (data.alpha.amax(0) - data.alpha.amin(0))
        return mno.Dataset(alpha=alpha, u=data.u, x=data.x, y=data.y)

    assert model.support is None and mno.unsupported(model, moved(3)).all()
    assert mno.evaluate(model, data).trained_tasks == len(data)
    mno.fit(moved(8), model, steps=1, progress=False)
    shares = [float(mno.unsupported(model, moved(by)).double().mean()) for by in (0, 4, 8)]
    assert shares == [0, 1, 0]
    with pytest.raises(ValueError, match="were used to train"):
        mno.training.seen.refuse_seen(model, data, torch.arange(len(data)))


def test_inversion_does_not_warn_of_a_noisy_input(model):
    arrays = heat(1, 7)
    u = arrays["u"][0] + 0.1 * np.random.default_rng(0).normal(size=(5, 48))
    assert marked(model, alpha=arrays["alpha"], u=u[None], x=LINE) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", PredictionWarning)
        mno.invert(model, u, LINE[:, None], arrays["y"][0], noise=0.1, starts=1)


@pytest.mark.parametrize("name", ["u.cloud.mean", "alpha.features.numbers", "kept.inputs"])
def test_a_damaged_support_is_refused(model, name, tmp_path):
    from safetensors import safe_open
    from safetensors.torch import load_file, save_file

    mno.save(model, path := tmp_path / "model")
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors, name = load_file(path), f"support.regions.0.{name}"
    save_file(tensors | {name: tensors[name][..., 1:].clone()}, tmp_path / "cut", metadata)
    with pytest.raises(ValueError, match="cannot load the model"):
        mno.load(tmp_path / "cut")
