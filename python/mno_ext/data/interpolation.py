"""Move a function from its own sensors to others, or refuse where that would be a guess."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import scipy  # its slow subpackages load at their first use

# Values (n, given sensors) to values (n, wanted sensors).
Transfer = Callable[[np.ndarray], np.ndarray]

# Sensors this close, as a share of their spacing, are the same but for rounding.
SAME_PLACE = 2e-3
ROUNDING = 1e-5  # of a coordinate, as a share of its extent
# The widest gap between given sensors, over the wanted ones' gap. Chebyshev points have 1.57 for
# as many even ones, and every second point has 2.
WIDEST_GAP = 1.9
# Unless the given sensors are this much finer, the values must show that they are resolved:
# interpolants of two orders may differ by this share of the values' spread.
FINE, DOUBT = 1.5, 0.04
NEIGHBOURS_PER_AXIS = 12


class Unreachable(ValueError):
    """Says what the given sensors fail to do, as in `do not cover ...`."""


def transfer(given: np.ndarray, wanted: np.ndarray, names: Sequence[str]) -> Transfer | None:
    """From sensors (q, d) to others (q', d), in any order. None if they are the same."""
    extent = np.ptp(wanted, axis=0)
    extent = np.where(extent > 0, extent, 1)
    if given.shape == wanted.shape and (abs(given - wanted) <= 1e-7 * extent).all():
        return None
    here, there = (_grid(points) for points in (given, wanted))
    if here is None or there is None:
        return _scattered(given, wanted, extent, names)
    (axes, order), (new_axes, new_order) = here, there
    steps = [_along(*each) for each in zip(axes, new_axes, names, strict=True)]
    sorting = order.argsort()

    def move(values: np.ndarray) -> np.ndarray:
        values = values[:, sorting].reshape(len(values), *map(len, axes))
        for axis, step in enumerate(steps, 1):
            values = np.moveaxis(step(np.moveaxis(values, axis, 0)), 0, axis)
        return values.reshape(len(values), -1)[:, new_order]

    return move


def _grid(points: np.ndarray) -> tuple[Sequence[np.ndarray], np.ndarray] | None:
    """If the points fill a grid: its rising axes, and each point's row-major place on it."""
    axes, indices = zip(*map(_levels, points.T), strict=True)
    if math.prod(map(len, axes)) != len(points):
        return None
    places = np.asarray(np.ravel_multi_index(indices, [len(axis) for axis in axes]))
    return (axes, places) if len(np.unique(places)) == len(points) else None


def _levels(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like `np.unique` with its inverse, but positions that differ by rounding are one."""
    values, indices = np.unique(positions, return_inverse=True)
    gaps = np.diff(values)
    is_new = np.r_[True, gaps > ROUNDING * np.ptp(values)]
    if is_new.all() or gaps[~is_new[1:]].max() > SAME_PLACE * gaps[is_new[1:]].min():
        return values, indices  # a mesh that is truly so fine in places
    return values[is_new], (is_new.cumsum() - 1)[indices]


def _gaps(axis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gap before each point and the one after; at an end, both are its only gap."""
    gaps = np.pad(np.diff(axis), 1, "edge") if len(axis) > 1 else np.zeros(2)
    return gaps[:-1], gaps[1:]


def _along(given: np.ndarray, wanted: np.ndarray, name: str) -> Transfer:
    """Along the first axis of values (sensors, samples, ...), between rising positions."""
    nearest = np.interp(wanted, given, np.arange(len(given))).round().astype(int)
    before, after = _gaps(wanted)
    if (abs(given[nearest] - wanted) <= SAME_PLACE * np.minimum(before, after)).all():
        return lambda values: values[nearest]

    # Cell centres stop half a cell short of the ends that nodes reach.
    own, spacing = _gaps(given)[0][[0, -1]], np.maximum(before, after)
    reach = 1.02 * np.minimum(own, np.maximum(own, spacing[[0, -1]]) / 2)
    if wanted[0] < given[0] - reach[0] or wanted[-1] > given[-1] + reach[1]:
        raise Unreachable(
            f"do not cover {name} from {wanted[0]:.6g} to {wanted[-1]:.6g}: they lie from "
            f"{given[0]:.6g} to {given[-1]:.6g}"
        )
    cell = (given.searchsorted(wanted) - 1).clip(0, len(given) - 2)
    gap, needed = np.diff(given)[cell], np.maximum(spacing, np.median(spacing))
    if (gap > WIDEST_GAP * needed).any():
        worst = (gap / needed).argmax()
        raise Unreachable(
            f"do not resolve {name}: near {wanted[worst]:.6g} they are {gap[worst]:.3g} apart, "
            f"where {needed[worst]:.3g} is needed"
        )

    def move(values: np.ndarray) -> np.ndarray:
        def spline(degree: int) -> np.ndarray:
            degree = min(degree, len(given) - 1)
            return scipy.interpolate.make_interp_spline(given, values, degree)(wanted)

        found = spline(3)
        if (FINE * gap > spacing).any():
            _check_resolved(found, spline(5 if len(given) > 5 else 1), f" along {name}")
        return limited(found, values, given, wanted, cell)

    return move


def limited(
    found: np.ndarray, values: np.ndarray, given: np.ndarray, wanted: np.ndarray, cell: np.ndarray
) -> np.ndarray:
    """A spline rings beside a jump. Let it leave the range of its two neighbours only where both
    of them curve the same way, as at a smooth peak, and never change a function's one sign."""
    shape = (-1, *[1] * (values.ndim - 1))
    gaps = np.diff(given).reshape(shape)
    slopes, curvature = np.diff(values, axis=0) / gaps, np.zeros(values.shape)
    if len(given) > 2:
        curvature[1:-1] = 2 * np.diff(slopes, axis=0) / (gaps[1:] + gaps[:-1])
        curvature[[0, -1]] = curvature[[1, -2]]
    left, right = curvature[cell], curvature[cell + 1]
    beyond = abs(wanted - wanted.clip(given[0], given[-1])).reshape(shape)
    slack = np.minimum(abs(left), abs(right)) * (left * right > 0) * (gaps[cell] + beyond) ** 2 / 2
    slack += 2 * beyond * abs(slopes[cell])
    low, high = (pick(values[cell], values[cell + 1]) for pick in (np.minimum, np.maximum))
    # At an end a function may well fall to zero, from either side.
    floor = np.where(values.min(0) >= 0, low / 4 * (beyond == 0), -np.inf)
    ceiling = np.where(values.max(0) <= 0, high / 4 * (beyond == 0), np.inf)
    return found.clip(np.maximum(low - slack, floor), np.minimum(high + slack, ceiling))


def _check_resolved(found: np.ndarray, other: np.ndarray, where: str) -> None:
    """Each sample of values (sensors, samples, ...), unless it is negligible beside the others."""
    axes = (0, *range(2, found.ndim))
    doubt, spread = (found - other).std(axes), found.std(axes)
    spread = np.maximum(spread, 1e-2 * np.median(spread) + 1e-4 * abs(found).max(axes))
    if (doubt > DOUBT * spread).any():
        raise Unreachable(
            f"do not resolve its values{where}: between them, two interpolants differ by "
            f"{100 * np.nanmax(doubt / spread):.0f}% of its variation"
        )


def _scattered(
    given: np.ndarray, wanted: np.ndarray, extent: np.ndarray, names: Sequence[str]
) -> Transfer:
    origin, axes = wanted.min(0), given.shape[1]
    here, there = (given - origin) / extent, (wanted - origin) / extent
    distance, nearest = scipy.spatial.KDTree(here).query(there)
    ranks = [min(2, len(there)), min(4 * axes + 1, len(there))]
    closest, spacing = scipy.spatial.KDTree(there).query(there, ranks)[0].T
    if (distance <= SAME_PLACE * closest + 1e-6).all():
        return lambda values: values[:, nearest]

    spacing = np.maximum(spacing, np.median(spacing))
    outside = abs(there - there.clip(here.min(0), here.max(0))).max(1) > 0.51 * spacing
    if (missed := outside | (distance > WIDEST_GAP / math.sqrt(2) * spacing)).any():
        at = wanted[np.where(missed, distance, 0).argmax()]
        place = ", ".join(f"{name} = {value:.6g}" for name, value in zip(names, at, strict=True))
        raise Unreachable(f"do not {'cover' if outside.any() else 'resolve'} the sensor at {place}")
    here, distinct = np.unique(here, axis=0, return_index=True)

    def move(values: np.ndarray) -> np.ndarray:
        def interpolant(kernel: str, degree: int, count: int) -> np.ndarray:
            options = {"neighbors": count * axes, "kernel": kernel, "degree": degree}
            return scipy.interpolate.RBFInterpolator(here, values[:, distinct].T, **options)(there)

        try:
            found = interpolant("cubic", 2, NEIGHBOURS_PER_AXIS)
            other = interpolant("thin_plate_spline", 1, NEIGHBOURS_PER_AXIS)
        except ValueError:  # on a curve or a surface, the polynomials are not independent
            found, other = (interpolant("linear", 0, n) for n in (NEIGHBOURS_PER_AXIS, 2))
        _check_resolved(found, other, "")
        found, other = found.T, other.T
        low, high = values.min(1, keepdims=True), values.max(1, keepdims=True)
        slack = 2 * abs(found - other)  # a smooth peak may lie between the sensors
        floor, ceiling = np.where(low >= 0, 0, -np.inf), np.where(high <= 0, 0, np.inf)
        return found.clip(np.maximum(low - slack, floor), np.minimum(high + slack, ceiling))

    return move
