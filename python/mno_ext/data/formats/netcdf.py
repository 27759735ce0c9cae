"""Read netCDF files, with packed values unpacked and fill values as NaN."""

from collections.abc import Iterator
from contextlib import ExitStack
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


def read_netcdf(path: Path, stack: ExitStack, options: ReadOptions) -> Iterator[tuple[str, Array]]:
    import netCDF4

    # An absolute path, because the library would fetch one that looks like a URL.
    file = stack.enter_context(netCDF4.Dataset(path.resolve()))
    if file.data_model.startswith("NETCDF3"):
        _check_length(path, file)
    yield from _group("", file, path.stat().st_size)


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
    if not isinstance(variable.datatype, np.dtype) or variable.dtype.kind not in "iuf":
        return unreadable("must hold real numbers, but holds text or records", variable.shape)
    if problem := too_large(variable.shape, variable.dtype.itemsize, file_size):
        return unreadable(problem, variable.shape)
    attributes = variable.ncattrs()
    packing = [variable.getncattr(k) for k in ("scale_factor", "add_offset") if k in attributes]
    dtype = np.result_type(variable.dtype, np.float32, *(np.asarray(v).dtype for v in packing))
    if variable.dtype.itemsize == 1 and not {"_FillValue", "missing_value"} & set(attributes):
        variable.set_auto_mask(False)  # or 255, in an image, would count as missing

    def fetch(index: Index) -> np.ndarray:
        return np.ma.filled(np.ma.asarray(variable[index or ...]).astype(dtype), np.nan)

    return Array(variable.shape, dtype, fetch, variable.dimensions)
