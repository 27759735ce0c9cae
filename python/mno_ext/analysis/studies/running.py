"""`study`: fit one model for each setting and repeat."""

import json
import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from mno_ext import training
from mno_ext._files import locked
from mno_ext.analysis.cautions import PredictionWarning
from mno_ext.analysis.evaluation import evaluate
from mno_ext.analysis.studies import folder as files
from mno_ext.analysis.studies.results import Run, Study
from mno_ext.analysis.studies.setting import VARIABLES, Setting, checked
from mno_ext.analysis.studies.sources import Sampled, Subsets
from mno_ext.data import Dataset
from mno_ext.data.run_names import BadRuns
from mno_ext.data.screening import screened
from mno_ext.models import MODELS
from mno_ext.problems import Problem
from mno_ext.theory import Bounds
from mno_ext.training.memory import check_affordable

REPEATS, STEPS = 5, 1000


def study(
    source: str | Problem | Dataset,
    sweep: Mapping[str, Iterable[float]] | None = None,
    *,
    n_alpha: int | None = None,
    n_u: int | None = None,
    n_x: int | None = None,
    noise: float = 0.0,
    width: int | None = None,
    model: str = "separable",
    repeats: int = REPEATS,
    steps: int = STEPS,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device = "cpu",
    progress: bool = True,
    bad_runs: BadRuns = "stop",
    **options: Any,
) -> Study:
    """Estimate the error of Def. 2.7 over repeated training sets, varying one quantity at a time.

    Args:
        source: A family's name or a `Problem` to sample from, or a dataset to take subsets of.
        sweep: Values for any of n_alpha, n_u, n_x, noise and width. By default a quarter, half
            and all of the tasks, and of the inputs. `{}` runs the base setting alone.
        n_alpha, n_u, n_x, noise, width: The base setting, which is part of every sweep. A size
            that is not given is the largest of its sweep, or else 64 tasks x 16 inputs on the
            problem's grid, or all of the data.
        repeats: Training sets for each setting. Each repeat also has its own test set.
        steps: The budget of each fit.
        seed: Two studies with the same source and seed see the same data, so they can be paired.
        out: A folder for the journal, which is saved after every fit, and the table and plot.
        resume: Keep the fits already in `out`. Of the settings, only `repeats` may have grown.
        overwrite: Replace a study that is in `out`.
        bad_runs: As for `fit`. A dataset is screened once, as a whole.
        options: Further arguments for `fit`, such as `ranks`, `learning_rate` or `bounds`.
    """
    repeats, steps = checked("repeats", repeats, 2), checked("steps", steps)
    seed = checked("seed", seed, 0)
    if not isinstance(model, str) or model not in MODELS:
        raise ValueError(f"model must be one of {', '.join(MODELS)}, got {model!r}")
    if resume and (out is None or overwrite):
        raise ValueError("resume needs a folder in out, and rules out overwrite")
    recorded = {k: asdict(v) if isinstance(v, Bounds) else v for k, v in options.items()}
    try:
        json.dumps(recorded)
    except TypeError as error:  # a module would also carry its weights from one fit to the next
        raise ValueError(f"options for fit must be plain numbers, text or lists: {error}") from None
    if not isinstance(source, (str, Problem, Dataset)):
        raise ValueError(f"source must be a family's name, a Problem or a Dataset, got {source!r}")
    if isinstance(source, Dataset) and source.y is not None:
        source = screened(source, bad_runs)
    sets = Subsets(source, _seeds(seed, 0)) if isinstance(source, Dataset) else Sampled(source)
    given = {"n_alpha": n_alpha, "n_u": n_u, "n_x": n_x, "noise": noise, "width": width}
    base, sweeps = _plan(sets, given, sweep)
    settings = list(dict.fromkeys(base.having(v, n) for v in sweeps for n in sweeps[v]))
    for setting in settings:
        sets.check(setting)
        if setting.n_alpha * setting.n_u < 2:
            raise ValueError("every setting needs at least two samples, one of them to validate")
        if setting.width:  # at least the weights between two hidden layers
            what = f"a model of width {setting.width:,}"
            check_affordable(setting.width**2, torch.device(device), what)

    identity = {"source": sets.identity, "model": model, "steps": steps, "seed": seed}
    identity |= {**asdict(base), "sweep": sweeps, "options": recorded}
    folder, runs = None if out is None else Path(out), []
    with nullcontext() if folder is None else locked(folder):
        if folder is not None:
            runs = files.open_folder(folder, identity, repeats, resume=resume, overwrite=overwrite)
        done = {(run.setting, run.repeat) for run in runs}
        options = {"model": model, "steps": steps, "device": device, "bad_runs": "keep"} | options
        total = repeats * len(settings)
        with tqdm(desc="Fitting", total=total, initial=len(runs), disable=not progress) as bar:
            for repeat in range(repeats):
                missing = [setting for setting in settings if (setting, repeat) not in done]
                if not missing:
                    continue
                seeds = _seeds(seed, repeat)
                test = sets.test_set(base, seeds)
                for setting in missing:
                    data = sets.training_set(setting, seeds)
                    runs.append(_run(data, test, setting, repeat, options | {"seed": seeds[2]}))
                    if folder is not None:
                        files.write_journal(folder, identity, runs)
                    bar.update()

        described = ", ".join(f"{k} = {v:g}" for k, v in asdict(base).items() if v is not None)
        method = (
            f"Mean squared test error of the {model} model after {steps} steps on {sets.identity}, "
            f"over {repeats} training sets, with 95% intervals. Base: {described}. "
            f"Each repeat is tested on {sets.tested_on}."
        )
        d_W, d_U = sets.dimensions
        result = Study(base, sweeps, runs, method, d_W, d_U, sets.overlap)
        if folder is not None:
            files.write_results(folder, result)
        return result


def _seeds(seed: int, repeat: int) -> Sequence[int]:
    """Unrelated seeds for a repeat's test set, training sets and fits."""
    return (np.random.SeedSequence([seed, repeat]).generate_state(3, np.uint64) >> 1).tolist()


def _plan(
    sets: Sampled | Subsets, given: dict[str, Any], sweep: Mapping[str, Iterable[float]] | None
) -> tuple[Setting, dict[str, list[Any]]]:
    """The base setting, and each sweep's values in order, with the base's among them."""
    asked = {}
    for name, values in (sweep or {}).items():
        if name not in VARIABLES:
            raise ValueError(f"cannot sweep {name!r}; choose from {', '.join(VARIABLES)}")
        asked[name] = [checked(name, v) for v in values] if isinstance(values, Iterable) else []
        if not asked[name]:
            raise ValueError(f"the sweep of {name} needs a list of values, got {values!r}")
    chosen: dict[str, Any] = {"n_alpha": sets.n_alpha, "n_u": sets.n_u, "n_x": None, "width": None}
    chosen |= {name: max(values) for name, values in asked.items()} | {"noise": 0.0}
    chosen |= {name: checked(name, value) for name, value in given.items() if value is not None}
    if sweep is None:
        for name in ("n_alpha", "n_u") if sets.tests_new_tasks else ("n_u",):
            if chosen[name] > 1:
                least = 1 if chosen["n_alpha"] * chosen["n_u"] > chosen[name] else 2
                asked[name] = [max(least, chosen[name] // parts) for parts in (4, 2)]
    sweeps = {name: sorted({*values, chosen[name]}) for name, values in asked.items()}
    return Setting(**chosen), sweeps or {"n_alpha": [chosen["n_alpha"]]}


def _run(
    data: Dataset, test: Dataset, setting: Setting, repeat: int, options: dict[str, Any]
) -> Run:
    if setting.width is not None:
        options = options | {"width": setting.width}
    with warnings.catch_warnings():  # a small training set is expected to do badly
        warnings.simplefilter("ignore", training.FitWarning)
        model, history = training.fit_with_history(data, progress=False, **options)
        warnings.simplefilter("ignore", PredictionWarning)
        evaluation = evaluate(model, test)
    error = evaluation.rmse * evaluation.rmse
    if math.isinf(error):
        raise ValueError("the squared error overflows; rescale y")
    parameters = sum(parameter.numel() for parameter in model.parameters())
    samples = len(history.split.train)
    return Run(setting, repeat, error, evaluation.relative_l2["mean"], samples, parameters)
