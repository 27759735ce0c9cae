"""Read netCDF files, with packed values unpacked and fill values as NaN."""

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
    Refused,
    child,
    in_memory,
    too_large,
    unreadable,
)
from mno_ext.data.formats.complex_values import from_parts
from mno_ext.data.formats.conventions import ENCODING, LIMITS, UNITS, decoded, unit
from mno_ext.data.formats.hdf5 import NO_FILTER, unwritten_and_unmarked

_BYTES_A_STRING = 16  # the least that one takes in a file
_COMPLEX = (("r", "i"), ("re", "im"), ("real", "imag"))  # the fields of a record


def read_netcdf(path: Path, stack: ExitStack, options: ReadOptions) -> Iterator[tuple[str, Array]]:
    import netCDF4

    gaps = unwritten_and_unmarked(path)
    # An absolute path, because the library would fetch one that looks like a URL.
    file = stack.enter_context(netCDF4.Dataset(path.resolve()))
    file.set_auto_maskandscale(False)
    file.set_auto_chartostring(False)
    if file.data_model.startswith("NETCDF3"):
        _check_length(path, file)
    for name, array in _group("", file, path.stat().st_size):
        if name in gaps and not array.problem:
            array = unreadable("was never written in full, and has no fill value", array.shape)
        yield name, array


def _check_length(path: Path, file: Any) -> None:
    """The netCDF library reads zeros past the end of a classic file; SciPy's reader fails."""
    import scipy.io

    declared = sum(variable.size * variable.dtype.itemsize for variable in file.variables.values())
    if declared > path.stat().st_size:
        raise Refused(f"is cut off: it declares {declared:,} bytes, more than it holds")
    if file.data_model != "NETCDF3_64BIT_DATA":
        with path.open("rb") as stream:
            scipy.io.netcdf_file(stream, mmap=True).close()


def _group(prefix: str, group: Any, file_size: int) -> Iterator[tuple[str, Array]]:
    for key in group.ncattrs():
        if (value := np.asarray(group.getncattr(key))).dtype.kind in "iuf":
            yield f"{prefix}@{key}", in_memory(value)
    for name, variable in group.variables.items():
        yield child(prefix, name), _variable(variable, file_size)
    for name, inner in group.groups.items():
        yield from _group(child(prefix, name), inner, file_size)


def _variable(variable: Any, file_size: int) -> Array:
    import netCDF4

    dtype = np.dtype(variable.dtype)
    fields = tuple(name.lower() for name in dtype.names or ())
    is_complex = fields in _COMPLEX and all(dtype[k].kind in "iuf" for k in (0, 1))
    if dtype.kind != "U" and not is_complex and not isinstance(variable.datatype, np.dtype):
        return unreadable("must hold real numbers, but holds records or lists", variable.shape)
    if problem := too_large(variable.shape, dtype.itemsize or _BYTES_A_STRING, file_size):
        return unreadable(problem, variable.shape)
    keys = (*ENCODING, *LIMITS, *UNITS)
    attributes = {key: variable.getncattr(key) for key in variable.ncattrs() if key in keys}

    def fetch(index: Index) -> np.ndarray:
        try:
            return variable[index or ...]
        except RuntimeError as error:
            if "undefined filter" in str(error):
                raise Refused(NO_FILTER.format("an HDF5 filter")) from None
            raise

    stored = Array(variable.shape, dtype, fetch, variable.dimensions, unit=unit(attributes))
    if is_complex:
        return from_parts(*(_field(stored, name) for name in dtype.names or ()))
    if dtype.kind in "SU":
        return _texts(stored, variable.name)
    # Bytes have no spare value by default, or 255 in an image would count as missing.
    has_default = "_FillValue" not in attributes and (
        dtype.itemsize > 1 or "missing_value" in attributes
    )
    unwritten = dtype.type(netCDF4.default_fillvals[dtype.str[1:]]) if has_default else None
    return decoded(stored, attributes, unwritten)


def _field(records: Array, name: str) -> Array:
    return replace(records, dtype=records.dtype[name], fetch=lambda at: records.read(at)[name])


def _texts(stored: Array, name: str) -> Array:
    """Strings; or characters, whose last axis spells each string unless they name its entries."""
    spelt = stored.dtype.kind == "S" and stored.dims not in ((), (name,))
    rank = len(stored.shape) - spelt

    def fetch(index: Index) -> np.ndarray:
        values = stored.read(index)
        if spelt:
            values = np.ascontiguousarray(values).view(f"S{values.shape[-1]}")[..., 0]
        if stored.dtype.kind == "S":
            values = np.char.decode(values, "utf-8", "backslashreplace")
        return np.char.strip(np.asarray(values, str))

    shape, dims = stored.shape[:rank], (stored.dims or ())[:rank]
    if not stored.size:
        return unreadable("is empty", shape)
    first = str(np.ravel(fetch((slice(1),) * len(shape)))[0])
    problem = f"holds text, such as {first[:40]!r}"
    return replace(
        stored, shape=shape, dims=dims, dtype=np.dtype(str), fetch=fetch, problem=problem
    )
