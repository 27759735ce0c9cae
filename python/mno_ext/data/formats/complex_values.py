"""Complex arrays, which are used as two real ones: `p` is `p.real` and `p.imag`."""

import re
from dataclasses import replace

import numpy as np

from mno_ext.data.formats.arrays import Array, Index
from mno_ext.schema import split_unit

PARTS = ("real", "imag")
_PART = re.compile(r"(.+)[./](real|imag)", re.DOTALL)


def split_part(name: str) -> tuple[str, str | None]:
    """`p.real`, or `p/real`, as `p` and `real`."""
    match = _PART.fullmatch(name)
    return (match[1], match[2]) if match else (name, None)


def part_title(title: str, part: str) -> str:
    """`p.real [Pa]` for `p [Pa]`."""
    bare = split_unit(title)[0]
    return f"{bare}.{part}{title[len(bare) :]}"


def part_of(array: Array, part: str) -> Array:
    """A real array has both parts too, since MATLAB and COMSOL leave out zero imaginary parts."""
    if array.problem:
        return array
    return replace(
        array,
        dtype=np.empty(0, array.dtype).real.dtype,
        fetch=lambda index: getattr(array.read(index), part),
        entries=array.entries and tuple(part_title(entry, part) for entry in array.entries),
    )


def from_parts(real: Array, imag: Array) -> Array:
    """One array, for the two fields of a record."""
    if real.problem or imag.problem:
        return real if real.problem else imag
    dtype = np.result_type(real.dtype, imag.dtype, np.complex64)

    def fetch(index: Index) -> np.ndarray:
        values = real.read(index).astype(dtype)
        values.imag = imag.read(index)
        return values

    return replace(real, dtype=dtype, fetch=fetch)


def side_by_side(array: Array, new_axis: bool) -> Array:
    """All the real parts and then all the imaginary ones, along the last axis or a new one."""
    shape = (*array.shape, 2) if new_axis else (*array.shape[:-1], 2 * array.shape[-1])

    def fetch(index: Index) -> np.ndarray:
        values = array.read(index[:-1])
        values = values[..., None] if new_axis else values
        return np.concatenate([values.real, values.imag], -1)[..., index[-1]]

    return Array(shape, np.empty(0, array.dtype).real.dtype, fetch)
