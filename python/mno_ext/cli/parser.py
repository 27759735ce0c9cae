"""The commands' arguments."""

import argparse
import importlib.metadata
from functools import partial
from pathlib import Path
from typing import Any

from mno_ext.analysis.studies import VARIABLES
from mno_ext.analysis.studies.running import REPEATS, STEPS
from mno_ext.analysis.studies.sources import N_ALPHA, N_U
from mno_ext.cli import commands, conversion, design, surrogate, training
from mno_ext.cli.demo import demo
from mno_ext.cli.options import (
    add_bad_runs,
    add_command,
    add_device,
    add_model,
    add_output,
    add_seed,
    count,
    data_file,
    level,
    positive,
)
from mno_ext.cli.reading import add_files
from mno_ext.data.formats.mesh_writer import SUFFIXES as MESH_SUFFIXES
from mno_ext.data.formats.writer import HDF5_SUFFIXES
from mno_ext.models import MODELS
from mno_ext.problems import FAMILIES
from mno_ext.training.defaults import SECONDS


def _sweep(text: str) -> tuple[str, list[float]]:
    name, _, values = text.partition("=")
    if name not in VARIABLES or not values:
        raise argparse.ArgumentTypeError(
            f"must be like n_u=4,8,16, for one of {', '.join(VARIABLES)}; got {text!r}"
        )
    return name, list(map(level if name == "noise" else count, values.split(",")))


def _prediction_file(text: str) -> Path:
    if Path(text).suffix.lower() not in ("", ".csv", ".npz", *HDF5_SUFFIXES, *MESH_SUFFIXES):
        meshes = ", ".join(MESH_SUFFIXES)
        raise argparse.ArgumentTypeError(
            f"{text} must end in .csv, .npz, .h5 or .hdf5, or in {meshes}"
        )
    return Path(text)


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

    command = partial(add_command, subparsers)
    seconds = f"time for fitting; default: {SECONDS:g}"

    sub = command(demo)
    sub.add_argument("--seconds", metavar="S", type=positive, default=SECONDS, help=seconds)
    sub.add_argument(
        "--out", metavar="DIR", type=Path, default=Path("mno-demo"), help="default: mno-demo"
    )
    add_device(sub)

    sub = command(commands.info)
    sub.add_argument("--check", action="store_true", help="compare the kernels with the reference")

    sub = command(commands.generate)
    sub.add_argument("family", metavar="FAMILY", choices=FAMILIES, help="one of %(choices)s")
    usual = "default: as in the family's benchmark"
    sub.add_argument("--tasks", metavar="A", type=count, help=usual)
    sub.add_argument("--inputs", metavar="I", type=count, help=f"per task; {usual}")
    sub.add_argument(
        "--resolution", metavar="N", type=count, help="the same samples, at N points an axis"
    )
    sub.add_argument(
        "--out-of-distribution", action="store_true", help="draw wider or rougher tasks"
    )
    add_seed(sub)
    add_output(sub, "FILE", ".npz, or .h5 for large data", data_file)

    conversion.add_commands(subparsers)

    training.add_commands(subparsers)

    sub = command(commands.evaluate)
    add_model(sub)
    add_files(sub, "+")
    sub.add_argument("--json", action="store_true", help="print JSON, with errors as fractions")
    add_bad_runs(sub, "stop at NaN and infinity, and warn of the others")
    add_device(sub)

    sub = command(commands.predict)
    add_model(sub)
    add_files(sub, "*")
    kinds = ".csv for a row a point; .npz or .h5 for arrays; .vtu, .vtk, .xdmf or .pvd for meshes"
    add_output(sub, "FILE", kinds, _prediction_file)
    add_device(sub)

    sub = command(commands.study)
    sub.add_argument(
        "source", metavar="SOURCE", help=f"a data file, or one of {', '.join(FAMILIES)}"
    )
    add_output(sub, "DIR", "the folder for study.md, .csv, .png and .json")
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
    base.add_argument("--tasks", metavar="A", type=count, help=f"n_alpha; {N_ALPHA}, or all")
    base.add_argument("--inputs", metavar="I", type=count, help=f"n_u, per task; {N_U}, or all")
    base.add_argument("--points", metavar="J", type=count, help="n_x random points; or else all")
    base.add_argument("--noise", metavar="S", type=level, default=0.0, help="added to training y")
    base.add_argument("--width", metavar="W", type=count, help="of the networks")
    sub.add_argument("--model", choices=MODELS, default="separable", help="default: separable")
    sub.add_argument(
        "--repeats",
        metavar="R",
        type=count,
        default=REPEATS,
        help=f"training sets a setting; default: {REPEATS}",
    )
    sub.add_argument(
        "--steps", metavar="N", type=count, default=STEPS, help=f"of each fit; default: {STEPS}"
    )
    add_bad_runs(sub)
    add_seed(sub)
    add_device(sub)
    sub.add_argument("--quiet", action="store_true", help="show no progress bar")
    surrogate.add_commands(subparsers)
    design.add_commands(subparsers)
    return parser
