"""Measure the support that a dataset gives, from a bounded part of it."""

import warnings
from collections.abc import Collection
from dataclasses import fields, is_dataclass

import numpy as np
import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.split import ENOUGH
from mno_ext.data.subsets import bounded_part, inputs_only
from mno_ext.models.support.cloud import Cloud
from mno_ext.models.support.domain import Domain
from mno_ext.models.support.inputs import Input
from mno_ext.models.support.ranges import ROUNDING, UNBOUNDED, Ranges
from mno_ext.models.support.record import (
    KEPT_POINTS,
    KEPT_SAMPLES,
    RANGE_SHARE,
    Kept,
    Region,
    Support,
)
from mno_ext.schema import INPUTS
from mno_ext.training.structure import coordinate_knees
from mno_ext.training.support.clouds import fit_cloud, including
from mno_ext.training.support.domains import measure_domain
from mno_ext.training.support.inputs import find_pieces, measure_input, number_columns

# What is read of each array: at most so many rows and values, but at least so many rows.
READ_ROWS, READ_VALUES, FEWEST_ROWS = 1536, 1 << 21, 32
READ_SETS, READ_POINTS = 256, 1 << 17
# A record that marks more than this share of its own samples has failed.
MOST_MARKED = 0.02


def measure_support(
    data: Dataset, samples: Tensor, periodic: Collection[int] = (), earlier: Support | None = None
) -> Support:
    """The support of these samples alone. `earlier` only tells which columns end sharply."""
    try:
        with np.errstate(all="ignore"):
            region = _region(data, samples, periodic, earlier)
    except (ArithmeticError, ValueError, torch.linalg.LinAlgError) as error:
        message = f"only the ranges of the training data will judge predictions: {error}"
        warnings.warn(message, stacklevel=2)
        region = _plain_region(data, samples)
    return Support((region,))


def _is_finite(record: object) -> bool:
    if is_dataclass(record):
        return all(_is_finite(getattr(record, each.name)) for each in fields(record))
    return not isinstance(record, Tensor | float) or bool(np.isfinite(np.asarray(record)).all())


def _plain_region(data: Dataset, samples: Tensor) -> Region:
    """Each column's range and a margin, which no values can make fail."""
    view, ranges = inputs_only(data), {}
    view.x, view.mask = data.x, data.mask
    for role, share in RANGE_SHARE.items():
        if getattr(data, role) is not None:
            ends = torch.cat(
                [torch.stack(c.columns(role).aminmax(dim=0)) for c in view.chunks(samples)]
            )
            low, high = ends.double().aminmax(dim=0)
            margin = share * high - share * low + ROUNDING * high.abs()
            ends = torch.stack([low - margin, low, high, high + margin], 1)
            ranges[role] = Ranges(ends.clamp(-UNBOUNDED, UNBOUNDED), low.new_zeros(0, 5))
    alpha, u = (Input(ranges[role]) if role in ranges else None for role in INPUTS)
    some = np.random.default_rng(0).permutation(samples.numpy())[:FEWEST_ROWS]
    rows = torch.cat([_read(data, role, some) for role in INPUTS if role in ranges], 1)
    points = view.take(samples[:1]).columns("x").double()
    kept = Kept.of(rows, data.alpha_dim or 0, points[:: 1 + len(points) // KEPT_POINTS])
    return Region(Domain(ranges["x"]), alpha, u, None, kept, len(samples))


def _region(
    data: Dataset, samples: Tensor, periodic: Collection[int], earlier: Support | None
) -> Region:
    rng = np.random.default_rng(0)
    order = rng.permutation(samples.numpy())
    ids = {"alpha": data.task_ids().numpy(), "u": data.input_ids().numpy()}
    # One sample of each task comes first, then a second of each, and so on.
    order = order[np.argsort(_repeats(ids["alpha"][order]), kind="stable")]
    first_region = None if earlier is None else earlier.regions[0]
    inputs = {
        role: _measure(data, role, order, ids, getattr(first_region, role, None))
        for role in INPUTS
        if getattr(data, role) is not None
    }
    domain, points = _measure_points(data, order, ids["alpha"], periodic, rng)
    some = order[: _affordable(sum(getattr(data, f"{role}_dim") for role in inputs))]
    rows = {role: _read(data, role, some) for role in inputs}
    pairs = _measure_pairs(inputs, rows, {role: ids[role][some] for role in inputs})
    first = torch.cat([each[:KEPT_SAMPLES] for each in rows.values()], 1)
    kept = Kept.of(first, data.alpha_dim or 0, points)
    region = Region(domain, inputs.get("alpha"), inputs.get("u"), pairs, kept, len(order))
    region.check({"alpha": data.alpha_dim, "u": data.u_dim, "x": data.x_dim})
    if not _is_finite(region):  # no model file could hold it
        raise ValueError("its support is not finite")
    found = region.judge_inputs(*kept.split(first), data.schema)
    if any(each.rows.double().mean() > MOST_MARKED for each in found):
        raise ValueError("its support leaves out training samples")
    return region


def _repeats(ids: np.ndarray) -> np.ndarray:
    """How often each id has occurred before."""
    order = np.argsort(ids, kind="stable")
    repeats = np.empty_like(order)
    repeats[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return repeats


def _affordable(columns: int) -> int:
    return max(FEWEST_ROWS, min(READ_ROWS, READ_VALUES // columns))


def _only(data: Dataset, role: str) -> Dataset:
    view = inputs_only(data)
    setattr(view, "u" if role == "alpha" else "alpha", None)
    return view


def _read(data: Dataset, role: str, samples: np.ndarray) -> Tensor:
    return data.read(role, data.rows_of(role, torch.from_numpy(samples))).double()


def _groups(own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Numbers from 0 for the rows that may depend on each other: those with the same `others`."""
    groups = np.unique(others, return_inverse=True)[1]
    return groups if groups.max() + 1 >= ENOUGH else np.unique(own, return_inverse=True)[1]


def _measure(
    data: Dataset, role: str, order: np.ndarray, ids: dict[str, np.ndarray], earlier: Input | None
) -> Input:
    own, others = ids[role], ids["u" if role == "alpha" else "alpha"]
    distinct = order[_repeats(own[order]) == 0]
    some = distinct[: _affordable(getattr(data, f"{role}_dim"))]
    rows = _read(data, role, some)
    parts = find_pieces(data.schema, role, rows[:KEPT_SAMPLES])
    if len(some) < len(distinct) and (columns := number_columns(parts)):
        extra = _extremes(_only(data, role), role, np.sort(distinct[len(some) :]), columns)
        some, rows = np.concatenate([some, extra]), torch.cat([rows, _read(data, role, extra)])
    # Inputs that were drawn for one task may be alike; inputs that tasks share belong to none.
    is_nested = len(distinct) > 0.9 * len(order)
    groups = _groups(own[some], others[some] if is_nested else own[some])
    return measure_input(rows, groups, parts, earlier)


def _extremes(view: Dataset, role: str, samples: np.ndarray, columns: list[int]) -> np.ndarray:
    """The samples with the ends of each column, so that no rare label or value is missed."""
    chosen, done = bounded_part(view, torch.from_numpy(samples)), 0
    peaks, places = [], []
    for chunk in view.chunks(chosen):
        values = chunk.columns(role)[:, columns]
        peak, place = torch.cat([-values, values], 1).max(0)
        peaks.append(peak)
        places.append(chosen[done + place])
        done += len(values)
    return torch.stack(places).gather(0, torch.stack(peaks).argmax(0)[None]).unique().numpy()


def _measure_pairs(
    inputs: dict[str, Input], rows: dict[str, Tensor], ids: dict[str, np.ndarray]
) -> Cloud | None:
    """Fitted to pairs that share no task and no input, as a fresh pair shares none with them."""
    if len(inputs) < 2:
        return None
    tasks, functions, apart = set[int](), set[int](), []
    for row, (task, function) in enumerate(zip(*ids.values(), strict=True)):
        if task not in tasks and function not in functions:
            tasks.add(task)
            functions.add(function)
            apart.append(row)
    if len(apart) < 2 * ENOUGH:
        return None
    places = []
    for role, each in inputs.items():
        assert each.features is not None
        places.append(each.leading(each.features(rows[role], each.features.summary(rows[role]))[1]))
    paired = torch.cat(places, 1)
    cloud = fit_cloud(paired[apart], paired[apart], np.arange(len(apart)))
    return including(cloud, paired, paired)


def _measure_points(
    data: Dataset,
    order: np.ndarray,
    tasks: np.ndarray,
    periodic: Collection[int],
    rng: np.random.Generator,
) -> tuple[Domain, Tensor]:
    """The domain, and a random part of the points."""
    view = inputs_only(data)
    view.alpha, view.u, view.x, view.mask = None, None, data.x, data.mask
    if data.shared_points:
        used = torch.full((data.points,), data.mask is None)
        samples = bounded_part(data, torch.from_numpy(np.sort(order)))
        for chunk in () if data.mask is None else view.chunks(samples):
            assert chunk.mask is not None
            used |= chunk.mask.any(0)
        sets, owners = [data.x[used].double().numpy()], np.zeros(1, int)
    else:
        some = order[: max(2 * ENOUGH, min(READ_SETS, READ_VALUES // data.points))]
        sets = [
            _outline(chunk.columns("x").double().numpy(), READ_POINTS // len(some), rng)
            for chunk in view.chunks(torch.from_numpy(some), at_most=1)
        ]
        owners = _groups(some, tasks[some])
    shuffle = rng.permutation(sum(map(len, sets)))
    points, owners = np.concatenate(sets)[shuffle], owners.repeat([*map(len, sets)])[shuffle]
    knee = coordinate_knees(view, torch.from_numpy(order))
    knee[list(periodic)] = 0
    domain = measure_domain(points, owners, knee, periodic)
    return domain, torch.from_numpy(points[:KEPT_POINTS])


def _outline(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """About `count` random points, with the furthest along each axis."""
    if len(points) <= count:
        return points
    chosen = [rng.choice(len(points), count, replace=False), points.argmin(0), points.argmax(0)]
    return points[np.unique(np.concatenate(chosen))]
