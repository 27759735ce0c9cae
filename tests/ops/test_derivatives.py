"""Every way to differentiate a model gives the right values, and never a silent zero."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, grad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import mno_ext as mno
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
    launches,
    make,
    runs,
)

with_and_without_target = pytest.mark.parametrize("fused", [False, True], ids=["output", "loss"])


def as_function(model, fused):
    """The model as a function of all its inputs and parameters, and a point to take it at."""
    names, parameters = zip(*model.named_parameters(), strict=True)
    given = [*inputs(model), *([torch.randn(2, 3, 5)] if fused else [])]

    def function(*tensors):
        weights = dict(zip(names, tensors[len(given) :], strict=True))
        return func.functional_call(model, weights, tensors[: len(given)])

    return function, [t.detach().to(parameters[0]).requires_grad_() for t in (*given, *parameters)]


@every_kind
@with_and_without_target
def test_gradcheck_and_gradgradcheck_in_float64(kind, fused):
    function, point = as_function(make(kind, fourier_features=1).double(), fused)
    assert gradcheck(function, point, fast_mode=True)
    assert gradgradcheck(function, point, fast_mode=True)


@pytest.mark.filterwarnings("ignore:Input #.* requires gradient and is not a double")
@every_kind
@with_and_without_target
def test_gradcheck_and_gradgradcheck_on_the_kernels(kind, fused):
    function, point = as_function(make(kind), fused)
    options = {"eps": 4e-3, "atol": 2e-4, "rtol": 1e-2, "fast_mode": True}
    with mno.backend("native"), launches() as calls:
        assert gradcheck(function, point, **options)
        assert gradgradcheck(function, point, **options)
    assert {call.args[0] for call in calls} == set(LOSS_STEP)


@every_kind
@pytest.mark.parametrize("argument", range(3), ids=["alpha", "u", "x"])
def test_transforms(kind, argument):
    model = make(kind)
    given = inputs(model, x=())

    def scalar(model, *given):
        return lambda t: model(*given[:argument], t, *given[argument + 1 :]).sin().sum()

    f, point = scalar(model, *given), given[argument]
    truth, wide = scalar(*exact(model, *given)), point.double()
    first = torch.autograd.functional.jacobian(truth, wide)
    second = torch.autograd.functional.hessian(truth, wide)
    with runs([]):
        assert_near(func.grad(f)(point), first)
        assert_near(func.jvp(f, (point,), (first.float(),))[1], first.square().sum())
        assert_near(func.jacfwd(func.jacfwd(f))(point), second)
        assert_near(func.hessian(f)(point), second)


@every_kind
def test_vmap_gives_outputs_and_gradients_per_sample(kind):
    model = make(kind)
    alpha, u, x = inputs(model)
    target, weights = torch.randn(2, 3, 5), dict(model.named_parameters())
    assert_near(func.vmap(model)(alpha, u, x), model(alpha, u, x))

    def loss(weights, *given):
        return func.functional_call(model, weights, given)

    found = func.vmap(func.grad(loss), (None, 0, 0, 0, 0))(weights, alpha, u, x, target)
    for i in range(2):
        with runs(LOSS_STEP):
            expected = gradients(model(alpha[i], u[i], x[i], target[i]), model)
        assert_near([each[i] for each in found.values()], expected)


@every_kind
def test_forward_mode(kind):
    model = make(kind)
    alpha, u, x = inputs(model)
    tangent, step = torch.randn_like(x), 1e-5
    truth, *wide = exact(model, alpha, u, x)
    ahead, behind = (truth(*wide[:2], wide[2] + s * tangent.double()) for s in (step, -step))
    with forward_ad.dual_level():
        y = model(alpha, u, forward_ad.make_dual(x, tangent))
        assert_near(forward_ad.unpack_dual(y).tangent, (ahead - behind) / (2 * step))


def residual_gradients(call, model, alpha, u, x, *target):
    """A physics loss: the gradients of a second derivative, with a first one beside it."""
    x = x.clone().requires_grad_()
    (first,) = grad(call(alpha, u, x, *target).sum(), x, create_graph=True)
    (second,) = grad(first[..., 0].sum(), x, create_graph=True)
    loss = (first + second).square().sum()
    return first, second, *grad(loss, [model.u_branch.layers[0].weight, model.trunk.layers[0].bias])


@every_kind
@both_layouts
@with_and_without_target
def test_backward_in_grad_mode_stays_differentiable(kind, x, fused):
    model = make(kind)
    given = *inputs(model, x), *([torch.randn(2, 3, 5)] if fused else [])
    truth, *wide = exact(model, *given)
    with launches() as calls:
        found = residual_gradients(model, model, *given)
    assert [call.args[0] for call in calls[:2]] == FORWARD
    assert_near(found, residual_gradients(truth, truth, *wide))


@every_kind
@with_and_without_target
def test_backward_under_a_transform_of_a_native_forward(kind, fused):
    """The backward pass is linear in the output's gradient, which each transform must see."""
    model = make(kind)
    alpha, u, x = (t.requires_grad_() for t in inputs(model))
    with runs(FORWARD):
        y = model(alpha, u, x, torch.randn(2, 3, 5) if fused else None)

    def pull(v, **options):
        return grad(y, (u, x), v, retain_graph=True, **options)

    v = torch.randn(2, *y.shape)
    expected = [torch.stack(pair) for pair in zip(pull(v[0]), pull(v[1]), strict=True)]
    with runs([]):
        assert_near(func.vmap(pull)(v), expected)
        assert_near(pull(v, is_grads_batched=True), expected)
        with forward_ad.dual_level():
            duals = pull(forward_ad.make_dual(v[0], v[1]))
            tangents = [forward_ad.unpack_dual(dual).tangent for dual in duals]
    assert_near(tangents, [each[1] for each in expected])


@every_kind
def test_scaled_loss_and_retain_graph(kind):
    model = make(kind)
    given = *inputs(model), torch.randn(2, 3, 5)
    with runs([*LOSS_STEP, "samples_backward", "samples_backward"]):
        loss = model(*given)
        plain = gradients(loss, model, retain_graph=True)
        scaled = gradients(-1024 * loss, model, retain_graph=True)
        again = gradients(loss, model)
    assert all(map(torch.equal, plain, again))
    assert_near(scaled, [-1024 * g for g in plain], 1e-6)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_weight_changed_before_backward_is_an_error():
    model = make()
    y = model(*inputs(model))
    with torch.no_grad():
        model.trunk.layers[0].weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@every_kind
def test_only_the_inputs_of_a_frozen_model(kind):
    model = make(kind).requires_grad_(False)
    given = *inputs(model), torch.randn(2, 3, 5)
    for argument in range(4):
        found = []
        for call, *tensors in ((model, *(t.clone() for t in given)), exact(model, *given)):
            leaf = tensors[argument].requires_grad_()
            found += grad(call(*tensors), leaf)
        assert_near(*found)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model = make()
    alpha, u, x = inputs(model)
    given = alpha, u, x.requires_grad_(), torch.randn(2, 3, 5)
    checkpoint(model, *given, use_reentrant=reentrant).backward()
    assert_near([t.grad for t in (x, *model.parameters())], gradients(model(*given), model, x))


def test_trainable_frequencies_get_their_gradient():
    model = make(fourier_features=2)
    model.frequencies = torch.nn.Parameter(model.frequencies)
    truth, *wide = exact(model, *(given := inputs(model)))
    assert_near(gradients(model(*given).sum(), model), gradients(truth(*wide).sum(), truth))


def test_a_module_in_front_of_the_model_is_trained():
    model, encoder = make(), torch.nn.Linear(3, 3)
    alpha, u, x = inputs(model)
    with runs(OUTPUT_STEP):
        found = gradients(model(alpha, encoder(u), x).sum(), encoder)
    with mno.backend("reference"):
        assert_near(found, gradients(model(alpha, encoder(u), x).sum(), encoder))
