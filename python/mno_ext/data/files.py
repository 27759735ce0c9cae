"""Datasets to and from files."""

import os
import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from mno_ext._files import atomic_write
from mno_ext.data.dataset import Dataset
from mno_ext.data.npz import read_npz, write_npz

_NAMES = ("alpha", "u", "x", "y", "mask", "u_shape", "alpha_shape")


def load_data(path: str | os.PathLike[str]) -> Dataset:
    """Read the arrays alpha, u, x, y, mask, u_shape and alpha_shape from an .npz file."""
    path = Path(path)
    try:
        arrays, others = read_npz(path, _NAMES)
        _check_names(arrays, others)
        data = Dataset(**arrays)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error.__cause__
    absent = [name for name in ("alpha", "u") if name not in arrays]
    if absent and others:
        warnings.warn(f"{path} has no array {absent[0]}; ignoring {_listed(others)}", stacklevel=2)
    return data


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in list(names)[:12]) or "no arrays"
    return shown + (", ..." if len(names) > 12 else "")


def _check_names(found: Collection[str], others: Collection[str]) -> None:
    # An optional array under a near name would be left out, and the model would be wrong.
    for name in _NAMES:
        for other in others:
            if name not in found and re.fullmatch(rf"{name}(s|_?0)?", other.strip(), re.I):
                raise ValueError(f"array {name} is missing, but there is {other!r}; rename it")
    if "x" not in found:
        raise ValueError(f"array x is missing; the file holds {_listed([*found, *others])}")


def save_data(data: Dataset, path: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Write an .npz file atomically. An existing file is an error unless `overwrite` is set."""
    arrays = {name: getattr(data, name) for name in _NAMES}
    present = {name: np.asarray(values) for name, values in arrays.items() if values is not None}
    save_arrays(present, path, overwrite)


def save_arrays(
    arrays: Mapping[str, np.ndarray], path: str | os.PathLike[str], overwrite: bool = False
) -> None:
    with atomic_write(Path(path), overwrite=overwrite) as temporary:
        write_npz(temporary, arrays)
