"""The ways in which a run goes wrong. Each check names the runs, and a value that shows it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mno_ext.data.screening.context import LEVELS, NEIGHBOURS, Context
from mno_ext.data.screening.summaries import ALL_NINES, Summary

# With fewer sound runs than this, nothing is known of how they vary.
FEWEST_RUNS = 6
# At most this share of the runs can stand out from the others.
MINORITY = 0.35
# Outliers lie beyond the other runs by at least this factor, and by more than a tail like that of
# the last TAIL runs would reach with this chance.
GAP, TAIL, CHANCE = math.log(4), 20, 3e-4
# A few runs cannot give such odds, so a WILD gap needs only this chance over their number.
WILD_CHANCE = 0.12
# A run this far below the others is a zero with rounding noise.
ROUNDED = math.log(1e7)
# Beyond the first factor it takes strong evidence to clear a run, and beyond the second no region
# of the inputs does: a solver has blown up there.
WILD, ABSURD = math.log(100), math.log(1e11)
# With this many steps of rounding in a run's range, two equal values are no chance.
FINE_STEPS = 1e4
# A usual mark among other values is one, if they would hit it with less than this chance.
EXACT_CHANCE = 1e-3
# In at most this share of the runs, 0 or -1 can be a mark in an output that spans this ratio.
RARE, DECADES = 0.05, 100.0


class Suspects(NamedTuple):
    """`reason` follows the quantity's name; `{}` in it stands for the run's value and its place."""

    runs: np.ndarray  # (n,) booleans
    reason: str
    values: np.ndarray
    factors: np.ndarray | None = None  # for `{factor}`


def fill_values(quantity: Summary) -> Iterator[Suspects]:
    """Values such as -9999 and 1e20, unless the quantity itself comes near them."""
    fill, reason = quantity.fill, "is {}, a usual mark for a missing value"
    low, high = np.fmin.reduce(quantity.low), np.fmax.reduce(quantity.high)
    size = max(-low, high)
    is_far = (abs(fill) > np.where(abs(fill) > 1e19, 1e6, 5) * size) & (size > 0)
    is_below = fill < low - (high - low) / 4 * (low < 0)
    if not quantity.is_scalar:  # or far below the rest of its own run
        is_below |= fill < quantity.low - (quantity.high - quantity.low)
    yield Suspects(is_far | (np.isin(fill, ALL_NINES) & is_below), reason, fill)
    # Among larger values, one of these is chance, but several in a run are not.
    hits = np.isin(quantity.probe, ALL_NINES)
    if hits.any() and (quantity.probe[~hits] % 1 > 0).mean() > 0.5:
        first = quantity.probe[np.arange(len(hits)), hits.argmax(1)]
        yield Suspects(hits.sum(1) >= 5, reason, first)
    # Nor is one, where the other values have so many digits that none would hit it exactly.
    if 0 < (odd := np.isfinite(quantity.nines)).mean() <= MINORITY:
        others = quantity.probe[~hits & (abs(quantity.probe) > -np.nanmax(quantity.nines) / 10)]
        if quantity.count.sum() * _resolution(others) < EXACT_CHANCE * (high - low):
            yield Suspects(odd, reason, quantity.nines)


def _resolution(values: np.ndarray) -> float:
    """The decimal or binary step to which most values are rounded; infinite if they repeat."""
    values = values[:1024]
    if len(np.unique(values)) < max(FEWEST_RUNS, len(values) / 4):
        return math.inf
    steps = np.r_[10.0 ** -np.arange(10), 0.5 ** np.arange(30)][:, None]
    rounded = (values / steps).round() * steps
    is_single = np.array_equal(values, values.astype(np.float32))
    misses = abs(rounded - values) > (6e-8 if is_single else 1e-15) * abs(values)
    return steps[misses.mean(1) < 0.5].max(initial=1e-9)


def lost_signs(quantity: Summary) -> Iterator[Suspects]:
    """-1, or a lone 0, in a few runs of an output that is otherwise positive and spans decades."""
    low, probe = quantity.low, quantity.probe
    odd = low <= 0
    if not 0 < odd.sum() <= max(1, RARE * len(low)) or (~odd).sum() < FEWEST_RUNS:
        return
    if quantity.high.max() < DECADES * low[~odd].min():
        return
    least = np.fmin.reduce(probe, 1)
    has_dips = (low < least / 2)[~odd].mean() > RARE  # which may reach zero between the probes
    for value, run in zip(low[odd], probe[odd], strict=True):
        rest = np.unique(run[np.isfinite(run) & (run != value)])
        # An honest zero is approached by the other values, or has more zeros beside it.
        is_lone = len(rest) > 4 and rest[4] < 2 * rest[0] and (run == 0).sum() < 2 and not has_dips
        if (rest <= 0).any() or not (value == -1 or (value == 0 and is_lone)):
            return
    yield Suspects(odd, "is {}, like a mark for a missing value: all else is positive", low)


def outlying_inputs(quantity: Summary, outputs: list[Summary]) -> Iterator[Suspects]:
    """Inputs far from all others, unless there are several and their outputs differ as well."""
    for level, sign, values in _levels(quantity):
        distinct, places = np.unique(level, return_inverse=True)
        if quantity.is_scalar and (sign < 0 or len(distinct) <= LEVELS):
            continue  # a parameter may be all but zero, and a sweep may take long strides
        beyond = _beyond_gap(sign * distinct, np.isfinite(distinct))[places]
        odd = (beyond > 0) & ((sign > 0) | ((beyond < ROUNDED) & (quantity.points > 4)))
        if odd.sum() > 2 and any(_differ(each.size, odd) for each in outputs):
            continue
        if odd.mean() <= MINORITY:
            yield Suspects(odd, _far(sign, "any other run"), values, np.exp(beyond))


def outlying_outputs(quantity: Summary, context: Context) -> Iterator[Suspects]:
    """Outputs far larger or smaller than all others, or than those of similar inputs."""
    for level, sign, values in _levels(quantity):
        known = np.isfinite(level)
        if known.sum() <= FEWEST_RUNS:
            continue
        level = sign * level
        beyond = _beyond_gap(level, known)
        expected = context.predict(level, known & (beyond == 0))
        miss = level - expected
        beyond_expected = _beyond_gap(miss, known)
        # A regression can be far off at the edge of its data, so compare with actual runs too.
        sound = known & (beyond == 0) & (beyond_expected == 0)
        odd = (beyond_expected > 0) | ((beyond > 0) & (miss > beyond / 2 + np.median(miss[sound])))
        if not odd.any() or sound.sum() < FEWEST_RUNS:
            continue
        order = np.flatnonzero(sound)[expected[sound].argsort()]
        starts = (expected[order].searchsorted(expected) - 2).clip(0, len(order) - NEIGHBOURS)
        excess = level - level[order[starts[:, None] + np.arange(NEIGHBOURS)]].max(1)
        # Where sizes span decades, or one number passes through zero, that too is rough.
        spread = min(np.ptp(np.quantile(each[sound], [0.25, 0.75])) for each in (level, 8 * miss))
        odd &= excess > GAP * (1 + quantity.is_scalar)
        if sign < 0:
            odd &= ~_may_vanish(quantity, -expected, excess)
        if not odd.any() or (typical := np.median(excess[odd])) <= spread:
            continue
        hints = [-expected, -context.neighbours_mean(level, sound)]
        left = context.unexplained(odd, hints, lenient=typical < WILD or sign * typical < -ROUNDED)
        left |= context.off_levels(odd) & (sign * excess > ABSURD)
        yield Suspects(left, _far(sign, "runs with similar inputs"), values, np.exp(excess))


def _may_vanish(quantity: Summary, expected: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """Where an output may be small because it passes through zero, or starts from there."""
    if quantity.is_scalar and quantity.low.min() < 0 < quantity.high.max():
        return np.ones(len(excess), bool)
    is_small = expected <= np.quantile(expected[quantity.size > 0], 0.3)
    is_sparse = quantity.points < min(5, quantity.probe.shape[1])
    return (
        is_sparse | (excess < 2 * GAP) | (is_small & ((excess < WILD) | (quantity.size == 0).any()))
    )


def unwritten_end(outputs: list[Summary], context: Context) -> Iterator[Suspects]:
    """Runs of zeros at the end of the data, which a solver that stopped has left behind.

    In a sorted sweep these fill a region, so they are honest only if the outputs fade before.
    """
    size = np.max([each.size / (each.size.max() or 1) for each in outputs], axis=0)
    written = np.flatnonzero(size)
    if len(written) < FEWEST_RUNS or not (count := len(size) - 1 - written[-1]):
        return
    end = np.arange(len(size)) > written[-1]
    blank = [not each.size[end].any() for each in context.inputs if each.size.any()]
    if all(blank) and len(blank) > 1:  # the inputs were not written either
        is_honest = False
    elif any(blank) or count < max(2, 3 * (np.diff(written, prepend=-1).max() - 1)):
        is_honest = True
    elif context.off_levels(end).any():
        last = size[written[-math.ceil(count / 3) :]]
        is_honest = np.median(last) < 0.4 * np.median(size[written])
    else:
        is_honest = True
    if not is_honest:
        yield Suspects(end, "is 0 from here to the last run, as if never written", size)


def flat_outputs(quantity: Summary, context: Context) -> Iterator[Suspects]:
    """Runs that are zero or constant, as a whole or from some point on, where others vary."""
    points = quantity.points  # one or two may well be equal, or on a boundary
    is_flat = (quantity.low == quantity.high) & (points > 2)
    is_flat |= (quantity.size == 0) & (points == quantity.probe.shape[1])
    is_count = quantity.is_scalar and (quantity.high % 1 == 0).all()
    if is_count or (~is_flat).sum() < FEWEST_RUNS:
        return
    stops, is_cut_off = _stops(quantity, is_flat)
    odd, last = is_flat | stops, quantity.probe[:, -1]
    if is_cut_off or not odd.any() or odd.mean() > MINORITY or (~odd).sum() < FEWEST_RUNS:
        return
    # Honest runs come to rest where their neighbours have nearly done so.
    value, sound = np.median(last[odd]), ~odd
    distance = np.maximum(quantity.high - value, value - quantity.low)
    distance = abs(last - value) if stops.any() and (last[sound] != value).any() else distance
    distance /= np.median(distance[sound]) or 1
    level = np.log(distance.clip(1e-3))
    hints = [context.predict(each, sound) for each in (distance.clip(max=10), level)]
    hints.append(context.neighbours_mean(level, sound))
    left = context.unexplained(odd, hints, lenient=distance[sound].min() < 1 / 3)
    where = "" if quantity.is_scalar else " at every point"
    yield Suspects(left & is_flat, f"is {{value}}{where}, unlike runs with similar inputs", last)
    yield Suspects(left & stops, "stays at {value} from some point on, as if it had stopped", last)


def _stops(quantity: Summary, is_flat: np.ndarray) -> tuple[np.ndarray, bool]:
    """The runs that hold their last value at places where few runs do, and whether that is
    the quantity's nature: it is cut off at a bound, or has fronts that leave it at rest."""
    probe, last = quantity.probe, quantity.probe[:, -1]
    is_rest = probe == last[:, None]
    is_rest[:, -1] = (last == 0) | is_rest[:, :-1].any(1)
    rests = (is_rest & (is_rest[~is_flat].mean(0) < MINORITY)).sum(1)
    stops = ~is_flat & (rests >= np.maximum(2, quantity.points // 10))
    # Where values are rounded coarsely for their range, a few are equal by chance.
    quantum = np.diff(np.unique(probe[np.isfinite(probe)])).min(initial=np.inf)
    is_coarse = quantity.high - quantity.low < FINE_STEPS * quantum
    stops &= ~is_coarse | (rests > np.maximum(4, quantity.points / 5))
    others = ~stops & ~is_flat
    is_still = (probe == 0) | (np.diff(probe, prepend=np.nan) == 0)
    pauses = (is_still & (is_still[~is_flat].mean(0) < MINORITY)).sum(1) > 1
    lengths = is_rest[others].sum(1)
    is_cut_off = (pauses & others).sum() > max(1, stops.sum() / 2) or (
        stops.any() and (lengths > 2).mean() > 0.5 and len(np.unique(lengths)) > 2
    )
    at_bound = (last == quantity.low.min()) | (last == quantity.high.max())
    return stops & ~(at_bound & (last != 0)), bool(is_cut_off)


def _levels(quantity: Summary) -> Iterator[tuple[np.ndarray, int, np.ndarray]]:
    """Logarithms of sizes, the side on which they may stand out, and the values behind them."""
    low, high = quantity.low, quantity.high
    extreme, level = np.where(high > -low, high, low), np.log(quantity.size)
    yield level, 1, extreme
    yield level, -1, extreme
    centre = np.median(low / 2 + high / 2)
    reach = np.maximum(high - centre, centre - low)
    if abs(centre) > 2 * np.median(reach):  # on an offset, as in kelvin, 0 is far away too
        reach = reach.clip(np.median(reach))
        yield np.log(reach), 1, np.where(high - centre > centre - low, high, low)


def _far(sign: int, others: str) -> str:
    if sign > 0:
        return f"is {{}}, {{factor}} times further out than in {others}"
    return f"reaches only {{}}, {{factor}} times less than in {others}"


def _beyond_gap(level: np.ndarray, known: np.ndarray) -> np.ndarray:
    """By how much each level passes the others, if a gap parts it from them, and else 0."""
    ordered = np.sort(level[known])[::-1]
    gaps = -np.diff(ordered)
    most = min(int(MINORITY * len(ordered)), len(ordered) - FEWEST_RUNS)
    for last in np.flatnonzero(gaps[: max(0, most)] > GAP)[::-1]:
        # In an exponential tail, the kth gap from the top is a kth of the tail's scale.
        tail = gaps[last + 1 :][: min(TAIL, 2 * (len(gaps) - last) // 3)]
        total = (tail * np.arange(1, len(tail) + 1)).sum()
        chance = max(CHANCE, WILD_CHANCE / len(ordered) * (gaps[last] > WILD))
        if (total / (total + gaps[last])) ** len(tail) < chance:
            return np.where(known & (level >= ordered[last]), level - ordered[last + 1], 0)
    return np.zeros(len(level))


def _differ(values: np.ndarray, odd: np.ndarray) -> bool:
    """Whether the odd runs' values mostly lie at one end of the others'."""
    low, high = np.quantile(values[~odd], [0.15, 0.85])
    return not low <= np.median(values[odd]) <= high
