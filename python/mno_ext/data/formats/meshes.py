"""Read a mesh with its fields, or a time series on one mesh, through meshio.

A field is an array with the axes (t, point or cell, channel), less those that it lacks. The
coordinates are `points/x` to `points/z`, the cells' centres `cells/x` to `cells/z`, and the times
`time/t`.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np

from mno_ext.data.formats.arrays import (
    Array,
    ReadOptions,
    Refused,
    check_memory,
    in_memory,
    unreadable,
)
from mno_ext.data.layouts import real_dtype

MESH, SUFFIXES = "mesh", ".vtu .vtk .xdmf .xmf .pvd .series"
POINT, CELL, TIME, CHANNEL = "point", "cell", "t", "channel"
PLACES = {POINT: "points", CELL: "cells"}  # the groups of their coordinates
AXES, TIMES = "xyz", "time/t"
_BLOCK = "points of cells/"


@dataclass(frozen=True, eq=False)
class Mesh:
    points: np.ndarray  # (n, 3)
    cells: Sequence[tuple[str, np.ndarray]]  # meshio's type of each block, and its (m, k) points

    @cached_property
    def centres(self) -> np.ndarray:
        return self.on_cells(self.points)

    def centres_of(self, cells: np.ndarray) -> np.ndarray:
        found, start = np.empty((len(cells), 3)), 0
        for _, block in self.cells:
            inside = (start <= cells) & (cells < start + len(block))
            found[inside], start = (
                self.points[block[cells[inside] - start]].mean(1),
                start + len(block),
            )
        return found

    def on_cells(self, values: np.ndarray) -> np.ndarray:
        """(n, ...) -> (m, ...): the mean over each cell's points."""
        return np.concatenate([values[block].mean(1) for _, block in self.cells])

    def on_points(self, values: np.ndarray) -> np.ndarray:
        """(m, ...) -> (n, ...): the mean over each point's cells, and NaN where it has none."""
        total = np.zeros((len(self.points), *values.shape[1:]))
        counts, start = np.zeros(len(self.points)), 0
        for _, block in self.cells:
            np.add.at(total, block, values[start : (start := start + len(block)), None])
            counts += np.bincount(block.ravel(), minlength=len(counts))
        return (total.T / np.where(counts > 0, counts, np.nan)).T


def open_mesh(path: Path) -> tuple[list[float] | None, list[Any]]:
    """The times, if the file is a series, and a meshio mesh for each."""
    import meshio

    suffix = path.suffix.lower()
    if suffix == ".pvd":
        sets = ElementTree.parse(path).iter("DataSet")
        return _series(path, [(each.get("timestep", "0"), each.attrib["file"]) for each in sets])
    if suffix == ".series":
        files = json.loads(path.read_text("utf-8-sig"))["files"]
        return _series(path, [(each["time"], each["name"]) for each in files])
    if suffix == ".vtu" and path.read_bytes().count(b"<Piece ") > 1:  # meshio keeps one's cells
        raise Refused("has several pieces; merge them, as ParaView's Merge Blocks does")
    if suffix == ".vtu":  # meshio.read would end the process on a damaged file
        return None, [meshio.vtu.read(str(path))]
    if suffix == ".vtk":
        with path.open("rb") as file:
            grid = re.search(rb"DATASET\s+(STRUCTURED|RECTILINEAR)", file.read(1024))
            file.seek(0)
            # meshio fails on grids in version 5.1, which writes them as 4.2 does.
            is_grid = grid and file.readline().startswith(b"# vtk DataFile Version 5")
            mesh = meshio.vtk._vtk_42.read(file) if is_grid else meshio.vtk.read(str(path))
        mesh.point_data, mesh.cell_data = (  # the format writes a space as %20
            {unquote(name): values for name, values in each.items()}
            for each in (mesh.point_data, mesh.cell_data)
        )
        return None, [mesh]
    grids = ElementTree.parse(path).iter("Grid")
    if not (series := [grid for grid in grids if grid.get("CollectionType") == "Temporal"]):
        return None, [meshio.xdmf.read(str(path))]
    return _xdmf_series(path, series)


def _series(path: Path, steps: Sequence[tuple[Any, str]]) -> tuple[list[float], list[Any]]:
    times, meshes = [float(time) for time, _ in steps], []
    if len(set(times)) < len(times) or not times:
        raise Refused("must list one file for each time; merge the parts of a time into one")
    for _, name in sorted(steps, key=lambda step: float(step[0])):
        if Path(name).suffix.lower() not in (".vtu", ".vtk") or not (path.parent / name).is_file():
            raise Refused(f"lists {name!r}, which is no .vtu or .vtk file that exists")
        meshes += open_mesh(path.parent / name)[1]
        if not np.array_equal(meshes[0].points, meshes[-1].points):
            raise Refused(f"has a mesh that changes in time, in {name!r}; convert its steps apart")
    return sorted(times), meshes


def _xdmf_series(path: Path, series: Sequence[Any]) -> tuple[list[float], list[Any]]:
    """Some solvers write a series for each field, which meshio reads one at a time."""
    import meshio

    steps: dict[float, Any] = {}
    with meshio.xdmf.TimeSeriesReader(path) as reader:
        points, cells = reader.read_points_cells()
        for collection in series:
            reader.collection = collection.findall("Grid")
            for number, grid in enumerate(reader.collection):
                reader.mesh_grid = grid
                if grid.find("Geometry") is not None and not np.array_equal(
                    reader.read_points_cells()[0], points
                ):
                    raise Refused("has a mesh that changes in time; convert its steps apart")
                reader.cells = cells
                time, on_points, on_cells = reader.read_data(number)
                mesh = steps.setdefault(time, meshio.Mesh(points, cells))
                mesh.point_data |= on_points
                mesh.cell_data |= on_cells
    return sorted(steps), [steps[time] for time in sorted(steps)]


def solid_blocks(mesh: Any) -> list[int]:
    """The blocks of the highest dimension. The others only mark boundaries."""
    highest = max((block.dim for block in mesh.cells if len(block)), default=0)
    return [k for k, block in enumerate(mesh.cells) if block.dim == highest and len(block)]


def geometry(mesh: Any) -> Mesh:
    points = np.pad(mesh.points, [(0, 0), (0, 3 - mesh.points.shape[1])])
    cells = []
    for block in (mesh.cells[k] for k in solid_blocks(mesh)):
        is_listed = block.type.startswith("polyhedron")  # by its faces
        nodes = np.array([np.unique(np.hstack(c)) for c in block.data] if is_listed else block.data)
        if nodes.min() < 0 or nodes.max() >= len(points):
            raise Refused(f"has a cell with a point beyond its {len(points)}")
        cells.append((block.type, nodes.astype(np.int64, copy=False)))
    return Mesh(points.astype(real_dtype(points.dtype), copy=False), cells)


def read_mesh(path: Path, stack: ExitStack, options: ReadOptions) -> Iterator[tuple[str, Array]]:
    times, steps = open_mesh(path)
    first = steps[0]
    mesh, blocks = geometry(first), solid_blocks(first)

    def held(values: np.ndarray, *dims: str) -> Array:
        return in_memory(values, dims)

    def field(frames: Sequence[np.ndarray | None], place: str) -> Array:
        if 1 < len(found := [frame for frame in frames if frame is not None]) < len(frames):
            return unreadable("is missing at some times")
        check_memory("the series", sum(frame.nbytes for frame in found))
        values = np.stack([frame.reshape(len(frame), -1) for frame in found])
        if values.shape[1] != (len(mesh.points) if place == POINT else count):
            return unreadable(f"has {values.shape[1]} values, which is not one for each {place}")
        dims = [TIME, place, CHANNEL]
        if values.shape[2] == 1:
            values, dims = values[..., 0], dims[:2]
        is_steady = times is None or len(found) < len(frames)  # or written once, as a load may be
        return held(values[0], *dims[1:]) if is_steady else held(values, *dims)

    for k, (kind, nodes) in enumerate(mesh.cells):
        yield f"{_BLOCK}{k} {kind}", replace(in_memory(nodes), listed=False)
    for k, axis in enumerate(AXES):
        yield f"{PLACES[POINT]}/{axis}", held(mesh.points[:, k], POINT)
    count, is_used = sum(len(nodes) for _, nodes in mesh.cells), any(s.cell_data for s in steps)
    for k, axis in enumerate(AXES) if count else ():
        fetch = partial(lambda k, index: mesh.centres[index[0], k], k)
        centres = Array((count,), mesh.points.dtype, fetch, (CELL,), listed=is_used)
        yield f"{PLACES[CELL]}/{axis}", centres
    if times is not None:
        yield TIMES, held(np.array(times), TIME)
    on_points = dict.fromkeys(name for step in steps for name in step.point_data)
    for name in on_points:
        yield name, field([step.point_data.get(name) for step in steps], POINT)
    for name in dict.fromkeys(name for step in steps for name in step.cell_data if blocks):
        frames = [step.cell_data.get(name) for step in steps]
        frames = [frame and np.concatenate([frame[k] for k in blocks]) for frame in frames]
        yield f"{PLACES[CELL]}/" * (name in on_points) + name, field(frames, CELL)
    for name, values in first.field_data.items() if times is None else ():
        if name not in on_points and name not in first.cell_data:
            yield name, in_memory(np.squeeze(values))


def mesh_of(arrays: Mapping[str, Array]) -> Mesh:
    """From what `read_mesh` gave."""
    points = np.stack([arrays[f"{PLACES[POINT]}/{axis}"].read() for axis in AXES], 1)
    blocks = [name for name in arrays if name.startswith(_BLOCK)]
    return Mesh(points, [(name.split()[-1], arrays[name].read()) for name in blocks])
