"""Gather rows that each hold one point into samples: tall tables, DeepXDE's unaligned layout."""

import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from mno_ext.data.conversion.specs import (
    COORD,
    FILE,
    INPUTS,
    ROW,
    SENSORS_AT,
    Request,
    is_sample_axis,
)
from mno_ext.data.conversion.strays import check_strays
from mno_ext.data.conversion.views import View, view_of
from mno_ext.data.dataset import CHUNK_VALUES
from mno_ext.data.duplicates import row_ids
from mno_ext.data.formats.arrays import blocks, check_memory

Views = dict[str, list[View]]  # by role
SAMPLE, POINT, SENSOR = "sample", "point", "sensor"
# Rows to predict are taken one by one if padding their samples would multiply them by this.
MAX_PADDING = 16
MASK_REMEDY = "pass --mask-missing to leave such points out"
FILL_REMEDY = "slice such sensors away, or pass --fill VALUE"


def gather_rows(views: Views, request: Request, is_query: bool) -> Views:
    """Replace the axis `row` by `sample` and `point`. The order of the rows does not matter.

    Under `row`, the result also says which row each point came from.
    """
    everything = [view for role in views.values() for view in role]
    for view in everything:
        if clash := [name for name in view.sizes if is_sample_axis(name) or name == POINT]:
            raise ValueError(f"{view} has the axis {clash[0]}, which cannot go with the axis {ROW}")
    positions = [view for view in views["x"] if ROW in view.sizes]
    if not positions or any(set(view.sizes) - {ROW, COORD} for view in positions):
        raise ValueError(f"the axis {ROW} needs an --x with the axes [{ROW}] or [{ROW},{COORD}]")
    count = positions[0].sizes[ROW]
    x = np.hstack([view.read([ROW, COORD]) for view in positions])
    is_counted = _counted_rows(views, request, count)
    kept = np.flatnonzero(is_counted)

    keys = views["group"]
    if not request.group:
        roles = ("alpha",) if request.sensors else INPUTS
        keys = [view for role in roles for view in views[role] if ROW in view.sizes]
    ids = _ids(keys, count, request.fill if not request.group else None)
    if keys and views["y"]:
        others = [v for role in INPUTS for v in views[role] if ROW in v.sizes and request.group]
        check_strays(keys, ids, [_ids([view], count) for view in others], x)
    samples = len(np.unique(ids[kept]))
    if not is_query and views["y"] and not request.group and 2 * samples > len(kept) > 1:
        raise ValueError(
            f"{len(kept)} rows have {samples} different inputs. Either each row is a sample (name "
            f"its axis {SAMPLE}), or an input varies along a sample's rows (pass --group with "
            f"the column that numbers the samples, or --group {FILE})"
        )
    inputs = [view for role in INPUTS for view in views[role] if ROW in view.sizes]
    is_uneven = samples * np.bincount(ids[kept]).max() > MAX_PADDING * len(kept)
    if is_query and is_uneven and all(_constant(view, ids) for view in inputs):
        ids = np.arange(count)
    counted_rows, counted = _table_of_rows(kept, ids, x)
    _check_repeats(views["y"], counted_rows, counted, x, named=bool(request.group))
    # A row whose output is missing stays, as a masked point, so that it keeps its place.
    placed = np.isin(ids, ids[kept]) & np.isfinite(x).all(1)
    rows, filled = _table_of_rows(np.flatnonzero(placed | is_counted), ids, x)
    firsts = counted_rows[:, 0]

    def gathered(view: View, rows: np.ndarray, axes: list[str]) -> View:
        if ROW not in view.sizes:
            return view
        others = [name for name in view.sizes if name != ROW]
        return view.holding(_take(view, rows), [*axes, *others])

    result: Views = {
        role: [gathered(view, rows, [SAMPLE, POINT]) for view in views[role]]
        for role in ("x", "y", "mask")
    }
    result["mask"].append(view_of("padding", filled & is_counted[rows], [SAMPLE, POINT]))
    numbers = np.asarray(positions[0].place(ROW)[0])[rows]
    result[ROW] = [view_of(ROW, np.where(filled, numbers, -1), [SAMPLE, POINT])]
    result["group"] = [gathered(view, firsts, [SAMPLE]) for view in views["group"]]
    result[SENSORS_AT], sensors = list(views[SENSORS_AT]), None
    for role in INPUTS:
        result[role] = []
        for view in views[role]:
            if ROW not in view.sizes or any(view is key for key in keys) or _constant(view, ids):
                result[role].append(gathered(view, firsts, [SAMPLE]))
            else:
                sensors = _sensor_rows(view, positions, request, ids, x, ids[firsts])
                result[role].append(gathered(view, sensors, [SAMPLE, SENSOR]))
    if sensors is not None:
        at = x[sensors]
        is_shared = np.allclose(at, at[0], rtol=0, atol=1e-6 * np.ptp(at))
        sensors, axes = (sensors[0], [SENSOR]) if is_shared else (sensors, [SAMPLE, SENSOR])
        result[SENSORS_AT] += [gathered(view, sensors, axes) for view in positions]
    return result


def _pieces(view: View) -> Iterator[tuple[slice, np.ndarray]]:
    """The rows in blocks, with `row` as the first axis."""
    order = [ROW, *(name for name in view.sizes if name != ROW)]
    for (part,) in blocks([view.sizes[ROW]], CHUNK_VALUES // view.span([ROW])):
        yield part, view.read(order, {ROW: part})


def _take(view: View, rows: np.ndarray) -> np.ndarray:
    """Rows by number, without holding those that repeat an input thousands of times."""
    rest = [size for name, size in view.sizes.items() if name != ROW]
    check_memory(str(view), 8 * rows.size * math.prod(rest))
    result, order = np.empty((rows.size, *rest), view.dtype), rows.argsort(None)
    wanted = rows.ravel()[order]
    for part, values in _pieces(view):
        start, stop = wanted.searchsorted([part.start, part.stop])
        result[order[start:stop]] = values[wanted[start:stop] - part.start]
    return result.reshape(*rows.shape, *rest)


def _counted_rows(views: Views, request: Request, count: int) -> np.ndarray:
    """Check the values while they still have the user's row numbers."""
    counted = np.ones(count, bool)
    for role in ("mask", "x", "y", "group", *INPUTS):
        for view in views[role]:
            if ROW not in view.sizes or (role in INPUTS and request.fill is not None):
                continue
            order = [ROW, *(name for name in view.sizes if name != ROW)]
            for part, values in _pieces(view):
                flat = values.reshape(len(values), -1)
                if view.array.is_text:
                    values = np.where(values == "", np.nan, 0)
                if role == "mask":
                    counted[part] &= flat.any(1)
                elif role in ("x", "y") and request.masks_missing:
                    counted[part] &= ~np.isnan(flat).all(1)
                elif request.bad_runs == "drop" and role in ("y", *INPUTS):
                    continue
                elif not (role in INPUTS and request.sensors) and not views["mask"]:
                    remedies = {"x": MASK_REMEDY, "y": MASK_REMEDY, "group": "every row needs one"}
                    remedy = remedies.get(role, FILL_REMEDY)
                    may_drop = role in ("y", *INPUTS)
                    view.check_finite(values, order, {ROW: part}, None, remedy, may_drop)
    if not counted.any():
        raise ValueError(f"every row of {views['x'][0].where.removesuffix(': ')} is masked")
    return counted


def _ids(keys: Sequence[View], count: int, fill: float | None = None) -> np.ndarray:
    """Equal for rows that are equal in all the keys, and numbered by first appearance."""

    def flat(values: np.ndarray) -> np.ndarray:
        values = values if fill is None else np.where(np.isnan(values), fill, values)
        return values.reshape(len(values), -1)

    ids = [row_ids(flat(values) for _, values in _pieces(key)) for key in keys]
    if len(ids) > 1:
        return row_ids([np.stack(ids, axis=1)])
    return ids[0] if ids else np.zeros(count, int)


def _constant(view: View, ids: np.ndarray) -> bool:
    own = _ids([view], len(ids))
    return bool((own == own[np.unique(ids, return_index=True)[1]][ids]).all())


def _table_of_rows(
    rows: np.ndarray, ids: np.ndarray, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(S, J) row numbers, each sample's sorted by x and padded with its first, and what counts."""
    rows = rows[np.lexsort([*x[rows].T[::-1], ids[rows]])]
    _, starts, counts = np.unique(ids[rows], return_index=True, return_counts=True)
    check_memory(
        f"padding {len(counts)} samples to {counts.max()} points",
        32 * len(counts) * int(counts.max()),
    )
    steps = np.arange(counts.max())
    counted = steps < counts[:, None]
    return rows[starts[:, None] + steps * counted], counted


def _check_repeats(
    outputs: Sequence[View], rows: np.ndarray, counted: np.ndarray, x: np.ndarray, named: bool
) -> None:
    """Two values at one point of a sample. That is allowed if the user has `named` the samples."""
    again = counted[:, 1:] & (x[rows[:, 1:]] == x[rows[:, :-1]]).all(-1)
    pairs = np.stack([rows[:, :-1][again], rows[:, 1:][again]])
    for view in outputs if again.any() else ():
        first, second = _take(view, pairs).reshape(2, pairs.shape[1], -1)
        if (differ := ~np.isclose(first, second, atol=0, equal_nan=True).all(-1)).any():
            one, other = pairs[:, differ.argmax()]
            message = (
                f"{view} differs between rows {one} and {other}, which have the same inputs and "
                "point. Either a column is missing from --alpha, --u or --x, or these are "
                "repeated measurements"
            )
            if not named:
                raise ValueError(f"{message}; then name the samples with --group")
            warnings.warn(message, stacklevel=2)
            return


def _sensor_rows(
    view: View,
    positions: Sequence[View],
    request: Request,
    ids: np.ndarray,
    x: np.ndarray,
    samples: np.ndarray,
) -> np.ndarray:
    """(S, q) rows at which an input that varies along the rows is sampled, padded as points are."""
    chosen = np.isin(ids, samples) & np.isfinite(x).all(1)
    if request.sensors:
        name, value = request.sensors
        column = next((view for view in positions if view.name == name), None)
        if column is None or len(column.sizes) > 1:
            raise ValueError(f"--sensors names {name}, which is not one of the --x columns")
        chosen &= np.isclose(column.read([ROW]), value, rtol=1e-7, atol=0)
        if len(np.unique(ids[chosen])) < len(samples):
            raise ValueError(f"{view}: some samples have no row with {name} = {value:g}")
    return _table_of_rows(np.flatnonzero(chosen), ids, x)[0]
