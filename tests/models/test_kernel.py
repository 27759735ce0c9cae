"""`KernelMNO` as a surrogate, and its interpolation on a mesh."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mno_ext as mno
from few_run_cases import X, error, kernel, tasks, wave, waves
from mno_ext.models.kernel.mesh import Stencil, even_metric, find_factors, stencil_size

pytestmark = pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")


@pytest.fixture(scope="module")
def model():
    return kernel(waves(30), steps=100, coverage=0.9)


def line(count):
    return torch.linspace(-1, 1, count, dtype=torch.float64)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 3), st.integers(1, 80), st.integers(0, 1000))
def test_a_stencil_is_exact_at_nodes_and_for_constants(axes, count, seed):
    generator = torch.Generator().manual_seed(seed)
    nodes, others = torch.rand(2, 1, count, axes, generator=generator, dtype=torch.float64)
    values = nodes.sum(-1, keepdim=True).sin()
    assert torch.allclose(Stencil.of(nodes, nodes, stencil_size(axes))(values), values, atol=1e-5)
    weights = Stencil.of(nodes, others, stencil_size(axes)).weights
    assert torch.allclose(weights.sum(-1), torch.ones(1, count).double(), atol=1e-6)


@pytest.mark.parametrize("kind", ["uneven grid", "scattered", "mesh at times"])
def test_a_mesh_is_interpolated_between_its_nodes(kind):
    generator = torch.Generator().manual_seed(0)
    cloud = 2 * torch.rand(400, 2, generator=generator, dtype=torch.float64) - 1
    nodes, expected = {
        "uneven grid": (torch.cartesian_prod(line(12), line(150)), [[0], [1]]),
        "scattered": (cloud, [[0, 1]]),
        "mesh at times": (
            torch.cat([cloud.repeat(9, 1), line(9).repeat_interleave(400)[:, None]], 1),
            [[2], [0, 1]],
        ),
    }[kind]
    nodes = nodes[torch.randperm(len(nodes), generator=generator)]
    factors, order = find_factors(nodes)
    assert factors == expected
    x = 1.8 * torch.rand(1, 50, nodes.shape[1], generator=generator, dtype=torch.float64) - 0.9
    metric = even_metric(nodes)
    stencil = Stencil.of_product(nodes[None] * metric, x * metric, factors, order)
    found = stencil(nodes.sum(-1).sin()[None, :, None])[..., 0]
    assert (found - x.sum(-1).sin()).abs().max() < 2e-3


def test_it_gives_its_runs_back_and_predicts_between_points(model):
    assert isinstance(model, mno.KernelMNO) and model.runs.equal(tasks(30))
    assert error(model, waves(30)) < 1e-5
    between = (X[1:] + X[:-1]) / 2
    assert error(model, waves(20, 1)) < 1e-3 and error(model, waves(20, 1, between)) < 1e-3
    alpha = tasks(3, 1)
    assert torch.equal(model(alpha, None, X[[4, 2]]), model(alpha, None, X)[:, [4, 2]])
    own = torch.stack([X, X.flip(0), X.roll(1)])
    assert torch.allclose(model(alpha, None, own), wave(alpha, own), atol=5e-3)
    assert model(alpha.float(), None, X.float()).dtype == torch.float32
    assert model(alpha[:0], None, X).shape == (0, len(X))


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(1, 2), st.integers(2, 80), st.integers(0, 1000))
def test_a_rough_field_is_exact_at_nodes_that_were_rounded(axes, count, seed):
    generator = torch.Generator().manual_seed(seed)
    nodes = torch.rand(1, count, axes, generator=generator, dtype=torch.float64)
    values = torch.randn(1, count, 1, generator=generator, dtype=torch.float64)
    for x, tolerance in ((nodes, 1e-9), (nodes.float().double(), 5e-3)):
        found = Stencil.of(nodes, x, stencil_size(axes))(values)
        torch.testing.assert_close(found, values, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["table", "nodes"])
def test_a_batch_notices_a_write_to_the_trunk(model, name):
    model, alpha, x = copy.deepcopy(model), tasks(3, 1), (X[1:] + X[:-1]) / 2
    fresh, before = copy.deepcopy(model), model(alpha, None, x)
    fresh.trunk._last = None
    for each in (model, fresh):
        getattr(each.trunk, name).numpy()[...] *= 1.1
    after = model(alpha, None, x)
    assert after.equal(fresh(alpha, None, x)) and not after.allclose(before)


def test_derivatives_follow_the_true_ones(model):
    alpha, x = tasks(4, 2).requires_grad_(), torch.tensor([[0.25], [0.43], [0.5]]).double()
    a, k = alpha.detach()[:, :1], 2 * alpha.detach()[:, 1:]
    assert torch.allclose(
        model.derivative(alpha, None, x, 1), a * k * (k * x.T).cos() + 1, atol=0.02
    )
    assert torch.allclose(
        model.derivative(alpha, None, x, 2), -a * k * k * (k * x.T).sin(), atol=0.2
    )
    found, true = (
        torch.autograd.grad(y.sum(), alpha)[0] for y in (model(alpha, None, x), wave(alpha, x))
    )
    assert torch.allclose(found, true, atol=0.02)
    batched = torch.func.vmap(torch.func.grad(lambda row: model(row, None, x).sum()))(alpha)
    assert torch.allclose(batched, found, atol=1e-6)
    at_a_run = torch.func.hessian(lambda row: model(row, None, x).sum())(tasks(1)[0])
    assert at_a_run.isfinite().all()


def test_it_is_saved_whole_and_compiles(model, tmp_path):
    mno.save(model, tmp_path / "model")
    loaded, data = mno.load(tmp_path / "model"), waves(5, 3)
    for ours, theirs in zip(
        mno.predict_band(loaded, data), mno.predict_band(model, data), strict=True
    ):
        assert torch.allclose(ours, theirs, rtol=0, atol=1e-9)
    compiled = torch.compile(loaded, backend="eager", fullgraph=True)
    assert torch.allclose(compiled(data.alpha, None, X), model(data.alpha, None, X), atol=1e-6)


def test_it_exports(model, tmp_path):
    pytest.importorskip("onnxruntime", minversion="1.32")
    assert mno.export(model, tmp_path / "model.onnx").error < 1e-4


def test_it_inverts(model):
    true = torch.tensor([[1.3, 1.6]]).double()
    found = mno.invert(model, None, X, wave(true, X), noise=1e-3)
    assert torch.allclose(found.alpha.double().flatten(), true[0], atol=5e-3)


def test_its_spread_grows_away_from_the_runs(model):
    alpha = torch.cat([tasks(1), torch.tensor([[2.1, 2.1], [2.6, 2.6]])])
    spread = model.spread(alpha, None)[:, 0]
    assert (spread.diff() > 0).all() and model.covariance(alpha, None).diagonal().diff().min() > 0
    assert model(torch.full((1, 2), 1e30).double(), None, X).isfinite().all()


def test_a_new_one_says_that_it_needs_runs():
    new = mno.KernelMNO(2, None, 1)
    with pytest.raises(ValueError, match="call fit first"):
        new(tasks(1), None, X)
    assert kernel(waves(12), model=new) is new and error(new, waves(12)) < 1e-3
