"""Predict a dataset in bounded memory, noting clipped outputs and unfamiliar inputs."""

import math
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from mno_ext.analysis.bands import band_edges, check_bands, has_bands
from mno_ext.data import Dataset, Samples, write_arrays
from mno_ext.data.dataset import CHUNK_VALUES
from mno_ext.data.formats.arrays import MAX_BYTES
from mno_ext.models import Affine, Surrogate
from mno_ext.models.datasets import check_compatible, output_chunks
from mno_ext.models.scaling import warp

# Fresh draws from the training distribution overshoot its observed range a little, and a finer
# grid has cell centres nearer the edge. Only values beyond this share of the range are reported.
RANGE_MARGIN = {"alpha": 0.2, "u": 0.2, "x": 0.1}


class Band(NamedTuple):
    """A prediction and the edges of its band, all shaped as `predict` gives them."""

    y: Tensor
    low: Tensor
    high: Tensor


class PredictionWarning(UserWarning):
    """Outputs were clipped, or inputs lie outside the training range."""


@dataclass
class Cautions:
    """Counts over the samples predicted so far."""

    samples: int = 0
    outputs: int = 0
    clipped: int = 0
    outside: dict[str, int] = field(default_factory=dict)  # samples, by array name
    examples: dict[str, str] = field(default_factory=dict)

    def warn(self, clip: float | None) -> None:
        messages = [
            f"{name} lies outside the training range in {count} of {self.samples} samples "
            f"({self.examples[name]}); those predictions are extrapolated"
            for name, count in self.outside.items()
        ]
        if self.clipped:
            messages.append(f"{self.clipped} of {self.outputs} outputs were clipped to +-{clip:g}")
        for message in messages:
            warnings.warn(message, PredictionWarning, stacklevel=3)


def predict(model: Surrogate, data: Dataset) -> Tensor:
    """The model's y for `data`, in the data's layout: float64, on the CPU, zero where masked.

    Issues a `PredictionWarning` if outputs were clipped or inputs lie outside the training range.
    """
    shape = _output_shape(model, data)
    if 8 * math.prod(shape) > MAX_BYTES:
        raise ValueError(
            f"y of shape {shape} passes the limit of {MAX_BYTES >> 30} GiB in memory; "
            "`mno predict` writes larger results to an .h5 file"
        )
    cautions = Cautions()
    y = _predict_range(model, data, range(len(data)), data.counted_samples(), cautions)
    cautions.warn(model.clip)
    return y.view(shape)


def predict_band(model: Surrogate, data: Dataset) -> Band:
    """`predict`, with the edges of the model's calibrated bands."""
    check_bands(model)
    y = predict(model, data)
    if data.mask is None:
        return Band(y, *band_edges(model, y))
    mask = torch.cat([rows for _, rows in data.row_blocks("mask")])
    return Band(y, *band_edges(model, y, mask.view(*data.sample_shape, -1)))


def write_predictions(
    model: Surrogate, data: Dataset, path: str | os.PathLike[str], overwrite: bool = False
) -> dict[str, tuple[int, ...]]:
    """Write y, and low and high if there are bands, a block at a time. Return their shapes."""
    shape, counts, cautions = _output_shape(model, data), data.point_counts(), Cautions()
    names = Band._fields if has_bands(model) else ("y",)
    step = max(1, CHUNK_VALUES // (data.points * (model.channels or 1)))
    with write_arrays(path, overwrite) as writer:
        for name in names:
            writer.declare(name, shape, float)
        for start in range(0, len(data), step):
            block = range(len(data))[start : start + step]
            counted = counts[start : block.stop].nonzero()[:, 0] + start
            arrays = [_predict_range(model, data, block, counted, cautions)]
            if len(names) > 1:
                mask = None if data.mask is None else data.block(start, block.stop).mask
                arrays += band_edges(model, arrays[0], mask)
            for name, values in zip(names, arrays, strict=True):
                writer.append(name, values.view(len(block), *shape[len(data.sample_shape) :]))
    cautions.warn(model.clip)
    return dict.fromkeys(names, shape)


def _output_shape(model: Surrogate, data: Dataset) -> tuple[int, ...]:
    check_compatible(model, data)
    channels = model.channels if data.y is None else data.channels
    return (*data.sample_shape, data.points, *([channels] if channels else []))


def _predict_range(
    model: Surrogate, data: Dataset, block: range, counted: Tensor, cautions: Cautions
) -> Tensor:
    """(B, J, C) for consecutive samples, and zero for those that are not among `counted`."""
    y = torch.zeros(len(block), data.points, model.channels or 1, dtype=torch.float64)
    if len(counted):
        for samples, _, predicted in predict_chunks(model, data, counted, cautions):
            y[samples - block.start] = predicted
    return y


def predict_chunks(
    model: Surrogate, data: Dataset, samples: Tensor, cautions: Cautions
) -> Iterator[tuple[Tensor, Samples, Tensor]]:
    """Yield sample numbers, those samples and their (B, J, C) predictions; update `cautions`."""
    for numbers, chunk, y in output_chunks(model, data, samples):
        cautions.samples += len(y)
        cautions.outputs += y.numel() if chunk.mask is None else int(chunk.mask.sum()) * y.shape[-1]
        if model.clip is not None:
            cautions.clipped += int((y.abs() >= model.clip).sum())
        if model.scaling is not None:
            for name in RANGE_MARGIN:
                _note_range(name, model, chunk, numbers, cautions)
        yield numbers, chunk, y


def _note_range(
    name: str, model: Surrogate, chunk: Samples, numbers: Tensor, cautions: Cautions
) -> None:
    trained: Affine | None = getattr(model.scaling, name)
    if trained is None:
        return
    values, knee = getattr(chunk, name), None if trained.knee is None else trained.knee.cpu()
    # A column that spans decades is judged on the scale that the networks see.
    warped, low, high = (warp(t.cpu(), knee) for t in (values, trained.low, trained.high))
    span = high - low
    if name != "x":  # a sampled function is scaled as a whole, and so judged
        sizes = trained.scale.cpu().unique_consecutive(return_counts=True)[1].tolist()
        span = torch.cat([part.max().expand(len(part)) for part in span.split(sizes)])
    rounding = 1e-7 * high.abs() * (span <= 1e-15 * high.abs())  # a constant, stored as float32
    # A range wider than that of uniform values of the same spread means tails, which reach further.
    tails = (span - math.sqrt(12) * trained.scale.cpu()).clamp(min=0) / 2
    margin = RANGE_MARGIN[name] * span + tails.minimum(RANGE_MARGIN[name] * span) + rounding
    outside = (warped < low - margin) | (warped > high + margin)
    if name == "x" and model.periodic:
        outside[..., list(model.periodic)] = False
    if not outside.any():
        return
    if name == "x":
        values, outside = (t.expand(len(numbers), -1, -1) for t in (values, outside))
        outside = outside if chunk.mask is None else outside & chunk.mask[..., None]
    rows = outside.flatten(1).any(1).nonzero()[:, 0]
    if len(rows) == 0:
        return
    cautions.outside[name] = cautions.outside.get(name, 0) + len(rows)
    place = outside[rows[0]].nonzero()[0].tolist()
    column = place[-1]
    low, high = (bound.expand(values.shape[-1])[column] for bound in (trained.low, trained.high))
    cautions.examples.setdefault(
        name,
        f"sample {int(numbers[rows[0]])} has {values[rows[0]][tuple(place)]:.6g} in column "
        f"{column}, trained on {low:.6g} to {high:.6g}",
    )
