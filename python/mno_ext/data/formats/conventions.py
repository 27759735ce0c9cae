"""The attributes of the CF conventions, which netCDF files and many plain HDF5 files carry."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mno_ext.data.formats.arrays import Array, Index

_PACKING = {"scale_factor": 1, "add_offset": 0}
_FILLS = ("_FillValue", "missing_value")
ENCODING = (*_PACKING, *_FILLS, "_Unsigned")
UNITS = ("units", "unit", "calendar")
LIMITS = ("valid_range", "valid_min", "valid_max")
_USUAL_CALENDARS = ("", "standard", "gregorian", "proleptic_gregorian")


def text(attribute: Any) -> str:
    """The empty string for an attribute that is not one text."""
    value = np.asarray(attribute).item() if np.size(attribute) == 1 else None
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    return value.strip() if isinstance(value, str) else ""


def unit(attributes: Mapping[str, Any]) -> str | None:
    """As the file states it. Times stay numbers, so an unusual calendar is part of their unit."""
    plural, singular, calendar = (text(attributes.get(key)) for key in UNITS)
    if not (stated := plural or singular):
        return None
    return stated if calendar.lower() in _USUAL_CALENDARS else f"{stated} ({calendar})"


def decoded(array: Array, attributes: Mapping[str, Any], unwritten: Any = None) -> Array:
    """Unpacked, and NaN where missing, out of range, or stored as the value `unwritten`."""
    if array.problem or array.dtype.kind not in "iuf":
        return array
    numbers = {key: np.ravel(value) for key, value in attributes.items()}
    numbers = {key: v for key, v in numbers.items() if v.dtype.kind in "iuf" and v.size}
    packing = {key: numbers[key][0] for key in _PACKING if key in numbers}
    flag = text(attributes.get("_Unsigned")).lower()
    sign = {"_Unsigned": flag} if flag and array.dtype.kind != "f" else {}
    dtype = np.result_type(array.dtype, np.float32, *(value.dtype for value in packing.values()))

    def comparable(values: np.ndarray) -> np.ndarray:
        """An attribute may have more digits than the stored values, or the other sign."""
        if array.dtype.kind == "f" or (sign and values.dtype.kind != "f"):
            with np.errstate(over="ignore"):
                return _by_xarray(values.astype(array.dtype), sign)
        return values

    fills = [v for key in _FILLS if key in numbers for v in comparable(numbers[key]) if v == v]
    limits = {key: numbers[key] for key in LIMITS if key in numbers}
    if not (packing or sign or fills or limits) and unwritten is None:
        return array
    encoding: dict[str, Any] = sign | ({"missing_value": fills} if fills else {})
    if packing:  # xarray computes in the type of these two, which may be too narrow
        encoding |= {key: dtype.type(value) for key, value in (_PACKING | packing).items()}

    def fetch(index: Index) -> np.ndarray:
        stored = array.read(index)
        values = _by_xarray(stored, encoding).astype(dtype, copy=False)
        # xarray knows neither of these rules.
        invalid = np.False_ if unwritten is None else stored == unwritten
        for key, ends in limits.items():
            if packing and ends.dtype.kind == "f" != array.dtype.kind:  # in unpacked units
                checked = values
            else:
                checked, ends = _by_xarray(stored, sign), comparable(ends)
            invalid = invalid | (key != "valid_max") & (checked < ends[0])
            invalid = invalid | (key != "valid_min") & (checked > ends[-1])
        return np.where(invalid, dtype.type("nan"), values) if invalid.any() else values

    return replace(array, dtype=dtype, fetch=fetch)


def _by_xarray(stored: np.ndarray, encoding: Mapping[str, Any]) -> np.ndarray:
    if not encoding:
        return stored
    import xarray

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multiple fill values")
        piece = xarray.Dataset({"values": ("entry", stored.ravel(), encoding)})
        return xarray.decode_cf(piece, decode_times=False)["values"].values.reshape(stored.shape)
