"""The commands' arguments."""

import argparse
import importlib.metadata
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mno_ext.analysis.studies import VARIABLES
from mno_ext.analysis.studies.running import REPEATS, STEPS
from mno_ext.analysis.studies.sources import N_ALPHA, N_U
from mno_ext.cli import commands, conversion, surrogate, training
from mno_ext.cli.demo import demo
from mno_ext.data.writer import check_suffix
from mno_ext.models import MODELS
from mno_ext.problems import FAMILIES
from mno_ext.training.defaults import SECONDS


def _number(kind: type, wanted: str, allowed: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if allowed(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, got {text!r}")

    return parse


_positive = _number(float, "a positive number", lambda value: 0 < value < math.inf)
_count = _number(int, "a positive integer", lambda value: value > 0)
_share = _number(float, "above 0 and at most 1", lambda value: 0 < value <= 1)
_probability = _number(float, "between 0 and 1, like 0.9", lambda value: 0 < value < 1)
_level = _number(float, "a number from 0", lambda value: 0 <= value < math.inf)
_seed = _number(int, "an integer from 0 to 2**63 - 1", lambda value: 0 <= value < 1 << 63)


def _data_file(text: str) -> Path:
    try:
        check_suffix(Path(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return Path(text)


def _device(text: str) -> torch.device:
    if text != "cpu":
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        if (f"{text}:0" if text == "cuda" else text) not in gpus:
            available = ", ".join(["cpu", *gpus])
            raise argparse.ArgumentTypeError(f"{text} is not available; torch sees {available}")
    return torch.device(text)


def _period(text: str) -> tuple[int, float]:
    axis, _, period = text.partition("=")
    if not (axis.isdecimal() and period):
        raise argparse.ArgumentTypeError(f"must be like 1=6.2832, got {text!r}")
    return int(axis), _positive(period)


def _sweep(text: str) -> tuple[str, list[float]]:
    name, _, values = text.partition("=")
    if name not in VARIABLES or not values:
        raise argparse.ArgumentTypeError(
            f"must be like n_u=4,8,16, for one of {', '.join(VARIABLES)}; got {text!r}"
        )
    return name, list(map(_level if name == "noise" else _count, values.split(",")))


class _Version(argparse.Action):
    """Like argparse's own action, but it reads the metadata only when asked."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        try:
            print(f"mno-ext {importlib.metadata.version('mno-ext')}")
        except importlib.metadata.PackageNotFoundError:
            parser.exit(1, "mno: error: mno-ext is not installed, so it has no version\n")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mno", description="Train and use Multiple Neural Operators. Start with `mno demo`."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(run: Callable[..., int | None]) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        sub.set_defaults(run=run)
        return sub

    def add_model_and_data(sub: argparse.ArgumentParser, data: str) -> None:
        sub.add_argument("model", metavar="MODEL", type=Path, help="a model file, or its folder")
        sub.add_argument("data", metavar="DATA", type=Path, help=data)

    def add_output(sub: argparse.ArgumentParser, metavar: str, what: str) -> None:
        kind: Callable[[str], Path] = _data_file if metavar == "FILE" else Path
        sub.add_argument("--out", metavar=metavar, type=kind, required=True, help=what)
        sub.add_argument("--overwrite", action="store_true", help="replace earlier results")

    def add_seed(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--seed", metavar="K", type=_seed, default=0, help="default: 0")

    def add_device(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--device", type=_device, default="cpu", help="cpu (default) or cuda[:N]")

    seconds = f"time for fitting (default: {SECONDS:g})"

    sub = command(demo)
    sub.add_argument("--seconds", metavar="S", type=_positive, default=SECONDS, help=seconds)
    sub.add_argument(
        "--out", metavar="DIR", type=Path, default=Path("mno-demo"), help="default: mno-demo"
    )

    sub = command(commands.info)
    sub.add_argument("--check", action="store_true", help="compare the kernels with the reference")

    sub = command(commands.generate)
    sub.add_argument("family", metavar="FAMILY", choices=FAMILIES, help="one of %(choices)s")
    sub.add_argument("--tasks", metavar="A", type=_count, default=200, help="default: 200")
    sub.add_argument("--inputs", metavar="I", type=_count, default=50, help="per task; default: 50")
    sub.add_argument(
        "--out-of-distribution", action="store_true", help="draw from the family's wider ranges"
    )
    add_seed(sub)
    add_output(sub, "FILE", ".npz, or .h5 for large data")

    conversion.add_commands(subparsers)

    sub = command(training.train)
    sub.add_argument("data", metavar="DATA", type=Path, help="a data file with alpha, u, x and y")
    add_output(sub, "DIR", "the folder for model.safetensors, history.json and report.html")
    budget = sub.add_mutually_exclusive_group()
    budget.add_argument("--seconds", metavar="S", type=_positive, help=seconds)
    budget.add_argument("--steps", metavar="N", type=_count, help="steps, for a reproducible run")
    add_seed(sub)
    sub.add_argument("--resume", action="store_true", help="continue from DIR's checkpoint")
    sub.add_argument("--start", metavar="MODEL", type=Path, help="adapt a trained model to DATA")
    sub.add_argument("--model", choices=MODELS, help="default: separable")
    sub.add_argument(
        "--periodic",
        metavar="AXIS=PERIOD",
        type=_period,
        action="append",
        help="repeat exactly along this axis of x, counted from 0; may be repeated",
    )
    sub.add_argument(
        "--coverage", metavar="P", type=_probability, help="calibrate error bands, like 0.9"
    )
    sub.add_argument("--clip", metavar="A", type=_positive, help="a known bound on |y|")
    sub.add_argument(
        "--density", metavar="D", type=_share, help="prune theta to this share of its entries"
    )
    sub.add_argument("--learning-rate", metavar="R", type=_positive, help="the peak rate")
    add_device(sub)
    sub.add_argument("--quiet", action="store_true", help="show no progress bar")
    sub.add_argument("--no-report", action="store_true", help="skip the baselines and the page")

    sub = command(commands.evaluate)
    add_model_and_data(sub, "a data file with alpha, u, x and y")
    sub.add_argument("--json", action="store_true", help="print JSON, with errors as fractions")
    add_device(sub)

    sub = command(commands.predict)
    add_model_and_data(sub, "a data file with alpha, u and x")
    add_output(sub, "FILE", "the .npz or .h5 file for y, and for low and high if there are bands")
    add_device(sub)

    sub = command(commands.study)
    sub.add_argument(
        "source", metavar="SOURCE", help=f"a data file, or one of {', '.join(FAMILIES)}"
    )
    add_output(sub, "DIR", "the folder for the table, the plot and the journal")
    sub.add_argument("--resume", action="store_true", help="keep the fits that DIR already has")
    sub.add_argument(
        "--sweep",
        metavar="NAME=V,V,...",
        type=_sweep,
        action="append",
        help=f"one of {', '.join(VARIABLES)}; may be repeated. By default a quarter, half and all "
        "of n_alpha and of n_u, which tells whether to add tasks or inputs",
    )
    base = sub.add_argument_group("base setting", "A size is by default the largest of its sweep.")
    base.add_argument("--tasks", metavar="A", type=_count, help=f"n_alpha; {N_ALPHA}, or all")
    base.add_argument("--inputs", metavar="I", type=_count, help=f"n_u, per task; {N_U}, or all")
    base.add_argument("--points", metavar="J", type=_count, help="n_x random points; or else all")
    base.add_argument("--noise", metavar="S", type=_level, default=0.0, help="added to training y")
    base.add_argument("--width", metavar="W", type=_count, help="of the networks")
    sub.add_argument("--model", choices=MODELS, default="separable", help="default: separable")
    sub.add_argument(
        "--repeats",
        metavar="R",
        type=_count,
        default=REPEATS,
        help=f"training sets a setting; default: {REPEATS}",
    )
    sub.add_argument(
        "--steps", metavar="N", type=_count, default=STEPS, help=f"of each fit; default: {STEPS}"
    )
    add_seed(sub)
    add_device(sub)
    sub.add_argument("--quiet", action="store_true", help="show no progress bar")
    surrogate.add_commands(subparsers)
    return parser
