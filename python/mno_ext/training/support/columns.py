"""The scale, the ends and the gaps of one column of an input."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import expit

from mno_ext.data.split import ENOUGH
from mno_ext.models import choose_knees
from mno_ext.models.support.ranges import ROUNDING
from mno_ext.training.support.tails import (
    chance_of_tails,
    even_limit,
    evidence,
    independent,
    upper_limit,
)

# This share of the range is always supported beyond it.
LEAST_MARGIN = 0.05
# A column of one sign may be judged by its logarithm if it spans this ratio. The log odds of that
# start this far below even.
LOG_RATIO, LOG_EVIDENCE = 2.5, 1.0
# The other scale also sets a limit while it is this probable.
PLAUSIBLE = 0.01
# Measured levels scatter. As shares of the range: how wide a level may be, and how far from others.
LEVEL_WIDTH, LEVEL_DISTANCE = 0.03, 0.04
# A sweep of three to five levels is meant to be interpolated, however they are spaced.
SWEEP_LEVELS = range(3, 6)
# A gap among regular steps is this many times the usual step among so many on each side of it.
GAP_RATIO, NEIGHBOURS = 3.5, 4
# A gap spans this share of the range at least.
LEAST_GAP = 0.1
# One value that makes up this share of a column is no part of its tails.
ATOM = 0.4
# The commonest level of a design has at most this many times the runs of the rarest.
UNEQUAL = 3


class Column(NamedTuple):
    low: float
    high: float
    gaps: list[list[float]]  # as in `Ranges`
    levels: np.ndarray  # of a sweep, warped
    bounded: bool


def warped(values: Any, knee: float) -> np.ndarray:
    return np.arcsinh(values / knee) if knee else values


def unwarped(value: float, knee: float) -> float:
    return float(knee) * math.sinh(np.clip(value, -700, 700)) if knee else float(value)


def is_constant(values: np.ndarray) -> bool:
    is_single = np.array_equal(values, values.clip(-1e38, 1e38).astype(np.float32))
    return np.ptp(values) <= (3e-7 if is_single else 1e-10) * abs(values).max()


def chance_of_log(values: np.ndarray) -> float:
    """That the values are uniform or normal in their logarithm, rather than as they are."""
    sizes = np.unique(abs(values))
    if values.min() <= 0 <= values.max() or len(sizes) < 3 or sizes[-1] < LOG_RATIO * sizes[0]:
        return 0.0
    logs = np.log(sizes)
    linear, log = (np.logaddexp(*evidence(each)) for each in (sizes, logs))
    return float(expit(log - logs.sum() + logs.mean() - linear - LOG_EVIDENCE))


def _log_knee(values: np.ndarray) -> float:
    return max(1e-9 * abs(values).min(), 1e-100 * abs(values).max(), np.finfo(float).tiny)


def choose_knee(values: np.ndarray) -> float:
    """A knee that makes the warp a logarithm, if the values are more even on that scale."""
    if values.min() <= 0 <= values.max():
        return float(choose_knees(torch.from_numpy(values[:, None])))
    return _log_knee(values) if chance_of_log(values) > 0.5 else 0.0


def _commonest(values: np.ndarray) -> int:
    return int(np.unique(values, return_counts=True)[1].max())


def even_end(values: np.ndarray) -> float | None:
    """`even_limit` of the values, or else of their logarithms."""
    for knee in [0.0] if values.min() <= 0 <= values.max() else [0.0, _log_knee(values)]:
        if (limit := even_limit(warped(values, knee))) is not None:
            return unwarped(limit, knee)
    return None


def physical_limit(values: np.ndarray, knee: float, risk: float, prior: float) -> float:
    """`upper_limit` on the knee's scale, and also on the other one while that is plausible."""
    if (distinct := np.unique(values)).size > 1 and _commonest(values) > ATOM * len(values):
        values = distinct  # many equal values, such as zeros, say nothing of how the others end
    if not prior and (limit := even_end(values)) is not None:
        return limit
    chance, scales = chance_of_log(values), [(knee, 1.0)]
    if chance:
        scales.append((0.0, 1 - chance) if knee else (_log_knee(values), chance))
    return max(
        unwarped(upper_limit(warped(values, own), risk / weight, prior), own)
        for own, weight in scales
        if weight > max(PLAUSIBLE, 10 * risk)
    )


def measure_column(
    physical: np.ndarray, knee: float, groups: np.ndarray, risk: float, prior: float
) -> Column:
    """`risk` is that of a fresh value passing one end, and `prior` the chance that it has tails."""
    if is_constant(physical):
        slack = ROUNDING * abs(physical).max()
        return Column(physical.min() - slack, physical.max() + slack, [], physical[:0], False)
    values = warped(physical, knee)
    least = LEAST_MARGIN * np.ptp(values)

    def ends(start: float, stop: float, is_random: bool) -> list[float]:
        chosen = (start < values) & (values <= stop)
        part, within = physical[chosen], np.unique(groups[chosen], return_inverse=True)[1]
        limits = []
        for side in (-part, part):
            limits.append(unwarped(warped(side.max(), knee) + least, knee))
            if is_random:
                side = independent(side, within) if within.max() + 1 >= ENOUGH else side
                limits[-1] = max(limits[-1], physical_limit(side, knee, risk, prior))
        return [-limits[0], part.min(), part.max(), limits[1]]

    levels = _levels(values)
    centres = np.array([level.mean() for level in levels])
    if not levels:
        cuts = _cuts(np.unique(values), risk)
    else:
        cuts = [levels[at][-1] for at in regular_gaps(centres) if len(levels) not in SWEEP_LEVELS]
    # Levels that are met very unequally often were drawn, as counts are, and others may follow.
    counts = [len(level) for level in levels]
    is_random = not levels or (len(levels) > 2 and max(counts) > UNEQUAL * min(counts))
    parts = [ends(*each, is_random) for each in pairwise([-np.inf, *cuts, np.inf])]
    gaps = []
    for one, other in pairwise(parts):  # a gap is too empty for tails to reach its middle
        quarter = np.diff(warped(np.array([one[2], other[1]]), knee))[0] / 4
        below, above = (unwarped(warped(end, knee) + quarter, knee) for end in (one[2], -other[1]))
        gaps.append([one[2], min(one[3], below), max(other[0], -above), other[1]])
    low, high = min(part[0] for part in parts), max(part[3] for part in parts)
    return Column(low, high, gaps, centres, not levels and chance_of_tails(values) < 0.01)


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


def is_improbable(steps: np.ndarray, at: int, risk: float) -> bool:
    """Whether random values would hardly ever leave this step among those around it."""
    others = _around(steps, at, 2 * NEIGHBOURS)
    return len(steps) * (others.sum() / (others.sum() + steps[at])) ** len(others) < risk


def _around(steps: np.ndarray, at: int, count: int) -> np.ndarray:
    return np.concatenate([steps[max(0, at - count) : at], steps[at + 1 : at + 1 + count]])


def _cuts(distinct: np.ndarray, risk: float) -> list[float]:
    """The last value of each cluster but the highest."""
    steps, cuts, start = np.diff(distinct), [], 0
    for at in np.flatnonzero(steps > LEAST_GAP * steps.sum()).tolist():
        has_sides = min(at + 1 - start, len(steps) - at) > ENOUGH // 2
        if has_sides and is_improbable(steps, at, risk):
            cuts.append(distinct[at])
            start = at + 1
    return cuts
