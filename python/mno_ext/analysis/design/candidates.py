"""New inputs that could be run, spread evenly over the space of the training runs."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree
from scipy.stats import qmc

from mno_ext.analysis.design.factors import Factor, Space
from mno_ext.analysis.design.runs import Runs, rounded
from mno_ext.analysis.design.ties import standardized

_NEIGHBOURS = 4
_REPEATS = 3  # a tied number whose values each occur this often is a setting, and is not blended


def is_blended(factor: Factor) -> bool:
    return len(factor.parts) > 1 and any(part.kind == "number" for part in factor.parts)


def draw_candidates(space: Space, count: int, seed: int) -> np.ndarray:
    """(count, m + q), for a power of two."""
    runs, random = space.runs, np.random.default_rng(seed)
    factors = [_blended(runs, f, random) if is_blended(f) else f for f in space.factors]
    rows = replace(space, factors=factors).rows(qmc.Sobol(len(factors), seed=random).random(count))
    for part in (part for factor in factors for part in factor.parts if part.kind == "number"):
        values = rows[:, part.columns[0]]
        values[:] = rounded(values, values.min(), values.max())
    return rows


def _blended(runs: Runs, factor: Factor, random: np.random.Generator) -> Factor:
    """Points between neighbouring runs, which keep a sum or a product that the runs keep."""
    values = np.unique(runs.rows[:, factor.columns], axis=0)
    kinds = np.array([part.kind for part in factor.parts for _ in part.columns])
    levels = 1 + np.count_nonzero(np.diff(np.sort(values, 0), axis=0), 0)
    is_number = (kinds == "number") & (levels * _REPEATS > len(runs.rows))
    is_setting = (kinds != "function") & ~is_number
    is_whole = is_number & ~(values % 1).any(0)
    is_log = is_number & (values.min(0) > 0)
    logs = np.log(values, where=is_log, out=values.copy())
    if not is_number.any() or _thickness(values[:, is_number]) <= _thickness(logs[:, is_number]):
        is_log, logs = is_log & False, values
    settings = np.unique(values[:, is_setting], axis=0, return_inverse=True)[1].ravel()
    places = np.c_[standardized(logs[:, is_number]), 1e6 * settings]
    near = KDTree(places).query(places, [*range(2, min(_NEIGHBOURS, len(places) - 1) + 2)])[1]

    def draw(shares: np.ndarray) -> np.ndarray:
        first = (shares * len(values)).astype(int)
        second = near[first, random.integers(near.shape[1], size=len(first))]
        weights = random.random(len(first)) * (settings[first] == settings[second])
        mixed = logs[first] + weights[:, None] * (logs[second] - logs[first])
        mixed = np.exp(mixed, where=is_log, out=mixed)
        return np.where(is_whole, mixed.round(), mixed)

    return replace(factor, draw=draw)


def _thickness(values: np.ndarray) -> float:
    """Zero if the rows lie in a plane."""
    return float(np.linalg.svd(standardized(values), compute_uv=False)[-1])
