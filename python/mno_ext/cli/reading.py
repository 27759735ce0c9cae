"""The options that say how a solver's files are opened."""

import codecs
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from mno_ext.cli.options import assignment, checked, count, finite
from mno_ext.data.conversion import Grid, ReadOptions


def _encoding(text: str) -> str:
    "".encode(text)
    return "utf-8-sig" if codecs.lookup(text).name == "utf-8" else text


def _delimiter(text: str) -> str:
    if len(character := {"tab": "\t", "space": " "}.get(text, text)) != 1:
        raise ValueError(text)
    return character


def _grid(text: str) -> tuple[str, Grid]:
    name, numbers = text.split("=")
    start, stop, *size = numbers.split(":")
    return name, Grid(finite(start), finite(stop), *(count(part) for part in size))


def add_grid(add_argument: Callable[..., Any]) -> None:
    add_argument(
        "--grid",
        metavar="AXIS=START:STOP[:SIZE]",
        type=checked(_grid, "like x=0:1"),
        nargs="+",
        action="extend",
        default=[],
        help="even coordinates, ends included",
    )


def add_reading(sub: ArgumentParser) -> None:
    add = sub.add_argument_group("reading").add_argument
    add(
        "--allow-pickle",
        action="store_const",
        const=True,
        help="open pickled data, which can run code",
    )
    add(
        "--encoding",
        type=checked(_encoding, "like cp1252"),
        help="of a table; default: UTF-8",
    )
    add(
        "--delimiter", metavar="CHAR", type=checked(_delimiter, "like ';'"), help="or tab, or space"
    )
    add("--decimal", metavar="MARK", choices=(".", ","), help="a table's decimal mark: . or ,")
    add(
        "--header",
        metavar="LINE",
        type=checked(int, "a line number from 0", lambda line: line >= 0),
        help="of the names; 0 for none",
    )
    add("--sheet", metavar="NAME", help="of a workbook that has several")


def read_options(arguments: Namespace) -> dict[str, Any]:
    """Those of `ReadOptions` that the user gave."""
    given = {each.name: getattr(arguments, each.name, None) for each in fields(ReadOptions)}
    return {name: value for name, value in given.items() if value is not None}


def add_files(
    sub: ArgumentParser,
    count: str,
    what: str = "a data file, a solver's files, or a table with a column for each parameter",
) -> None:
    sub.add_argument("data", metavar="DATA", nargs=count, type=Path, help=what)
    sub.add_argument(
        "--set",
        metavar="NAME=VALUE",
        type=assignment,
        nargs="+",
        action="extend",
        default=[],
        help="fix an input or a coordinate; separate several values by commas",
    )
    add_grid(sub.add_argument)
    add_reading(sub)
