"""The tables that pandas reads with the help of an extra: Excel's workbooks, and Parquet."""

import csv
import importlib.util
import warnings
import zipfile
from pathlib import Path
from typing import Any

from mno_ext.data.formats.arrays import Refused, check_memory, too_large

WORKBOOKS = (".xlsx", ".xlsm")
PARQUET = (".parquet", ".pq")


def _require(module: str, kind: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise Refused(f"is {kind}, which needs {module}; run `pip install 'mno-ext[tables]'`")


def save_sheet(path: Path, sheet: str | None, out: Path) -> None:
    """Write a sheet's cells as CSV, a line for each row and with all their digits."""
    import pandas

    _require("openpyxl", "a workbook")
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    check_memory("the file", size)
    if problem := too_large([size], 1, path.stat().st_size):
        raise Refused(problem)
    with warnings.catch_warnings():  # of styles and extensions, which hold no values
        warnings.filterwarnings("ignore", module="openpyxl")
        with pandas.ExcelFile(path, engine="openpyxl") as book:
            titles = [each.title for each in book.book.worksheets]
            if sheet is not None and sheet not in titles:
                raise Refused(f"has no sheet {sheet!r}, only {', '.join(map(repr, titles))}")
            wanted = titles if sheet is None else [sheet]
            sheets = pandas.read_excel(book, wanted, header=None, dtype=object, na_filter=False)
    filled = {title: cells for title, cells in sheets.items() if cells.size}
    if len(filled) > 1:
        raise Refused(f"has the sheets {', '.join(map(repr, filled))}; choose one with --sheet")
    with out.open("w", encoding="utf-8", newline="") as file:
        for cells in filled.values():
            csv.writer(file).writerows(cells.to_numpy().tolist())


def read_parquet(path: Path) -> Any:
    """A data frame with the index as its first columns, unless that only counts the rows."""
    import pandas

    _require("pyarrow", "a Parquet file")
    import pyarrow.parquet

    with path.open("rb") as file:
        facts = pyarrow.parquet.read_metadata(file)
        check_memory("the table", 8 * facts.num_rows * facts.num_columns)
        table = pandas.read_parquet(file, engine="pyarrow")
    if table.index.names == [None] and table.index.dtype.kind in "iu":
        return table.reset_index(drop=True)
    return table.reset_index(
        names=[name or "" for name in table.index.names], allow_duplicates=True
    )
