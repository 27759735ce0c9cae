"""Read tables: CSV and other delimited text as programs save it, workbooks and Parquet.

Each column is an array. So is each numbered run of columns, such as `u_*` for `u_0, u_1, ...`,
with its numbers in `u_*@header`; and a table without a header is one matrix, named like its file.
"""

import itertools
import re
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mno_ext.data.formats import comsol, frames
from mno_ext.data.formats.arrays import Array, ReadOptions, Refused, in_memory, unreadable
from mno_ext.data.formats.dialect import (
    COMPLEX,
    EXPONENT,
    MISSING,
    OTHER_MARK,
    ROWS,
    Dialect,
    find_dialect,
    thousands,
)
from mno_ext.data.formats.footers import check_last_line, summary_lines
from mno_ext.data.formats.plain_tables import read_plain
from mno_ext.data.formats.spreadsheet import from_text

_NUMBERED = re.compile(r"(.*?)((?:(?<![^\W_])-)?\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?)([^\d]*)")


Columns = tuple[list[str] | None, list[Array]]  # with their titles, if there is a header


def read_table(path: Path, stack: ExitStack, options: ReadOptions) -> Iterator[tuple[str, Array]]:
    suffix, export = path.suffix.lower(), None
    if suffix in frames.PARQUET:
        names, columns = _parquet_columns(path, options)
    elif suffix in frames.WORKBOOKS:
        with tempfile.TemporaryDirectory() as folder:
            frames.save_sheet(path, options.sheet, text := Path(folder, "sheet.csv"))
            options = replace(options, encoding="utf-8", delimiter=",")
            names, columns = _columns(text, options, find_dialect(text, options), path)
    elif plain := read_plain(path, options):
        names, columns = plain
    else:
        try:
            export = comsol.find_export(path, options)
            dialect = export.dialect if export else find_dialect(path, options)
            names, columns = _columns(path, options, dialect, path)
        except UnicodeError:
            raise Refused(
                f"is not {options.encoding.removesuffix('-sig')} text; save it as CSV UTF-8, or "
                "pass --encoding, such as cp1252 or utf-16"
            ) from None
    for k, name in enumerate(names or ()):
        if name in options.instants and columns[k].is_text:
            columns[k] = _seconds(columns[k])
    arrays = _named(path, names, columns)
    return comsol.gathered(export, list(arrays), columns) if export else arrays


def _seconds(column: Array) -> Array:
    """Since 1970 in UTC, if every cell is an ISO date. Other forms may swap day and month."""
    import pandas

    cells = pandas.Series(column.fetch((slice(None),)))
    instants = pandas.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
    if instants.isna().any() or not cells.str.match(r"\d{4}-\d\d-\d\d").all():
        return column
    seconds = (instants - pandas.Timestamp(0, tz="UTC")).dt.total_seconds()
    return replace(in_memory(seconds.to_numpy(), (ROWS,)), unit="s")


def _named(
    path: Path, names: list[str] | None, columns: list[Array]
) -> Iterator[tuple[str, Array]]:
    if names is None:
        if not any(column.is_text for column in columns):
            yield path.stem, joined(path.stem, columns)
            return
        names = [f"column{number}" for number in range(len(columns))]
    names, runs = [*map(from_text, names)], defaultdict(list)
    for name, column in zip(names, columns, strict=True):
        if column.dims == (ROWS,) and (match := _NUMBERED.fullmatch(name)):
            runs[f"{match[1]}*{match[3]}"].append((float(match[2].replace(",", ".")), name, column))
    repeated = {name for name, following in itertools.pairwise(sorted(names)) if name == following}
    for name, column in zip(names, columns, strict=True):
        yield name, unreadable("is the name of several columns") if name in repeated else column
        match = _NUMBERED.fullmatch(name)
        if match and len(run := runs.pop(pattern := f"{match[1]}*{match[3]}", [])) > 1:
            numbers, titles, members = zip(*sorted(run, key=lambda entry: entry[0]), strict=True)
            yield pattern, joined(pattern, members, titles)
            yield f"{pattern}@header", in_memory(np.array(numbers), (pattern,))


def run_of(name: str) -> str | None:
    """The pattern of the numbered columns that this one would belong to."""
    match = _NUMBERED.fullmatch(name)
    return match and f"{match[1]}*{match[3]}"


def number_in(name: str) -> float | None:
    """The number that places a column in its run."""
    match = _NUMBERED.fullmatch(name)
    return match and float(match[2].replace(",", "."))


def joined(name: str, columns: Sequence[Array], titles: Sequence[str] = ()) -> Array:
    """Columns side by side, as one matrix."""
    shape = (columns[0].size, len(columns))
    if problem := next((column.problem for column in columns if column.problem), None):
        return unreadable(problem, shape)

    def fetch(index: tuple[slice, ...]) -> np.ndarray:
        return np.stack([column.read(index[:1]) for column in columns[index[1]]], axis=1)

    unit = columns[0].unit if len({column.unit for column in columns}) == 1 else None
    entries = tuple(titles) or None
    dtype = np.result_type(float, *{column.dtype for column in columns})
    return Array(shape, dtype, fetch, (ROWS, name), unit=unit, entries=entries)


def _parquet_columns(path: Path, options: ReadOptions) -> Columns:
    """As the same table in CSV gives. A column of lists, which CSV cannot hold, is a matrix."""
    table = frames.read_parquet(path)
    titles = [str(title).strip() or f"column{k}" for k, title in enumerate(table.columns)]
    table.columns, table.index = range(len(titles)), table.index + 2  # as lines below a header
    lists = [k for k in table if any(isinstance(cell, np.ndarray) for cell in table[k][:1])]
    for k in set(table) - set(lists):
        if table[k].dtype.kind not in "biuf":
            cells = table[k].astype(object)
            table[k] = cells.where(cells.notna() & ~cells.isin(MISSING))
        elif table[k].hasnans:
            table[k] = table[k].to_numpy(np.result_type(table[k].dtype.type, "f4"), na_value=np.nan)
    table = table.dropna(how="all")
    if lines := _summaries(table.drop(columns=lists), options.decimal or ".", path):
        table = table.loc[: lines[0] - 1]

    def column(k: int) -> Array:
        cells = table[k]
        if k in lists:
            if cells.hasnans or len(set(map(len, cells))) > 1:
                return unreadable("holds lists of unequal length")
            return in_memory(np.stack(cells.tolist()))
        if titles[k] in options.texts:
            return _texts(cells.astype(object).where(cells.notna()))
        return _column(cells, options.decimal or ".", stated=bool(options.decimal))

    return titles, list(map(column, table))


def _summaries(table: Any, decimal: str, path: Path) -> list[int]:
    if lines := summary_lines(table, decimal) if len(table) > 3 else []:
        which = f"line {lines[0]}" + f" and the {len(lines) - 1} after it" * (len(lines) > 1)
        warnings.warn(f"{path}: left out {which}, a summary of the rows above", stacklevel=1)
    return lines


def _texts(cells: Any) -> Array:
    return in_memory(cells.fillna("").astype(str).str.strip().to_numpy(str), (ROWS,))


def _columns(path: Path, options: ReadOptions, dialect: Dialect, original: Path) -> Columns:
    import pandas

    delimiter, decimal, titles, header, start, width, units = dialect
    # From 3.1 pandas rounds correctly by default, and has no such option.
    old = tuple(map(int, pandas.__version__.split(".")[:2])) < (3, 1)
    texts = {k: str for k, title in enumerate(titles) if title in options.texts}

    def read(rows: int | None = None) -> Any:
        with path.open(encoding=options.encoding) as file:
            for _ in range(start - 1):
                file.readline()
            try:
                table = pandas.read_csv(
                    file,
                    sep=r"\s+" if delimiter == " " else delimiter,
                    decimal=decimal,
                    names=range(width),
                    nrows=rows,
                    dtype=texts,
                    skip_blank_lines=False,
                    skipinitialspace=True,
                    keep_default_na=False,
                    na_values=MISSING,
                    low_memory=False,
                    **({"float_precision": "round_trip"} if old else {}),
                )
            except pandas.errors.ParserError as error:
                detail = str(error).split("error: ")[-1].strip()
                detail = re.sub(
                    r"(?<=line )\d+", lambda line: str(int(line[0]) + start - 1), detail
                )
                raise Refused(f"is not one table: {detail}") from None
        table.index += start
        return table.dropna(how="all")

    if len(table := read()):
        check_last_line(path, options.encoding, delimiter, table.index[-1], len(table))
    if lines := _summaries(table, decimal, original):
        table = read(lines[0] - start)  # its label may have made a column text
    if header and delimiter == " ":
        _check_gaps(path, options, set(table.index[table[len(titles) - 1].isna()]), len(titles))
    filled = table.notna().any().to_numpy()

    def column(k: int) -> Array:
        if k in texts:
            return _texts(table[k])
        array = _column(table[k], decimal, stated=bool(options.decimal))
        return array if array.is_text else replace(array, unit=units.get(k))

    if not header:
        return None, [column(k) for k in range(width) if filled[k]]
    if (extra := np.flatnonzero(filled[len(titles) :])).size:
        line = table[len(titles) + extra[0]].first_valid_index()
        raise Refused(
            f"has more cells in line {line} than names in line {header}; where commas part the "
            "cells, decimal commas need quotes, and if that line is a title, pass --header 0"
        )
    kept = [k for k, title in enumerate(titles) if title or filled[k]]
    return [titles[k] or f"column{k}" for k in kept], list(map(column, kept))


def _check_gaps(path: Path, options: ReadOptions, suspects: set[int], width: int) -> None:
    """Where spaces part the cells, an empty cell or a space in a name shifts those after it."""
    with path.open(encoding=options.encoding) as file:
        for number, line in enumerate(itertools.islice(file, max(suspects, default=0)), 1):
            if number in suspects and (cells := len(line.split())) < width:
                raise Refused(
                    f"has {cells} cells in line {number} for {width} names, and spaces do not tell "
                    "which is left out; write nan in empty cells, and names without spaces"
                )


def _column(cells: Any, decimal: str, stated: bool) -> Array:
    """Numbers; or text, with the first cell that is not a number for its problem."""
    if cells.dtype.kind in "biuf":
        return in_memory(cells.to_numpy(), (ROWS,))
    text = cells.fillna("").astype(str).str.strip()
    separator = OTHER_MARK[decimal]
    grouped = text.str.fullmatch(thousands(separator))
    plain = text.str.fullmatch(rf"[-+]?(?:\d+[{decimal}]?\d*|[{decimal}]\d+){EXPONENT}|")
    # 1.234 among decimal commas is a thousand only if the user says so, or 1.234,5 does.
    if stated or (text[grouped].str.count("[.,]") > 1).any():
        plain |= grouped
    if plain.all():
        digits = text.str.replace(separator, "").str.replace(decimal, ".")
        digits = digits.str.replace("[dD]", "e", regex=True).replace("", "nan")
        return in_memory(digits.to_numpy(str).astype(float), (ROWS,))
    if (is_complex := text.str.fullmatch(COMPLEX, case=False)).any():
        plain |= is_complex | text.str.fullmatch(rf"[-+]?\d[\d{decimal}]*{EXPONENT}[ij]")
        if plain.all():
            digits = text.str.replace(decimal, ".").str.replace(" ", "").replace("", "nan")
            digits = digits.str.replace(r"[iI](\)?)$", r"j\1", regex=True)
            return in_memory(np.array(list(map(complex, digits))), (ROWS,))
    line = plain.idxmin()
    problem = f"holds text, such as {text[line][:40]!r} in line {line}"
    if (plain | grouped).all():
        problem += f"; if {separator!r} marks thousands, pass --decimal {decimal}"
    return replace(in_memory(text.map(from_text).to_numpy(str), (ROWS,)), problem=problem)
