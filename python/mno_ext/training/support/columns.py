"""The scale, the ends and the gaps of one column of an input."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from mno_ext.data.split import ENOUGH
from mno_ext.models import choose_knees
from mno_ext.models.support.ranges import ROUNDING
from mno_ext.training.support.tails import chance_of_tails, evidence, independent, upper_limit

# This share of the range is always supported beyond it.
LEAST_MARGIN = 0.05
# A positive column is judged by its logarithm if it spans this ratio, and is then e^2 as probable.
LOG_RATIO, LOG_EVIDENCE = 4.0, 2.0
# Measured levels scatter. As shares of the range: how wide a level may be, and how far from others.
LEVEL_WIDTH, LEVEL_DISTANCE = 0.03, 0.04
# A sweep of three to five levels is meant to be interpolated, however they are spaced.
SWEEP_LEVELS = range(3, 6)
# A gap among regular steps is this many times the usual step among so many on each side of it.
GAP_RATIO, NEIGHBOURS = 3.5, 4
# A gap spans this share of the range at least, and among random values is this improbable.
LEAST_GAP, GAP_CHANCE = 0.1, 1e-3


class Column(NamedTuple):
    """On the scale that the knee gives."""

    low: float
    high: float
    gaps: list[tuple[float, float, float, float]]  # as in `Ranges`
    levels: np.ndarray  # of a sweep
    bounded: bool


def warped(values: np.ndarray, knee: float) -> np.ndarray:
    return np.arcsinh(values / knee) if knee else values


def is_constant(values: np.ndarray) -> bool:
    is_single = np.array_equal(values, values.clip(-1e38, 1e38).astype(np.float32))
    return np.ptp(values) <= (3e-7 if is_single else 1e-10) * abs(values).max()


def choose_knee(values: np.ndarray) -> float:
    """A knee that makes the warp a logarithm, if the values are more even on that scale."""
    sizes = np.unique(abs(values))
    if values.min() <= 0 <= values.max():
        return float(choose_knees(torch.from_numpy(values[:, None])))
    if len(sizes) < 3 or sizes[-1] < LOG_RATIO * sizes[0]:
        return 0.0
    linear, log = (np.logaddexp(*evidence(each)) for each in (sizes, np.log(sizes)))
    return (
        1e-9 * sizes[0]
        if log - np.log(sizes).sum() + np.log(sizes).mean() > (linear + LOG_EVIDENCE)
        else 0.0
    )


def measure_column(values: np.ndarray, groups: np.ndarray, risk: float, prior: float) -> Column:
    """`risk` is that of a fresh value passing one end, and `prior` the chance that it has tails."""
    low, high, none = values.min(), values.max(), values[:0]
    if is_constant(values):
        return Column(low - ROUNDING * abs(low), high + ROUNDING * abs(high), [], none, False)
    least = LEAST_MARGIN * (high - low)
    if levels := _levels(values):
        centres = np.array([level.mean() for level in levels])
        places = [] if len(levels) in SWEEP_LEVELS else regular_gaps(centres)
        sides = [(levels[at][-1], levels[at + 1][0]) for at in places]
        gaps = [(below, below + least, above - least, above) for below, above in sides]
        return Column(low - least, high + least, gaps, centres, False)

    def ends(chosen: np.ndarray) -> tuple[float, float, float, float]:
        part, within = values[chosen], np.unique(groups[chosen], return_inverse=True)[1]
        is_grouped = within.max() + 1 >= ENOUGH
        sides = (independent(side, within) if is_grouped else side for side in (-part, part))
        below, above = (upper_limit(side, risk, prior) for side in sides)
        return (
            min(-below, part.min() - least),
            part.min(),
            part.max(),
            max(above, part.max() + least),
        )

    cuts = [-np.inf, *_cuts(np.unique(values)), np.inf]
    parts = [ends((start < values) & (values <= stop)) for start, stop in pairwise(cuts)]
    gaps = [(*one[2:], *other[:2]) for one, other in pairwise(parts) if one[3] < other[0]]
    bounded = chance_of_tails(values) < 0.01
    return Column(parts[0][0], parts[-1][3], gaps, none, bounded)


def _levels(values: np.ndarray) -> list[np.ndarray]:
    """The values at each level, if they were set by design: few, evenly spaced or repeated."""
    ordered = np.sort(values)
    steps = np.diff(ordered) / (ordered[-1] - ordered[0])
    for distance in (ROUNDING, LEVEL_DISTANCE):
        starts = np.flatnonzero(steps > distance) + 1
        counts = np.diff([0, *starts, len(ordered)])
        widths = ordered[np.cumsum(counts) - 1] - ordered[np.cumsum(counts) - counts]
        if not len(starts) or widths.max() > LEVEL_WIDTH * (ordered[-1] - ordered[0]):
            continue
        is_even = steps[starts - 1].max() < 1.1 * steps[starts - 1].min() and len(starts) >= ENOUGH
        if len(values) < ENOUGH or counts.min() > 1 or is_even:
            return np.split(ordered, starts)
    return []


def regular_gaps(levels: np.ndarray) -> list[int]:
    """The places after which ascending levels leave out a stretch. Two levels are only a gap."""
    steps = np.diff(levels)
    return [
        at
        for at in np.flatnonzero(steps > LEAST_GAP * steps.sum()).tolist()
        if len(steps) == 1 or steps[at] > GAP_RATIO * np.median(_around(steps, at, NEIGHBOURS))
    ]


def is_improbable(steps: np.ndarray, at: int) -> bool:
    """Whether random values would hardly ever leave this step among those around it."""
    others = _around(steps, at, 2 * NEIGHBOURS)
    return len(steps) * (others.sum() / (others.sum() + steps[at])) ** len(others) < GAP_CHANCE


def _around(steps: np.ndarray, at: int, count: int) -> np.ndarray:
    return np.concatenate([steps[max(0, at - count) : at], steps[at + 1 : at + 1 + count]])


def _cuts(distinct: np.ndarray) -> list[float]:
    """The last value of each cluster but the highest."""
    steps, cuts, start = np.diff(distinct), [], 0
    for at in np.flatnonzero(steps > LEAST_GAP * steps.sum()).tolist():
        if min(at + 1 - start, len(steps) - at) >= ENOUGH // 2 + 1 and is_improbable(steps, at):
            cuts.append(distinct[at])
            start = at + 1
    return cuts
