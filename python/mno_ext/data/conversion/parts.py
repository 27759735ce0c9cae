"""One unit's views, checked against each other and read as rows of the standard layout."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mno_ext.data.conversion.rows import FILL_REMEDY, MASK_REMEDY, Views, gather_rows
from mno_ext.data.conversion.specs import (
    CHANNEL,
    COORD,
    INPUTS,
    ROW,
    SENSORS_AT,
    Axis,
    Request,
    Rereading,
    is_point_axis,
    is_sample_axis,
)
from mno_ext.data.conversion.views import View, Window, view_of
from mno_ext.data.formats.arrays import blocks, check_memory
from mno_ext.data.formats.meshes import Mesh
from mno_ext.data.formats.tables import number_in
from mno_ext.data.layouts import as_mask

# Values read at once: 32 MB as float64.
BLOCK_VALUES = 1 << 22
_COLUMNS = {"x": COORD, "y": CHANNEL, "mask": CHANNEL}


class Outputs(NamedTuple):
    """Of n samples. The first axis of x has size one where the samples share their points."""

    x: np.ndarray  # (n or 1, J, d)
    y: np.ndarray | None  # (n, J, C)
    mask: np.ndarray  # (n, J)


class Part:
    """`samples` and `points` give the sizes of the axes that flatten into S and J.

    `stated` are the positions that a file itself gives the axes of its inputs.
    """

    def __init__(
        self, views: Views, request: Request, stated: Sequence[View], again: Rereading
    ) -> None:
        self.request, self.stated, self.again = request, stated, again
        sizes = _agreed_sizes(views, request)
        views = views | {
            "x": views["x"] + _grids(views, sizes, request),
            SENSORS_AT: _sensor_grids(views, sizes, request) + views[SENSORS_AT],
        }
        views, unused = _sliced(views, request.slices, again.unsliced)
        if ROW in sizes:
            views, unused = _sliced(gather_rows(views, request, again.is_query), unused)
        elif request.group or request.sensors:
            raise ValueError(f"--group and --sensors need arrays with the axis {ROW}")
        if unused and again.respelt is None:
            raise ValueError(f"there is no axis {unused[0].name} to slice")
        self.views = views
        self.mesh: Mesh | None = None
        self.samples, self.points = {}, {}
        for role in ("y", "x", *INPUTS):
            for name, size in (item for view in views[role] for item in view.sizes.items()):
                if is_sample_axis(name):
                    self.samples[name] = size
                elif role not in INPUTS and is_point_axis(name):
                    self.points[name] = size
        self.samples = dict(sorted(self.samples.items(), key=lambda axis: axis[0][0] != "t"))
        self.count, self.point_count = map(math.prod, (self.samples.values(), self.points.values()))
        columns = self.columns("x") + self.columns("y")
        check_memory(f"a sample of {self.point_count:,} points", 16 * self.point_count * columns)

    def columns(self, role: str) -> int:
        """d for x, and C for y."""
        return sum(view.sizes.get(_COLUMNS[role], 1) for view in self.views[role])

    def sensors(self, view: View) -> dict[str, int]:
        """The axes of an input that flatten into its values, with channels first."""
        axes = [axis for axis in view.sizes.items() if not is_sample_axis(axis[0])]
        return dict(sorted(axes, key=lambda axis: axis[0] != CHANNEL))

    def windows(self, padded_points: int = 0) -> Iterator[Window]:
        spans = [view.span(list(self.samples)) for role in self.views.values() for view in role]
        points = max(self.point_count, padded_points)
        values = max(sum(spans), points * (self.columns("x") + self.columns("y")))
        for index in blocks(list(self.samples.values()), BLOCK_VALUES // values):
            yield dict(zip(self.samples, index, strict=True))

    def inputs(self, role: str, window: Window) -> np.ndarray:
        """(n, m) or (n, q)."""
        leading, pieces = _shape(window), []
        for view in self.views[role]:
            order = [*self.samples, *self.sensors(view)]
            values = view.read(order, window)
            if self.request.fill is not None:
                values = np.where(np.isnan(values), self.request.fill, values)
            for at in self.views["x"] if self.request.masks_missing and self.moves else ():
                if set(self.points) <= set(view.sizes) and set(at.sizes) <= {*view.sizes, COORD}:
                    values = np.where(np.isnan(at.read([*order, COORD], window)[..., 0]), 0, values)
            if self.request.bad_runs != "drop":
                view.check_finite(values, order, window, None, FILL_REMEDY, may_drop=True)
            values = np.broadcast_to(values, (*leading, *values.shape[len(leading) :]))
            pieces.append(values.reshape(math.prod(leading), -1))
        return np.concatenate(pieces, axis=1)

    @property
    def moves(self) -> bool:
        """Whether the points may differ between this part's samples."""
        return any(name in self.samples for view in self.views["x"] for name in view.sizes)

    def coordinates(self, window: Window) -> np.ndarray:
        leading = _shape(window) if self.moves else [1] * len(window)
        return self._joined(self._read("x", window), leading)

    def outputs(self, window: Window) -> Outputs:
        leading = _shape(window)
        read = {role: self._read(role, window) for role in ("x", "y")}
        counted = np.ones((*leading, *self.points.values(), 1), bool)
        for view, values in zip(self.views["mask"], self._read("mask", window), strict=True):
            try:
                counted &= as_mask(values).numpy()
            except ValueError as error:
                raise ValueError(f"{view}: {error}") from None
        for values in (*read["x"], *read["y"]) if self.request.masks_missing else ():
            counted &= ~np.isnan(values).any(-1, keepdims=True)
        for role, pieces in read.items():
            for view, values in zip(self.views[role], pieces, strict=True):
                if role == "x" or self.request.bad_runs != "drop":
                    order = self._order(role)
                    view.check_finite(values, order, window, counted, MASK_REMEDY, role == "y")
        x = self._joined(read["x"], leading if self.moves else [1] * len(leading))
        y = self._joined(read["y"], leading) if read["y"] else None
        return Outputs(x, y, counted.reshape(-1, self.point_count))

    def source_rows(self, window: Window) -> np.ndarray:
        """(n, J): the row of a tall table that each point came from."""
        (view,) = self.views[ROW]
        rows = view.read(self._order("x"), window).astype(np.int64)
        return self._joined([rows], _shape(window))[..., 0]

    def _order(self, role: str) -> list[str]:
        return [*self.samples, *self.points, _COLUMNS[role]]

    def _read(self, role: str, window: Window) -> list[np.ndarray]:
        return [view.read(self._order(role), window) for view in self.views[role]]

    def _joined(self, pieces: Sequence[np.ndarray], leading: Sequence[int]) -> np.ndarray:
        shape = (*leading, *self.points.values())
        full = [np.broadcast_to(piece, (*shape, piece.shape[-1])) for piece in pieces]
        values = np.concatenate(full, axis=-1) if len(full) > 1 else full[0]
        return values.reshape(math.prod(leading), self.point_count, -1)

    def warn_of_constant_inputs(self) -> None:
        """For the only unit: a misspelt sample axis would otherwise pass for one of sensors."""
        for view in (view for role in INPUTS for view in self.views[role]):
            if self.count > 1 and view.sizes and not set(view.sizes) & set(self.samples):
                message = (
                    f"{view} has none of the axes {', '.join(self.samples)}, so it is the same "
                    "for every sample"
                )
                warnings.warn(message, stacklevel=2)


def _shape(window: Window) -> list[int]:
    return [part.stop - part.start for part in window.values()]


def _agreed_sizes(views: Views, request: Request) -> dict[str, int]:
    """The sizes of the sample and point axes, which all the arrays must agree on."""
    sizes: dict[str, int] = {}
    owner: dict[str, View] = {}
    for role in ("y", "x", "mask", "group", *INPUTS):
        for view in views[role]:
            for name, size in view.sizes.items():
                if role in (*INPUTS, "group") and not is_sample_axis(name) and name != ROW:
                    continue
                if (role, name) in (("x", COORD), ("y", CHANNEL)):
                    continue
                known = name in sizes or (role != "mask" and not views["y"])
                if name in (COORD, CHANNEL) or not (known or view is views["y"][0]):
                    hint = f"; the axis of a point's coordinates is {COORD}" if role == "x" else ""
                    raise ValueError(
                        f"{view} has the axis {name}, which is not one of the sample and point "
                        f"axes ({', '.join(sizes)}){hint}"
                    )
                if sizes.setdefault(name, size) != size:
                    spare = f"; if its last is spare, write {name}=:-1" * (size == sizes[name] + 1)
                    raise ValueError(
                        f"{view} has {size} entries along {name}, but {owner[name].name} has "
                        f"{sizes[name]}{spare}"
                    )
                owner.setdefault(name, view)
            if role == "y" and (lacks := [name for name in sizes if name not in view.sizes]):
                raise ValueError(f"{view} lacks the axis {lacks[0]} of {owner[lacks[0]].name}")
    varying = {name for role in INPUTS for view in views[role] for name in view.sizes}
    for name, size in sizes.items():
        if is_sample_axis(name) and size > 1 and name not in varying:
            raise ValueError(f"{owner[name]} has the axis {name}, but no --alpha or --u has it")
    return sizes


def _grids(views: Views, sizes: dict[str, int], request: Request) -> list[View]:
    """Coordinates for the point axes that have none: j / n, which a slice leaves in place."""
    given = views["x"]
    places = {
        name: (kept, size)
        for view in views["y"][:1]
        for name, kept, size in zip(view.names, view.ranges, view.array.shape, strict=True)
    }
    covered = {name for view in given for name in view.sizes}
    free = {
        name: size for name, size in sizes.items() if is_point_axis(name) and name not in covered
    }
    for name, grid in request.grids.items():
        if _is_for_sensors(name, views, sizes, request):
            continue
        if grid.size and not request.y and name not in covered:
            free[name] = grid.size
        if name not in free:
            raise ValueError(
                f"--grid names {name}, which is not an axis without coordinates; without "
                f"--y, give its size too, as in {name}=0:1:64"
            )
        if grid.size not in (None, free[name]):
            raise ValueError(
                f"--grid gives {name} {grid.size} points, but it has {free[name]}; state these "
                f"points' own ends, as in --grid {name}=START:STOP"
            )
    check_memory("the grid", 8 * sum(free.values()))
    grids = []
    for name, size in free.items():
        kept, whole = places.get(name, (range(size), size))
        if ends := request.grids.get(name):
            if size != whole and not ends.size:
                raise ValueError(
                    f"--grid {name} could span all {whole} points (cut them with --slice, not in "
                    f"the brackets) or the {size} that are kept (add :{size} to the grid)"
                )
            label, values = f"{ends.start:g} to {ends.stop:g}", np.linspace(*ends[:2], size)
        else:
            label, values = f"index / {whole}", np.arange(kept.start, kept.stop, kept.step) / whole
        known: dict[str, Any] = {} if ends else {"made_up": whole}
        titles = [view.entries.get(name, ()) for view in views["y"][:1] if not ends]
        if titles and (entries := _point_names(titles[0])):
            known["entries"] = {name: entries}
        grids.append(view_of(f"({label})", values, [name], title=name, **known))
    if not given and not grids:
        if not request.y:
            raise ValueError("without --y, the points must come from --x or --grid")
        return [view_of("(one point, at 0)", np.zeros(()), [], title="point", made_up=1)]
    return grids


def _point_names(titles: Sequence[str]) -> Sequence[str]:
    """What tells a table's columns apart as points: their words, or numbers that do not count."""
    numbers = [number for title in titles if (number := number_in(title)) is not None]
    if len(set(numbers)) < len(titles):
        return titles
    return () if (np.diff(numbers) == 1).all() else [f"{number:.12g}" for number in numbers]


def _is_for_sensors(axis: str, views: Views, sizes: dict[str, int], request: Request) -> bool:
    """Whether `--grid` names an axis that only inputs have."""
    has_it = any(axis in view.sizes for role in INPUTS for view in views[role])
    return has_it and axis not in sizes and bool(request.y or not request.grids[axis].size)


def _sensor_grids(views: Views, sizes: dict[str, int], request: Request) -> list[View]:
    grids = []
    for axis, ends in request.grids.items():
        if _is_for_sensors(axis, views, sizes, request):
            owner = next(view for role in INPUTS for view in views[role] if axis in view.sizes)
            values = np.linspace(*ends[:2], ends.size or owner.place(axis)[1])
            grids.append(view_of(f"({ends.start:g} to {ends.stop:g})", values, [axis], title=axis))
    return grids


def _sliced(
    views: Views, slices: Sequence[Axis], spared: Sequence[str] = ()
) -> tuple[Views, list[Axis]]:
    """The views, and the slices whose axis none of them has."""
    names = {name for role in views.values() for view in role for name in view.sizes}
    for name, part in slices:
        views = {
            role: [
                view if role in INPUTS and view.name in spared else view.narrowed({name: part})
                for view in views[role]
            ]
            for role in views
        }
    return views, [axis for axis in slices if axis.name not in names]
