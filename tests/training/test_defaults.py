import os
from pathlib import Path

import numpy as np
import pytest
import torch

import mno_ext as mno
from mno_ext.models import MODELS, ConvBranch
from mno_ext.problems import PDE_FAMILIES, generate
from mno_ext.training.defaults import new_model
from mno_ext.training.structure import affine_rank

pytestmark = pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")
X = np.linspace(0, 1, 20)


def waves(inputs=20, square=0.0, size=1.0):
    """u has three modes. y is affine in u but for `square`, which acts in the last task only."""
    rng = np.random.default_rng(0)
    alpha = np.linspace(1, 2, 10)[:, None]
    u = rng.normal(size=(10, inputs, 3)) @ np.sin(np.pi * np.arange(1, 4)[:, None] * X)
    y = np.cos(alpha[..., None] * X) * u + alpha[..., None]
    y[-1] += square * u[-1] ** 2
    return {"alpha": alpha, "u": size * u, "x": X, "y": size * y}


@pytest.mark.parametrize(
    ("options", "rank"),
    [({}, 3), ({"size": 1e-200}, 3), ({"square": 0.01}, None), ({"inputs": 4}, None)],
)
def test_an_affine_map_is_recognised_only_on_evidence(options, rank):
    data = mno.Dataset(**waves(**options))
    assert affine_rank(data, torch.arange(len(data))) == rank


def test_an_affine_map_gives_a_model_that_extrapolates_in_u():
    arrays = waves()
    model = mno.fit(mno.Dataset(**arrays), steps=100, progress=False)
    shift = arrays["alpha"][..., None]
    far = arrays | {"u": 30 * arrays["u"], "y": 30 * (arrays["y"] - shift) + shift}
    assert mno.evaluate(model, mno.Dataset(**far)).relative_l2["mean"] < 0.1


def test_directions_that_no_training_input_has_are_ignored():
    arrays = waves(square=1.0)
    model = mno.fit(mno.Dataset(**arrays), steps=30, width=16, ranks=(4, 4, 8), progress=False)
    rough = arrays | {"u": arrays["u"] + np.sin(9 * np.pi * X)}
    found, expected = (mno.predict(model, mno.Dataset(**a)) for a in (rough, arrays))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("absent", [None, "alpha", "u"])
def test_every_model_has_many_terms_whichever_input_is_absent(name, absent):
    rng = np.random.default_rng(0)
    arrays = {key: rng.random((12, 2)) for key in ("alpha", "u") if key != absent}
    data = mno.Dataset(**arrays, x=X, y=rng.random((12, 20)))
    assert new_model(name, data, torch.arange(12), {}).factors[2] >= 64


@pytest.mark.parametrize(("grid", "convolved"), [((9, 10), True), ((90,), False), ((2, 45), False)])
def test_a_grid_of_several_axes_gets_convolutions(grid, convolved, tmp_path):
    u = np.random.default_rng(0).random((12, 90))
    data = mno.Dataset(u=u, x=X, y=u[:, :20] ** 2, u_shape=grid)
    model = mno.fit(data, steps=2, progress=False)
    assert isinstance(model.u_branch, ConvBranch) == convolved
    mno.save(model, tmp_path / "model.safetensors")
    loaded = mno.load(tmp_path / "model.safetensors")
    assert torch.equal(loaded(None, data.u, data.x), model.train()(None, data.u, data.x))


@pytest.mark.skipif("MNO_EXT_TEST_DATA" not in os.environ, reason="needs MNO_EXT_TEST_DATA")
def test_a_hundred_sharp_fields_beat_the_nearest_neighbour_by_a_third():
    path = Path(os.environ["MNO_EXT_TEST_DATA"], "neuraloperator", "darcy_train_16.pt")
    fields = torch.load(path, weights_only=True)
    u, y = fields["x"].flatten(1).float(), fields["y"].flatten(1)
    x = torch.cartesian_prod(torch.arange(16.0), torch.arange(16.0))
    train, new = (mno.Dataset(u=u[s], x=x, y=y[s], u_shape=(16, 16)) for s in np.s_[:100, 800:])
    nearest = train.y[torch.cdist(new.u, train.u).argmin(1)]
    baseline = ((nearest - new.y).norm(dim=1) / new.y.norm(dim=1)).mean()
    model = mno.fit(train, steps=150, progress=False)
    assert mno.evaluate(model, new).relative_l2["mean"] < 2 / 3 * baseline


@pytest.mark.parametrize(
    "field", [lambda a, x: torch.exp(-a * x), lambda a, x: torch.sin(4 * a * x) + 3 * x]
)
def test_slopes_hold_at_the_ends_of_the_domain(field):
    alpha, x = torch.linspace(1, 2, 200).double()[:, None], torch.linspace(0, 1, 32).double()
    model = mno.fit(mno.Dataset(alpha=alpha, x=x, y=field(alpha, x)), steps=300, progress=False)
    truth = (field(alpha, x + 1e-6) - field(alpha, x - 1e-6)) / 2e-6
    error = model.derivative(alpha, None, x[:, None], (1,)) - truth
    assert error.square().mean(0).sqrt().max() < 0.04 * truth.square().mean().sqrt()


def slowest(data, **given):
    model = new_model("separable", data, torch.arange(len(data)), given)
    alone = model.frequencies[model.frequencies.count_nonzero(1) == 1]
    return alone.where(alone > 0, torch.inf).amin(0).tolist()


def test_only_smooth_outputs_get_slower_features_and_no_periodic_axis_does():
    torch.manual_seed(0)
    alpha, x = 1 + torch.rand(20, 1), torch.rand(20, 900, 2)
    y, mask = torch.sin(3 * alpha * x[..., 0]) * x[..., 1], torch.rand(20, 900) < 0.9
    data = mno.Dataset(alpha=alpha, x=x, y=y.where(mask, torch.nan), mask=mask)
    assert slowest(data) == [0.25, 0.25] and slowest(data, periodic={1: 1.0}) == [0.25, 0.5]
    assert slowest(data, fourier_features=2) == [0.5, 0.5]
    with_a_jump = torch.stack([y, (x[..., 0] > 0.5) * alpha], -1)
    assert slowest(mno.Dataset(alpha=alpha, x=x, y=with_a_jump)) == [0.5, 0.5]


@pytest.mark.parametrize("family", PDE_FAMILIES)
def test_the_generated_equations_keep_their_fast_features(family):
    assert slowest(generate(family, tasks=4, inputs=4, seed=0)) == [0.5, 0.5]


@pytest.mark.parametrize("name", ["burgers", "darcy"])
def test_public_fields_keep_their_fast_features(name, public_data):
    y = torch.load(public_data / "neuraloperator" / f"{name}_train_16.pt", weights_only=True)["y"]
    x = torch.cartesian_prod(*map(torch.arange, y.shape[-2:]))
    for part in y.flatten(1).split(100):
        assert slowest(mno.Dataset(u=part[:, :4], x=x, y=part)) == [0.5, 0.5]
