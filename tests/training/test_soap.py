import math
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

import mno_ext as mno
from mno_ext.training.soap import MAX_ROTATED_AXIS, Soap


def run(shapes, gradient_of, steps, rate=0.01, **options):
    parameters = [torch.nn.Parameter(torch.zeros(shape, dtype=torch.float64)) for shape in shapes]
    optimiser = Soap(parameters, **options)
    for step in range(steps):
        for index, parameter in enumerate(parameters):
            parameter.grad = gradient_of(step, index, parameter.detach())
        optimiser.step(rate)
    return [parameter.detach() for parameter in parameters]


def noise(seed, shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@pytest.mark.parametrize("shape", [(), (7,), (1, MAX_ROTATED_AXIS + 1)])
def test_without_a_rotation_it_is_adam(shape):
    expected = torch.nn.Parameter(torch.zeros(shape, dtype=torch.float64))
    adam = torch.optim.Adam([expected], lr=0.01, betas=(0.9, 0.99), eps=0)
    for step in range(25):
        expected.grad = noise(step, shape)
        adam.step()
    (found,) = run([shape], lambda step, *_: noise(step, shape), 25, betas=(0.9, 0.99), eps=0)
    torch.testing.assert_close(found, expected.detach())


def test_stacked_parameters_move_as_they_would_alone():
    shapes = [(3, 4, 5), (5,), (3, 4, 5)]
    together = run(shapes, lambda step, index, p: noise(3 * step + index, p.shape), 45)
    (alone,) = run(shapes[2:], lambda step, _, p: noise(3 * step + 2, p.shape), 45)
    torch.testing.assert_close(together[2], alone)


def test_rotating_the_gradients_rotates_the_path():
    """Adam lacks this property, and a basis applied on the wrong axis or side would too."""
    rotations = [torch.linalg.qr(noise(size, (size, size))).Q for size in (3, 4, 5)]

    def rotate(tensor):
        return torch.einsum("abc,ai,bj,ck->ijk", tensor, *rotations)

    (plain,) = run([(3, 4, 5)], lambda step, _, p: noise(step, p.shape), 45)
    (rotated,) = run([(3, 4, 5)], lambda step, _, p: rotate(noise(step, p.shape)), 45)
    torch.testing.assert_close(rotated, rotate(plain))


def test_a_weight_in_a_subspace_moves_as_its_coordinates_would():
    basis = noise(0, (9, 4))
    weight = torch.nn.Parameter(torch.zeros(4, 9, dtype=torch.float64))
    optimiser = Soap([weight], subspaces={weight: basis})
    for step in range(25):
        weight.grad = noise(step, (4, 9))
        optimiser.step(0.01)
    (coordinates,) = run([(4, 4)], lambda step, *_: noise(step, (4, 9)) @ basis, 25)
    torch.testing.assert_close(weight.detach(), coordinates @ basis.T)


SHAPES = st.lists(st.sampled_from([1, 2, 3, 17, 70]), max_size=4).filter(
    lambda s: math.prod(s) < 1e5
)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(SHAPES, min_size=1, max_size=4), st.integers(1, 5), st.integers(1, 4))
@example([[3, MAX_ROTATED_AXIS + 1, 5], [70, 70], [70, 70], [70, 3]], 4, 3)
def test_the_kernel_takes_the_same_step_as_float64(shapes, before, threads):
    """From one state, since the bases of nearly equal eigenvalues follow the rounding."""
    shapes = [*shapes, [70, 40]]

    def make(dtype):
        parameters = [noise(i, shape).to(dtype).requires_grad_() for i, shape in enumerate(shapes)]
        subspaces = {parameters[-1]: noise(0, (3, 40)).T.to(dtype)}
        return Soap(parameters, subspaces=subspaces, weight_decay=0.1, factors_every=2)

    def step(optimiser):
        for index, parameter in enumerate(optimiser.parameters):
            parameter.grad = noise(9 * optimiser.steps + index, parameter.shape).to(parameter.dtype)
        optimiser.step(0.3)

    exact, fused = make(torch.float64), make(torch.float32)
    for _ in range(before):
        step(exact)
    fused.load_state_dict(exact.state_dict())
    with torch.no_grad():
        torch._foreach_copy_(fused.parameters, exact.parameters)
    step(exact)
    fused._torch_step = None
    with mock.patch.object(torch, "get_num_threads", lambda: threads):
        step(fused)
    assert_same_state(fused, exact)


def assert_same_state(fused, exact):
    found, expected = ([each.parameters, each.state_dict()] for each in (fused, exact))
    for one, other in zip(pytree.tree_leaves(found), pytree.tree_leaves(expected), strict=True):
        assert (
            torch.as_tensor(one - other).double().norm()
            <= 1e-4 * torch.as_tensor(other).double().norm()
        )


@pytest.mark.parametrize("shapes", [[(6, 7), (6, 7), (9,)], [(3, 5, 4), (2, 1, 2)], [(70, 30)]])
def test_the_kernel_takes_the_same_new_bases_as_float64(shapes):
    def make(dtype):
        parameters = [noise(0, shape).to(dtype).requires_grad_() for shape in [*shapes, (5, 40)]]
        subspaces = {parameters[-1]: noise(0, (40, 3)).to(dtype)}
        return Soap(parameters, subspaces=subspaces, factors_every=1, bases_every=15)

    exact, fused = make(torch.float64), make(torch.float32)
    for step in range(16):
        if step == 15:
            fused.load_state_dict(exact.state_dict())
            torch._foreach_copy_(
                [p.detach() for p in fused.parameters], [p.detach() for p in exact.parameters]
            )
        for optimiser in (exact, fused) if step == 15 else (exact,):
            for index, parameter in enumerate(optimiser.parameters):
                parameter.grad = noise(9 * step + index, parameter.shape).to(parameter.dtype)
            optimiser.step(0.3)
    assert_same_state(fused, exact)


@pytest.mark.parametrize("scale", [0, 1e-22, 1, 1e15])
def test_the_kernel_takes_orthogonal_bases_from_singular_factors(scale):
    weight = torch.zeros(9, 20, requires_grad=True)
    optimiser = Soap([weight], bases_every=2)
    for step in range(12):
        weight.grad = torch.zeros(9, 20)
        weight.grad[3:5] = scale * noise(step, (20,))
        optimiser.step(0.1)
    assert weight.isfinite().all()
    for basis in optimiser.stacks[0].bases.values():
        torch.testing.assert_close(basis[0].T @ basis[0], torch.eye(len(basis[0])))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(3, 4, 5), (3, 4)])
def test_the_kernel_takes_a_stacked_parameter_as_its_slices(shape, dtype):
    whole, other = (noise(0, size).to(dtype).requires_grad_() for size in (shape, shape))
    slices = [row.clone().requires_grad_() for row in whole.detach()]
    options = {"weight_decay": 0.1, "bases_every": 3}
    optimisers = Soap([whole, other], stacked=[whole], **options), Soap(slices, **options)
    for step in range(10):
        whole.grad = noise(step, shape).to(dtype)
        for row, gradient in zip(slices, whole.grad, strict=True):
            row.grad = gradient
        for optimiser in optimisers:
            optimiser.step(0.1)
    torch.testing.assert_close(whole, torch.stack(slices))


@pytest.mark.parametrize("why", ["strides", "reference"])
def test_torch_takes_the_steps_that_the_kernel_must_not(why):
    values = noise(0, (5, 4)).float()
    weight = (values.T.contiguous().T if why == "strides" else values.clone()).requires_grad_()
    optimiser = Soap([weight])
    optimiser._kernel_step = None
    with mno.backend("reference" if why == "reference" else "auto"):
        for _ in range(30):
            weight.square().sum().backward()
            optimiser.step(0.05)
    assert weight.norm() < values.norm() / 2


def test_a_step_between_forward_and_backward_is_noticed():
    weight = torch.ones(3, 3, requires_grad=True)
    optimiser = Soap([weight])
    optimiser.step(0.1)
    loss = weight.square().sum()
    optimiser.step(0.1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
