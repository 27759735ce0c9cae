"""Argument types and options that several commands share."""

import math
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from mno_ext.data.formats.writer import check_suffix
from mno_ext.data.run_names import BAD_RUNS

T = TypeVar("T")


def checked(
    parse: Callable[[str], T], wanted: str, allowed: Callable[[T], bool] = lambda _: True
) -> Callable[[str], T]:
    """An argument type that answers any failure of `parse` by saying what is `wanted`."""

    def convert(text: str) -> T:
        try:
            if allowed(value := parse(text)):
                return value
        except (ValueError, LookupError, TypeError):
            pass
        raise ArgumentTypeError(f"must be {wanted}, got {text!r}")

    return convert


finite = checked(float, "a finite number", math.isfinite)
positive = checked(float, "a positive number", lambda value: 0 < value < math.inf)
count = checked(int, "a positive integer", lambda value: value > 0)
share = checked(float, "above 0 and at most 1", lambda value: 0 < value <= 1)
probability = checked(float, "between 0 and 1, like 0.9", lambda value: 0 < value < 1)
level = checked(float, "a number from 0", lambda value: 0 <= value < math.inf)
_seed = checked(int, "an integer from 0 to 2**63 - 1", lambda value: 0 <= value < 1 << 63)


def assignment(text: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not (name and value):
        raise ArgumentTypeError(f"must be like NAME=VALUE, got {text!r}")
    return name, value


def data_file(text: str) -> Path:
    try:
        check_suffix(Path(text))
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
    return Path(text)


def _device(text: str) -> torch.device:
    if text != "cpu":
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        if (f"{text}:0" if text == "cuda" else text) not in gpus:
            available = ", ".join(["cpu", *gpus])
            raise ArgumentTypeError(f"{text} is not available; torch sees {available}")
    return torch.device(text)


def add_command(subparsers: Any, run: Callable[..., int | None], **options: Any) -> ArgumentParser:
    """A command named like `run`, whose docstring is its help."""
    sub = subparsers.add_parser(run.__name__, help=run.__doc__, description=run.__doc__, **options)
    sub.set_defaults(run=run)
    return sub


def add_model(sub: ArgumentParser) -> None:
    sub.add_argument("model", metavar="MODEL", type=Path, help="a model file, or a run's folder")
    add_code(sub)


def add_code(sub: ArgumentParser) -> None:
    sub.add_argument(
        "--code",
        metavar="FILE.py",
        type=Path,
        action="append",
        default=[],
        help="run this file first, to define the model's class if it is your own",
    )


def add_output(
    sub: ArgumentParser,
    metavar: str,
    what: str,
    kind: Callable[[str], Path] = Path,
    required: bool = True,
) -> None:
    sub.add_argument("--out", metavar=metavar, type=kind, required=required, help=what)
    sub.add_argument("--overwrite", action="store_true", help="replace earlier results")


def add_bad_runs(sub: ArgumentParser, default: str = "stop") -> None:
    meaning = f"at runs that failed or lie wildly out; default: {default}"
    sub.add_argument("--bad-runs", choices=BAD_RUNS, default="stop", help=meaning)


def add_seed(sub: ArgumentParser) -> None:
    sub.add_argument("--seed", metavar="K", type=_seed, default=0, help="default: 0")


def add_device(sub: ArgumentParser) -> None:
    sub.add_argument("--device", type=_device, default="cpu", help="cpu (default) or cuda[:N]")
