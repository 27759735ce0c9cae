"""COMSOL's text export in spreadsheet form: lines that begin with %, then a row for each node.

The last % line has a title for each column, such as `T (K) @ t=0.5, k=2` for one expression in one
solution. An expression's columns make one array over (node, solution, time), and each parameter
makes an array of its values.
"""

import csv
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mno_ext.data.formats.arrays import Array, Index, ReadOptions, Refused, in_memory, unreadable
from mno_ext.data.formats.dialect import ROWS, SOLUTIONS, Dialect

COORDINATES = "@coordinates"  # marks an export; its `entries` are the columns of the positions
TIMES = "(times)"
_TIME_NAMES = ("t", "Time", "Temps", "Zeit", "Tiempo", "Tempo", "时间", "時間")
_VERSION = re.compile(r"%\s*Version\W+COMSOL")
_FACT = re.compile(r'%\s*([A-Z][\w ]*?)\s*[:,;|\t]\s*"?(.*?)[",;\s]*')
_OTHER_FORM = re.compile(r"%\s*(Grid|Coordinates)[,;\s]*")
_SETTING = re.compile(r"([^\s=]+?)(?:\(\d+\))?=(\S+?)(?:(?: +|\[)([^]]+)\]?)?")
_MOST_FACTS = 40

Setting = tuple[tuple[str, complex, str | None], ...]  # each parameter's name, value and unit


@dataclass(frozen=True)
class Export:
    dialect: Dialect
    nodes: int  # the rows that it declares
    coordinates: int  # 0 in a table of derived values, which has no nodes


def find_export(path: Path, options: ReadOptions) -> Export | None:
    """None for any other text, and if the user says that the header is elsewhere."""
    head, row, start = list[str](), "", 0
    with path.open(encoding=options.encoding) as file:
        while len(head) < _MOST_FACTS and (line := file.readline()):
            start += 1
            if line.lstrip('"').startswith("%"):
                head.append(line.strip())
                header = start
            elif row := line.strip():
                break
    if not any(map(_VERSION.match, head)) or options.header not in (None, header):
        return None
    if any(map(_OTHER_FORM.fullmatch, head)):
        raise Refused("is in COMSOL's grid or sectionwise form; export it as a spreadsheet")
    if not row:
        raise Refused("is a COMSOL export without values")
    facts = {fact[1]: fact[2] for line in head[:-1] if (fact := _FACT.fullmatch(line))}
    delimiter = options.delimiter or next((mark for mark in ";|:\t," if mark in row), " ")
    width = len(row.split() if delimiter == " " else row.rstrip(delimiter).split(delimiter))
    nodes, expressions = (int(facts.get(key, 0)) for key in ("Nodes", "Expressions"))
    coordinates = width - expressions if expressions else 0
    titles = _titles(head[-1].replace("%", "", 1).strip(), delimiter, width, coordinates)
    if len(titles) != width or not 0 <= coordinates <= 3:
        raise Refused(
            f"has {width} cells in line {start}, which do not fit COMSOL's titles in line "
            f"{header}; export it again, or pass --header 0 to read it as one matrix"
        )
    length = facts.get("Length unit", "")
    units = dict.fromkeys(range(coordinates), length) if length not in ("", "null") else {}
    dialect = Dialect(delimiter, options.decimal or ".", titles, header, start, width, units)
    return Export(dialect, nodes if expressions else 0, coordinates)


def _titles(line: str, delimiter: str, width: int, coordinates: int) -> list[str]:
    """Titles hold spaces and commas, and only one space follows a long one."""
    if delimiter != " ":
        cells = [*next(csv.reader([line.rstrip(delimiter)], delimiter=delimiter))]
        if len(cells) != width:  # as in `d(u,x)` and `@ t=0, k=1`
            cells = _rejoined(cells, delimiter, r"\s+[^\s=]+=")
        if len(cells) == width:
            return [cell.strip() for cell in cells]
    if len(cells := re.split(r"\s{2,}|\t", line)) == width:
        return cells
    if " @ " not in line:
        return _rejoined(line.split(), " ", r"\(")
    # The last title shows how many words the parameters of each take up.
    first, *middle, last = (piece.split() for piece in line.split(" @ "))
    expressions = [first[coordinates:], *(words[len(last) :] for words in middle)]
    settings = [*(words[: len(last)] for words in middle), last]
    pairs = zip(expressions, settings, strict=True)
    return [*first[:coordinates], *(" ".join([*one, "@", *other]) for one, other in pairs)]


def _rejoined(pieces: Sequence[str], delimiter: str, continuation: str) -> list[str]:
    """Joins what was parted inside brackets, or before a piece that begins no title."""
    titles: list[str] = []
    for piece in pieces:
        is_open = bool(titles) and titles[-1].count("(") > titles[-1].count(")")
        if is_open or (titles and re.match(continuation, piece)):
            titles[-1] += delimiter + piece
        else:
            titles.append(piece)
    return titles


def _setting(text: str) -> Setting:
    """Of `t=0.5, k=2`, or of `12: t=0.5 s; k=2 W/(m*K)`."""
    items = re.split(r"\s*[,;]\s*(?=[^\s=,;]+=)", re.sub(r"^\d+:\s*", "", text.strip()))
    found = []
    for item in items:
        try:
            name, value, unit = _SETTING.fullmatch(item).groups()  # type: ignore[union-attr]
            found.append((name, complex(re.sub("i$", "j", value)), unit))
        except (AttributeError, ValueError):
            raise Refused(f"has {item[:60]!r} in a title, which is no NAME=NUMBER") from None
    return tuple(found)


def gathered(
    export: Export, arrays: Sequence[tuple[str, Array]], columns: Sequence[Array]
) -> Iterator[tuple[str, Array]]:
    """The table's `arrays`, and what its titles say. `columns` has one for each title."""
    rows = columns[0].size
    if rows < export.nodes:
        raise Refused(f"is cut off: it declares {export.nodes:,} nodes, but has {rows:,} rows")
    if not export.coordinates:
        yield from arrays
        return
    yield from ((name, replace(array, listed=" @ " not in name)) for name, array in arrays)
    positions = tuple(export.dialect.titles[: export.coordinates])
    yield COORDINATES, replace(in_memory(np.zeros(())), entries=positions, listed=False)
    titles = [title.partition(" @ ") for title in export.dialect.titles]
    try:
        settings = {text: _setting(text) for _, at, text in titles if at}
        solutions = _Solutions(list(settings.values()))
    except Refused as problem:
        for name in dict.fromkeys(name for name, at, _ in titles if at):
            yield name, unreadable(str(problem))
        return
    places = defaultdict(list)
    for (name, at, text), column in zip(titles, columns, strict=True):
        if at:
            places[name].append((solutions.places[settings[text]], column))
    taken = {name for name, *_ in titles}
    for name, array in solutions.parameters():
        yield "@" * (name in taken) + name, array
    for name, placed in places.items():
        yield name, solutions.stacked(placed)


class _Solutions:
    """Each combination of the parameters is a solution. Its times may be its own."""

    def __init__(self, settings: Sequence[Setting]) -> None:
        kinds = {tuple((name, unit) for name, _, unit in setting) for setting in settings}
        if len(kinds) > 1:
            raise Refused("has other parameters, or other units of them, in some of its titles")
        self.units = dict(next(iter(kinds), ()))
        self.time = next((name for name in _TIME_NAMES if name in self.units), None)
        self.times: dict[tuple[complex, ...], dict[complex, int]] = {}  # by the other parameters
        self.places: dict[Setting, tuple[int, int]] = {}
        numbers: dict[tuple[complex, ...], int] = {}
        for setting in settings:
            values = {name: value for name, value, _ in setting}
            time = values.pop(self.time or "", 0)
            steps = self.times.setdefault(key := tuple(values.values()), {})
            number = numbers.setdefault(key, len(numbers))
            self.places[setting] = number, steps.setdefault(time, len(steps))
        self.shape = len(self.times), max(map(len, self.times.values()), default=0)

    def parameters(self) -> Iterator[tuple[str, Array]]:
        def array(name: str, values: np.ndarray, *dims: str) -> tuple[str, Array]:
            values = values if values.imag.any() else values.real
            return name, replace(in_memory(values, dims), unit=self.units[name])

        for k, name in enumerate(name for name in self.units if name != self.time):
            yield array(name, np.array([key[k] for key in self.times]), SOLUTIONS)
        if self.time:
            times = np.full(self.shape, math.nan, complex)
            for row, steps in zip(times, self.times.values(), strict=True):
                row[: len(steps)] = list(steps)
            if (times == times[0]).all():
                yield array(self.time, times[0], TIMES)
            else:
                yield array(self.time, times, SOLUTIONS, TIMES)

    def stacked(self, placed: Sequence[tuple[tuple[int, int], Array]]) -> Array:
        """One expression, with NaN after the last time of a solution."""
        columns, rank = dict(placed), 2 + bool(self.time)
        shape = (placed[0][1].size, *self.shape)
        if len(columns) < len(placed):
            return unreadable("has several columns for one solution", shape[:rank])
        if problem := next((each.problem for each in columns.values() if each.problem), None):
            return unreadable(problem, shape[:rank])
        dtype = np.result_type(float, *{each.dtype for each in columns.values()})

        def fetch(index: Index) -> np.ndarray:
            parts = zip(shape, (*index, slice(None)), strict=False)
            rows, solutions, steps = (range(size)[part] for size, part in parts)
            values = np.full((len(solutions), len(steps), len(rows)), math.nan, dtype)
            for (i, solution), (j, step) in itertools.product(*map(enumerate, (solutions, steps))):
                if column := columns.get((solution, step)):
                    values[i, j] = column.read(index[:1])
            values = np.moveaxis(values, -1, 0)
            return values if self.time else values[..., 0]

        return Array(shape[:rank], dtype, fetch, (ROWS, SOLUTIONS, TIMES)[:rank])
