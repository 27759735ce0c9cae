"""The registered operators and the compiled module, called directly."""

import contextlib
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from mno_ext import ops
from mno_ext.ops import libraries
from mno_ext.ops.sparse import make_plan, planned_indices
from zoo import KINDS, assert_near, every_kind, inputs, make

LIBRARY = libraries.library(torch.device("cpu"))
REFUSALS = (ValueError, TypeError, IndexError, AttributeError, RuntimeError)


def quick(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


def detached(arguments):
    return pytree.tree_map_only(torch.Tensor, lambda t: t.detach().clone(), arguments)


def exercise(kind):
    model = make(kind, channels=2, fourier_features=1)
    alpha, u, x = (t.requires_grad_() for t in inputs(model))
    mask, target = torch.rand(2, 3, 5) < 0.7, torch.randn(2, 3, 5, 2, requires_grad=True)
    (model(alpha, u, x, mask=mask).sum() + model(alpha, u, x, target)).backward()


def operator_calls(kind):
    """Valid arguments for each of the operators."""
    calls = {}

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "mno_ext":
                calls[operator] = detached(args)
            return operator(*args, **(kwargs or {}))

    with Record():
        exercise(kind)
    assert len(calls) == 5
    return list(calls.items())


def module_calls(kind):
    """Valid arguments for each function of the compiled module."""
    spy = mock.Mock(wraps=LIBRARY)
    with mock.patch.object(libraries, "library", lambda device: spy):
        exercise(kind)
        ops.matmul(torch.randn(2, 3, 4), torch.randn(5, 4).T)
    return [(getattr(LIBRARY, c[0]), detached(c.args)) for c in spy.method_calls if c[0] != "fits"]


@pytest.fixture(scope="module", params=[operator_calls, module_calls])
def calls(request):
    return [call for kind in KINDS for call in request.param(kind)]


@every_kind
def test_opcheck(kind):
    """The point stage is the same for all models, and tracing it with dynamic sizes is slow."""
    for operator, arguments in operator_calls(kind):
        if kind == "separable":
            torch.library.opcheck(operator, arguments)
        elif "samples" in operator.name():
            checks = "test_schema", "test_autograd_registration", "test_faketensor"
            torch.library.opcheck(operator, arguments, test_utils=checks)


def freed(tensor):
    view = tensor.new_empty(tensor.numel() + 4)[4:].view(tensor.shape)
    view.untyped_storage().resize_(0)
    return view


# No argument that is read may take any of these forms.
WRONG = {
    "float64": lambda t: t.double(),
    "int8": lambda t: t.to(torch.int8),
    "meta": lambda t: t.new_empty(t.numel() + 4, device="meta")[4:].view(t.shape),
    "sparse": lambda t: t.to_sparse(),
    "another axis": lambda t: t[None],
    "numpy": lambda t: t.numpy(),
    "text": lambda t: "tensor",
}
# These can be valid, since the sizes come from the arguments.
ODD = {
    "shorter": lambda t: torch.atleast_1d(t)[..., 1:].contiguous(),
    "fewer rows": lambda t: torch.atleast_1d(t)[1:].contiguous(),
    "longer": lambda t: torch.cat([torch.atleast_1d(t)] * 2, -1),
    "more rows": lambda t: torch.cat([torch.atleast_1d(t)] * 2),
    "empty": lambda t: torch.atleast_1d(t)[:0],
    "scalar": lambda t: t.new_zeros(()),
    "flat": lambda t: t.flatten(),
    "transposed": lambda t: t.transpose(0, -1),
    "expanded": lambda t: t.new_zeros(()).expand(t.shape),
    "none": lambda t: None,
}
NUMBERS = [-1, 0, 4, 2**31 - 1, 2**40, -(2**63), float("nan"), None, "1"]


def test_a_wrong_tensor_in_any_place_is_refused(calls):
    for function, arguments in calls[: len(calls) // len(KINDS)] + calls[-6:]:
        leaves, structure = pytree.tree_flatten(arguments)
        function(*arguments)
        for index, leaf in enumerate(leaves):
            if not isinstance(leaf, torch.Tensor) or not leaf.numel():
                continue
            is_context = isinstance(arguments[0], tuple) and index == 0
            for name, change in WRONG.items():
                if is_context and name not in ("meta", "numpy", "text"):
                    continue  # this one only names the device
                changed = [*leaves[:index], change(leaf), *leaves[index + 1 :]]
                with pytest.raises(REFUSALS):
                    function(*pytree.tree_unflatten(changed, structure))
                    pytest.fail(f"{function} took {name} as its argument {index}")


@quick(700)
@given(data=st.data())
def test_no_arguments_crash(calls, data):
    function, arguments = data.draw(st.sampled_from(calls))
    arguments = list(detached(arguments))
    for _ in range(data.draw(st.integers(1, 3))):
        holder, index = arguments, data.draw(st.integers(0, len(arguments) - 1))
        value = holder[index]
        if isinstance(value, list | tuple) and value:
            at = data.draw(st.integers(0, len(value) - 1))
            if data.draw(st.integers(0, 3)) == 0:
                holder[index] = data.draw(st.sampled_from([value[:at], value[at:], value * 2]))
                continue
            holder[index] = holder = list(value)
            index, value = at, value[at]
        if isinstance(value, torch.Tensor):
            holder[index] = ODD[data.draw(st.sampled_from(list(ODD)))](value)
        else:
            holder[index] = data.draw(st.sampled_from(NUMBERS))
    if not isinstance(function, torch._ops.OpOverload) and isinstance(arguments[0], list):
        arguments[0] = tuple(arguments[0])
    with contextlib.suppress(*REFUSALS):
        function(*arguments)
    # Nothing was corrupted on the way.
    assert torch.equal(ops.matmul(torch.eye(3), torch.eye(3)), torch.eye(3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (freed, "memory behind"),
        (torch._neg_view, "contiguous"),
        (lambda t: torch.frombuffer(bytearray(99), dtype=t.dtype, count=4, offset=1), "aligned"),
    ],
    ids=["freed", "negated", "unaligned"],
)
def test_memory_that_is_not_what_it_seems(change, message):
    a = torch.ones(1, 1, 2, 2)
    bad = change(a)
    with pytest.raises(ValueError, match=message):
        LIBRARY.matmul((a, 0, 0, 1), bad if bad.ndim == 4 else bad.view_as(a), a, a.clone())


def test_a_call_entirely_on_another_device():
    a = WRONG["meta"](torch.ones(1, 1, 2, 2))
    with pytest.raises(ValueError, match="device"):
        LIBRARY.matmul((a, 0, 0, 1), a, a, a)


@pytest.fixture(scope="module")
def sparse_calls():
    return [call for call in operator_calls("pruned") if "samples" in call[0].name()]


@quick(150)
@given(data=st.data())
def test_a_corrupted_plan_reads_nothing_outside_its_tensors(sparse_calls, data):
    """Indices are validated when a plan is made; the kernels only clamp them."""
    operator, (*arguments, plan, activation, precision) = data.draw(st.sampled_from(sparse_calls))
    words = st.sampled_from([-1, 2**31 - 1, -(2**31)]) | st.integers(0, 40)
    plan = plan.clone()
    for at, word in data.draw(st.lists(st.tuples(st.integers(0, len(plan) - 1), words))):
        plan[at : at + data.draw(st.integers(1, 40))] = word
    for result in operator(*arguments, plan, activation, precision):
        assert (result.abs() < 1e4).all()


def test_a_plan_for_other_ranks_is_refused(sparse_calls):
    for operator, (*arguments, plan, activation, precision) in sparse_calls:
        other = make_plan(planned_indices(plan, (2, 3, 4)), (2, 3, 5))
        for wrong in (other, plan[:-1], plan[:-12], plan[:3]):
            with pytest.raises(ValueError, match=r"other ranks|theta must have shape"):
                operator(*arguments, wrong, activation, precision)


@quick(80)
@given(
    sizes=st.tuples(*[st.integers(0, 70)] * 3),
    batches=st.tuples(*[st.sampled_from([(), (1,), (3,), (2, 1), (2, 3)])] * 2),
    views=st.tuples(*[st.sampled_from(["plain", "transposed", "strided", "negated"])] * 2),
)
def test_matmul_is_exact_on_small_integers(sizes, batches, views):
    def operand(batch, view, rows, columns):
        values = torch.randint(-4, 5, (*batch, rows, 2 * columns)).float()[..., ::2]
        return {
            "plain": values.contiguous(),
            "transposed": values.mT.contiguous().mT,
            "strided": values,
            "negated": torch._neg_view(values.contiguous()),
        }[view]

    torch.manual_seed(0)
    a, b = operand(batches[0], views[0], *sizes[:2]), operand(batches[1], views[1], *sizes[1:])
    with mock.patch.object(LIBRARY, "matmul", wraps=LIBRARY.matmul) as kernel:
        assert torch.equal(ops.matmul(a, b), a @ b)
    assert kernel.called == all(sizes)


@pytest.mark.parametrize(
    ("a", "b"), [((3,), (3, 4)), ((4, 3), (3,)), ((2, 1, 2, 4, 3), (3, 2)), ((70, 600), (600, 90))]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_matmul_takes_what_torch_takes(a, b, dtype):
    a, b = torch.randn(a, dtype=dtype), torch.randn(b, dtype=dtype)
    assert_near(ops.matmul(a, b), a.double() @ b.double(), 1e-5)


@pytest.mark.parametrize(("a", "b"), [((2, 3), (4, 2)), ((2, 3), (1, 2)), ((2, 3, 3), (3, 3, 3))])
def test_matmul_refuses_shapes_that_do_not_fit(a, b):
    with pytest.raises(ValueError, match="must have shape"):
        ops.matmul(torch.ones(a), torch.ones(b))
