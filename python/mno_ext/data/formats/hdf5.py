"""Read HDF5 files. Groups give names like `run/field`, and attributes like `run@nu`."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mno_ext.data.formats.arrays import (
    Array,
    Index,
    ReadOptions,
    child,
    in_memory,
    too_large,
    unreadable,
)
from mno_ext.data.formats.complex_values import PARTS, from_parts
from mno_ext.data.formats.conventions import ENCODING, UNITS, decoded, text, unit

# Chunks often span many samples. Without room for a whole layer of them, each would be
# decompressed again for every block of samples.
_CHUNK_CACHE = {"rdcc_nbytes": 192 << 20, "rdcc_nslots": 20011}
_FILTERS = {307: "bzip2", 32001: "blosc", 32004: "lz4", 32015: "zstd", 32026: "blosc2"}
NO_FILTER = (
    "is compressed with {}, for which no plugin is installed; save it with gzip, or set "
    "HDF5_PLUGIN_PATH to a folder that has the plugin"
)


def open_hdf5(path: Path, stack: ExitStack) -> Any:
    import h5py

    return stack.enter_context(h5py.File(path, "r", **_CHUNK_CACHE))


def read_hdf5(path: Path, stack: ExitStack, options: ReadOptions) -> Iterator[tuple[str, Array]]:
    import h5py

    file, size = open_hdf5(path, stack), path.stat().st_size
    yield from _attributes("", file)
    names: list[str] = []
    file.visit_links(names.append)
    for name in names:
        if isinstance(file.get(name, getlink=True), h5py.ExternalLink):
            yield name, unreadable("is a link to another file; name that file instead")
        elif (node := file.get(name)) is not None:
            if isinstance(node, h5py.Dataset):
                for field in [None] if _is_complex(node) else node.dtype.names or [None]:
                    array = dataset(node, size, field)
                    yield (child(name, field), array) if field else (name, _described(array, node))
            yield from _attributes(name, node)


def dataset(node: Any, file_size: int, field: str | None = None) -> Array:
    """A dataset, or one field of a table of records."""
    if field is None and _is_complex(node):
        return from_parts(*(dataset(node, file_size, part) for part in PARTS))
    shape, dtype = node.shape, node.dtype[field] if field else node.dtype
    if shape is None:
        return unreadable("is empty")
    if node.is_virtual or node.external:
        return unreadable("keeps its values in other files; name those instead", shape)
    if problem := too_large(shape, dtype.itemsize, file_size):
        return unreadable(problem, shape)
    if dtype.shape:
        return unreadable("has arrays for elements", shape)
    if not _written(node):
        return unreadable("was never written in full, and would be read as zeros", shape)
    if missing := _missing_filter(node):
        return unreadable(NO_FILTER.format(missing), shape)

    # A dataset has its own chunk cache, so those of a file with many are not kept open.
    file, name = node.file, node.name
    kept = node if node.nbytes > _CHUNK_CACHE["rdcc_nbytes"] // 16 else None

    def fetch(index: Index) -> np.ndarray:
        opened = file[name] if kept is None else kept
        values = opened.fields(field) if field else opened
        if not index or index[-1].step in (None, 1):
            return values[index]
        # HDF5 is many times slower than numpy at skipping along the last axis.
        return values[(*index[:-1], slice(index[-1].start, index[-1].stop))][..., :: index[-1].step]

    return Array(shape, dtype, fetch)


def _is_complex(node: Any) -> bool:
    """As MATLAB and Octave write it. h5py itself joins fields that are called r and i."""
    return node.dtype.names == PARTS and all(node.dtype[part].kind in "iuf" for part in PARTS)


def _described(array: Array, node: Any) -> Array:
    keys = (*ENCODING, *UNITS, "DIMENSION_LABELS")
    attributes = {key: node.attrs[key] for key in node.attrs if key in keys}
    labels = tuple(map(text, np.ravel(attributes.get("DIMENSION_LABELS", ""))))
    dims = labels if all(labels) and len(labels) == len(array.shape) else None
    return replace(decoded(array, attributes), dims=dims, unit=unit(attributes))


def _missing_filter(node: Any) -> str | None:
    """The name of a filter that some chunk went through, and that this HDF5 library lacks."""
    import h5py

    pipeline = node.id.get_create_plist()
    for position in range(pipeline.get_nfilters()):
        code = pipeline.get_filter(position)[0]
        if not h5py.h5z.filter_avail(code):
            chunks = map(node.id.get_chunk_info, range(node.id.get_num_chunks()))
            if not all(chunk.filter_mask >> position & 1 for chunk in chunks):  # 1 if skipped
                return _FILTERS.get(code, f"HDF5 filter {code}")
    return None


def _written(node: Any) -> bool:
    """False for what a solver declared and did not reach, unless that reads as NaN."""
    if node.size == 0 or (node.dtype.kind == "f" and np.isnan(node.fillvalue)):
        return True
    if node.chunks is None:
        return node.id.get_storage_size() > 0
    counts = (-(-size // chunk) for size, chunk in zip(node.shape, node.chunks, strict=True))
    return node.id.get_num_chunks() >= math.prod(counts)


def unwritten_and_unmarked(path: Path) -> set[str]:
    """The variables of a netCDF-4 file that have gaps, and no fill value to show them."""
    import h5py

    names = set()

    def check(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and node.dtype.kind in "iuf" and not _written(node):
            never = node.id.get_create_plist().get_fill_time() == h5py.h5d.FILL_TIME_NEVER
            if never or (node.dtype.itemsize == 1 and "_FillValue" not in node.attrs):
                names.add(name)

    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            file.visititems(check)
    return names


def text_attributes(path: Path) -> dict[str, list[str]]:
    """Those of the file and its groups, each as a list, under names like `group@key`."""
    import h5py

    found = {}

    def note(name: str, node: Any) -> None:
        for key in node.attrs if isinstance(node, h5py.Group) else ():
            if node.attrs.get_id(key).dtype.kind in "OS":
                found[f"{name}@{key}"] = list(map(text, np.ravel(node.attrs[key])))

    with h5py.File(path, "r") as file:
        note("", file)
        file.visititems(note)
    return found


def _attributes(name: str, node: Any) -> Iterator[tuple[str, Array]]:
    for key in node.attrs:
        stored = node.attrs.get_id(key)
        if stored.shape is not None and stored.dtype.kind in "biufc":
            yield f"{name}@{key}", in_memory(np.asarray(node.attrs[key]))
