"""A fitted rollout on other lengths, rates and starts, and in each of its uses."""

import json

import numpy as np
import pytest
import torch

import mno_ext as mno
from mno_ext.analysis import PredictionWarning
from mno_ext.analysis.prediction_files import write_predictions
from mno_ext.cli import main
from mno_ext.models.rollout import model as rollout
from rollout_cases import changed, error, fit, forced


@pytest.fixture(scope="module")
def model():
    return fit(forced(200), steps=250, coverage=0.9, history=1)


def test_a_record_ten_times_as_long_keeps_the_error_and_its_bands(model):
    found = mno.evaluate(model, forced(40, 40, seed=1))
    assert found.relative_l2["mean"] < 0.004 and found.cautions.unsupported <= 1
    assert 0.8 < found.bands["covered"] < 0.995
    assert [round(each["until"]) for each in found.horizon] == list(range(4, 44, 4))
    assert max(each["relative_l2"] for each in found.horizon) < 0.02


@pytest.mark.parametrize(("dt", "limit"), [(0.05, 0.005), (0.07, 0.005), (0.2, 0.012)])
def test_another_rate(model, dt, limit):
    assert error(model, forced(20, 8.4, seed=1, dt=dt)) < limit


@pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")
@pytest.mark.parametrize("dt", [0.1, 0.05, 0.07, 0.2])
def test_a_later_input_never_changes_an_earlier_output(model, dt):
    data = forced(4, seed=1, dt=dt)
    before = mno.predict(model, data)
    for first in (1, 2, 7, 8, 13):
        u = data.u.clone()
        u[:, 2 + first :] += 1
        after = mno.predict(model, changed(data, u=u))
        assert after[:, :first].equal(before[:, :first]) and not after.equal(before)


def test_a_record_may_start_at_any_time_and_keeps_its_own_in_a_table(model, tmp_path):
    late = forced(3, seed=1, t0=1.7e9)
    assert torch.allclose(
        mno.predict(model, late), mno.predict(model, forced(3, seed=1)), atol=1e-4
    )
    write_predictions(model, late, tmp_path / "y.csv")
    assert np.genfromtxt(tmp_path / "y.csv", delimiter=",", names=True)["t"][0] == 1.7e9


def test_a_call_takes_any_length_and_any_points_in_any_blocks(model, monkeypatch):
    data, fine = forced(3, 12, seed=1), forced(3, 12, seed=1, dt=0.025)
    chosen = torch.randint(fine.points, (3, 50), generator=torch.Generator().manual_seed(0))
    y = model(data.alpha, data.u, fine.x[chosen])
    assert (y - fine.y.take_along_dim(chosen[..., None], 1)).abs().max() < 0.02
    monkeypatch.setattr(rollout, "BLOCK_VALUES", 100)
    assert torch.allclose(model(data.alpha, data.u, fine.x[chosen]), y, atol=1e-5)
    assert torch.allclose(model(data.alpha, data.u, data.x)[:, 0], data.u[:, :2], atol=1e-6)


def test_steps_without_gradients_agree_with_those_in_torch(model, monkeypatch):
    data = forced(3, seed=1, dt=0.05)
    quick = mno.predict_band(model, data)
    monkeypatch.setattr(rollout.quick, "MOST_RECORDS", 0)
    for found, wanted in zip(quick, mno.predict_band(model, data), strict=True):
        assert torch.allclose(found, wanted, atol=1e-3) and not found.equal(wanted)


def test_times_outside_the_record_are_refused(model):
    data = forced(2, seed=1)
    with pytest.raises(ValueError, match=r"t = 8, but u holds 41 samples .* ends at t = 4"):
        model(data.alpha, data.u, 2 * data.x)
    with pytest.raises(ValueError, match="records start at t = 0"):
        model(data.alpha, data.u, data.x - 1)
    with pytest.raises(ValueError, match="needs its inputs for all that time"):
        mno.predict(model, changed(data, x=2 * data.x))


def test_plain_arrays_are_at_the_outputs_times_or_refused_if_those_do_not_fit(model):
    fast = forced(5, seed=1, dt=0.05)
    assert error(model, changed(fast, schema=None)) < 0.005
    with pytest.raises(ValueError, match="but not their times"):
        mno.predict(model, mno.Dataset(alpha=fast.alpha, u=fast.u, x=fast.x[::2]))


def test_it_says_when_and_why_a_rollout_leaves_what_it_knows(model):
    data = forced(3, 20, seed=1)
    u, t = data.u.clone(), data.x[:, 0]
    u[1, 2:] = 2.5 * torch.sin(data.alpha[1].sqrt() * t)  # a usual size, but at resonance
    u[2, 2:] += 0.5 * (-1) ** torch.arange(len(t))
    with pytest.warns(PredictionWarning) as caught:
        band = mno.predict_band(model, changed(data, u=u))
    assert band.high.isinf().flatten(1).all(1).tolist() == [False, True, True]
    assert "leaves the states that were trained on in" in str(caught[0].message)
    assert "sample 2 has the" in str(caught[0].message)


def test_detail_that_the_models_rate_would_alias_is_unsupported(model):
    data = forced(2, seed=1, dt=0.05)
    u = data.u.clone()
    u[1, 2:] += 0.3 * torch.cos(2 * torch.pi * 10.2 * data.x[:, 0])
    assert mno.unsupported(model, changed(data, u=u)).tolist() == [False, True]


def test_derivatives_and_gradients(model):
    data = forced(3, seed=1)
    slopes = model.derivative(data.alpha, data.u, data.x[3:], 1)
    assert (slopes[..., 0] - data.y[:, 3:, 1]).abs().max() < 0.03
    u = data.u.clone().requires_grad_()
    model(data.alpha, u, data.x[10:11]).sum().backward()
    assert u.grad[:, :13].all() and not u.grad[:, 13:].any()


def test_inversion_from_a_longer_record(model):
    data = forced(1, 8, seed=3)
    found = mno.invert(model, data.u, data.x[::4], data.y[:, ::4], 0.01)
    assert found.low < data.alpha[0] < found.high and found.high - found.low < 0.05


def test_the_file_holds_it_all(model, tmp_path):
    mno.save(model, tmp_path / "model.safetensors")
    loaded, data = mno.load(tmp_path / "model.safetensors"), forced(3, 6, seed=1, dt=0.05)
    assert all(map(torch.equal, mno.predict_band(loaded, data), mno.predict_band(model, data)))
    assert mno.evaluate(loaded, forced(200)).trained_on.sum() > 150


def test_logs_of_unequal_length_from_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for run in range(13):
        data = forced(1, 12 if run == 12 else 3 + run / 5, seed=run, start=False, t0=100.0 * run)
        table = np.c_[data.x, data.alpha.expand(data.points, 1), data.u[0], data.y[0]]
        np.savetxt(f"run{run}.csv", table, delimiter=",", header="t,k,force,x,v", comments="")
    roles = ["--alpha", "k[0]", "--u", "force[t]", "--x", "t[t]", "--y", "x[t]", "v[t]"]
    assert not main(["convert", *(f"run{k}.csv" for k in range(12)), *roles, "--out", "data.npz"])
    options = ["--time", "t", "--history", "1", "--steps", "170"]
    assert not main(["train", "data.npz", *options, "--out", "run"])
    assert "By time since the start" in capsys.readouterr().out
    assert "Error against the horizon" in (tmp_path / "run" / "report.html").read_text()
    assert not main(["evaluate", "run", "run12.csv", "--json"])
    assert json.loads(capsys.readouterr().out)["relative_l2"]["mean"] < 0.05
    np.savetxt("new.csv", table[:, :3], delimiter=",", header="t,k,force", comments="")
    assert not main(["predict", "run", "new.csv", "--out", "y.csv"])
    found = np.genfromtxt("y.csv", delimiter=",", names=True)
    assert np.allclose(found["t"], table[:, 0]) and abs(found["x"] - table[:, 3]).max() < 0.1
