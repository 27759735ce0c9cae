"""The commands that put a trained model to work. A command's docstring is its help."""

import json
import math
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mno_ext.analysis import exporting, read_for
from mno_ext.analysis.export_module import find_ports
from mno_ext.analysis.inversion import posterior
from mno_ext.cli.loading import load_model
from mno_ext.cli.options import (
    add_command,
    add_device,
    add_model,
    add_output,
    add_seed,
    checked,
    count,
    probability,
)
from mno_ext.cli.outputs import prepare_outputs
from mno_ext.cli.reading import add_grid, add_reading, read_options
from mno_ext.data.files import save_arrays
from mno_ext.models import Rollout
from mno_ext.schema import ROLES, Schema

_SHOWN = 12  # values of one quantity in a table
_SAVED = ("alpha", "low", "high", "std", "unsupported")


def add_commands(subparsers: Any) -> None:
    numbers = checked(_numbers, "a number, V,V,... or NAME=V,...")

    def add_numbers(sub: ArgumentParser, name: str, what: str, required: bool = False) -> None:
        sub.add_argument(name, metavar="V", type=numbers, required=required, help=what)

    sub = add_command(subparsers, invert)
    add_model(sub)
    what = "a data file with u, x and readings y, or files like the model's training files"
    sub.add_argument("data", metavar="DATA", nargs="+", type=Path, help=what)
    add_grid(sub.add_argument)
    add_reading(sub)
    add_numbers(sub, "--noise", "the readings' standard deviation, or V,V,... or NAME=V,...", True)
    add_numbers(sub, "--low", "alpha's lower bound, likewise; by default the training range")
    add_numbers(sub, "--high", "its upper bound; write a negative list as --high=-1,-2")
    sub.add_argument(
        "--set",
        metavar="NAME=VALUE",
        type=checked(_named, "like NAME=VALUE"),
        nargs="+",
        action="extend",
        default=[],
        help="values of alpha that are known, which must include its labels",
    )
    sub.add_argument(
        "--coverage",
        metavar="P",
        type=probability,
        default=0.9,
        help="of the intervals; default: 0.9",
    )
    starts = posterior.STARTS
    sub.add_argument(
        "--starts",
        metavar="N",
        type=count,
        default=starts,
        help=f"starting points; default: {starts}",
    )
    add_seed(sub)
    add_device(sub)
    sub.add_argument("--json", action="store_true", help="print JSON")
    add_output(
        sub, "FILE", f"an .npz file for {', '.join(_SAVED)}, a row for each task", required=False
    )

    sub = add_command(subparsers, export)
    add_model(sub)
    add_output(sub, "FILE", ".onnx for ONNX, or .pt2 for torch.export")
    sub.add_argument(
        "--per-sample-points", action="store_true", help="take x as (batch, points, d)"
    )
    sub.add_argument(
        "--dtype",
        choices=("float32", "float64"),
        help="of the inputs and y; by default float32 if it resolves the training data",
    )
    sub.add_argument(
        "--by-name",
        action="store_true",
        help="an input for each named quantity, and an output for each channel",
    )


def invert(arguments: Namespace) -> None:
    """Recover alpha, with intervals, from noisy readings."""
    if arguments.out is not None:
        if arguments.out.suffix.lower() != ".npz":
            raise ValueError(f"--out must end in .npz, got {arguments.out}")
        prepare_outputs(arguments.out, overwrite=arguments.overwrite)
    model = load_model(arguments).to(arguments.device)
    options: dict[str, Any] = read_options(arguments) | {"grids": dict(arguments.grid)}
    data = read_for(model, arguments.data, outputs=True, parameters=False, **options)
    results: list[dict[str, Any]] = []
    for found in posterior.invert_tasks(
        *(model, data, arguments.noise),
        bounds=(arguments.low, arguments.high),
        fixed={name: value for each in arguments.set for name, value in each.items()},
        coverage=arguments.coverage,
        starts=arguments.starts,
        seed=arguments.seed,
    ):
        if not arguments.json:
            print(f"Task {len(results)}\n{_table(found, model.schema)}\n", flush=True)
        results.append(found.to_dict())
    if arguments.json:
        print(json.dumps({"tasks": results}, indent=2, allow_nan=False))
    if arguments.out is not None:
        arrays = {name: np.array([task[name] for task in results]) for name in _SAVED}
        save_arrays(arrays, arguments.out, arguments.overwrite)
        if not arguments.json:
            print(f"Wrote {arguments.out}: {', '.join(_SAVED)}")


def export(arguments: Namespace) -> None:
    """Write an ONNX or torch.export program that runs without this package."""
    model = load_model(arguments)
    prepare_outputs(arguments.out, overwrite=arguments.overwrite)
    written = exporting.export(
        *(model, arguments.out),
        per_sample_points=arguments.per_sample_points,
        dtype=arguments.dtype and getattr(torch, arguments.dtype),
        overwrite=arguments.overwrite,
        by_name=arguments.by_name,
    )
    shown = [f"{name} ({', '.join(map(str, shape))})" for name, shape in written.shapes.items()]
    inputs = sum(port.role != "y" for port in find_ports(model, arguments.by_name))
    print(f"Wrote {arguments.out}: {', '.join(shown[:inputs])} -> {', '.join(shown[inputs:])}")
    for role in filter(model.schema.is_named, ROLES):
        print(f"Columns of {role}: {', '.join(_columns(model.schema, role))}")
    if isinstance(model, Rollout) and model.lags:
        start, spacing = model.clock
        print(
            f"Signals may have any number of samples, from {model.time} = {start:.10g}, "
            f"{spacing:.10g} apart."
        )
    print(f"It takes {str(written.dtype).removeprefix('torch.')}, in physical units.")
    print(f"A test run matched the model to {written.error:.1e}.")


def _columns(schema: Schema, role: str) -> list[str]:
    """Each column's title, but only the first and the last of a long quantity."""
    titles, shown = schema.titles(role), []
    for _, span in schema.spans(role):
        own = titles[span]
        shown += own if len(own) <= _SHOWN else [f"{own[0]} to {own[-1]}"]
    return shown


def _named(text: str) -> dict[str, str]:
    """A name may hold commas, and a value equals signs."""
    pairs = re.findall(r"([^=]+)=([^,]+)(?:,|$)", text)
    if ",".join(map("=".join, pairs)) != text or not pairs or len(dict(pairs)) < len(pairs):
        raise ValueError(text)
    return {name.strip(): value.strip() for name, value in pairs}


def _numbers(text: str) -> float | list[float] | dict[str, str]:
    if "=" in text:
        return _named(text)
    return [float(part) for part in text.split(",")] if "," in text else float(text)


def _table(found: posterior.Inversion, schema: Schema) -> str:
    size, titles = len(found.alpha), schema.titles("alpha")
    width = max(12, *map(len, titles))
    lines = [f"{'':<{width}}{'estimate':>18}  {100 * found.coverage:g}% interval"]
    shown = [
        index
        for quantity, span in schema.spans("alpha")
        for index in range(size)[span][:: math.ceil(quantity.size / _SHOWN)]
        if not quantity.labels
    ]
    for index in shown:
        value, low, high = (float(row[index]) for row in (found.alpha, found.low, found.high))
        # Enough digits to show the interval, even on a large offset.
        digits = 3 + max(0, math.ceil(math.log10((abs(value) or 1) / ((high - low) or 1))))
        cells = [f"{number:.{min(digits, 15)}g}" for number in (value, low, high)]
        lines.append(f"{titles[index]:<{width}}{cells[0]:>18}  {cells[1]} to {cells[2]}")
    for quantity, span in schema.spans("alpha"):
        if quantity.labels:
            label = quantity.labels[int(found.alpha[span].argmax())]
            lines.append(f"{quantity!s:<{width}}{label:>18}  fixed")
    if found.unsupported:
        lines.append("Unsupported: the model has seen no such task, so the intervals do not hold.")
    lines.append(f"Misfit {found.misfit:.2f}; about 1 is expected.")
    for label, kind, rows in (
        ("Not identified: alpha +-", "Unidentified directions", found.unidentified),
        ("Fits about as well: alpha =", "Other tasks that fit about as well", found.alternatives),
    ):
        if size <= _SHOWN:
            lines += [f"{label} ({', '.join(f'{v:.3g}' for v in row)})" for row in rows.tolist()]
        elif len(rows):
            lines.append(f"{kind}: {len(rows)}")
    if size > _SHOWN:
        lines.append(f"--out and --json give all {size} values.")
    return "\n".join(lines)
