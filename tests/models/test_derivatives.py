import pytest
import torch
from torch import nn

import mno_ext as mno
from mno_ext.models import Affine
from surrogate_cases import NAMES, build


def inputs(per_sample=False, dtype=torch.float64):
    x = torch.rand(*[2, 3] * per_sample, 7, 2, dtype=dtype) * 2 - 1
    return torch.randn(2, 1, 3, dtype=dtype), torch.randn(2, 3, 5, dtype=dtype), x


def by_autograd(model, alpha, u, x, order):
    """Reverse mode through the forward pass, with the points repeated for each sample."""
    points = x.expand(2, 3, -1, -1).clone().requires_grad_()
    y = model(alpha, u, points)
    channels = list(y.unbind(-1)) if model.channels else [y]
    for axis, count in enumerate(order):
        for _ in range(count):
            slopes = [torch.autograd.grad(c.sum(), points, create_graph=True) for c in channels]
            channels = [slope[..., axis] for (slope,) in slopes]
    return torch.stack(channels, -1).view(y.shape)


def assert_agrees(model, order, per_sample=False):
    model, arguments = model.double(), inputs(per_sample)
    found, expected = model.derivative(*arguments, order), by_autograd(model, *arguments, order)
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(found, expected)
    gradients = (
        torch.autograd.grad(d.square().sum(), list(model.parameters()), materialize_grads=True)
        for d in (found, expected)
    )
    torch.testing.assert_close(*gradients)
    return found


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients_equal_autograd(name, per_sample):
    assert_agrees(build(name, channels=2 if per_sample else None), (0, 2), per_sample)


@pytest.mark.parametrize("order", [(0, 0), (1, 0), (1, 1), (2, 1)])
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "silu", "scaled": False, "fourier_features": 0},
        {"activation": "tanh", "channels": 3},
        {"knee": [0.1, 0], "periodic": {1: 0.7}},
    ],
)
def test_orders(order, options):
    assert_agrees(build(**options), order)


def test_own_trunk_and_clip():
    trunk = nn.Sequential(nn.Linear(10, 8), nn.Softplus(), nn.Linear(8, 12))
    assert_agrees(build(trunk=trunk, channels=2, activation="relu"), (1, 1))
    model = build()
    model.clip = float(model(*inputs()).abs().median().detach())
    assert (assert_agrees(model, (0, 1)) == 0).any()


@pytest.mark.parametrize("activation", ["gelu", "silu", "tanh"])
def test_float32_loaded_and_without_grad(activation, tmp_path):
    model, arguments = build(activation=activation), inputs(dtype=torch.float32)
    mno.save(model, tmp_path / "model.safetensors")
    with torch.no_grad():
        found = mno.load(tmp_path / "model.safetensors").derivative(*arguments, order=(0, 2))
    assert found.dtype == torch.float32 and not found.requires_grad
    expected = by_autograd(model.double(), *(t.double() for t in arguments), (0, 2))
    assert (found - expected).norm() < 1e-5 * expected.norm()


def test_units_that_float32_cannot_square():
    model, (alpha, u, x) = build(), inputs()
    model.scaling.x = Affine(0, 1, -1, 1)
    expected = model.derivative(alpha, u, x, (2, 0))
    model.scaling.x = Affine(1e-25, 1e-30, 0, 1)
    found = model.derivative(alpha, u, 1e-25 + 1e-30 * x, (2, 0))
    torch.testing.assert_close(found * 1e-60, expected, rtol=1e-3, atol=1e-3)


def test_padding_gives_zeros_and_no_nan():
    model, (alpha, u, x) = build(knee=[0.1, 0]), inputs(per_sample=True)
    mask = torch.rand(2, 3, 7) < 0.6
    padded = x.masked_fill(~mask[..., None], torch.nan).requires_grad_()
    found = model.derivative(alpha, u, padded, (1, 1), mask=mask)
    torch.testing.assert_close(found, model.derivative(alpha, u, x, (1, 1)) * mask)
    (found.sum() + model(alpha, u, padded, mask=mask).sum()).backward()
    assert all(t.grad.isfinite().all() for t in (padded, *model.parameters()))


def test_the_trunk_runs_once_for_shared_points():
    model, rows = build(), []
    model.trunk.register_forward_hook(lambda _, given, __: rows.append(len(given[0])))
    model.derivative(*inputs(), order=(0, 2))
    assert rows == [7]


def test_absent_arguments_and_one_axis():
    model, x = mno.MIONet(None, 4, 1, width=8).double(), torch.rand(5, 1, dtype=torch.float64)
    u = torch.randn(3, 4, dtype=torch.float64)
    expected = (model(None, u, x + 1e-6) - model(None, u, x - 1e-6)) / 2e-6
    torch.testing.assert_close(model.derivative(None, u, x, order=1), expected)


@pytest.mark.parametrize("own", [False, True])
def test_relu_has_a_first_derivative_only(own):
    trunk = nn.Sequential(nn.Linear(10, 8), nn.LeakyReLU(), nn.Linear(8, 6))
    model = build(trunk=trunk) if own else build(activation="relu")
    assert_agrees(model, (0, 1))
    for order in ((0, 2), (1, 1)):
        with pytest.raises(ValueError, match=r"ReLU trunk.*gelu"):
            model.derivative(*inputs(), order)


@pytest.mark.parametrize("order", [2, (1,), (0, -1), (0, 1.5), (0, 0, 1), "xx"])
def test_bad_orders(order):
    with pytest.raises(ValueError, match="order"):
        build().derivative(*inputs(), order)


def test_the_general_route_works_in_inference_mode():
    model, rows = mno.SeparableMNO(1, 1, 1, (2, 2, 2), 4, activation="gelu"), torch.rand(3, 1)
    with torch.inference_mode():
        found = mno.Surrogate.derivative(model, *rows.repeat(3, 1, 1), 1)
    assert found.any() and torch.allclose(found, model.derivative(rows, rows, rows, 1), atol=1e-6)
