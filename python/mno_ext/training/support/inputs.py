"""Measure the support of alpha or of u."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mno_ext.data.split import ENOUGH
from mno_ext.models.support.features import Features
from mno_ext.models.support.inputs import Input
from mno_ext.models.support.ranges import ROUNDING, UNBOUNDED, Ranges
from mno_ext.schema import Schema
from mno_ext.training.inputs import JUMP, MAX_SCALARS, Piece, pieces
from mno_ext.training.support.clouds import fit_cloud
from mno_ext.training.support.columns import (
    choose_knee,
    even_end,
    is_constant,
    measure_column,
    physical_limit,
    warped,
)
from mno_ext.training.support.tails import independent

# More separate numbers than this are taken for rough functions.
MAX_NUMBERS = 200
# So are more columns of u than this, if they are of like size.
MAX_ALIKE = 32
# The variance of all of a function's features together; a number has 1.
FUNCTION_VARIANCE = 4.0
# A function is divided by its RMS if the first and the last decile of that differ by this factor.
WIDE_SIZES = 20.0
# The share of fresh rows that the ranges of one input are set to mark, and the least number of
# ends that share it. With fewer, one unlucky end would decide the whole.
RISK, FEWEST_ENDS = 4e-3, 6
# A function's extremes and RMS may always pass those that were seen by this share.
FUNCTION_MARGIN = 0.1
# An RMS that spans decades may always reach these multiples of its least and its largest value.
WIDE_BELOW, WIDE_ABOVE = 0.1, 2.5
# The chance of tails before looking: for a number, for one that had none in the model's earlier
# data, and for a function's extremes and RMS.
PRIOR, PRIOR_IF_BOUNDED, PRIOR_FOR_FUNCTIONS = 0.5, 0.002, 0.99
# `RISK` is low because the kind of distribution is unknown. If it is known, this factor applies.
BOLDER = 2.5


def find_pieces(schema: Schema, role: str, rows: Tensor) -> list[Piece]:
    found = [
        Piece(span, is_field or (role == "u" and _is_noise(schema, span, rows[:, span])))
        for span, is_field in pieces(schema, role, rows)
    ]
    numbers = sum(span.stop - span.start for span, is_field in found if not is_field)
    if numbers <= MAX_NUMBERS and sum(piece.is_field for piece in found) <= MAX_NUMBERS:
        return found
    return [
        Piece(span, bool(each.is_field) or (each.size > MAX_SCALARS and not each.labels))
        for each, span in schema.spans(role)
    ]


def _is_noise(schema: Schema, span: slice, rows: Tensor) -> bool:
    """Many columns of like size, of which the schema does not say that they are numbers."""
    is_open = any(
        each.is_field is None and own.start <= span.start < own.stop
        for each, own in schema.spans("u")
    )
    widths = rows.amax(0) - rows.amin(0)
    return is_open and len(widths) > MAX_ALIKE and bool(widths.max() < JUMP * widths.min())


def number_columns(parts: list[Piece]) -> list[int]:
    return [at for span, is_field in parts if not is_field for at in range(span.start, span.stop)]


def measure_input(
    rows: Tensor, groups: np.ndarray, parts: list[Piece], earlier: Input | None
) -> Input:
    """The support of distinct rows (n, q) in a random order."""
    columns, spans = number_columns(parts), [span for span, is_field in parts if is_field]
    risk = RISK / max(FEWEST_ENDS, 2 * len(columns) + 3 * len(spans))
    bounded_before = _bounded_columns(earlier)
    # One column among many may be even by chance, but a design fills most of them evenly.
    varied = [at for at in columns if len(rows[:, at].unique()) > len(rows) / 2]
    even = [at for at in varied if even_end(rows[:, at].numpy()) is not None]
    designed = even if len(even) > len(varied) / 2 else []
    numbers, ends, gaps, levels, bounded = [], [], [], [], []
    for index, column in enumerate(columns):
        physical = rows[:, column].numpy()
        knee = choose_knee(physical)
        values = warped(physical, knee)
        odds = (BOLDER * risk, PRIOR_IF_BOUNDED) if column in bounded_before else (risk, PRIOR)
        odds = (risk, 0.0) if column in designed else odds
        found = measure_column(physical, knee, groups, *odds)
        shift, gain = _standard(values)
        numbers.append([column, knee, shift, gain, *(np.sort(values)[[0, -1]] - shift) * gain])
        ends.append([found.low, physical.min(), physical.max(), found.high])
        gaps += [[index, *gap] for gap in found.gaps]
        levels += [[index, (at - shift) * gain] for at in found.levels if len(found.levels) > 2]
        bounded.append(found.bounded)

    bare = Features(
        _table([], 6), _table([[s.start, s.stop, 0, 0, 0] for s in spans], 5), _table([], 2)
    )
    summaries, functions = bare.summary(rows).view(len(rows), len(spans), 3).numpy(), []
    for index, span in enumerate(spans):
        scaling, own = _measure_function(rows[:, span], summaries[:, index], groups, risk)
        functions.append([span.start, span.stop, *scaling])
        ends += own
        bounded += [False] * len(own)

    encoding = Features(_table(numbers, 6), _table(functions, 5), _table(levels, 2))
    features, snapped = encoding(rows, encoding.summary(rows))
    ranges = Ranges(_table(ends, 4).clamp(-UNBOUNDED, UNBOUNDED), _table(gaps, 5))
    cloud = fit_cloud(features, snapped, groups)
    if not spans and np.count_nonzero(encoding.numbers[:, 3]) < 2:  # its range says it all
        cloud = replace(cloud, limit=UNBOUNDED, reach=UNBOUNDED)
    return Input(ranges, encoding, cloud, torch.tensor(bounded, dtype=torch.bool))


def _measure_function(
    values: Tensor, summary: np.ndarray, groups: np.ndarray, risk: float
) -> tuple[list[float], list[list[float]]]:
    """A function's gain, its size's knee and gain, and the ends of its three summaries."""
    lows, highs, sizes = summary.T
    nonzero = sizes[sizes > 0]
    small, large = np.quantile(nonzero, [0.1, 0.9]) if len(nonzero) > 2 else (1, 1)
    knee = 1e-3 * nonzero.min() if large > WIDE_SIZES * small else 0.0
    if knee:
        values = values / torch.from_numpy(np.hypot(sizes, knee))[:, None]
    unit = float(values.abs().max()) or 1.0
    spread = float((values / unit).var(0, correction=0).sum().sqrt())
    if spread < 1e-10 or len(values) == 1:  # it never varied, so it is judged against its size
        spread = math.sqrt(values.shape[1])
    gain = math.sqrt(FUNCTION_VARIANCE) / (spread * unit)

    def above(values: np.ndarray, least: float, knee: float = 0.0) -> float:
        limit = values.max() + least
        if groups.max() + 1 >= ENOUGH:
            fresh = physical_limit(independent(values, groups), knee, risk, PRIOR_FOR_FUNCTIONS)
            limit = max(limit, fresh)
        return limit

    least = FUNCTION_MARGIN * (highs.max() - lows.min()) + ROUNDING * sizes.max()
    # The extremes of a function whose size spans decades follow that size.
    lowest, highest = (
        (-UNBOUNDED, UNBOUNDED) if knee else (-above(-lows, least), above(highs, least))
    )
    margin = WIDE_ABOVE - 1 if knee else FUNCTION_MARGIN
    smallest = -above(-sizes, (1 - WIDE_BELOW) * sizes.min(), knee) if knee else -UNBOUNDED
    largest = above(sizes, margin * sizes.max(), knee or choose_knee(sizes))
    ends = [
        [lowest, lows.min(), lows.max(), UNBOUNDED],
        [-UNBOUNDED, highs.min(), highs.max(), highest],
        [smallest, sizes.min(), sizes.max(), largest],
    ]
    return [gain, knee, _standard(warped(sizes, knee))[1] if knee else 0.0], ends


def _standard(values: np.ndarray) -> tuple[float, float]:
    """The shift and the gain. A constant has no gain, since its range alone judges it."""
    if is_constant(values):
        return values[0], 0.0
    low, width = values.min(), np.ptp(values)
    unit = (values - low) / width
    return low + width * unit.mean(), 1 / (width * unit.std())


def _bounded_columns(earlier: Input | None) -> list[float]:
    if earlier is None or earlier.features is None or earlier.bounded is None:
        return []
    numbers = earlier.features.numbers
    return numbers[earlier.bounded[: len(numbers)], 0].tolist()


def _table(rows: list[list[float]], width: int) -> Tensor:
    return torch.tensor(rows, dtype=torch.float64).view(len(rows), width)
