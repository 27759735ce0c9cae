"""Read CSV and other delimited text, as programs and spreadsheets save it.

Each column is an array. So is each numbered run of columns, such as `u_*` for `u_0, u_1, ...`,
with its numbers in `u_*@header`; and a table without a header is one matrix, named like its file.
"""

import csv
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mno_ext.data.arrays import Array, ReadOptions, Refused, in_memory, unreadable

ROWS = "(rows)"  # the name of a table's first axis
# The lines from which the delimiter and the header are told.
_HEAD_LINES = 200
_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "-nan", "null", "NULL")
_NUMBER = re.compile(r"[-+]?((\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?|inf)", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)((?:(?<![^\W_])-)?\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?)([^\d]*)")
_OTHER_MARK = {".": ",", ",": "."}

Rows = dict[int, list[str]]  # the cells of the lines that are not blank, by line number from 1


def read_table(path: Path, stack: ExitStack, options: ReadOptions) -> Iterator[tuple[str, Array]]:
    try:
        names, columns = _columns(path, options)
    except UnicodeError:
        raise Refused(
            f"is not {options.encoding.removesuffix('-sig')} text; save it as CSV UTF-8, or pass "
            "--encoding, such as cp1252 or utf-16"
        ) from None
    if names is None:
        if not any(column.is_text for column in columns):
            yield path.stem, joined(path.stem, columns)
            return
        names = [f"column{number}" for number in range(len(columns))]
    runs = defaultdict(list)
    for name, column in zip(names, columns, strict=True):
        if match := _NUMBERED.fullmatch(name):
            runs[f"{match[1]}*{match[3]}"].append((float(match[2].replace(",", ".")), column))
    repeated = {name for name, following in itertools.pairwise(sorted(names)) if name == following}
    for name, column in zip(names, columns, strict=True):
        yield name, unreadable("is the name of several columns") if name in repeated else column
        match = _NUMBERED.fullmatch(name)
        if match and len(run := runs.pop(pattern := f"{match[1]}*{match[3]}", [])) > 1:
            numbers, members = zip(*sorted(run, key=lambda entry: entry[0]), strict=True)
            yield pattern, joined(pattern, list(members))
            yield f"{pattern}@header", in_memory(np.array(numbers), (pattern,))


def run_of(name: str) -> str | None:
    """The pattern of the numbered columns that this one would belong to."""
    match = _NUMBERED.fullmatch(name)
    return match and f"{match[1]}*{match[3]}"


def joined(name: str, columns: list[Array]) -> Array:
    shape = (columns[0].size, len(columns))
    if problem := next((column.problem for column in columns if column.problem), None):
        return unreadable(problem, shape)

    def fetch(index: tuple[slice, ...]) -> np.ndarray:
        return np.stack([column.read(index[:1]) for column in columns[index[1]]], axis=1)

    return Array(shape, np.dtype(float), fetch, (ROWS, name))


def _columns(path: Path, options: ReadOptions) -> tuple[list[str] | None, list[Array]]:
    import pandas

    with path.open(encoding=options.encoding) as file:
        lines = list(itertools.islice(file, _HEAD_LINES + (options.header or 0)))
    delimiter = options.delimiter or _delimiter(lines)
    rows = _split(lines, delimiter)
    if not any(_NUMBER.fullmatch(cell) for cells in rows.values() for cell in cells):
        raise Refused("holds no table of numbers")
    header, start = _find_header(rows, options.header)
    body = [cells for line, cells in rows.items() if line >= start]
    guessed_comma = delimiter == "," and not (header or options.delimiter)
    if guessed_comma and all(re.fullmatch(r"-?\d+,\d+", ",".join(cells)) for cells in body):
        raise Refused(
            "could be two columns of integers (pass --delimiter ,) or one column with decimal "
            "commas (pass --delimiter ';')"
        )
    decimal = options.decimal or _decimal_mark(body, delimiter)
    titles = rows[header] if header else []
    width = max(map(len, [titles, *body]))
    try:
        table = pandas.read_csv(
            path,
            sep=r"\s+" if delimiter == " " else delimiter,
            decimal=decimal,
            encoding=options.encoding,
            names=range(width),
            skiprows=start - 1,
            skip_blank_lines=False,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=_MISSING,
            low_memory=False,
            compression=None,
        )
    except pandas.errors.ParserError as error:
        raise Refused(f"is not one table: {str(error).split('error: ')[-1].strip()}") from None
    table.index += start
    table = table.dropna(how="all")
    filled = table.notna().any().to_numpy()
    if not header:
        return None, [_column(table[k], decimal) for k in range(width) if filled[k]]
    if (extra := np.flatnonzero(filled[len(titles) :])).size:
        line = table[len(titles) + extra[0]].first_valid_index()
        raise Refused(
            f"has more cells in line {line} than names in line {header}; where commas part the "
            "cells, decimal commas need quotes"
        )
    kept = [k for k, title in enumerate(titles) if title or filled[k]]
    return [titles[k] or f"column{k}" for k in kept], [_column(table[k], decimal) for k in kept]


def _split(lines: list[str], delimiter: str) -> Rows:
    rows = {}
    lines = [re.sub("^[#%] +", "", line) for line in lines]  # a header written as a comment
    if delimiter == " ":
        lines = [" ".join(line.split()) for line in lines]
    for number, cells in enumerate(csv.reader(lines, delimiter=delimiter), 1):
        if any(cells := [cell.strip() for cell in cells]):
            rows[number] = cells
    return rows


def _delimiter(lines: list[str]) -> str:
    """The first candidate that parts most of the lines; so `1,5;2,5` has two cells."""
    lines = [line for line in lines if line.strip() and line[0] not in "#%"]
    for candidate in ";\t, ":
        rows = _split(lines, candidate).values()
        if 2 * sum(len(cells) > 1 for cells in rows) > len(rows):
            return candidate
    return ";"  # one column


def _find_header(rows: Rows, header: int | None) -> tuple[int, int]:
    """The line of the names, or 0, and the first line of values. Titles and units are skipped."""
    numbers = {
        line: {k for k, cell in enumerate(cells) if _NUMBER.fullmatch(cell)}
        for line, cells in rows.items()
    }
    if header:
        if header not in rows:
            raise Refused(f"has no names in line {header}")
        if not (below := [line for line in rows if line > header and numbers[line]]):
            raise Refused(f"has no numbers below line {header}")
        return header, below[0]

    # Titles are short, and names stand over columns that end in numbers.
    filled = {line: sum(map(bool, cells)) for line, cells in rows.items()}
    fullest = max(filled[line] for line in rows if numbers[line])
    full = [line for line in rows if 2 * filled[line] > fullest]
    counted = [line for line in full if numbers[line]]
    texts = Counter(
        k for line in counted for k, cell in enumerate(rows[line]) if not _only_values([cell])
    )
    numeric = {k for k in numbers[counted[-1]] if texts[k] <= 3}  # more would be labels
    values = [
        line
        for line in full
        if numbers[line] and _only_values([c for k, c in enumerate(rows[line]) if k in numeric])
    ]
    named = [line for line in full if line < values[0]] if header is None else []
    if named:
        width = len(rows[values[0]])
        header = min(named, key=lambda k: (len(rows[k]) != width, -filled[k], len(numbers[k])))
        return header, next(line for line in rows if line > header and numbers[line])
    if header is None and len(values) > 1:
        first, second = (_steps(rows[line]) for line in values[:2])
        rising = len(first) > 0 and (first > 0).all()
        if rising and rows[values[0]][0] == "" != rows[values[1]][0]:  # over a column of row names
            return values[0], values[1]
        if _like_coordinates(first) and not _like_coordinates(second):
            raise Refused(
                f"starts with rising numbers, which could name the columns (pass --header "
                f"{values[0]}) or be values (pass --header 0)"
            )
    return 0, next(
        line for line in rows if numbers[line] and (line in full or _only_values(rows[line]))
    )


def _only_values(cells: list[str]) -> bool:
    return all(cell in _MISSING or _NUMBER.fullmatch(cell) for cell in cells)


def _steps(cells: list[str]) -> np.ndarray:
    plain = (cell.replace(",", ".") for cell in cells if _NUMBER.fullmatch(cell))
    return np.diff([float(cell) for cell in plain if cell.count(".") < 2])


def _like_coordinates(steps: np.ndarray) -> bool:
    """Rising in a way that values seldom do by chance: for long, or evenly."""
    if len(steps) < 3 or not (steps > 0).all():
        return False
    return len(steps) > 8 or np.allclose(steps, steps[0], rtol=0.05, atol=0)


def _grouped(separator: str) -> str:
    """Numbers such as 1,234.5, in which `separator` marks the thousands."""
    return rf"[-+]?[1-9]\d{{0,2}}(?:[{separator}]\d{{3}})+(?:[{_OTHER_MARK[separator]}]\d*)?"


def _decimal_mark(body: list[list[str]], delimiter: str) -> str:
    proof, doubtful = {}, None
    for cell in itertools.chain.from_iterable(body):
        if _NUMBER.fullmatch(cell) and (marks := re.findall("[.,]", cell)):
            if marks.count(marks[-1]) > 1:
                continue  # a date, or thousands
            if len(marks) > 1 or not re.fullmatch(_grouped(marks[0]), cell):
                proof[marks[-1]] = cell
            elif marks[0] == "," or delimiter == ";":
                doubtful = cell
    if len(proof) > 1:
        raise Refused(f"mixes decimal points, as in {proof['.']}, with commas, as in {proof[',']}")
    if doubtful and not proof:
        mark = "," if "," in doubtful else "."
        raise Refused(
            f"has numbers such as {doubtful}, which could be {doubtful.replace(',', '.')} (pass "
            f"--decimal {mark}) or {doubtful.replace(mark, '')} (pass --decimal "
            f"{_OTHER_MARK[mark]})"
        )
    return next(iter(proof), ".")


def _column(cells: Any, decimal: str) -> Array:
    """Numbers; or text, with the first cell that is not a number for its problem."""
    if cells.dtype.kind in "biuf":
        return in_memory(cells.to_numpy(), (ROWS,))
    text = cells.fillna("").astype(str).str.strip()
    separator = _OTHER_MARK[decimal]
    grouped = text.str.fullmatch(_grouped(separator))
    plain = text.str.fullmatch(rf"[-+]?(?:\d+[{decimal}]?\d*|[{decimal}]\d+)(?:[eE][-+]?\d+)?|")
    # 1.234 among decimal commas is a thousand only if its column says so, as 1.234,5 does.
    if (text[grouped].str.count("[.,]") > 1).any():
        plain |= grouped
    if plain.all():
        digits = text.str.replace(separator, "").str.replace(decimal, ".").replace("", "nan")
        return in_memory(digits.to_numpy(str).astype(float), (ROWS,))
    line = plain.idxmin()
    problem = f"holds text, such as {text[line][:40]!r} in line {line}"
    return replace(in_memory(text.to_numpy(str), (ROWS,)), problem=problem)
