"""Read NumPy's .npz and .npy files, without trusting their headers."""

import functools
import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from mno_ext.data.formats.arrays import (
    PICKLED,
    Array,
    Index,
    ReadOptions,
    flatten,
    too_large,
    unreadable,
)

# A larger array is read in pieces from disk, rather than kept in memory between reads.
KEPT_BYTES = 256 << 20


def read_npz(path: Path, stack: ExitStack, options: ReadOptions) -> Iterator[tuple[str, Array]]:
    archive = stack.enter_context(zipfile.ZipFile(path))

    @functools.cache
    def unpacked(member: str) -> IO[bytes]:
        file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with archive.open(member) as stream:
            shutil.copyfileobj(stream, file)
        file.flush()
        return file

    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        if name == member.filename:
            yield name, unreadable("is not a NumPy array")
        elif member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            yield name, unreadable("is compressed in a way that numpy does not write")
        else:
            opener = functools.partial(archive.open, member)
            on_disk = functools.partial(unpacked, member.filename)
            yield from _member(name, opener, on_disk, member.file_size, path, options)


def read_npy(path: Path, stack: ExitStack, options: ReadOptions) -> Iterator[tuple[str, Array]]:
    """The array takes the file's name, without the suffix."""
    file, size = stack.enter_context(path.open("rb")), path.stat().st_size
    yield from _member(path.stem, lambda: path.open("rb"), lambda: file, size, path, options)


def _member(
    name: str,
    opener: Callable[[], IO[bytes]],
    on_disk: Callable[[], IO[bytes]],
    size: int,
    path: Path,
    options: ReadOptions,
) -> Iterator[tuple[str, Array]]:
    with opener() as stream:
        first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
        start = stream.tell()
    declared = math.prod(shape) * dtype.itemsize

    @functools.cache
    def whole() -> np.ndarray:
        with opener() as stream:
            return npy.read_array(stream, allow_pickle=options.allow_pickle)

    def fetch(index: Index) -> np.ndarray:
        if declared <= KEPT_BYTES or all(part == slice(None) for part in index):
            return whole()[index]
        # A map for each read, so that its pages leave the resident memory again.
        mapped = np.memmap(on_disk(), dtype, "r", start, shape, "F" if fortran else "C")
        return np.array(mapped[index])

    if dtype.hasobject and not options.allow_pickle:
        yield name, unreadable(PICKLED, shape)
    elif not dtype.hasobject and declared != size - start:
        damage = (
            f"is damaged or cut off: its shape {shape} needs {declared:,} bytes, "
            f"but the file holds {size - start:,}"
        )
        yield name, unreadable(damage, shape)
    elif problem := too_large(shape, dtype.itemsize, path.stat().st_size):
        yield name, unreadable(problem, shape)
    elif dtype.hasobject or dtype.names:
        yield from flatten(name, whole())
    else:
        yield name, Array(shape, dtype, fetch)
