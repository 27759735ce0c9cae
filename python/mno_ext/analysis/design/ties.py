"""Which inputs did not vary independently of each other in the runs."""

from collections.abc import Sequence

import numpy as np
from scipy import stats
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import pdist, squareform

from mno_ext.analysis.design.runs import Part

# The chance of finding a tie among independent inputs. That only merges two factors, whereas a
# missed tie gives wrong indices, so it is not set lower.
RISK = 0.02
ROWS, EXACT = 256, 0.99


def tied_groups(rows: np.ndarray, parts: Sequence[Part]) -> list[list[Part]]:
    """The parts, in groups between which the runs show no dependence."""
    chances = np.ones((len(parts), len(parts)))
    roles = np.array([part.role for part in parts])
    # A task that is run with many inputs is one observation of how its parameters go together.
    for chosen in (roles == "alpha", roles == "u", roles == roles):
        if len(own := [part for part, keep in zip(parts, chosen, strict=True) if keep]) < 2:
            continue
        columns = np.concatenate([part.columns for part in own])
        firsts = np.unique(rows[:, columns], axis=0, return_index=True)[1]
        some = rows[np.random.default_rng(0).permutation(firsts)[:ROWS]]
        found = np.minimum(_in_pairs(some, own), _given_the_others(some, own))
        if len(set(roles[chosen])) > 1:
            found = np.where(roles[:, None] == roles, chances, found)
        chances[np.ix_(chosen, chosen)] = found
    pairs = max(1, len(parts) * (len(parts) - 1) // 2)
    count, groups = connected_components(chances < RISK / (1.5 * pairs), directed=False)
    return [
        [parts[at] for at in np.flatnonzero(groups == group).tolist()] for group in range(count)
    ]


def _in_pairs(rows: np.ndarray, parts: Sequence[Part]) -> np.ndarray:
    """p-values of the unbiased distance correlation, which sees a dependence of any shape.

    Under independence, n times it plus one has no heavier a tail than chi-square with one degree.
    """
    if (n := len(rows)) < 4:
        return np.ones((len(parts), len(parts)))
    centred = np.empty((len(parts), n * (n - 1) // 2))
    for part, out in zip(parts, centred, strict=True):
        values = rows[:, part.columns]
        values = stats.rankdata(values, axis=0) if part.kind == "number" else values
        apart = squareform(pdist(values / (abs(values).max() or 1)))
        sums = apart.sum(0) / (n - 2)
        out[:] = squareform(apart - sums - sums[:, None] + sums.sum() / (n - 1), checks=False)
        out /= max(float(np.linalg.norm(out)), 1e-9)
    return stats.chi2.sf(n * centred @ centred.T + 1, 1)


def _given_the_others(rows: np.ndarray, parts: Sequence[Part]) -> np.ndarray:
    """p-values of partial correlations, which see a tie among many, such as a fixed sum."""
    chances, numbers = np.ones((len(parts), len(parts))), [p.kind == "number" for p in parts]
    columns = [part.columns[0] for part in parts if part.kind == "number"]
    if len(columns) < 2 or (freedom := len(rows) - len(columns)) < 3:
        return chances
    values = rows[:, columns]
    logs = np.log(values, where=values.min(0) > 0, out=values.copy())
    # The test holds for ranks only. On the values themselves, only an almost exact tie counts.
    exact = np.maximum(_partial_squares(values), _partial_squares(logs))
    squares = _partial_squares(stats.rankdata(values, axis=0))
    squares = np.maximum(squares, exact * (exact > EXACT))
    chances[np.ix_(numbers, numbers)] = stats.beta.sf(squares, 0.5, freedom / 2)
    return chances


def standardized(values: np.ndarray) -> np.ndarray:
    values = (values - values[0]) / np.ptp(values, axis=0).clip(min=1e-300)
    return (values - values.mean(0)) / values.std(0).clip(min=1e-9)


def _partial_squares(values: np.ndarray) -> np.ndarray:
    precision = np.linalg.inv(np.cov(standardized(values).T) + 1e-9 * np.eye(values.shape[1]))
    return precision**2 / np.outer(precision.diagonal(), precision.diagonal())
