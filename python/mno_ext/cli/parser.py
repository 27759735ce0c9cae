"""The commands' arguments."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import torch

from mno_ext.cli import commands
from mno_ext.cli.demo import demo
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
_seed = _number(int, "an integer from 0 to 2**63 - 1", lambda value: 0 <= value < 1 << 63)


def _npz(text: str) -> Path:
    if Path(text).suffix.lower() not in ("", ".npz"):
        raise argparse.ArgumentTypeError(f"the format is .npz, which {text!r} would hide")
    return Path(text)


def _device(text: str) -> torch.device:
    if text != "cpu":
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        if (f"{text}:0" if text == "cuda" else text) not in gpus:
            available = ", ".join(["cpu", *gpus])
            raise argparse.ArgumentTypeError(f"{text} is not available; torch sees {available}")
    return torch.device(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mno", description="Train and use Multiple Neural Operators. Start with `mno demo`."
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(run: Callable[..., int | None]) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        sub.set_defaults(run=run)
        return sub

    def add_model_and_data(sub: argparse.ArgumentParser, data: str) -> None:
        sub.add_argument("model", metavar="MODEL", type=Path, help="a model file, or its folder")
        sub.add_argument("data", metavar="DATA", type=Path, help=data)

    def add_output(sub: argparse.ArgumentParser, metavar: str, what: str) -> None:
        kind: Callable[[str], Path] = _npz if metavar == "FILE" else Path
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
    add_output(sub, "FILE", "the .npz file to write")

    sub = command(commands.train)
    sub.add_argument("data", metavar="DATA", type=Path, help="an .npz file with alpha, u, x and y")
    add_output(sub, "DIR", "the folder for model.safetensors and history.json")
    budget = sub.add_mutually_exclusive_group()
    budget.add_argument("--seconds", metavar="S", type=_positive, help=seconds)
    budget.add_argument("--steps", metavar="N", type=_count, help="steps, for a reproducible run")
    add_seed(sub)
    sub.add_argument("--model", choices=MODELS, default="separable", help="default: separable")
    sub.add_argument("--clip", metavar="A", type=_positive, help="a known bound on |y|")
    sub.add_argument("--learning-rate", metavar="R", type=_positive, help="the peak rate")
    add_device(sub)
    sub.add_argument("--quiet", action="store_true", help="show no progress bar")

    sub = command(commands.evaluate)
    add_model_and_data(sub, "an .npz file with alpha, u, x and y")
    sub.add_argument("--json", action="store_true", help="print JSON, with errors as fractions")
    add_device(sub)

    sub = command(commands.predict)
    add_model_and_data(sub, "an .npz file with alpha, u and x")
    add_output(sub, "FILE", "the .npz file to write y to")
    add_device(sub)
    return parser
