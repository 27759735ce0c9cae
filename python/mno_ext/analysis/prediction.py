"""Predict a dataset in bounded memory, noting clipped outputs and unfamiliar inputs."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from mno_ext.analysis.bands import band_edges, check_bands
from mno_ext.analysis.reading import Data, read_for
from mno_ext.data import Dataset, Samples
from mno_ext.data.formats.arrays import MAX_BYTES
from mno_ext.data.subsets import inputs_only
from mno_ext.models import Affine, Surrogate
from mno_ext.models.datasets import align, output_chunks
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


class Predictor:
    """Predicts consecutive samples of `data`, with the channels in the data's own order."""

    def __init__(self, model: Surrogate, data: Dataset) -> None:
        self.model, self.data, self.aligned = model, data, align(model, data)
        self.cautions, self.counts = Cautions(), data.point_counts()
        self.order = torch.tensor(data.alignment_to(model.schema).channels).argsort()
        channels = model.channels if data.y is None else data.channels
        self.shape = (*data.sample_shape, data.points, *([channels] if channels else []))

    @property
    def channel_names(self) -> list[str]:
        names = self.aligned.schema.columns("y")
        return [names[channel] for channel in self.order]

    def values(self, block: range) -> Tensor:
        """(B, J, C), and NaN at the points that do not count."""
        counted = self.counts[block.start : block.stop].nonzero()[:, 0] + block.start
        y = torch.full(
            (len(block), self.data.points, len(self.order)), math.nan, dtype=torch.float64
        )
        chunks = predict_chunks(self.model, self.aligned, counted, self.cautions)
        for samples, chunk, predicted in chunks if len(counted) else ():
            if chunk.mask is not None:
                predicted = predicted.masked_fill(~chunk.mask[..., None], math.nan)
            y[samples - block.start] = predicted[..., self.order]
        return y

    def band(self, block: range) -> Band:
        y = self.values(block)
        inputs = inputs_only(self.aligned).block(block.start, block.stop)
        edges = band_edges(self.model, y[..., self.order.argsort()], inputs)
        return Band(y, *(edge[..., self.order] for edge in edges))

    def everything(self) -> range:
        if 8 * math.prod(self.shape) > MAX_BYTES:
            raise ValueError(
                f"y of shape {self.shape} passes the limit of {MAX_BYTES >> 30} GiB in memory; "
                "`mno predict` writes larger results to an .h5 file"
            )
        return range(len(self.data))


def predict(model: Surrogate, data: Data) -> Tensor:
    """The model's y for a dataset or for files, in their layout and order of channels.

    It is float64, on the CPU, and NaN where masked. Issues a `PredictionWarning` if outputs were
    clipped or inputs lie outside the training range.
    """
    predictor = Predictor(model, read_for(model, data))
    y = predictor.values(predictor.everything())
    predictor.cautions.warn(model.clip)
    return y.view(predictor.shape)


def predict_band(model: Surrogate, data: Data) -> Band:
    """`predict`, with the edges of the model's calibrated bands."""
    check_bands(model)
    predictor = Predictor(model, read_for(model, data))
    band = predictor.band(predictor.everything())
    predictor.cautions.warn(model.clip)
    return Band(*(values.reshape(predictor.shape) for values in band))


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
        f"sample {int(numbers[rows[0]])} has {model.schema.titles(name)[column]} = "
        f"{values[rows[0]][tuple(place)]:.6g}, trained on {low:.6g} to {high:.6g}",
    )
