"""The model file: what it keeps, and what a damaged one is told."""

import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

import mno_ext as mno
from mno_ext.models import Affine, Scaling
from zoo import KINDS, LOSS_STEP, every_kind, inputs, make, new, runs


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def scaled(kind):
    model = make(kind, channels=2, clip=300.0, fourier_features=1, activation="tanh")
    unit, y = Affine(0.3, 2, -1, 1), Affine([290.0, 1e-3], [20.0, 1e-4], 0, 300)
    model.scaling = Scaling(alpha=Affine([1, 2], [3, 4], 0, 1), u=unit, x=unit, y=y)
    return model


def edit(path, change):
    """Rewrite a file after `change(header, tensors)`."""
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["mno_ext"])
    tensors = safetensors.torch.load(path.read_bytes())
    change(header, tensors)
    path.write_bytes(safetensors.torch.save(tensors, {"mno_ext": json.dumps(header)}))


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_loaded_model_is_the_same_and_trains(kind, dtype, path):
    model = scaled(kind).to(dtype)
    given = inputs(model)
    state = torch.get_rng_state()
    mno.save(model, path)
    loaded = mno.load(path)
    assert torch.equal(torch.get_rng_state(), state)
    path.write_bytes(b"")  # the model must not be a view of its file
    assert type(loaded) is type(model) and loaded.config == model.config and not loaded.training
    y = loaded(*given)
    assert torch.equal(y, model(*given)) and y.dtype == dtype
    with runs(LOSS_STEP if dtype == torch.float32 else []):
        loaded(*given, y.detach() + 1).backward()
    assert all(parameter.grad.any() for parameter in loaded.parameters())


NEW_PROCESS = """
import pickle, sys, torch, safetensors.torch, mno_ext
pickle.load = pickle.loads = pickle.Unpickler = torch.load = None
arrays = safetensors.torch.load_file("arrays")
for kind in sys.argv[1:]:
    y = mno_ext.load(kind)(arrays["alpha"], arrays["u"], arrays["x"])
    torch.testing.assert_close(y, arrays[kind], rtol=1e-5, atol=0)
"""


def test_a_new_process_gives_the_same_physical_values(tmp_path):
    given = inputs(make())
    arrays = dict(zip(("alpha", "u", "x"), given, strict=True))
    for kind in KINDS:
        mno.save(model := scaled(kind), tmp_path / kind)
        arrays[kind] = model(*given).detach().contiguous()
    safetensors.torch.save_file(arrays, tmp_path / "arrays")
    subprocess.run([sys.executable, "-c", NEW_PROCESS, *KINDS], check=True, cwd=tmp_path)


def test_version_1_gives_its_grids_and_periods(path):
    model = make(u_dim=6, periodic={1: 2.0})
    mno.save(model, path)

    def as_version_1(header, _):
        del header["schema"], header["clip"], header["parts"]
        header.update(format_version=1, config=model.config, grids={"u": [2, 3]})

    edit(path, as_version_1)
    loaded, given = mno.load(path), inputs(model)
    assert loaded.schema.u[0].is_field and loaded.schema.u[0].shape == (2, 3)
    assert loaded.periodic == {1: 2.0} and torch.equal(loaded(*given), model(*given))


def test_own_modules_are_asked_for_by_name(path):
    def branch():
        return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))

    model = make(u_branch=branch())
    given = inputs(model)
    model(*given)  # moves the running statistics
    mno.save(model.eval(), path)
    assert torch.equal(mno.load(path, u_branch=branch())(*given), model(*given))
    with pytest.raises(ValueError, match=r"load it with u_branch=\.\.\."):
        mno.load(path)
    with pytest.raises(ValueError, match="u_branch"):
        mno.load(path, u_branch=nn.Linear(3, 3))


def test_saving_overwrites_only_when_asked_and_leaves_nothing_after_a_failure(path):
    mno.save(make(), path)
    before, model = path.read_bytes(), make("mionet")
    with pytest.raises(FileExistsError, match=r"model\.safetensors exists"):
        mno.save(model, path)
    with pytest.raises(TypeError, match="got Sequential"):
        mno.save(nn.Sequential(model), path, overwrite=True)
    model.trunk.layers[0].bias.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"trunk\.layers\.0\.bias holds NaN"):
        mno.save(model, path, overwrite=True)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before
    mno.save(make("mionet"), path, overwrite=True)
    assert type(mno.load(path)) is mno.MIONet


def test_files_that_are_not_models(path):
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        mno.load(path)
    with pytest.raises(ValueError, match="is a folder"):
        mno.load(path.parent)
    torch.save(make().state_dict(), path)
    with pytest.raises(ValueError, match="cannot load the model"):
        mno.load(path)
    safetensors.torch.save_file({"weight": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="no mno-ext header"):
        mno.load(path)


def test_a_cut_off_file(path):
    mno.save(scaled("pruned"), path)
    whole = path.read_bytes()
    for length in [0, 4, 8, *range(9, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"cannot load the model .*model\.safetensors"):
            mno.load(path)


DAMAGE = {
    "format version 99": lambda h, t: h.update(format_version=99),
    "'fno' is missing or unknown": lambda h, t: h.update(model="fno"),
    "'theta' is missing": lambda h, t: t.pop("theta"),
    "extra": lambda h, t: t.update(extra=torch.ones(1)),
    "theta has shape": lambda h, t: t.update(theta=t["theta"][1:]),
    "theta holds NaN": lambda h, t: t["theta"].fill_(torch.inf),
    r"\(2, .*out of range": lambda h, t: t["pattern.indices"][0].fill_(2),
    "-1.*out of range": lambda h, t: t["pattern.indices"][1].fill_(-1),
    "4294967296.*out of range": lambda h, t: t["pattern.indices"][2].fill_(2**32),
    "must be int64": lambda h, t: t.update({"pattern.indices": t["pattern.indices"].float()}),
    "gives u 0 columns": lambda h, t: h["schema"].pop("u"),
    "points must be float64": lambda h, t: t.update(points=torch.ones(3, 1).double()),
    "positive scale": lambda h, t: t["scaling.y.table"].zero_(),
    "scaling.u.table": lambda h, t: t.pop("scaling.u.table"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_refused_with_the_cause(message, path):
    mno.save(scaled("pruned"), path)
    edit(path, DAMAGE[message])
    with pytest.raises(ValueError, match=f"(?s)cannot load the model.*{message}"):
        mno.load(path)


@every_kind
def test_a_header_that_declares_an_enormous_model(kind, path):
    model = new(kind)
    for name in ("ranks", "width", "depth", "u_dim", "x_dim", "fourier_features", "channels"):
        for size in (10**7, 10**30):
            value = [size] * len(model.ranks) if name == "ranks" else size
            mno.save(model, path, overwrite=True)
            edit(path, lambda header, _, change={name: value}: header["config"].update(change))
            with pytest.raises(ValueError, match="cannot load the model"):
                mno.load(path)


def test_an_enormous_depth_beside_an_own_module(path):
    mno.save(new(u_branch=nn.Linear(3, 3)), path)
    edit(path, lambda header, _: header["config"].update(depth=1000))
    with pytest.raises(ValueError, match="more layers than it holds"):
        mno.load(path, u_branch=nn.Linear(3, 3))


@pytest.mark.parametrize("key", [*new().config, "theta", "trunk", "u_shape", "periodic"])
def test_any_config_gives_a_message_or_a_working_model(key, path):
    mno.save(make(), path)
    for value in (None, True, -1, 2, 2.5, 10**400, "relu", [], [1], [[2]], {}):
        edit(path, lambda header, _, change={key: value}: header["config"].update(change))
        try:
            model = mno.load(path)
        except ValueError as error:
            assert "cannot load the model" in str(error)
        else:
            assert model(*inputs(model)).isfinite().all()
