import copy
import math

import pytest
import torch

import mno_ext as mno
from mno_ext.analysis import predict_band
from mno_ext.data import split_data
from mno_ext.training import calibration
from mno_ext.training.calibration import calibrate, reserve
from surrogate_cases import build, trained, waves

pytestmark = pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")


def covered(model, data):
    band = predict_band(model, data)
    return (band.low <= data.y) & (data.y <= band.high)


def test_coverage_on_new_tasks_over_several_splits():
    shares = []
    for seed in range(6):
        data = waves(100, seed)
        split, samples = reserve(data, split_data(data, seed), 0.9, seed)
        rest = data.take(torch.cat([split.train, split.validation]))
        small = {"ranks": (4, 4, 8), "width": 16, "depth": 2}
        model = mno.fit(mno.Dataset(**rest._asdict()), steps=60, progress=False, **small)
        assert calibrate(model, data, 0.9, samples).count == 29
        shares.append(covered(model, waves(200, 100 + seed)).double().mean())
    assert 0.87 <= sum(shares) / len(shares) <= 0.95


def test_tasks_whose_points_err_alike_give_the_split_conformal_quantile():
    model, errors = build(), torch.randperm(29)[:, None] + 1
    alpha, u, x = torch.randn(29, 3), torch.randn(29, 5), torch.rand(7, 2)
    data = mno.Dataset(alpha=alpha, u=u, x=x, y=model(alpha, u, x).detach() + errors)
    assert float(calibrate(model, data).half_width) == pytest.approx(0.9 * 30, abs=1e-3)


@pytest.mark.parametrize("scores", [1 << 20, 8000])
def test_channels_masks_and_tasks_of_unequal_size(scores, monkeypatch):
    monkeypatch.setattr(calibration, "MAX_SCORES", scores)
    model = build(channels=2)
    alpha = torch.randn(99, 3)[torch.arange(300).clamp(max=98)]
    u, x, mask = torch.randn(300, 5), torch.rand(60, 2), torch.rand(300, 60) < 0.5
    errors = torch.rand(300, 60, 2) * torch.tensor([1, 100])
    errors[98:] = 0  # one task with most of the samples must not narrow the bands
    y = (model(alpha, u, x).detach() + errors).masked_fill(~mask[..., None], math.nan)
    data = mno.Dataset(alpha=alpha, u=u, x=x, y=y, mask=mask)
    assert calibrate(model, data).half_width.tolist() == pytest.approx([0.908, 90.8], rel=0.025)
    band = predict_band(model, data)
    assert band.high[~mask].isnan().all() and (band.high > band.low)[mask].all()


def test_reserved_tasks_and_their_inputs_are_new():
    whole = waves(90, seed=0, inputs=20)
    data = mno.Dataset(alpha=whole.alpha, u=whole.u[:1], x=whole.x, y=whole.y)
    split, samples = reserve(data, split_data(data), 0.9)
    tasks, inputs = data.task_ids(), data.input_ids()
    assert len(tasks[samples].unique()) == 29
    assert not torch.isin(tasks[samples], tasks[torch.cat([split.train, split.validation])]).any()
    assert not torch.isin(inputs[samples], inputs[split.train]).any()


def test_with_no_alpha_the_inputs_calibrate():
    model, u, x = mno.MIONet(None, 2, 1, width=4, clip=1.0), torch.randn(60, 2), torch.rand(9, 1)
    data = mno.Dataset(u=u, x=x, y=torch.full((60, 9), 3.0))
    assert calibrate(model, data, 0.9, reserve(data, split_data(data), 0.9)[1]).count == 20
    band = predict_band(model, data)
    assert (band.low == -1).all() and (band.high == 1).all()


def test_too_few_tasks_and_seen_tasks_are_refused():
    model, data = copy.deepcopy(trained()), waves(18, seed=3)
    with pytest.raises(ValueError, match=r"too few tasks.*there are 18, and 19 are needed"):
        calibrate(model, data)
    with pytest.raises(ValueError, match=r"too few tasks.*57 in all, and the data has 18"):
        reserve(data, split_data(data), 0.9)
    with pytest.raises(ValueError, match="used to train or validate"):
        calibrate(model, waves(150, seed=0))
    with pytest.raises(ValueError, match="between 0 and 1"):
        calibrate(model, data, 90)
    with pytest.raises(ValueError, match="has no bands"):
        predict_band(model, data)
    assert calibrate(model, data, 0.8).count == 18


def test_bands_are_saved_and_die_with_their_weights(tmp_path):
    model, data = copy.deepcopy(trained()), waves(30, seed=3)
    calibrate(model, data)
    mno.save(model, tmp_path / "model.safetensors")
    loaded = mno.load(tmp_path / "model.safetensors")
    assert torch.equal(predict_band(loaded, data).low, predict_band(model, data).low)
    assert loaded.pruned(0.5).bands is None and covered(loaded.double(), data).any()
    loaded.theta.data[0, 0, 0] += 0.1
    with pytest.raises(ValueError, match="weights have changed"):
        predict_band(loaded, data)
