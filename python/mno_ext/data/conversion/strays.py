"""Rows of a tall table that a slip in their label has parted from their sample."""

from collections.abc import Sequence

import numpy as np

from mno_ext.data.conversion.specs import ROW
from mno_ext.data.conversion.views import View
from mno_ext.data.duplicates import row_ids

# What holds for this share of the samples is taken to be the rule.
USUALLY = 0.8
_MAX_TRIED = 256


def check_strays(
    keys: Sequence[View], ids: np.ndarray, inputs: Sequence[np.ndarray], x: np.ndarray
) -> None:
    """Refuse rows that are missing from one sample and make up another, or have joined one.

    `ids` number the rows' samples by the `keys`. Each of `inputs` numbers the values of an input
    that is no key.
    """
    _, firsts, counts = np.unique(ids, return_index=True, return_counts=True)
    if len(counts) < 2 or counts.max() < 3:
        return
    settings = []
    for values in inputs:
        differs = values != values[firsts][ids]
        mixed = np.unique(ids[differs])
        if len(mixed) > (1 - USUALLY) * len(counts):
            continue  # a function
        settings.append(values[firsts])
        for sample in mixed[:_MAX_TRIED]:
            rows = np.flatnonzero(ids == sample)
            kinds, sizes = np.unique(values[rows], return_counts=True)
            kind = kinds[sizes.argmin()]
            homes = np.flatnonzero((values[firsts] == kind) & (np.arange(len(counts)) != sample))
            if len(homes) and sizes.min() == 1 and sizes.max() > 1:
                _refuse(keys, rows[values[rows] == kind][0], firsts[homes[counts[homes].argmin()]])

    setting = row_ids([np.stack(settings, 1)]) if settings else np.zeros(len(counts), int)
    are_unlike = len(np.unique(setting)) >= USUALLY * (len(counts) - 1) and bool(settings)
    full = np.bincount(counts, counts).argmax()
    are_alike = full * (counts == full).sum() >= USUALLY * (len(ids) - full) > 0
    spellings = row_ids([np.stack([_plain(key, firsts) for key in keys], 1)])
    is_small = counts <= max(1, np.median(counts[ids]) / 4)
    is_twin = np.bincount(spellings)[spellings] > 1
    suspects = np.flatnonzero(is_small | is_twin)
    for piece in suspects[counts[suspects].argsort(kind="stable")][:_MAX_TRIED]:
        belongs = spellings == spellings[piece]
        if is_small[piece]:
            belongs |= are_unlike or (are_alike & (counts + counts[piece] == full))
        belongs &= (setting == setting[piece]) & (counts >= max(2, counts[piece]))
        homes = np.flatnonzero(belongs & (np.arange(len(counts)) != piece))
        for home in homes[abs(firsts[homes] - firsts[piece]).argsort()][:3]:
            points = [np.unique(x[ids == each], axis=0) for each in (piece, home)]
            if len(np.unique(np.vstack(points), axis=0)) == sum(map(len, points)):
                _refuse(keys, firsts[piece], firsts[home])


def _plain(key: View, rows: np.ndarray) -> np.ndarray:
    """Numbers for these rows' labels, equal if they differ only in case, spaces or zeros."""
    if not key.array.is_text or len(key.sizes) > 1:
        return np.arange(len(rows))

    def plain(text: str) -> str:
        try:
            return repr(float(text))
        except ValueError:
            return "".join(text.casefold().split())

    return np.unique(list(map(plain, key.read([ROW])[rows])), return_inverse=True)[1]


def _refuse(keys: Sequence[View], row: int, home: int) -> None:
    def cell(key: View, row: int) -> object:
        order = [ROW, *(name for name in key.sizes if name != ROW)]
        return key.read(order, {ROW: slice(row, row + 1)}).squeeze().tolist()

    key = next(key for key in keys if cell(key, row) != cell(key, home))
    shown = f" is {cell(key, row)!r}" if len(key.sizes) == 1 else " differs"
    other = f", where it is {cell(key, home)!r}" * (len(key.sizes) == 1)
    row, home = (key.place(ROW)[0][each] + 1 for each in (row, home))
    raise ValueError(
        f"{key}{shown} in row {row} below the header, but that row seems to belong to the sample "
        f"of row {home}{other}; write it the same way in both, or delete the row"
    )
