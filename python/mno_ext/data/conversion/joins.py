"""Pair a table's rows with files, or with another table's rows, by a column that names the runs."""

import re
import shlex
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import PureWindowsPath

import numpy as np

from mno_ext.data.conversion.catalog import Catalog, Match, Unit, natural
from mno_ext.data.conversion.specs import FILE, ROW, Axis, Spec, is_point_axis, is_sample_axis
from mno_ext.data.files import listed
from mno_ext.data.formats.arrays import Array, Index
from mno_ext.data.formats.source import Source
from mno_ext.data.formats.tables import ROWS
from mno_ext.schema import INPUTS

_DIGITS = re.compile(r"\d+(?:\.\d+)?")
_SUFFIX = re.compile(r"(\.[A-Za-z][A-Za-z\d]{1,5})+$")
_STEP = re.compile(r"[-_.]*[A-Za-z]*[-_.]*\d+$")

# So many folders above a file may name its run, as in OpenFOAM's case/VTK/case_100/internal.vtu.
_DEPTH = 3


def _number(text: str) -> str:
    """7 for `007` and for `7.0`."""
    whole, _, fraction = text.partition(".")
    return f"{int(whole)}.{fraction}".rstrip("0").rstrip(".") if _DIGITS.fullmatch(text) else text


def _only_number(text: str) -> str:
    found = _DIGITS.findall(text)
    return _number(found[0]) if len(found) == 1 else text


def _file_name(text: str) -> str:
    return PureWindowsPath(text).name  # which parts at either slash


def _stem(match: Match) -> str:
    path = match.source.path
    return path.with_suffix("").stem if path.suffix == ".series" else path.stem


def _folder(match: Match, above: int = 0) -> str:
    return "".join(match.source.path.absolute().parts[-2 - above : -1 - above])


def _tail(folders: int, text: str) -> str:
    """The end of a path, without its suffix."""
    return "/".join(PureWindowsPath(_SUFFIX.sub("", text)).parts[-1 - folders :])


def _own_tail(folders: int, match: Match) -> str:
    return _tail(folders, str(match.source.path.absolute()))


# How a cell may name a file, the plainest first: what to take of the cell, and what of the file.
_SPELLINGS: list[tuple[Callable[[str], str], Callable[[Match], str]]] = [
    (str, lambda match: match.name.split("/")[0] if match.key else _stem(match)),
    (str, _stem),
    (_file_name, lambda match: match.source.path.name),
    (_file_name, _stem),
    (_file_name, _folder),
    (_number, lambda match: _number("/".join(match.key))),
    (_number, lambda match: _only_number(_stem(match))),
    (_number, lambda match: _only_number(_folder(match))),
    (str, lambda match: _STEP.sub("", _stem(match))),
    *((partial(_tail, k), partial(_own_tail, k)) for k in range(_DEPTH + 1)),
    *((_file_name, partial(_folder, above=k)) for k in range(1, _DEPTH)),
]


def cells_of(column: Array) -> list[str]:
    return [c.strip() if isinstance(c, str) else f"{c:.15g}" for c in column.read().tolist()]


def spelt_alike(cells: Sequence[str], runs: Sequence[Match]) -> tuple[list[str], list[str]]:
    """The cells and the runs' names, in the spelling under which the most of them agree."""
    best, most = (list(cells), list[str]()), (-1, 0)
    for cell, run in _SPELLINGS:
        way = list(map(cell, cells)), list(map(run, runs))
        if (score := (len(set(way[0]) & set(way[1]) - {""}), len(set(way[0])))) > most:
            best, most = way, score
        if most == (len(runs), len(cells)):
            break
    return best


def key_column(catalog: Catalog, source: Source, key: str) -> Array | None:
    column = catalog.arrays[source].get(key)
    return column if column is not None and len(column.shape) == 1 else None


def repeats_its_key(catalog: Catalog, lead: Match, key: str) -> bool:
    column = key_column(catalog, lead.source, key)
    return column is not None and len(set(cells_of(column))) < column.size


def is_tall(catalog: Catalog, key: str, specs: Sequence[Spec]) -> bool:
    """Whether the outputs' table has a row for each point of several runs, which `key` names."""
    lead = catalog.find(specs[0].name)[0]
    points = [spec for spec in specs if spec.role == "x" and spec.axis_names in ([], [ROW])]
    if not any(catalog.find(spec.name)[0].source is lead.source for spec in points):
        return False
    column = key_column(catalog, lead.source, key)
    return column is not None and 1 < len(set(cells_of(column))) < column.size


def join(
    catalog: Catalog, key: str, specs: Sequence[Spec], units: Sequence[Unit], is_first: bool
) -> tuple[list[Spec], list[Unit]]:
    """The specs and units, with each column of a table that has `key` in the runs' own order.

    A row that no run needs is worth a warning only when the files are read for the first time.
    """
    keyed = {source for source in catalog.arrays if key_column(catalog, source, key)}
    if not keyed and is_first:
        columns = {
            n for held in catalog.arrays.values() for n, a in held.items() if a.dims == (ROWS,)
        }
        raise ValueError(f"--key names {key}, but the tables have {listed(sorted(columns))}")
    runs = [_run_of(catalog, keyed, specs, unit) for unit in units]
    specs, joined = list(specs), [list(unit) for unit in units]
    for table in sorted(keyed - {run.source for run in runs}, key=lambda source: source.path):
        cells = cells_of(catalog.arrays[table][key])
        users = [k for k, unit in enumerate(units) if any(m.source is table for m in unit)]
        if not users:
            continue
        if all(runs[k].source in keyed for k in users):
            names = [cells_of(catalog.arrays[runs[k].source][key]) for k in users]
            if all(map(_DIGITS.fullmatch, cells)) and not set(names[0]) <= set(cells):
                cells, names = list(map(_number, cells)), [[*map(_number, n)] for n in names]
        else:
            cells, spelt = spelt_alike(cells, [runs[k] for k in users])
            names = [[name] for name in spelt]
            _check_distinct(catalog, spelt, [units[k] for k in users], [runs[k] for k in users])
        rows = _rows(table, key, cells, names, [runs[k] for k in users], is_first)
        for k, own in zip(users, rows, strict=True):
            for position, match in enumerate(units[k]):
                if match.source is table and match.array.shape[:1] == (len(cells),):
                    joined[k][position] = replace(match, array=_at_rows(match.array, own))
                    specs[position] = _without_file_axis(specs[position], joined[k][position])
    for spec, match in zip(specs, joined[0], strict=True):
        if spec.axes == () and match.array.size > 1 and match.array.dims == (ROWS,):
            raise ValueError(f"{match.source.path} needs the column {key}, which names the runs")
    return specs, joined


def _run_of(catalog: Catalog, keyed: set[Source], specs: Sequence[Spec], unit: Unit) -> Match:
    """The array whose file, or whose rows, the others have to follow."""
    given = [match for match in unit if catalog.is_given(match.source)] or unit
    if specs[0].role == "y" and (unit[0].source not in keyed or len(catalog.arrays) == len(keyed)):
        return unit[0]
    return max(given, key=lambda match: (match.source not in keyed, match.array.shape[:1]))


def _rows(
    table: Source,
    key: str,
    cells: Sequence[str],
    names: Sequence[Sequence[str]],
    runs: Sequence[Match],
    warns: bool,
) -> Iterator[np.ndarray]:
    """For each run's file, the row of each of its names."""
    if "" in cells:
        raise ValueError(f"{table.path} has a row with no {key}")
    if repeated := [cell for cell, count in Counter(cells).items() if count > 1]:
        raise ValueError(f"{table.path} has several rows whose {key} is {listed(repeated)}")
    places = {cell: row for row, cell in enumerate(cells)}
    wanted = {name: run for run, own in zip(runs, names, strict=True) for name in own}
    if missing := [name for name in wanted if name not in places]:
        raise ValueError(
            f"{table.path} has no row whose {key} is {listed(missing)}, which "
            f"{wanted[missing[0]].source.path} needs; it has {listed(cells, 3)}"
        )
    if warns and (unused := [cell for cell in cells if cell not in wanted]):
        message = f"{table.path} has {len(unused)} row(s) with no run, left out: {listed(unused)}"
        warnings.warn(message, stacklevel=2)
    return (np.array([places[name] for name in own]) for own in names)


def _check_distinct(
    catalog: Catalog, names: Sequence[str], units: Sequence[Unit], runs: Sequence[Match]
) -> None:
    """Files may share a row only as steps of one run, which a number of their own tells apart."""
    seen: dict[tuple[object, ...], Match] = {}
    counts = Counter(names)
    for name, unit, run in zip(names, units, runs, strict=True):
        if counts[name] == 1:
            continue
        own = [m for m in unit if m.source is run.source and m.array.size == 1]
        step = (name, *(m.array.problem or m.array.read().item() for m in own))
        if (first := seen.setdefault(step, run)) is not run:
            raise ValueError(steps_of_one_run(catalog, name, first.source, run.source))


def steps_of_one_run(catalog: Catalog, name: str, one: Source, other: Source) -> str:
    """What to tell the user about two files that have one row."""
    own, others = catalog.arrays[one], catalog.arrays[other]
    numbers = [
        title
        for title, array in own.items()
        if title in others and array.size == others[title].size == 1
        if not (array.problem or others[title].problem)
        if array.read().item() != others[title].read().item()
    ]
    return (
        f"{one.path} and {other.path} are both the run {name!r}; if they are steps in time, give "
        f"--x the number that tells them apart{', such as ' * bool(numbers)}{' or '.join(numbers)}"
    )


def _at_rows(array: Array, rows: np.ndarray) -> Array:
    def fetch(index: Index) -> np.ndarray:
        wanted = rows[index[0]]
        return array.read((slice(wanted.min(), wanted.max() + 1), *index[1:]))[
            wanted - wanted.min()
        ]

    return replace(array, shape=(len(rows), *array.shape[1:]), fetch=fetch)


def _without_file_axis(spec: Spec, match: Match) -> Spec:
    if spec.axes is None:
        return replace(spec, axes=()) if match.array.size == 1 else spec
    return replace(spec, axes=tuple(axis for axis in spec.axes if axis != Axis(FILE)))


def check_single_rows(catalog: Catalog, key: str, specs: Sequence[Spec], unit: Unit) -> None:
    """Where a row is a whole sample, its key may not come again."""
    if any(map(is_sample_axis, specs[0].axis_names)) and repeats_its_key(catalog, unit[0], key):
        counts = Counter(cells_of(catalog.arrays[unit[0].source][key]))
        repeated = listed([cell for cell, count in counts.items() if count > 1])
        raise ValueError(f"{unit[0].source.path} has several rows whose {key} is {repeated}")


def check_row_counts(asked: Sequence[Spec], specs: Sequence[Spec], units: Sequence[Unit]) -> None:
    """A column that has no row for each file is not one long input that all the files share."""
    for bare, spec, match, last in zip(asked, specs, units[0], units[-1], strict=True):
        is_shared = len(units) > 1 and match is last and match.array.dims == (ROWS,)
        is_whole = spec.axis_names and all(map(is_point_axis, spec.axis_names))
        if is_shared and is_whole and bare.axes is None and spec.role in INPUTS:
            raise ValueError(
                f"{match.source.path} has {match.array.size} rows for {len(units)} files; pass "
                "--key with the column that names the runs, to find those that differ"
            )


def check_order(catalog: Catalog, specs: Sequence[Spec], units: Sequence[Unit]) -> None:
    """Refuse to pair rows by their order, where a column of names gives another."""
    leads = [unit[0] for unit in units]
    by_file = {m.source for s, m in zip(specs, units[0], strict=True) if FILE in s.axis_names}
    for table in by_file:
        unmatched, is_confirmed = {}, False
        for name, column in _naming_columns(catalog, table):
            cells, names = spelt_alike(cells_of(column), leads)
            _compare(table, name, column, cells, names, "the files")
            is_confirmed |= cells == names and column.is_text
            if cells != names and all(spec.name != name for spec in specs):
                unmatched[name] = cells_of(column)
        for name, cells in () if is_confirmed else unmatched.items():
            _check_rising(table, name, cells)
    for unit in units if len({match.source for match in units[0]}) > 1 else ():
        tables = dict.fromkeys(
            match.source
            for spec, match in zip(specs, unit, strict=True)
            if (match.array.dims or ("",))[0] == ROWS
            if any(axis == ROW or is_sample_axis(axis) for axis in spec.axis_names[:1])
        )
        for first, table in pairwise(tables):
            for name, column in _naming_columns(catalog, table):
                for title, twin in _naming_columns(catalog, first):
                    if title == name or (column.is_text and twin.is_text):
                        cells, names = cells_of(column), cells_of(twin)
                        other = f"{title} of {first.path}"
                        _compare(table, name, column, cells, names, other, title == name)


def _naming_columns(catalog: Catalog, table: Source) -> Iterator[tuple[str, Array]]:
    """Those of text, or of whole numbers, that differ in nearly every row."""
    for name, column in catalog.arrays[table].items():
        is_name = column.dims == (ROWS,) and column.dtype.kind in "Uiu"
        if is_name and len(np.unique(column.read())) > max(1, 0.75 * column.size):
            yield name, column


def _check_rising(table: Source, name: str, cells: Sequence[str]) -> None:
    """Run numbers show that rows were shuffled, even if the files count or spell them otherwise."""
    found = [re.findall(r"\d+", cell) for cell in cells]
    if len(cells) < 4 or len(set(map(len, found))) > 1:
        return
    varying = [each for each in zip(*found, strict=True) if len(set(each)) > 1]
    numbers = list(map(int, varying[0])) if len(varying) == 1 else []
    if not numbers or max(numbers) - min(numbers) >= 1.25 * len(numbers):
        return
    for row in (k for k in range(1, len(cells)) if numbers[k] <= numbers[k - 1]):
        raise ValueError(
            f"the rows of {table.path} are not in the order of the files: its {name} has "
            f"{cells[row]!r} after {cells[row - 1]!r}. Write the files' names there and pass "
            f"{shlex.join(['--key', name])}, or remove the column if it does not number the runs"
        )


def _ranking(cells: Sequence[str]) -> list[int]:
    return sorted(range(len(cells)), key=lambda row: natural(cells[row]))


def _compare(
    table: Source,
    name: str,
    column: Array,
    cells: list[str],
    names: list[str],
    other: str,
    is_twin: bool = False,
) -> None:
    shared = len(set(cells) & set(names))
    # Numbers may count from 1 where the files count from 0, so all of them have to agree.
    needed = 1 if column.is_text else len(cells)
    if is_twin and _ranking(cells) != _ranking(names):
        needed = min(needed, len(cells) // 2 + 1)
    if cells == names or len(cells) != len(names) or shared < needed:
        return
    row = next(k for k, pair in enumerate(zip(cells, names, strict=True)) if pair[0] != pair[1])
    raise ValueError(
        f"the rows of {table.path} are not in the order of {other}: its {name} is "
        f"{cells[row]!r} where they have {names[row]!r}. Pass {shlex.join(['--key', name])} to "
        "pair them by name"
    )
