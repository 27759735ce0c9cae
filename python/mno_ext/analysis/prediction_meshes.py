"""Write predictions onto the meshes that they were asked for, to be opened in ParaView."""

import copy
import os
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from mno_ext.analysis.bands import has_bands
from mno_ext.analysis.cautions import Cautions
from mno_ext.analysis.prediction import Band, Predictor
from mno_ext.data import Dataset
from mno_ext.data.conversion.catalog import natural
from mno_ext.data.conversion.meshes import mesh_columns
from mno_ext.data.formats import mesh_writer
from mno_ext.data.formats.meshes import CELL, SUFFIXES, Mesh, geometry, open_mesh, solid_blocks
from mno_ext.data.geometry.runs import mesh_from
from mno_ext.models import Surrogate
from mno_ext.schema import split_unit

Fields = dict[str, np.ndarray]
_COMPONENT = re.compile(r"\[\d+\]$")


def write_meshes(
    model: Surrogate,
    data: Dataset,
    path: str | os.PathLike[str],
    overwrite: bool = False,
    files: Sequence[str | os.PathLike[str]] = (),
) -> tuple[dict[Path, list[str]], Cautions]:
    """A file for each sample, with the names of its new fields. Meshes among `files`, which the
    data was read from, keep the fields that they have."""
    predictor = Predictor(model, data)
    place, columns = mesh_columns(model.schema)
    if not columns:
        raise ValueError("the model's outputs are not on a mesh; write a .csv, .npz or .h5 file")
    if not (data.runs and data.runs.has_meshes) and not model.schema.mesh:
        raise ValueError("the model has no mesh of its own, so give it one to predict on")
    originals = sorted(
        (p for p in map(Path, files) if p.suffix.lower() in SUFFIXES.split()), key=natural
    )
    others = [k for k in range(model.x_dim) if k not in columns]
    if len(others) > 1:
        raise ValueError("a mesh holds only one coordinate beside its own, which is the time")
    paths, written = _paths(predictor, Path(path)), {}
    for each in paths:
        if each.exists() and (not overwrite or any(map(each.samefile, files))):
            raise ValueError(
                f"{each} exists; choose another --out" + ", or pass --overwrite" * (not overwrite)
            )
    for sample, out in enumerate(paths):
        x = predictor.aligned.block(sample, sample + 1).x.numpy().reshape(data.points, -1)
        fields = _fields(predictor, sample)
        old_times, steps = (
            open_mesh(originals[sample])
            if len(originals) == len(data)
            else _bare(predictor, sample)
        )
        mesh, axes = geometry(steps[0]), list(columns.values())
        wanted = (mesh.centres if place == CELL else mesh.points)[:, axes]
        exists = np.isfinite(x).all(1)
        times = np.unique(x[exists][:, others]).tolist() if others else [0.0]
        frames = []
        for time in times:
            rows = np.flatnonzero(exists & (x[:, others] == time).all(1))
            near = abs(np.array(old_times or [0]) - time).argmin()
            frame = on_mesh(
                x[rows][:, list(columns)], wanted, {k: v[rows] for k, v in fields.items()}
            )
            frames.append(_with_fields(steps[near], mesh, place, frame))
            frames[-1].point_data["unsupported"] = np.full(
                len(mesh.points), predictor.unsupported[sample].item(), np.uint8
            )
        mesh_writer.write(out, times, frames, overwrite)
        written[out] = [*fields, "unsupported"]
    predictor.cautions.warn(model.clip)
    return written, predictor.cautions


def _paths(predictor: Predictor, path: Path) -> list[Path]:
    count = len(predictor.data)
    if count == 1:
        return [path]
    names = next(iter(predictor.data.schema.samples.values()), ())
    stems = [re.sub(r"[^\w.-]", "_", re.sub(r"\.[A-Za-z.]+$", "", name)) for name, _ in names]
    if len({stem.lower() for stem in stems}) != count:
        stems = [f"{number:0{len(str(count - 1))}}" for number in range(count)]
    return [path.with_name(f"{path.stem}_{stem}{path.suffix}") for stem in stems]


def _bare(predictor: Predictor, sample: int) -> tuple[None, list[Any]]:
    """The mesh that the data file or the model keeps, which has no fields."""
    import meshio

    runs = predictor.data.runs
    mesh = (runs and runs.mesh(sample)) or mesh_from(predictor.model.schema.mesh or {})
    if any(kind.startswith("polyhedron") for kind, _ in mesh.cells):
        raise ValueError("the faces of polyhedra are not kept, so give the mesh's own file")
    return None, [meshio.Mesh(mesh.points, list(mesh.cells))]


def _fields(predictor: Predictor, sample: int) -> Fields:
    """(J,) or (J, components), by name."""
    block, data = range(sample, sample + 1), predictor.data
    arrays = predictor.band(block) if has_bands(predictor.model) else [predictor.values(block)]
    kinds = {kind: each[0].numpy() for kind, each in zip(Band._fields, arrays, strict=False)}
    if (truth := data.block(sample, sample + 1).y) is not None:
        kinds["true"] = truth.numpy().reshape(kinds["y"].shape)
        kinds["error"] = kinds["y"] - kinds["true"]
    found = {}
    for title, channels in _vectors(predictor.channel_names):
        plain = split_unit(title)[0]
        for kind, values in kinds.items():
            name = title if kind == "y" else title.replace(plain, f"{plain}_{kind}", 1)
            found[name] = values[:, channels if len(channels) > 1 else channels[0]]
    return found


def _vectors(names: Sequence[str]) -> Iterator[tuple[str, list[int]]]:
    """`U[0]`, `U[1]` and `U[2]` are one field again."""
    for whole, group in groupby(range(len(names)), lambda k: _COMPONENT.sub("", names[k])):
        channels = list(group)
        if [names[k] for k in channels] == [f"{whole}[{k}]" for k in range(len(channels))]:
            yield whole, channels
        else:
            yield from ((names[k], [k]) for k in channels)


def on_mesh(points: np.ndarray, wanted: np.ndarray, fields: Fields) -> Fields:
    """At the mesh's own places, and NaN at those that were not predicted."""
    if np.array_equal(points, wanted):
        return fields
    gaps, nearest = scipy.spatial.KDTree(points).query(wanted)
    is_there = gaps <= 1e-6 * abs(wanted).max()
    return {
        name: np.where(is_there, values[nearest].T, np.nan).T for name, values in fields.items()
    }


def _with_fields(original: Any, mesh: Mesh, place: str, fields: Fields) -> Any:
    """Fields of the cells are also given at the points, as the mean of the cells around."""
    result, solid = copy.copy(original), solid_blocks(original)
    result.cell_data = {k: v for k, v in original.cell_data.items() if k not in fields}
    for name, values in fields.items() if place == CELL else ():
        pieces = np.split(values, np.cumsum([len(original.cells[k]) for k in solid]))
        result.cell_data[name] = [
            pieces[solid.index(k)]
            if k in solid
            else np.full((len(block), *values.shape[1:]), np.nan)
            for k, block in enumerate(original.cells)
        ]
    on_points = {k: mesh.on_points(v) for k, v in fields.items()} if place == CELL else fields
    result.point_data = original.point_data | on_points
    return result
