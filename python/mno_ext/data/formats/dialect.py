"""Tell from its first lines how a table is written, and refuse where they leave it open."""

import csv
import itertools
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mno_ext.data.formats.arrays import ReadOptions, Refused

ROWS = "(rows)"  # the name of a table's first axis
SOLUTIONS = "(solutions)"  # and of the second, where a COMSOL export repeats an expression
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "-nan", "null", "NULL")
OTHER_MARK = {".": ",", ",": "."}
# The lines that are looked at: the larger number, unless they are very long.
_FEWEST_LINES, _MOST_LINES, _MOST_CHARACTERS = 20, 200, 100_000
EXPONENT = r"(?:[eE][-+]?\d+|[dD][-+]\d+)?"  # Fortran writes 1.5D+03
_REAL = rf"(?:(?:\d[\d.,]*|[.,]\d+){EXPONENT}|inf)"
COMPLEX = rf"\(?[-+]?(?:{_REAL}|nan) ?[-+] ?(?:{_REAL}|nan)[ij]\)?"  # 1+2i, or NumPy's (1+2j)
_NUMBER = re.compile(rf"[-+]?{_REAL}|{COMPLEX}", re.IGNORECASE)
# Values that are no numbers, such as <0.1, 5%, 2.5 m and #DIV/0!. They must not pass for units.
_SPOILT = re.compile(r"[<>~$€£] ?-?[\d.,]+|-?[\d.,]+ ?[%€]|-?\d+[.,]\d+ ?\w+|#[A-Z/0]+[!?]")
_COMMENT = re.compile("^[#%] +")
_BRACKETED = re.compile(r"\[([^][]*)\]|\(([^()]*)\)")
# Enough to tell a row of units from one of descriptions. Other units may stand beside these.
_UNIT_WORD = re.compile(
    r"""[pnuµμmcdhkMGT]?(m|g|s|A|K|mol|Hz|N|Pa|J|W|Wh|C|V|F|Ω|[Oo]hm|S|T|H|[lL]|bar|eV|rad)
    | sec | min | h | hr | d | yr | (second|minute|hour|day|year|degree|met(er|re))s? | deg[CF]?
    | rpm | ppm | dB | atm | psi | ksi | in | ft | lbf? | kelvin""",
    re.VERBOSE,
)

Rows = dict[int, list[str]]  # the cells of the lines that are not blank, by line number from 1


class Dialect(NamedTuple):
    delimiter: str  # a space stands for any run of white space
    decimal: str
    titles: list[str]
    header: int  # the line of the titles, or 0
    start: int  # the first line of values
    width: int
    units: dict[int, str]  # by column


def find_dialect(path: Path, options: ReadOptions) -> Dialect:
    with path.open(encoding=options.encoding) as file:
        lines = list(itertools.islice(file, _FEWEST_LINES + (options.header or 0)))
        lines += file.readlines(_MOST_CHARACTERS)[: _MOST_LINES - _FEWEST_LINES]
    return dialect_of(lines, options)


def dialect_of(lines: list[str], options: ReadOptions) -> Dialect:
    delimiter = options.delimiter or _delimiter(lines)
    rows = _split(lines, delimiter)
    comments = {line for line in rows if _COMMENT.match(lines[line - 1])}
    header, start = _find_header(rows, comments, options.header)
    body = [cells for line, cells in rows.items() if line >= start]
    guessed_comma = delimiter == "," and not (header or options.delimiter)
    if guessed_comma and all(re.fullmatch(r"-?\d+,\d+", ",".join(cells)) for cells in body):
        raise Refused(
            "could be two columns of integers (pass --delimiter ,) or one column with decimal "
            "commas (pass --delimiter ';')"
        )
    titles = rows[header] if header else []
    decimal = options.decimal or _decimal_mark(body, delimiter)
    between = [cells for line, cells in rows.items() if 0 < header < line < start]
    units = [found for cells in between if (found := _units(titles, cells))]
    width = max(map(len, [titles, *body]))
    return Dialect(
        delimiter, decimal, titles, header, start, width, units[0] if len(units) == 1 else {}
    )


def _units(titles: list[str], cells: list[str]) -> dict[int, str]:
    """Nothing, unless the row has a cell for each name, and most of those look like units."""
    if any(titles[len(cells) :]) or any(cells[len(titles) :]):
        return {}
    units, likely = {}, 0
    for k, cell in enumerate(cells):
        bracketed = _BRACKETED.fullmatch(cell)
        if (unit := cell[1:-1].strip() if bracketed else cell) not in (*MISSING, "-"):
            units[k] = unit
            words = re.findall(r"[^\W\d_²³¹]+", unit)
            likely += bool(bracketed) or all(map(_UNIT_WORD.fullmatch, words))
    return units if 2 * likely > len(units) else {}


def _split(lines: list[str], delimiter: str) -> Rows:
    rows = {}
    lines = [_COMMENT.sub("", line) for line in lines]  # a header written as a comment
    if delimiter == " ":
        lines = [" ".join(line.split()) for line in lines]
    reader, number = csv.reader(lines, delimiter=delimiter), 1
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            rows[number] = cells
        number = reader.line_num + 1  # a quoted cell may span lines
    return rows


def _delimiter(lines: list[str]) -> str:
    """The first candidate that parts most of the lines; so `1,5;2,5` has two cells."""
    lines = [line for line in lines if line.strip() and not _COMMENT.match(line)]
    for candidate in ";\t, ":
        rows = _split(lines, candidate).values()
        if 2 * sum(len(cells) > 1 for cells in rows) > len(rows):
            return candidate
    return ";"  # one column


def _find_header(rows: Rows, comments: set[int], header: int | None) -> tuple[int, int]:
    """The line of the names, or 0, and the first line of values. Titles and units are skipped."""
    numbers: dict[int, set[int]] = {
        line: {k for k, cell in enumerate(cells) if _NUMBER.fullmatch(cell)}
        for line, cells in rows.items()
    } | {line: set() for line in comments}
    if not any(numbers.values()):
        raise Refused("holds no table of numbers")
    spoilt = {line for line, cells in rows.items() if any(map(_SPOILT.fullmatch, cells))} - comments
    starts = [line for line in rows if numbers[line] or line in spoilt]
    if header:
        if header not in rows:
            raise Refused(f"has no names in line {header}")
        if not (below := [line for line in starts if line > header]):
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
    width, above = len(rows[values[0]]), [line for line in rows if line < values[0]]
    named = [k for k in above if k in full and (k not in comments or len(rows[k]) == width)]
    # Too few names for the cells, as when decimal commas split them, must not pass for a title.
    named = named or [
        k
        for k in above[-1:]
        if k not in comments and len(rows[k]) == filled[k] > 1 and not numbers[k]
    ]
    if named and header is None:
        header = min(named, key=lambda k: (len(rows[k]) != width, -filled[k], len(numbers[k])))
        return header, next(line for line in starts if line > header)
    if header is None and len(values) > 1:
        first, second = (_steps(rows[line]) for line in values[:2])
        rising = len(first) > 0 and (first > 0).all()
        if rising and rows[values[0]][0] == "" != rows[values[1]][0]:  # over a column of row names
            return values[0], values[1]
        top, under = (rows[line] for line in values[:2])
        counts = top == list(map(str, range(len(top))))  # as pandas names columns by default
        if _orderliness(first) > _orderliness(second) or (
            counts and rising and not all(cell.lstrip("-").isdigit() for cell in under)
        ):
            raise Refused(
                f"starts with rising numbers, which could name the columns (pass --header "
                f"{values[0]}) or be values (pass --header 0)"
            )
    return 0, next(
        line for line in rows if numbers[line] and (line in full or _only_values(rows[line]))
    )


def _only_values(cells: list[str]) -> bool:
    return all(cell in MISSING or _NUMBER.fullmatch(cell) for cell in cells)


def _steps(cells: list[str]) -> np.ndarray:
    plain = (
        cell.replace(",", ".").lower().replace("d", "e")
        for cell in cells
        if _NUMBER.fullmatch(cell) and cell[-1] not in "ijIJ)"
    )
    return np.diff([float(cell) for cell in plain if cell.count(".") < 2])


def _orderliness(steps: np.ndarray) -> int:
    """How much like coordinates numbers are: 2 if they rise evenly, 1 if for long, or else 0."""
    if len(steps) < 3 or not (steps > 0).all():
        return 0
    return 2 if np.allclose(steps, steps[0], rtol=0.05, atol=0) else int(len(steps) > 8)


def thousands(separator: str) -> str:
    """Numbers such as 1,234.5, in which `separator` marks the thousands."""
    return rf"[-+]?[1-9]\d{{0,2}}(?:[{separator}]\d{{3}})+(?:[{OTHER_MARK[separator]}]\d*)?"


def _decimal_mark(body: list[list[str]], delimiter: str) -> str:
    proof, doubtful = {}, None
    for cell in itertools.chain.from_iterable(body):
        if _NUMBER.fullmatch(cell) and (marks := re.findall("[.,]", cell)):
            if marks.count(marks[-1]) > 1:
                continue  # a date, or thousands
            if len(marks) > 1 or not re.fullmatch(thousands(marks[0]), cell):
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
            f"{OTHER_MARK[mark]})"
        )
    return next(iter(proof), ".")
