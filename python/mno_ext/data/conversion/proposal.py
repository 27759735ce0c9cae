"""Propose a `mno convert` command from the names, shapes and a sample of the values."""

import os
import shlex
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, fields
from pathlib import Path

from mno_ext.data.conversion.catalog import FILENAME, Catalog
from mno_ext.data.conversion.guess import Guess, guess_arrays
from mno_ext.data.conversion.guess_table import guess_table
from mno_ext.data.conversion.listing import Entry, entries
from mno_ext.data.conversion.specs import as_arguments
from mno_ext.data.conversion.vocabulary import is_held_out, kind
from mno_ext.data.files import IN_MEMORY_BYTES, NAMES, listed, standard_arrays
from mno_ext.data.formats.arrays import PICKLED, ReadOptions
from mno_ext.data.formats.tables import ROWS


@dataclass
class Inspection:
    """`commands` are shell-quoted. There are two where the values do not settle the reading."""

    formats: list[str]
    arrays: list[tuple[str, str, str, str]]  # name, shape, type, values
    commands: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def inspect(
    paths: Sequence[str | os.PathLike[str]], options: ReadOptions | None = None
) -> Inspection:
    options = options or ReadOptions()
    files = [f"./{path}" if str(path).startswith("-") else str(path) for path in paths]
    with closing(Catalog(paths, options)) as catalog:
        found = entries(catalog)
        found = [e for e in found if len(paths) > 1 or not e.name.startswith(FILENAME)]
        formats = list(dict.fromkeys(source.format for source in catalog.arrays))
        result = Inspection(formats, [entry.describe() for entry in found])
        if any(entry.array.problem == PICKLED for entry in found):
            result.notes.append("If you trust the file, inspect it again with --allow-pickle.")
            return result
        if _is_standard(catalog, found, options):
            result.commands.append(shlex.join(["mno", "train", *files, "--out", "run"]))
            result.notes.append("The file is in a standard layout, and needs no conversion.")
            return result
        guesses = _guesses(catalog, found)
    size = sum(match.array.nbytes for entry in found for match in entry.matches)
    stem = Path(files[0]).stem.lstrip("-") if len(files) == 1 else "data"
    out = f"{stem}-mno{'.h5' if size > IN_MEMORY_BYTES else '.npz'}"
    for guess in guesses:
        words = [*files, *as_arguments(guess.specs), *guess.options, *_flags(options)]
        result.commands.append(shlex.join(["mno", "convert", *words, "--out", out]))
    if not guesses:
        result.notes.append(
            "No command is proposed: no arrays look like the inputs and outputs of many samples. "
            "If each file is one run, name them all."
        )
        return result
    result.notes += guesses[0].notes
    used = {spec.name for spec in guesses[0].specs}
    if unused := [e.name for e in found if e.name not in used and "@" not in e.name]:
        result.notes.append(f"Not used: {listed(unused)}.")
    return result


def _is_standard(catalog: Catalog, found: Sequence[Entry], options: ReadOptions) -> bool:
    """A file that names its mesh x and y, and its solution u, may have fitting shapes by chance."""
    source, *others = catalog.arrays
    strangers = [e for e in found if e.name not in NAMES and "@" not in e.name]
    if (
        others
        or options.allow_pickle
        or any(kind(e.name) in ("parameter", "time") for e in strangers)
    ):
        return False
    try:
        standard_arrays(source)
    except ValueError:
        return False
    return True


def _guesses(catalog: Catalog, found: Sequence[Entry]) -> list[Guess]:
    found = [entry for entry in found if not is_held_out(entry.name)] or found
    found = [entry for entry in found if not _only_counts(entry)]
    columns = [entry for entry in found if entry.array.dims == (ROWS,)]
    if columns and (guess := guess_table(catalog, found)):
        return [guess]
    return guess_arrays(catalog, [entry for entry in found if not entry.array.problem])


def _only_counts(entry: Entry) -> bool:
    """Whether the numbers in the names of files, groups or columns go 0, 1, 2, and mean no more."""
    if entry.name.endswith("@header"):
        numbers = entry.array.read().tolist()
    elif entry.name.startswith(FILENAME) or ("@" in entry.name and kind(entry.name) != "parameter"):
        arrays = [match.array for match in entry.matches if not match.array.problem]
        numbers = sorted({array.read().item() for array in arrays if array.size == 1})
    else:
        return False
    return len(numbers) > 2 and numbers in ([*range(len(numbers))], [*range(1, len(numbers) + 1)])


def _flags(options: ReadOptions) -> list[str]:
    flags = []
    for option in fields(options):
        if (value := getattr(options, option.name)) != option.default:
            flags.append(f"--{option.name.replace('_', '-')}" + f"={value}" * (value is not True))
    return flags
