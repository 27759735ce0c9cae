"""Convert what a solver wrote into the rows layout, a block of samples at a time."""

import math
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mno_ext.data.conversion.catalog import FILENAME, Catalog, Match, Unit
from mno_ext.data.conversion.inference import infer_axes
from mno_ext.data.conversion.parts import BLOCK_VALUES, Part
from mno_ext.data.conversion.rows import Views
from mno_ext.data.conversion.specs import CHANNEL, FILE, INPUTS, Request, Spec, parse_spec
from mno_ext.data.conversion.views import View, bind, one_hot
from mno_ext.data.formats.arrays import ReadOptions, blocks
from mno_ext.data.formats.writer import ArrayWriter, write_arrays
from mno_ext.data.layouts import real_dtype

_ROLES = ("y", "x", *INPUTS, "mask", "group")
# A column with more distinct texts than this is not offered as labels.
MAX_LABELS = 64


@dataclass
class Conversion:
    """What was written. `origins` says, for each array, what its values or columns came from."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)


def convert(
    paths: Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    request: Request,
    options: ReadOptions | None = None,
    *,
    overwrite: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Conversion:
    """Write `out`, which appears only if every value was read and found sound."""
    if Path(out).exists() and any(Path(out).samefile(path) for path in paths):
        raise ValueError(f"{out} is one of the files to convert; choose another --out")
    options = replace(options or ReadOptions(), texts=_identifiers(request))
    with closing(Catalog(paths, options)) as catalog:
        parts = _Parts(catalog, request)
        catalog.warn_of_unused(parts.units)
        plan = _Plan(parts)
        with write_arrays(out, overwrite) as writer:
            return _write(parts, plan, writer, progress)


def _identifiers(request: Request) -> frozenset[str]:
    """The columns that only name samples. As numbers, runs 1.1 and 1.10 would be one."""

    def names(*roles: str) -> set[str]:
        texts = [text for role in roles for text in getattr(request, role)]
        return {*texts, *(text.rsplit("[", 1)[0] for text in texts)}

    return frozenset(names("group") - names(*INPUTS, "x", "y", "mask"))


class _Parts:
    """The units' parts. They are made again for each pass, so that only one is in memory."""

    def __init__(self, catalog: Catalog, request: Request) -> None:
        self.catalog, self.request = catalog, request
        if not request.alpha and not request.u:
            raise ValueError("give --alpha or --u, or both; `mno inspect` proposes a command")
        specs = [
            Spec(role, text) if catalog.has(text) else parse_spec(role, text)
            for role in _ROLES
            for text in getattr(request, role)
            if (role, text) != ("group", FILE) or catalog.has(FILE)
        ]
        inputs = [spec.name for spec in specs if spec.role in INPUTS]
        if unknown := [name for name in request.labels if name not in inputs]:
            raise ValueError(f"--labels names {unknown[0]}, which is no --alpha or --u")
        names = [spec.name for spec in specs]
        lead = names[0]
        if not request.y:
            lead = max(names, key=lambda n: (not n.startswith(FILENAME), len(catalog.find(n))))
        self.units = [unit[1:] for unit in catalog.units([lead, *names])]
        for unit in self.units:
            for spec, match in zip(specs, unit, strict=True):
                self._check_readable(spec, match)
        first, last = self.units[0], self.units[-1]
        self.specs = infer_axes(
            specs,
            [match.array for match in first],
            [one is other for one, other in zip(first, last, strict=True)],
            len(self.units),
            rows=bool(request.group or request.sensors),
        )
        self._only = self._part(0, first) if len(self.units) == 1 else None
        if self._only:
            self._only.warn_of_constant_inputs()

    def _check_readable(self, spec: Spec, match: Match) -> None:
        array = match.array
        as_labels = spec.role == "group" or (
            spec.role in INPUTS and spec.name in self.request.labels
        )
        if not array.problem or (array.is_text and as_labels):
            return
        hint = ""
        if array.is_text and spec.role in INPUTS and are_words(labels := labels_of(match)):
            hint = f"; if these are labels, pass {shlex.join(['--labels', spec.name, *labels])}"
        raise ValueError(f"{match} {array.problem}{hint}")

    def __iter__(self) -> Iterator[Part]:
        for number, unit in enumerate(self.catalog.visit(self.units)):
            yield self._only or self._part(number, unit)

    def _part(self, number: int, unit: Unit) -> Part:
        views: Views = {role: [] for role in _ROLES}
        for spec, match in zip(self.specs, unit, strict=True):
            view = bind(spec, match, self.request.missing if spec.role in ("y", *INPUTS) else None)
            if FILE in view.sizes:
                view = self._entry_of_unit(view, number)
            if spec.role in INPUTS and spec.name in self.request.labels:
                view = one_hot(view, self.request.labels[spec.name])
            views[spec.role].append(view)
        return Part(views, self.request)

    def _entry_of_unit(self, view: View, number: int) -> View:
        if view.sizes[FILE] != len(self.units):
            raise ValueError(
                f"{view} has {view.sizes[FILE]} entries along {FILE}, for {len(self.units)} files"
            )
        if number == 0 and self.catalog.is_own_order({unit[0].source.path for unit in self.units}):
            raise ValueError(
                f"the entries of {view} could follow the files as they are given, or in the order "
                "of their names; give the files in the order of their names"
            )
        return view.dropping(FILE, number)


def labels_of(match: Match) -> list[str]:
    """The distinct texts of a column, if they are few."""
    labels = np.unique(match.array.read()).tolist()
    return labels if len(labels) <= MAX_LABELS and "" not in labels else []


def are_words(labels: Sequence[str]) -> bool:
    """As opposed to numbers that a few texts have spoilt."""
    numbers = sum(label.replace(".", "").replace(",", "").lstrip("-").isdigit() for label in labels)
    return 2 * numbers < len(labels)


class _Plan:
    """A first pass, for the shapes to declare. It reads no more than the coordinates."""

    def __init__(self, parts: _Parts) -> None:
        self.first = next(iter(parts))
        self.count = self.points = 0
        self.dtypes: dict[str, np.dtype] = {}
        # The points of all the samples, or None once two have differed.
        self.x: np.ndarray | None = self.first.coordinates(next(self.first.windows()))[0].copy()
        for part in parts:
            self._check_like_first(part)
            self.count += part.count
            self.points = max(self.points, part.point_count)
            for role in ("x", "y", *INPUTS):
                dtypes = [view.dtype for view in part.views[role]]
                if dtypes:
                    self.dtypes[role] = real_dtype(*dtypes, self.dtypes.get(role, dtypes[0]))
            for window in part.windows() if self.x is not None else ():
                if not _all_equal(part.coordinates(window), self.x):
                    self.x = None
                if self.x is None or not part.moves:
                    break

    def _check_like_first(self, part: Part) -> None:
        first = self.first
        for role in INPUTS:
            for view, other in zip(part.views[role], first.views[role], strict=True):
                if part.sensors(view) != first.sensors(other):
                    raise ValueError(
                        f"{view} has the sensors {_axes(part.sensors(view))}, but {other} has "
                        f"{_axes(first.sensors(other))}; an input needs the same in all samples"
                    )
        for role, what in (("x", "coordinates"), ("y", "channels")):
            if part.columns(role) != first.columns(role):
                raise ValueError(
                    f"{part.views[role][0]} has {part.columns(role)} {what}, but "
                    f"{first.views[role][0]} has {first.columns(role)}"
                )


def _all_equal(x: np.ndarray, shared: np.ndarray | None) -> bool:
    return shared is not None and x.shape[1:] == shared.shape and bool((x == shared).all())


def _axes(sizes: dict[str, int]) -> str:
    return f"[{', '.join(f'{name}={size}' for name, size in sizes.items())}]"


def _describe_input(part: Part, role: str) -> dict[str, list[int]]:
    """The input's parts if it joins several quantities, or its grid if it is one field."""
    parts = []
    for view in part.views[role]:
        sensors = part.sensors(view)
        channels = sensors.pop(CHANNEL, 1)
        parts += [math.prod(sensors.values())] * channels
    if len(parts) > 1:
        return {f"{role}_parts": parts}
    grid = [size for size in sensors.values() if size > 1]
    return {f"{role}_shape": grid} if len(grid) > 1 else {}


def _write(
    parts: _Parts, plan: _Plan, writer: ArrayWriter, progress: Callable[[int, int], None]
) -> Conversion:
    first, count, points = plan.first, plan.count, plan.points
    roles = [role for role in (*INPUTS, "x", "y") if first.views[role]]
    result, channels = Conversion(), first.columns("y")
    for role in roles:
        views = first.views[role]
        if role in INPUTS:
            shape = [count, sum(math.prod(first.sensors(view).values()) for view in views)]
            for name, sizes in _describe_input(first, role).items():
                writer.put(name, sizes)
        elif role == "x":
            shape = [count] * (plan.x is None) + [points, first.columns("x")]
        else:
            shape = [count, points] + [channels] * (channels > 1)
        writer.declare(role, shape, plan.dtypes[role])
        result.shapes[role] = tuple(shape)
        result.origins[role] = ", ".join(
            view.name + _axes(view.sizes) * bool(view.sizes) for view in views
        )
    if plan.x is not None:
        writer.append("x", plan.x)

    # Without u or a mask, y of shape (S, J, J) would fit both layouts.
    always_mask = "u" not in roles and channels == points > 1
    done = counted = 0
    for part in parts:
        padding = points - part.point_count
        for window in part.windows(points):
            x, y, mask = part.outputs(window)
            for role in set(roles) & set(INPUTS):
                writer.append(role, part.inputs(role, window))
            if plan.x is None:
                writer.append("x", _padded(np.broadcast_to(x, (len(mask), *x.shape[1:])), padding))
            if y is not None:
                writer.append("y", _padded(y if channels > 1 else y[..., 0], padding))
            if "mask" not in result.shapes and (always_mask or padding or not mask.all()):
                result.shapes["mask"] = (count, points)
                writer.declare("mask", (count, points), bool)
                for (rows,) in blocks([done], BLOCK_VALUES // points):
                    writer.append("mask", np.ones((rows.stop - rows.start, points), bool))
            if "mask" in result.shapes:
                writer.append("mask", _padded(mask, padding))
            done, counted = done + len(mask), counted + int(mask.sum())
            progress(done, count)
    if not counted:
        raise ValueError("every point is masked or missing")
    if "mask" in result.shapes:
        result.origins["mask"] = f"{counted:,} of {count * points:,} points count"
    return result


def _padded(values: np.ndarray, padding: int) -> np.ndarray:
    widths = [(0, padding * (axis == 1)) for axis in range(values.ndim)]
    filler = False if values.dtype == bool else np.nan
    return np.pad(values, widths, constant_values=filler) if padding else values
