"""Read CSV and other delimited text, as programs and spreadsheets save it.

Each column is an array. So is each numbered run of columns, such as `u_*` for `u_0, u_1, ...`,
with its numbers in `u_*@header`; and a table without a header is one matrix, named like its file.
"""

import csv
import itertools
import re
from collections import defaultdict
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
            float_precision="round_trip",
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

    # Titles are short, so the table starts at the first line that is about as full as any.
    filled = {line: sum(map(bool, cells)) for line, cells in rows.items()}
    last = [line for line in rows if numbers[line]][-1]
    typical = sorted(filled[line] for line in rows if numbers[line])[-1]
    full = [line for line in rows if 2 * filled[line] > typical and line <= last]
    start = next(line for line in full if numbers[line])
    named = [line for line in full if line < start]
    # A line such as `nu;0.1;0.2` or `viscosity;0.01` has text where the later ones have numbers.
    numeric = set.intersection(*(numbers[line] for line in full[-3:] if numbers[line]))
    later = [line for line in full if line > start and numbers[line]]
    if header == 0:
        return 0, start
    if not named and later:
        texts = {k for k, cell in enumerate(rows[start]) if cell not in _MISSING} - numbers[start]
        blank_corner = rows[start][0] == "" and rows[later[0]][0] != ""
        if texts & numeric or blank_corner:
            names = [line for line in full if start < line < later[0]]
            return names[0] if names else start, later[0]
        if _evenly_spaced(rows[start]) and not _evenly_spaced(rows[later[0]]):
            raise Refused(
                f"starts with evenly spaced numbers, which could name the columns (pass --header "
                f"{start}) or be values (pass --header 0)"
            )
    if not named:
        return 0, min(line for line in rows if line == start or _only_values(rows[line]))
    width = max(len(rows[line]) for line in rows if line >= start)
    header = min(named, key=lambda line: (len(rows[line]) != width, -filled[line]))
    return header, next(line for line in rows if line > header and numbers[line])


def _only_values(cells: list[str]) -> bool:
    return all(cell in _MISSING or _NUMBER.fullmatch(cell) for cell in cells)


def _evenly_spaced(cells: list[str]) -> bool:
    plain = (cell.replace(",", ".") for cell in cells if _NUMBER.fullmatch(cell))
    steps = np.diff([float(cell) for cell in plain if cell.count(".") < 2])
    return len(steps) > 2 and steps[0] > 0 and np.allclose(steps, steps[0], rtol=0.05, atol=0)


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
            f"--decimal {mark}) or {doubtful.replace(mark, '')} (pass --decimal {_OTHER_MARK[mark]})"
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
