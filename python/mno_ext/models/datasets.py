"""A model applied to a dataset, in bounded memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .precision import check_precision
from .rollout import Rollout
from .scaling import OutputScale, Scaling
from .spectral import spectral_part
from .surrogate import Surrogate

if TYPE_CHECKING:
    from ..data import Dataset, Samples
    from ..data.split import OutOfFold

# One call of the model takes at most this many samples, and runs the trunk on at most this many
# points. Plain torch then needs some tens of MB.
CALL_SAMPLES = 512
CALL_POINTS = 1 << 14


def align(model: Surrogate, data: "Dataset") -> "Dataset":
    """`data` with the model's columns and sensors. Every use of a model on a dataset starts so."""
    data, schema = model.retimed(data) if isinstance(model, Rollout) else (data, model.schema)
    aligned = data.aligned_to(schema)
    if isinstance(aligned.y, Tensor) and aligned.channels != model.channels:  # one of them is 1
        aligned.y = aligned.y[..., None] if model.channels else aligned.y[..., 0]
    check_precision(model.scaling, model.schema, alpha=data.alpha, u=data.u, x=data.x)
    if model.scaling is None or model.schema.is_named("x"):
        return aligned
    # Without names, only its range shows whether the model was trained at these j / n.
    ends = torch.stack([model.scaling.x.low, model.scaling.x.high]).expand(2, model.x_dim)
    for quantity, span in aligned.schema.spans("x"):
        places = ends[:, span] * (count := quantity.made_up or 0)
        if count > 1 and ((places - places.round()).abs().max() > 1e-2 or places.max() >= count):
            raise ValueError(
                f"along {quantity} the data has {count} points without coordinates, and the model "
                f"was trained on others; convert the data with --x, or --grid {quantity}=START:STOP"
            )
    return aligned


def amplitudes(scaling: Scaling, chunk: "Samples") -> Tensor | None:
    """`scaling.amplitude` of samples on the CPU; it is on the scaling's device."""
    if getattr(scaling.y, "growth", None) is None:
        return None
    device = scaling.y.table.device
    alpha, u = (None if t is None else t.to(device) for t in (chunk.alpha, chunk.u))
    return scaling.amplitude(alpha, u)


def warped_outputs(scaling: Scaling | None, chunk: "Samples", y: Tensor) -> Tensor:
    """Physical outputs of these samples on the scale of learning, as float64 (B, J, C)."""
    y = torch.atleast_3d(y).double()
    if scaling is None:
        return y
    return scaling.y.warped(y.to(scaling.y.table.device), amplitudes(scaling, chunk)).cpu()


def physical_outputs(scaling: Scaling, chunk: "Samples", warped: Tensor) -> Tensor:
    """The inverse of `warped_outputs`, with zero for a value of the wrong sign."""
    if not isinstance(y := scaling.y, OutputScale):
        return warped
    standardized = (warped.to(y.table.device) - y.shift) / y.scale
    return y.signed(y.restore(standardized, amplitudes(scaling, chunk))).cpu()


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
            y = call(model, chunk)
            numbers = samples[done : done + len(y)]
            done += len(y)
            if not y.isfinite().all():
                sample = int(numbers[y.isfinite().flatten(1).all(1).logical_not()][0])
                raise ValueError(
                    f"the prediction for sample {sample} is not finite; "
                    "are its inputs in the units that the model was trained on?"
                )
            yield numbers, chunk, y


def held_out_chunks(
    model: Surrogate, data: "Dataset", samples: Tensor, known: "OutOfFold | None"
) -> Iterator[tuple[Tensor, "Samples", Tensor]]:
    """`output_chunks`, but from the `known` predictions of a model that has seen these samples."""
    if known is None:
        yield from output_chunks(model, data, samples)
        return
    done = 0
    for chunk in data.chunks(samples, CALL_SAMPLES):
        count = len(chunk.columns("u" if chunk.alpha is None else "alpha"))
        numbers = samples[done : (done := done + count)]
        yield numbers, chunk, known.y[known.rows(numbers)]


@torch.no_grad()
def call(model: Surrogate, chunk: "Samples") -> Tensor:
    """The outputs (B, J, C) for one chunk, in float64 on the CPU."""
    device = model._like().device
    # Given float64, the model scales and clips in float64, whatever its own dtype.
    alpha, u = (None if t is None else t.to(device, torch.float64) for t in (chunk.alpha, chunk.u))
    x = chunk.x.to(device, torch.float64)
    pieces = []
    step = (
        max(1, x.shape[-2]) if spectral_part(model) or isinstance(model, Rollout) else CALL_POINTS
    )
    for start in range(0, x.shape[-2], step):
        points = slice(start, start + step)
        mask = None if chunk.mask is None else chunk.mask[:, points].to(device)
        if mask is None and isinstance(model, Rollout):  # so that it trusts the signals' rate
            mask = x.new_ones(x.shape[-2], dtype=torch.bool)
        pieces.append(model(alpha, u, x[..., points, :], mask=mask).cpu())
    return torch.atleast_3d(torch.cat(pieces, 1))
