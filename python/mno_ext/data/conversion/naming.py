"""What the arrays of a conversion are called, and the schema of what it writes."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mno_ext.data.conversion.catalog import Match
from mno_ext.data.conversion.parts import Part
from mno_ext.data.conversion.specs import (
    CHANNEL,
    COORD,
    ROW,
    SENSORS_AT,
    Request,
    Spec,
    is_point_axis,
    is_sample_axis,
)
from mno_ext.data.conversion.views import LABEL, View, view_of
from mno_ext.data.formats.arrays import Array
from mno_ext.data.formats.complex_values import part_title, split_part
from mno_ext.data.formats.dialect import ROWS, SOLUTIONS
from mno_ext.data.formats.tables import run_of
from mno_ext.schema import INPUTS, ROLES, Quantity, Schema, find_name, split_unit, stem


def short_name(name: str, array: Array) -> str:
    """`mach` for `runs/*/mach`, `Nu` for `@Nu` and `B_t` for `B_t_*`. A column keeps its title."""
    whole, part = split_part(name)
    if part and name[len(whole)] == ".":
        return part_title(short_name(whole, array), part)
    if (array.dims or ())[:2] in ((ROWS,), (ROWS, SOLUTIONS)):
        return name
    *groups, last = [name] if array.entries else re.split("[/@]", name)
    if last.isdigit() and groups:  # an entry of a list
        last = f"{groups[-1]}/{last}"
    return re.sub(r"[-_. ]*(\[\*\]|\*)", "", last).lstrip("-_. ").removesuffix("/")


def titles(specs: Sequence[Spec], matches: Sequence[Match]) -> list[str]:
    """For each spec, the shortest name that no other of its role has."""
    choices = []
    for spec, match in zip(specs, matches, strict=True):
        short = short_name(spec.name, match.array) or spec.role
        if spec.name.endswith("@header"):
            short = spec.axis_names[0] if spec.axis_names else short
        axes = zip(spec.axes or (), match.array.shape, strict=False)
        picked = ",".join(str(axis) for axis, size in axes if isinstance(axis, int) and size > 1)
        entry = f"{short}[{picked}]" if picked else short
        choices.append((entry if spec.role in INPUTS else short, spec.name, entry, str(spec)))
    counts = Counter(
        (spec.role, level, name)
        for spec, names in zip(specs, choices, strict=True)
        for level, name in enumerate(names)
    )
    found = []
    for spec, names in zip(specs, choices, strict=True):
        unique = [name for level, name in enumerate(names) if counts[spec.role, level, name] == 1]
        if not unique:
            raise ValueError(f"--{spec.role} names {spec} twice")
        found.append(unique[0])
    return found


def annotated(view: View, title: str, arrays: Mapping[str, Array]) -> tuple[View, list[View]]:
    """The view with all that its file says of it, and the positions that the file gives its axes:
    netCDF's coordinate of a dimension, or the numbers in the titles of a table's columns."""
    array, entries, positions = view.array, {}, []
    for position, (axis, size) in enumerate(zip(view.names, array.shape, strict=True)):
        if axis is None or is_sample_axis(axis) or axis == ROW:
            continue
        is_columns = bool(array.entries) and position == 1
        name = _header(view) if is_columns else array.dims[position] if array.dims else ""
        index = arrays.get(name) if name != view.name else None
        if index is not None and (index.shape != (size,) or (index.problem and not index.is_text)):
            index = None
        if is_columns:
            entries[axis] = list(array.entries or ())
        elif index is not None and index.is_text and len(set(texts := index.read())) == size:
            entries[axis] = list(map(str, texts))
        elif axis in (CHANNEL, COORD) and size > 1 and axis in view.sizes:
            entries[axis] = [f"{split_unit(title)[0]}[{number}]" for number in range(size)]
        if index is not None and not index.is_text and is_point_axis(axis):
            at = index.read().astype(float)
            only_counts = (at == at.round()).all() and (is_columns or (np.diff(at) == 1).all())
            if not only_counts:
                called = axis if is_columns else name
                positions.append(view_of(name, at, [axis], title=called, unit=index.unit))
    return replace(view, title=title, unit=array.unit, entries=entries), positions


def _header(view: View) -> str:
    """The name of the numbers in its columns' titles."""
    return f"{split_part(view.name)[0]}@header"


def quantities(part: Part, role: str, units: Mapping[str, str | None]) -> list[list[Quantity]]:
    """Those of each view of a role. `units` has the unit of each column of a table."""
    return [
        [
            named
            for whole in (_input(part, view) if role in INPUTS else [_columns(view, role)])
            for each in _split(whole, view, units)
            for named in _as_asked(each, view, part)
        ]
        for view in part.views[role]
    ]


def check_names(schema: Schema, views: Sequence[View], request: Request) -> None:
    """Refuse a `--rename` or a `--unit` that changed nothing."""
    known = {stem(text) for view in views for text in (view.name, view.title)}
    known |= {stem(name) for view in views for names in view.entries.values() for name in names}
    known |= {stem(str(quantity)) for role in ROLES for quantity in schema[role]}
    for option, names in (("--rename", request.rename), ("--unit", request.units)):
        if unknown := [name for name in names if stem(name) not in known]:
            raise ValueError(f"{option} names {unknown[0]}, which is none of the quantities")


def _columns(view: View, role: str) -> Quantity:
    """The coordinates or the channels that one array gives."""
    axis = COORD if role == "x" else CHANNEL
    size, entries = view.sizes.get(axis, 1), view.kept_entries(axis)
    if size > 1:
        plain = entries == Quantity(split_unit(view.title)[0], shape=size).columns()
        return Quantity(view.title, view.unit, shape=size, entries=() if plain else entries)
    along = [name for name in view.sizes if is_point_axis(name)] if role == "x" else []
    return Quantity(
        entries[0] if entries else view.title,
        view.unit,
        axes=along if len(along) == 1 else (),
        entries=view.entries.get(along[0], ()) if view.made_up and along else (),
        made_up=view.made_up,
    )


def _input(part: Part, view: View) -> list[Quantity]:
    """One quantity, or one for each of its channels."""
    axes = part.sensors(view)
    if LABEL in axes and len(axes) == 1:
        return [Quantity(view.title, labels=view.entries[LABEL])]
    names = view.kept_entries(CHANNEL) if axes.pop(CHANNEL, 0) else []
    axes = {axis: size for axis, size in axes.items() if size > 1 or axis in view.entries}
    entries = [view.kept_entries(axis) for axis in axes]
    if LABEL in axes:  # labels at several sensors, whose order is then part of each column's name
        places = range(math.prod(axes.values()) // axes[LABEL])
        entries = [[f"{view.title}[{k}]={label}" for k in places for label in entries[-1]]]
    if math.prod(axes.values()) == 1:
        alone = entries[0][0] if entries and entries[0] else view.title
        return [Quantity(name, view.unit) for name in names or [alone]]
    sensors, units, moving = _positions(part, view, list(axes))
    is_field = len(axes) > 1 or any(axis in part.points for axis in axes)
    return [
        Quantity(
            name,
            view.unit,
            shape=tuple(axes.values()),
            axes=list(axes),
            entries=entries[0] if len(entries) == 1 and not names else (),
            sensors=sensors,
            sensor_units=units,
            moving=moving,
            is_field=is_field or None,
        )
        for name in names or [view.title]
    ]


def _split(quantity: Quantity, view: View, units: Mapping[str, str | None]) -> list[Quantity]:
    """Columns with words for titles, as `p_*` finds in `p_nu` and `p_rate`, are separate."""
    entries = quantity.entries
    is_run = entries and len({run_of(entry) for entry in entries}) == 1 and run_of(entries[0])
    if not entries or is_run or quantity.is_field or quantity.made_up:
        return [quantity]
    return [Quantity(entry, units.get(entry, view.unit)) for entry in entries]


def _as_asked(quantity: Quantity, view: View, part: Part) -> list[Quantity]:
    """With the user's `--rename` and `--unit`."""
    request, respelt = part.request, part.again.respelt
    old = [str(quantity), *([view.name] * (quantity.name == view.title))]
    name = _chosen(request.rename, old) or str(quantity)
    if name == quantity.name and (whole := _chosen(request.rename, [view.title, view.name])):
        name = name.replace(split_unit(view.title)[0], whole, 1)  # one of its channels
    if quantity.size > 1 and "," in name and name != quantity.name:
        if len(names := name.split(",")) != quantity.size:
            raise ValueError(
                f"--rename gives {len(names)} names to {quantity.size} columns of {view}"
            )
        own = [Quantity(each, quantity.unit) for each in names]
    else:
        own = [replace(quantity, name=name)]
    if respelt is not None and quantity.unit not in (None, *respelt):
        return own
    return [
        replace(each, unit=_chosen(request.units, [str(each), *old, view.title]) or each.unit)
        for each in own
    ]


def _chosen(choices: Mapping[str, str], names: Sequence[str]) -> str | None:
    """The choice for the first name that has one. `T (inlet)` is not one for `T (outlet)`."""
    for name in names:
        unit = split_unit(name)[1]
        keys = [key for key in choices if not unit or split_unit(key)[1] in (None, unit)]
        if key := find_name(name, keys):
            return choices[key]
    return None


def _positions(
    part: Part, view: View, axes: list[str]
) -> tuple[dict[str, np.ndarray], dict[str, str], bool]:
    """The coordinates of an input's sensors with their units, and whether they move instead."""
    sensors, units, placed = {}, dict[str, str](), set[str]()
    for coordinate, names in sensor_coordinates(part, view, axes, placed):
        values = _fixed(part, coordinate, axes)
        if values is None:
            return {}, {}, True
        for (name, unit), at in zip(names, np.moveaxis(values, -1, 0), strict=True):
            if np.ptp(at) > 0 and np.isfinite(at).all():
                sensors[name] = at
                units |= {name: unit} if unit else {}
                placed.update(coordinate.sizes.keys() & set(axes))
    return sensors, units, False


def sensor_coordinates(
    part: Part, view: View, axes: list[str], placed: set[str] | None = None
) -> Iterator[tuple[View, list[tuple[str, str | None]]]]:
    """The coordinates along an input's axes, each with its columns' names and units.

    An axis takes them from the first source that has any, or that the caller notes in `placed`.
    """
    header = [each for each in part.stated if each.name == _header(view)]
    dimensions = [each for each in part.stated if each.name in (view.array.dims or ())]
    offered = set[str]()
    for source in (part.views[SENSORS_AT], header, part.views["x"], dimensions):
        taken = set(offered if placed is None else placed)
        for coordinate in source:
            along = [axis for axis in axes if axis in coordinate.sizes]
            fitted = None if coordinate.made_up else _at_sensors(coordinate, view, along)
            if along and not taken & set(along) and fitted is not None:
                offered.update(along)
                quantities = _as_asked(_columns(coordinate, "x"), coordinate, part)
                yield fitted, [(name, each.unit) for each in quantities for name in each.columns()]


def _at_sensors(coordinate: View, view: View, axes: Sequence[str]) -> View | None:
    """The coordinate at the entries that the input keeps, if the two have the same axes."""
    ranges = list(coordinate.ranges)
    for axis in axes:
        (kept, whole), (own, size) = view.place(axis), coordinate.place(axis)
        is_spare = len(own) == len(kept) and size != whole
        if size != whole and not is_spare and not (size == whole + 1 and own.start == 0):
            return None
        ranges[coordinate.names.index(axis)] = own if is_spare else kept
    return replace(coordinate, ranges=tuple(ranges))


def _fixed(part: Part, coordinate: View, axes: list[str]) -> np.ndarray | None:
    """Its values (*axes, columns) if they are the same for all samples, or else None.

    They are NaN if they also depend on an axis of points that the input lacks.
    """
    samples = list(part.samples)
    others = [axis for axis in coordinate.sizes if axis not in (*samples, *axes, COORD)]
    first = None
    for window in part.windows():
        values = coordinate.read([*samples, *others, *axes, COORD], window).astype(float)
        lines = math.prod(coordinate.sizes[axis] for axis in others)
        values = values.reshape(-1, lines, *values.shape[-len(axes) - 1 :])
        first = values[0] if first is None else first
        if not np.array_equal(values, np.broadcast_to(first, values.shape), equal_nan=True):
            return None
        if not set(samples) & set(coordinate.sizes):
            break
    assert first is not None
    return np.where((first == first[0]).all(0), first[0], np.nan)
