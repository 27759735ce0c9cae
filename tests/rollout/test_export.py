"""A rollout as a program. Tracing is slow, so most cases run the traceable module as it is."""

import zipfile

import numpy as np
import pytest
import torch

import mno_ext as mno
from mno_ext.analysis.export_module import Standalone, find_ports
from mno_ext.cli import main
from mno_ext.models.examples import example_records
from mno_ext.models.rollout import traced
from rollout_cases import changed, drifting, fit, forced

pytestmark = pytest.mark.filterwarnings("ignore::mno_ext.training.FitWarning")


def windy(count, seconds, seed=0):
    """Two signals with a number between them, and several samples in a step."""
    data = forced(count, seconds, seed, dt=0.01)
    times = data.x[:, 0].numpy()
    force, wind = (mno.Quantity(name, sensors={"t": times}) for name in ("force", "wind"))
    u = torch.cat([data.u[:, :1], data.u[:, 2:], data.u[:, 1:2], data.u[:, 2:].roll(1, 0)], 1)
    schema = mno.Schema(alpha="k", u=["x0", force, "v0", wind], x="t", y=["x", "v"])
    return changed(data, u=u, schema=schema)


def on_ring(count, frames, seed=0):
    data = drifting(count, frames, seed, modes=2, places=np.random.default_rng(0).random(40))
    x = torch.cat([(6.283 * data.x[:, :1]).cos(), (6.283 * data.x[:, :1]).sin(), data.x[:, 1:]], 1)
    schema = mno.Schema(alpha="c", u=mno.Quantity("w0", shape=40), x=["a", "b", "t"], y="w")
    return changed(data, x=x, schema=schema)


def arguments(data, share=1.0):
    """With the times drawn so far towards the first, which puts them between steps."""
    x, first = data.x.float().clone(), data.x[:, -1].min()
    x[:, -1] = first + share * (x[:, -1] - first)
    return data.alpha.float(), data.u.float(), x


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


@pytest.fixture(scope="module")
def model():
    model = fit(windy(20, 2), steps=3, history=2, width=8, depth=1)
    assert model.timing.samples > 1
    return model.requires_grad_(False)


@pytest.mark.parametrize("kind", ["grid", "patterns", "network"])
def test_the_traceable_module_is_the_model(kind, monkeypatch):
    monkeypatch.setattr(traced, "PIECE", 100)
    if kind == "grid":
        model = fit(drifting(12, first=1), steps=2, width=8, depth=1, history=2)
        data = drifting(2, 12, seed=1, first=1, places=np.linspace(0.01, 1.3, 32))
        assert model.timing.lead and isinstance(model.step, mno.SpectralMNO)
    elif kind == "patterns":
        model, data = fit(on_ring(30, 8), steps=2, history=1), on_ring(2, 10, seed=1)
        assert model.state.basis is not None
    else:
        model = fit(forced(20, 2), "separable", steps=2, history=3, width=8, ranks=(2, 4, 4))
        data = forced(2, 3, seed=1)
    module = Standalone(model.requires_grad_(False))
    alpha, u, x = arguments(data)
    for points in (x, x[:1], torch.stack([x, arguments(data, 0.93)[2].flip(0)])):
        assert_close(module(alpha, u, points), model(alpha, u, points))


def test_nan_takes_the_place_of_each_error(model):
    alpha, u, _ = arguments(windy(2, 1, seed=1))
    x = torch.tensor([0.5, 1.0, -0.01, 1.1, 1e30, torch.inf, torch.nan])[:, None]
    y = Standalone(model)(alpha, u, x)
    assert_close(y[:, :2], model(alpha, u, x[:2]))
    assert y[:, 2:].isnan().all() and Standalone(model)(alpha, u, x[2:]).isnan().all()


def test_the_check_runs_on_real_records_of_two_lengths(model):
    short, long = (example_records(model, 3, [20], steps) for steps in (2, 16))
    assert short["u"].shape[1] < long["u"].shape[1]
    assert torch.cdist(long["u"][:, :20], windy(20, 2).u[:, :20].double()).amin(1).max() < 1e-4
    steps = model.steps_at(long["x"])
    assert 0 < ((steps - steps.round()).abs() < 1e-6).sum() < 20
    assert model(*long.values()).abs().max() < 10


def test_a_program_takes_records_of_any_length(model, tmp_path):
    written = mno.export(model, tmp_path / "model.pt2")
    assert written.shapes["u"] == ("batch", "2*samples + 2")
    loaded = torch.export.load(tmp_path / "model.pt2")
    program = loaded.module()
    for count, seconds, share in ((1, 0.01, 1.0), (3, 6, 1.0), (2, 1, 0.93)):
        alpha, u, x = arguments(windy(count, seconds, seed=1), share)
        assert_close(program(alpha, u, x[::3]), model(alpha, u, x[::3]))
    with pytest.raises((RuntimeError, AssertionError)):  # no whole number of samples
        program(alpha, u[:, :-1], x[:5])
    assert not any(each.any() for each in loaded.example_inputs[0])
    assert not any("trained" in name for name in loaded.constants)
    with zipfile.ZipFile(tmp_path / "model.pt2") as file:
        assert not any(b"traced.py" in file.read(name) for name in file.namelist())


def test_onnx_by_name_from_the_command(model, tmp_path, capsys):
    pytest.importorskip("onnxscript")
    mno.save(model, tmp_path / "model.safetensors")
    path = tmp_path / "model.onnx"
    assert not main(["export", str(tmp_path), "--by-name", "--out", str(path)])
    printed = capsys.readouterr().out
    assert "wind (batch, samples)" in printed and "from t = 0, 0.01 apart" in printed
    assert b"traced.py" not in path.read_bytes()
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    alpha, u, x = arguments(windy(2, 6, seed=1), 0.93)
    arrays = {"alpha": alpha, "u": u, "x": torch.cat([x[::3], x[-1:] + 1])}
    ports = [port for port in find_ports(model, True, u) if port.role != "y"]
    feed = {port.name: port.cut(arrays[port.role]).numpy() for port in ports}
    y = torch.from_numpy(np.stack(session.run(None, feed), -1))
    assert_close(y[:, :-1], model(alpha, u, x[::3]))
    assert y[:, -1].isnan().all()
    feed |= {"force": feed["force"][:, :-1], "wind": np.pad(feed["wind"], [(0, 0), (0, 1)])}
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        session.run(None, feed)
