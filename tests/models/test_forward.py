"""What the four models compute: their formulas, the loss, masks and the clip."""

import pytest
import torch
from torch.nn.functional import mse_loss

import mno_ext as mno
from mno_ext.models import MODELS
from oracle import sample
from zoo import (
    FORWARD,
    LOSS_STEP,
    assert_near,
    both_layouts,
    every_kind,
    gradients,
    inputs,
    launches,
    make,
    new,
    runs,
)

both_backends = pytest.mark.parametrize("backend", ["native", "reference"])


def dense_theta(model):
    if model.pattern is None:
        return model.theta
    return torch.zeros(model.factors).index_put(tuple(model.pattern.indices), model.theta, True)


def formula(kind, model, alpha, u, x):
    """The paper's sum for one sample, from the networks as ordinary modules."""
    tau = model.trunk(x)
    if kind == "deeponet":
        return tau @ (
            model.u_branch(torch.cat([t for t in (alpha, u) if t is not None])) @ model.theta
        )
    left = torch.ones(1) if alpha is None else model.alpha_branch(alpha)
    right = torch.ones(1) if u is None else model.u_branch(u)
    if kind == "mionet":
        return tau @ (left * right)
    if kind == "mno":
        return tau @ (left[:, None] * (1 if u is None else right.view(len(left), -1))).flatten()
    return torch.einsum("pkl,p,k,jl->j", dense_theta(model), left, right, tau)


@every_kind
@pytest.mark.parametrize("absent", [{}, {"alpha_dim": None}, {"u_dim": None}], ids=str)
def test_each_model_is_its_formula(kind, absent):
    model = make(kind, **absent)
    alpha, u, x = sample(model, (4,), (4,), (4,))
    rows = zip(*([None] * 4 if t is None else t for t in (alpha, u, x)), strict=True)
    with runs(FORWARD):
        y = model(alpha, u, x)
    assert_near(y, torch.stack([formula(kind, model, *row) for row in rows]))
    assert all(g.layout == torch.strided and g.any() for g in gradients(y.sum(), model))


def test_deeponet_without_theta():
    model = make("deeponet", ranks=(4,))
    alpha, u, x = sample(model, (), ())
    assert_near(model(alpha, u, x), model.trunk(x) @ model.u_branch(torch.cat([alpha, u])))


def test_channels_and_fourier_features():
    model = make("mionet", x_dim=1, channels=3, fourier_features=2)
    alpha, u, x = sample(model, (), ())
    phase = torch.pi * x * torch.tensor([1, 2])
    tau = model.trunk(torch.cat([x, phase.sin(), phase.cos()], 1)).unflatten(1, (-1, 3))
    assert_near(model(alpha, u, x), model.alpha_branch(alpha) * model.u_branch(u) @ tau)


@every_kind
@pytest.mark.parametrize(
    ("alpha", "u", "x"),
    [
        ((3, 1), (3, 3), ()),
        ((3, 1), (1, 3), (1, 3)),
        ((1, 3), (3, 1), (3, 1)),
        ((1, 1),) * 2 + ((3, 3),),
    ],
)
def test_broadcasting_pairs_the_right_axes_when_sizes_are_equal(kind, alpha, u, x):
    model = make(kind)
    alpha, u, x = sample(model, alpha, u, x, points=4)
    full = alpha.expand(3, 3, -1), u.expand(3, 3, -1), x.expand(3, 3, -1, -1)
    loop = [
        formula(kind, model, *row) for row in zip(*(t.flatten(0, 1) for t in full), strict=True)
    ]
    assert_near(model(alpha, u, x), torch.stack(loop).view(3, 3, 4))


@every_kind
@pytest.mark.parametrize(("x", "points"), [((), 7), ((4, 1), 28), ((1, 5), 35), ((4, 5), 140)])
def test_each_network_runs_once_per_row(kind, x, points):
    model = make(kind)
    given = sample(model, (4, 1), (1, 5), x, points=7)
    expected = [20, points] if kind == "deeponet" else [4, 5, points]
    with launches() as calls:
        model(*given)
    fused = [branch[0] for branch in calls[0].args[3:5] if len(branch) > 1] + [calls[1].args[3]]
    assert [rows.shape[:-1].numel() for rows in fused] == expected

    seen = {}
    networks = [n for n in (model.alpha_branch, model.u_branch, model.trunk) if n is not None]
    for network in networks:
        network.register_forward_hook(lambda n, _, out: seen.setdefault(n, []).append(len(out)))
    model(*given)
    assert [seen[network] for network in networks] == [[count] for count in expected]


@every_kind
@both_layouts
@pytest.mark.parametrize("channels", [None, 2])
def test_the_loss_is_mse_loss_in_every_gradient(kind, x, channels):
    model = make(kind, channels=channels)
    given = inputs(model, x)
    y = model(*given).detach()
    model.clip = float(y.abs().flatten().sort().values[-9:-7].mean())
    leaves = [t.requires_grad_() for t in (*given, torch.randn_like(y))]
    with runs(LOSS_STEP):
        loss = model(*leaves)
        found = loss, *gradients(loss, model, *leaves)
    with mno.backend("reference"):
        loss = mse_loss(model(*leaves[:3]), leaves[3])
    assert_near(found, [loss, *gradients(loss, model, *leaves)])


@every_kind
@both_layouts
@both_backends
def test_padded_samples_agree_with_a_loop(kind, x, backend):
    model, counts = make(kind, channels=2), torch.tensor([7, 0, 3])
    alpha, u, x = sample(model, (3,), (3,), (3,) if x else (), points=8)
    mask, target = torch.arange(8) < counts[:, None], torch.randn(3, 8, 2)
    x[~mask if x.ndim == 3 else 7], target[~mask] = torch.nan, torch.inf
    leaves = [t.requires_grad_() for t in (alpha, u, x, target)]
    with mno.backend(backend):
        y, loss = model(alpha, u, x, mask=mask), model(*leaves, mask)
    found = gradients(loss, model, *leaves)

    each = x.expand(3, 8, 2)
    loop = torch.cat([model(alpha[i], u[i], each[i, :n]) for i, n in enumerate(counts)])
    expected = mse_loss(loop, target[mask])
    assert_near([y[mask], loss, *found], [loop, expected, *gradients(expected, model, *leaves)])
    assert not y[~mask].any() and not found[3][~mask].any() and not found[2][x.isnan()].any()


@both_backends
def test_masks_that_broadcast_or_are_empty(backend):
    model = make()
    given, target = inputs(model), torch.randn(2, 3, 5)
    with mno.backend(backend):
        for mask in (torch.arange(5) < 3, torch.rand(2, 1, 5) < 0.6):
            assert torch.equal(
                model(*given, target, mask),
                model(*given, target, mask.repeat(*((2, 3, 1) if mask.ndim == 1 else (1, 3, 1)))),
            )
        loss = model(*given, target, torch.zeros(5, dtype=torch.bool))
    assert loss == 0 and not any(g.any() for g in gradients(loss, model))


@every_kind
@both_backends
def test_the_clip_bounds_values_stops_gradients_and_passes_nan(kind, backend):
    model = make(kind)
    alpha, u, x = inputs(model)
    with mno.backend(backend):
        free = model(alpha, u, x).detach()
        model.clip = float(free.abs().flatten().sort().values[14:16].mean())
        y = model(alpha, u, x.requires_grad_())
        assert torch.equal(y, free.clamp(-model.clip, model.clip))
        (slope,) = torch.autograd.grad(y.sum(), x)
        assert torch.equal(slope.any(-1), free.abs() < model.clip)

        u[1, 2, 0] = torch.nan
        spoiled = model(alpha, u, x).isnan()
        assert spoiled[1, 2].all() and spoiled.sum() == 5
        assert model(alpha, u, x, free).isnan()


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("clip", [1e-3, 1.0])
def test_a_new_model_starts_inside_the_clip(kind, clip):
    for seed in range(3):
        torch.manual_seed(seed)
        default = MODELS[kind](4, 50, 2, fourier_features=4, clip=clip)
        for model in (default, new(kind, clip=clip, activation="relu")):
            y = model(*sample(model, (8, 1), (8, 8)))
            assert 0 < y.abs().max() < clip
