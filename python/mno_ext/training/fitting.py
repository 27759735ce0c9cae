"""`fit`: from a dataset to a trained model (Def. 2.6)."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from mno_ext.data import Dataset
from mno_ext.data.run_names import BadRuns
from mno_ext.data.screening import screened
from mno_ext.models import Rollout, Surrogate
from mno_ext.ops.choice import listening
from mno_ext.training import defaults
from mno_ext.training.auto.choice import choose_and_train
from mno_ext.training.auto.job import Job
from mno_ext.training.budget import Budget
from mno_ext.training.checkpoint import Checkpoints
from mno_ext.training.constraints import Projection
from mno_ext.training.exact import with_conditions
from mno_ext.training.history import History
from mno_ext.training.loop import Callback
from mno_ext.training.loss import Loss
from mno_ext.training.morphing import on_reference_shape
from mno_ext.training.options import Declared, Options
from mno_ext.training.physics import Physics
from mno_ext.training.processes import join_processes, local_device
from mno_ext.training.rollout.fitting import fit_rollout
from mno_ext.training.unlabelled.labels import check_beyond_labels, has_no_solved_runs
from mno_ext.training.unlabelled.run import train_on_residuals
from mno_ext.training.unlabelled.terms import with_outputs


def fit(
    data: Dataset,
    model: str | Surrogate = "auto",
    *,
    seconds: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    learning_rate: float | None = None,
    bounds: Projection | None = None,
    density: float | None = None,
    physics: Physics | Sequence[Physics] | None = None,
    exact: Declared | None = None,
    coverage: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    resume: bool = False,
    distributed: bool = False,
    progress: bool = True,
    loss: Loss | None = None,
    callback: Callback | None = None,
    bad_runs: BadRuns = "stop",
    output_scale: str | Sequence[str] = "auto",
    forget: bool = False,
    time: str | int | None = None,
    **architecture: Any,
) -> Surrogate:
    """Train a model on `data`, and return it with the weights that did best on validation.

    Args:
        data: Samples in physical units. The model takes and returns the same units.
        model: "auto" chooses an architecture by validation. Or name one, like "separable", or give
            a `Surrogate` to train in place. One that was fitted before keeps its scaling, and is
            adapted to `data`.
        seconds: The time for the whole call; 60 if `steps` is not given either.
        steps: The number of steps. On the CPU, the same seed and threads give the same bits.
        seed: Decides the split, the first weights and the batches.
        device: Where the model and the data are kept; by default where the model is.
        learning_rate: The peak rate, in place of the default.
        bounds: A `theory.Bounds` on theta, the weights and, on `data`, the networks' outputs. The
            class of Def. 2.4 also needs activation="relu", fourier_features=0 and a clip.
        density: Prune theta gradually to this share, and return a new model that is stored sparse.
        physics: A `Physics`, or a list of them, whose residuals join the loss. With it, `data`
            needs no y, and validation is then on the residuals.
        exact: Conditions that the output meets to rounding, like ["y(x=0) = 1", "y(t=0) = u"], or
            a transform `(alpha, u, x, raw) -> y` in physical units.
        coverage: Set tasks aside, and calibrate bands that cover this share of points, like 0.9.
        checkpoint: A file that keeps the run's state, also when Ctrl-C or SIGTERM stops it.
        resume: Continue from `checkpoint` if it exists.
        distributed: Train with the other processes of torchrun, which must make the same call.
        progress: Whether to show the split and a progress bar on stderr.
        loss: `loss(predicted, target)` gives the number to minimise, in place of the mean squared
            error. Both are (B, J) or (B, J, C), in physical units, and zero at masked points.
        callback: `callback(model, record)` runs after each validation; a true result stops the run.
        bad_runs: "stop" names the runs that failed or lie wildly out; or "drop" or "keep" them.
        output_scale: "linear", "log" or "amplitude", or one for each channel, in place of the scale
            that is chosen for y.
        forget: Let a model that is adapted lose its old tasks, instead of rehearsing them.
        time: The name or number of the coordinate along which the system is causal and the same at
            all times. The result is a `Rollout`, whose step is `model`; it also takes `history`.
        **architecture: For a named model's class, such as `clip`, `periodic`, `width` or `ranks`.
            With "auto", any of these selects "separable", as do `bounds` and `density`.

    Raises:
        DivergenceError: If the loss blows up.
        Interrupted: If a signal stops a run that has a checkpoint.
    """
    return _fit(**locals())[0]


def fit_with_history(
    data: Dataset,
    model: str | Surrogate = "auto",
    *,
    seconds: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    learning_rate: float | None = None,
    bounds: Projection | None = None,
    density: float | None = None,
    physics: Physics | Sequence[Physics] | None = None,
    exact: Declared | None = None,
    coverage: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    resume: bool = False,
    distributed: bool = False,
    progress: bool = True,
    loss: Loss | None = None,
    callback: Callback | None = None,
    bad_runs: BadRuns = "stop",
    output_scale: str | Sequence[str] = "auto",
    forget: bool = False,
    time: str | int | None = None,
    **architecture: Any,
) -> tuple[Surrogate, History]:
    """Like `fit`, but also return the settings, the split and the loss curves."""
    return _fit(**locals())


def _fit(data: Dataset, model: str | Surrogate, **options: Any) -> tuple[Surrogate, History]:
    given = Options(**options)
    unlimited = given.seconds is None and given.steps is None
    budget = Budget(defaults.SECONDS if unlimited else given.seconds, given.steps)
    model = given.narrow(model)
    given.check(data, model)
    data = with_outputs(data, model, given) if data.y is None else screened(data, given.bad_runs)
    home = "cpu" if isinstance(model, str) else model._like().device
    device = local_device(
        torch.device(home if given.device is None else given.device), given.distributed
    )
    # First weights, and dropout, draw from the global generators.
    with (
        join_processes(given.distributed, device) as processes,
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.enable_grad(),
        # 8 or 11 bits would limit the error that can be reached, and spoil the optimiser's bases.
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
    ):
        path = None if given.checkpoint is None else Path(given.checkpoint)
        checkpoints = Checkpoints(path, given.resume, processes)
        if unlimited and (saved := checkpoints.saved):
            whole = saved.get("auto", saved)["settings"]
            budget.seconds, budget.steps = whole["seconds"], whole["steps"]
        speaks = given.progress and processes.rank == 0
        with listening(lambda line: tqdm.write(line, sys.stderr) if speaks else None) as reasons:
            train = _train if given.time is None and not isinstance(model, Rollout) else fit_rollout
            model, history = train(Job(data, given, budget, device, processes, checkpoints), model)
        history.settings["plain_torch"] = reasons or None
        return model, history


def _train(job: Job, model: str | Surrogate) -> tuple[Surrogate, History]:
    data, model, given, wrapped = on_reference_shape(job.data, model, job.options)
    model, given, held = with_conditions(data, model, given)
    job = replace(job, data=data, options=given)
    train = train_on_residuals if has_no_solved_runs(job, model) else choose_and_train
    model, history = train(job, model)
    if given.equations and not history.of_residual:
        check_beyond_labels(job, model)
    return wrapped(held(model, history.split)), history
