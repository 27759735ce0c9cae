import numpy as np
import pytest
import torch

import mno_ext as mno
from mno_ext.theory import Bounds
from mno_ext.training import fit_with_history

TINY = {"width": 16, "depth": 2, "ranks": (4, 8, 8), "learning_rate": 0.02, "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")


def toy(points=9):
    rng = np.random.default_rng(0)
    alpha, u = rng.uniform(1, 2, (30, 1)), rng.uniform(-1, 1, (30, 4, 2))
    x = np.linspace(0, 1, points)
    y = alpha[..., None] * u[..., :1] * np.sin(2 * x) + u[..., 1:] * x + 1
    return mno.Dataset(alpha=alpha, u=u, x=x, y=y)


def error(model, data):
    return mno.evaluate(model, data).relative_l2["mean"]


def test_training_inside_bounds_that_a_free_fit_breaks():
    data, bounds = toy(points=600), Bounds(theta=0.5, weight=0.6, output=1.0)  # 512 fit a batch
    inputs = data.alpha[:, None], data.u, data.x
    assert not bounds.contains(mno.fit(data, steps=1, **TINY), *inputs)
    model = mno.fit(data, steps=150, bounds=bounds, **TINY)
    assert bounds.contains(model, *inputs) and error(model, data) < 0.08


def test_gradual_pruning_beats_one_cut_and_is_stored_sparse(tmp_path):
    data = toy()
    model, history = fit_with_history(data, steps=150, density=0.05, **TINY)
    assert model.theta.shape == (13,) and model.theta.all()
    assert history.best.eligible and not history.records[0].eligible
    rmse = mno.evaluate(model, data, history.split.validation).rmse / float(model.scaling.y.scale)
    assert rmse**2 == pytest.approx(history.best.validation_loss, rel=1e-3)
    assert error(model, data) < error(mno.fit(data, steps=150, **TINY).pruned(0.05), data) / 3
    mno.save(model, tmp_path / "model.safetensors")
    loaded = mno.load(tmp_path / "model.safetensors")
    assert torch.equal(mno.predict(loaded, data), mno.predict(model, data))


def test_one_step_still_reaches_the_density():
    assert mno.fit(toy(), steps=1, density=0.25, **TINY).theta.shape == (64,)


def test_a_sparse_theta_that_would_take_275_gigabytes_dense():
    torch.manual_seed(0)
    ranks, count = (4096,) * 3, 20_000
    indices, values = torch.randint(4096, (3, count)), torch.randn(count) / 10
    theta = torch.sparse_coo_tensor(indices, values, ranks, check_invariants=False)
    model = mno.SeparableMNO(1, 2, 1, ranks=ranks, width=8, depth=1, theta=theta)
    mno.fit(toy(), model, steps=2, progress=False)
    assert model.theta.shape == (count,) and (model.theta != values).float().mean() > 0.9


@pytest.mark.parametrize(
    ("name", "density", "message"),
    [("separable", 0, "must lie in"), ("separable", 2, "must lie in"), ("mionet", 0.1, "no theta")],
)
def test_bad_densities(name, density, message):
    with pytest.raises(ValueError, match=message):
        mno.fit(toy(), name, density=density)
