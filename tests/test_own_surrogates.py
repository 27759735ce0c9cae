"""A user's architecture, and means of models, go through every use of a model."""

import copy
import functools
import json
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

import mno_ext as mno
import own_models
from mno_ext.analysis import InversionWarning, write_report
from mno_ext.data import split_data
from mno_ext.models import measure_tasks
from mno_ext.training import fit_with_history
from own_models import Blend, Modulated
from surrogate_cases import run

KINDS = ["own", "mean of fitted", "mean of new", "blend of fitted", "blend of new"]
every_kind = pytest.mark.parametrize("kind", KINDS)


def solve(alpha, u, x, order=0):
    """Or its derivative. No unit is near 1, so that a missed scaling shows."""
    rate, rise = alpha[:, :1, None] / 2e4, alpha[:, 1:, None]
    line = [300 + rise * x[:, 0], rise][order]
    return line + u * (-rate) ** order * torch.exp(-rate * x[:, 0])


def draw(tasks, seed):
    rand = functools.partial(torch.rand, generator=torch.Generator().manual_seed(seed))
    alpha = (1 + rand(tasks, 2).double()) * torch.tensor([1e3, 0.4])
    u, x = 20 + 20 * rand(tasks, 4, 1).double(), torch.linspace(0, 30, 16).double()[:, None]
    return mno.Dataset(alpha=alpha, u=u, x=x, y=solve(alpha, u, x))


def new_members():
    torch.manual_seed(0)
    return [Modulated(2, 1, 1), mno.SeparableMNO(2, 1, 1, (6, 4, 8), 16, 2)]


@functools.cache
def trained(kind):
    """The model and a history of it. They are shared, so copy the model before changing it."""
    name, _, state = kind.partition(" of ")
    wrapper = {"mean": mno.Mean, "blend": Blend}.get(name)
    if state == "fitted":
        own, history = trained("own")
        return wrapper(copy.deepcopy([own, trained("separable")[0]])), history
    model = wrapper(new_members()) if wrapper else new_members()[name == "separable"]
    return fit_with_history(draw(100, 0), model, steps=250, progress=False)


def error(found, expected):
    return float((found - expected).norm() / (expected - expected.mean()).norm())


@every_kind
def test_it_predicts_and_differentiates(kind):
    model, test = trained(kind)[0], draw(20, 1)
    y = mno.predict(model, test)
    assert error(y, test.y) < 0.03
    rmse = float((y - test.y).square().mean().sqrt())
    assert mno.evaluate(model, test).rmse == pytest.approx(rmse)
    assert torch.equal(model.points, test.x)
    slopes = model.derivative(test.alpha[:, None], test.u, test.x, 1).detach()
    assert error(slopes, solve(test.alpha, test.u, test.x, order=1)) < 0.15


def test_a_mean_is_the_mean():
    model, test = trained("mean of fitted")[0], draw(5, 1)
    parts = [mno.predict(trained(name)[0], test) for name in ("own", "separable")]
    torch.testing.assert_close(mno.predict(model, test), sum(parts) / 2, rtol=1e-12, atol=0)


@every_kind
def test_it_is_calibrated_saved_and_loaded(kind, tmp_path):
    model, test = copy.deepcopy(trained(kind)[0]), draw(100, 1)
    with pytest.raises(ValueError, match="were used to train"):
        mno.calibrate(model, draw(100, 0))
    mno.calibrate(model, draw(60, 2), coverage=0.9)
    mno.save(model, tmp_path / "model.safetensors")
    loaded = mno.load(tmp_path / "model.safetensors")
    y, low, high = mno.predict_band(loaded, test)
    assert type(loaded) is type(model) and torch.equal(y, mno.predict(model, test))
    assert 0.84 < ((low <= test.y) & (test.y <= high)).double().mean() < 0.97
    assert torch.equal(loaded.points, test.x)


@every_kind
def test_it_is_inverted(kind):
    model, test, covered = copy.deepcopy(trained(kind)[0]), draw(8, 3), []
    if kind == "blend of fitted":  # nothing says how the errors of its members combine
        with pytest.warns(InversionWarning, match="own error was measured for other weights"):
            mno.invert(model, test.u[0], test.x, test.y[0], noise=1.0)
        model.statistics = measure_tasks(model, data := draw(100, 0), split_data(data))
    for alpha, u, y in zip(test.alpha, test.u, test.y, strict=True):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = mno.invert(model, u, test.x, y, noise=0.01)
        assert not any("own error" in str(each.message) for each in caught)
        torch.testing.assert_close(found.alpha, alpha, rtol=0.05, atol=0)
        covered.append((found.low <= alpha) & (alpha <= found.high))
    assert torch.stack(covered).double().mean() >= 0.7


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize("kind", ["own", "mean of fitted", "blend of new"])
def test_it_is_exported(kind, suffix, tmp_path):
    model, test, path = trained(kind)[0], draw(9, 1), tmp_path / f"model{suffix}"
    if suffix == ".onnx":
        pytest.importorskip("onnxscript")
    mno.export(model, path)
    assert error(exported(path, test), mno.predict(model, test)[:, 0]) < 1e-4


def exported(path, data):
    inputs = {"alpha": data.alpha.float(), "u": data.u[:, 0].float(), "x": data.x.float()}
    if path.suffix == ".pt2":
        return torch.export.load(path).module()(*inputs.values())
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    return torch.from_numpy(session.run(["y"], {k: v.numpy() for k, v in inputs.items()})[0])


@pytest.mark.parametrize("kind", ["own", "mean of fitted"])
def test_it_gets_a_report(kind, tmp_path):
    model, history = trained(kind)
    comparison = write_report(model, draw(100, 0), history, tmp_path / "report.html")
    assert (
        comparison.model.rmse < 0.2
        and "Truth, prediction" in (tmp_path / "report.html").read_text()
    )


@pytest.mark.parametrize("kind", ["own", "mean of fitted", "blend of fitted"])
def test_every_command_takes_it(kind, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    mno.save(trained(kind)[0], "start.safetensors")
    mno.save_data(draw(100, 4), "more.npz")
    mno.save_data(test := draw(3, 1), "test.npz")
    start = ["--start", "start.safetensors", "--coverage", 0.8]
    assert run("train", "more.npz", *start, "--steps", 20, "--out", "run") == 0
    assert type(trained(kind)[0]).__name__ in (tmp_path / "run/report.html").read_text()
    assert run("predict", "run", "test.npz", "--out", "y.npz") == 0
    with np.load("y.npz") as arrays:
        y = torch.from_numpy(arrays["y"])
        assert error(y, test.y) < 0.03 and (arrays["low"] < arrays["high"]).all()
    capsys.readouterr()
    assert run("evaluate", "run", "test.npz", "--json") == 0
    rmse = float((y - test.y).square().mean().sqrt())
    assert json.loads(capsys.readouterr().out)["rmse"] == pytest.approx(rmse)
    assert run("invert", "run", "test.npz", "--noise", 0.01, "--json") == 0
    tasks = [task["alpha"] for task in json.loads(capsys.readouterr().out)["tasks"]]
    np.testing.assert_allclose(tasks, test.alpha, rtol=0.05)
    assert run("export", "run", "--out", "model.pt2") == 0
    assert error(exported(tmp_path / "model.pt2", test), y[:, 0]) < 1e-4


NEW_PROCESS = """
import sys
from mno_ext.cli import main
command = ["evaluate", "model.safetensors", "test.npz", "--json"]
assert main(command) == 1 and "own_models" not in sys.modules
assert main([*command, "--code", "missing.py"]) == 1
assert main([*command, "--code", "renamed.py"]) == 0
assert main(["train", "test.npz", "--start", "model.safetensors", "--code", "renamed.py",
             "--steps", "1", "--no-report", "--out", "run"]) == 0
"""


def test_a_new_process_needs_the_code_and_imports_nothing_by_itself(tmp_path):
    model, test = trained("blend of new")[0], draw(10, 1)
    mno.save(model, tmp_path / "model.safetensors")
    mno.save_data(test, tmp_path / "test.npz")
    with open(own_models.__file__) as file:
        code = file.read() + '\nif __name__ == "__main__":\n    raise SystemExit(3)\n'
    for name in ("own_models.py", "renamed.py"):
        (tmp_path / name).write_text(code)
    command = [sys.executable, "-c", NEW_PROCESS]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"class Blend of the module own_models.*--code", done.stderr)
    rmse = json.JSONDecoder().raw_decode(done.stdout)[0]["rmse"]
    assert rmse == pytest.approx(mno.evaluate(model, test).rmse, rel=1e-4)
