"""Read MATLAB files. Structs give names like `s/field`, and cell arrays like `c/0`."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from mno_ext.data.formats.arrays import (
    MAX_NESTING,
    Array,
    ReadOptions,
    Refused,
    check_memory,
    child,
    in_memory,
    too_large,
    unreadable,
)
from mno_ext.data.formats.hdf5 import dataset, open_hdf5

_NUMERIC = {"double", "single", "logical"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def read_mat(path: Path, stack: ExitStack, options: ReadOptions) -> Iterator[tuple[str, Array]]:
    """Versions up to 7, which are read whole."""
    import scipy.io

    wanted, total = [], 0
    for name, shape, kind in scipy.io.whosmat(path, appendmat=False):
        itemsize = np.dtype(kind).itemsize if kind in _NUMERIC - {"logical"} else 1
        if kind not in _NUMERIC | {"struct", "cell"}:
            yield name, _other_class(kind)
        elif problem := too_large(shape, itemsize, path.stat().st_size):
            yield name, unreadable(problem, shape)
        else:
            wanted.append(name)
            total += math.prod(shape) * itemsize
    check_memory("the file", total)
    variables = scipy.io.loadmat(path, appendmat=False, variable_names=wanted)
    for name in wanted:
        yield from _variable(name, variables[name])


def _variable(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    if type(value) is not np.ndarray or value.dtype.kind == "U":
        yield name, _other_class("char" if type(value) is np.ndarray else "sparse or object")
    elif value.dtype.names:
        for number, record in enumerate(value.ravel("F")):
            prefix = name if value.size == 1 else child(name, number)
            for field in value.dtype.names:
                yield from _variable(child(prefix, field), record[field])
    elif value.dtype.hasobject:
        for number, cell in enumerate(value.ravel("F")):
            yield from _variable(child(name, number), cell)
    else:
        yield name, in_memory(value) if value.size else unreadable("is empty")


def read_mat73(path: Path, stack: ExitStack, options: ReadOptions) -> Iterator[tuple[str, Array]]:
    """Version 7.3: HDF5, with the axes of every array reversed."""
    import h5py

    file, size = open_hdf5(path, stack), path.stat().st_size

    def is_references(node: Any) -> bool:
        return isinstance(node, h5py.Dataset) and h5py.check_ref_dtype(node.dtype) is not None

    def targets(node: Any) -> Iterator[tuple[int, Any]]:
        return enumerate(file[reference] for reference in dataset(node, size).read().ravel())

    def walk(name: str, node: Any, depth: int) -> Iterator[tuple[str, Array]]:
        if depth > MAX_NESTING:
            raise Refused(f"{name} is nested more than {MAX_NESTING} deep")
        kind = np.asarray(node.attrs.get("MATLAB_class", "double"), str).item()
        if "MATLAB_empty" in node.attrs:
            yield name, unreadable("is empty")
        elif "MATLAB_sparse" in node.attrs:
            yield name, _other_class("sparse")
        elif isinstance(node, h5py.Group):
            for key in node:
                if key.startswith("#") or not isinstance(
                    node.get(key, getlink=True), h5py.HardLink
                ):
                    continue
                if is_references(node[key]) and "MATLAB_class" not in node[key].attrs:
                    for number, target in targets(node[key]):  # a field of a struct array
                        yield from walk(f"{name}/{number}/{key}", target, depth + 1)
                else:
                    yield from walk(child(name, key), node[key], depth + 1)
        elif is_references(node):
            for number, target in targets(node):
                yield from walk(child(name, number), target, depth + 1)
        elif kind not in _NUMERIC:
            yield name, _other_class(kind)
        else:
            yield name, _transposed(dataset(node, size))

    yield from walk("", file, 0)


def _transposed(array: Array) -> Array:
    return Array(
        array.shape[::-1], array.dtype, lambda at: array.read(at[::-1]).T, problem=array.problem
    )


def _other_class(kind: str) -> Array:
    return unreadable(f"is a MATLAB {kind} value, not a full numeric array")
