"""An array that stays on disk, whose chosen rows are read in few and large reads."""

import itertools
import math
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from mno_ext.data.formats.arrays import Array

# Reading through a gap of up to this size costs less than another call of the library.
_GAP_BYTES = 128 << 10
# The largest single read, unless one row is larger.
_READ_BYTES = 16 << 20


class OnDisk:
    """Stands in a dataset for an array that was not loaded. It has a shape and a dtype only."""

    def __init__(self, name: str, array: Array, dtype: torch.dtype) -> None:
        self.name, self.array, self.dtype = name, array, dtype
        self.shape, self.ndim = torch.Size(array.shape), len(array.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"OnDisk({self.name}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def _refusal(self) -> str:
        return (
            f"{self.name} is on disk; read it with the dataset's take, block or chunks, or pass "
            "in_memory=True to load_data"
        )

    def __getitem__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(self._refusal())

    __array__ = __getitem__

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(self._refusal() if hasattr(Tensor, name) and name[0] != "_" else name)


def read_rows(array: Array, axes: int, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Rows by their number over the first one or two axes, in any order and with repeats."""
    leading, rest = array.shape[:axes], array.shape[axes:]
    row_bytes = math.prod(rest) * array.dtype.itemsize
    # Whole tasks are read where they are small, and otherwise no read leaves its task.
    per_task = leading[-1] if axes == 2 else 1
    by_task = axes == 1 or per_task * row_bytes <= _GAP_BYTES
    step = per_task if by_task else 1
    order = rows.numpy().argsort(kind="stable")
    wanted = rows.numpy()[order]
    units, unit_bytes = wanted // step, step * row_bytes
    cuts = np.diff(units) > 1 + _GAP_BYTES // unit_bytes
    cuts |= np.diff(units // max(1, _READ_BYTES // unit_bytes)) > 0
    if not by_task:
        cuts |= np.diff(wanted // per_task) > 0

    result = torch.empty(len(rows), *rest, dtype=dtype)
    edges = [0, *(np.flatnonzero(cuts) + 1), len(rows)] if len(rows) else []
    for begin, end in itertools.pairwise(edges):
        first, count = int(units[begin]), int(units[end - 1] - units[begin]) + 1
        if by_task:
            values = array.read((slice(first, first + count),))
        else:
            task, start = divmod(first, per_task)
            values = array.read((slice(task, task + 1), slice(start, start + count)))
        values, picked = values.reshape(-1, *rest), wanted[begin:end] - first * step
        everything = len(picked) == len(values) and (np.diff(picked) == 1).all()
        result.numpy()[order[begin:end]] = values if everything else values[picked]
    return result
