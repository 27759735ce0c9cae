import math
from dataclasses import astuple, replace

import pytest
import torch

from mno_ext import MNO, Dataset, DeepONetC, MIONet, SeparableMNO, fit, theory
from mno_ext.models import Affine, ConvBranch, Scaling

KINDS = {
    "separable": (SeparableMNO, (2, 3, 4)),
    "sparse": (SeparableMNO, (2, 3, 4)),
    "mno": (MNO, (2, 3)),
    "deeponet": (DeepONetC, (3,)),
    "deeponet with theta": (DeepONetC, (3, 4)),
    "mionet": (MIONet, (3,)),
}


def build(name, **options):
    torch.manual_seed(0)
    kind, ranks = KINDS[name]
    model = kind(2, 5, 1, ranks, **{"width": 8, "depth": 2, "activation": "relu", **options})
    return model.pruned(0.5) if name == "sparse" else model


def inputs():
    return torch.randn(6, 1, 2), torch.randn(6, 4, 5), torch.randn(9, 1)


def scaled(model):
    def affine(columns):
        return Affine(torch.randn(columns), 0.5 + torch.rand(columns), -9, 9)

    model.scaling = Scaling(alpha=affine(2), u=affine(5), x=affine(1), y=affine(2))
    return model


def test_a_network_is_measured_as_def_2_2_counts():
    first = torch.tensor([[1.0, 0], [0, -7], [2, 2]]), torch.tensor([0.0, 1, 0])
    last = torch.tensor([[1.0, 0, 0], [1, 1, 0]]), torch.tensor([0.0, 3])
    found = theory.measure_network(theory.ReluNetwork([first, last]), torch.tensor([[2.0, 0]]))
    assert found == theory.NetworkClass(2, 2, depth=2, width=3, nonzeros=8, weight=7, output=6)
    assert replace(found, width=4).includes(found)
    assert not replace(found, weight=6.9).includes(found)


def test_a_model_is_measured_as_def_2_4_counts():
    model, data = build("separable", clip=3.0), inputs()
    found = theory.measure(model, *data)
    assert (found.clip, found.theta) == (3, model.theta.abs().max())
    assert [f.outputs for f in found.networks.values()] == [2, 3, 4]
    assert found.networks["b"].output == pytest.approx(model.u_branch(data[1]).abs().max().item())
    assert theory.measure(model).includes(found) and not found.includes(theory.measure(model))
    assert found.architecture.log_theta_entries == pytest.approx(math.log(24))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "gelu"}, "activation='gelu'"),
        ({"fourier_features": 2}, "fourier_features=2"),
        ({"periodic": {0: 0.7}}, "a periodic axis"),
        ({"clip": None}, "no clip"),
    ],
)
def test_a_model_outside_def_2_4_is_refused_with_the_reason(name, options, reason):
    model = build(name, **{"clip": 1.0, **options})
    with pytest.raises(ValueError, match=rf"because it has {reason}\."):
        theory.measure(model)
    assert theory.measure(model, strict=False).networks["tau"].width == 8


def test_a_smooth_network_is_outside_def_2_2_unless_it_is_affine():
    model = build("separable", activation="tanh", depth=(0, 2, 2))
    with pytest.raises(ValueError, match="activation='tanh'"):
        theory.measure_network(model.trunk)
    assert theory.measure_network(model.trunk, strict=False).depth == 3
    assert theory.measure_network(model.alpha_branch).depth == 1


def test_a_bounded_fit_is_in_def_2_4_only_with_the_papers_networks():
    torch.manual_seed(0)
    alpha, u, x = 1 + torch.rand(20, 2), 1 + torch.rand(20, 3), torch.linspace(0, 1, 64)[:, None]
    data = Dataset(alpha=alpha, u=u, x=x, y=alpha[:, :1] * u[:, :1].square() * x.T.cos() - 2)
    options = dict(steps=5, width=8, bounds=theory.Bounds(0.1, 0.3, 0.5), progress=False)
    with pytest.raises(ValueError, match=r"activation='gelu', fourier_features=\d+, no clip"):
        theory.measure(fit(data, **options))
    model = fit(data, **options, activation="relu", fourier_features=0, clip=6.0)
    found = theory.measure(model, alpha, u, x)
    assert found.clip == 6 and found.theta <= 0.1
    assert all(f.weight <= 0.3 and f.output <= 0.5 for f in found.networks.values())


def scalar_network(inputs):
    return (inputs + 1) * 8 + 9 * 8 + 9


K1, K2, K3, K23 = (scalar_network(n) for n in (1, 5, 2, 7))


@pytest.mark.parametrize(
    ("name", "source", "half", "extra"),
    [
        ("separable", "Lemma 3.16", 24 + 3 * K2 + 4 * K1 + 2 * K3, 0),
        ("sparse", "Lemma 3.16", 12 + 3 * K2 + 4 * K1 + 2 * K3, 0),
        ("mno", "Remark 3.18", 2 * (3 * (K1 + K2) + K3), 0),
        ("deeponet", "Lemma 3.21", 3 + 3 * K1 + 3 * K23, 3 * 8),
        ("deeponet with theta", "Lemma 3.21", 12 + 4 * K1 + 3 * K23, 3 * 8),
        ("mionet", "Lemma 3.16", 3 + 3 * (K1 + K2 + K3), 0),
    ],
)
def test_complexity_counts(name, source, half, extra):
    model = build(name)
    stored = sum(parameter.numel() for parameter in model.parameters())
    expected = theory.Complexity(2 * half, 2 * (half + extra), stored, source, relu=True)
    assert theory.complexity(model) == expected
    assert not theory.complexity(build(name, activation="gelu")).relu


@pytest.mark.parametrize("name", KINDS)
def test_a_model_with_one_input_frozen_is_a_relu_network_within_the_count(name):
    model = scaled(build(name, clip=0.7, channels=2, fourier_features=1).double())
    alpha, u, x = (torch.randn(shape, dtype=torch.float64) for shape in [(7, 2), (7, 5), (1, 1)])
    for level in (0.7, None):
        model.clip = level
        phi, psi = theory.freeze(model, x[0], u=u[0]), theory.freeze(model, x[0], alpha=alpha[0])
        torch.testing.assert_close(phi(alpha), model(alpha, u[:1], x)[:, 0])
        torch.testing.assert_close(psi(u), model(alpha[:1], u, x)[:, 0])
    for network in (phi, psi):
        assert theory.measure_network(network).nonzeros <= theory.complexity(model).symmetric_bound


def test_only_the_concatenated_form_is_one_relu_network_of_both_inputs():
    model, (alpha, u, x) = build("deeponet"), inputs()
    both = torch.cat([alpha[:, 0], u[:, 0]], dim=1).double()
    expected = model(alpha[:, 0], u[:, 0], x[:1])
    torch.testing.assert_close(theory.freeze(model, x[0])(both).float(), expected)
    with pytest.raises(ValueError, match=r"Remark 3\.7"):
        theory.freeze(build("separable"), x[0])
    with pytest.raises(ValueError, match="relu"):
        theory.freeze(build("deeponet", activation="tanh"), x[0])


@pytest.mark.parametrize("name", KINDS)
def test_projection_enters_the_class_and_then_changes_nothing(name):
    model, data = scaled(build(name, channels=2, fourier_features=2)), inputs()
    bounds = theory.Bounds(theta=0.3, weight=0.1, output=0.01)
    assert not bounds.contains(model, *data)
    bounds.project(model, *data)
    assert bounds.contains(model, *data)
    found = theory.measure(model, *data, strict=False)
    assert model.theta is None or found.theta <= 0.3
    assert all(f.weight <= 0.1 and f.output <= 0.01 for f in found.networks.values())
    before = [parameter.clone() for parameter in model.parameters()]
    bounds.project(model, *data)
    assert all(map(torch.equal, before, model.parameters()))


@pytest.mark.parametrize("name", ["separable", "sparse", "deeponet with theta"])
def test_a_free_theta_absorbs_the_output_bound(name):
    model, data = build(name, channels=2), inputs()
    before = model(*data)
    theory.Bounds(output=0.01).project(model, *data)
    assert theory.Bounds(output=0.01).contains(model, *data)
    torch.testing.assert_close(model(*data), before)


@pytest.mark.parametrize("bound", ["theta", "weight", "output"])
def test_membership_checks_each_bound(bound):
    model, data = build("separable"), inputs()
    assert theory.Bounds(**{bound: 99}).contains(model, *data)
    assert not theory.Bounds(**{bound: 0.05}).contains(model, *data)


def test_a_model_learns_while_it_is_projected_after_every_step():
    model, (alpha, u, x) = build("separable", width=16), inputs()
    target = (alpha[..., :1] * 0.3 + u[..., :1] * 0.2) * x.T.cos()
    bounds = theory.Bounds(theta=1, weight=1, output=1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(150):
        optimizer.zero_grad()
        (model(alpha, u, x) - target).square().mean().backward()
        optimizer.step()
        bounds.project(model, alpha, u, x)
    assert bounds.contains(model, alpha, u, x)
    assert (model(alpha, u, x) - target).norm() < 0.15 * target.norm()


def test_an_absent_input_and_padded_points():
    model = SeparableMNO(None, 5, 1, (1, 3, 4), width=8, depth=1)
    u, x = torch.ones(2, 5), torch.tensor([[[0.5], [math.nan]], [[1.0], [2.0]]])
    bounds = theory.Bounds(output=0.01)
    bounds.project(model, None, u, x)
    assert bounds.contains(model, None, u, x)
    assert list(theory.measure(model, strict=False).networks) == ["b", "tau"]


@pytest.mark.parametrize("name", KINDS)
def test_periodic_axes_and_affine_branches(name):
    model = scaled(build(name, channels=2, periodic={0: 0.7}, depth=(0, 0, 2), activation="gelu"))
    alpha, u, x = data = inputs()
    psi = theory.freeze(model, x[0].numpy(), alpha=alpha[0, 0])
    torch.testing.assert_close(psi(u[0]).float(), model(alpha[0], u[0], x[:1])[:, 0])
    bounds = theory.Bounds(output=0.01)
    bounds.project(model, *data)
    assert bounds.contains(model, alpha, u, x + 3 * 0.7)
    found = theory.measure(model, *(values.numpy() for values in data), strict=False).networks
    assert found["tau"].output == pytest.approx(0.01, rel=1e-3)
    assert (found["b"].depth, found["b"].width) == (1, 0)
    assert not theory.complexity(build(name, periodic={0: 0.7})).relu


@pytest.mark.parametrize("grid", [(11,), (9, 3), (5, 6, 2)])
def test_a_convolution_is_measured_as_its_matrix(grid):
    torch.manual_seed(0)
    branch, layers = ConvBranch(grid, 2, 3, 1, "relu").double().requires_grad_(False), []
    branch.convolutions[0].weight[:, :, 0] = 0
    branch.convolutions[1].weight *= 50  # so that the largest weight is one that follows an average
    pool = getattr(torch.nn.functional, f"avg_pool{len(grid)}d")
    shape = (1, *grid)
    for layer, window in zip(branch.convolutions, [1, *branch.windows], strict=True):
        units = torch.eye(math.prod(shape), dtype=torch.float64).view(-1, *shape)
        fields = pool(units, window, ceil_mode=True)
        matrix, bias = layer._conv_forward(fields, layer.weight, None), layer(0 * fields[:1])
        layers.append((matrix.flatten(1).T, bias.flatten()))
        shape = bias.shape[1:]
    literal = theory.ReluNetwork(layers + [(layer.weight, layer.bias) for layer in branch.layers])
    rows = torch.randn(4, math.prod(grid), dtype=torch.float64)
    torch.testing.assert_close(literal(rows), branch(rows))
    found, expected = (astuple(theory.measure_network(n, rows)) for n in (branch, literal))
    assert found == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("name", ["separable", "mno", "mionet"])
def test_a_convolutional_model_is_counted_and_bounded(name):
    model, data = build(name, u_shape=(5,), clip=1.0), inputs()
    model.u_branch.dropout = 0.5
    bounds = theory.Bounds(weight=0.2, output=0.01)
    bounds.project(model, *data)
    assert bounds.contains(model, *data) and model.u_branch.training
    assert theory.measure(model, *data) == theory.measure(model.eval(), *data)
    assert theory.complexity(model).bound > theory.complexity(build(name)).bound


def test_a_warped_input_has_no_relu_network():
    model, (alpha, u, x) = scaled(build("separable", channels=2)), inputs()
    model.scaling.alpha = Affine([0, 0], 1, -9, 9, knee=[0.1, 0])
    assert not theory.complexity(model).relu
    with pytest.raises(ValueError, match="a warped alpha"):
        theory.measure(model)
    with pytest.raises(ValueError, match="warps alpha"):
        theory.freeze(model, x[0], u=u[0, 0])
    psi = theory.freeze(model, x[0], alpha=alpha[0, 0])
    torch.testing.assert_close(psi(u[0]).float(), model(alpha[0], u[0], x[:1])[:, 0])


def test_what_cannot_be_measured_is_named():
    alpha, u, x = inputs()
    with pytest.raises(ValueError, match=r"alpha\[:, None\]"):
        theory.measure(build("deeponet"), alpha[:, 0], u, x)
    with pytest.raises(ValueError, match="one of the four models, got ReluNetwork"):
        theory.complexity(theory.clip_network(1))


def test_a_refused_projection_leaves_the_model_as_it_was():
    model, bounds = build("separable", u_branch=torch.nn.Linear(5, 3)), theory.Bounds(0.1, 0.1, 0.1)
    before = [parameter.clone() for parameter in model.parameters()]
    with pytest.raises(ValueError, match="pass alpha, u and x"):
        bounds.project(model)
    with pytest.raises(ValueError, match="own networks"):
        bounds.project(model, *inputs())
    assert all(map(torch.equal, before, model.parameters()))
    with pytest.raises(ValueError, match="theta must be positive"):
        theory.Bounds(theta=0)
