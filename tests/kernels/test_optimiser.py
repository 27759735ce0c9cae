"""The GPU's SOAP step against the plain-torch one in float64."""

import math

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import mno_ext as mno
from emulation.harness import emulated
from mno_ext.ops import libraries
from mno_ext.training.soap import MAX_ROTATED_AXIS, Soap

gpus = pytest.mark.parametrize("machine", ["emulated-float32", "gpu-float32"], indirect=True)
emulation = pytest.mark.parametrize("machine", ["emulated-float32"], indirect=True)

SHAPES = st.lists(st.sampled_from([1, 2, 3, 17, 33]), max_size=4).filter(
    lambda shape: math.prod(shape) < 2500
)


def noise(seed, shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def optimiser(shapes, *place, **options):
    """Beside the `shapes`, it has a stacked parameter and one in a subspace."""
    shapes = [*shapes, (3, 4, 5), (6, 40)]
    parameters = [noise(i, shape).to(*place).requires_grad_() for i, shape in enumerate(shapes)]
    subspaces = {parameters[-1]: noise(0, (40, 3)).to(*place)}
    return Soap(parameters, subspaces=subspaces, stacked=parameters[-2:-1], **options)


def step(soap, rate=0.3):
    for index, parameter in enumerate(soap.parameters):
        parameter.grad = noise(99 * soap.steps + index, parameter.shape).to(parameter)
    soap.step(rate)


def twins(machine, shapes, before, **options):
    """In float64 and on the kernels, in one state: close eigenvalues' bases follow the rounding."""
    exact = optimiser(shapes, torch.float64, **options)
    fused = optimiser(shapes, machine.device, torch.float32, **options)
    for _ in range(before):
        step(exact)
    fused.load_state_dict(exact.state_dict())
    with torch.no_grad():
        for ours, theirs in zip(fused.parameters, exact.parameters, strict=True):
            ours.copy_(theirs)
    fused._torch_step = None
    for stack in fused.stacks:
        stack.refresh_bases = None
    return exact, fused


def state(soap):
    leaves = pytree.tree_leaves([soap.parameters, soap.state_dict()])
    return [torch.as_tensor(leaf).detach().cpu().double() for leaf in leaves]


def assert_same_state(fused, exact):
    for found, expected in zip(state(fused), state(exact), strict=True):
        assert (found - expected).norm() <= 1e-4 * expected.norm()


@gpus
@settings(
    max_examples=15,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(SHAPES, max_size=3), st.integers(1, 5), st.sampled_from([0.0, 0.9, 0.999]))
@example([[2, MAX_ROTATED_AXIS + 1, 3], [70, 35], [70, 35], [1500], [600, 2]], 4, 0.9)
def test_steps_of_any_shape(machine, shapes, before, beta):
    options = {"betas": (beta, 0.95), "weight_decay": 0.1, "factors_every": 2}
    exact, fused = twins(machine, shapes, before, **options)
    for _ in range(2):
        step(exact), step(fused)
    assert_same_state(fused, exact)


@gpus
@pytest.mark.parametrize(
    "shapes",
    [
        [(6, 7), (6, 7), (9,), (1, 5)],
        [(3, 5, 4), (2, 1, 2), (2, 3, 2, 3)],
        [(70, 33)],
        [(2, 3)] * 50 + [(rows, columns) for rows in range(2, 8) for columns in range(4, 10)],
    ],
    ids=["matrices", "more-axes", "several-tiles", "several-launches-a-round"],
)
def test_new_bases(machine, shapes):
    exact, fused = twins(machine, shapes, 15, factors_every=1, bases_every=15)
    step(exact), step(fused)
    assert_same_state(fused, exact)


@gpus
def test_a_long_axis(machine):
    """A factor that is nearly diagonal keeps the comparison well conditioned."""
    size = MAX_ROTATED_AXIS if machine.kind == "gpu" else 131  # the emulation's time is cubic
    exact, fused = twins(machine, [(1, size)], 1, bases_every=1)
    factor = noise(0, (size, size)) / size + torch.diag(1 + noise(1, (size,)).argsort() / size)
    for soap in (exact, fused):
        soap.stacks[0].factors[2].copy_(factor + factor.T)
        step(soap)
    assert_same_state(fused, exact)


@gpus
@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("scale", [0, 1e-22, 1e-19, 1, 1e15])
def test_singular_and_subnormal_factors_give_orthogonal_bases(machine, backend, scale, monkeypatch):
    def normal_qr(columns, qr=torch.linalg.qr):
        assert ((columns == 0) | (columns.square() >= torch.finfo().tiny)).all()
        return qr(columns)

    monkeypatch.setattr(torch.linalg, "qr", normal_qr)
    weight = torch.zeros(9, 20, device=machine.device, requires_grad=True)
    soap = Soap([weight], factors_every=1, bases_every=2)
    with mno.backend(backend):
        for number in range(7):
            rows = torch.tensor([0, 0, 1e-21, 1, 1, 0, 1e-10, 0, 0])[:, None]
            weight.grad = (scale * rows * noise(number, (20,))).to(weight)
            soap.step(0.1)
    assert weight.isfinite().all()
    for (basis,) in soap.stacks[0].bases.values():
        torch.testing.assert_close((basis.T @ basis).cpu(), torch.eye(len(basis)))


@gpus
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1e-21), (torch.float64, 1e-158)])
def test_the_first_bases_come_from_normal_numbers_on_the_cpu(machine, dtype, scale, monkeypatch):
    """The products of these gradients are subnormal."""
    grams, eigh = [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda gram: grams.append(gram) or eigh(gram))
    weight = torch.zeros(3, 4, device=machine.device, dtype=dtype, requires_grad=True)
    weight.grad = (torch.tensor([[1], [scale], [0]], dtype=dtype) * noise(0, (4,))).to(weight)
    Soap([weight]).step(0.1)
    assert len(grams) == 2 and weight.isfinite().all()
    for gram in grams:
        assert gram.is_cpu and ((gram == 0) | (gram.square() >= torch.finfo(gram.dtype).tiny)).all()


@gpus
def test_a_gradient_that_is_nan_shows_in_the_weights(machine):
    _, fused = twins(machine, [(5, 6)], 1, factors_every=1, bases_every=2)
    for _ in range(2):
        fused.parameters[0].grad = torch.full((5, 6), torch.nan, device=machine.device)
        fused.step(0.1)
    assert fused.parameters[0].isnan().all() and fused.parameters[1].isfinite().all()


@gpus
def test_a_resumed_optimiser_repeats_bit_for_bit(machine):
    (_, first), (_, second) = (twins(machine, [(5, 6), (7,)], 1, bases_every=3) for _ in range(2))
    step(first), step(second), step(second)
    second.load_state_dict(first.state_dict())
    with torch.no_grad():
        torch._foreach_copy_(second.parameters, first.parameters)
    for _ in range(3):
        step(first), step(second)
    assert all(map(torch.equal, state(first), state(second)))


@emulation
def test_repeating_a_call_takes_the_next_step(machine, monkeypatch):
    """As a CUDA graph does, with the same addresses and numbers."""
    options = {"factors_every": 1, "weight_decay": 0.1}
    (exact, fused), rate, calls = twins(machine, [(5, 6), (7,)], 2, **options), torch.ones(()), []
    launch = libraries.launch
    monkeypatch.setattr(libraries, "launch", lambda *call: calls.append(call))
    step(fused, rate)
    (call,) = calls
    for value in (0.3, 0.1, 0.2):
        rate.fill_(value)
        launch(*call)
        for parameter, gradient in zip(exact.parameters, call[5], strict=True):
            parameter.grad = gradient.double()
        exact.step(value)
    fused.steps = exact.steps
    assert_same_state(fused, exact)


@pytest.mark.parametrize("machine", ["gpu-float32"], indirect=True)
def test_a_captured_period_replays(machine):
    pair = [twins(machine, [(5, 6)], 1, factors_every=2, bases_every=4)[1] for _ in range(2)]
    gradients = [torch.randn_like(parameter) for parameter in pair[0].parameters]
    rate, graph = torch.tensor(0.1, device="cuda"), torch.cuda.CUDAGraph()

    def period(soap):
        for _ in range(4):
            for parameter, gradient in zip(soap.parameters, gradients, strict=True):
                parameter.grad = gradient
            soap.step(rate)

    captured, eager = pair
    period(captured), period(eager)
    with torch.cuda.graph(graph):
        period(captured)
    for value in (0.3, 0.2):
        rate.fill_(value)
        graph.replay(), period(eager)
    assert all(map(torch.equal, captured.parameters, eager.parameters))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*arguments, **options or {})


@emulation
def test_a_step_is_a_few_launches_and_nothing_else(machine):
    model = mno.SeparableMNO(3, 64, 2, (16, 64, 96), (64, 128, 128))
    soap = Soap(model.parameters())
    soap.steps, gradients = 1, [torch.zeros_like(p) for p in soap.parameters]
    with emulated().on(runs=False):
        step(soap)
    with emulated().on(runs=False) as launches, Operations() as operations:
        for _ in range(soap.bases_every):
            for parameter, gradient in zip(soap.parameters, gradients, strict=True):
                parameter.grad = gradient
            soap.step(0.1)
    assert operations.names == {"empty"}  # the workspace, from torch's cache
    assert len(launches) / soap.bases_every <= 6.5
