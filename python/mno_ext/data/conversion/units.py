"""From a request and the files' arrays to parts: one for each file, or match of a wildcard."""

import itertools
import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mno_ext.data.conversion import joins, meshes, naming
from mno_ext.data.conversion.catalog import FILENAME, KEPT_BYTES, Catalog, Match, Unit
from mno_ext.data.conversion.inference import infer_axes
from mno_ext.data.conversion.parts import Part
from mno_ext.data.conversion.rows import Views
from mno_ext.data.conversion.specs import (
    ARRAY_ROLES,
    CHANNEL,
    COORD,
    FILE,
    ROW,
    SENSORS_AT,
    Axis,
    Request,
    Rereading,
    Spec,
    parse_spec,
)
from mno_ext.data.conversion.unflattening import unflattened
from mno_ext.data.conversion.views import View, bind, one_hot
from mno_ext.data.formats.complex_values import PARTS, part_title
from mno_ext.data.formats.meshes import MESH, TIMES, mesh_of
from mno_ext.schema import INPUTS, ROLES, Quantity, Schema, split_unit

# A column with more distinct texts than this is not read as labels unless they are listed.
MAX_LABELS = 64
# Up to this many coordinates are compared with the last part's, to spare describing them again.
COMPARED_POSITIONS = 1 << 16


def text_columns(request: Request) -> frozenset[str]:
    """The columns that only name things. As numbers, runs 1.1 and 1.10 would be one."""

    def names(*roles: str) -> set[str]:
        texts = [text for role in roles for text in getattr(request, role)]
        return {*texts, *(text.rsplit("[", 1)[0] for text in texts)}

    unlisted = {name for name, labels in request.labels.items() if not labels}
    keys = {request.key} if request.key else set()
    return frozenset((names("group") | keys) - names(*INPUTS, "x", "y", "mask") | unlisted)


def coordinate_columns(request: Request) -> frozenset[str]:
    return frozenset({*request.x, *(text.rsplit("[", 1)[0] for text in request.x)})


class Parts:
    """The parts with their schemas. Large ones are made again for each pass, to bound the memory.

    `request` is the one that was given, with every axis and label written out. `gives` has the
    quantities that came from each array, under its role and its text in the request.
    """

    def __init__(self, catalog: Catalog, request: Request, again: Rereading | None = None) -> None:
        self.catalog, self.request, self.again = catalog, request, again or Rereading()
        has_meshes = any(source.format == MESH for source in catalog.arrays)
        if not (request.alpha or request.u or has_meshes):
            raise ValueError("give --alpha or --u, or both; `mno inspect` lists the arrays")
        specs = [
            Spec(role, text) if catalog.has(text) else parse_spec(role, text)
            for role in ARRAY_ROLES
            for text in getattr(request, role)
            if (role, text) != ("group", FILE) or catalog.has(FILE)
        ]
        specs = [replace(spec, name=catalog.resolve(spec.name) or spec.name) for spec in specs]
        self.constant = self.again.constant
        if again is None:
            specs, self.constant = meshes.completed(catalog, specs)
        specs, request = _with_real_arrays(specs, catalog, request)
        labels = {catalog.resolve(name) or name: each for name, each in request.labels.items()}
        self.request = request = replace(request, labels=labels)
        if bare := [spec for spec in specs if spec.role == SENSORS_AT and not spec.axes]:
            raise ValueError(f"--sensors-at needs the input's axis, as in '{bare[0].name}[sensor]'")
        inputs = [spec.name for spec in specs if spec.role in INPUTS]
        if unknown := [name for name in request.labels if name not in inputs]:
            raise ValueError(f"--labels names {unknown[0]}, which is no --alpha or --u")
        specs = self._pair(specs, is_first=again is None)
        for unit in self.units:
            for spec, match in zip(specs, unit, strict=True):
                self._check_readable(spec, match)
        first, last = self.units[0], self.units[-1]
        self.specs = infer_axes(
            specs,
            [match.array for match in first],
            [one is other for one, other in zip(first, last, strict=True)],
            len(self.units),
            rows=bool(self.request.group or request.sensors),
        )
        joins.check_row_counts(specs, self.specs, self.units)
        if request.key:
            joins.check_single_rows(catalog, request.key, self.specs, first)
        else:
            joins.check_order(catalog, self.specs, self.units)
        self.titles = naming.titles(self.specs, first)
        self.request = self._written_out()
        self.dims: dict[str, Sequence[str]] = {
            s.name: m.array.dims for s, m in zip(self.specs, first, strict=True) if m.array.dims
        }
        self.dims |= self.again.dims
        self._kept: dict[int, tuple[Part, Schema]] = {}
        self._room = KEPT_BYTES
        self._described: dict[str, tuple[object, list[list[Quantity]]]] = {}
        self.gives: dict[str, list[str]] = {}
        self._first = self._part(0, first)
        if len(self.units) == 1:
            self._first[0].warn_of_constant_inputs()

    def _pair(self, specs: list[Spec], is_first: bool) -> list[Spec]:
        """Find the units, each with the array that leads it."""
        catalog, request, key = self.catalog, self.request, self.request.key
        names = [spec.name for spec in specs if spec.name != key] or [specs[0].name]
        lead = names[0]
        if key or not request.y:
            lead = max(names, key=lambda n: (not n.startswith(FILENAME), len(catalog.find(n))))
        if key and not request.group and joins.is_tall(catalog, key, specs):
            self.request = replace(request, group=[key])
            specs = [*specs, Spec("group", key, (Axis(ROW),) if specs[0].axes else None)]
        found = catalog.units([lead, *(spec.name for spec in specs)], key)
        self.leads, units = [unit[0] for unit in found], [unit[1:] for unit in found]
        if key:
            specs, units = joins.join(catalog, key, specs, units, is_first)
        self.units = [list(map(unflattened, specs, unit)) for unit in units]
        return specs

    def _written_out(self) -> Request:
        texts: dict[str, Any] = {role: [] for role in ARRAY_ROLES}
        labels = dict(self.request.labels)
        for position, spec in enumerate(self.specs):
            texts[spec.role].append(str(spec))
            if spec.role in INPUTS and not labels.get(spec.name, True):
                matches = [unit[position] for unit in self.catalog.visit(self.units)]
                labels[spec.name] = _labels(matches)
        texts["group"] += [FILE] * (len(self.request.group) - len(texts["group"]))
        return replace(self.request, **texts, labels=labels)

    def _check_readable(self, spec: Spec, match: Match) -> None:
        array = match.array
        is_input = spec.role in INPUTS
        as_labels = spec.role == "group" or (is_input and spec.name in self.request.labels)
        if (
            not array.problem
            or (spec.role == "y" and self.again.is_query)
            or (array.is_text and as_labels)
        ):
            return
        hint = ""
        if array.is_text and is_input and _are_words(np.unique(array.read()).tolist()):
            hint = f"; if these are labels, pass {shlex.join(['--labels', spec.name])}"
        raise ValueError(f"{match} {array.problem}{hint}")

    def check_names(self) -> None:
        part, schema = self._first
        naming.check_names(schema, [v for role in part.views.values() for v in role], self.request)

    def __iter__(self) -> Iterator[tuple[Part, Schema]]:
        return map(self.__getitem__, range(len(self.units)))

    def __getitem__(self, number: int) -> tuple[Part, Schema]:
        (unit,) = self.catalog.visit([self.units[number]])
        if number == 0 or number in self._kept:
            return self._kept.get(number, self._first)
        found, self._room = self._part(number, unit), self._room - sum(m.array.nbytes for m in unit)
        if self._room > 0:
            self._kept[number] = found
        return found

    def _part(self, number: int, unit: Unit) -> tuple[Part, Schema]:
        views: Views = {role: [] for role in ARRAY_ROLES}
        with_gaps = INPUTS if self.again.is_query else ("y", *INPUTS)
        units, stated = dict[str, str | None](), []
        for spec, match, title in zip(self.specs, unit, self.titles, strict=True):
            arrays = self.catalog.arrays[match.source]
            match = meshes.fitted(spec, match, arrays)
            spec = _in_stored_order(spec, match, self.dims.get(spec.name, ()))
            if spec.role == "y" and self.again.is_query:
                zeros = np.broadcast_to(np.float32(0), match.array.shape)
                blank = replace(match.array, dtype=zeros.dtype, fetch=zeros.__getitem__)
                match = replace(match, array=blank)
            view = bind(spec, match, self.request.missing if spec.role in with_gaps else None)
            view, positions = naming.annotated(view, title, arrays)
            units |= {
                name: arrays[name].unit for name in match.array.entries or () if name in arrays
            }
            if FILE in view.sizes:
                view = self._entry_of_unit(view, number)
            if spec.role in INPUTS and spec.name in self.request.labels:
                view = one_hot(view, self.request.labels[spec.name])
            views[spec.role].append(view)
            stated += positions if spec.role in INPUTS else []
        part = Part(views, self.request, stated, self.again)
        if placed := next((each for each in unit if each.name in meshes.COORDINATES), None):
            part.mesh = mesh_of(arrays := self.catalog.arrays[placed.source])
            meshes.check_flat(placed, arrays, self.constant)
        found = {role: self._quantities(part, role, units) for role in ROLES}
        if number == 0:
            self._note_names(found)
        roles: dict[str, Any] = {role: list(itertools.chain(*found[role])) for role in ROLES}
        return part, Schema(**roles)

    def _quantities(
        self, part: Part, role: str, units: dict[str, str | None]
    ) -> list[list[Quantity]]:
        """Those of the last part again, if all that they are made from is the same."""
        key: list[object] = [units]
        for view in part.views[role]:
            ranges = zip(view.names, view.ranges, view.array.shape, strict=True)
            own = [each for each in ranges if role in INPUTS or each[0] in (CHANNEL, COORD)]
            key.append(
                (view.name, view.title, view.unit, view.entries, view.made_up, view.names, own)
            )
        if role in INPUTS and any(part.sensors(view) for view in part.views[role]):
            for view in (*part.views[SENSORS_AT], *part.views["x"], *part.stated):
                if math.prod(view.sizes.values()) > COMPARED_POSITIONS:
                    return naming.quantities(part, role, units)
                values = view.read(list(view.sizes)).tobytes()
                key.append((view.title, view.unit, view.entries, view.names, view.ranges, values))
        if role not in self._described or self._described[role][0] != key:
            self._described[role] = key, naming.quantities(part, role, units)
        return self._described[role][1]

    def memory(self) -> dict[str, Any]:
        """What `Rereading` needs to know of these files, beside the request."""
        views = [view for role in self._first[0].views.values() for view in role]
        stated = {view.unit or split_unit(view.title)[1] for view in views}
        sizes = {
            v.title: v.array.size for v in views if not v.where and v.title in self.request.grids
        }
        times = [view.read(list(view.sizes)).tolist() for view in views if view.name == TIMES]
        of_meshes = {"constant": self.constant, "times": times and times[0]}
        return {name: value for name, value in of_meshes.items() if value} | {
            "gives": self.gives,
            "dims": self.dims,
            "sizes": sizes,
            "units": sorted(filter(None, stated)),
        }

    def _note_names(self, found: dict[str, list[list[Quantity]]]) -> None:
        for role, groups in found.items():
            specs = [spec for spec in self.specs if spec.role == role]
            for spec, group in zip(specs, groups, strict=False):  # x goes on with the grids
                names = [each.columns() if role == "x" else [str(each)] for each in group]
                self.gives[f"{role} {spec}"] = list(itertools.chain(*names))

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

    def names(self) -> list[str]:
        """What tells the units apart: the file's name, its folder if need be, and the wildcards."""
        paths = {lead.source.path for lead in self.leads}
        is_enough = len({path.name for path in paths}) == len(paths)
        return [
            "/".join([*(path.parts[-1 if is_enough else -2 :] if len(paths) > 1 else ()), *key])
            for path, key in ((lead.source.path, lead.key) for lead in self.leads)
        ]


def _with_real_arrays(
    specs: Sequence[Spec], catalog: Catalog, request: Request
) -> tuple[list[Spec], Request]:
    """A complex array gives way to its two parts, which take over its new name and its unit."""
    found, rename, units = [], dict(request.rename), dict(request.units)
    for spec in specs:
        matches = catalog.find(spec.name)
        if all(match.array.dtype.kind != "c" for match in matches):
            found.append(spec)
            continue
        if spec.role not in ROLES:
            raise ValueError(f"{matches[0]} is complex, so it cannot be a --{spec.role}")
        found += [replace(spec, name=f"{spec.name}.{part}") for part in PARTS]
        short = naming.short_name(spec.name, matches[0].array)
        for old, part in itertools.product((spec.name, short, split_unit(short)[0]), PARTS):
            if old in request.rename:
                rename.pop(old, None)
                rename[part_title(short, part)] = part_title(request.rename[old], part)
            if old in request.units:
                units.pop(old, None)
                units[part_title(short, part)] = request.units[old]
    return found, replace(request, rename=rename, units=units)


def _in_stored_order(spec: Spec, match: Match, dims: Sequence[str]) -> Spec:
    """The axes were named for these dimensions, which this file may hold in another order."""
    own = match.array.dims or ()
    if (
        not spec.axes
        or sorted(own) != sorted(dims)
        or not len(set(own)) == len(spec.axes) == len(own)
    ):
        return spec
    return replace(spec, axes=tuple(spec.axes[dims.index(dim)] for dim in own))


def _are_words(texts: Sequence[str]) -> bool:
    """As opposed to numbers that a few texts have spoilt."""
    numbers = sum(text.replace(".", "").replace(",", "").lstrip("-").isdigit() for text in texts)
    return 2 * numbers < len(texts)


def _labels(matches: Sequence[Match]) -> list[str]:
    found: set[str] = set()
    for match in matches:
        values = np.unique(match.array.read()).tolist()
        found.update(each if isinstance(each, str) else f"{each:.15g}" for each in values)
        if {"", "nan"} & found:
            raise ValueError(f"{match} has an empty cell, and every sample needs a label")
        if len(found) > MAX_LABELS:
            raise ValueError(f"{match} has over {MAX_LABELS} labels; list them after --labels")
    return sorted(found)
