"""What a request leaves unsaid about meshes: a field's axes, and the coordinates of its points."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mno_ext.data.conversion.catalog import Catalog, Match
from mno_ext.data.conversion.specs import SENSORS_AT, Axis, Spec
from mno_ext.data.formats.arrays import Array, in_memory
from mno_ext.data.formats.meshes import AXES, CELL, MESH, PLACES, POINT, TIME, TIMES, mesh_of
from mno_ext.data.formats.tables import ROWS
from mno_ext.schema import INPUTS, Schema

COORDINATES = {f"{group}/{axis}": k for group in PLACES.values() for k, axis in enumerate(AXES)}
# A coordinate that varies by less than this share of the mesh's size is constant.
_FLAT = 1e-6


def place_of(match: Match) -> str | None:
    """`point` or `cell`, for a field on a mesh."""
    dims = match.array.dims or () if match.source.format == MESH else ()
    return next((dim for dim in dims if dim in PLACES), None)


def varying(arrays: Mapping[str, Array], place: str) -> list[str]:
    """The coordinates of a mesh's points or cells that are not constant."""
    sizes = {name: np.ptp(arrays[name].read()) for name in _coordinates(place)}
    return [name for name, size in sizes.items() if size > _FLAT * max(sizes.values())]


def _coordinates(place: str) -> list[str]:
    return [f"{PLACES[place]}/{axis}" for axis in AXES]


def completed(catalog: Catalog, specs: Sequence[Spec]) -> tuple[list[Spec], list[str]]:
    """The specs with their axes and coordinates, and the coordinates that are left out."""
    arrays = next((a for source, a in catalog.arrays.items() if source.format == MESH), None)
    if arrays is None:
        return list(specs), []
    short = [s for s in specs if s.role == "x" and s.name in (*AXES, TIME, "points")]
    short = [spec for spec in short if not catalog.has(spec.name)]
    specs = [spec for spec in specs if spec not in short]
    matches = {spec.name: catalog.find(spec.name) for spec in specs}
    fields = {name: place for name in matches if (place := place_of(matches[name][0]))}
    outputs = [spec for spec in specs if spec.role == "y"]
    if not fields and any(matches[spec.name][0].array.dims != (ROWS,) for spec in outputs):
        return specs, []
    places = {fields.get(spec.name) for spec in outputs} or {POINT}
    place = POINT if POINT in places else CELL if CELL in places else None
    found = [
        _with_axes(spec, matches[spec.name], place)
        if spec.name in fields and spec.axes is None
        else spec
        for spec in specs
    ]
    if any(spec.name in COORDINATES for spec in specs):
        return found, []

    def placing(role: str, place: str, names: Sequence[str]) -> list[Spec]:
        return [Spec(role, name, (Axis(place),)) for name in names]

    for spec in found:
        if spec.name in fields and not {*PLACES} & {*spec.axis_names}:
            raise ValueError(
                f"{spec} is on a mesh, so call that axis {fields[spec.name]}, or name none"
            )
    chosen = [spec.name for spec in short if spec.name in AXES]
    lead = place or next(iter(fields.values()), POINT)
    axes = chosen or [name[-1] for name in varying(arrays, lead)]
    if any(TIME in spec.axis_names for spec in found) and all(s.name != TIMES for s in found):
        in_time = any(TIME in spec.axis_names for spec in found if spec.role == "y") or not outputs
        found.append(Spec("x" if in_time else SENSORS_AT, TIMES, (Axis(TIME),)))
    sensed = [fields[spec.name] for spec in specs if spec.name in fields and spec.role in INPUTS]
    for each in dict.fromkeys([lead, *sensed]):
        names = [f"{PLACES[each]}/{axis}" for axis in axes]
        found += placing("x" if each == place else SENSORS_AT, each, names)
    return found, [] if chosen else [name for name in _coordinates(lead) if name[-1] not in axes]


def _with_axes(spec: Spec, matches: Sequence[Match], place: str | None) -> Spec:
    """Outputs all go to one place, and an input that is the same at all times is taken once."""
    dims = list(matches[0].array.dims or ())
    if spec.role not in INPUTS:
        dims = [place or dim if dim in PLACES else dim for dim in dims]
    elif dims[0] == TIME and all(_is_steady(match.array) for match in matches):
        del dims[0]
    return replace(spec, axes=tuple(map(Axis, dims)))


def _is_steady(array: Array) -> bool:
    if (array.dims or ("",))[0] != TIME:
        return True
    values = array.read()
    return np.array_equal(values, np.broadcast_to(values[0], values.shape), equal_nan=True)


def fitted(spec: Spec, match: Match, arrays: Mapping[str, Array]) -> Match:
    """The field in the form that the spec names: at one time, and on the points or the cells."""
    if not (place := place_of(match)) or not spec.axes:
        return match
    array, dims = match.array, list(match.array.dims or ())
    if dims[0] == TIME and len(spec.axes) < len(dims) and TIME not in spec.axis_names:
        if not _is_steady(array):
            raise ValueError(f"{match} changes in time, so name that axis or pick an entry of it")
        array = in_memory(array.read((slice(1),))[0], tuple(dims := dims[1:]))
    elif dims[0] != TIME and spec.axes[0] == 0 and len(spec.axes) > len(dims):
        array = in_memory(array.read()[None], tuple(dims := [TIME, *dims]))
    wanted = CELL if place == POINT else POINT
    if wanted in spec.axis_names and place not in spec.axis_names:
        mesh, axis = mesh_of(arrays), dims.index(place)
        move = mesh.on_points if wanted == POINT else mesh.on_cells
        values = np.moveaxis(move(np.moveaxis(array.read(), axis, 0)), 0, axis)
        array = in_memory(values, (*dims[:axis], wanted, *dims[axis + 1 :]))
    return replace(match, array=array)


def check_flat(match: Match, arrays: Mapping[str, Array], constant: Sequence[str]) -> None:
    if not constant:
        return
    place = POINT if constant[0].startswith(PLACES[POINT]) else CELL
    if constant[0] in arrays and (others := set(varying(arrays, place)) & set(constant)):
        raise ValueError(
            f"{match.source.path} extends along {min(others)[-1]}, unlike the first training mesh"
        )


def mesh_columns(schema: Schema) -> tuple[str, dict[int, int]]:
    """Whether x lies on a mesh's points or cells, and the mesh's axis for each such column."""
    place, columns = POINT, {}
    for text, names in (schema.reading or {}).get("gives", {}).items():
        role, _, array = text.rpartition("[")[0].partition(" ")
        if role == "x" and array in COORDINATES and names[0] in schema.columns("x"):
            columns[schema.columns("x").index(names[0])] = COORDINATES[array]
            place = CELL if array.startswith(PLACES[CELL]) else POINT
    return place, columns
