"""A file for each run, as a mesh or a table of points, beside a table of the runs' parameters."""

import re
import shlex
from collections.abc import Mapping, Sequence

import numpy as np

from mno_ext.data.conversion.catalog import Match
from mno_ext.data.conversion.joins import cells_of, spelt_alike, steps_of_one_run
from mno_ext.data.conversion.meshes import COORDINATES
from mno_ext.data.conversion.recognisers.contents import (
    MAX_CHANNELS,
    Contents,
    Doubt,
    Reading,
    spec,
)
from mno_ext.data.conversion.recognisers.file_names import add_parameters
from mno_ext.data.conversion.recognisers.names import ID, kind, word
from mno_ext.data.conversion.specs import Spec, as_arguments
from mno_ext.data.formats.arrays import Array
from mno_ext.data.formats.dialect import ROWS
from mno_ext.data.formats.meshes import MESH, PLACES
from mno_ext.data.formats.source import Source
from mno_ext.data.formats.tables import run_of

_INPUT = re.compile(
    r"f|u0|ic|rhs|kappa|(?i:.*(load|source|forcing|body.?force|traction|initial|input"
    r"|conductivity|permeability|porosity|diffusivity|modulus|young|thickness).*"
    r"|(diffusion.?)?coefficient)"
)
# Words that may turn a name round: an eddy diffusivity is found, and an inlet velocity is given.
_FOUND = re.compile(r"(?i:eddy|turbul|effective|layer|film|reaction)")
_GIVEN = re.compile(r"(?i:inlet|inflow|ambient|prescribed|applied|imposed|boundary)")
# A table's columns that count its rows or record how the solver fared.
_COUNTER = re.compile(r"(?i:column0|unnamed: 0|index|idx|no\.?|nr\.?|#|job|dp|design.?point)")
_LOGGED = re.compile(
    r"(?i:(run|wall|cpu|solve|solver|elapsed).?(time|seconds|s)|elapsed|(n.?)?iter(ation)?s"
    r"|residual|converged)"
)
_OUTPUT = re.compile(
    r"d?[Tp]|[UPuvwc]|[Uu][xyz]|c[A-Z\d_]\w*|Cp|rho|phi|psi|(?i:.*(temp|pressure|velocit|speed"
    r"|displace|deflect|sag|stress|strain|mises|sigma|concentr|vortic|potential|sol|output).*)"
)
_COORDINATE = re.compile(r"[xyzrstXYZR]|[Tt]ime|theta|Points[:_][012]")
# What meshers and filters add to a solver's fields.
_ADDED = re.compile(r"(gmsh|medit):.*|vtk[A-Z].*|(?i:node|index|(.*[ _]|cell|node|point)?ids?)")
_STEP = ("TimeValue", "TIME")
_IS_INPUTS = re.compile(r"param|input|design|doe|cases", re.IGNORECASE)
_IS_OUTPUTS = re.compile(r"output|result|response|solution|snapshot", re.IGNORECASE)

Arrays = Mapping[str, Array]


def meshes(contents: Contents) -> Reading | None:
    runs = [source for source in contents.sources if source.format == MESH]
    if not runs or len(runs) + 1 < len(contents.sources):
        return None
    held = [contents.catalog.arrays[run] for run in runs]
    reading = _parameters(contents, runs) or Reading([], structure=list(contents.entries))
    fields = [
        n for n, a in held[0].items() if {*PLACES} & {*(a.dims or ())} and n not in COORDINATES
    ]
    numbers = [n for n, a in held[0].items() if a.size == 1 and not a.dims and "@" not in n]
    read = {name: _read(name, held) for name in numbers if all(name in each for each in held)}
    stated = {name: np.hstack(values) for name, values in read.items() if _differ(values)}
    reading.specs += [Spec("x" if name in _STEP else "alpha", name) for name in stated]
    _add_fields(reading, fields, held)
    if len(runs) == len(contents.sources):
        has_inputs = any(each.role == "u" for each in reading.specs)
        add_parameters(reading, contents, list(stated.values()), complete=has_inputs)
    return reading


def point_tables(contents: Contents) -> Reading | None:
    if contents.formats != {"table"} or len(contents.sources) < 3:
        return None
    titles = {source: tuple(_columns(arrays)) for source, arrays in contents.catalog.arrays.items()}
    usual = sorted(titles.values())[len(titles) // 2]
    runs = [source for source in titles if titles[source] == usual]
    if len(runs) + 1 != len(titles) or not (reading := _parameters(contents, runs)):
        return None
    held = [contents.catalog.arrays[run] for run in runs]
    if any(arrays[name].problem for arrays in held for name in usual):
        return None
    x = [name for name in usual if _COORDINATE.fullmatch(word(name))]
    x = x[:-1] if len(x) == len(usual) else x
    shared = [name for name in usual if not (_differ(_read(name, held)) or _ADDED.fullmatch(name))]
    if shared and not set(x) <= set(shared):  # a column called y or s may be an output
        x = [name for name in x if name in shared or word(name) not in ("y", "s")]
    fields = [name for name in usual if name not in x]
    if not (x := [name for name in x or shared if np.ptp(held[0][name].read()) > 0]):
        return None
    reading.specs += [Spec("x", name) for name in x]
    _add_fields(reading, [name for name in fields if name not in x], held)
    return reading


def two_tables(contents: Contents) -> Reading | None:
    """Tables with headers and a row for each run, named like parameters.csv and outputs.csv."""
    if contents.formats != {"table"} or len(contents.sources) != 2:
        return None
    results, table = sorted(contents.sources, key=lambda s: not _IS_OUTPUTS.search(s.path.stem))
    if not _IS_OUTPUTS.search(results.path.stem) or _IS_OUTPUTS.search(table.path.stem):
        return None
    inputs, outputs = (contents.catalog.arrays[each] for each in (table, results))
    given, found = _columns(inputs), _columns(outputs)
    if not (given and found and _IS_INPUTS.search(table.path.stem)):
        return None
    keys = [n for n in given if n in found and (inputs[n].is_text or kind(n) == ID)][:1]
    rows = outputs[found[0]].size
    if rows != inputs[given[0]].size or any(_COORDINATE.fullmatch(word(n)) for n in found):
        return None
    reading = Reading([], structure=list(contents.entries), options=["--key", *keys] * len(keys))

    def named(name: str, source: Source) -> str:
        return f"{source.path.stem}/{name}" if name in inputs and name in outputs else name

    for name in _folded(inputs, keys):
        axes = ("sample", "parameter")[: len(inputs[name].shape)]
        reading.specs.append(spec("alpha", named(name, table), *axes))
    columns = _folded(outputs, keys)
    is_curve = [outputs[name].size > rows * MAX_CHANNELS for name in columns]
    if any(is_curve) and len({outputs[name].shape for name in columns}) > 1:
        return None
    for name in columns:
        axes = ("sample", "point" if any(is_curve) else "channel")[: len(outputs[name].shape)]
        reading.specs.append(spec("y", named(name, results), *axes))
    if any(is_curve) and (np.diff(outputs[header := f"{columns[0]}@header"].read()) != 1).any():
        reading.specs.append(spec("x", named(header, results), "point"))
    return reading


def _columns(arrays: Arrays) -> list[str]:
    return [name for name, array in arrays.items() if array.dims == (ROWS,)]


def _folded(arrays: Arrays, keys: Sequence[str]) -> list[str]:
    """The columns, with each numbered run of them as one."""
    names = [name for name in _columns(arrays) if name not in keys and kind(name) != ID]
    return list(dict.fromkeys(run if (run := run_of(n) or n) in arrays else n for n in names))


def _read(name: str, held: Sequence[Arrays]) -> list[np.ndarray]:
    return [arrays[name].read() for arrays in held]


def _differ(values: Sequence[np.ndarray]) -> bool:
    return any(not np.array_equal(values[0], other) for other in values[1:])


def _parameters(contents: Contents, runs: Sequence[Source]) -> Reading | None:
    """From the one other file, if it is a table with a column that names the runs."""
    others = set(contents.sources) - set(runs)
    if not others or (table := others.pop()).format != "table":
        return None
    arrays = contents.catalog.arrays[table]
    leads = [Match(run, "", next(iter(arrays.values()))) for run in runs]
    columns = {name: cells_of(arrays[name]) for name in _columns(arrays)}

    numbering = [name for name in columns if kind(name.lower().replace(" ", "_")) == ID]
    choices = [name for name in columns if arrays[name].is_text or name in numbering]
    spelt = {name: spelt_alike(columns[name], leads) for name in choices}
    rows = {name: _rows_of_runs(*spelt[name]) for name in choices}

    def named(name: str) -> tuple[bool, int]:
        """A name says more than a number, which may only count the rows."""
        count = len(set(rows[name]) - {None})
        return arrays[name].is_text and 2 * count > len(set(spelt[name][1])), count

    if not (key := max(choices, key=named, default=None)) or not named(key)[1]:
        if runs[0].format != MESH:
            return None
        raise Doubt(
            f"No column of {table.path} names the files. If its rows are in the order of their "
            "names, write each parameter as 'NAME[file]'."
        )
    if rivals := [
        name for name in choices if named(name) == named(key) and rows[name] != rows[key]
    ]:
        raise Doubt(
            f"Both {key} and {rivals[0]} of {table.path} could name the files, and they disagree. "
            "Give the right one to --key."
        )
    seen: dict[int | None, Source] = {}
    for run, row in zip(runs, rows[key], strict=True):
        is_timed = any(name in contents.catalog.arrays[run] for name in _STEP)
        if row is not None and (first := seen.setdefault(row, run)) is not run and not is_timed:
            steps = steps_of_one_run(contents.catalog, columns[key][row], first, run)
            raise Doubt(f"The rows pair up by {shlex.join(['--key', key])}. {steps}.")
    reading = Reading([], structure=list(contents.entries), options=["--key", key])
    varying = [name for name in columns if name != key and len(set(columns[name])) > 1]
    extras = [
        name
        for name in varying
        if name in numbering
        or _LOGGED.fullmatch(word(name))
        or (_COUNTER.fullmatch(name) and _counts_rows(columns[name]))
    ]
    varying = [name for name in varying if name not in extras]
    if extras:
        reading.notes.append(f"Not used, being records of the runs: {', '.join(extras)}.")
    if texts := [name for name in varying if arrays[name].problem]:
        raise Doubt(
            f"The rows pair up by {shlex.join(reading.options)}. {texts[0]} holds text; if it is a "
            "parameter, give it to --alpha and to --labels."
        )
    reading.specs += [Spec("alpha", name) for name in varying]
    reading.notes.append(f"The columns of {table.path} are taken for parameters; drop any results.")
    return reading


def _rows_of_runs(cells: Sequence[str], names: Sequence[str]) -> list[int | None]:
    return list(map({cell: row for row, cell in enumerate(cells)}.get, names))


def _counts_rows(cells: Sequence[str]) -> bool:
    is_whole = all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)
    return is_whole and min(map(int, cells)) < len(cells)


def _add_fields(reading: Reading, names: Sequence[str], held: Sequence[Arrays]) -> None:
    """Their names have to tell inputs from outputs, unless only one is left to be the output."""
    names = [name for name in names if all(name in arrays for arrays in held)]
    names = [name for name in names if name.removeprefix("cells/") not in set(names) - {name}]
    used = [name for name in names if not _ADDED.fullmatch(name)]
    used = [
        name
        for name in used
        if len(held) == 1 or any(_differ(_read(name, [held[0], other])) for other in held[1:])
    ]
    inputs = [name for name in used if _INPUT.fullmatch(word(name))]
    outputs = [name for name in used if name not in inputs]
    unknown = [name for name in outputs if not _OUTPUT.fullmatch(word(name))]
    unknown += filter(_GIVEN.search, outputs)
    is_open = any(map(_FOUND.search, inputs))
    if not outputs or is_open or (unknown and len(outputs) > 1):
        raise Doubt(
            f"The names do not tell which of {', '.join(used or names)} the solver was given, and "
            "which it found. Leave out --u if it was given none.",
            [*reading.options, *as_arguments(reading.specs), "--u", "<given>", "--y", "<found>"],
        )
    for role, chosen in (("u", inputs), ("y", outputs)):
        reading.specs += [Spec(role, name) for name in chosen]
    if unused := [name for name in names if name not in used]:
        reading.notes.append(f"Not used, being marks or the same in all runs: {', '.join(unused)}.")
