"""Number the distinct rows of an array, where rows that differ only by rounding are the same.

No tolerance alone can tell rounding from a fine sweep. So close rows are joined only where they
stand apart: the other rows are much further from each other, and chance cannot have put them there.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

# The rows with these numbers, as (n, columns).
Reader = Callable[[np.ndarray], np.ndarray]

# Relative differences, from a little more than two roundings to six digits down to float64's.
TOLERANCES = (1.2e-5, 3e-6, 3e-7, 1e-8, 1e-10, 1e-12)
# At most the share CROWDED of the distinct rows may lie within CLEARANCE tolerances of another.
CLEARANCE, CROWDED, CHANCE = 10, 0.2, 1e-3
# On a large offset, a difference is relative to at most this many times the column's spread.
OFFSET = 100
# A column that varies by less than this share of its size is a constant with noise.
CONSTANT = 2e-11
# Values below NOISE times a column's size are zeros, if none lies between that and SIGNAL.
NOISE, SIGNAL = 1e-9, 1e-6
# A column with values below this share of its size is compared on a logarithmic scale.
DECADES = 1e-4
# Up to this many columns are separate numbers. More are a function, with one amplitude.
SCALARS = 8
_BLOCK_VALUES, _SKETCH_COLUMNS = 1 << 16, 4


def row_ids(pieces: Iterable[np.ndarray]) -> np.ndarray:
    """Number the unequal rows of consecutive matrices, in order of first appearance."""
    digests = bytearray()  # 16 bytes a row, however long the rows are
    for rows in pieces:
        if rows.dtype.kind == "f":
            rows = rows + np.float32(0)  # -0.0 becomes 0.0, so equal rows have equal bytes
        for row in np.ascontiguousarray(rows):
            digests += hashlib.sha256(row.data).digest()[:16]
    return _by_first_appearance(np.frombuffer(digests, "V16"))


def rounded_row_ids(read: Reader, count: int, columns: int) -> np.ndarray:
    """`row_ids` of `count` rows, but equal also for those that differ only by rounding."""
    step = max(16, _BLOCK_VALUES // columns)
    ids = row_ids(map(read, _blocks(np.arange(count), step)))
    firsts = np.unique(ids, return_index=True)[1]
    if len(firsts) < 2:
        return ids
    some = np.random.default_rng(0).permutation(firsts)[: max(32, step)]
    with np.errstate(all="ignore"):
        measure = _Measure(read(some))
        mixer = np.eye(measure.columns, _SKETCH_COLUMNS)[:, : measure.columns]
        if measure.columns > _SKETCH_COLUMNS:  # scaled so that rounding errors do not add up
            mixer = np.random.default_rng(0).normal(size=mixer.shape) / (4 * len(mixer) ** 0.5)
        sketch = np.concatenate([measure(read(rows)) @ mixer for rows in _blocks(firsts, step)])

        def distances(one: np.ndarray, other: np.ndarray) -> np.ndarray:
            pairs = zip(_blocks(firsts[one], step), _blocks(firsts[other], step), strict=True)
            found = [abs(measure(read(a)) - measure(read(b))).max(1) for a, b in pairs]
            return np.concatenate([[], *found])

        links, lengths = _links(sketch, distances)
    tolerance = _tolerance(sketch, links, lengths)
    return _by_first_appearance(_clusters(len(firsts), links[:, lengths <= tolerance])[ids])


def _blocks(rows: np.ndarray, step: int) -> Iterator[np.ndarray]:
    return (rows[start : start + step] for start in range(0, len(rows), step))


def _by_first_appearance(keys: np.ndarray) -> np.ndarray:
    _, first, ids = np.unique(keys, return_index=True, return_inverse=True)
    return first.argsort().argsort()[ids]


class _Measure:
    """Maps rows to coordinates in which rounding moves every entry by about its relative error."""

    def __init__(self, examples: np.ndarray) -> None:
        rows = examples[np.isfinite(examples).all(1)].astype(float)
        rows = rows if len(rows) else np.ones((1, examples.shape[1]))
        sizes, low, high = abs(rows), rows.min(0), rows.max(0)
        size, self.is_function = sizes.max(0), rows.shape[1] > SCALARS
        self.columns = rows.shape[1] + self.is_function
        self.size = np.where(size > 0, size, size.max() or 1)

        tiny = sizes < NOISE * size
        is_noise = (tiny & (rows <= 0)).any(0) & ~(~tiny & (sizes < SIGNAL * size)).any(0)
        self.least = np.where((tiny & is_noise) | (sizes == 0), np.inf, sizes).min(0)
        self.is_log = self.least < DECADES * size
        if self.is_function:  # its values pass through zero, and its boundary holds only noise
            self.is_log &= (low > 0) | (high < 0)
            self.size[(low <= 0) & (high >= 0) & (size < NOISE * size.max())] = size.max()

        varies = high - low > CONSTANT * size
        for column in np.flatnonzero(varies & (high - low < TOLERANCES[0] * size)):
            varies[column] = not _are_copies(np.unique(rows[:, column]))
        self.gain = np.where(varies, np.maximum(1, size / (OFFSET * (high - low))), 1)
        # Whole numbers that float32 has not rounded are counts, such as Unix times.
        counts = (rows == rows.round()).all(0) & (size < 2.0**40) & (high > low)
        self.gain[counts] = np.maximum(self.gain, 1e-3 * size)[counts]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), self.columns))
        values = np.divide(rows, self.size, out=result[:, : rows.shape[1]])
        if self.is_function:
            amplitude = np.maximum(values.max(1), -values.min(1)).clip(min=1e-300)
            values /= amplitude[:, None]
            result[:, -1] = np.log(amplitude)
        values *= self.gain
        values[:, self.is_log] = np.arcsinh(rows[:, self.is_log] / self.least[self.is_log])
        return result


def _are_copies(values: np.ndarray) -> bool:
    """Whether these are one number, and what float32 and printing make of it."""

    def roundings(value: float) -> set[float]:
        printed = [value, *(float(f"{value:.{digits}g}") for digits in range(6, 10))]
        return {*printed, *(float(np.float32(each)) for each in printed)}

    return len(values) <= 4 and any(set(values) <= roundings(value) for value in values)


def _clusters(count: int, links: np.ndarray) -> np.ndarray:
    """A label for each row, the same for those that `links` (2, n) connect."""
    if not links.size:
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def _links(
    sketch: np.ndarray, distances: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs (2, n) that connect the close rows, and their distances.

    Each round links every cluster to its nearest, which at least halves those that have one.
    """
    reach, rows = CLEARANCE * TOLERANCES[0], np.flatnonzero(np.isfinite(sketch).all(1))
    for column in sketch.T:  # usually nothing is left after this
        rows = rows[column[rows].argsort()]
        close = np.diff(column[rows], prepend=-np.inf, append=np.inf) <= reach
        rows = rows[close[1:] | close[:-1]]
    links, lengths = np.empty((2, 0), int), np.empty(0)
    while len(rows) > 1:
        apart, nearest = _nearest(sketch[rows], sketch[rows], 2, reach)
        own, found = np.arange(len(rows)), np.isfinite(apart[:, 1])
        other = np.where(nearest[:, 1] == own, nearest[:, 0], nearest[:, 1])
        pairs = np.unique(np.sort([own[found], other[found]], 0), axis=1)
        length = distances(*rows[pairs])
        pairs, length = pairs[:, length <= reach], length[length <= reach]
        if not len(length):
            break
        links, lengths = np.hstack([links, rows[pairs]]), np.hstack([lengths, length])
        rows = rows[np.unique(_clusters(len(rows), pairs), return_index=True)[1]]
    return links, lengths


def _nearest(
    points: np.ndarray, of: np.ndarray, count: int, reach: float = np.inf
) -> tuple[np.ndarray, np.ndarray]:
    from scipy.spatial import KDTree

    return KDTree(points).query(of, count, p=np.inf, distance_upper_bound=reach)


def _tolerance(sketch: np.ndarray, links: np.ndarray, lengths: np.ndarray) -> float:
    """The largest tolerance at which the close rows stand apart, or -1."""
    for tolerance in TOLERANCES:
        joined = lengths <= tolerance
        added = joined & (lengths > tolerance / 100 if tolerance > TOLERANCES[-1] else True)
        beyond = (~joined & (lengths <= CLEARANCE * tolerance)).sum()
        if added.sum() <= beyond or beyond > CROWDED * (len(sketch) - joined.sum()):
            continue
        from scipy.special import gammainc

        kept = np.unique(_clusters(len(sketch), links[:, joined]), return_index=True)[1]
        expected = _pairs_by_chance(sketch[kept], lengths[added].max())
        if gammainc(added.sum(), expected) < CHANCE:  # Poisson's chance of at least so many
            return tolerance
    return -1


def _pairs_by_chance(points: np.ndarray, distance: float) -> float:
    """How many pairs of points that are spread like these would be so close."""
    points = points[np.isfinite(points).all(1)]
    if len(points) < 3:
        return 0.0
    _, first, second = _nearest(points, points[:: -(-len(points) // 256)], 3)[0].T.clip(1e-300)
    dimensions = 1 if np.log(second / first).mean() > 0.6 else 2  # that mean is 1 / dimensions
    return len(points) * min(1.0, distance / np.median(first)) ** dimensions
