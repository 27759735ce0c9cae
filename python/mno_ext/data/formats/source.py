"""Open a file of any format as named arrays, and turn its reader's failures into plain errors."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from mno_ext.data.formats import meshes
from mno_ext.data.formats.arrays import MAX_ARRAYS, Array, Index, ReadOptions, Refused
from mno_ext.data.formats.frames import PARQUET, WORKBOOKS
from mno_ext.data.formats.hdf5 import read_hdf5
from mno_ext.data.formats.matlab import read_mat, read_mat73
from mno_ext.data.formats.netcdf import read_netcdf
from mno_ext.data.formats.npz import read_npy, read_npz
from mno_ext.data.formats.pickles import read_pickle, read_torch
from mno_ext.data.formats.tables import read_table

Reader = Callable[[Path, ExitStack, ReadOptions], Iterator[tuple[str, Array]]]

_READERS: dict[str, Reader] = {
    ".npz": read_npz,
    ".npy": read_npy,
    "HDF5": read_hdf5,
    "MATLAB": read_mat,
    "MATLAB 7.3": read_mat73,
    "netCDF": read_netcdf,
    "PyTorch": read_torch,
    "pickle": read_pickle,
    "table": read_table,
    meshes.MESH: meshes.read_mesh,
}
_SUFFIXES = {
    ".npz": ".npz",
    ".npy": ".npy",
    "HDF5": ".h5 .hdf5 .hdf .he5",
    "MATLAB": ".mat",
    "netCDF": ".nc .nc4 .cdf",
    "PyTorch": ".pt .pth",
    "pickle": ".pkl .pickle",
    "table": " ".join([".csv .tsv .txt .dat", *WORKBOOKS, *PARQUET]),
    meshes.MESH: meshes.SUFFIXES,
}
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def file_format(path: Path) -> str:
    """By the first bytes where they tell, because suffixes such as .mat and .h5 cover several."""
    if path.is_dir():
        raise ValueError(
            f"{path}: is a folder; name the files in it, with a pattern like {path / '*.vtu'}. "
            "`mno inspect` and `mno convert` make one data file of many"
        )
    with path.open("rb") as file:
        head = file.read(520)
    suffix = path.suffix.lower()
    named = next((name for name, known in _SUFFIXES.items() if suffix in known.split()), None)
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path}: is a Git LFS pointer; fetch the data with `git lfs pull`")
    if head.startswith(b"MATLAB") and named != "table":
        return "MATLAB 7.3" if head[512:] == _HDF5_SIGNATURE else "MATLAB"
    if head[:4] in (b"CDF\x01", b"CDF\x02", b"CDF\x05"):
        return "netCDF"
    if head.startswith(_HDF5_SIGNATURE):
        return "netCDF" if named == "netCDF" or _is_netcdf4(path) else "HDF5"
    if head.startswith(b"\x93NUMPY"):
        return ".npy"
    if suffix in (".xls", ".ods"):
        raise ValueError(f"{path}: is a workbook of another kind; save it as .xlsx or as CSV")
    if head.startswith(b"PK") and named != "table":
        return "PyTorch" if named == "PyTorch" or b"/data.pkl" in head else ".npz"
    if named is None:
        raise ValueError(f"{path}: is in none of the formats {', '.join(_SUFFIXES.values())}")
    return named


def _is_netcdf4(path: Path) -> bool:
    import h5py

    with _failures(f"{path}:", "is damaged or cut off"), h5py.File(path, "r") as file:
        return "_NCProperties" in file.attrs


@contextmanager
def _failures(subject: str, damage: str) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise ValueError(f"{subject} {error}") from None
    except (ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:  # each library has its own dozen ways to fail on damaged bytes
        detail = str(error).partition("\n")[0][:200] or type(error).__name__
        raise ValueError(f"{subject} {damage} ({detail})") from error


class Source:
    """The arrays of one file. It opens on first use, and again after `close`."""

    def __init__(self, path: str | os.PathLike[str], options: ReadOptions | None = None) -> None:
        self.path, self.options = Path(path), options or ReadOptions()
        self.format = file_format(self.path)
        self._stack = ExitStack()
        self._arrays: dict[str, Array] | None = None

    @property
    def arrays(self) -> dict[str, Array]:
        if self._arrays is None:
            damage = f"is not a {self.format} file, or is damaged or cut off"
            with _failures(f"{self.path}:", damage), ExitStack() as stack:
                listed = _READERS[self.format](self.path, stack, self.options)
                found = list(itertools.islice(listed, MAX_ARRAYS + 1))
                if len(found) > MAX_ARRAYS:
                    raise Refused(f"passes the limit of {MAX_ARRAYS:,} arrays in a file")
                self._arrays = {name: self._guarded(name, array) for name, array in found}
                self._stack = stack.pop_all()
        return self._arrays

    def _guarded(self, name: str, array: Array) -> Array:
        subject = f"{self.path}: {name}"

        def fetch(index: Index) -> np.ndarray:
            with _failures(subject, "is damaged or cut off"):
                return array.fetch(index)

        problem = array.problem
        if not problem and array.dtype.kind not in "biufc":
            problem = f"must hold real numbers, but its dtype is {array.dtype}"
        if not problem and array.size == 0:
            problem = f"is empty: its shape is {array.shape}"
        return replace(array, fetch=fetch, problem=problem)

    def close(self) -> None:
        self._arrays = None
        self._stack.close()
