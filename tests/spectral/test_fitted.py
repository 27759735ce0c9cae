"""A fitted spectral model in each use of a surrogate, and its choice by `auto`."""

import signal

import numpy as np
import pytest
import torch

import mno_ext as mno
from field_cases import diffused, error, heat, points, rough
from mno_ext.training import Interrupted, fit_with_history

QUICK = {"progress": False, "depth": 3}


@pytest.fixture(scope="module")
def model():
    return mno.fit(heat(), "spectral", steps=250, coverage=0.9, **QUICK)


def test_it_learns_a_rough_input_and_its_bands_cover(model):
    new = heat(200, seed=5)
    assert model.periodic == {0: pytest.approx(1.0)} and error(model, new) < 0.003
    low, high = mno.predict_band(model, new)[-2:]
    assert 0.8 < ((low <= new.y) & (new.y <= high)).double().mean() < 0.99


def test_it_answers_at_another_resolution(model):
    new = heat(8, seed=5)
    u, y = (np.fft.irfft(np.fft.rfft(each), 128) * 2 for each in (new.u, new.y))
    fine = mno.Dataset(alpha=new.alpha, u=u, x=points(np.arange(128) / 128), y=y, u_shape=(128,))
    assert error(model, fine) < 0.005


def test_its_derivative_is_that_of_the_solution(model):
    new = heat(8, seed=5)
    true = np.fft.irfft(np.fft.rfft(new.y) * 2j * np.pi * np.arange(33))
    found = model.derivative(new.alpha, new.u, new.x, 1).detach().numpy()
    assert np.linalg.norm(found - true) < 0.08 * np.linalg.norm(true)


def test_it_inverts(model):
    new = heat(4, seed=5)
    found = mno.invert(model, new.u, new.x, new.y, noise=0.01)
    assert float(found.alpha[0]) == pytest.approx(float(new.alpha[0]), rel=0.05)


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_frames_on_a_bounded_grid_are_saved_and_exported(suffix, tmp_path):
    if suffix == ".onnx":
        pytest.importorskip("onnxruntime", minversion="1.32")
    u = rough(40, (8, 20))[:, :, :9]
    y = np.stack([np.stack([u * t, u + t], -1) for t in (1, 2, 4)], 1).reshape(40, -1, 2)
    x = points([1, 2, 4], np.arange(8), np.arange(9))
    data = mno.Dataset(u=u.reshape(40, -1), x=x, y=y, u_shape=(8, 9))
    model = mno.fit(data, "spectral", steps=3, progress=False, depth=2)
    mno.save(model, tmp_path / "model")
    loaded = mno.load(tmp_path / "model")
    assert loaded(None, data.u, data.x).equal(model(None, data.u, data.x))
    assert mno.export(loaded, tmp_path / f"model{suffix}").error < 1e-4


def test_it_learns_masked_frames_and_answers_between_them():
    times = np.linspace(0.5, 1, 6)
    mask = np.random.default_rng(0).random((400, 6 * 32)) < 0.7
    full = heat(n=32, times=times)
    data = heat(n=32, times=times, mask=mask, y=np.where(mask, full.y, np.nan))
    model = mno.fit(data, "spectral", steps=200, **QUICK)
    new = heat(8, n=32, seed=5, times=np.array([0.55, 0.83]))
    found = model(new.alpha, new.u, new.x).detach()
    assert (found - new.y).norm() < 0.03 * new.y.norm()


def test_it_learns_from_data_that_stays_on_disk(tmp_path, monkeypatch):
    mno.save_data(heat(), tmp_path / "data.h5")
    monkeypatch.setattr("mno_ext.data.stream.BUFFER_VALUES", 1 << 14)
    data = mno.load_data(tmp_path / "data.h5", in_memory=False)
    model, history = fit_with_history(data, "spectral", steps=120, **QUICK)
    assert history.settings["streamed"] and error(model, heat(40, seed=5)) < 0.06


def test_auto_takes_it_for_rough_inputs_repeats_and_resumes(tmp_path):
    data, options = heat(600), {"steps": 400, "progress": False}
    model, history = fit_with_history(data, callback=lambda _, r: r.step >= 90, **options)
    assert isinstance(model, mno.SpectralMNO)
    assert "Chose the spectral network: after 50 steps" in history.settings["choice"][-1]

    def interrupt(_, record):
        signal.raise_signal(signal.SIGTERM)

    options["checkpoint"] = tmp_path / "checkpoint"
    with pytest.raises(Interrupted):
        mno.fit(data, callback=interrupt, **options)
    again, later = fit_with_history(
        data, callback=lambda _, r: r.step >= 90, resume=True, **options
    )
    assert later.settings["choice"] == history.settings["choice"]
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("option", [{"width": 8}, {"ranks": (2, 2, 2)}, {"density": 0.5}])
def test_an_option_of_the_separable_model_selects_it(option):
    assert isinstance(mno.fit(heat(), steps=2, progress=False, **option), mno.SeparableMNO)


def test_adapting_keeps_the_old_tasks(model, tmp_path):
    mno.save(model, tmp_path / "model")
    new = heat(80, seed=7)
    alpha = new.alpha.numpy() + 0.005
    new = heat(80, seed=7, alpha=alpha, y=diffused(new.u.numpy(), alpha))
    adapted = mno.fit(new, mno.load(tmp_path / "model"), steps=100, progress=False)
    assert error(adapted, new) < 0.04 and error(adapted, heat(40, seed=5)) < 0.04


def test_it_is_tame_beside_a_hole_and_marked_beyond_an_end():
    u, x = rough(40, (64,))[:, :32], np.arange(32.0)
    mask = (x < 12) | (x > 17)
    model = mno.fit(mno.Dataset(u=u, x=x, y=u.cumsum(1), mask=mask), "spectral", steps=2, **QUICK)
    at = torch.tensor([0, 1, -0.5, 11, 13, 16, 18]).double()[:, None]
    first, second, outside, edge, hidden, other, far = model(None, torch.tensor(u), at).T
    torch.testing.assert_close(outside, 1.5 * first - 0.5 * second, atol=1e-4, rtol=1e-4)
    assert hidden.allclose(edge, atol=1e-4) and other.allclose(far, atol=1e-4)
    marked = [mno.unsupported(model, mno.Dataset(u=u, x=[end])).all() for end in (-0.5, -0.9)]
    assert marked == [False, True]
    with pytest.raises(ValueError, match="not for the spectral model"):
        mno.fit(heat(16), "spectral", steps=1, density=0.5)


def test_only_true_symmetries_are_averaged_over(tmp_path):
    u = rough(200, (8, 8))
    y = np.roll(u, 1, 1) + np.roll(u, -1, 1) + np.roll(u, 1, 2)  # even along the first axis only
    grid = points(np.arange(8), np.arange(8))
    data = mno.Dataset(u=u.reshape(200, -1), x=grid, y=np.tanh(y).reshape(200, -1))
    model = mno.fit(data, "spectral", steps=80, **QUICK)
    assert model.symmetries == ((-1, 2),)
    mno.save(model, tmp_path / "model")
    loaded, mirrored = mno.load(tmp_path / "model"), data.u.view(-1, 8, 8).flip(1).flatten(1)
    found = loaded(None, mirrored, data.x).view(-1, 8, 8).flip(1).flatten(1)
    torch.testing.assert_close(found, model(None, data.u, data.x), atol=1e-5, rtol=1e-5)
    assert mno.fit(data, "spectral", steps=2, symmetries=(), **QUICK).symmetries is None
