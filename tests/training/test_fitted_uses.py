"""What `fit` and the commands add for later use: statistics, bands, periods and adapting."""

import copy
import json

import numpy as np
import pytest
import torch

import mno_ext as mno
from mno_ext.cli import main
from mno_ext.models.records import fingerprint
from mno_ext.training import fit_with_history
from run_cases import TINY, decay, error

pytestmark = pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")


@pytest.fixture(scope="module")
def fitted():
    return fit_with_history(mno.Dataset(**decay(120)), steps=150, coverage=0.9, **TINY)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, any_model_will_do):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    return run


def test_bands_come_from_tasks_that_chose_no_weights(fitted):
    model, history = fitted
    assert model.statistics.weights == model.bands.weights == fingerprint(model)
    used = torch.cat([history.split.train, history.split.validation]) // 4
    assert len(used.unique()) == 120 - model.bands.count == 91
    assert 0.85 < mno.evaluate(model, mno.Dataset(**decay(300, seed=1))).bands["covered"] < 0.98
    with pytest.raises(ValueError, match="too few tasks"):
        mno.fit(mno.Dataset(**decay()), seconds=1000, coverage=0.9)


def test_adapting_beats_both_the_saved_model_and_a_new_one(fitted):
    arrays = decay(2, 40, seed=2, low=2.5, high=3)
    few = mno.Dataset(**arrays | {name: arrays[name][:, :3] for name in ("u", "y")})
    adapted = mno.fit(few, copy.deepcopy(fitted[0]), steps=60, progress=False)
    rivals = [error(model, arrays) for model in (fitted[0], mno.fit(few, steps=60, **TINY))]
    assert error(adapted, arrays) < min(rivals) / 1.5
    assert adapted.bands is None and not mno.evaluate(adapted, few).cautions.outside
    assert torch.isin(fitted[0].seen.units, adapted.seen.units).all()


def test_refitting_never_ends_worse_nor_calibrates_on_seen_tasks(fitted):
    data, model = mno.Dataset(**decay(120)), copy.deepcopy(fitted[0])
    _, history = fit_with_history(data, model, steps=2, learning_rate=0.02, progress=False)
    assert history.best.step == 0 and torch.equal(model.theta, fitted[0].theta)
    with pytest.raises(ValueError, match="were used to train"):
        mno.fit(data, model, seconds=1000, seed=1, coverage=0.9)


def test_bands_in_predict_and_evaluate(fitted, run):
    mno.save(fitted[0], "model")
    arrays = decay(seed=3)
    mask = np.arange(12) < np.arange(120).reshape(30, 4, 1) % 13
    np.savez("test.npz", **arrays, mask=mask)
    run("predict model test.npz --out y.npz")
    y, low, high = (np.load("y.npz")[name] for name in ("y", "low", "high"))
    np.testing.assert_allclose(high - y, y - low)
    assert (np.isnan(high) == ~mask).all() and np.nanstd(high - y) > 0
    inside, counts = ((low <= arrays["y"]) & (arrays["y"] <= high) & mask).sum(-1), mask.sum(-1)
    covered = pytest.approx((inside[counts > 0] / counts[counts > 0]).mean())
    report = json.loads(run("evaluate model test.npz --json").out)
    assert report["bands"] == {"coverage": 0.9, "covered": covered}
    assert "The 90% bands cover" in run("evaluate model test.npz").out


def test_train_with_a_period_and_bands_then_from_that_model(run):
    np.savez("data.npz", **decay(60))
    train = "train data.npz --steps 3 --no-report --out"
    assert "90% bands" in run(f"{train} first --periodic 0=2.5 --coverage 0.9").out
    run(f"{train} second --start first")
    first, second = (mno.load(f"{name}/model.safetensors") for name in ("first", "second"))
    assert first.bands.coverage == 0.9 and second.bands is None
    ends = second(torch.ones(1), torch.ones(1), torch.tensor([[0.3], [2.8]]))
    torch.testing.assert_close(ends[0], ends[1])
    assert "--clip cannot go with --start" in run(f"{train} third --start first --clip 2", 1).err
    assert "periodic" in run(f"{train} third --periodic 1=2", 1).err


@pytest.mark.parametrize("own_points", [False, True])
@pytest.mark.parametrize("name", ["separable", "mno", "deeponet", "mionet"])
def test_grouped_data_with_no_u_and_several_samples_a_task(name, own_points):
    rng = np.random.default_rng(0)
    alpha, x = rng.uniform(1, 2, (20, 1)), rng.random((20, 3, 9, 1) if own_points else (9, 1))
    y = np.broadcast_to(np.exp(-alpha[..., None] * x[..., 0]), (20, 3, 9)).copy()
    data = mno.Dataset(alpha=alpha, x=x, y=y)
    model = mno.fit(data, name, steps=60, width=16, depth=2, progress=False)
    assert mno.evaluate(model, data).relative_l2["mean"] < 0.1


def test_fit_remembers_the_grid():
    arrays = decay()
    arrays["u"] = arrays["u"] * np.arange(6)
    model = mno.fit(mno.Dataset(**arrays, u_shape=(2, 3)), steps=1, **TINY)
    with pytest.raises(ValueError, match=r"grid of \(3, 2\)"):
        mno.predict(model, mno.Dataset(**arrays, u_shape=(3, 2)))
