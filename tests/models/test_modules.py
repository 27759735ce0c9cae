"""A user's own networks, and changes to the built-in ones, are never skipped."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrizations, prune

import mno_ext as mno
from zoo import LOSS_STEP, assert_near, both_layouts, every_kind, gradients, inputs, make, new, runs


def step(model, *given):
    loss = model(*given)
    return loss, *gradients(loss, model)


@every_kind
@both_layouts
@pytest.mark.parametrize("name", ["alpha_branch", "u_branch", "trunk"])
def test_an_own_module_gives_what_the_same_built_in_one_gives(kind, x, name):
    options = {"channels": 2, "fourier_features": 1}
    model = make(kind, **options)
    if getattr(model, name) is None:
        with pytest.raises(ValueError, match=f"no {name}"):
            new(kind, **{name: nn.Identity()})
        return
    twin = copy.deepcopy(model)
    setattr(twin, name, nn.Sequential(getattr(twin, name)))
    given = *inputs(model, x), torch.randn(2, 3, 5, 2), torch.rand(2, 3, 5) < 0.7
    with runs(["samples", "samples_backward"] if name == "trunk" else LOSS_STEP):
        found = step(twin, *given)
    assert_near(found, step(model, *given))


def test_the_constructor_leaves_own_modules_as_they_are():
    own = {"alpha_branch": nn.Linear(2, 2), "u_branch": nn.Linear(3, 3), "trunk": nn.Linear(2, 4)}
    before = copy.deepcopy(own)
    model = new(clip=50.0, **own)
    alpha, u, x = inputs(model)
    features = (network(t) for network, t in zip(before.values(), (alpha[:, 0], u, x), strict=True))
    assert_near(model(alpha, u, x), torch.einsum("pkl,ap,aik,aijl->aij", model.theta, *features))


@pytest.mark.parametrize("name", ["u_branch", "trunk"])
def test_an_own_module_of_the_wrong_size(name):
    model = new(**{name: nn.LazyLinear(1)})
    with pytest.raises(ValueError, match=rf"{name} must map .* but returned \(\d+, 1\)"):
        model(*inputs(model))


HOOKS = ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"]


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("path", ["", "u_branch", "trunk", "trunk.layers.0", "u_branch.layers.1"])
def test_hooks_are_called(hook, path):
    model, seen = make(), []
    given = *(t.requires_grad_() for t in inputs(model)), torch.randn(2, 3, 5)
    expected = step(model, *given)
    with getattr(model.get_submodule(path), f"register_{hook}")(lambda *_: seen.append(path)):
        loss = model(*given)
        assert_near([loss, *gradients(loss, model, *given[:3])[3:]], expected)
    assert seen == [path]
    with runs(LOSS_STEP):
        step(model, *given)


def test_a_hook_on_every_module_is_called():
    model, seen = make(), []
    with every_module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(*inputs(model))
    assert model.trunk.layers[0] in seen and model.u_branch in seen


def without_bias(network):
    network.layers[0].bias = None


def another_layer(network):
    network.layers[0] = nn.Sequential(network.layers[0], nn.Softplus())


def another_forward(network):
    network.layers[0].forward = lambda rows, old=network.layers[0].forward: old(rows).sin()


@pytest.mark.parametrize("name", ["u_branch", "trunk"])
@pytest.mark.parametrize(
    "change",
    [
        without_bias,
        another_layer,
        another_forward,
        lambda network: setattr(network, "activation", "tanh"),
        lambda network: network.layers[0].register_forward_hook(lambda _, __, out: 2 * out),
        lambda network: parametrizations.spectral_norm(network.layers[0]).eval(),
        lambda network: prune.l1_unstructured(network.layers[0], "weight", 0.5),
    ],
    ids=["no bias", "layer", "forward", "activation", "hook", "parametrization", "torch prune"],
)
def test_a_changed_network_is_run_as_it_is(name, change):
    model = make("mionet")
    alpha, u, x = inputs(model)
    before = model(alpha, u, x)
    change(getattr(model, name))
    y = model(alpha, u, x)
    assert not torch.allclose(y, before)
    coefficients = model.alpha_branch(alpha) * model.u_branch(u)
    assert_near(y, (coefficients[:, :, None] * model.trunk(x)).sum(-1))


def test_tied_weights_add_their_gradients():
    model = make(depth=2)
    model.u_branch.layers[1] = model.alpha_branch.layers[1] = model.trunk.layers[1]
    given = *inputs(model), torch.randn(2, 3, 5)
    with runs(LOSS_STEP):
        found = step(model, *given)
    with mno.backend("reference"):
        assert_near(found, step(model, *given))


@pytest.mark.parametrize("kind", ["separable", "mno", "deeponet", "mionet"])
def test_a_model_made_on_the_meta_device_takes_a_state_dict(kind):
    model = make(kind)
    with torch.device("meta"):
        twin = new(kind)
    twin.to_empty(device="cpu")
    for buffer in twin.buffers():
        buffer.zero_()
    twin.load_state_dict(model.state_dict())
    given = inputs(model)
    assert torch.equal(twin(*given), model(*given))
