"""One pass over the data, which keeps a few numbers for each quantity of each run."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mno_ext.data.dataset import Dataset, Samples
from mno_ext.data.duplicates import SCALARS
from mno_ext.schema import INPUTS, ROLES

# An array with more quantities or channels than this is judged as a whole.
MAX_QUANTITIES = 32
# The values that are kept of each run, or fewer if they would pass PROBE_VALUES in all.
PROBES, PROBE_VALUES = 64, 1 << 23
# What programs write for "no value": nines, the ends of integer and float types, and the
# defaults of netCDF, CMIP, GrADS and others.
NINES = (-999, -999.9, -999.25, -999.99, -9999, -9999.9, -9999.99, -99999, -999999, -9999999)
ALL_NINES = np.array([*NINES, *np.array(NINES, np.float32)])
_OTHERS = (9999, 99999, 999999, -32768, -32767, 32767, 65535, -9.99e8, -(2**31), 2**31 - 1)
_HUGE = (1e20, 1e30, 1e34, 1e35, 1e36, 9.96921e36, 9.97e36, 1e37, 1e38, 3.4028235e38)
_FILLS = np.array([*NINES, *_OTHERS, *_HUGE, *np.negative(_HUGE)])
_FILLS = np.concatenate([_FILLS, _FILLS.astype(np.float32)])


@dataclass
class Summary:
    """One quantity in n runs. `low` and `high` leave out `fill`, and are NaN if nothing is left."""

    role: str
    title: str
    columns: slice
    low: np.ndarray
    high: np.ndarray
    fill: np.ndarray  # the run's least or greatest value if that is a usual fill value, or NaN
    # (n, P): values at the same places of each run, in order and up to its last. A run with few
    # points has NaN for the rest.
    probe: np.ndarray
    nines: np.ndarray  # one of NINES anywhere in the run, or NaN
    count: np.ndarray  # of the run's values, with any padding

    def __getitem__(self, runs: np.ndarray) -> "Summary":
        arrays = (self.low, self.high, self.fill, self.probe, self.nines, self.count)
        return Summary(self.role, self.title, self.columns, *(each[runs] for each in arrays))

    @property
    def is_scalar(self) -> bool:
        return self.probe.shape[1] == 1

    @property
    def points(self) -> np.ndarray:
        """How many values each run has in `probe`."""
        return np.isfinite(self.probe).sum(1)

    @property
    def size(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)

    def accept_fills(self) -> None:
        """Count what looked like fill values as values, once the bad runs are gone."""
        self.low, self.high = np.fmin(self.low, self.fill), np.fmax(self.high, self.fill)


def summarise(data: Dataset, samples: Tensor) -> list[Summary]:
    roles = [role for role in ROLES if getattr(data, role) is not None]
    roles = [role for role in roles if role != "x" or not data.shared_points]
    quantities = [(role, *each) for role in roles for each in _quantities(data, role)]
    probes = int(np.clip(PROBE_VALUES // (len(samples) * len(quantities)), 4, PROBES))
    pieces = [
        [_reduce(chunk, role, columns, probes) for role, _, columns in quantities]
        for chunk in data.chunks(samples)
    ]
    return [
        Summary(*quantity, *map(np.concatenate, zip(*own, strict=True)))
        for quantity, own in zip(quantities, zip(*pieces, strict=True), strict=True)
    ]


def _quantities(data: Dataset, role: str) -> Iterator[tuple[str, slice]]:
    """Each function, and each separate number, channel or coordinate, with its columns."""
    spans = [
        (quantity, span, role in ("x", "y") or quantity.is_field is False)
        for quantity, span in data.schema.spans(role)
    ]
    spans = [(q, span, apart or (q.size <= SCALARS and not q.is_field)) for q, span, apart in spans]
    if sum(quantity.size if apart else 1 for quantity, _, apart in spans) > MAX_QUANTITIES:
        yield role, slice(None)
        return
    for quantity, span, apart in spans:
        if not apart:
            yield quantity.name or role + f"[{span.start}:{span.stop}]" * (len(spans) > 1), span
            continue
        names = data.schema.columns(role)
        yield from ((names[k], slice(k, k + 1)) for k in range(span.start, span.stop))


def _reduce(chunk: Samples, role: str, columns: slice, probes: int) -> tuple[np.ndarray, ...]:
    block, mask = getattr(chunk, role), None
    block = (block[:, None] if role in INPUTS else torch.atleast_3d(block))[..., columns]
    if role not in INPUTS and chunk.mask is not None and not chunk.mask.all():
        mask = chunk.mask.numpy()
    values = block.flatten(1).contiguous().numpy()
    places = _places(values.shape[1], probes)
    if mask is None:
        probe = values[:, places]
    else:  # the same shares of the way through each run's own points, and no point twice
        mask = mask.repeat(block.shape[2], 1)
        counts, counted = mask.sum(1, keepdims=True), values[mask]
        own = (places + 1) * counts // values.shape[1] - 1
        probe = counted[counts.cumsum()[:, None] - counts + own.clip(0)]
        values = np.where(mask, values, probe[:, :1])
        probe[:, :-1][np.diff(own.clip(0)) == 0] = np.nan
    low, high = values.min(1).astype(float), values.max(1).astype(float)
    nines = np.full(len(low), np.nan)
    if (deep := low <= max(NINES)).any():
        hits = np.isin(values[deep], ALL_NINES)
        nines[deep] = np.where(hits.any(1), values[deep, hits.argmax(1)], np.nan)
    fill = np.where(np.isin(low, _FILLS), low, np.where(np.isin(high, _FILLS), high, np.nan))
    if (filled := np.isfinite(fill)).any():
        rest = np.where(values[filled] == fill[filled, None], np.nan, values[filled])
        low[filled], high[filled] = np.fmin.reduce(rest, 1), np.fmax.reduce(rest, 1)
    return low, high, fill, probe.astype(float), nines, np.full(len(low), values.shape[1])


@functools.lru_cache(8)
def _places(size: int, count: int) -> np.ndarray:
    """The last and random others, since a stride could follow the boundary of a grid."""
    others = np.random.default_rng(0).choice(size - 1, min(size, count) - 1, replace=False)
    return np.append(np.sort(others), size - 1)
