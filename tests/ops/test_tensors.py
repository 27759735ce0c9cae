"""Dtypes, autocast, strides, empty tensors and the choice of back end."""

import copy
import pickle

import pytest
import torch

import mno_ext as mno
from oracle import sample
from zoo import (
    FORWARD,
    LOSS_STEP,
    OUTPUT_STEP,
    assert_near,
    both_layouts,
    every_kind,
    exact,
    gradients,
    inputs,
    make,
    runs,
)


def step(model, *given):
    loss = model(*given)
    return loss, *gradients(loss, model)


@every_kind
def test_autocast_on_a_cpu_keeps_the_float32_kernels(kind):
    model = make(kind, fourier_features=2)
    alpha, u, x = inputs(model)
    given = alpha, u.bfloat16(), x, torch.randn(2, 3, 5)
    with torch.autocast("cpu"), runs(LOSS_STEP):
        found = step(model, *given)
    assert all(map(torch.equal, found, step(model, *given)))
    with torch.autocast("cpu"), mno.backend("reference"):
        assert_near(model(*given), found[0], 0.05)


def test_autocast_with_a_module_of_your_own():
    model = make(u_branch=torch.nn.Linear(3, 3))
    given = *inputs(model), torch.randn(2, 3, 5)
    with torch.autocast("cpu"), runs(LOSS_STEP):
        found = step(model, *given)
    assert_near(found, step(model, *given), 0.05)


@every_kind
def test_float64_trains_and_predicts(kind):
    model = make(kind)
    given = *inputs(model), torch.randn(2, 3, 5)
    with runs([]):
        found = step(*exact(model, *given))
    assert all(t.dtype == torch.float64 for t in found)
    assert_near(step(model, *given), found)


@every_kind
def test_float64_data_on_a_float32_model(kind):
    model = make(kind)
    given = *inputs(model), torch.randn(2, 3, 5)
    with runs(OUTPUT_STEP):
        found = step(model, *(t.double() for t in given))
    assert found[0].dtype == torch.float64
    assert_near(found, step(model, *given))


def test_integer_inputs_and_a_bfloat16_model():
    model = make()
    given = [t.mul(2).round() for t in inputs(model)]
    y = model(*given)
    assert torch.equal(model(*(t.long() for t in given)), y)
    assert_near(model.bfloat16()(*given), y, 0.05)


def strided(tensor):
    return torch.stack([tensor, -tensor], -1).transpose(0, -2).contiguous().transpose(0, -2)[..., 0]


@every_kind
@both_layouts
def test_non_contiguous_inputs_and_parameters(kind, x):
    model = make(kind)
    given = *inputs(model, x), torch.randn(2, 3, 5), torch.rand(2, 3, 5) < 0.7
    expected = step(model, *given)
    for parameter in model.parameters():
        parameter.data = strided(parameter.data)
    views = [strided(t.float()).to(t.dtype) for t in given[:4]]
    assert not any(t.is_contiguous() for t in views)
    with runs(LOSS_STEP):
        found = step(model, *views, given[4].mT.contiguous().mT)
    assert all(map(torch.equal, found, expected))


@every_kind
def test_expanded_inputs_and_gradients(kind):
    model = make(kind)
    leaves = [t.requires_grad_() for t in sample(model, (2, 1), (1, 3), points=5)]
    alpha, u, x = leaves
    with runs(OUTPUT_STEP):
        y = model(alpha.expand(2, 3, -1), u.expand(2, 3, -1), x.expand(2, 3, -1, -1))
        found = y, *gradients(y.sum(), model, *leaves)  # the gradient of a sum is expanded too
    y = model(*leaves)
    assert_near(found, [y, *gradients((y * torch.ones_like(y)).sum(), model, *leaves)])


@every_kind
@pytest.mark.parametrize(
    ("alpha", "u", "x", "points"),
    [((0,), (0,), (), 5), ((0,), (0,), (0,), 5), ((2, 1), (1, 0), (), 5), ((2,), (2,), (2,), 0)],
)
def test_empty_tensors(kind, alpha, u, x, points):
    model = make(kind, channels=2)
    given = sample(model, alpha, u, x, points)
    with mno.backend("native"):
        y = model(*given)
        assert model(*given, target=y.detach()).isnan()  # as mse_loss
    assert y.shape == (*torch.broadcast_shapes(alpha, u), points, 2)
    assert not any(g.any() for g in gradients(y.sum(), model))


@every_kind
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_equal_and_independent(kind, duplicate):
    model = make(kind)
    given, twin = inputs(model), duplicate(model)
    y = model(*given)
    for tensor in model.state_dict().values():
        tensor.zero_()
    with runs(FORWARD):
        assert torch.equal(twin(*given), y)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    model = make()
    given = *inputs(model), torch.randn(2, 3, 5)
    with mode(), runs(FORWARD):
        loss = model(*given)
    assert not loss.requires_grad
    assert_near(loss, model(*given), 1e-6)


def test_the_meta_device_gives_shapes_but_never_unwritten_values():
    model = make(channels=2)
    given = inputs(model)
    model.trunk.layers[0].to("meta")
    with pytest.raises(ValueError, match="on cpu and meta"):
        model(*given)
    assert model.to("meta")(*(t.to("meta") for t in given)).shape == (2, 3, 5, 2)


def test_backends_nest_and_are_restored_after_an_error():
    model = make()
    given = inputs(model)
    with mno.backend("reference"):
        with pytest.raises(KeyError), mno.backend("native"):
            with runs(FORWARD):
                model(*given)
            raise KeyError
        with runs([]):
            model(*given)
    with pytest.raises(ValueError, match="'cuda'"), mno.backend("cuda"):
        pass


def test_native_raises_where_auto_falls_back():
    model = make()
    alpha, u, x = inputs(model)
    with mno.backend("native"):
        with pytest.raises(RuntimeError, match="plain torch"):
            torch.func.vmap(model)(alpha, u, x)
        with pytest.raises(RuntimeError, match="float64"):
            model.double()(alpha, u, x)


def test_a_gradient_that_torch_knows_to_be_zero_has_no_memory():
    model = make()
    found = gradients(model(*inputs(model)).sgn().sum(), model)
    assert not any(each.any() for each in found)
