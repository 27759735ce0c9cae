"""What only Python can ask of a model on the device."""

import copy

import pytest
import torch

import mno_ext as mno
from field_cases import heat
from own_models import Blend, Modulated

QUICK = {"steps": 3, "progress": False}


def arguments(data, device):
    rows = data.take(torch.arange(2))
    return [each.to(device) for each in (rows.alpha, rows.u, rows.x[1:4] + 0.01)]


@pytest.mark.parametrize("name", ["separable", "spectral", "modal", "kernel"])
def test_derivatives_between_the_nodes(name, gpu):
    data = heat(24, 16)
    model = mno.fit(data, name, **QUICK)
    wanted = model.derivative(*arguments(data, "cpu"), order=1)
    with gpu():
        placed = copy.deepcopy(model).cuda()
        found = placed.derivative(*arguments(data, "cuda"), order=1)
        torch.testing.assert_close(found.cpu(), wanted, rtol=1e-3, atol=1e-3)


def test_your_own_model_loss_and_callback(gpu):
    data, seen = heat(24, 16), []
    with gpu():
        model = Blend([Modulated(1, 16, 1), mno.SeparableMNO(1, 16, 1, (2, 3, 4), 8, 1)]).cuda()
        mno.fit(
            *(data, model),
            loss=lambda predicted, target: (predicted - target).abs().mean(),
            callback=lambda model, _: seen.append(model._like().is_cuda),
            **QUICK,
        )
    assert seen and all(seen)


def test_bounds_and_later_calibration(gpu):
    with gpu():
        bounds = mno.theory.Bounds(theta=0.01)
        model = mno.fit(heat(24, 16), bounds=bounds, device="cuda", **QUICK)
        assert model.theta.abs().max() <= 0.0101
        mno.calibrate(model, heat(48, 16, seed=3), 0.7)
        band = mno.predict_band(model, heat(8, 16, seed=7))
        assert (band.low < band.high).all()


def test_data_that_stays_on_disk(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("mno_ext.data.stream.BUFFER_VALUES", 400)
    mno.save_data(heat(48, 16), tmp_path / "data.h5")
    with gpu():
        data = mno.load_data(tmp_path / "data.h5", in_memory=False)
        _, history = mno.training.fit_with_history(data, "separable", device="cuda", **QUICK)
    assert history.settings["streamed"]


def test_autocast_does_not_reach_into_a_fit(gpu):
    data, seen = heat(24, 16), []

    def note(model, _):
        seen.append(mno.ops.choice.precision(model._like().device))

    with gpu(), torch.autocast("cuda", torch.bfloat16):
        mno.fit(data, "spectral", device="cuda", callback=note, **QUICK)
        assert torch.is_autocast_enabled("cuda")
    assert set(seen) == {"float32"}
