"""Read HDF5 files. Groups give names like `run/field`, and attributes like `run@nu`."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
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

# Chunks often span many samples. Without room for a whole layer of them, each would be
# decompressed again for every block of samples.
_CHUNK_CACHE = {"rdcc_nbytes": 192 << 20, "rdcc_nslots": 20011}
_PACKING = {"scale_factor": np.float32(1), "add_offset": np.float32(0)}
_CONVENTIONS = (*_PACKING, "_FillValue", "missing_value")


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
                for field in node.dtype.names or [None]:
                    array = dataset(node, size, field)
                    yield (child(name, field), array) if field else (name, _unpacked(array, node))
            yield from _attributes(name, node)


def dataset(node: Any, file_size: int, field: str | None = None) -> Array:
    """A dataset, or one field of a table of records."""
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


def _unpacked(array: Array, node: Any) -> Array:
    """Follow the attributes of netCDF's conventions, which plain HDF5 files also carry."""
    keys = [key for key in _CONVENTIONS if key in node.attrs]
    found = {key: np.asarray(node.attrs[key]).ravel() for key in keys}
    found = {key: value for key, value in found.items() if value.dtype.kind in "iuf" and value.size}
    if not found or array.problem or array.dtype.kind not in "iuf":
        return array
    packing = [found.pop(key, [neutral])[0] for key, neutral in _PACKING.items()]
    dtype = np.result_type(array.dtype, np.float32, *packing)
    missing = np.concatenate([np.empty(0, array.dtype), *found.values()])
    if array.dtype.kind == "f":  # the attribute may have more digits than the values
        missing = missing.astype(array.dtype)

    def fetch(index: Index) -> np.ndarray:
        values = array.read(index)
        unpacked = values.astype(dtype) * packing[0] + packing[1]
        return np.where(np.isin(values, missing), dtype.type("nan"), unpacked)

    return Array(array.shape, dtype, fetch)


def _written(node: Any) -> bool:
    """False for what a solver declared and did not reach, unless that reads as NaN."""
    if node.size == 0 or (node.dtype.kind == "f" and np.isnan(node.fillvalue)):
        return True
    if node.chunks is None:
        return node.id.get_storage_size() > 0
    counts = (-(-size // chunk) for size, chunk in zip(node.shape, node.chunks, strict=True))
    return node.id.get_num_chunks() >= math.prod(counts)


def _attributes(name: str, node: Any) -> Iterator[tuple[str, Array]]:
    for key in node.attrs:
        stored = node.attrs.get_id(key)
        if stored.shape is not None and stored.dtype.kind in "biuf":
            yield f"{name}@{key}", in_memory(np.asarray(node.attrs[key]))
