"""The commands that ask about a model's inputs. A command's docstring is its help."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from mno_ext.analysis.design import sobol, suggestion
from mno_ext.cli.loading import load_model
from mno_ext.cli.options import (
    add_command,
    add_device,
    add_model,
    add_output,
    add_seed,
    assignment,
    checked,
    count,
)
from mno_ext.cli.outputs import prepare_outputs, printable


def add_commands(subparsers: Any) -> None:
    sub = add_command(subparsers, sensitivity)
    _add_space(sub, "runs whose inputs and points are used in place of the training runs'")
    what = f"for each factor; more give narrower intervals; default: {sobol.SAMPLES}"
    sub.add_argument("--samples", metavar="N", type=count, default=sobol.SAMPLES, help=what)
    sub.add_argument("--json", action="store_true", help="print JSON")

    sub = add_command(subparsers, suggest)
    _add_space(sub, "the runs to choose from; by default any within the training ranges")
    default = suggestion.COUNT
    sub.add_argument(
        "--count", metavar="N", type=count, default=default, help=f"default: {default}"
    )
    kind = checked(Path, "a .csv file", lambda path: path.suffix.lower() == ".csv")
    add_output(sub, "FILE", "a .csv file with a row for each run", kind)


def _add_space(sub: ArgumentParser, data: str) -> None:
    add_model(sub)
    sub.add_argument("data", metavar="DATA", nargs="*", type=Path, help=data)
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    what = "vary a number between these ends; default: as in the runs"
    kind = checked(_range, "like NAME=LOW:HIGH")
    sub.add_argument("--range", metavar="NAME=LOW:HIGH", type=kind, help=what, **many)
    what = "hold a number or a label at this value"
    sub.add_argument("--set", metavar="NAME=VALUE", type=assignment, help=what, **many)
    what = "vary every input on its own, even if the runs did not"
    sub.add_argument("--independent", action="store_true", help=what)
    add_seed(sub)
    add_device(sub)


def _range(text: str) -> tuple[str, tuple[float, float]]:
    name, ends = assignment(text)
    low, high = map(float, ends.split(":"))
    return name, (low, high)


def _space(arguments: Namespace) -> dict[str, Any]:
    if len(ranges := dict(pairs := arguments.range + arguments.set)) < len(pairs):
        raise ValueError("--range and --set name an input twice")
    return {"ranges": ranges, "independent": arguments.independent, "seed": arguments.seed}


def sensitivity(arguments: Namespace) -> None:
    """Show which inputs matter: the Sobol indices of each channel."""
    model, data = load_model(arguments).to(arguments.device), arguments.data or None
    found = sobol.sensitivity(model, data, samples=arguments.samples, **_space(arguments))
    if arguments.json:
        print(json.dumps(found.to_dict(), indent=2, allow_nan=False))
    else:
        print(printable(_table(found)))


def suggest(arguments: Namespace) -> None:
    """Write the runs that would improve the model most, as a table of their inputs."""
    model, data = load_model(arguments).to(arguments.device), arguments.data or None
    prepare_outputs(arguments.out, overwrite=arguments.overwrite)
    found = suggestion.suggest(model, arguments.count, candidates=data, **_space(arguments))
    found.save(arguments.out, arguments.overwrite)
    wrote = f"Wrote {arguments.out}: {arguments.count} runs, the most useful first."
    print(printable("\n".join([wrote, *found.notes])))


def _table(found: sobol.Sensitivity) -> str:
    width, lines = max(map(len, found.factors + found.channels)) + 2, []
    kinds = (found.first_order, found.first_order_interval), (found.total, found.total_interval)
    for channel, name in enumerate(found.channels):
        if found.total[channel].isnan().any():
            lines += [f"{name} does not vary.", ""]
            continue
        lines.append(f"{name:<{width + 2}}{'first order':<26}total")
        for factor in found.total[channel].argsort(descending=True, stable=True):
            cells = [
                "{:.3f} ({:.3f} to {:.3f})".format(values[channel, factor], *edges[channel, factor])
                for values, edges in kinds
            ]
            lines.append(f"  {found.factors[factor]:<{width}}{cells[0]:<26}{cells[1]}")
        lines.append("")
    lines.append("Varied over")
    lines += [
        f"  {name:<{width}}{how}" for name, how in zip(found.factors, found.drawn, strict=True)
    ]
    intervals = "The 95% intervals are those of the sampling; the model's own error comes on top."
    return "\n".join([*lines, "", intervals, *found.notes])
