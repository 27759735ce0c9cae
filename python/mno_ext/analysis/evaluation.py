"""A model's errors on a dataset, in physical units."""

import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mno_ext.analysis.bands import band_edges, has_bands
from mno_ext.analysis.cautions import Cautions
from mno_ext.analysis.horizon import Horizon
from mno_ext.analysis.prediction import predict_chunks
from mno_ext.analysis.reading import Data, read_for
from mno_ext.data import Dataset, Samples
from mno_ext.data.screening import screen
from mno_ext.models import Surrogate
from mno_ext.models.datasets import align
from mno_ext.models.morphed import unwrapped
from mno_ext.models.wrapper import with_members
from mno_ext.schema import Schema
from mno_ext.training.seen import recognise

Summary = dict[str, float | None]
_SUMMING = 1e-14  # the relative error of a mean in float64
_BY_SAMPLE = ("samples", "errors", "channel_errors", "unsupported")
_FIGURES = ("relative_l2", "rmse", "of_variation", "zero_targets", "channels", "samples")


@dataclass(frozen=True)
class Evaluation:
    """Errors |prediction - y|_2 / |y|_2 over each sample's points.

    Where y is zero at all of them, that ratio is undefined: it is NaN in `errors`, and the
    summaries leave it out. `rmse` covers those samples too.

    The tensors have an entry for every sample. The summaries leave out the samples that the model
    was `trained_on`, unless it was trained on all; `trained` then has their own.
    """

    samples: Tensor  # (S,) the sample numbers
    errors: Tensor  # (S,) all channels together
    channel_errors: Tensor  # (S, C)
    channel_rmse: Tensor  # (C,)
    cautions: Cautions
    # If the model has bands: their `coverage`, and the mean share of a sample that is `covered`.
    bands: dict[str, float] | None = None
    schema: Schema | None = None  # names the channels, which are in the model's order
    # (C,): the standard deviation of y over all these samples and points; 0 for a constant.
    channel_variation: Tensor | None = None
    unsupported: Tensor | None = None  # (S,) booleans
    trained_on: Tensor | None = None  # (S,) booleans
    trained: "Evaluation | None" = None  # of the samples that the summaries leave out
    trained_tasks: int = 0  # samples with a new input for a training task, if new tasks are the aim
    horizon: list[dict[str, Any]] | None = None  # of a rollout, as `Horizon.result` gives it
    may_miss: bool = False  # whether the model was trained on more samples than it remembers

    @property
    def summarized(self) -> Tensor | slice:
        """The samples that the summaries cover, as an index into the tensors."""
        return slice(None) if self.trained is None or self.trained_on is None else ~self.trained_on

    @property
    def relative_l2(self) -> Summary:
        """The mean, median, p95 and max over samples; None if y is zero everywhere."""
        return _summary(self.errors[self.summarized])

    @property
    def rmse(self) -> float:
        """The root of the mean, over samples, of each sample's mean squared error."""
        return float(_norm(self.channel_rmse, 0)) / math.sqrt(len(self.channel_rmse))

    @property
    def of_variation(self) -> list[float | None]:
        """Each channel's RMSE over its variation, which no offset flatters. Predicting one number
        everywhere gives 1 at best, and a constant channel has None."""
        spreads = (
            0 * self.channel_rmse if self.channel_variation is None else self.channel_variation
        )
        return [None if math.isnan(e) else e for e in _ratio(self.channel_rmse, spreads).tolist()]

    def to_dict(self) -> dict[str, Any]:
        """Everything but the errors of single samples, ready for JSON."""

        def section(errors: Tensor, rmse: float, of_variation: float | None) -> dict[str, Any]:
            errors = errors[self.summarized]
            zeros = int(errors.isnan().sum())
            return {
                "relative_l2": _summary(errors),
                "rmse": rmse,
                "of_variation": of_variation,
                "zero_targets": zeros,
            }

        schema = self.schema or Schema.unnamed(y=len(self.channel_rmse))
        channels = map(
            section, self.channel_errors.T, self.channel_rmse.tolist(), self.of_variation
        )
        named = zip(schema.columns("y"), schema.units("y"), channels, strict=True)
        worst = max((each for each in self.of_variation if each is not None), default=None)
        return section(self.errors, self.rmse, worst) | {
            "channels": [{"name": name, "unit": unit} | errors for name, unit, errors in named],
            "samples": len(self.samples),
            "clipped_outputs": self.cautions.clipped,
            "outside_training_range": self.cautions.outside,
            "unsupported": self.cautions.unsupported,
            "trained_on": 0 if self.trained_on is None else int(self.trained_on.sum()),
            "trained_tasks": self.trained_tasks,
            "trained": self.trained and {key: self.trained.to_dict()[key] for key in _FIGURES},
            "bands": self.bands,
            "horizon": self.horizon,
        }


def evaluate(model: Surrogate, data: Data, samples: Tensor | None = None) -> Evaluation:
    """Compare the model with the y of a dataset or of files, on all or on the numbered samples.

    Issues the same warnings as `predict`.
    """
    data = read_for(model, data, outputs=True)
    if data.y is None:
        raise ValueError("array y is missing; evaluation needs it")
    model, data = unwrapped(model, align(model, data))
    if samples is None and (found := screen(data)).samples:
        warnings.warn(f"these errors may mislead, because {found}", stacklevel=2)
    counted = data.counted_samples()
    samples = counted if samples is None else torch.as_tensor(samples)
    if samples.ndim != 1 or len(samples) == 0 or not torch.isin(samples, counted).all():
        raise ValueError(f"samples must be numbers below {len(data)}, of samples that have points")
    if samples.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"samples must be integers, got {samples.dtype}")

    cautions, known = Cautions(), recognise(model, data, samples)
    if known.samples.any() and not known.samples.all():
        rest = _evaluate(model, data, samples[~known.samples], cautions)
        trained = _evaluate(model, data, samples[known.samples], cautions)
        evaluation = _joined(rest, trained, known.samples)
    else:
        evaluation = _evaluate(model, data, samples, cautions)
    cautions.warn(model.clip)
    records = [each.seen for each in with_members(model) if each.seen is not None]
    wants_new_tasks = any(each.new_tasks for each in records)
    return replace(
        evaluation,
        trained_on=known.samples,
        trained_tasks=int((known.units & ~known.samples).sum()) if wants_new_tasks else 0,
        may_miss=any(each.is_partial for each in records),
    )


def _evaluate(model: Surrogate, data: Dataset, samples: Tensor, cautions: Cautions) -> Evaluation:
    bands, shares, marks = model.bands if has_bands(model) else None, [], []

    def predictions(samples: Tensor) -> Iterator[tuple[Samples, Tensor]]:
        for _, chunk, predicted, unsupported in predict_chunks(model, data, samples, cautions):
            marks.extend(unsupported.tolist())
            if bands is not None:
                edges = band_edges(model, predicted, chunk)
                shares.extend(_covered(chunk, *edges)[~unsupported].tolist())
            yield chunk, predicted

    horizon = Horizon(model, data, samples)
    evaluation = score(samples, horizon.watch(predictions(samples)), cautions)
    evaluation = replace(evaluation, horizon=horizon.result())
    evaluation = replace(evaluation, schema=data.schema, unsupported=torch.tensor(marks))
    if bands is None or not shares:  # an unsupported sample has no band
        return evaluation
    covered = sum(shares) / len(shares)
    return replace(evaluation, bands={"coverage": bands.coverage, "covered": covered})


def _joined(rest: Evaluation, trained: Evaluation, trained_on: Tensor) -> Evaluation:
    """The summaries of `rest`, with the entries of both for single samples."""
    order = trained_on.int().argsort(stable=True).argsort()
    entries: dict[str, Any] = {
        name: torch.cat([getattr(rest, name), getattr(trained, name)])[order] for name in _BY_SAMPLE
    }
    return replace(rest, **entries, trained=trained)


def _covered(chunk: Samples, low: Tensor, high: Tensor) -> Tensor:
    """(B,): the share of each sample's values that lie between the edges (B, J, C)."""
    assert chunk.y is not None
    y = chunk.y.reshape(low.shape)
    inside = ((low <= y) & (y <= high)).double().mean(2)
    return (
        inside.mean(1) if chunk.mask is None else (inside * chunk.mask).sum(1) / chunk.mask.sum(1)
    )


def score(
    samples: Tensor, predictions: Iterable[tuple[Samples, Tensor]], cautions: Cautions
) -> Evaluation:
    """The errors of any method, from chunks of `samples` and its (B, J, C) predictions for them."""
    # Plain floats: small tensors kept between large ones would stop the heap from reusing those.
    rows: list[list[list[float]]] = []
    eps = 0.0
    for chunk, predicted in predictions:
        assert chunk.y is not None
        y = chunk.y.double().reshape(predicted.shape)
        points = torch.tensor(y.shape[1])
        if chunk.mask is not None:
            y, predicted = (t.masked_fill(~chunk.mask[..., None], 0) for t in (y, predicted))
            points = chunk.mask.sum(1, keepdim=True)
        mean, eps = (y / points[..., None]).sum(1), torch.finfo(chunk.y.dtype).eps
        centred = y - mean[:, None]
        centred = centred if chunk.mask is None else centred * chunk.mask[..., None]
        norms = torch.stack([_norm(predicted - y, 1), _norm(y, 1), _norm(centred, 1)])
        rows += torch.cat([norms / points.double().sqrt(), mean[None]]).transpose(0, 1).tolist()
    # Each is (S, C), and the first three are root mean squares.
    error, size, spread, means = torch.tensor(rows, dtype=torch.float64).unbind(1)
    centre = (means / len(means)).sum(0)
    variation = _norm(torch.cat([spread, means - centre]), 0) / math.sqrt(len(means))
    rounding = max(eps / 2, _SUMMING) * centre.abs()
    return Evaluation(
        samples=samples,
        errors=_ratio(_norm(error, 1), _norm(size, 1)),
        channel_errors=_ratio(error, size),
        channel_rmse=_norm(error, 0) / math.sqrt(len(error)),
        cautions=cautions,
        channel_variation=variation * (variation > rounding),
    )


def headline(evaluation: Evaluation, channel: int | None = None) -> float:
    """The mean relative L2 error, or the RMSE where that is undefined."""
    errors = evaluation.errors if channel is None else evaluation.channel_errors[:, channel]
    errors = errors[evaluation.summarized]
    rmse = evaluation.rmse if channel is None else float(evaluation.channel_rmse[channel])
    error = rmse if errors.isnan().all() else float(errors.nanmean())
    return math.inf if math.isnan(error) else error


def percent(fraction: float | None) -> str:
    if fraction is None or math.isnan(fraction):
        return "undefined"
    return f"{100 * fraction:.3g}%" if fraction < 9.99 else f"{100 * fraction:,.0f}%"


def _norm(values: Tensor, axis: int) -> Tensor:
    """The 2-norm, without overflow or underflow in the squares."""
    largest = values.abs().amax(axis, keepdim=True).clamp_min(torch.finfo(values.dtype).tiny)
    return (values / largest).square_().sum(axis).sqrt() * largest.squeeze(axis)


def _ratio(error: Tensor, size: Tensor) -> Tensor:
    return (error / size).nan_to_num(nan=math.nan, posinf=math.nan)


def _summary(errors: Tensor) -> Summary:
    defined = errors[~errors.isnan()].numpy()
    if len(defined) == 0:
        return dict.fromkeys(("mean", "median", "p95", "max"))
    median, p95, worst = np.quantile(defined, [0.5, 0.95, 1]).tolist()
    return {
        "mean": float((defined / len(defined)).sum()),
        "median": median,
        "p95": p95,
        "max": worst,
    }
