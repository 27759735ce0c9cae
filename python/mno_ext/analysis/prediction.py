"""Predict a dataset in bounded memory, noting clipped outputs and unfamiliar inputs."""

import copy
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mno_ext.analysis.bands import band_edges, check_bands
from mno_ext.analysis.cautions import Cautions, marks_of
from mno_ext.analysis.reading import Data, read_for
from mno_ext.data import Dataset, Samples
from mno_ext.data.alignment import Alignment
from mno_ext.data.formats.arrays import MAX_BYTES
from mno_ext.data.geometry.domain import departure
from mno_ext.data.geometry.regridding import domain_of
from mno_ext.data.geometry.runs import mesh_from
from mno_ext.models import Surrogate
from mno_ext.models.datasets import CALL_SAMPLES, align, output_chunks
from mno_ext.models.support.findings import MISFIT, OTHER_MESH, UNRESOLVED, Finding
from mno_ext.models.support.judging import Judge


class Band(NamedTuple):
    """A prediction and the edges of its band, all shaped as `predict` gives them."""

    y: Tensor
    low: Tensor
    high: Tensor


class Predicted(NamedTuple):
    numbers: Tensor  # (B,)
    chunk: Samples
    y: Tensor  # (B, J, C)
    unsupported: Tensor  # (B,) booleans


class Predictor:
    """Predicts consecutive samples of `data`, with the channels in the data's own order."""

    def __init__(self, model: Surrogate, data: Dataset) -> None:
        self.model, self.data, self.aligned = model, data, align(model, data)
        self.cautions, self.counts = Cautions(), data.point_counts()
        self.unsupported = torch.zeros(len(data), dtype=torch.bool)  # of those predicted so far
        self.order = torch.tensor(
            Alignment(data.schema, model.schema, roles=["y"]).channels
        ).argsort()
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
        for samples, chunk, predicted, marks in chunks if len(counted) else ():
            self.unsupported[samples] = marks
            if chunk.mask is not None:
                predicted = predicted.masked_fill(~chunk.mask[..., None], math.nan)
            y[samples - block.start] = predicted[..., self.order]
        return y

    def band(self, block: range) -> Band:
        y = self.values(block)
        view = copy.copy(self.aligned)
        view.y = None  # it need not be read
        inputs = view.block(block.start, block.stop)
        edges = band_edges(self.model, y[..., self.order.argsort()], inputs)
        low, high = (edge[..., self.order] for edge in edges)
        unbounded = self.unsupported[block.start : block.stop, None, None] & ~y.isnan()
        return Band(
            y, low.masked_fill_(unbounded, -math.inf), high.masked_fill_(unbounded, math.inf)
        )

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
    clipped or samples are `unsupported`.
    """
    predictor = Predictor(model, read_for(model, data))
    y = predictor.values(predictor.everything())
    predictor.cautions.warn(model.clip)
    return y.view(predictor.shape)


def predict_band(model: Surrogate, data: Data) -> Band:
    """`predict`, with the edges of the model's calibrated bands: infinite where `unsupported`."""
    check_bands(model)
    predictor = Predictor(model, read_for(model, data))
    band = predictor.band(predictor.everything())
    predictor.cautions.warn(model.clip)
    return Band(*(values.reshape(predictor.shape) for values in band))


def unsupported(model: Surrogate, data: Data) -> Tensor:
    """Booleans shaped like the sample axes: true for a sample outside what the model has seen.

    It does not run the model, and does not warn.
    """
    data = align(model, read_for(model, data))
    judge, counted, done = Judge(model), data.counted_samples(), 0
    marks = torch.zeros(len(data), dtype=torch.bool)
    data.y = None  # of the aligned copy; it need not be read
    for chunk in data.chunks(counted, CALL_SAMPLES):
        count = len(chunk.columns("u" if chunk.alpha is None else "alpha"))
        numbers = counted[done : (done := done + count)]
        marks[numbers] = marks_of(judge(chunk) + _misfits(model, data, numbers, chunk), count)
    return marks.view(data.sample_shape)


def predict_chunks(
    model: Surrogate, data: Dataset, samples: Tensor, cautions: Cautions
) -> Iterator[Predicted]:
    """Predict and judge the numbered samples a few at a time, and update `cautions`."""
    judge = Judge(model)
    for numbers, chunk, y in output_chunks(model, data, samples):
        cautions.samples += len(y)
        cautions.outputs += y.numel() if chunk.mask is None else int(chunk.mask.sum()) * y.shape[-1]
        if model.clip is not None:
            cautions.clipped += int((y.abs() >= model.clip).sum())
        findings = judge(chunk) + _misfits(model, data, numbers, chunk)
        yield Predicted(numbers, chunk, y, cautions.note(numbers, findings))


def _misfits(model: Surrogate, data: Dataset, numbers: Tensor, chunk: Samples) -> list[Finding]:
    """The samples whose mesh has another shape than their parameters stand for, or than the one
    mesh of the training runs; and those whose signals did not survive a change of clock."""
    if data.unresolved is not None and (lost := data.unresolved[numbers]).any():
        return [
            Finding(("u",), UNRESOLVED, lost, lambda _: "faster changes than the slower rate holds")
        ]
    domain, runs = domain_of(data.schema), data.runs
    if runs is None or not runs.has_meshes:
        return []
    if model.schema.mesh:
        shared, records = mesh_from(model.schema.mesh), runs.spans[numbers.numpy(), 0, 0].tolist()
        by_record = {  # runs on one mesh share its record
            record: departure(mesh, shared) if (mesh := runs.mesh(sample)) else 0
            for record, sample in dict(zip(records, numbers.tolist(), strict=True)).items()
        }
        gaps, roles, kind = [by_record[record] for record in records], ["x"], OTHER_MESH
    elif domain is not None and chunk.alpha is not None:
        pairs = zip(chunk.alpha.numpy(), map(runs.mesh, numbers.tolist()), strict=True)
        gaps = [domain.misfit(alpha, mesh) if mesh else 0 for alpha, mesh in pairs]
        roles, kind = ["alpha", "x"], MISFIT
    else:
        return []

    def example(row: int) -> str:
        return f"a boundary that lies {gaps[row]:.3g} away from where it should"

    return [Finding(tuple(roles), kind, torch.tensor(gaps) > 0, example)] * any(gaps)
