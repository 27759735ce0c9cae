"""torch.compile keeps the kernels; an exported program needs none."""

import pytest
import torch
from torch import func
from torch.autograd import grad

import mno_ext as mno
from mno_ext.models import Affine, Scaling
from zoo import (
    FORWARD,
    LOSS_STEP,
    OUTPUT_STEP,
    assert_near,
    every_kind,
    exact,
    gradients,
    inputs,
    make,
    runs,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@every_kind
def test_fullgraph_loss(kind):
    model = make(kind, channels=2, fourier_features=1, clip=3.0)
    given = *inputs(model), torch.randn(2, 3, 5, 2), torch.rand(2, 3, 5) < 0.7
    with runs(LOSS_STEP):
        loss = torch.compile(model, fullgraph=True, backend="aot_eager")(*given)
        found = loss, *gradients(3 * loss, model)
    assert_near(found, [loss := model(*given), *gradients(3 * loss, model)], 1e-6)


def test_inductor():
    model = make()
    unit = Affine(0.5, 2, -1, 1)
    model.scaling = Scaling(alpha=unit, u=unit, x=unit, y=unit)
    alpha, u, x = inputs(model, x=())
    x.requires_grad_()
    with runs(OUTPUT_STEP):
        y = torch.compile(model, fullgraph=True)(alpha, u, x)
        found = y, *gradients(y.sum(), model, x)
    assert_near(found, [y := model(alpha, u, x), *gradients(y.sum(), model, x)])


def test_new_sizes_and_a_new_backend_are_noticed():
    model = make().requires_grad_(False)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for points, backend in [(5, "auto"), (9, "auto"), (11, "auto"), (11, "reference")]:
        given = inputs(model, points=points)
        with mno.backend(backend), runs(FORWARD if backend == "auto" else []):
            y = compiled(*given)
        assert_near(y, model(*given))


@pytest.mark.parametrize("argument", [1, 2], ids=["u", "x"])
def test_dynamo_does_not_fix_the_backward_pass(argument):
    """allow_in_graph leaves each stage's backward pass its choice of the reference."""
    model = make()
    given = inputs(model)

    def second(call, *given):
        leaf = given[argument].requires_grad_()
        (first,) = grad(call(*given).square().sum(), leaf, create_graph=True)
        return grad(first.square().sum(), leaf)

    expected = second(*exact(model, *given))
    assert_near(second(torch.compile(model, fullgraph=True, backend="eager"), *given), expected)


def test_a_compiled_transform():
    model = make()
    alpha, u, x = inputs(model)

    def slope(x):
        return func.jvp(lambda x: model(alpha, u, x), (x,), (torch.ones_like(x),))[1]

    expected = grad(model(alpha, u, x.requires_grad_()).sum(), x)[0].sum(-1)
    assert_near(torch.compile(slope, fullgraph=True, backend="aot_eager")(x.detach()), expected)


@pytest.mark.parametrize(
    ("kind", "strict"), [("separable", False), ("separable", True), ("pruned", False)]
)
def test_an_exported_program_is_plain_torch_with_gradients(kind, strict):
    model = make(kind)
    program = torch.export.export(model, inputs(model), strict=strict)
    assert not any(
        "mno_ext" in str(node.target) for node in program.graph.nodes if node.op == "call_function"
    )
    alpha, u, x = inputs(model)
    x.requires_grad_()
    with runs([]):
        found = (y := program.module()(alpha, u, x)), *grad(y.sum(), x)
    assert_near(found, [y := model(alpha, u, x), *grad(y.sum(), x)])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_traced_model_is_plain_torch():
    model = make()
    given = inputs(model)
    with runs([]):
        y = torch.jit.trace(model, inputs(model), check_trace=False)(*given)
    assert_near(y, model(*given))
