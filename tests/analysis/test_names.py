"""Inversion and exported programs use the model's names and units."""

import json

import pytest
import torch

import mno_ext as mno
from mno_ext.analysis import InversionWarning
from mno_ext.models import Affine, Scaling
from mno_ext.schema import Quantity, Schema
from surrogate_cases import build, run

X = torch.linspace(0, 1, 20).double()[:, None]


class Beam(mno.Surrogate):
    physical_units = True

    def __init__(self):
        super().__init__(4, None, 1, channels=2)
        unit, alpha = Affine(0, 1, 0, 1), Affine(1, 0.5, [1, 0, 0, 1], [2, 1, 1, 2])
        self.scaling = Scaling(alpha=alpha, u=None, x=unit, y=unit)
        material = Quantity("material", labels=["steel", "oak"])
        self.schema = Schema(alpha=["k [N/m]", material, "f(a,b)"], x=["s"], y=["sag [mm]", "T"])

    def compute(self, alpha, u, x):
        k, _, oak, f = alpha.T[..., None]
        return torch.stack([k * (1 + oak) * x[..., 0], f + 0 * x[..., 0]], -1)


def readings(k=1.5):
    alpha = torch.tensor([[k, 0, 1, 1.2]]).double()
    return mno.Dataset(alpha=alpha, x=X, y=Beam()(alpha, None, X))


@pytest.mark.filterwarnings("ignore:the model's own error")
def test_bounds_noise_and_labels_by_name():
    def invert(k=1.5, noise=0.01, **options):
        options = {"fixed": {"material": "oak"}} | options
        return mno.invert(Beam(), None, X, readings(k).y, noise, **options)

    found = invert(noise={"T": 0.1, "sag": 0.001})
    assert found.alpha.tolist() == pytest.approx([1.5, 0, 1, 1.2], abs=0.01)
    assert found.std[0] < 1e-3 < 0.01 < found.std[3] and found.units[0] == "N/m"
    with pytest.warns(InversionWarning) as caught:
        assert invert(k=2.5, bounds=({"k": 1.1}, None)).alpha[0] == pytest.approx(2, abs=1e-3)
    assert any("pull k [N/m] well beyond" in str(each.message) for each in caught)
    assert invert(k=2.5, bounds=(None, {"k [N/m]": 3})).alpha[0] == pytest.approx(2.5, abs=1e-3)
    for options, message in (
        ({"fixed": None}, "material is one of steel, oak, .* --set material=steel"),
        ({"fixed": {"material": "tin"}}, "labels steel, oak; got tin"),
        ({"bounds": ({"q": 1}, None)}, r"names q, but the model's alpha has k \[N/m\], material"),
        ({"bounds": ({"k": 3}, None)}, r"k \[N/m\] has 3.0 > 2.0"),
        ({"bounds": ({"k": "soft"}, None)}, "must be a number"),
        ({"noise": {"sag": 0.1}}, "noise of T is missing"),
    ):
        with pytest.raises(ValueError, match=message):
            invert(**options)


def test_the_command_takes_and_prints_names(tmp_path, capsys):
    mno.save(Beam(), tmp_path / "model.safetensors")
    mno.save_data(readings(), tmp_path / "data.npz")
    command = "invert", tmp_path, tmp_path / "data.npz", "--noise", "sag=0.01,T=0.02"
    assert run(*command) == 1 and "--set material=steel" in capsys.readouterr().err
    assert run(*command, "--low", "f(a,b)=1.1,material=oak", "--high", "material=oak") == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[2][:3] == ["k", "[N/m]", "1.5"] and lines[4] == ["material", "oak", "fixed"]
    assert run(*command, "--set", "material=oak", "f(a,b)=1.21", "--json") == 0
    (task,) = json.loads(capsys.readouterr().out)["tasks"]
    assert task["names"] == ["k [N/m]", "material=steel", "material=oak", "f(a,b)"]
    assert task["units"] == ["N/m", None, None, None] and task["low"][3] == task["high"][3] == 1.21
    with pytest.raises(SystemExit, match="2"):
        run(*command, "--low", "k=1,k=2")


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_program_carries_the_schema_and_can_take_its_names(suffix, by_name, tmp_path, capsys):
    model, path = build(channels=2), tmp_path / f"model{suffix}"
    odd = "k {0} [µm]" + "'\"\\" * (suffix == ".onnx")
    model.schema = Schema(
        alpha=[odd, Quantity("material", labels=["steel", "oak"])],
        u=[Quantity("T", "K", sensors={"s": [0, 1], "r": [0, 2]}), "val_0"],
        x=["t [s]", "linear"],
        y=[Quantity("T", "K"), "mul"],
        reading={"files": "/private"},
    )
    mno.save(model, tmp_path / "model.safetensors")
    if suffix == ".onnx":
        pytest.importorskip("onnxscript")
    assert run("export", tmp_path, "--out", path, *["--by-name"] * by_name) == 0
    assert "Columns of y: T [K], mul" in capsys.readouterr().out
    alpha, u, x = torch.randn(6, 3), torch.randn(6, 5), torch.rand(9, 2)
    y = model(alpha, u, x).detach()
    inputs, expected = {"alpha": alpha, "u": u, "x": x}, {"y": y}
    if by_name:
        inputs = {"linear": x[:, 1], "t [s]": x[:, 0], odd: alpha[:, 0], "material": alpha[:, 1:]}
        inputs |= {"u.T": u[:, :4].view(6, 2, 2), "val_0": u[:, 4]}
        expected = {"y.T": y[..., 0], "mul": y[..., 1]}
    if suffix == ".pt2":
        module = torch.export.load(path, extra_files=(extra := {"schema.json": ""})).module()
        found = module(inputs) if by_name else {"y": module(*inputs.values())}
    else:
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        extra = session.get_modelmeta().custom_metadata_map
        outputs = session.run(list(expected), {k: v.numpy() for k, v in inputs.items()})
        found = dict(zip(expected, map(torch.from_numpy, outputs), strict=True))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    stored = Schema.from_dict(json.loads(extra["schema.json"]))
    assert stored.titles("alpha") == model.schema.titles("alpha") and stored.reading is None
    assert stored.u[0].sensors["r"].tolist() == [[0, 2]]


def test_what_cannot_be_exported_is_told_why(tmp_path):
    class Branching(Beam):
        def compute(self, alpha, u, x):
            return super().compute(alpha if alpha.sum() > 0 else -alpha, u, x)

    with pytest.raises(ValueError, match="have no names"):
        mno.export(build(), tmp_path / "model.pt2", by_name=True)
    quoted = Beam()
    quoted.schema = quoted.schema.having("x", ['s"), print("'])
    with pytest.raises(ValueError, match="with a quote"):
        mno.export(quoted, tmp_path / "model.pt2", by_name=True)
    with pytest.raises(ValueError, match=r"cannot export this Branching: .*data-dependent"):
        mno.export(Branching(), tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())
