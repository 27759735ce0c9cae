"""Write arrays to .npz or HDF5 atomically, whole or block by block."""

import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike, DTypeLike

from mno_ext._files import atomic_write
from mno_ext.data.formats.arrays import MAX_BYTES

VERSION = 3
VERSION_KEY = "mno_data_version"  # a root attribute in HDF5, and the archive's comment in .npz
HDF5_SUFFIXES = (".h5", ".hdf5")


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in ("", ".npz", *HDF5_SUFFIXES):
        raise ValueError(f"{path} must end in .npz, .h5 or .hdf5, the formats that are written")


class ArrayWriter:
    """Takes each array by `put`, or by `declare` and then `append`, in any order of arrays."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._path, self._stack = path, stack
        self._declared: dict[str, tuple[tuple[int, ...], np.dtype]] = {}
        self._written: dict[str, int] = {}
        self._free = shutil.disk_usage(path.parent).free

    def put(self, name: str, values: ArrayLike) -> None:
        values = np.asarray(values)
        self.declare(name, values.shape, values.dtype)
        self.append(name, values[None] if values.ndim == 0 else values)

    def declare(self, name: str, shape: Sequence[int], dtype: DTypeLike) -> None:
        self._declared[name], self._written[name] = (tuple(map(int, shape)), np.dtype(dtype)), 0
        total = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._declared.values())
        if total > self._free:
            raise ValueError(f"the arrays need {total:,} bytes, but the disk has {self._free:,}")
        self._create(name, total)

    def append(self, name: str, rows: ArrayLike) -> None:
        """The next rows. For an array (A, I, J), they are (n, J) samples or (n, I, J) tasks."""
        shape, dtype = self._declared[name]
        rows = np.ascontiguousarray(rows, dtype)
        fits = rows.shape[1:] == shape[len(shape) - rows.ndim + 1 :]
        if not fits or self._written[name] + rows.size > math.prod(shape):
            raise ValueError(f"rows of shape {rows.shape} do not fit into {name} of shape {shape}")
        self._write(name, rows)
        self._written[name] += rows.size

    def finish(self) -> None:
        for name, (shape, _) in self._declared.items():
            if self._written[name] != math.prod(shape):
                raise ValueError(f"{name} of shape {shape} got only {self._written[name]} values")

    def _create(self, name: str, total: int) -> None:
        raise NotImplementedError

    def _write(self, name: str, rows: np.ndarray) -> None:
        raise NotImplementedError


class _Hdf5Writer(ArrayWriter):
    """Contiguous and uncompressed, so that any run of samples is one read."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        import h5py

        super().__init__(path, stack)
        # Through a Python file, so that a failed write is an OSError and not a crash at exit.
        self._file = stack.enter_context(h5py.File(stack.enter_context(path.open("w+b")), "w"))
        self._file.attrs[VERSION_KEY] = VERSION

    def _create(self, name: str, total: int) -> None:
        self._file.create_dataset(name, *self._declared[name])

    def _write(self, name: str, rows: np.ndarray) -> None:
        dataset: Any = self._file[name]
        if not dataset.shape or not rows.size:
            dataset[()] = rows.reshape(dataset.shape)
            return
        leading = dataset.shape[: dataset.ndim - rows.ndim + 1]
        position = self._written[name] // rows[0].size
        while len(rows):
            *outer, start = map(int, np.unravel_index(position, leading))
            count = min(len(rows), leading[-1] - start)
            dataset[(*outer, slice(start, start + count))] = rows[:count]
            rows, position = rows[count:], position + count


class _NpzWriter(ArrayWriter):
    """A zip file takes one member at a time, so arrays that come in blocks wait in spool files."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        super().__init__(path, stack)
        self._archive = stack.enter_context(zipfile.ZipFile(path, "w"))
        self._archive.comment = f"{VERSION_KEY}={VERSION}".encode()
        self._spools: dict[str, IO[bytes]] = {}

    def _create(self, name: str, total: int) -> None:
        if total > MAX_BYTES:
            raise ValueError(f"an .npz file has a limit of {MAX_BYTES >> 30} GiB; write .h5")

    def _write(self, name: str, rows: np.ndarray) -> None:
        if rows.size == math.prod(self._declared[name][0]):
            with self._member(name) as member:
                member.write(rows.reshape(-1).view(np.uint8).data)
            return
        if name not in self._spools:
            spool = tempfile.TemporaryFile(dir=self._path.parent)  # noqa: SIM115
            self._spools[name] = self._stack.enter_context(spool)
        self._spools[name].write(rows.data)

    def finish(self) -> None:
        super().finish()
        for name, spool in self._spools.items():
            spool.seek(0)
            with spool, self._member(name) as member:
                shutil.copyfileobj(spool, member, 1 << 22)

    def _member(self, name: str) -> IO[bytes]:
        shape, dtype = self._declared[name]
        member = self._archive.open(f"{name}.npy", "w", force_zip64=True)
        header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(member, header)
        return member


@contextmanager
def write_arrays(path: str | os.PathLike[str], overwrite: bool = False) -> Iterator[ArrayWriter]:
    """A writer for the format that the suffix names. The file appears only if all goes well."""
    path = Path(path)
    check_suffix(path)
    kind = _Hdf5Writer if path.suffix.lower() in HDF5_SUFFIXES else _NpzWriter
    with atomic_write(path, overwrite=overwrite) as temporary, ExitStack() as stack:
        writer = kind(temporary, stack)
        yield writer
        writer.finish()
