import importlib.util
import os
import subprocess
import sys

import pytest
import torch

import mno_ext as mno
from mno_ext.analysis.export_module import Standalone
from mno_ext.analysis.exporting import export
from mno_ext.models import MODELS, Affine, unfused
from surrogate_cases import build, run

WITHOUT_THE_PACKAGE = """
import sys
sys.modules["mno_ext"] = None
import torch
*inputs, y = torch.load(sys.argv[2])
torch.testing.assert_close(torch.export.load(sys.argv[1]).module()(*inputs), y, atol=1e-4, rtol=0)
"""


def inputs(batch, points, per_sample=False):
    x = torch.rand(*[batch] * per_sample, points, 2) * 2 - 1
    return {"alpha": torch.randn(batch, 3), "u": torch.randn(batch, 5), "x": x}


def assert_onnx_matches(model, path, given):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    (y,) = session.run(["y"], {name: values.numpy() for name, values in given.items()})
    expected = model(given.get("alpha"), given.get("u"), given["x"])
    torch.testing.assert_close(torch.from_numpy(y), expected, atol=1e-4, rtol=0)
    return session


@pytest.mark.parametrize("absent", [None, "alpha", "u"])
@pytest.mark.parametrize("name", MODELS)
def test_the_plain_module_is_the_model(name, absent):
    sizes = [None if absent == "alpha" else 3, None if absent == "u" else 5, 2]
    model = MODELS[name](*sizes, width=8, channels=2 if absent else None).double()
    for per_sample in (False, True):
        given = {k: v.double() for k, v in inputs(4, 6, per_sample).items() if k != absent}
        expected = model(given.get("alpha"), given.get("u"), given["x"])
        torch.testing.assert_close(Standalone(model)(*given.values()), expected)


@pytest.mark.parametrize("density", [0.02, 0.3, 1.0])
def test_any_sparse_pattern_in_chunks(density, monkeypatch):
    monkeypatch.setattr(unfused, "CHUNK", 16)
    model, given = build().pruned(density), inputs(4, 6).values()
    torch.testing.assert_close(Standalone(model)(*given), model(*given))


def test_onnx_of_a_sparse_model_from_the_command(tmp_path, capfd):
    pytest.importorskip("onnxscript")
    model = build("sparse", periodic={1: 1.5}, knee=[0.1, 0], clip=3.0, channels=2)
    mno.save(model, tmp_path / "model.safetensors")
    path = tmp_path / "model.onnx"
    assert run("export", tmp_path, "--out", path) == 0
    printed = capfd.readouterr()
    assert "x (points, 2) -> y (batch, points, 2)" in printed.out and not printed.err
    for sizes in ((1, 1), (2, 2), (33, 100)):
        session = assert_onnx_matches(model, path, inputs(*sizes))
    assert session.get_outputs()[0].shape == ["batch", "points", 2]
    assert b"export_module.py" not in path.read_bytes()
    assert run("export", tmp_path, "--out", path) == 1
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "model.safetensors"]


def test_onnx_keeps_a_large_offset_and_points_per_sample(tmp_path):
    pytest.importorskip("onnxscript")
    model, path = build(u_shape=(5,), depth=1).double(), tmp_path / "model.onnx"
    model.scaling.x = Affine(1e9, 1, 1e9 - 1, 1e9 + 1)
    assert export(model, path, per_sample_points=True).dtype == torch.float64
    given = {name: values.double() for name, values in inputs(2, 9, per_sample=True).items()}
    assert_onnx_matches(model, path, given | {"x": given["x"] + 1e9})


def test_pt2_runs_without_the_package(tmp_path):
    model, given = build("sparse", clip=3.0), inputs(9, 1).values()
    export(model, tmp_path / "model.pt2")
    assert b"export_module.py" not in (tmp_path / "model.pt2").read_bytes()
    torch.save([*given, model(*given).detach()], tmp_path / "case.pt")
    command = [sys.executable, "-c", WITHOUT_THE_PACKAGE, "model.pt2", "case.pt"]
    subprocess.run(command, cwd=tmp_path, check=True)


def test_refusals_write_nothing(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"\.onnx.*\.pt2"):
        export(build(), tmp_path / "model.pt")
    model = build()
    model.register_forward_hook(lambda _, __, y: y + 1)
    with pytest.raises(ValueError, match="differs from the model"):
        export(model, tmp_path / "model.pt2")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "onnxscript")
    with pytest.raises(ValueError, match=r"needs onnxscript: pip install '\.\[export\]'"):
        export(build(), tmp_path / "model.onnx")
    assert not os.listdir(tmp_path)
