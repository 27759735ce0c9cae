"""Files that each release wrote, which every later one must open. Never write them again.

In a release's folder, the model is `fit(data, **OPTIONS)`, the checkpoint is that run stopped at
step 22, and the prediction is the model's on the data.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import mno_ext as mno
from run_cases import before_each_step

OPTIONS = {"steps": 30, "ranks": (2, 3, 4), "width": 6, "depth": 1, "density": 0.5}
pytestmark = pytest.mark.parametrize("folder", [Path(__file__).parent / "0.1.0"], ids=["0.1.0"])


def assert_predicts(model, folder, tolerance):
    data = mno.load_data(folder / "data.npz")
    expected = torch.from_numpy(np.load(folder / "prediction.npy"))
    found = model(data.alpha[:, None], data.u, data.x)
    assert (found - expected).norm() < tolerance * expected.norm()


def test_a_model_predicts_as_it_did(folder):
    assert_predicts(mno.load(folder / "model.safetensors"), folder, 1e-5)


def test_a_checkpoint_resumes_to_the_same_model(folder, tmp_path):
    path, steps = shutil.copy(folder / "checkpoint.safetensors", tmp_path), []
    data = mno.load_data(folder / "data.npz")
    with before_each_step(steps.append):
        model = mno.fit(data, checkpoint=path, resume=True, progress=False, **OPTIONS)
    assert len(steps) == 8
    assert_predicts(model, folder, 1e-3)
