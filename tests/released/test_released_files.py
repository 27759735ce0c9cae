"""Files of each format version, which every later release must open. Never write them again.

In each folder, the model is `fit(data, **OPTIONS)`, the checkpoint is that run stopped at
step 22, and the prediction is the model's on the data. Later versions have a folder for each kind
of model that they added; a prediction there is followed by its band, if it has one.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import mno_ext as mno
from run_cases import before_each_step

OPTIONS = {"steps": 30, "ranks": (2, 3, 4), "width": 6, "depth": 1, "density": 0.5}
HERE = Path(__file__).parent
each_version = pytest.mark.parametrize(
    "folder", [HERE / "0.1.0", HERE / "version-2"], ids=["1", "2"]
)


def assert_predicts(model, folder, tolerance):
    data = mno.load_data(folder / "data.npz")
    expected = torch.from_numpy(np.load(folder / "prediction.npy"))
    found = model(data.alpha[:, None], data.u, data.x)
    assert (found - expected).norm() < tolerance * expected.norm()


@each_version
def test_a_model_predicts_as_it_did(folder):
    assert_predicts(mno.load(folder / "model.safetensors"), folder, 1e-5)


@each_version
def test_a_checkpoint_resumes_to_the_same_model(folder, tmp_path):
    path, steps = shutil.copy(folder / "checkpoint.safetensors", tmp_path), []
    data = mno.load_data(folder / "data.npz")
    with before_each_step(steps.append):
        model = mno.fit(data, checkpoint=path, resume=True, progress=False, **OPTIONS)
    assert len(steps) == 8
    assert_predicts(model, folder, 1e-3)


def test_version_2_keeps_its_names_and_what_the_model_has_seen():
    data = mno.load_data(HERE / "version-2/data.npz")
    model = mno.load(HERE / "version-2/model.safetensors")
    for schema in (data.schema, model.schema):
        assert schema.titles("y") == ["T [K]"]
        assert schema.alpha[1].labels == ("cold", "hot")
    assert model.accuracy.least > 0
    assert not mno.unsupported(model, data).any()
    falling = mno.Dataset(alpha=data.alpha, u=data.u.flip(-1), x=data.x, schema=data.schema)
    assert mno.unsupported(model, falling).all()


@pytest.mark.parametrize(
    ("version", "kind"),
    [(3, kind) for kind in ("spectral", "kernel", "morphed")]
    + [(4, kind) for kind in ("modal", "exact", "rollout", "rollout-field")],
)
def test_a_later_model_predicts_as_it_did(version, kind):
    folder = HERE / f"version-{version}" / kind
    model, data = mno.load(folder / "model.safetensors"), mno.load_data(folder / "data.npz")
    found = mno.predict_band(model, data) if model.bands else [mno.predict(model, data)]
    expected = np.load(folder / "prediction.npy")
    np.testing.assert_allclose(torch.stack(list(found)), expected, atol=1e-4)
    if kind == "morphed":
        assert len(data.runs.mesh(0).points) == 12


def test_a_spectral_checkpoint_of_version_3_resumes(tmp_path):
    folder = HERE / "version-3/spectral"
    path = shutil.copy(folder / "checkpoint.safetensors", tmp_path)
    data, options = mno.load_data(folder / "data.npz"), {"width": 2, "depth": 2, "ranks": (1, 2)}
    options["symmetries"] = ()
    model = mno.fit(data, "spectral", checkpoint=path, resume=True, progress=False, **options)
    expected = np.load(folder / "prediction.npy")[0]
    np.testing.assert_allclose(mno.predict(model, data), expected, atol=1e-2)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("modal", {"model": "modal", "width": 4, "depth": 1}),
        ("rollout", {"time": "t", "history": 2, "width": 4, "depth": 1, "coverage": 0.8}),
    ],
)
def test_a_checkpoint_of_version_4_resumes(kind, options, tmp_path):
    folder = HERE / "version-4" / kind
    path = shutil.copy(folder / "checkpoint.safetensors", tmp_path)
    data = mno.load_data(folder / "data.npz")
    model = mno.fit(data, checkpoint=path, resume=True, progress=False, **options)
    expected = np.load(folder / "prediction.npy")[0]
    np.testing.assert_allclose(mno.predict(model, data), expected, atol=1e-2)
