"""Lines of a table that are no data: a spreadsheet's totals, and a last line that was cut off."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from mno_ext.data.formats.arrays import Refused

_SUMMARY = re.compile(
    r"\W*(?:grand |sub-?|column )?(?:totals?|sum|summe|gesamt|mean|average|avg|mittelwert|median"
    r"|min(?:imum)?|max(?:imum)?|std|stdev|std\.? dev|standard deviation|count)\W*",
    re.IGNORECASE,
)
_STATISTICS = ("sum", "mean", "median", "min", "max", "std", "count")
# A table ends in at most this many summaries. A word that is in more rows is a label.
MAX_SUMMARIES = 8
# A last line is compared with those in this many bytes before it, if they are at least so many.
_TAIL_BYTES, _FEWEST_LINES = 1 << 20, 4
# People type fewer decimals than this, and keep to no format.
_MACHINE_DECIMALS = 3
_NUMBER = re.compile(r"[-+]?(\d*)(?:[.,](\d*))?(?:([eEdD])[-+]?(\d*))?")


def summary_lines(table: Any, decimal: str) -> list[int]:
    """The last lines of a data frame, by its index, if they sum up the others."""
    import pandas

    words: dict[int, str] = {}
    texts = [k for k in table if table[k].dtype.kind not in "biuf"]
    for k in texts:
        cells = table[k].dropna().astype(str)
        known = [cell for cell in cells.unique() if _SUMMARY.fullmatch(cell)]
        found = cells[cells.isin(known)]
        if len(found) <= MAX_SUMMARIES and cells.nunique() > len(known) * (len(cells) > len(found)):
            words |= found.drop_duplicates(keep=False).to_dict()
    if words:
        table = table.copy()
        for k in texts:
            table[k] = pandas.to_numeric(table[k].astype(str).str.replace(decimal, "."), "coerce")
    numbers = table.select_dtypes("number")
    if not words:  # in any other language, or without a label
        is_total = len(table) > _FEWEST_LINES and _agrees(numbers[:-1], numbers.iloc[-1], "sum", 2)
        return [table.index[-1]] * bool(is_total and (numbers[:-1] != 0).sum().min() != 1)
    body, lines = numbers.drop(index=list(words)), []
    for line, word in sorted(words.items()):
        is_last = bool(len(body) and line > body.index[-1])
        agrees = any(_agrees(body, numbers.loc[line], each) for each in _STATISTICS)
        if agrees and is_last:
            lines.append(line)
        elif agrees or re.search("total|sum" + "|mean|average" * is_last, word, re.IGNORECASE):
            raise Refused(
                f"has {word.strip()!r} in line {line}, which looks like a summary of other rows; "
                "delete the line, or if it is data, give it another name"
            )
    return lines


def _agrees(body: Any, row: Any, statistic: str, columns: int = 0) -> bool:
    """Whether the row holds this statistic: in all its cells and at least `columns` of them, or
    else in most of them and as rounded for display."""
    varies = body.max() > body.min()
    expected, given = body.agg(statistic)[varies].to_numpy(float), row[varies].to_numpy(float)
    filled = np.isfinite(given) & np.isfinite(expected)
    close = np.isclose(given, expected, rtol=1e-4 if columns else 5e-3, atol=0)[filled]
    if columns:
        return bool(close.all() and np.count_nonzero(given[filled]) >= columns)
    return 2 * close.sum() > len(close)


def check_last_line(path: Path, encoding: str, delimiter: str, line: int, rows: int) -> None:
    """Refuse a last line without a line break, if it is shorter than any before it could be."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES) // 4 * 4)
        text = file.read().decode(encoding, "ignore")
    *before, last = (
        each.split() if delimiter == " " else each.split(delimiter)
        for each in re.split(r"\r\n|\r|\n", text)[1:][-rows:] or [""]
    )
    before = [cells for cells in before if any(cells)]
    if not any(last) or len(before) < _FEWEST_LINES or text[-1] in " \t":
        return
    if len(last) < min(map(len, before)) or _is_cut(last[-1], [cells[-1] for cells in before]):
        raise Refused(
            f"ends in line {line} with {last[-1][:40]!r} and no line break, and seems cut off "
            "there; delete that line, or if it is complete, end it with a line break"
        )


def _is_cut(cell: str, column: list[str]) -> bool:
    """Whether a number has fewer digits than its column's way of writing gives."""
    own, *others = (_NUMBER.fullmatch(each.strip()) for each in (cell, *column))
    forms = [form for form in others if form and form[0]]
    if not own or 2 * len(forms) < len(column) or cell in column:
        return False
    if own[3]:
        return len(own[4]) < min((len(form[4]) for form in forms if form[3]), default=1)
    forms = [form for form in forms if (form[1] + (form[2] or "")).strip("0") or len(form[0]) > 3]
    if not forms or np.median([len(form[2] or "") for form in forms]) < _MACHINE_DECIMALS:
        return False
    if all(form[3] for form in forms):
        return True
    decimals = {len(form[2] or "") for form in forms}
    if len(decimals) == 1 and not any(form[3] for form in forms):
        return len(own[2] or "") < decimals.pop() or not own[1] + (own[2] or "")
    # The shortest form that is exact loses its last digits only where they are zeros.
    digits = [len((form[1] + (form[2] or "")).lstrip("0")) for form in (own, *forms)]
    return bool(digits[0] < np.quantile(digits[1:], 0.2) - 2)
