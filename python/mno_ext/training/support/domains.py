"""Measure the support of the query points."""

import math
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from mno_ext.data.split import ENOUGH
from mno_ext.models.support.domain import Domain
from mno_ext.models.support.features import nearest
from mno_ext.models.support.ranges import ROUNDING, Ranges, unwarp
from mno_ext.training.support.columns import is_constant, is_improbable, regular_gaps, warped
from mno_ext.training.support.tails import exponential_limit, upper_limit

# Points are always supported this share of an axis beyond its range, and this far from others.
MARGIN, REACH = 0.1, 0.08
# The share of fresh samples with points of their own that each limit is set to mark.
RISK = 2e-4
# The domain's shape is kept in so many cells, for up to so many axes, from so many points.
CELLS, CELLS_AN_AXIS, MAX_AXES, SEARCHED_POINTS = 1 << 14, 64, 4, 1 << 14
# Among scattered points, the widest empty place reaches this many times the largest separation.
COVERING = 2.5


def measure_domain(
    points: np.ndarray, owners: np.ndarray, knee: Tensor, periodic: Collection[int]
) -> Domain:
    """For points (n, d) in a random order. `owners` numbers the independent sets among them."""
    ends, gaps, axes = [], [], {}
    for axis, physical in enumerate(points.T):
        values = warped(physical, float(knee[axis]))
        low, high, own = _measure_axis(values, owners)
        low, high = unwarp(knee.new_tensor([low, high]), knee[axis]).tolist()
        ends.append([low, physical.min(), physical.max(), high])
        gaps += [[axis, *unwarp(knee.new_tensor(gap), knee[axis]).tolist()] for gap in own]
        if axis not in periodic and not is_constant(values):
            axes[axis] = (values - values.min()) / np.ptp(values)
    ranges = Ranges(knee.new_tensor(ends), knee.new_tensor(gaps).view(len(gaps), 5))
    if not 2 <= len(axes) <= MAX_AXES:
        return Domain(ranges)
    cells = _filled_cells(np.stack([*axes.values()], 1), owners)
    if cells.all():
        return Domain(ranges)
    shape = [len(cells) if axis in axes else 1 for axis in range(points.shape[1])]
    return Domain(ranges, knee, torch.from_numpy(cells.reshape(shape)))


def _levels(values: np.ndarray) -> np.ndarray:
    """The distinct values, apart from rounding."""
    distinct = np.unique(values)
    return distinct[np.diff(distinct, prepend=-np.inf) > 1e-6 * np.ptp(distinct)]


def _measure_axis(values: np.ndarray, owners: np.ndarray) -> tuple[float, float, list[list[float]]]:
    low, high = values.min(), values.max()
    if is_constant(values):
        return low - ROUNDING * abs(low), high + ROUNDING * abs(high), []
    levels, width, sets = _levels(values), high - low, owners.max() + 1
    steps = np.diff(levels)
    is_smooth = len(steps) < 3 or np.median(abs(np.diff(np.log(steps)))) < 0.3
    is_random = not is_smooth and len(levels) > max(ENOUGH, len(values) / 2)

    gaps = []
    for at in regular_gaps(levels):
        below, above = levels[at : at + 2]
        sides = (len(np.unique(owners[side])) for side in (values <= below, values >= above))
        is_plain = not is_random or steps[at] > width / 3 or is_improbable(steps, at, RISK)
        if is_plain and min(sides) >= sets / 4:  # not merely a few samples that reach further
            margin = min(max(np.median(steps) / 2, 0.02 * width), 0.1 * steps[at])
            gaps.append([below, below + margin, above - margin, above])

    # Cell centres fall half a step short of the edge, and random points some steps.
    reach = (width * 7 / len(steps),) * 2 if is_random else 0.51 * steps[[0, -1]]
    is_gap = [any(gap[0] == low for gap in gaps), any(gap[3] == levels[-1] for gap in gaps)]
    below, above = np.clip(np.where(is_gap, 0, reach), MARGIN * width, width / 2)
    limits = [-(low - below), high + above]
    for end, side in enumerate((-values, values) if sets >= ENOUGH else ()):
        furthest = np.full(sets, -np.inf)
        np.maximum.at(furthest, owners, side)
        limits[end] = max(limits[end], upper_limit(furthest, RISK))
    return -limits[0], limits[1], gaps


def _filled_cells(points: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Which cells of the unit box are near the points (n, d) in it."""
    from scipy.spatial import KDTree

    count, axes = len(points), points.shape[1]
    side = min(CELLS_AN_AXIS, round(CELLS ** (1 / axes)))
    levels = [_levels(values) for values in points.T]
    firsts = np.sort(np.unique(points.view(f"V{8 * axes}"), return_index=True)[1])
    if math.prod(map(len, levels)) <= len(firsts):  # a whole grid
        return np.ones((side,) * axes, bool)

    # Between the levels of a grid's axis, a point counts as on the nearest.
    middles = (np.arange(side) + 0.5) / side
    lines = [
        nearest(*map(torch.from_numpy, (own, middles))).numpy()
        if len(own) <= count / 2
        else middles
        for own in levels
    ]
    centres = np.stack(np.meshgrid(*lines, indexing="ij"), -1)
    some = firsts[:SEARCHED_POINTS]
    tree = KDTree(points[some])
    reach = max(REACH, COVERING * tree.query(points[some], 2)[0][:, 1].max())
    reach = max(reach, tree.query(points[firsts[: 4 * SEARCHED_POINTS]])[0].max())
    if (sets := owners.max() + 1) >= ENOUGH:  # how far each set strays from half of the others
        strays = np.zeros(sets)
        for half in (0, 1):
            own, others = some[owners[some] % 2 == half], some[owners[some] % 2 != half]
            if len(own) and len(others):
                np.maximum.at(strays, owners[own], KDTree(points[others]).query(points[own])[0])
        reach = max(reach, exponential_limit(strays, RISK))
    reach += math.sqrt(axes) / (2 * side)
    return np.isfinite(tree.query(centres, distance_upper_bound=reach)[0])
