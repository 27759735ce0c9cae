"""`SpectralMNO` as a function: between nodes, across frames, and under torch's transforms."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import functional_call, grad, jvp, vmap

import mno_ext as mno
from mno_ext.models.spectral.grid import Grid

NODES = [torch.tensor([0.0, 0.1, 0.3, 0.6, 1.0]), torch.arange(8) / 4, torch.linspace(1, 2, 9)]


def build(dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {"depth": 2, "ranks": (2, 4), "channels": 2}
    model = mno.SpectralMNO(3, 144, 3, nodes=NODES, axes=(1, 2), periodic={1: 2.0}, **sizes)
    x = torch.rand(7, 3) + torch.tensor([0, 0, 1])
    return model.to(dtype), *(
        each.to(dtype) for each in (torch.randn(4, 3), torch.randn(4, 144), x)
    )


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(0, 999), st.booleans())
def test_polynomials_are_exact_between_uneven_nodes(counts, seed, shared):
    generator = torch.Generator().manual_seed(seed)
    nodes = [(torch.rand(n, generator=generator) + 4).double().cumsum(0) for n in counts]
    grid = Grid(nodes, [len(counts) - 1], None)
    degrees = torch.tensor([min(5, n - 1) for n in counts])

    def polynomial(x):
        return (x**degrees).prod(-1)

    values = polynomial(torch.cartesian_prod(*nodes).view(grid.frames, grid.size, -1))
    low, high = (torch.stack([each[end] for each in nodes]) for end in (0, -1))
    x = low + (high - low) * torch.rand(1 if shared else 2, 5, len(counts), generator=generator)
    found = grid.sample(lambda i, k: ((1 + i)[:, None] * values[k])[..., None], 2, x, None)
    torch.testing.assert_close(found[..., 0], torch.tensor([[1], [2]]) * polynomial(x))


def test_growing_gaps_do_not_magnify_errors():
    nodes = torch.tensor([1, 2, 5, 10, 20, 50, 100, 200]).double()
    x, noise = torch.linspace(1, 200, 500).double(), 0.003 * (-1) ** torch.arange(8)
    values = ((-nodes / 50).exp() + noise)[None, :, None]
    found = Grid([nodes], [0], None).sample(lambda *_: values, 1, x[None, :, None], None)
    assert (found.flatten() - (-x / 50).exp()).abs().max() < 0.08


def test_a_point_does_not_depend_on_the_others():
    model, alpha, u, between = build()
    nodes = torch.cartesian_prod(*NODES)
    whole, order = model(alpha, u, nodes), torch.randperm(len(nodes))[:50]
    torch.testing.assert_close(model(alpha, u, nodes[order]), whole[:, order])
    torch.testing.assert_close(model(alpha, u, nodes[144:216]), whole[:, 144:216])
    mixed = model(alpha, u, torch.cat([nodes[order], between]))
    torch.testing.assert_close(mixed[:, :50], whole[:, order])
    torch.testing.assert_close(mixed[:, 50:], model(alpha, u, between))
    own = nodes.view(5, 72, 3)[[3, 0, 4, 3]]
    expected = whole.view(4, 5, 72, 2)[range(4), [3, 0, 4, 3]]
    torch.testing.assert_close(model(alpha, u, own), expected)


def test_it_repeats_along_a_periodic_axis():
    model, alpha, u, x = build(torch.float64)
    torch.testing.assert_close(model(alpha, u, x + torch.tensor([0, -6, 0])), model(alpha, u, x))


def test_no_samples_or_points_give_an_empty_result():
    model, alpha, u, x = build()
    assert model(alpha[:0], u[:0], x).shape == (0, 7, 2)
    assert model(alpha, u, x[:0]).shape == (4, 0, 2)


def test_gradients_of_both_orders_are_right():
    model, alpha, u, x = build(torch.float64)
    inputs = [each[:2].requires_grad_() for each in (alpha, u, x)]
    assert torch.autograd.gradcheck(model, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(model, inputs, fast_mode=True)


def test_a_derivative_at_a_node_is_not_lost():
    model, alpha, u, _ = build(torch.float64)
    x, step = torch.cartesian_prod(*NODES)[100:103].double(), torch.tensor([0, 1e-5, 0]).double()
    expected = (model(alpha, u, x + step) - model(alpha, u, x)) / 1e-5
    found = model.derivative(alpha, u, x, (0, 1, 0))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_the_kernels_agree_with_plain_torch_under_torch_func():
    model, alpha, u, x = build()

    def results():
        weights = dict(model.named_parameters())
        each = vmap(grad(lambda w, a, v: functional_call(model, w, (a, v, x)).sum()), (None, 0, 0))
        return (
            torch.autograd.grad(model(alpha, u, x).square().sum(), list(weights.values())),
            each(weights, alpha, u),
            jvp(lambda v: model(alpha, v, x), (u,), (torch.ones_like(u),)),
            vmap(lambda points: model(alpha, u, points))(x[:, None]),
        )

    with mno.backend("reference"):
        expected = results()
    torch.testing.assert_close(results(), expected, atol=2e-4, rtol=2e-4)


def test_it_compiles_as_one_graph():
    model, alpha, u, x = build()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    found, expected = (each(alpha, u.requires_grad_(), x) for each in (compiled, model))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), u) for y in (found, expected)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes": [np.arange(8)[::-1].copy()]}, "increasing"),
        ({"nodes": [np.arange(7)]}, "whole fields of 7 nodes"),
        ({"periodic": {0: 7.0}}, "divide its period"),
        ({"axes": (1,)}, "one to three axes"),
        ({"columns": torch.full((1, 8, 1), 8)}, "integers below 8"),
        ({"ranks": (4, 4, 4)}, "two integers"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        mno.SpectralMNO(None, 8, 1, **{"nodes": [np.arange(8)]} | changes)
