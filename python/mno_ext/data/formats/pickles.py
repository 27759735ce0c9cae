"""Read PyTorch files, as weights only, and pickles if the user allows them."""

import pickle
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from mno_ext.data.formats.arrays import (
    PICKLED,
    Array,
    ReadOptions,
    Refused,
    check_memory,
    flatten,
    too_large,
    unreadable,
)


def read_torch(path: Path, stack: ExitStack, options: ReadOptions) -> Iterator[tuple[str, Array]]:
    mapped = zipfile.is_zipfile(path)
    if mapped:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            mapped = False
            check_memory("the file", sum(member.file_size for member in members))
    try:
        content = torch.load(path, "cpu", weights_only=not options.allow_pickle, mmap=mapped)
    except pickle.UnpicklingError as error:
        if options.allow_pickle:
            raise
        raise Refused(f"is damaged, or {PICKLED}") from error
    yield from _contents(path, content)


def read_pickle(path: Path, stack: ExitStack, options: ReadOptions) -> Iterator[tuple[str, Array]]:
    if not options.allow_pickle:
        raise Refused(PICKLED)
    with path.open("rb") as file:
        content = pickle.load(file)
    yield from _contents(path, content)


def _contents(path: Path, content: Any) -> Iterator[tuple[str, Array]]:
    """A dictionary's arrays take its keys for names; anything else takes the file's name."""
    size = path.stat().st_size
    for name, array in flatten("" if isinstance(content, dict) else path.stem, content):
        problem = too_large(array.shape, array.dtype.itemsize, size)  # strides may be zero
        yield name, unreadable(problem, array.shape) if problem else array
