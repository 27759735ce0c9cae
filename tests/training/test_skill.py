"""A model that has learned nothing is no success."""

import json
from pathlib import Path

import numpy as np
import pytest

import mno_ext as mno
from mno_ext.cli import main
from mno_ext.training import FitWarning, fit_with_history


def test_a_model_no_better_than_the_mean_is_saved_and_called_a_failure(mno_shell, capsys):
    data = mno.problems.generate("integral", tasks=40, inputs=10, seed=0)
    mno.save_data(data, "integral.npz")
    with pytest.warns(FitWarning, match="at step 1 the model is no better than the mean"):
        mno.fit(data, steps=1, progress=False)
    assert main(["train", "integral.npz", "--out", "run", "--steps", "1", "--no-report"]) == 1
    assert "Training failed" in capsys.readouterr().out
    assert mno.load("run/model.safetensors").scaling is not None
    assert json.loads(Path("run/history.json").read_text())["beats_mean"] is False
    mno_shell.train("integral.npz", 100, "--overwrite")


@pytest.mark.parametrize(("kind", "beats"), [("noise", False), ("signal", True), ("fixed", True)])
def test_a_shape_that_all_samples_share_earns_nothing(kind, beats):
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 16)
    alpha = rng.random((200, 1))
    own = {"noise": rng.random((200, 1)), "signal": alpha, "fixed": 0 * alpha}[kind]
    data = mno.Dataset(alpha=alpha, x=x, y=5 * np.sin(3 * x) + own)
    small = {"ranks": (4, 4, 8), "width": 16, "depth": 2, "progress": False}
    assert fit_with_history(data, steps=150, **small)[1].beats_mean == beats


def test_the_mean_curve_earns_nothing_at_points_of_their_own_either():
    rng = np.random.default_rng(0)
    x = rng.random((400, 16, 1))
    y = 5 * np.sin(3 * x[..., 0]) + rng.random((400, 1))
    data = mno.Dataset(alpha=rng.random((400, 1)), x=x, y=y)
    assert not fit_with_history(data, steps=100, width=16, progress=False)[1].beats_mean


def test_a_channel_of_noise_is_named():
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 16)
    alpha = rng.random((200, 1))
    data = mno.Dataset(alpha=alpha, x=x, y=np.stack([alpha * x, rng.random((200, 16))], -1))
    with pytest.warns(FitWarning, match=r"the model's y\[1\] is no better"):
        assert fit_with_history(data, steps=100, width=16, progress=False)[1].beats_mean
