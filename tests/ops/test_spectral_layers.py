"""`spectral_layers` with autograd, torch.func, the compilers and awkward tensors."""

import numpy as np
import pytest
import torch
from torch import func

import mno_ext as mno
from mno_ext.ops import native, reference, spectral_layers
from spectral_layer_cases import arguments, assert_matches, results
from zoo import launches, runs

STEP = ["spectral", "spectral"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("grid", [(6,), (4, 5), (2, 3, 4)], ids=str)
def test_the_reference_is_the_definition(grid):
    tensors = [tensor.double() for tensor in arguments(grid)]
    h, tasks, multipliers, shifts, up, down = (tensor.numpy() for tensor in tensors)
    axes = tuple(range(1, h.ndim - 1))
    for layer in range(2):
        m = np.tensordot(tasks[:, layer], multipliers[layer], 1)
        modes = (m[..., 0, :] + 1j * m[..., 1, :]) * np.fft.rfftn(h, axes=axes)
        both = np.concatenate([h, np.fft.irfftn(modes, grid, axes)], -1)
        p, q = np.split(both @ up[layer].T + np.expand_dims(shifts[:, layer], axes), 2, -1)
        h = h + (np.tanh(p) * q) @ down[layer].T
    torch.testing.assert_close(spectral_layers(*tensors), torch.from_numpy(h))


@pytest.mark.parametrize("grid", [(6,), (4, 6), (3, 4, 5)], ids=str)
def test_hermitian_multipliers_are_those_of_a_real_convolution(grid):
    multipliers, axes = arguments(grid)[2], tuple(range(-len(grid), 0))
    m = torch.view_as_complex(multipliers.movedim(-1, 2).contiguous())
    expected = torch.fft.rfftn(torch.fft.irfftn(m, grid, axes), dim=axes)
    close(reference.hermitian(multipliers, grid[-1]), torch.view_as_real(expected))


def test_the_back_end_can_be_chosen():
    tensors = arguments()
    with runs(STEP):
        assert_matches(tensors)
    with mno.backend("reference"), runs([]):
        results(tensors)
    with mno.backend("native"), pytest.raises(RuntimeError, match="float32"):
        spectral_layers(*(tensor.double() for tensor in tensors))


@pytest.mark.parametrize(("length", "fused"), [(1009, False), (1000, True)])
def test_auto_leaves_large_primes_to_torch(length, fused):
    with runs(STEP if fused else []):
        results(arguments((length,), layers=1))


def test_nothing_is_kept_without_gradients():
    tensors = [tensor.requires_grad_() for tensor in arguments()]
    with torch.no_grad(), launches() as calls:
        spectral_layers(*tensors)
    assert [call.args[5].numel() for call in calls] == [0]


def test_a_retained_graph_gives_the_same_gradient_again():
    tensors = arguments()
    y = spectral_layers(*tensors[:4], tensors[4].requires_grad_(), tensors[5])
    y *= 2
    first, second = (torch.autograd.grad(y.sum(), tensors[4], retain_graph=True) for _ in "12")
    assert torch.equal(*first, *second)


def test_second_derivatives():
    def second(tensors):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        first = torch.autograd.grad(spectral_layers(*leaves).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(g.square().mean() for g in first), leaves)

    tensors = arguments()
    close(second(tensors), second([tensor.double() for tensor in tensors]))


def test_torch_func():
    tensors, tangents = arguments(), arguments()
    ones, every = torch.ones_like(tensors[0]), tuple(range(6))
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    gradients = torch.autograd.grad(spectral_layers(*leaves), leaves, ones)
    close(func.grad(lambda *t: spectral_layers(*t).sum(), every)(*tensors), gradients)
    slope = func.jvp(spectral_layers, tuple(tensors), tuple(tangents))[1].sum()
    close(slope, sum((g * t).sum() for g, t in zip(gradients, tangents, strict=True)))
    pairs = [torch.stack(pair, -1) for pair in zip(tensors, tangents, strict=True)]
    both = torch.stack([spectral_layers(*tensors), spectral_layers(*tangents)])
    close(func.vmap(spectral_layers, -1)(*pairs), both)


def test_batched_gradients():
    h, *weights = arguments((4,))
    found, expected = (
        torch.autograd.functional.jacobian(lambda h: spectral_layers(h, *weights), h, vectorize=v)
        for v in (True, False)
    )
    close(found, expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_keeps_the_kernels(dynamic):
    compiled = torch.compile(spectral_layers, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for tensors in (arguments(), arguments((7, 8), samples=3)):
        with runs(STEP):
            assert_matches(tensors, function=compiled)


def test_an_exported_program_needs_no_kernel():
    class Stack(torch.nn.Module):
        def forward(self, h, tasks, multipliers, shifts, up, down):
            return spectral_layers(h, tasks, multipliers, shifts, up, down)

    batch = {0: torch.export.Dim("samples")}
    shapes = batch, batch, None, batch, None, None
    program = torch.export.export(Stack(), tuple(arguments()), dynamic_shapes=shapes)
    tensors = arguments(samples=5)
    with runs([]):
        found = program.module()(*tensors)
    close(found, spectral_layers(*tensors))


def test_the_operators_describe_their_results():
    h, *weights = arguments()
    kept = native.spectral(h, weights, True)[1]
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(native.spectral, (h, weights, True), test_utils=checks)
    torch.library.opcheck(native.spectral_backward, (h, weights, kept), test_utils=checks)
    with pytest.raises(ValueError, match="what is kept must have shape"):
        native.spectral_backward(h, weights, kept[:1])


def test_strided_and_expanded_tensors():
    tensors = [torch.stack([tensor, tensor], -1)[..., 1] for tensor in arguments()]
    tensors[0] = tensors[0].transpose(1, 2).contiguous().transpose(1, 2)
    tensors[1] = tensors[1][:1].expand(2, -1, -1)
    with runs(STEP):
        assert_matches(tensors)


@pytest.mark.parametrize("empty", ["samples", "channels", "hidden", "rank"])
def test_empty_axes(empty):
    tensors = arguments(**{empty: 0})
    y, *gradients = results(tensors)
    assert [t.shape for t in (y, *gradients)] == [t.shape for t in (tensors[0], *tensors)]
    assert not gradients[2].any()
    assert empty == "rank" or torch.equal(y, tensors[0])


def test_no_layers_change_nothing():
    tensors = arguments(layers=0)
    assert torch.equal(spectral_layers(*tensors), tensors[0])


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_autocast(backend):
    tensors = [tensor.bfloat16() for tensor in arguments()]
    expected = spectral_layers(*(tensor.double() for tensor in tensors))
    with mno.backend(backend), torch.autocast("cpu"):
        y = spectral_layers(*tensors)
    assert y.dtype == torch.float32
    assert (y - expected).norm() < 2e-2 * expected.norm()


@pytest.mark.parametrize(("index", "name"), [(1, "tasks"), (2, "multipliers"), (4, "up")])
def test_a_wrong_shape_is_named(index, name):
    tensors = arguments()
    tensors[index] = tensors[index][:1]
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        spectral_layers(*tensors)
