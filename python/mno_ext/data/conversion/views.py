"""An array with named axes, sliced but not yet read."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mno_ext.data.conversion.catalog import Match
from mno_ext.data.conversion.specs import Axis, Spec, is_sample_axis
from mno_ext.data.formats.arrays import Array, check_memory, in_memory
from mno_ext.data.layouts import real_dtype

LABEL = "label"  # the axis of a column of labels, once each has its indicator
Window = Mapping[str, slice]  # part of some axes, and all of the others


DROPPING = "; --bad-runs drop leaves out the whole run"


class FailedRun(ValueError):
    """A run has NaN or infinity. The message ends with `DROPPING`."""


@dataclass(frozen=True)
class View:
    """`names` and `ranges` have an entry for each axis of the array; None marks a picked entry."""

    name: str
    where: str
    array: Array
    names: tuple[str | None, ...]
    ranges: tuple[range, ...]
    missing: float | None = None  # a value that is read as NaN
    title: str = ""  # the name of its quantity
    unit: str | None = None
    # For some axes, the name of each entry, counted before any slice.
    entries: Mapping[str, Sequence[str]] = field(default_factory=dict)
    made_up: int | None = None  # for coordinates j / n, that n

    def __str__(self) -> str:
        return f"{self.where}{self.name}"

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {name: len(part) for name, part in zip(self.names, self.ranges, strict=True) if name}

    @cached_property
    def dtype(self) -> np.dtype:
        return self.array.dtype if self.array.is_text else real_dtype(self.array.dtype)

    def place(self, axis: str) -> tuple[range, int]:
        """The entries that are kept along an axis, and how many the array has."""
        position = self.names.index(axis)
        return self.ranges[position], self.array.shape[position]

    def kept_entries(self, axis: str) -> list[str]:
        names = self.entries.get(axis)
        return [names[index] for index in self.place(axis)[0]] if names else []

    def holding(self, values: np.ndarray, axes: Sequence[str]) -> "View":
        """The same quantity with other values, which were read from this view."""
        entries = {axis: self.kept_entries(axis) for axis in self.entries if axis in axes}
        known = {"title": self.title, "unit": self.unit, "made_up": self.made_up}
        return view_of(self.name, values, axes, self.where, entries=entries, **known)

    def narrowed(self, window: Window) -> "View":
        if not window and all(self.ranges):
            return self
        parts = (window.get(name or "", slice(None)) for name in self.names)
        ranges = tuple(whole[part] for whole, part in zip(self.ranges, parts, strict=True))
        for name, whole, part in zip(self.names, self.ranges, ranges, strict=True):
            if not part:
                raise ValueError(f"{self}: the slice leaves none of {len(whole)} along {name}")
        return replace(self, ranges=ranges)

    def dropping(self, name: str, entry: int) -> "View":
        names = tuple(None if other == name else other for other in self.names)
        return replace(self.narrowed({name: slice(entry, entry + 1)}), names=names)

    def span(self, without: Sequence[str]) -> int:
        """How many values a read passes over for one entry of the given axes."""
        axes = zip(self.names, self.ranges, strict=True)
        return math.prod(part[-1] - part[0] + 1 for name, part in axes if name not in without)

    def read(self, order: Sequence[str], window: Window | None = None) -> np.ndarray:
        """Values with these axes, of size one along those that the view lacks."""
        view = self.narrowed(window or {})
        sizes = view.sizes
        check_memory(str(self), 8 * math.prod(sizes.values()))
        values = self.array.read(tuple(slice(r.start, r[-1] + 1, r.step) for r in view.ranges))
        values = values.reshape(list(sizes.values())).astype(self.dtype, copy=False)
        if self.missing is not None and not self.array.is_text:
            values = np.where(values == self.missing, np.nan, values).astype(self.dtype, copy=False)
        values = values.transpose([list(sizes).index(name) for name in order if name in sizes])
        return values.reshape([sizes.get(name, 1) for name in order])

    def check_finite(
        self,
        values: np.ndarray,
        order: Sequence[str],
        window: Window,
        counted: np.ndarray | None,
        remedy: str,
        may_drop: bool,
    ) -> None:
        """Name the first NaN or infinity of what `read` gave, by its place in the user's array."""
        good = np.isfinite(values)
        if good.all() or not (bad := ~good if counted is None else ~good & counted).any():
            return
        place = np.unravel_index(bad.argmax(), bad.shape)
        at, ranges = dict(zip(order, place, strict=True)), self.narrowed(window).ranges
        index = [
            part[at[name] if name else 0] for name, part in zip(self.names, ranges, strict=True)
        ]
        infinite = np.isinf(np.broadcast_to(values, bad.shape)[place])
        problem = "infinite" if infinite else f"missing; {remedy}"
        message = f"{self}{index} is {problem}"
        raise FailedRun(message + DROPPING) if may_drop else ValueError(message)


def view_of(
    name: str, values: np.ndarray, axes: Sequence[str], where: str = "", **known: Any
) -> View:
    ranges = tuple(map(range, values.shape))
    return View(name, where, in_memory(values), tuple(axes), ranges, **known)


def bind(spec: Spec, match: Match, missing: float | None = None) -> View:
    """Axes of size one may be left out of the spec, as those of MATLAB's vectors."""
    match = replace(match, array=_with_lone_sample(match.array, spec))
    shape, axes = match.array.shape, list(spec.axes or ())
    if len(axes) != len(shape) and len(axes) == sum(size != 1 for size in shape):
        axes = [0 if size == 1 else axes.pop(0) for size in shape]
    if len(axes) != len(shape):
        raise ValueError(f"{match} has shape {shape}, but {spec} names {len(axes)} axes")
    ranges = []
    for axis, size in zip(axes, shape, strict=True):
        if isinstance(axis, int) and not -size <= axis < size:
            raise ValueError(f"{match} has shape {shape}, so {spec} picks no entry with {axis}")
        ranges.append(
            range(size) if isinstance(axis, Axis) else range(axis % size, axis % size + 1)
        )
    names = tuple(axis.name if isinstance(axis, Axis) else None for axis in axes)
    view = View(match.name, f"{match.source.path}: ", match.array, names, tuple(ranges), missing)
    return view.narrowed({axis.name: axis.part for axis in axes if isinstance(axis, Axis)})


def _with_lone_sample(array: Array, spec: Spec) -> Array:
    """A file with one sample may lack that axis, or have others of size one in its place."""
    axes, sizes = spec.axes or (), [size for size in array.shape if size != 1]
    is_sample = [isinstance(axis, Axis) and is_sample_axis(axis.name) for axis in axes]
    if len(axes) in (len(array.shape), len(sizes)) or len(axes) - sum(is_sample) != len(sizes):
        return array
    shape = tuple(1 if lone else sizes.pop(0) for lone in is_sample)
    return replace(array, shape=shape, dims=None, fetch=lambda at: array.read().reshape(shape)[at])


def one_hot(view: View, labels: Sequence[str]) -> View:
    """A column of labels as one indicator for each, in the given order."""
    values = view.read(list(view.sizes))
    try:
        known = np.array(labels, None if view.array.is_text else view.dtype)
    except ValueError:  # a column of numbers, although some labels are words
        known = np.array([_number(label) for label in labels], view.dtype)
    hot = values[..., None] == known
    if (wrong := hot.sum(-1) != 1).any():
        value = values[wrong].flat[0].item()
        raise ValueError(
            f"{view} holds {value!r}, which is not exactly one of its labels {', '.join(labels)}"
        )
    hot_view = view.holding(hot, [*view.sizes, LABEL])
    return replace(hot_view, entries={**hot_view.entries, LABEL: labels})


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
