"""Simple methods on a model's own split: the mean, the nearest neighbour and kernel ridge."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mno_ext.analysis.cautions import Cautions
from mno_ext.analysis.evaluation import Evaluation, headline, score
from mno_ext.analysis.report.fields import Fields, ScatteredFields, typical_points
from mno_ext.analysis.report.pooled import fit_pooled
from mno_ext.analysis.report.regression import Factors, KernelRidge, Neighbour, make_folds, select
from mno_ext.data import Dataset, Samples, Split
from mno_ext.models import Scaling

# These keep the three baselines to two or three seconds on one core, whatever the data's size.
KERNEL_SAMPLES, TUNING_SAMPLES, NEIGHBOUR_SAMPLES = 2500, 500, 20_000
_KERNEL_VALUES, _NEIGHBOUR_VALUES = 5 << 22, 5 << 24
_INPUT_COST = 8  # a column of alpha or u takes about as long as this many values of y
_FEWEST_SAMPLES = 128
_SKETCH = 64  # tuning sees the outputs through this many random projections
# With fewer points of its own than this, a sample is no field: x becomes a third input.
FIELD_POINTS = 8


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


def has_fields(data: Dataset, samples: Tensor) -> bool:
    points = typical_points(data, samples)
    return points >= FIELD_POINTS or (data.shared_points and points == data.points)


def fit_baselines(
    data: Dataset, split: Split, scaling: Scaling
) -> tuple[list[Baseline], list[str]]:
    """Fit on `split.train`, and score on `split.validation`. Also returns notes."""
    generator, scaling = torch.Generator().manual_seed(0), copy.deepcopy(scaling).cpu()
    train = split.train[torch.randperm(len(split.train), generator=generator)]
    split = replace(split, train=train)
    if has_fields(data, train):
        fields = (Fields if data.shared_points else ScatteredFields)(
            data, train[: _affordable(data, NEIGHBOUR_SAMPLES, _NEIGHBOUR_VALUES)], scaling
        )
        fits = _fit(fields, split, scaling, ("alpha", "u"), f"{len(train):,} samples", generator)
        mean, neighbour, *kernels = (
            Baseline(name, _score_fields(fields, split.validation, vectors), *texts)
            for name, vectors, *texts in fits
        )
        kernel = min(kernels, key=lambda baseline: headline(baseline.evaluation))
        return [mean, neighbour, kernel], [fields.note] if fields.note else []

    # Each point becomes a sample, whose "field" is one value.
    total = int(data.point_counts()[train].sum())
    held = data.take(split.validation)
    chunks = data.chunks(train[: _affordable(data, NEIGHBOUR_SAMPLES, _NEIGHBOUR_VALUES)])
    parts = [_single_points(chunk) for chunk in (*chunks, held)]
    rows = Dataset(**{name: torch.cat([part[name] for part in parts]) for name in parts[0]})
    count = len(rows) - len(parts[-1]["y"])
    train = torch.randperm(count, generator=generator)
    rows_split = replace(split, train=train, validation=torch.arange(count, len(rows)))
    fields = Fields(rows, train[: _affordable(rows, NEIGHBOUR_SAMPLES, _NEIGHBOUR_VALUES)], scaling)
    mask, baselines = _mask(held), []
    inputs = ("alpha", "u", "x")
    for name, vectors, *texts in _fit(
        fields, rows_split, scaling, inputs, f"{total:,} points", generator
    ):
        predicted = torch.zeros(*mask.shape, len(fields.scale), dtype=torch.float64)
        predicted[mask] = fields.decode(vectors, rows.take(rows_split.validation))[:, 0]
        evaluation = score(split.validation, [(held, predicted)], Cautions())
        baselines.append(Baseline(name, evaluation, *texts))
    return baselines, ["Samples have few points each, so the baselines take x as a further input."]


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


def _affordable(data: Dataset, samples: int, values: int) -> int:
    columns = (data.alpha_dim or 0) + (data.u_dim or 0)
    each = max(data.points * (data.channels or 1), _INPUT_COST * columns)
    return min(samples, max(_FEWEST_SAMPLES, values // each))


def _fit(
    fields: Fields,
    split: Split,
    scaling: Scaling,
    inputs: tuple[str, ...],
    available: str,
    generator: torch.Generator,
) -> list[tuple[str, Tensor, str, str]]:
    """Each method's name, its vectors for the validation samples, and how it was fitted."""
    data = fields.data
    pool = split.train[: _affordable(data, NEIGHBOUR_SAMPLES, _NEIGHBOUR_VALUES)]
    size = min(len(pool), _affordable(data, KERNEL_SAMPLES, _KERNEL_VALUES))
    if fields.series is not None:
        size = min(size, fields.series.affordable_samples)
    known, queries = _factors(data, pool, split.validation, scaling, inputs)
    vectors = fields.encode(pool[:size])

    tuning = slice(min(size, TUNING_SAMPLES))
    ids = {"tasks": data.task_ids, "inputs": data.input_ids}
    groups = [ids[name]()[pool[tuning]] for name in split.held_out.split(" and ")]
    folds = make_folds(groups, generator)
    sketch = vectors[tuning]
    if sketch.shape[1] > _SKETCH:
        sketch = sketch @ torch.randn(sketch.shape[1], _SKETCH, generator=generator)
    problem = select(known, tuning), sketch.double(), folds
    neighbour, kernel = Neighbour.tuned(*problem), KernelRidge.tuned(*problem)

    def used(count: int) -> str:
        everything = available.startswith(f"{count:,} ")
        return f"all {available}" if everything else f"a random {count:,} of {available}"

    rows = neighbour.rows(known, queries)
    nearest = vectors[rows.clamp(max=size - 1)]
    if (beyond := rows >= size).any():
        nearest[beyond] = fields.encode(pool[rows[beyond]])
    caveat = "" if folds else " (too little data to tune)"
    weights = kernel.weights(select(known, slice(size)), queries)
    fits = [
        ("Mean", torch.zeros_like(nearest), used(len(pool)), ""),
        ("Nearest neighbour", nearest, used(len(pool)), f"{neighbour}{caveat}"),
        ("Kernel ridge", weights.float() @ vectors, used(size), f"{kernel}{caveat}"),
    ]
    if fields.series is not None:
        pooled, count, kernel = fit_pooled(fields, pool, split.validation, known, queries, kernel)
        fits.append(("Kernel ridge", pooled, used(count), f"points together, {kernel}"))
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


def _score_fields(fields: Fields, samples: Tensor, vectors: Tensor) -> Evaluation:
    def predictions() -> Iterator[tuple[Samples, Tensor]]:
        start = 0
        for chunk in fields.data.chunks(samples, at_most=16):
            assert chunk.y is not None
            yield chunk, fields.decode(vectors[start : start + len(chunk.y)], chunk)
            start += len(chunk.y)

    return score(samples, predictions(), Cautions())
