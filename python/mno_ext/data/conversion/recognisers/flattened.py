"""Notice a grid that was flattened into one axis, which no name or shape shows."""

from dataclasses import replace

import numpy as np

from mno_ext.data.conversion.recognisers.contents import Contents, Doubt, Reading
from mno_ext.data.conversion.specs import ROW, Axis, is_point_axis
from mno_ext.data.conversion.views import bind
from mno_ext.data.formats.complex_values import part_of

_FEWEST_POINTS, _MOST_POINTS, _SAMPLES = 4, 1 << 22, 8  # along an axis; in all; looked at


def check_not_flattened(contents: Contents, reading: Reading) -> None:
    """Raises `Doubt` if the only axis of points lacks coordinates, and is a grid row by row."""
    y = next(spec for spec in reading.specs if spec.role == "y")
    axes = [name for name in y.axis_names if is_point_axis(name) and name != ROW]
    if len(axes) != 1 or any(spec.role == "x" for spec in reading.specs):
        return
    match = contents.catalog.find(y.name)[0]
    view = bind(y, replace(match, array=part_of(match.array, "real")))
    if (size := view.sizes[axes[0]]) > _MOST_POINTS:
        return
    others = [name for name in view.sizes if name != axes[0]]
    values = view.read([*others, *axes], dict.fromkeys(others, slice(_SAMPLES))).reshape(-1, size)
    if width := _row_length(values):
        grid = f"i:{size // width}*j:{width}"
        written = [grid if axis == Axis(axes[0]) else str(axis) for axis in y.axes or ()]
        raise Doubt(
            f"{y.name} repeats itself every {width} points, like a flattened grid. If it is one, "
            f"write '{y.name}[{','.join(written)}]', and otherwise '{y}'."
        )


def _row_length(values: np.ndarray) -> int | None:
    """On a grid, values one row apart are far more alike than those half a row apart."""
    size = values.shape[1]

    def change(lag: int) -> float:
        return float(abs(values[:, lag:] - values[:, :-lag]).mean())

    widths = [n for n in range(_FEWEST_POINTS, size // _FEWEST_POINTS + 1) if size % n == 0]
    with np.errstate(all="ignore"):
        ratios = {n: np.float64(change(n)) / change(n // 2) for n in widths}
        return min((n for n in widths if ratios[n] < 0.6), key=ratios.__getitem__, default=None)
