"""A quick way through a table that a program wrote: at most a header, and then only numbers.

A study has a thousand of these. Whatever is less plain is left to the careful reader in `tables`.
"""

import re
from pathlib import Path

import numpy as np

from mno_ext.data.formats.arrays import Array, ReadOptions
from mno_ext.data.formats.dialect import ROWS, dialect_of

# Beyond this size, the careful reader's fixed cost no longer matters.
MAX_BYTES = 4 << 20
_FIRST_LINES = 3
_WHOLE = re.compile(r"\s*[-+]?\d+\s*")


def read_plain(path: Path, options: ReadOptions) -> tuple[list[str] | None, list[Array]] | None:
    """The titles and the columns, or None."""
    if path.stat().st_size > MAX_BYTES:
        return None
    try:
        lines = path.read_text(options.encoding).split("\n")
        if lines.pop() or len(lines) < _FIRST_LINES or lines[0].lstrip('"').startswith("%"):
            return None
        if any(line.count('"') % 2 for line in lines[:_FIRST_LINES]):  # a cell of several lines
            return None
        delimiter, decimal, titles, header, start, width, units = dialect_of(
            lines[:_FIRST_LINES], options
        )
        if decimal != "." or start > 3 or options.texts & set(titles):
            return None
        mark = None if delimiter == " " else delimiter
        values = np.loadtxt(lines[start - 1 :], delimiter=mark, comments=None, ndmin=2)
    except (ValueError, IndexError):
        return None
    cells = lines[start - 1].split(mark)
    is_titled = not header or (len(titles) == width and all(titles))
    if not (is_titled and values.shape[1] == width == len(cells) and np.isfinite(values).all()):
        return None
    # A row of totals has the sum of each column that varies.
    sums, last = values[:-1].sum(0), values[-1]
    if np.count_nonzero((abs(sums - last) <= 1e-3 * abs(sums)) & (last != 0)) > 1:
        return None
    columns = []
    for k, column in enumerate(values.T.copy()):
        if _WHOLE.fullmatch(cells[k]) and (column == column.round()).all():
            if abs(column).max() >= 2**53:
                return None
            column = column.astype(np.int64)
        columns.append(
            Array(column.shape, column.dtype, column.__getitem__, (ROWS,), unit=units.get(k))
        )
    return titles if header else None, columns
