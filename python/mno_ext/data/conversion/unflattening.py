"""An axis into which a grid was flattened, written `x:50*y:40`, becomes the grid's axes."""

import math
from dataclasses import replace

import numpy as np

from mno_ext.data.conversion.catalog import Match
from mno_ext.data.conversion.specs import Spec
from mno_ext.data.formats.arrays import Array, Index


def unflattened(spec: Spec, match: Match) -> Match:
    """The array with an axis for each of the spec's names."""
    array, written = match.array, spec.stored_axes()
    if not spec.factors or array.problem:
        return match
    for place, factors in reversed(list(enumerate(written))):
        if isinstance(factors, tuple) and factors in spec.factors:
            sizes = [size for _, size in factors]
            shape, total = match.array.shape, math.prod(sizes)
            fits = [k for k, size in enumerate(shape) if size == total]
            long = [k for k, size in enumerate(shape) if size > 1]
            for axes in (range(len(shape)), long):  # those of size one may have been left out
                if len(axes) == len(written):
                    fits = [k for k in fits if k == axes[place]]
                    break
            if len(fits) != 1:
                raise ValueError(
                    f"{match} has shape {shape}, but {spec} needs {total} entries along the axis "
                    "that it unflattens"
                )
            array = _split(array, fits[0], sizes)
    return replace(match, array=array)


def _split(array: Array, axis: int, sizes: list[int]) -> Array:
    """The last of the new axes varies fastest."""
    inner, after = math.prod(sizes[1:]), axis + len(sizes)

    def fetch(index: Index) -> np.ndarray:
        start, stop, step = index[axis].indices(sizes[0])
        values = array.read((*index[:axis], slice(start * inner, stop * inner), *index[after:]))
        values = values.reshape(*values.shape[:axis], -1, *sizes[1:], *values.shape[axis + 1 :])
        return values[(*[slice(None)] * axis, slice(None, None, step), *index[axis + 1 : after])]

    shape = (*array.shape[:axis], *sizes, *array.shape[axis + 1 :])
    return Array(shape, array.dtype, fetch, unit=array.unit)
