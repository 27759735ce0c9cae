"""Move values between two sets of points that need not fill the same region."""

import numpy as np
import scipy

from mno_ext.data.geometry.skin import merged
from mno_ext.data.interpolation import limited

NEIGHBOURS_PER_AXIS = 4
# A value may leave the range of its neighbours by this share of it, as on a boundary.
_SLACK = 0.25
# Damps the slope across points that lie on a surface or a line.
_RIDGE = 1e-4
_AT_ONCE = 1 << 16


def resampled(
    given: np.ndarray, values: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Values (k, n) at `given` (n, d) as (k, q) at `wanted` (q, d), and each one's distance from
    the nearest given point. Beyond the given points, the values level off."""
    firsts, places = merged(given)
    given, values = given[firsts].astype(float), values.astype(float)
    if len(firsts) < len(places):
        values = np.stack([np.bincount(places, row) for row in values]) / np.bincount(places)
    else:
        values = values[:, firsts]
    if given.shape[1] == 1 and len(given) > 2:
        return _along_line(given[:, 0], values, wanted[:, 0])
    tree = scipy.spatial.cKDTree(given, balanced_tree=False, compact_nodes=False)
    pieces = [
        _by_planes(tree, values, wanted[start : start + _AT_ONCE])
        for start in range(0, len(wanted), _AT_ONCE)
    ]
    return np.hstack([found for found, _ in pieces]), np.hstack([gaps for _, gaps in pieces])


def _along_line(
    given: np.ndarray, values: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    reach = np.diff(given)[[0, -1]]
    inside = wanted.clip(given[0] - reach[0], given[-1] + reach[1])
    cell = (given.searchsorted(inside) - 1).clip(0, len(given) - 2)
    spline = scipy.interpolate.make_interp_spline(given, values.T, min(3, len(given) - 1))
    gaps = np.minimum(abs(wanted - given[cell]), abs(wanted - given[cell + 1]))
    return limited(spline(inside), values.T, given, inside, cell).T, gaps


def _by_planes(
    tree: "scipy.spatial.cKDTree", values: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A plane through the neighbours, with weights that make it exact at a given point."""
    axes = wanted.shape[1]
    gaps, near = tree.query(wanted, np.arange(min(NEIGHBOURS_PER_AXIS * axes, tree.n)) + 1)
    gaps, near = gaps.T.copy(), near.T.copy()  # so that the sums run over a leading axis
    weights = 1 / ((gaps / gaps[-1].clip(1e-300)) ** 2 + 1e-10) ** 2
    weights /= weights.sum(0)
    offsets = tree.data.T[:, near] - wanted.T[:, None]
    mean = (weights * offsets).sum(1)
    offsets -= mean[:, None]
    spread = np.einsum("ikq,jkq->qij", weights * offsets, offsets)
    spread += (_RIDGE * np.einsum("qii->q", spread) + 1e-100)[:, None, None] * np.eye(axes)
    slopes = np.linalg.solve(spread, -mean.T[..., None])[..., 0].T
    around = values[:, near]
    found = (weights * (1 + (offsets * slopes[:, None]).sum(0)) * around).sum(1)
    low, high = around.min(1), around.max(1)
    slack = _SLACK * (high - low)
    floor = np.maximum(low - slack, np.where(values.min(1, keepdims=True) >= 0, low / 4, -np.inf))
    top = np.minimum(high + slack, np.where(values.max(1, keepdims=True) <= 0, high / 4, np.inf))
    return found.clip(floor, top), gaps[0]
