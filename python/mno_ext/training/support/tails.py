"""How far fresh values can be expected to pass the ones that were seen."""

import math

import numpy as np
from scipy.special import fdtrc, stdtrit

# From this many values on, a likely tail is also estimated from the largest ones themselves.
ENOUGH_FOR_TAILS = 24
# A risk holds on average over datasets, but a small one may be unlucky. So a limit from n values
# lies further from their median by this number over n.
CAUTION = 3.0
# Values depend on their group if chance would make the groups differ this much so rarely.
DEPENDENT = 1e-3
# Fewer random values than this often lie evenly.
FEWEST_EVEN = 10


def evidence(values: np.ndarray) -> tuple[float, float]:
    """The log probability of `values` as uniform and as normal, at unknown location and scale."""
    n, width = len(values), float(np.ptp(values))
    squares = n * float(np.var((values - values.min()) / width))
    uniform = -math.log(n * (n - 1))
    normal = math.lgamma((n - 1) / 2) - math.log(4 * n) / 2
    normal -= (n - 1) / 2 * math.log(math.pi * squares)
    return uniform - (n - 1) * math.log(width), normal - (n - 1) * math.log(width)


def chance_of_tails(values: np.ndarray, prior: float = 0.5) -> float:
    uniform, normal = evidence(values)
    return prior / (prior + (1 - prior) * math.exp(min(uniform - normal, 600)))


def cautious(limit: float, values: np.ndarray) -> float:
    return limit + (limit - np.median(values)) * CAUTION / len(values)


def exponential_limit(values: np.ndarray, risk: float) -> float:
    """What a fresh value passes with probability `risk`, if the tail falls exponentially."""
    ordered, n = np.sort(values), len(values)
    count = max(1, min(n * 2 // 3, round(2 * math.sqrt(n))))
    base = ordered[-count - 1]
    stretch = count * (((count + 1) / ((n + 1) * risk)) ** (1 / count) - 1)
    return cautious(max(ordered[-1], base + stretch * (ordered[-count:] - base).mean()), values)


def upper_limit(values: np.ndarray, risk: float, prior: float = 0.5) -> float:
    """What a fresh value passes with probability `risk`.

    Most designs are uniform and end sharply, so tails count only as far as the values suggest them.
    """
    n, low, width = len(values), values.min(), np.ptp(values)
    if not width:
        return low
    values = (values - low) / width
    limit = max(1, 1 / ((n + 1) * risk)) ** (1 / (n - 1))
    if (tails := chance_of_tails(values, prior)) > 2 * risk:
        spread = values.std(ddof=1) * math.sqrt(1 + 1 / n)
        limit = max(limit, cautious(values.mean() - spread * stdtrit(n - 1, risk / tails), values))
        if n >= ENOUGH_FOR_TAILS and tails > 0.5:
            limit = max(limit, exponential_limit(values, risk / tails))
    return low + width * limit


def even_limit(values: np.ndarray) -> float | None:
    """The end of values that fill their range too evenly for chance, as a Latin hypercube does."""
    n, ordered = len(values), np.sort(values)
    if n < FEWEST_EVEN or not (width := np.ptp(values)):
        return None
    steps, slack = width / np.linspace(n - 2, n, 33), math.sqrt(n / FEWEST_EVEN)
    strays = np.ptp(ordered - steps[:, None] * np.arange(n), axis=1) / steps
    return ordered[-1] + (1 + slack) * steps[0] if strays.min() <= slack else None


def independent(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """`values`, or the largest of each group if those of one group move together."""
    n, sizes = len(values), np.bincount(groups)
    if len(sizes) == n or not np.ptp(values):
        return values
    centred = (values - values.min()) / np.ptp(values)
    centred -= centred.mean()
    between = (np.bincount(groups, centred) ** 2 / sizes).sum()
    within = max((centred**2).sum() - between, 1e-300)
    freedom = len(sizes) - 1, n - len(sizes)
    if fdtrc(*freedom, between / freedom[0] / within * freedom[1]) > DEPENDENT:
        return values
    largest = np.full(len(sizes), -np.inf)
    np.maximum.at(largest, groups, values)
    return largest
