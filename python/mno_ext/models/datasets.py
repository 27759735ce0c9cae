"""A model applied to a dataset, in bounded memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .surrogate import Surrogate

if TYPE_CHECKING:
    from ..data import Dataset, Samples

# One call of the model takes at most this many samples, and runs the trunk on at most this many
# points. Plain torch then needs some tens of MB.
CALL_SAMPLES = 512
CALL_POINTS = 1 << 14


def check_compatible(model: Surrogate, data: "Dataset") -> None:
    """Refuse data of other shapes than the model's, by name."""
    for name in ("alpha", "u", "x"):
        expected, values = getattr(model, f"{name}_dim"), getattr(data, name)
        if values is None:
            if expected is not None:
                raise ValueError(f"array {name} is missing; the model needs (..., {expected})")
        elif values.shape[-1] != expected:
            needed = f"no {name}" if expected is None else f"(..., {expected})"
            raise ValueError(f"{name} has shape {tuple(values.shape)}; the model takes {needed}")
    check_grids(model, alpha=data.alpha_shape, u=data.u_shape)
    if data.y is not None and (data.channels or 1) != (model.channels or 1):
        raise ValueError(
            f"y has shape {tuple(data.y.shape)}, with {data.channels or 1} channel(s); "
            f"the model gives {model.channels or 1}"
        )


def check_grids(model: Surrogate, **shapes: tuple[int, ...] | None) -> None:
    """Refuse inputs on another grid than the model's, even one with as many values."""
    for name, shape in shapes.items():
        if shape and len(model.schema[name]) == 1:
            (known,) = model.schema[name]
            if known.is_field and tuple(size for size in shape if size > 1) != known.grid:
                raise ValueError(
                    f"{name} is on a grid of {tuple(shape)}, but the model takes a grid of "
                    f"{known.shape}; resample {name} onto that grid"
                )


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode for the length of the block."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def output_chunks(
    model: Surrogate, data: "Dataset", samples: Tensor
) -> Iterator[tuple[Tensor, "Samples", Tensor]]:
    """Yield sample numbers, those samples and their (B, J, C) outputs in float64 on the CPU."""
    at_most = CALL_SAMPLES if data.shared_points else min(CALL_SAMPLES, CALL_POINTS // data.points)
    with evaluating(model):
        done = 0
        for chunk in data.chunks(samples, at_most):
            y = _outputs(model, chunk)
            numbers = samples[done : done + len(y)]
            done += len(y)
            if not y.isfinite().all():
                sample = int(numbers[y.isfinite().flatten(1).all(1).logical_not()][0])
                raise ValueError(
                    f"the prediction for sample {sample} is not finite; "
                    "are its inputs in the units that the model was trained on?"
                )
            yield numbers, chunk, y


@torch.no_grad()
def _outputs(model: Surrogate, chunk: "Samples") -> Tensor:
    device = model._like().device
    # Given float64, the model scales and clips in float64, whatever its own dtype.
    alpha, u = (None if t is None else t.to(device, torch.float64) for t in (chunk.alpha, chunk.u))
    x = chunk.x.to(device, torch.float64)
    pieces = []
    for start in range(0, x.shape[-2], CALL_POINTS):
        points = slice(start, start + CALL_POINTS)
        mask = None if chunk.mask is None else chunk.mask[:, points].to(device)
        pieces.append(model(alpha, u, x[..., points, :], mask=mask).cpu())
    return torch.atleast_3d(torch.cat(pieces, 1))
