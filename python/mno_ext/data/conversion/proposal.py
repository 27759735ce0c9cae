"""List what files hold, and propose a command if a recogniser knows their layout."""

import os
import shlex
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, fields
from pathlib import Path

from mno_ext.data.conversion.catalog import FILENAME, Catalog
from mno_ext.data.conversion.listing import entries
from mno_ext.data.conversion.recognisers import recognise
from mno_ext.data.conversion.recognisers.contents import Contents, Doubt, Reading
from mno_ext.data.conversion.recognisers.names import ID, kind
from mno_ext.data.conversion.specs import ROW, as_arguments, is_point_axis
from mno_ext.data.files import IN_MEMORY_BYTES, NAMES, listed, load_data, standard_arrays
from mno_ext.data.formats.arrays import PICKLED, ReadOptions
from mno_ext.data.formats.dialect import ROWS, SOLUTIONS
from mno_ext.data.screening import screened

_BLANKS = shlex.split("--alpha <parameters> --u <functions> --x <coordinates> --y <outputs>")
_ROLES_HINT = "Put one or more arrays in each <...>, and leave out the roles that the data lacks."
_ARRAYS_HINT = (
    "Write an array with a name for each axis, as in 'NAME[sample,t,x,channel]'. Axes of one name "
    "are the same axis, and an index picks one entry: 'NAME[sample,0,x]' is the first state."
)
_TABLE_HINT = (
    "Where a row is a sample, write a column as 'NAME[sample]' and numbered columns as "
    "'NAME_*[sample,x]'. Where a row is a point, write 'NAME[row]', and name the column that tells "
    "the samples apart with --group."
)
_MATRIX_HINT = (
    "A table without a header is one matrix: 'NAME[sample,x]' is all of it, and 'NAME[sample,0]' "
    "its first column."
)
_RUNS_HINT = (
    "Where each file, or each match of a *, is one sample, leave out the axis sample. "
    "'NAME[file,p]' has a row for each of them."
)
_LABELS_HINT = "A column of text can be a parameter, with --labels COLUMN."
_NOT_FINITE = (
    "There is NaN or infinity in {}. In `mno convert`, --bad-runs drop leaves out those runs, "
    "and --mask-missing only the missing points."
)


@dataclass
class Inspection:
    """Either `commands` holds one for the `layout`, or `template` has roles left to fill in.

    Both are quoted for a POSIX shell, and for `shlex.split`.
    """

    formats: list[str]
    arrays: list[tuple[str, str, str, str]]  # name, shape, type, values
    commands: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    layout: str | None = None
    template: str | None = None


def inspect(
    paths: Sequence[str | os.PathLike[str]], options: ReadOptions | None = None
) -> Inspection:
    options = options or ReadOptions()
    files = [f"./{path}" if str(path).startswith("-") else str(path) for path in paths]
    with closing(Catalog(paths, options)) as catalog:
        found = [e for e in entries(catalog) if len(paths) > 1 or not e.name.startswith(FILENAME)]
        formats = list(dict.fromkeys(source.format for source in catalog.arrays))
        result = Inspection(formats, [entry.describe() for entry in found])
        if any(entry.array.problem == PICKLED for entry in found):
            result.notes.append("If you trust the file, inspect it again with --allow-pickle.")
            return result
        contents = Contents(catalog, found)
        size = sum(match.array.nbytes for entry in found for match in entry.matches)
        stem = Path(files[0]).stem.lstrip("-") if len(files) == 1 else "data"
        out = f"{stem}-mno{'.h5' if size > IN_MEMORY_BYTES else '.npz'}"

        def converting(words: Sequence[str]) -> str:
            return shlex.join(["mno", "convert", *files, *words, *_flags(options), "--out", out])

        is_standard = not options.allow_pickle and _is_standard(contents)
        others = contents.unused(NAMES)
        doubts = [name for name in others if kind(name) != ID and not contents.is_constant(name)]
        if is_standard and "y" in contents.entries and not doubts:
            result.layout = "a standard layout, which needs no conversion"
            result.commands.append(shlex.join(["mno", "train", *files, "--out", "run"]))
            result.notes += [f"Not used: {listed(others)}."] * bool(others)
            if size > IN_MEMORY_BYTES:
                result.notes.append("The file is large, so only `mno train` looks for bad runs.")
            elif flaws := _flaws(files[0]):
                result.layout = "a standard layout, but training will stop at the bad runs below"
                result.notes += flaws
            return result
        elif (not is_standard or doubts) and (
            recognised := _recognised(contents, result, converting)
        ):
            result.layout, reading = recognised
            result.commands.append(converting([*as_arguments(reading.specs), *reading.options]))
            result.notes += _notes(contents, reading)
            describing = {name for name in reading.structure if "/" in name and "@" in name}
            result.arrays = [row for row in result.arrays if row[0] not in describing]
            if "--mask-missing" in reading.options or any(s.role == "mask" for s in reading.specs):
                return result
        elif not result.template:
            result.template = converting(_BLANKS)
            result.notes += _hints(contents)
            if is_standard:
                use = "train" if "y" in contents.entries else "predict"
                ignoring = f", but would ignore {listed(doubts)}" * bool(doubts)
                result.notes.append(f"`mno {use}` reads the file as it is{ignoring}.")
        if flawed := [entry.name for entry in found if not entry.seems_finite()]:
            result.notes.append(_NOT_FINITE.format(listed(flawed)))
    return result


def _recognised(
    contents: Contents, result: Inspection, converting: Callable[[Sequence[str]], str]
) -> tuple[str, Reading] | None:
    try:
        return recognise(contents)
    except Doubt as doubt:
        result.notes.append(str(doubt))
        result.template = converting(doubt.words) if doubt.words else None
        return None


def _flaws(path: str) -> list[str]:
    """What `mno train` would say of the file's runs, a line at a time."""
    try:
        with warnings.catch_warnings():  # the unused arrays have their own note
            warnings.simplefilter("ignore")
            screened(load_data(path), "stop")
    except ValueError as error:
        return str(error).splitlines()
    return []


def _is_standard(contents: Contents) -> bool:
    source, *others = contents.catalog.arrays
    if contents.shape("x") == contents.shape("y") == contents.shape("u"):
        return False  # one solution u on a square mesh fits by chance
    try:
        standard_arrays(source)
    except ValueError:
        return False
    return not others


def _notes(contents: Contents, reading: Reading) -> list[str]:
    notes = list(reading.notes)
    placed = {name for spec in reading.specs if spec.role == "x" for name in spec.axis_names}
    placed |= {word.partition("=")[0] for word in reading.options}
    axes = dict.fromkeys(n for spec in reading.specs if spec.role == "y" for n in spec.axis_names)
    if free := [name for name in axes if is_point_axis(name) and name not in (*placed, ROW)]:
        notes.append(
            f"There are no coordinates along {', '.join(free)}, so point j of n is at j / n. Data "
            f"at another resolution will need --grid {' '.join(f'{n}=START:STOP' for n in free)}."
        )
    if unused := contents.unused([*(spec.name for spec in reading.specs), *reading.structure]):
        notes.append(f"Not used: {listed(unused)}.")
    return notes


def _hints(contents: Contents) -> list[str]:
    found = contents.entries.values()
    arrays = [entry.array for entry in found if entry.array.size > 1]
    tables = [a for a in arrays if ROWS in (a.dims or ()) and SOLUTIONS not in (a.dims or ())]
    columns = [array for array in tables if len(array.shape) == 1 or array.entries]
    hints = {
        _ROLES_HINT: True,
        _ARRAYS_HINT: len(tables) < len(arrays),
        _TABLE_HINT: bool(columns),
        _MATRIX_HINT: len(columns) < len(tables),
        _RUNS_HINT: any(len(entry.matches) > 1 for entry in found),
        _LABELS_HINT: any(array.is_text for array in columns),
    }
    return [hint for hint, applies in hints.items() if applies]


def _flags(options: ReadOptions) -> list[str]:
    flags = []
    for option in fields(options):
        if (value := getattr(options, option.name)) != option.default and option.name != "texts":
            flags.append(f"--{option.name.replace('_', '-')}" + f"={value}" * (value is not True))
    return flags
