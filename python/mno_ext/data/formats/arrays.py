"""What every reader returns: arrays that are described at once and read in pieces, on demand."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

# The most that is held in memory from one file, or predicted into one array.
MAX_BYTES = 16 << 30
# Deflate cannot shrink data by more than 1032 times. An array above SMALL_BYTES that claims
# more than this is not in the file.
MAX_EXPANSION = 1100
SMALL_BYTES = 64 << 20
# The most arrays in one file, counting each cell and list entry.
MAX_ARRAYS = 1_000_000
MAX_NESTING = 16
PICKLED = (
    "holds pickled objects, which can run code when opened; if you trust the file, pass "
    "--allow-pickle to `mno inspect` and `mno convert`"
)

Index = tuple[slice, ...]  # one slice an axis, with a positive step


class Refused(ValueError):
    """A reader's own verdict, as opposed to a library's failure on damaged bytes."""


@dataclass(frozen=True)
class ReadOptions:
    """`header` is the line of a table that names its columns, from 1, or 0 if none does.

    The columns named in `texts` stay text, even if they look like numbers. In those named in
    `instants`, ISO dates become seconds since 1970.
    """

    allow_pickle: bool = False
    encoding: str = "utf-8-sig"
    delimiter: str | None = None
    decimal: str | None = None
    header: int | None = None
    sheet: str | None = None
    texts: frozenset[str] = frozenset()
    instants: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Array:
    """An array as its author saw it: MATLAB's axes are in MATLAB's order, in every version."""

    shape: tuple[int, ...]
    dtype: np.dtype
    fetch: Callable[[Index], Any]
    dims: tuple[str, ...] | None = None  # the names of the axes, where the format has them
    problem: str | None = None  # why it cannot be read as numbers; follows its name in a sentence
    unit: str | None = None  # as the file states it
    entries: tuple[str, ...] | None = None  # of a table's columns side by side, their names
    listed: bool = True  # False if it repeats the values of an array that is easier to use

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_text(self) -> bool:
        return self.dtype.kind == "U"

    def read(self, index: Index = ()) -> np.ndarray:
        """The values at slices of the leading axes."""
        return np.asarray(self.fetch(index + (slice(None),) * (len(self.shape) - len(index))))


def in_memory(values: np.ndarray, dims: tuple[str, ...] | None = None) -> Array:
    return Array(values.shape, values.dtype, values.__getitem__, dims)


def unreadable(problem: str, shape: tuple[int, ...] = ()) -> Array:
    def refuse(_: Index) -> None:
        raise Refused(problem)

    return Array(shape, np.dtype(object), refuse, problem=problem)


def too_large(shape: Sequence[int], itemsize: int, file_size: int) -> str | None:
    """The problem with an array that is far larger than the file which declares it."""
    declared = math.prod(shape) * itemsize
    if declared <= max(SMALL_BYTES, MAX_EXPANSION * file_size):
        return None
    return (
        f"declares the shape {tuple(shape)}, or {declared:,} bytes, in a file of {file_size:,}; "
        f"the limit is {MAX_EXPANSION} times the file's size"
    )


def check_memory(what: str, size: int) -> None:
    if size > MAX_BYTES:
        raise Refused(
            f"{what} needs {size:,} bytes and passes the limit of {MAX_BYTES >> 30} GiB in "
            "memory; HDF5 files may be larger"
        )


def child(parent: str, name: object) -> str:
    return f"{parent}/{name}" if parent else str(name)


def flatten(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Array]]:
    """The arrays in nested dictionaries, lists and object arrays, named like paths."""
    items: Iterable[tuple[Any, Any]]
    if depth > MAX_NESTING:
        raise Refused(f"{name} is nested more than {MAX_NESTING} deep")
    if isinstance(value, np.ndarray) and value.dtype.names:
        items = ((field, value[field]) for field in value.dtype.names)
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        yield from flatten(name, value.tolist(), depth + 1)
        return
    elif isinstance(value, Mapping) and value:
        items = value.items()
    elif isinstance(value, list | tuple) and not all(np.isscalar(item) for item in value):
        items = enumerate(value)
    else:
        yield name, _leaf(value)
        return
    for key, item in items:
        yield from flatten(child(name, key), item, depth + 1)


def _leaf(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_quantized or value.is_meta:
            return unreadable("is not a dense tensor")
        tensor = value.detach().resolve_conj().resolve_neg()
        if tensor.dtype == torch.complex32:
            tensor = tensor.to(torch.complex64)
        if tensor.is_floating_point() and tensor.element_size() < 4:  # numpy lacks most of these
            return Array(tuple(tensor.shape), np.dtype("f4"), lambda at: tensor[at].float().numpy())
        value = tensor.numpy()
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(np.result_type(value, np.float32)), np.nan)
    if isinstance(value, np.ndarray | list | tuple) or np.isscalar(value):
        return in_memory(np.asarray(value))
    return unreadable(f"is a {type(value).__name__}, not an array")


def blocks(shape: Sequence[int], at_most: int) -> Iterator[Index]:
    """Cover an array in row-major order, with boxes of at most so many entries (or one)."""
    steps = []
    for size in reversed(shape):
        steps.append(max(1, min(size, at_most)))
        at_most //= max(1, size)
    cuts = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, reversed(steps), strict=True)
    )
    return itertools.product(*cuts)
