"""float32 that cannot resolve a column is refused wherever it enters."""

import numpy as np
import pytest
import torch

import mno_ext as mno
from own_models import Modulated
from run_cases import TINY

SECONDS = 10.0 * np.arange(60)
TIMES = 1.7e9 + SECONDS


def waves(x=TIMES, offset=0.0, dtype="f8"):
    rate = np.linspace(1, 2, 30)[:, None]
    return mno.Dataset(alpha=(offset + rate).astype(dtype), x=x, y=np.sin(rate * SECONDS / 100))


@pytest.mark.parametrize(
    "x",
    [
        TIMES,
        1.7e9 + SECONDS / 100,  # all become one value
        1.7e9 + SECONDS * 100,  # all stay distinct, but move by up to 6% of a step
    ],
)
def test_training_on_blurred_points(x):
    with pytest.raises(ValueError, match="x is float32, which has steps of 128 near"):
        mno.fit(waves(x.astype("f4")), steps=1, **TINY)


def test_training_on_points_that_merge_although_their_range_is_resolved():
    x = (2.0**20 + np.arange(40_000) / 64).astype("f4")
    with pytest.raises(ValueError, match="leaves only 5001 of 40000 points distinct"):
        mno.fit(mno.Dataset(alpha=[0, 1], x=x, y=np.ones((2, len(x)))), steps=1, **TINY)


def test_training_on_a_blurred_input():
    with pytest.raises(ValueError, match="alpha is float32"):
        mno.fit(waves(offset=1e6, dtype="f4"), steps=1, **TINY)


def test_honest_float32_passes():
    repeated = np.c_[2000 + SECONDS // 50, np.full(60, 0.3)].astype("f4")
    data = waves(repeated, offset=300, dtype="f4")
    assert mno.fit(data, steps=1, **TINY)(data.alpha, None, data.x).dtype == torch.float32
    mno.fit(waves(TIMES.astype("i4")), steps=1, **TINY)


@pytest.mark.parametrize("is_own", [False, True])
def test_every_use_of_a_model(is_own, tmp_path):
    data, options = waves(), {"model": Modulated(1, None, 1), "progress": False}
    mno.save(mno.fit(data, steps=2, **(options if is_own else TINY)), tmp_path / "model")
    model, blurred = mno.load(tmp_path / "model"), waves(TIMES.astype("f4"))
    assert model(data.alpha.float(), None, data.x).isfinite().all()
    for use in (
        lambda: model(data.alpha, None, blurred.x),
        lambda: model.derivative(data.alpha, None, blurred.x, 1),
        lambda: mno.predict(model, blurred),
        lambda: mno.evaluate(model, blurred),
        lambda: mno.invert(model, None, blurred.x.numpy(), data.y[0], 0.1),
        lambda: mno.fit(blurred, model, steps=1, progress=False),
    ):
        with pytest.raises(ValueError, match=r"x is float32.*give it as float64"):
            use()
