"""Datasets to and from files."""

import itertools
import os
import re
import shlex
import warnings
import zipfile
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from mno_ext.data.dataset import Dataset, Samples
from mno_ext.data.descriptions import DESCRIPTIONS
from mno_ext.data.formats.arrays import Array, check_memory
from mno_ext.data.formats.arrays import in_memory as held
from mno_ext.data.formats.source import Source
from mno_ext.data.formats.writer import VERSION, VERSION_KEY, ArrayWriter, write_arrays
from mno_ext.data.geometry.runs import BYTES, SPANS, Runs
from mno_ext.data.layouts import find_layout
from mno_ext.data.run_names import BadRuns
from mno_ext.data.stored import OnDisk

_USERS_NAMES = (*Samples._fields, *DESCRIPTIONS)
NAMES = (*_USERS_NAMES, "schema", "source_rows", BYTES, SPANS)
# Above this, the arrays of a format that can be read in pieces stay on disk.
IN_MEMORY_BYTES = 512 << 20
# Even then an array up to this size is loaded, unless it is y.
SMALL_ARRAY_BYTES = 64 << 20
_READ_IN_PIECES = ("HDF5", "MATLAB 7.3", "netCDF")


def load_data(
    path: str | os.PathLike[str], *, in_memory: bool | None = None, bad_runs: BadRuns = "stop"
) -> Dataset:
    """Read a standard layout from an .npz, HDF5, MATLAB, netCDF or PyTorch file.

    The large arrays of an HDF5, netCDF or MATLAB 7.3 file stay on disk if `in_memory` is False,
    and by default if the file holds more than 512 MiB. Runs with NaN or infinity are an error,
    unless `bad_runs` is "drop".
    """
    source, data = Source(path), None
    try:
        data = _load(source, in_memory, bad_runs)
    except ValueError as error:
        notes = getattr(error, "__notes__", ())
        message = ". ".join([str(error).removeprefix(f"{source.path}: "), *notes])
        raise ValueError(f"{source.path}: {message}") from error.__cause__
    finally:
        if data is None or not data.on_disk:
            source.close()
    return data


def standard_arrays(source: Source) -> tuple[dict[str, Array], dict[str, tuple[int, ...]]]:
    """The file's arrays and the shapes to read them in, if it is in a standard layout."""
    _check_version(source)
    found = {name: source.arrays[name] for name in NAMES if name in source.arrays}
    if not has_schema(source):  # then these are a user's own, and mean something else
        found = {name: array for name, array in found.items() if name in _USERS_NAMES}
    for name, array in found.items():
        if array.problem:
            raise ValueError(f"{name} {array.problem}")
    try:
        _check_names(found, _other_names(source))
        shapes = {name: found[name].shape for name in Samples._fields if name in found}
        if source.format.startswith("MATLAB"):
            shapes = _matlab_shapes(shapes)
        find_layout(shapes)
    except ValueError as error:
        command = shlex.join(["mno", "inspect", str(source.path)])
        raise ValueError(f"{error}\n`{command}` shows how to convert this file") from None
    return found, shapes


def has_schema(source: Source) -> bool:
    schema = source.arrays.get("schema")
    return schema is not None and schema.dtype == np.uint8 and len(schema.shape) == 1


def _load(source: Source, in_memory: bool | None, bad_runs: BadRuns) -> Dataset:
    found, shapes = standard_arrays(source)
    records, spans = found.pop(BYTES, None), found.pop(SPANS, None)
    shapes |= {name: found[name].shape for name in found.keys() & {"source_rows"}}
    sizes = {name: array.size * max(4, array.dtype.itemsize) for name, array in found.items()}
    if in_memory is None:
        in_memory = source.format not in _READ_IN_PIECES or sum(sizes.values()) <= IN_MEMORY_BYTES
    elif not in_memory and source.format not in _READ_IN_PIECES:
        raise ValueError(f"a {source.format} file cannot stay on disk; convert it to .h5")
    stays = [
        name
        for name, shape in shapes.items()
        if not in_memory
        and name != "source_rows"
        and (name == "y" or found[name].nbytes > SMALL_ARRAY_BYTES)
        and len(shape) > (2 if name == "x" else 1)
        and shape == found[name].shape
    ]
    check_memory("the data", sum(size for name, size in sizes.items() if name not in stays))
    arrays: dict[str, Any] = {
        name: array if name in stays else array.read().reshape(shapes.get(name, -1))
        for name, array in found.items()
    }
    data = Dataset(**arrays, bad_runs=bad_runs)
    if records is not None and spans is not None:
        if not stays:
            check_memory("the runs' own meshes and sensors", records.nbytes)
        data.runs = Runs(records if stays else held(records.read()), spans.read(), len(data))
    absent, others = [name for name in ("alpha", "u") if name not in found], _other_names(source)
    if absent and others:
        message = f"{source.path} has no array {absent[0]}; ignoring {listed(others)}"
        warnings.warn(message, stacklevel=3)
    return data


def _other_names(source: Source) -> list[str]:
    return [name for name in source.arrays if name not in NAMES and "@" not in name]


def listed(names: Collection[str], at_most: int = 12) -> str:
    shown = ", ".join(repr(name[:40]) for name in itertools.islice(names, at_most)) or "no arrays"
    return shown + (", ..." if len(names) > at_most else "")


def _check_names(found: Collection[str], others: Collection[str]) -> None:
    # An optional array under a near name would be left out, and the model would be wrong.
    for name in _USERS_NAMES:
        near = re.compile(rf"{name}(s|_?0|/0)?", re.IGNORECASE)
        for other in others if name not in found else ():
            if near.fullmatch(other.strip()):
                raise ValueError(f"array {name} is missing, but there is {other!r}; rename it")
    if "x" not in found:
        raise ValueError(f"array x is missing; the file holds {listed([*found, *others])}")
    if "alpha" not in found and "u" not in found:
        raise ValueError("alpha and u are both missing; at least one is needed")


def _check_version(source: Source) -> None:
    version = VERSION
    if attribute := source.arrays.get(f"@{VERSION_KEY}"):
        version = int(attribute.read().max())
    elif source.format == ".npz":
        with zipfile.ZipFile(source.path) as archive:
            if match := re.fullmatch(VERSION_KEY.encode() + rb"=(\d{1,9})", archive.comment):
                version = int(match[1])
    if version > VERSION:
        raise ValueError(f"is in data format {version}, newer than {VERSION}; update mno-ext")


def _matlab_shapes(shapes: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """MATLAB has no vectors, and drops a last axis of size one. Restore what fits."""
    choices = {name: [shape] for name, shape in shapes.items()}
    for name, shape in shapes.items():
        if name in ("alpha", "x", "mask") and len(shape) == 2 and shape[0] == 1 < shape[1]:
            choices[name].append(shape[1:])
        elif name == "mask" and shape[1:] == (1,):
            choices[name].append(shape[:1])
        elif name == "x" and shape[-1] > 1:
            choices[name].append((*shape, 1))
    fitting = []
    for choice in itertools.product(*choices.values()):
        try:
            find_layout(reading := dict(zip(shapes, choice, strict=True)))
        except ValueError:
            continue
        fitting.append(reading)
    if len(fitting) > 1:
        name = next(name for name in shapes if fitting[0][name] != fitting[1][name])
        raise ValueError(f"{name} could be read as {fitting[0][name]} or as {fitting[1][name]}")
    return fitting[0] if fitting else shapes


def save_data(data: Dataset, path: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Write .npz or HDF5 (.h5), atomically. An existing file is an error unless `overwrite`."""
    with write_arrays(path, overwrite) as writer:
        for name in data.arrays():
            copy_array(data, name, writer)
        for name, sizes in data.descriptions().items():
            writer.put(name, sizes)
        writer.put("schema", data.schema.to_bytes())
        if data.source_rows is not None:
            writer.put("source_rows", data.source_rows)
        if data.runs is not None:
            data.runs.write(writer)


def copy_array(data: Dataset, name: str, writer: ArrayWriter) -> tuple[int, ...]:
    """Write one of a dataset's arrays, and return its shape."""
    values = getattr(data, name)
    if isinstance(values, OnDisk):
        writer.declare(name, values.shape, torch.empty(0, dtype=values.dtype).numpy().dtype)
        for _, rows in data.row_blocks(name):
            writer.append(name, rows)
    else:
        writer.put(name, values)
    return tuple(values.shape)


def save_arrays(
    arrays: Mapping[str, np.ndarray], path: str | os.PathLike[str], overwrite: bool = False
) -> None:
    with write_arrays(path, overwrite) as writer:
        for name, values in arrays.items():
            writer.put(name, values)
