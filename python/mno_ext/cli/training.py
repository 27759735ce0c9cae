"""`mno train`, alone or as one of torchrun's processes."""

import os
import warnings
from argparse import ArgumentTypeError, Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed as dist

from mno_ext import analysis, save
from mno_ext._files import locked
from mno_ext.analysis.bands import describe_bands
from mno_ext.analysis.report.comparison import scored_on, validate
from mno_ext.cli.loading import load_model, read_data
from mno_ext.cli.options import (
    add_bad_runs,
    add_code,
    add_command,
    add_device,
    add_output,
    add_seed,
    count,
    positive,
    probability,
    share,
)
from mno_ext.cli.outputs import (
    CHECKPOINT_FILE,
    HISTORY_FILE,
    MODEL_FILE,
    REPORT_FILE,
    RUN_FILES,
    error_table,
    prepare_outputs,
    printable,
)
from mno_ext.cli.reading import add_files, read_options
from mno_ext.data import Dataset, load_data
from mno_ext.models import Surrogate
from mno_ext.training import History, fit_with_history
from mno_ext.training.defaults import SECONDS
from mno_ext.training.options import NAMES

_PASSED_ON = (
    "seconds",
    "steps",
    "seed",
    "device",
    "learning_rate",
    "density",
    "coverage",
    "resume",
    "bad_runs",
    "output_scale",
    "forget",
    "exact",
    "time",
)


def _period(text: str) -> tuple[int, float]:
    axis, _, period = text.partition("=")
    if not (axis.isdecimal() and period):
        raise ArgumentTypeError(f"must be like 1=6.2832, got {text!r}")
    return int(axis), positive(period)


def add_commands(subparsers: Any) -> None:
    sub = add_command(subparsers, train)
    add_files(sub, "+", "a data file with alpha, u, x and y; with --start, also a solver's files")
    add_output(sub, "DIR", "the folder for model.safetensors, history.json and report.html")
    budget = sub.add_mutually_exclusive_group()
    budget.add_argument(
        "--seconds", metavar="S", type=positive, help=f"time for fitting; default: {SECONDS:g}"
    )
    budget.add_argument("--steps", metavar="N", type=count, help="steps, for a reproducible run")
    add_seed(sub)
    sub.add_argument("--resume", action="store_true", help="continue from DIR's checkpoint")
    sub.add_argument("--start", metavar="MODEL", type=Path, help="adapt a trained model to DATA")
    add_code(sub)
    sub.add_argument("--forget", action="store_true", help="with --start, let the old tasks go")
    sub.add_argument("--model", choices=NAMES, help="default: auto")
    sub.add_argument(
        "--time",
        metavar="NAME",
        help="this coordinate is time: learn one step of a causal system "
        "that is the same at all times",
    )
    sub.add_argument(
        "--history", metavar="N", type=count, help="with --time, the states a step reads"
    )
    sub.add_argument(
        "--periodic",
        metavar="AXIS=PERIOD",
        type=_period,
        action="append",
        help="repeat exactly along this axis of x, counted from 0; may be repeated",
    )
    sub.add_argument(
        "--exact",
        metavar="CONDITION",
        action="append",
        help="hold exactly, like 'y(x=0) = 1' or 'y(t=0) = u'; may be repeated",
    )
    sub.add_argument(
        "--coverage", metavar="P", type=probability, help="calibrate error bands, like 0.9"
    )
    sub.add_argument("--clip", metavar="A", type=positive, help="a known bound on |y|")
    sub.add_argument(
        "--density", metavar="D", type=share, help="prune theta to this share of its entries"
    )
    sub.add_argument(
        "--output-scale",
        metavar="KIND",
        type=lambda text: text.split(",") if "," in text else text,
        default="auto",
        help="linear, log or amplitude, or KIND,KIND,... by channel; default: auto",
    )
    sub.add_argument("--learning-rate", metavar="R", type=positive, help="the peak rate")
    add_bad_runs(sub)
    add_device(sub)
    sub.add_argument("--quiet", action="store_true", help="show no progress bar")
    sub.add_argument("--no-report", action="store_true", help="skip the baselines and the page")


def train(arguments: Namespace) -> int:
    """Fit a model to a data file."""
    writes = not dist.is_torchelastic_launched() or int(os.environ["RANK"]) == 0
    start, architecture = _first_model(arguments)
    with ExitStack() as stack:
        # A folder in use is refused before the data is read, and a bad file leaves no new folder.
        if is_locked := writes and arguments.out.is_dir():
            stack.enter_context(locked(arguments.out))
        if isinstance(start, str):
            data = load_data(arguments.data[0], bad_runs=arguments.bad_runs)
        else:
            data = read_data(start, arguments, outputs=True)
        if writes and not is_locked:
            stack.enter_context(locked(arguments.out))
        return _run(arguments, data, start, architecture, writes)


def _run(
    arguments: Namespace,
    data: Dataset,
    start: str | Surrogate,
    architecture: dict[str, Any],
    writes: bool,
) -> int:
    folder, checkpoint = arguments.out, arguments.out / CHECKPOINT_FILE
    overwrite = writes and _prepare_folder(folder, arguments.resume, arguments.overwrite)
    model, history = fit_with_history(
        data,
        start,
        checkpoint=checkpoint,
        distributed=dist.is_torchelastic_launched(),
        progress=not arguments.quiet,
        **{name: getattr(arguments, name) for name in _PASSED_ON},
        **architecture,
    )
    if not writes:
        return 0
    for name in ("inputs", "outputs", "choice") if arguments.quiet else ():
        for reading in history.settings.get(name) or ():
            print(printable(reading))
    save_run(model, history, folder, overwrite)
    checkpoint.unlink(missing_ok=True)
    name = arguments.data[0].name + " and others" * (len(arguments.data) > 1)
    report = None if arguments.no_report else report_run(model, data, history, folder, name)
    evaluation = validate(model, data, history.split) if report is None else report.model
    print(f"\nOn {scored_on(history.split)}:\n{error_table(evaluation)}")
    if model.bands is not None:
        print(printable(describe_bands(model)))
    if report is not None:
        print("", *map(printable, filter(None, [report.verdict, report.advice])), sep="\n")
    if not history.beats_mean:
        print("\nTraining failed: the model is saved, but it is no better than the mean.")
    return int(not history.beats_mean)


def _first_model(arguments: Namespace) -> tuple[str | Surrogate, dict[str, Any]]:
    """The model to train, or its name and the arguments for its class."""
    periodic = dict(arguments.periodic or ())
    if len(periodic) < len(arguments.periodic or ()):
        raise ValueError("--periodic names an axis twice")
    architecture = {
        "clip": arguments.clip,
        "periodic": periodic or None,
        "history": arguments.history,
    }
    if arguments.history and arguments.time is None and arguments.start is None:
        raise ValueError("--history goes with --time")
    if arguments.start is None:
        if arguments.code:
            raise ValueError("--code goes with --start, whose model needs the class")
        if arguments.forget:
            raise ValueError("--forget goes with --start, whose model has the old tasks")
        if arguments.data[1:] or arguments.set or arguments.grid or read_options(arguments):
            raise ValueError(
                "without --start, DATA is one data file, with no options for reading; "
                "`mno convert` makes it from a solver's files"
            )
        return arguments.model or "auto", {k: v for k, v in architecture.items() if v is not None}
    for name, value in (architecture | {"model": arguments.model}).items():
        if value is not None:
            raise ValueError(f"--{name} cannot go with --start, whose model decides it")
    return load_model(arguments, "start"), {}


def _prepare_folder(folder: Path, resume: bool, overwrite: bool) -> bool:
    """Refuse to lose earlier work. Return whether the run may replace its files."""
    checkpoint = folder / CHECKPOINT_FILE
    if checkpoint.exists() and not (resume or overwrite):
        raise ValueError(
            f"{folder} holds an unfinished run; pass --resume to continue it, or --overwrite"
        )
    if resume and not overwrite and (folder / MODEL_FILE).exists():
        if checkpoint.exists():
            raise ValueError(
                f"{folder} holds a finished model beside an unfinished run; to continue the run "
                "and replace the model, pass --overwrite as well"
            )
        raise ValueError(
            f"the run in {folder} is finished; to train its model further, pass it to --start"
        )
    prepare_outputs(*(folder / name for name in RUN_FILES), overwrite=overwrite)
    if not resume:
        checkpoint.unlink(missing_ok=True)
    return overwrite


def save_run(model: Surrogate, history: History, folder: Path, overwrite: bool) -> None:
    save(model, folder / MODEL_FILE, overwrite=overwrite)
    history.save(folder / HISTORY_FILE, overwrite)
    if overwrite:  # a page about the replaced model would mislead
        (folder / REPORT_FILE).unlink(missing_ok=True)
    last = history.records[-1]
    steps = f"Trained {last.step} steps in {last.seconds:.1f} s; step {history.best.step} was best."
    print(f"Fitted in {history.settings['elapsed']:.1f} s." if history.out_of_fold else steps)
    print(f"Wrote {folder / MODEL_FILE} and {folder / HISTORY_FILE}")


def report_run(
    model: Surrogate, data: Dataset, history: History, folder: Path, name: str
) -> analysis.Comparison | None:
    """Write the page of a run that is already saved, so that a failure costs only the page."""
    try:
        title = f"Training report: {name}"
        comparison = analysis.write_report(model, data, history, folder / REPORT_FILE, title=title)
    except Exception as error:
        message = f"the model is saved, but its report failed: {type(error).__name__}: {error}"
        warnings.warn(message, stacklevel=1)
        return None
    print(f"Wrote {folder / REPORT_FILE}")
    return comparison
