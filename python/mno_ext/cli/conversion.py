"""The `inspect` and `convert` commands."""

import argparse
import os
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mno_ext.cli.options import (
    add_command,
    add_output,
    assignment,
    checked,
    count,
    data_file,
    finite,
)
from mno_ext.cli.outputs import prepare_outputs, printable
from mno_ext.cli.reading import add_grid, add_reading, read_options
from mno_ext.data import conversion
from mno_ext.data.conversion import Axis, ReadOptions, Request, parse_axis
from mno_ext.data.conversion.specs import ARRAY_ROLES

_MAX_LISTED = 60
_MANY_FILES = 500  # the progress bar then shows at once
_ARRAYS = """\
Write NAME[AXIS,...], or NAME alone where the shapes allow one reading. Several arrays for one role
are joined. An AXIS is a name, a name and a slice (t=1:), or an index that picks one entry (0).

  sample          counts the samples; or task and input, where both have an axis
  channel, coord  the quantities of y or of an input; the coordinates of a point in x
  row             one point a row; rows with equal inputs, or an equal --group, are one sample
  file            one entry for each file, or for each match of a * in a name
  any other name  an axis of points in x and y, and of sensors in an input

For example: --alpha @Nu --u 'tensor[sample,0,x]' --x 't[t]' 'x[x]' --y 'tensor[sample,t,x]'"""


def inspect(arguments: Namespace) -> None:
    """List the arrays in files, and propose a command if their layout is a known one."""
    found = conversion.inspect(arguments.files, ReadOptions(**read_options(arguments)))
    files = arguments.files
    subject = printable(str(files[0])) if len(files) == 1 else f"{len(files)} files"
    print(f"{subject}: {', '.join(found.formats)}")
    rows = found.arrays[:_MAX_LISTED]
    _print_table([(n if n.isprintable() else _shell_word(n), *rest) for n, *rest in rows])
    if len(found.arrays) > _MAX_LISTED:
        print(f"  and {len(found.arrays) - _MAX_LISTED} more")
    if found.layout:
        print(f"\nRecognised {found.layout}. Run:")
    elif found.template:
        print("\nThe names and shapes do not settle the roles. Fill them in:")
    for command in filter(None, [*found.commands, found.template]):
        print("\n ", *map(_shell_word, shlex.split(command)))
    if found.notes:
        print("", *map(printable, found.notes), sep="\n")


def _shell_word(word: str) -> str:
    """Quoted for a shell. What a terminal would obey or hide is spelt out, inside $'...'."""
    if word.isprintable():
        return shlex.quote(word)
    pieces = (
        c if c.isprintable() and c not in "'\\!" else "".join(f"\\{b:03o}" for b in os.fsencode(c))
        for c in word
    )
    return f"$'{''.join(pieces)}'"


def convert(arguments: Namespace) -> None:
    """Turn a solver's files into a data file for train, evaluate and predict."""
    prepare_outputs(arguments.out, overwrite=arguments.overwrite)
    request = Request(
        **{role: getattr(arguments, role) for role in ARRAY_ROLES},
        key=arguments.key,
        sensors=arguments.sensors,
        labels={name: labels for name, *labels in arguments.labels},
        grids=dict(arguments.grid),
        slices=[*arguments.slice, *arguments.stride],
        mask_missing=arguments.mask_missing,
        missing=arguments.missing,
        fill=arguments.fill,
        bad_runs=arguments.bad_runs,
        rename=dict(arguments.rename),
        units=dict(arguments.unit),
    )
    delay = 0 if len(arguments.files) >= _MANY_FILES else 2
    with tqdm(desc="Reading", total=len(arguments.files), unit="", delay=delay) as bar:

        def progress(stage: str, done: int, total: int) -> None:
            bar.desc, bar.total = stage, total
            if done < bar.n:
                bar.n = bar.last_print_n = 0
            bar.update(done - bar.n)

        result = conversion.convert(
            arguments.files,
            arguments.out,
            request,
            ReadOptions(**read_options(arguments)),
            overwrite=arguments.overwrite,
            progress=partial(progress, "Converting"),
            reading=partial(progress, "Reading"),
        )
    print(f"Wrote {arguments.out}:")
    _print_table(
        [(name, str(shape), result.origins[name]) for name, shape in result.shapes.items()]
    )
    for note in result.notes:
        print(printable(note))


def _print_table(rows: list[Any]) -> None:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def _stride(text: str) -> Axis:
    name, step = text.split("=")
    return Axis(name, slice(None, None, count(step)))


def _sensors(text: str) -> tuple[str, float]:
    name, value = text.rsplit("=", 1)
    return name, finite(value)


def _command(subparsers: Any, run: Callable[[Namespace], None]) -> ArgumentParser:
    sub = add_command(subparsers, run, formatter_class=argparse.RawDescriptionHelpFormatter)
    formats = ".npz, .npy, HDF5, MATLAB, netCDF, .pt, a table, or a mesh: .vtu, .vtk, .xdmf, .pvd"
    sub.add_argument("files", metavar="FILE", nargs="+", type=Path, help=formats)
    return sub


def add_commands(subparsers: Any) -> None:
    add_reading(_command(subparsers, inspect))

    sub = _command(subparsers, convert)
    add_output(sub, "FILE", ".npz, or .h5 for large data", data_file)
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}

    add = sub.add_argument_group("arrays", _ARRAYS).add_argument
    for role, meaning in {
        "alpha": "the task: parameters, or a function",
        "u": "the input function",
        "x": "coordinates; a mesh gives its own, and any other axis without them gets index / size",
        "y": "the outputs; not needed for prediction",
        "mask": "true at the points that count",
        "group": "the columns that tell which sample a row belongs to, or `file`",
        "sensors-at": "the positions of an input's sensors, where --x does not give them",
    }.items():
        add(f"--{role}", metavar="ARRAY", help=meaning, **several)
    add(
        "--key",
        metavar="COLUMN",
        help="pair a table's rows with the files, or another table's rows, that this column names",
    )
    add(
        "--sensors",
        metavar="X=VALUE",
        type=checked(_sensors, "like t=0"),
        help="take input functions from the rows where this --x column has this value",
    )
    add(
        "--labels",
        metavar=("COLUMN", "LABEL"),
        nargs="+",
        action="append",
        default=[],
        help="read a column of labels as one indicator for each; by default those that occur",
    )

    add = sub.add_argument_group("names").add_argument
    for option, metavar, meaning in (
        ("--rename", "OLD=NEW", "call a quantity so; OLD=A,B,C names each of its columns"),
        ("--unit", "NAME=UNIT", "state a quantity's unit; its values are not changed"),
    ):
        add(option, metavar=metavar, type=assignment, help=meaning, **several)

    add = sub.add_argument_group("axes").add_argument
    add_grid(add)
    for option, metavar, parse, meaning in (
        (
            "--slice",
            "AXIS=START:STOP",
            checked(parse_axis, "like t=1:"),
            "keep a part, in every array",
        ),
        (
            "--stride",
            "AXIS=N",
            checked(_stride, "like x=4"),
            "keep every Nth entry, in every array",
        ),
    ):
        add(option, metavar=metavar, type=parse, help=meaning, **several)

    add = sub.add_argument_group("missing values").add_argument
    add("--mask-missing", action="store_true", help="leave out points whose y or x is missing")
    add("--missing", metavar="VALUE", type=finite, help="the same, and this value is missing too")
    add("--fill", metavar="VALUE", type=finite, help="for missing values of alpha and u")
    add(
        "--bad-runs",
        choices=("stop", "drop"),
        default="stop",
        help="at runs with NaN or infinity; default: stop",
    )
    add_reading(sub)
