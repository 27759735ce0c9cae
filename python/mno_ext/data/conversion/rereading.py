"""Read new files for a model: as its training files were read, or by its quantities' names."""

import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mno_ext.data.conversion.catalog import Catalog
from mno_ext.data.conversion.converter import write
from mno_ext.data.conversion.meshes import mesh_columns
from mno_ext.data.conversion.naming import short_name
from mno_ext.data.conversion.plan import Plan
from mno_ext.data.conversion.specs import (
    ARRAY_ROLES,
    CHANNEL,
    COORD,
    FILE,
    ROW,
    SENSORS_AT,
    Axis,
    Grid,
    Request,
    Rereading,
    Spec,
    is_point_axis,
    is_sample_axis,
    parse_spec,
)
from mno_ext.data.conversion.units import Parts, coordinate_columns, text_columns
from mno_ext.data.conversion.values import checked_values, settable
from mno_ext.data.conversion.views import DROPPING, FailedRun
from mno_ext.data.dataset import Dataset
from mno_ext.data.files import has_schema, listed, load_data, save_arrays, standard_arrays
from mno_ext.data.formats.arrays import Array, ReadOptions
from mno_ext.data.formats.meshes import TIMES
from mno_ext.data.formats.source import Source
from mno_ext.data.formats.tables import ROWS
from mno_ext.data.formats.writer import write_arrays
from mno_ext.data.geometry.regridding import shape_of
from mno_ext.data.run_names import BadRuns, run_names
from mno_ext.schema import INPUTS, ROLES, Schema, find_name, is_time

Paths = Sequence[str | os.PathLike[str]]
_SUPPLIED = "set-values.npz"


class _Lacking(ValueError):
    """The files do not hold what this way of reading them needs."""


def read_like(
    schema: Schema,
    points: np.ndarray | None,
    paths: Paths,
    values: Mapping[str, Any],
    grids: Mapping[str, Grid],
    options: Mapping[str, Any],
    needs_outputs: bool,
    bad_runs: BadRuns | None = None,
    needs_alpha: bool = True,
    aligns: bool = True,
) -> Dataset:
    """The samples in `paths`, for the model that has this schema and these training points.

    `values` fixes quantities by name. `grids`, and `options` of `ReadOptions`, replace those that
    the training files had. Without `bad_runs`, no error offers that choice. Without `needs_alpha`,
    the result's alpha only tells which samples are one task. Unless it `aligns` them, the inputs
    stay at the files' own sensors.
    """
    if len(paths) == 1 and _is_data_file(Path(paths[0]), schema, options):
        if values:
            raise ValueError(f"{paths[0]} is a data file with its own inputs, so none can be set")
        return load_data(paths[0], bad_runs=bad_runs or "stop")

    def read(values: Mapping[str, Any], drops: bool = bad_runs == "drop") -> Dataset:
        given, refusal = (schema, points, checked_values(schema, values), grids), None
        if schema.reading and paths:
            try:
                reading = _Reading(*given, needs_outputs, drops, aligns)
                return reading.read(paths, {**schema.reading["options"], **options}, True)
            except _Lacking as error:
                refusal = error if str(error) else None
        try:  # a table that the user wrote need not be in the solver's dialect
            return _Reading(*given, needs_outputs, drops, aligns).read(paths, options)
        except _Lacking as error:
            raise refusal or error from None

    try:
        try:
            return read(values)
        except (_Lacking, FailedRun):
            if needs_alpha or not schema.alpha or schema.domain:
                raise
        unknown = settable(schema, "alpha")
        data = read({str(q): q.labels[0] if q.labels else np.zeros(q.size) for q in unknown})
        if data.u is None and data.alpha is not None:  # without inputs, a task has one sample
            data.alpha = data.alpha + torch.arange(len(data))[:, None]
        return data
    except FailedRun as error:
        message = str(error) if bad_runs else str(error).removesuffix(DROPPING)
    with suppress(ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        data = read(values, drops=True)
        failed = np.setdiff1d(np.arange(len(data)), data.counted_samples().numpy()).tolist()
        if failed:
            names = run_names(data.schema, data.sample_shape, failed)
            message += f". There is NaN or infinity in {names}."
    raise ValueError(message)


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


def _counts_samples(axis: str) -> bool:
    return is_sample_axis(axis) or axis == ROW


def _every_sample(axes: tuple[Axis | int, ...] | None) -> tuple[Axis | int, ...] | None:
    """Without the slices that chose the training samples."""
    return axes and tuple(
        Axis(a.name) if isinstance(a, Axis) and _counts_samples(a.name) else a for a in axes
    )


def _sensor_axes(spec: Spec) -> set[str]:
    return {axis for axis in spec.axis_names if is_point_axis(axis) and axis != ROW}


def _spans_any_count(axis: str, grid: Grid, size: int | None) -> bool:
    """Whether a grid's ends are the domain's, and so hold at another resolution.

    Ends that are not round are probably those of a periodic grid or of cell centres, which move
    with the resolution. Along time, another count more often means another duration.
    """

    def digits(value: float) -> int:
        return len(f"{abs(value):.6e}".split("e")[0].replace(".", "").rstrip("0"))

    beyond = grid.stop + (grid.stop - grid.start) / max(1, (size or 1) - 1)
    is_round = max(map(digits, grid[:2])) <= 2 and digits(beyond) >= digits(grid.stop)
    return is_round and not is_time(axis)


class _Reading:
    """Turns what the files hold into a request. What they lack goes into a small file beside them:
    the values that were set, and the training points."""

    def __init__(
        self,
        schema: Schema,
        points: np.ndarray | None,
        values: Mapping[str, np.ndarray],
        grids: Mapping[str, Grid],
        needs_outputs: bool,
        drops: bool,
        aligns: bool,
    ) -> None:
        self.like = schema if aligns else None
        self.schema, self.points, self.values = schema, points, values
        self.grids, self.needs_outputs, self.drops = grids, needs_outputs, drops
        self.specs: list[Spec] = []
        self.key: str | None = None
        self.coordinates: list[str] = []  # those of the model that the files give
        self.supplied: dict[str, np.ndarray] = {}
        self.rename: dict[str, str] = {}
        self.labels: dict[str, Sequence[str]] = {}

    def read(self, paths: Paths, options: Mapping[str, Any], as_trained: bool = False) -> Dataset:
        recorded = self.schema.reading or {}
        request = Request.from_dict(recorded["request"]) if as_trained else Request()
        texts = text_columns(request)
        if recorded:  # the key names a table's rows, however the table is read
            trained = Request.from_dict(recorded["request"])
            self.key = trained.key
            texts |= text_columns(trained) & {trained.key}
        try:
            instants = coordinate_columns(request) | set(self.schema.columns("x"))
            catalog = Catalog(paths, ReadOptions(**options, texts=texts, instants=instants))
        except ValueError as error:
            raise _Lacking(str(error)) from None
        with closing(catalog), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            self.arrays = {k: v for held in catalog.arrays.values() for k, v in held.items()}
            if as_trained:
                is_table = all((array.dims or (ROWS,))[0] == ROWS for array in self.arrays.values())
                is_table &= any(array.dims == (ROWS,) for array in self.arrays.values())
                was_table = any(ROWS in dims for dims in recorded["dims"].values())
                if self.like is None and is_table and not was_table:  # logs, after arrays
                    raise _Lacking("")
                if request.key and len(paths) == 1 and catalog.has(request.key):
                    self._check_alone(request)
                self._find_arrays(catalog, request, recorded["gives"])
                request, again = self._adapted(request, recorded)
            else:
                self._by_name()
                again = Rereading(respelt=(), is_query=not self.needs_outputs)
            if paths and not self.specs:
                raise _Lacking(f"the model reads none of {listed(self.arrays)} in {paths[0]}")
            names = self._row_names() if len(paths) == 1 else {}
            request = replace(self._completed(request), bad_runs="drop" if self.drops else "stop")
            if self.supplied:
                save_arrays(self.supplied, supplied := Path(folder, _SUPPLIED))
                catalog.add(supplied, ReadOptions())
            with warnings.catch_warnings():  # a value that was set is meant for every sample
                warnings.filterwarnings("ignore", f".*{_SUPPLIED}")
                plan = Plan(Parts(catalog, request, again), like=self.like)
            plan.schema = replace(plan.schema, samples=plan.schema.samples or names)
            with write_arrays(out := Path(folder, "data.h5")) as writer:
                write(plan, writer)
            data = load_data(out)
        if not self.needs_outputs:
            data.y, data.schema = None, data.schema.having("y", [])
        return data

    def _check_alone(self, request: Request) -> None:
        """A table that was joined to files is, without them, read by its columns' names."""
        if any(text in self.arrays for text in (*request.alpha, *request.u)):
            raise _Lacking("")

    def _unread_columns(self) -> dict[str, Array]:
        read = {spec.name for spec in self.specs}
        read |= {
            title for name in read & {*self.arrays} for title in self.arrays[name].entries or ()
        }
        patterns = [name for name in read if "*" in name]
        return {
            name: array
            for name, array in self.arrays.items()
            if array.dims == (ROWS,) and name not in read
            if not any(fnmatchcase(name, pattern) for pattern in patterns)
        }

    def _row_names(self) -> dict[str, list[tuple[str, int]]]:
        """A table's key, or its first column of text that is not read, if a row is a sample."""
        texts = [(name, array) for name, array in self._unread_columns().items() if array.is_text]
        texts.sort(key=lambda text: text[0] != self.key)
        if any(ROW in spec.axis_names for spec in self.specs):
            return {}
        return {name: [(str(text), 1) for text in array.read()] for name, array in texts[:1]}

    def _of(self, *roles: str) -> list[Spec]:
        return [spec for spec in self.specs if spec.role in roles]

    def _lacking(self, names: Sequence[str], role: str) -> _Lacking:
        shown = [other for other, array in self.arrays.items() if array.listed and "@" not in other]
        holds = f"; there are {listed(shown)}" if shown else ""
        verb, them = ("is", "it") if len(names) == 1 else ("are", "them")
        remedy = f"give {them} in the data, or with --set"
        if role == "y":
            remedy = "it is an output" if len(names) == 1 else "they are outputs"
        needs = f"the model needs {', '.join(names)}, which {verb} missing"
        return _Lacking(f"{needs}; {remedy}{holds}")

    def _require(self, absent: Mapping[str, Sequence[str]]) -> None:
        """Name all the inputs that are absent, or else the outputs, or else the coordinates."""
        for roles in (INPUTS, *(["y"], ["x"]) * self.needs_outputs):
            if names := [name for role in roles for name in absent.get(role, ())]:
                raise self._lacking(names, roles[0])

    def _find_arrays(
        self, catalog: Catalog, request: Request, gives: Mapping[str, Sequence[str]]
    ) -> None:
        """Those of the training request that the files hold and that no set value replaces."""
        self.rename, absent = dict(request.rename), dict[str, list[str]]()
        asked = [(role, text) for role in ARRAY_ROLES for text in getattr(request, role)]
        for role, text in asked:
            spec = Spec(role, text) if text in self.arrays else parse_spec(role, text)
            given = set(gives.get(f"{role} {text}", ()))
            is_set = role != "y" and bool(given & self.values.keys())
            if is_set and not given <= self.values.keys():
                raise _Lacking(f"{', '.join(sorted(given))} are read together, so set all or none")
            name = catalog.resolve(spec.name) or (FILE if (role, text) == ("group", FILE) else None)
            if name is None and spec.name == TIMES and role == "x" and not self.needs_outputs:
                times = np.array((self.schema.reading or {})["times"])  # a mesh with no series
                self.values = dict.fromkeys(given, times) | dict(self.values)
            if name is None or is_set:
                absent.setdefault("set" if is_set else role, []).append(spec.name)
                if name and role == "x" and ROW not in spec.axis_names:  # it still places sensors
                    self.specs.append(replace(spec, role=SENSORS_AT, name=name))
                continue
            self.specs.append(replace(spec, name=name, axes=_every_sample(spec.axes)))
            self.coordinates += given if role == "x" else ()
            if spec.name in request.labels:
                self.labels[name] = request.labels[spec.name]
        self._require(absent)
        unread = [name for name in self.schema.columns("x") if name not in self.coordinates]
        has_rows = any(ROW in spec.axis_names for spec in self._of("x"))
        if any(ROW in spec.axis_names for spec in self.specs) and not has_rows:
            raise self._lacking(absent.get("x", ["a coordinate"]), "x")
        for name in set(unread) - self.values.keys():
            if find_name(name, self._unread_columns()):
                raise _Lacking(f"the table has a column {name}, unlike the training files")
        fixes_points = not self.needs_outputs and self.values.keys() & set(unread)
        if absent.keys() & {"x", "y"} or fixes_points:
            self.specs = [spec for spec in self.specs if spec.role not in ("y", "mask")]

    def _adapted(self, request: Request, recorded: Mapping[str, Any]) -> tuple[Request, Rereading]:
        """The training request's other options, as far as they hold for any new file."""
        inputs, has_outputs = self._of(*INPUTS), bool(self._of("y"))
        grids = {
            axis: grid._replace(size=None if _spans_any_count(axis, grid, size) else size)
            for axis, grid in request.grids.items()
            for size in [recorded["sizes"].get(axis)]
        } | dict(self.grids)
        placed = {a for spec in self._of("x", SENSORS_AT) for a in spec.axis_names} | grids.keys()
        has_sensors = any(each.sensors for role in INPUTS for each in self.schema[role])
        on_sensors = [spec for spec in inputs if has_sensors and _sensor_axes(spec) <= placed]
        unsliced = [spec.name for spec in on_sensors if _sensor_axes(spec)]
        slices = [axis for axis in request.slices if not _counts_samples(axis.name)]
        if not has_outputs:  # the points are the user's own choice, and grids only place sensors
            needed = {a for s in inputs if s.name not in unsliced for a in _sensor_axes(s)}
            slices = [axis for axis in slices if axis.name in needed]
            axes = {axis for spec in inputs for axis in _sensor_axes(spec)}
            for axis in grids.keys() & axes:
                if grids[axis].size:
                    at = np.linspace(*grids.pop(axis)[:2], recorded["sizes"][axis])
                    self._supply(SENSORS_AT, axis, at, axis)
            grids = {axis: grid for axis, grid in grids.items() if axis in axes}
        # A gap in an array is a place without a field, but one in a table is a row to fill.
        is_tall = any(ROW in spec.axis_names for spec in self.specs)
        is_query = not self.needs_outputs and (is_tall or not request.masks_missing)
        dims = {
            name: d for old, d in recorded["dims"].items() if (name := find_name(old, self.arrays))
        }
        again = Rereading(recorded["dims"] | dims, recorded["units"], unsliced, is_query)
        again = replace(again, constant=recorded.get("constant", ()))
        return replace(request, grids=grids, slices=slices), again

    def _by_name(self) -> None:
        """A table with a column for each quantity. A row is a point if it has coordinates."""
        tables = {k: v for k, v in self.arrays.items() if (v.dims or ("",))[0] == ROWS}
        names = {short_name(k, v): k for k, v in tables.items() if v.entries}
        names |= {k: k for k, v in tables.items() if len(v.shape) == 1}
        inputs = [role for role in INPUTS if self.schema[role]]
        if len(tables) == len(inputs) == 1 and not (names or self.schema.is_named(inputs[0])):
            names = {inputs[0]: next(iter(tables))}  # no titles on either side, so by position
        if self.like is None:  # a log's time, under any usual name
            own, wanted = (
                list(filter(is_time, each)) for each in (names, self.schema.columns("x"))
            )
            if len(own) == len(wanted) == 1 and not find_name(wanted[0], names):
                names[wanted[0]], self.rename[own[0]] = names[own[0]], wanted[0]
        found, lacking = [], dict[str, list[str]]()
        for role in ROLES[: 3 + self.needs_outputs]:
            for quantity in settable(self.schema, role):
                if quantity is shape_of(self.schema):
                    raise _Lacking("the model reads each run's shape, so give it meshes")
                is_whole = find_name(str(quantity), names)
                wanted = [str(quantity)] if is_whole or quantity.labels else quantity.columns()
                if str(quantity) in self.values:
                    continue
                if absent := [name for name in wanted if not find_name(name, names)]:
                    if role != "x" or quantity.made_up != 1:
                        name = str(quantity) if absent == wanted else absent[0]
                        lacking.setdefault(role, []).append(name)
                    continue
                found += [(role, names[find_name(name, names) or ""], quantity) for name in wanted]
                self.coordinates += quantity.columns() if role == "x" else ()
        self._require(lacking)
        rows = Axis(ROW if self.coordinates else "sample")
        for role, name, quantity in found:
            columns = Axis({"x": COORD, "y": CHANNEL}.get(role, "column"))
            self.specs.append(Spec(role, name, (rows, columns)[: len(tables[name].shape)]))
            self.labels |= {name: quantity.labels} if quantity.labels else {}
        if self.like is None and self.coordinates:  # with signals, each file is a record
            self.specs.append(Spec("group", FILE))

    def _completed(self, request: Request) -> Request:
        """With the values that were set, and the training points for coordinates that are left."""
        for role in INPUTS:
            for quantity in settable(self.schema, role):
                if (title := str(quantity)) in self.values:
                    name = self._supply(role, title, self.values[title], "value")
                    self.labels |= {name: quantity.labels} if quantity.labels else {}
        columns = self.schema.columns("x")
        left = [k for k, c in enumerate(columns) if c not in (*self.coordinates, *self.values)]
        if self._of("y"):
            if fixed := self.values.keys() & set(columns):
                raise ValueError(f"{min(fixed)} cannot be set, since the outputs have their points")
        elif left and self.points is None:
            wanted = "it a mesh" if mesh_columns(self.schema)[1] else columns[left[0]]
            raise _Lacking(f"the model has no training points of its own, so give {wanted}")
        else:
            unread = [k for k, array in self._unread_columns().items() if not array.problem]
            if left and unread and self.points is not None and len(self.points) > 1:
                warnings.warn(
                    f"the table has no {', '.join(columns[k] for k in left)}, so the training "
                    f"points are used; its columns {listed(unread)} are not read",
                    stacklevel=2,
                )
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
