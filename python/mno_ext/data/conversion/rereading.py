"""Read new files for a model: as its training files were read, or by its quantities' names."""

import os
import tempfile
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mno_ext.data.conversion.catalog import Catalog
from mno_ext.data.conversion.converter import Plan, write
from mno_ext.data.conversion.naming import short_name
from mno_ext.data.conversion.specs import (
    ARRAY_ROLES,
    CHANNEL,
    COORD,
    FILE,
    ROW,
    Axis,
    Request,
    Spec,
    parse_spec,
)
from mno_ext.data.conversion.units import Parts, text_columns
from mno_ext.data.dataset import Dataset
from mno_ext.data.files import has_schema, listed, load_data, save_arrays, standard_arrays
from mno_ext.data.formats.arrays import ReadOptions
from mno_ext.data.formats.source import Source
from mno_ext.data.formats.tables import ROWS
from mno_ext.data.formats.writer import write_arrays
from mno_ext.schema import INPUTS, ROLES, Quantity, Schema, split_unit, stem

Paths = Sequence[str | os.PathLike[str]]
_SUPPLIED = "set-values.npz"


class _Lacking(ValueError):
    """The files do not hold what this way of reading them needs."""


def read_like(
    schema: Schema,
    points: np.ndarray | None,
    paths: Paths,
    values: Mapping[str, Any],
    options: Mapping[str, Any],
    needs_outputs: bool,
) -> Dataset:
    """The samples in `paths`, for the model that has this schema and these training points.

    `values` fixes quantities by name, and `options` are those of `ReadOptions` that the user gave.
    """
    if len(paths) == 1 and _is_data_file(Path(paths[0]), schema, options):
        if values:
            raise ValueError(f"{paths[0]} is a data file with its own inputs, so none can be set")
        return load_data(paths[0])
    values, refusal = _checked(schema, values), None
    if schema.reading and paths:
        try:
            reading = _Reading(schema, points, values, needs_outputs)
            return reading.read(paths, {**schema.reading["options"], **options}, as_trained=True)
        except _Lacking as error:
            refusal = error
    try:  # a table that the user wrote need not be in the solver's dialect
        return _Reading(schema, points, values, needs_outputs).read(paths, options)
    except _Lacking as error:
        raise ValueError(str(refusal or error)) from None


def _is_data_file(path: Path, schema: Schema, options: Mapping[str, Any]) -> bool:
    with closing(Source(path, ReadOptions(**options))) as source:
        if source.format == "table" or options.get("allow_pickle"):
            return False
        if schema.reading is None or has_schema(source):
            return True
        request = schema.reading["request"]
        names = [parse_spec(role, text).name for role in INPUTS for text in request[role]]
        try:
            return not all(name in source.arrays for name in names) and any(standard_arrays(source))
        except ValueError:
            return False


def _named(schema: Schema, role: str) -> Sequence[Quantity]:
    """The quantities; unnamed columns are one, called like their array."""
    if schema.is_named(role) or not schema[role]:
        return schema[role]
    return [Quantity(role, shape=schema.size(role))]


def _checked(schema: Schema, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The values under the model's own names. Numbers may be given as text, parted by commas."""
    inputs = {str(each): each for role in INPUTS for each in _named(schema, role)}
    known, found = [*inputs, *schema.columns("x")], {}
    for given, value in values.items():
        if (name := _match(given, known)) is None:
            raise ValueError(f"{given} cannot be set; the model takes {listed(known)}")
        unit, quantity = split_unit(given)[1], inputs.get(name)
        if name in found or (unit and name != given and quantity and unit != quantity.unit):
            raise ValueError(f"{name} is set twice, or in another unit than the model's")
        if quantity and quantity.labels:
            if str(value) not in quantity.labels:
                raise ValueError(f"{name} is one of {', '.join(quantity.labels)}, not {value!r}")
            found[name] = np.array(str(value))
            continue
        try:
            numbers = np.array(value.split(",") if isinstance(value, str) else value, float).ravel()
        except ValueError:
            numbers = np.array([np.nan])
        if not np.isfinite(numbers).all() or len(numbers) != (quantity or numbers).size:
            wanted = f"{quantity.size} finite number(s)" if quantity else "finite numbers"
            raise ValueError(f"{name} takes {wanted}, parted by commas; got {value!r}")
        found[name] = numbers.squeeze() if quantity else numbers
    return found


def _match(name: str, names: Collection[str]) -> str | None:
    """`name`, or the only one that differs from it by a unit or by a word like `test`."""
    if name in names:
        return name
    similar = [other for other in names if stem(other) == stem(name)]
    return similar[0] if len(similar) == 1 else None


class _Reading:
    """Turns what the files hold into a request. What they lack goes into a small file beside them:
    the values that were set, and the training points."""

    def __init__(
        self,
        schema: Schema,
        points: np.ndarray | None,
        values: Mapping[str, np.ndarray],
        needs_outputs: bool,
    ) -> None:
        self.schema, self.points, self.values = schema, points, values
        self.needs_outputs = needs_outputs
        self.specs: list[Spec] = []
        self.coordinates: list[str] = []  # those of the model that the files give
        self.supplied: dict[str, np.ndarray] = {}
        self.rename: dict[str, str] = {}
        self.labels: dict[str, Sequence[str]] = {}

    def read(self, paths: Paths, options: Mapping[str, Any], as_trained: bool = False) -> Dataset:
        recorded = self.schema.reading or {}
        request = Request.from_dict(recorded["request"]) if as_trained else Request()
        try:
            catalog = Catalog(paths, ReadOptions(**options, texts=text_columns(request)))
        except ValueError as error:
            raise _Lacking(str(error)) from None
        with closing(catalog), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            self.arrays = {k: v for held in catalog.arrays.values() for k, v in held.items()}
            if as_trained:
                request = self._as_trained(catalog, request, recorded["gives"])
            else:
                self._by_name()
            if paths and not self.specs:
                raise _Lacking(f"the model reads none of {listed(self.arrays)} in {paths[0]}")
            request = self._completed(request)
            if self.supplied:
                save_arrays(self.supplied, supplied := Path(folder, _SUPPLIED))
                catalog.add(supplied, ReadOptions())
            if not (self.needs_outputs or request.masks_missing):
                for spec in self._of("y"):  # they only say where the points are
                    catalog.blank(spec.name)
            with warnings.catch_warnings():  # a value that was set is meant for every sample
                warnings.filterwarnings("ignore", f".*{_SUPPLIED}")
                parts = Parts(catalog, request)
            with write_arrays(out := Path(folder, "data.h5")) as writer:
                write(Plan(parts, like=self.schema), writer)
            data = load_data(out)
        if not self.needs_outputs:
            data.y, data.schema = None, data.schema.having("y", [])
        return data

    def _of(self, *roles: str) -> list[Spec]:
        return [spec for spec in self.specs if spec.role in roles]

    def _lacking(self, name: str, role: str) -> _Lacking:
        shown = [other for other in self.arrays if "@" not in other]
        holds = f"; there are {listed(shown)}" if shown else ""
        remedy = {"y": "it is an output"}.get(role, "give it in the data, or with --set")
        return _Lacking(f"the model needs {name}, which is missing; {remedy}{holds}")

    def _as_trained(
        self, catalog: Catalog, request: Request, gives: Mapping[str, Sequence[str]]
    ) -> Request:
        self.rename, absent = dict(request.rename), dict[str, str]()
        for role in ARRAY_ROLES:
            for text in getattr(request, role):
                spec, given = parse_spec(role, text), gives.get(f"{role} {text}", ())
                spec = Spec(role, text) if text in self.arrays else spec
                if role != "y" and self.values.keys() & set(given):
                    if not self.values.keys() >= set(given):
                        raise _Lacking(f"{', '.join(given)} are read together, so set all or none")
                    continue
                name = _match(spec.name, self.arrays) or spec.name
                if (role, name) != ("group", FILE) and not catalog.finds(name):
                    absent.setdefault(role, name)
                    continue
                self.specs.append(replace(spec, name=name))
                self.coordinates += given if role == "x" else ()
                if spec.name in request.labels:
                    self.labels[name] = request.labels[spec.name]
        is_tall = any(ROW in spec.axis_names for spec in self.specs)
        has_rows = any(ROW in spec.axis_names for spec in self._of("x"))
        needed = [*INPUTS, *("y", "x") * self.needs_outputs, *["x"] * (is_tall and not has_rows)]
        if role := next((role for role in needed if role in absent), ""):
            raise self._lacking(absent[role], role)
        fixes_points = self.values.keys() & set(self.schema.columns("x"))
        if (
            not self._of("y")
            or absent.keys() & {"x", "y"}
            or (fixes_points and not self.needs_outputs)
        ):
            self.specs = [spec for spec in self.specs if spec.role not in ("y", "mask")]
            axes = {axis for spec in self._of(*INPUTS) for axis in spec.axis_names}
            grids = {k: grid._replace(size=None) for k, grid in request.grids.items() if k in axes}
            request = replace(request, grids=grids)
        axes = {axis for spec in self.specs for axis in spec.axis_names}
        kept = [axis for axis in request.slices if axis.name in axes or is_tall]
        return replace(request, slices=kept)

    def _by_name(self) -> None:
        """A table with a column for each quantity. A row is a point if it has coordinates."""
        tables = {k: v for k, v in self.arrays.items() if (v.dims or ("",))[0] == ROWS}
        names = {short_name(k, v): k for k, v in tables.items() if v.entries}
        names |= {k: k for k, v in tables.items() if len(v.shape) == 1}
        inputs = [role for role in INPUTS if self.schema[role]]
        if len(tables) == len(inputs) == 1 and not (names or self.schema.is_named(inputs[0])):
            names = {inputs[0]: next(iter(tables))}  # no titles on either side, so by position
        found = []
        for role in ROLES[: 3 + self.needs_outputs]:
            for quantity in _named(self.schema, role):
                is_whole = _match(str(quantity), names)
                wanted = [str(quantity)] if is_whole or quantity.labels else quantity.columns()
                if str(quantity) in self.values:
                    continue
                if absent := [name for name in wanted if not _match(name, names)]:
                    if role != "x" or (self.needs_outputs and quantity.made_up != 1):
                        raise self._lacking(str(quantity) if absent == wanted else absent[0], role)
                    continue
                found += [(role, names[_match(name, names) or ""], quantity) for name in wanted]
                self.coordinates += quantity.columns() if role == "x" else ()
        rows = Axis(ROW if self.coordinates else "sample")
        for role, name, quantity in found:
            columns = Axis({"x": COORD, "y": CHANNEL}.get(role, "column"))
            self.specs.append(Spec(role, name, (rows, columns)[: len(tables[name].shape)]))
            self.labels |= {name: quantity.labels} if quantity.labels else {}

    def _completed(self, request: Request) -> Request:
        """With the values that were set, and the training points for coordinates that are left."""
        for role in INPUTS:
            for quantity in _named(self.schema, role):
                if (title := str(quantity)) in self.values:
                    name = self._supply(role, title, self.values[title], "value")
                    self.labels |= {name: quantity.labels} if quantity.labels else {}
        columns = self.schema.columns("x")
        left = [k for k, c in enumerate(columns) if c not in (*self.coordinates, *self.values)]
        if self._of("y"):
            if fixed := self.values.keys() & set(columns):
                raise ValueError(f"{min(fixed)} cannot be set, since the outputs have their points")
        elif left and self.points is None:
            raise _Lacking(
                f"the model has no training points of its own, so give {columns[left[0]]}"
            )
        else:
            for k, title in enumerate(columns):
                if title in self.values:
                    self._supply("x", title, self.values[title], f"set{k}")
                elif k in left and self.points is not None:
                    firsts = np.unique(self.points[:, left], axis=0, return_index=True)[1]
                    self._supply("x", title, self.points[np.sort(firsts), k], "trained")
        texts: dict[str, Any] = {role: list(map(str, self._of(role))) for role in ARRAY_ROLES}
        return replace(request, **texts, rename=self.rename, labels=self.labels)

    def _supply(self, role: str, title: str, values: np.ndarray, axis: str) -> str:
        name = f"set value {len(self.supplied)}"
        self.supplied[name], self.rename[name] = values, title
        self.specs.append(Spec(role, name, (Axis(axis),) * values.ndim))
        return name
