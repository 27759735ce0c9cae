"""A stack of spectral layers, sent to the kernels or to the reference."""

import functools

import torch
from torch import Tensor

from . import choice, crossover, libraries, reference, stages
from .autograd import SpectralLayers


def _check_shapes(h: Tensor, *weights: Tensor) -> None:
    tasks, down = weights[0], weights[4]
    if h.ndim < 3 or tasks.ndim != 3 or down.ndim != 3:
        raise ValueError(
            "spectral_layers needs h (B, *grid, C), tasks (B, L, P) and down (L, C, H), got "
            f"{tuple(h.shape)}, {tuple(tasks.shape)} and {tuple(down.shape)}"
        )
    samples, *leading, last, channels = h.shape
    layers, rank, hidden = *tasks.shape[1:], down.shape[2]
    shapes = {
        "tasks": (samples, layers, rank),
        "multipliers": (layers, rank, *leading, last // 2 + 1, 2, channels),
        "shifts": (samples, layers, 2 * hidden),
        "up": (layers, 2 * hidden, 2 * channels),
        "down": (layers, channels, hidden),
    }
    for (name, shape), tensor in zip(shapes.items(), weights, strict=True):
        if tensor.shape != shape:
            raise ValueError(
                f"spectral_layers: {name} must have shape {shape} for h of shape "
                f"{tuple(h.shape)}, got {tuple(tensor.shape)}"
            )


def _layers(backend: str, *tensors: Tensor) -> Tensor:
    h, down = tensors[0], tensors[5]
    stage = "the spectral layers"
    if not stages.use_kernels(
        stage, backend, tensors, [], lambda: crossover.spectral_faster(h, down)
    ):
        return reference.spectral_layers(*tensors)
    library = libraries.library(h.device)
    if hasattr(library, "spectral"):
        return SpectralLayers.apply(torch.is_grad_enabled(), None, *tensors)
    width = int(max(down.shape[1:]))
    precision = choice.PRECISIONS.index(choice.precision(h.device))
    if library.block_fits(width, precision, h.device.index or 0):
        return SpectralLayers.apply(torch.is_grad_enabled(), precision, *tensors)
    why = f"spectral layers of width {width} do not fit the GPU's shared memory"
    if backend == "native":
        raise RuntimeError(f'backend("native") cannot run this call: {why}')
    choice.note_plain_torch(stage, why)
    return reference.spectral_layers(*tensors)


def spectral_layers(
    h: Tensor, tasks: Tensor, multipliers: Tensor, shifts: Tensor, up: Tensor, down: Tensor
) -> Tensor:
    """The field h (B, *grid, C) after L residual layers, each of which does this:

        m = sum_p tasks_p multipliers_p
        g = irfftn(m rfftn(h)), over the axes of the grid
        p, q = up [h, g] + shifts
        h = h + down (tanh(p) q)

    The result has the widest dtype of the arguments, and at least float32.

    Args:
        tasks: (B, L, P).
        multipliers: (L, P, *modes, 2, C), real and imaginary parts at the modes of `rfftn`. Where
            that lists a mode and its opposite, only their Hermitian part counts.
        shifts: (B, L, 2 H).
        up: (L, 2 H, 2 C).
        down: (L, C, H).
    """
    stages.prepare_dynamo()
    tensors = [h, tasks, multipliers, shifts, up, down]
    if not torch.jit.is_tracing():  # which would warn of every comparison
        _check_shapes(*tensors)
    dtype = functools.reduce(torch.promote_types, [t.dtype for t in tensors], torch.float32)
    tensors = [t if t.dtype == dtype else t.to(dtype) for t in tensors]
    return _layers(choice.chosen_backend(), *tensors)
