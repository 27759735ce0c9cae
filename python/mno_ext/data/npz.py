"""Read and write .npz archives, without unpickling and without trusting their headers."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

# The most that is read from one file, or predicted into one array.
MAX_BYTES = 16 << 30
# Deflate cannot shrink data by more than this, so a member that claims more is lying.
_BEST_COMPRESSION = 1032
# What zipfile and numpy raise on damaged bytes.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    tokenize.TokenError,
)


class _Refused(ValueError):
    """An array that could be read, but should not be."""


def read_npz(path: Path, wanted: Collection[str]) -> tuple[dict[str, np.ndarray], list[str]]:
    """The wanted arrays that the file holds, and the names of its other arrays."""
    arrays: dict[str, np.ndarray] = {}
    others = []
    problem = "not an .npz archive, or cut off"
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                for member in archive.infolist():
                    name = member.filename.removesuffix(".npy")
                    if name not in wanted:
                        others.append(name)
                        continue
                    problem = f"{name} is damaged or cut off"
                    room = MAX_BYTES - sum(array.nbytes for array in arrays.values())
                    _check_header(archive, member, name, room, path.stat().st_size)
                    with archive.open(member) as stream:
                        arrays[name] = npy.read_array(stream, allow_pickle=False)
        except _Refused as error:
            raise ValueError(str(error)) from None
        except _DAMAGE as error:
            raise ValueError(problem) from error
    return arrays, others


def _check_header(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str, room: int, file_size: int
) -> None:
    """Refuse an array before numpy allocates what its header declares."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise _Refused(f"{name} is compressed in a way that numpy does not write")
    with archive.open(member) as stream:
        first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        held = min(member.file_size - stream.tell(), file_size * _BEST_COMPRESSION)
    if dtype.hasobject:
        raise _Refused(f"{name} holds pickled objects, which are never loaded; save plain numbers")
    declared = math.prod(shape) * dtype.itemsize
    if declared != held:
        raise _Refused(
            f"{name} is damaged or cut off: its shape {shape} needs {declared:,} bytes, "
            f"but the file holds {held:,}"
        )
    if declared > room:
        raise _Refused(f"{name} of shape {shape} passes the limit of {MAX_BYTES >> 30} GiB a file")


def write_npz(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with path.open("wb") as file:  # given a name, numpy would append a suffix to it
        np.savez(file, **arrays)  # type: ignore[arg-type]
