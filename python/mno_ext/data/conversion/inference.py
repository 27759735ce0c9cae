"""Tell the axes of arrays that were named without them, if their shapes allow only one reading."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mno_ext.data.conversion.specs import (
    CHANNEL,
    COORD,
    FILE,
    INPUTS,
    ROW,
    Axis,
    Spec,
    is_point_axis,
    is_sample_axis,
    quoted,
)
from mno_ext.data.formats.arrays import Array
from mno_ext.data.formats.tables import ROWS

# An axis up to this size may list channels, or a point's coordinates.
MAX_COLUMNS = 8
MAX_AXES = 7
_MAX_SHOWN = 6
_POINT_NAMES = "ijklmno"
# PDEBench writes one time more than it has snapshots.
_ONE_SPARE = "t-coordinate"

Names = tuple[str | None, ...]  # for each axis of an array; None where it has size one


@dataclass(frozen=True)
class Frame:
    """The first output array, with a name for each of its axes."""

    shape: tuple[int, ...]
    dims: tuple[str, ...] | None
    names: Names

    @property
    def samples(self) -> list[str]:
        return [name for name in self.names if name and (is_sample_axis(name) or name == ROW)]

    @property
    def points(self) -> list[str]:
        return [name for name in self.names if name and is_point_axis(name)]

    def partners(self, array: Array, axis: int, spare: bool = False) -> list[str]:
        """The names of the axes that this one of another array could be."""
        size = array.shape[axis]
        fits = [k for k, name in enumerate(self.names) if name and self.shape[k] == size]
        if spare and not fits:
            fits = [k for k, name in enumerate(self.names) if name and self.shape[k] == size - 1]
        if array.dims and self.dims:
            same = [k for k in fits if self.dims[k] == array.dims[axis]]
            fits = same if same or ROWS not in (*array.dims, *self.dims) else fits
        return [self.names[k] or "" for k in fits]


def frame_of(y: Array, samples: Sequence[int], channel: int | None, rows: bool = False) -> Frame:
    spare = iter(_POINT_NAMES)
    names: list[str | None] = []
    for axis, size in enumerate(y.shape):
        if axis in samples:
            names.append(ROW if rows else f"sample{axis}")
        elif size == 1 or axis == channel:
            names.append(None if size == 1 else CHANNEL)
        else:
            dim = _dimension(y, axis)
            names.append(dim if dim and dim not in names else next(spare))
    return Frame(y.shape, y.dims, tuple(names))


def _dimension(array: Array, axis: int) -> str | None:
    """netCDF's name for an axis, if it can serve."""
    named = array.dims and ROWS not in array.dims and _is_free_name(array.dims[axis])
    return array.dims[axis] if named and array.dims else None


def _is_free_name(name: str) -> bool:
    """Whether a point axis may take this name."""
    valid = re.fullmatch(r"[^\W\d]\w*", name) and name not in (ROW, *_POINT_NAMES)
    return bool(valid) and is_point_axis(name)


def placements(spec: Spec, array: Array, frame: Frame, files: int = 0) -> list[Spec]:
    """The ways to name an array's axes. `files` counts the units, if they all share this array."""
    if len(array.shape) > MAX_AXES:
        return []
    is_input, spare = spec.role in (*INPUTS, "group"), spec.name == _ONE_SPARE
    choices: list[list[str | None]] = []
    for axis, size in enumerate(array.shape):
        found = frame.partners(array, axis, spare)
        if is_input:
            found = [name for name in found if name in frame.samples] + [FILE] * (size == files)
            found.append("")
        elif spec.role != "y":
            found = [name for name in found if name != CHANNEL]
            found += [COORD] * (spec.role == "x" and size <= MAX_COLUMNS)
        elif CHANNEL not in found and size <= MAX_COLUMNS:
            found.append(CHANNEL)
        choices.append([None] if size == 1 else [*found])
    options = [names for names in itertools.product(*choices) if _valid(spec.role, names, frame)]
    if spec.role == "x":  # (J, 2) is a list of points, even where y has an axis of size 2
        options = [n for n in options if COORD in n and array.shape[n.index(COORD)] <= 3] or options
    if is_input and options:
        taken = {names: sum(map(bool, names)) for names in options}
        best = max(taken.values())
        if spec.role == "alpha" and best > 1:  # (A, m) rather than (A, I), unless that is all
            best = 1 if len(array.shape) == 2 else best
        options = [names for names in options if taken[names] == best]
    options = [names for names in options if _in_order(names, frame)] or options
    return [replace(spec, axes=_axes(names, array, frame, spec.role)) for names in options]


def _valid(role: str, names: Names, frame: Frame) -> bool:
    used = [name for name in names if name]
    if len(set(used)) < len(used):
        return False
    if role == "y":
        return set(used) - {CHANNEL} == {name for name in frame.names if name} - {CHANNEL}
    if role == "u" and len(frame.samples) > 1:
        return "" in names  # a function keeps an axis of sensors
    return role in (*INPUTS, "group") or bool(set(used) & set(frame.points))


def _in_order(names: Names, frame: Frame) -> bool:
    positions = [frame.names.index(name) for name in names if name and name in frame.names]
    return positions == sorted(positions)


def _axes(names: Names, array: Array, frame: Frame, role: str) -> tuple[Axis | int, ...]:
    """Sensors take the name of a point axis of their size, so that a stride thins both."""
    axes: list[Axis | int] = []
    taken = set(names)
    for axis, name in enumerate(names):
        if name == "":
            own = [n for n in frame.partners(array, axis) if n in frame.points] * (role == "u")
            own += filter(None, [_dimension(array, axis)])
            stem = "sensor" if role == "u" else "parameter"
            spare = (stem + (str(k) if k > 1 else "") for k in itertools.count(1))
            name = next(n for n in itertools.chain(own, spare) if n not in taken)
            taken.add(name)
        is_long = name in frame.points and frame.shape[frame.names.index(name)] < array.shape[axis]
        axes.append(0 if name is None else Axis(name, slice(None, -1 if is_long else None)))
    if sum(size == 1 for size in array.shape) == len(axes) - 1 or not any(axes):
        axes = [axis for axis in axes if isinstance(axis, Axis)]  # a vector, or a scalar
    return tuple(axes)


def with_plain_names(specs: Sequence[Spec], frame: Frame) -> list[Spec]:
    """Call the sample axes sample, or task and input; and a point axis after its coordinate."""
    renamed: dict[str, str] = {}
    of_alpha = {name for spec in specs if spec.role == "alpha" for name in spec.axis_names}
    for name in frame.samples if ROW not in frame.names else ():
        stem = "sample" if len(frame.samples) == 1 else "task" if name in of_alpha else "input"
        count = sum(other.startswith(stem) for other in renamed.values())
        renamed[name] = stem + (str(count + 1) if count else "")
    taken = {name for spec in specs for name in spec.axis_names}
    for name in (name for name in frame.points if name in _POINT_NAMES):
        owners = [spec for spec in specs if spec.role == "x" and name in spec.axis_names]
        better = re.split("[/@]", owners[0].name)[-1].removesuffix("-coordinate") if owners else ""
        if len(owners) != 1 or owners[0].axis_names != [name] or not _is_free_name(better):
            better = "point" if len(frame.points) == 1 else name
        if better not in taken:
            renamed[name] = better
            taken.add(better)

    def rename(axis: Axis | int) -> Axis | int:
        return (
            Axis(renamed.get(axis.name, axis.name), axis.part) if isinstance(axis, Axis) else axis
        )

    return [replace(spec, axes=tuple(map(rename, spec.axes or ()))) for spec in specs]


def infer_axes(
    specs: Sequence[Spec], arrays: Sequence[Array], shared: Sequence[bool], units: int, rows: bool
) -> list[Spec]:
    """Give every spec its axes. `shared` marks the arrays that all units have in common."""
    specs = [
        replace(spec, axes=())
        if spec.axes is None and array.size == 1 and spec.role != "y"
        else spec
        for spec, array in zip(specs, arrays, strict=True)
    ]
    bare = [spec for spec in specs if spec.axes is None]
    if not bare:
        return specs
    shapes = ", ".join(f"{s.name} {a.shape}" for s, a in zip(specs, arrays, strict=True))
    example = "name the axes, as in --y 'NAME[sample,t,x]', or start from `mno inspect`"
    lead = specs[0]
    if lead.role != "y" or (lead.axes is None and any(spec.axes for spec in specs)):
        raise ValueError(f"{bare[0].name} needs its axes here; {example}")
    frames = [_given_frame(lead, arrays[0])] if lead.axes else _frames(arrays[0], units, rows)
    files = [units * (common and units > 1) for common in shared]
    readings = (
        reading if lead.axes else with_plain_names(reading, frame)
        for frame in frames
        for reading in _readings(specs, arrays, files, frame, units)
    )
    found = list(itertools.islice(readings, _MAX_SHOWN))
    if not found:
        raise ValueError(f"the shapes fit no reading: {shapes}; {example}")
    if len(found) > 1:
        raise ValueError(
            f"the shapes allow more than one reading: {shapes}. Name the axes as in one of\n"
            + "\n".join(f"  {quoted(reading)}" for reading in found)
        )
    return found[0]


def _given_frame(spec: Spec, y: Array) -> Frame:
    axes = list(spec.axes or ())
    if len(axes) != len(y.shape):
        if len(axes) != sum(size != 1 for size in y.shape):
            raise ValueError(f"{spec.name} has shape {y.shape}, but {spec} names {len(axes)} axes")
        axes = [0 if size == 1 else axes.pop(0) for size in y.shape]
    if any(isinstance(axis, Axis) and axis.part != slice(None) for axis in axes):
        raise ValueError(f"{spec} is sliced, so the other arrays need their axes too")
    return Frame(y.shape, y.dims, tuple(a.name if isinstance(a, Axis) else None for a in axes))


def _frames(y: Array, units: int, rows: bool) -> Iterator[Frame]:
    axes = [axis for axis, size in enumerate(y.shape) if size > 1]
    if len(y.shape) > MAX_AXES:
        return
    for channel in [None, *(axis for axis in axes if y.shape[axis] <= MAX_COLUMNS)]:
        free = [axis for axis in axes if axis != channel]
        if len(free) == 1 or (rows and free):
            yield frame_of(y, free[:1], channel, rows=True)
        for count in range(units == 1, 4) if not rows else ():
            if count < max(2, len(free)):
                for samples in itertools.combinations(free, count):
                    yield frame_of(y, samples, channel)


def _readings(
    specs: Sequence[Spec], arrays: Sequence[Array], files: Sequence[int], frame: Frame, units: int
) -> Iterator[list[Spec]]:
    options = [
        placements(spec, array, frame, count) if spec.axes is None else [spec]
        for spec, array, count in zip(specs, arrays, files, strict=True)
    ]
    if specs[0].axes is None:
        options[0] = [replace(specs[0], axes=_axes(frame.names, arrays[0], frame, "y"))]
    for reading in itertools.islice(itertools.product(*options), 10_000):
        inputs = [set(spec.axis_names) for spec in reading if spec.role in INPUTS and spec.axes]
        points = [set(spec.axis_names) for spec in reading if spec.role == "x"]
        samples = set(frame.samples)
        if units == 1 and not all(axes & samples for axes in inputs):
            continue
        if specs[0].axes is None:
            varying = set().union(*inputs)
            if not samples <= varying | {ROW} or (ROW in samples and not points):
                continue
            if ROW in samples and ROW not in varying and not any(s.role == "group" for s in specs):
                continue  # the same as points without a sample axis
            if len(samples) > 1 and all(samples <= axes for axes in inputs):
                continue
            if points and not set(frame.points) <= set().union(*points):
                continue
        yield list(reading)
