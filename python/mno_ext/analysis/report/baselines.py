"""Simple methods on a model's own folds: the mean, the nearest neighbour and the kernel model."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from mno_ext.analysis.cautions import Cautions
from mno_ext.analysis.evaluation import Evaluation, headline, score
from mno_ext.analysis.report.fields import Fields, ScatteredFields, typical_points
from mno_ext.analysis.report.neighbour import Factors, Neighbour, make_folds, select
from mno_ext.data import Dataset, Samples, Split
from mno_ext.models import Scaling
from mno_ext.models.datasets import output_chunks
from mno_ext.training.kernel.building import fit_kernel

# These keep the baselines to a few seconds on one core, whatever the data's size.
KERNEL_SECONDS, TUNING_SAMPLES, NEIGHBOUR_SAMPLES = 3.0, 500, 20_000
_NEIGHBOUR_VALUES = 5 << 24
_INPUT_COST = 8  # a column of alpha or u takes about as long as this many values of y
_FEWEST_SAMPLES = 128
_SKETCH = 64  # tuning sees the outputs through this many random projections
# With fewer points of its own than this, a sample is no field: x becomes a third input.
FIELD_POINTS = 8
_AS_POINTS = "Samples have few points each, so the baselines take x as a further input."
# With fewer than this, the kernel model is tried both ways.
SPARSE_POINTS = 32
_BOTH_WAYS = (
    "The kernel model was fitted both to whole samples and to single points with x as a further "
    "input, and the held-out samples chose between the two."
)

Predictions = Iterator[tuple[Samples, Tensor]]  # some samples, and (B, J, C) for them


@dataclass(frozen=True)
class Baseline:
    """One method's errors; `fitted` says on how much data, and `settings` what tuning chose."""

    name: str
    evaluation: Evaluation
    fitted: str
    settings: str

    @property
    def subsampled(self) -> bool:
        return not self.fitted.startswith("all")


class _Fit(NamedTuple):
    name: str
    predictions: Predictions  # for the validation samples of one split
    used: int
    settings: str = ""


def has_fields(data: Dataset, samples: Tensor) -> bool:
    points = typical_points(data, samples)
    return points >= FIELD_POINTS or (data.shared_points and points == data.points)


def fit_baselines(
    data: Dataset, splits: Sequence[Split], scaling: Scaling, kernel: bool = True
) -> tuple[list[Baseline], list[str]]:
    """Fit on each split's `train`, and score on all their `validation`. Also returns notes."""
    scaling, first = copy.deepcopy(scaling).cpu(), splits[0].train
    points, is_field = typical_points(data, first), has_fields(data, first)
    # Samples with few points of their own fill in each other's gaps if their points are pooled.
    is_sparse = points < SPARSE_POINTS and not (data.shared_points and points == data.points)
    seconds = KERNEL_SECONDS / len(splits) / (is_field + is_sparse) * kernel
    notes, best = list[str](), dict[str, Baseline]()

    def add(fit: Callable[[Split], list[_Fit]], total: int, unit: str) -> None:
        samples = torch.cat([split.validation for split in splits])
        for folds in zip(*map(fit, splits), strict=False):  # a method counts if every fold has it
            name, _, used, settings = folds[0]
            evaluation = score(samples, chain(*(each.predictions for each in folds)), Cautions())
            fitted = f"all {total:,}" if used == total else f"a random {used:,} of {total:,}"
            fitted += f" {unit}" + " outside a fold" * (len(splits) > 1)
            if name not in best or headline(evaluation) < headline(best[name].evaluation):
                best[name] = Baseline(name, evaluation, fitted, settings)

    def as_fields(split: Split) -> list[_Fit]:
        simple = _fit_simple(data, split, scaling, ("alpha", "u"), notes)
        return simple + _fit_kernel(data, split, seconds, notes)

    def as_points(split: Split) -> list[_Fit]:
        return _fit_points(data, split, None if is_field else scaling, seconds, notes)

    if is_field:
        add(as_fields, len(first), "samples")
    if is_sparse and (kernel or not is_field):
        add(as_points, int(data.point_counts()[first].sum()), "points")
        notes.append(_BOTH_WAYS if is_field else _AS_POINTS)
    return list(best.values()), list(dict.fromkeys(notes))


def _fit_points(
    data: Dataset, split: Split, scaling: Scaling | None, seconds: float, notes: list[str]
) -> list[_Fit]:
    """Each point becomes a sample, whose "field" is one value. With no scaling, only the kernel."""
    pool = _pool(data, split.train)[: NEIGHBOUR_SAMPLES // typical_points(data, split.train)]
    held, fits = data.take(split.validation), list[_Fit]()
    parts = [_single_points(chunk) for chunk in (*data.chunks(pool), held)]
    arrays, mask = {name: torch.cat([p[name] for p in parts]) for name in parts[0]}, _mask(held)
    train, validation = torch.arange(len(arrays["y"])).tensor_split([-len(parts[-1]["y"])])
    split = replace(split, train=train, validation=validation)
    if scaling is not None:
        fits += _fit_simple(Dataset(**arrays), split, scaling, ("alpha", "u", "x"), [])
    alpha = torch.cat([arrays[n].flatten(1).double() for n in ("alpha", "x") if n in arrays], 1)
    u, y = arrays["u"][:, None] if "u" in arrays else None, arrays["y"].view(len(alpha), 1, 1, -1)
    fits += _fit_kernel(Dataset(alpha=alpha, u=u, x=torch.zeros(1, 1), y=y), split, seconds, notes)

    def gathered(predictions: Predictions) -> Predictions:
        values = torch.cat([y[:, 0] for _, y in predictions])
        yield held, values.new_zeros(*mask.shape, values.shape[1]).index_put_((mask,), values)

    return [each._replace(predictions=gathered(each.predictions)) for each in fits]


def _mask(chunk: Samples) -> Tensor:
    assert chunk.y is not None
    return torch.ones(chunk.y.shape[:2], dtype=torch.bool) if chunk.mask is None else chunk.mask


def _single_points(chunk: Samples) -> dict[str, Tensor]:
    assert chunk.y is not None
    mask = _mask(chunk)
    rows, points = mask.nonzero().T
    x = chunk.x.expand(len(mask), -1, -1)
    inputs = {name: getattr(chunk, name) for name in ("alpha", "u")}
    return {name: values[rows] for name, values in inputs.items() if values is not None} | {
        "x": x[rows, points, None],
        "y": chunk.y[rows, points, None],
    }


def _pool(data: Dataset, train: Tensor) -> Tensor:
    """As many of the samples as are affordable, in a random order."""
    columns = (data.alpha_dim or 0) + (data.u_dim or 0)
    each = max(data.points * (data.channels or 1), _INPUT_COST * columns)
    count = min(NEIGHBOUR_SAMPLES, max(_FEWEST_SAMPLES, _NEIGHBOUR_VALUES // each))
    return train[torch.randperm(len(train), generator=torch.Generator().manual_seed(0))[:count]]


def _fit_kernel(data: Dataset, split: Split, seconds: float, notes: list[str]) -> list[_Fit]:
    if not seconds:
        return []
    try:
        model = fit_kernel(data, split.train, seconds)
    except ValueError as obstacle:
        notes.append(f"The kernel model was not fitted: {obstacle}.")
        return []
    chunks = output_chunks(model, data, split.validation)
    return [_Fit("Kernel model", ((chunk, y) for _, chunk, y in chunks), len(model.runs))]


def _fit_simple(
    data: Dataset, split: Split, scaling: Scaling, inputs: tuple[str, ...], notes: list[str]
) -> list[_Fit]:
    """The mean and the nearest neighbour."""
    pool, generator = _pool(data, split.train), torch.Generator().manual_seed(0)
    kind = Fields if data.shared_points or "x" in inputs else ScatteredFields
    fields = kind(data, pool, scaling)
    known, queries = _factors(data, pool, split.validation, scaling, inputs)

    some = pool[:TUNING_SAMPLES] if len(known) > 1 else pool[:1]  # one input needs no weight
    ids = {"tasks": data.task_ids, "inputs": data.input_ids}
    folds = make_folds([ids[name]()[some] for name in split.held_out.split(" and ")], generator)
    projection = torch.randn(fields.encode(some[:1]).shape[1], _SKETCH, generator=generator)
    sketch = torch.cat([fields.encode(piece) @ projection for piece in some.split(16)])
    neighbour = Neighbour.tuned(select(known, slice(len(some))), sketch.double(), folds)
    nearest = pool[neighbour.rows(known, queries)]

    def predictions(share: float) -> Predictions:
        for own, others in zip(split.validation.split(16), nearest.split(16), strict=True):
            chunk = data.take(own)
            yield chunk, fields.decode(share * fields.encode(others), chunk)

    fits = [_Fit("Mean", predictions(0), len(pool))]
    fits.append(_Fit("Nearest neighbour", predictions(1), len(pool), str(neighbour)))
    notes += [fields.note] * bool(fields.note)
    return fits


def _factors(
    data: Dataset, train: Tensor, held: Tensor, scaling: Scaling, inputs: tuple[str, ...]
) -> tuple[Factors, Factors]:
    """The inputs as the model scales them, with each factor's training spread brought to one."""
    known, queries, samples = {}, {}, torch.cat([train, held])
    for name in inputs:
        if (values := getattr(data, name)) is None:
            continue
        count = values.shape[:-1].numel()
        rows = samples // (len(data) // count) if name == "alpha" else samples % count
        scaled = torch.empty(len(rows), values.shape[-1], dtype=torch.float64)
        for numbers, block in data.row_blocks(name):  # `take` would also read every y
            inside = (numbers[0] <= rows) & (rows <= numbers[-1])
            scaled[inside] = block[rows[inside] - numbers[0]].flatten(1).double()
        scaled = getattr(scaling, name).standardize(scaled)
        scaled /= float(scaled[: len(train)].var(0, correction=0).sum().sqrt()) or 1.0
        known[name], queries[name] = scaled[: len(train)], scaled[len(train) :]
    return known, queries
