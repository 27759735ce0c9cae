"""What the runs' inputs say: how large an output should be, and whether odd runs belong together.

A run is odd for an honest reason if its inputs predict its size, or if the odd runs fill a region
of the inputs, as those below a threshold do. Failed runs lie scattered among the sound ones.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from mno_ext.data.screening.summaries import Summary

# Runs that a regression is fitted to, and that odd runs are compared with.
FITTED, COMPARED = 512, 1024
# A regression has at most so many terms, and one for every RUNS_PER_TERM runs.
TERMS, RUNS_PER_TERM = 10, 5
# An input with at most so many values is a label or a setting, each of which may act differently.
LEVELS = 8
NEIGHBOURS = 5
# Odd runs fill a region if this share of them lies in it, and they make up about half of its runs.
INSIDE, PURITY = 0.8, 0.45
# How unlikely that must be by chance.
CHANCE = 0.003


class Context:
    """`ids` gives each run's task and input. It is called only if some runs are odd."""

    def __init__(
        self, inputs: Sequence[Summary], count: int, ids: Callable[[], Sequence[np.ndarray]]
    ) -> None:
        self.count, self._ids = count, ids
        self.inputs = [each for each in inputs if each.role != "x"]
        columns = [np.zeros(count)]
        # A coordinate with one value in each run, as the time of a step, acts like a parameter.
        columns += [e.high for e in inputs if e.role == "x" and np.array_equal(e.low, e.high)]
        for each in self.inputs:
            if each.is_scalar:
                columns.append(each.high)
                continue
            probe = each.probe / (each.size.max() or 1)
            columns += [each.size, each.high - each.low, each.high, each.low, probe.mean(1)]
            columns += [np.sqrt((probe * probe).mean(1)), *_components(probe).T]
        raw = np.stack(columns, 1)
        raw = raw / abs(raw).max(0).clip(1e-300)
        self.raw = raw[:, (np.ptp(raw, axis=0) > 1e-9) | (np.arange(len(columns)) == 0)]
        self.ranks = np.stack([_ranks(column) for column in self.raw.T], 1)

    @cached_property
    def terms(self) -> np.ndarray:
        """What the logarithm of an output's size may be linear in."""
        sizes = abs(self.raw)
        least = np.where(sizes > 0, sizes, 1).min(0)
        return np.hstack([np.log(sizes.clip(least)), self.ranks, (self.ranks - 0.5) ** 2])

    def predict(self, values: np.ndarray, sound: np.ndarray) -> np.ndarray:
        """A robust regression on the `sound` runs, whose terms are chosen one by one."""
        rows = _some(np.flatnonzero(sound), FITTED)
        terms, target = self.terms[rows], values[rows]
        design, chosen = np.ones((len(rows), 1)), list[int]()
        weights, solution, cost = _robust_fit(design, target)
        for _ in range(min(TERMS, len(rows) // RUNS_PER_TERM)):
            root = np.sqrt(weights)[:, None]
            basis = np.linalg.qr(root * design)[0]
            new = root * terms - basis @ (basis.T @ (root * terms))
            lengths = np.linalg.norm(new, axis=0)
            gains = abs((root[:, 0] * target) @ new) / np.where(lengths > 1e-6, lengths, np.inf)
            wider = np.hstack([design, terms[:, [best := int(gains.argmax())]]])
            trial = _robust_fit(wider, target)
            if not trial[2] < cost * (1 - 3 / len(rows)):  # no better than a random term
                break
            design, chosen, (weights, solution, cost) = wider, [*chosen, best], trial
        return solution[0] + self.terms[:, chosen] @ solution[1:]

    def unexplained(
        self, odd: np.ndarray, hints: Sequence[np.ndarray], lenient: bool
    ) -> np.ndarray:
        """Those of the `odd` runs that fill no region. `hints` are low where such runs are likely.

        If `lenient`, it is enough for a lone run to lie at the very end of a hint.
        """
        left = self.off_levels(odd)
        if not left.any():
            return left
        group, is_odd = self._units(left, ~odd)
        counted = np.flatnonzero(group >= 0)
        order = counted[group[counted].argsort(kind="stable")]
        starts = np.flatnonzero(np.diff(group[order], prepend=-1))
        table = np.column_stack([self.ranks, *hints])[order]
        table = np.add.reduceat(table, starts) / np.diff(starts, append=len(order))[:, None]
        units = _some(np.arange(len(table)), COMPARED)
        units = np.union1d(units, _some(np.flatnonzero(is_odd), NEIGHBOURS))
        places, hinted = np.hsplit(table[units], [self.ranks.shape[1]])
        labels = is_odd[units]
        if labels.all():
            return left

        scores = [*places.T, *-places.T, *abs(places - 0.5).T, *_learned(places, labels)]
        tests = [(len(scores) * _chance(score, labels), score) for score in scores]
        tests += [(_chance(score, labels), score) for score in hinted.T]
        chance, score = min(tests, key=lambda test: test[0])
        # Few runs cannot prove a region, and several bad ones among so few are unlikely.
        allowed = 3 / len(units) if labels.sum() > 1 else lenient * 1.01 / len(units)
        if chance > max(CHANCE, allowed):
            return left
        # Beside an honest region, a run has failed if it lies deep among the sound ones.
        is_deep = labels & (score > np.quantile(score[~labels], 0.5))
        for unit in np.flatnonzero(is_deep):
            distances = ((places - places[unit]) ** 2).sum(1)
            is_deep[unit] = labels[distances.argsort()[:NEIGHBOURS]].mean() < 0.5
        is_sharp = (score[labels & ~is_deep] < np.quantile(score[~labels], 0.1)).mean() > 0.95
        return left & np.isin(group, units[is_deep & is_sharp])

    def off_levels(self, odd: np.ndarray) -> np.ndarray:
        """The odd runs, less those at a zero or a setting of an input where all runs are odd."""
        left = odd.copy()
        for column in self.raw.T if odd.any() else ():
            levels = np.unique(column)
            are_settings = len(levels) <= min(LEVELS, self.count // 2)
            for level in [0, *levels[:LEVELS]] if are_settings else [0]:
                if odd[at := abs(column - level) <= 1e-12 * (abs(level) or 1)].all():
                    left &= ~at
        return left

    def _units(self, odd: np.ndarray, sound: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A number for each run, or -1, and which numbers are odd. A task that is odd as a whole
        counts once, or its runs would vouch for each other; and so does an input."""
        counted = odd | sound
        for ids in (*self._ids(), np.arange(self.count)):
            group = np.full(self.count, -1)
            group[counted] = np.unique(ids[counted], return_inverse=True)[1]
            is_odd = np.bincount(group[counted], sound[counted]) == 0
            if len(is_odd) < counted.sum() and is_odd[group[odd]].mean() >= INSIDE:
                break
        return group, is_odd

    def neighbours_mean(self, values: np.ndarray, sound: np.ndarray) -> np.ndarray:
        """For each run, the mean over the other `sound` runs that have the nearest inputs."""
        from scipy.spatial import KDTree

        rows = _some(np.flatnonzero(sound), COMPARED)
        count = min(len(rows) - 1, NEIGHBOURS)
        nearest = rows[KDTree(self.ranks[rows]).query(self.ranks, count + 1)[1]]
        is_own = nearest[:, :1] == np.arange(self.count)[:, None]
        return values[np.where(is_own, nearest[:, 1:], nearest[:, :-1])].mean(1)


def _some(rows: np.ndarray, count: int) -> np.ndarray:
    return rows if len(rows) <= count else np.random.default_rng(0).choice(rows, count, False)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Between 0 and 1, and equal for equal values."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return ((counts.cumsum() - counts / 2) / len(values))[places]


def _components(probe: np.ndarray, count: int = 4) -> np.ndarray:
    """A function's leading principal components."""
    some = probe[_some(np.arange(len(probe)), FITTED)]
    _, spreads, directions = np.linalg.svd(some - some.mean(0), full_matrices=False)
    return probe @ directions[:count][spreads[:count] > 1e-4 * spreads[0]].T


def _robust_fit(design: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Least absolute deviations, by reweighting: the weights, the solution and the mean cost."""
    weights = 1 / abs(target - np.median(target)).clip(np.std(target) / 3 + 0.01)
    for _ in range(8):
        weighted = design.T * weights
        solution = np.linalg.lstsq(weighted @ design, weighted @ target, rcond=None)[0]
        misses = abs(target - design @ solution)
        weights = 1 / misses.clip(np.median(misses) + 0.01)
    return weights, solution, float(misses.mean() + 0.01)


def _learned(places: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Scores that are low near the other odd runs: of a plane, a bowl and the nearest ones."""
    if labels.sum() < 2:
        return []
    scores, centred = [], places - 0.5
    for terms in (centred, np.hstack([centred, 2 * centred**2])):
        terms, target = terms - terms.mean(0), labels - labels.mean()
        inverse = np.linalg.solve(terms.T @ terms + 0.1 * np.eye(terms.shape[1]), terms.T)
        own = (terms * inverse.T).sum(1)  # a run's pull on its own score, which is taken out
        scores.append(-(terms @ (inverse @ target) - own * target) / (1 - own))
    squares = (places**2).sum(1)
    distances = squares + squares[:, None] - 2 * places @ places.T
    np.fill_diagonal(distances, np.inf)
    odd, sound = (distances[:, side].min(1).clip(1e-12) for side in (labels, ~labels))
    return [*scores, odd / sound]


def _chance(score: np.ndarray, labels: np.ndarray) -> float:
    """That as many random runs would have scores as low, or 1 if they are not low enough."""
    count = int(labels.sum())
    inside = math.ceil(INSIDE * count)
    region = int((score <= np.sort(score[labels])[inside - 1]).sum())
    if inside + 1 < PURITY * region:
        return 1.0
    ways = sum(
        math.comb(region, hits) * math.comb(len(score) - region, count - hits)
        for hits in range(inside, min(count, region) + 1)
    )
    return ways / math.comb(len(score), count)
