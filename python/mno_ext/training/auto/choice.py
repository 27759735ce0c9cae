"""What `fit` trains: one network, a kernel, or whichever of them and their average does best."""

from dataclasses import replace

import torch

from mno_ext.data import Split, split_data
from mno_ext.models import KernelMNO, Mean, Surrogate
from mno_ext.models.datasets import align
from mno_ext.models.mean import kernels_in
from mno_ext.training.auto.ending import averaged, conclude
from mno_ext.training.auto.job import Job, Trained
from mno_ext.training.auto.kernels import kernel_stage
from mno_ext.training.auto.networks import CHOSE, TRYING, run_network
from mno_ext.training.auto.scores import Scores
from mno_ext.training.calibration import LARGEST_SHARE, check_units, tasks_needed
from mno_ext.training.folds import make_folds, units_of
from mno_ext.training.grids import find_grid
from mno_ext.training.history import History
from mno_ext.training.kernel.effort import affordable_runs
from mno_ext.training.kernel.forecast import forecast
from mno_ext.training.kernel.runs import obstacle
from mno_ext.training.loop import DivergenceError
from mno_ext.training.options import NAMES
from mno_ext.training.skill import check_skill

# Up to this many samples are few: a kernel is always tried, and every fold is scored.
FEW, SOME = 400, 1500
# Bands are calibrated on one fold only if it has this many tasks.
AMPLE_UNITS = 40
# A kernel is worth its time if it is forecast to leave less than this share of the variation of y.
# Networks do best on many samples, and on inputs that lie on the output's grid.
PROMISING = {"few": 0.15, "some": 0.3, "many": 0.05, "grid": 0.01, "too many": 0.002}
LEAST_WORTH = 0.3  # seconds, below which none is tried
NEAR_EXACT = 1e-3  # no network gets below this share
# Shares of the budget: a kernel's when it is named, when it is not, and when it is unlikely to win;
# and that of a network's trial.
ALONE, BESIDE, TOKEN, TRIAL = 0.6, 0.35, 0.05, 0.19
LEAST_TRIAL_STEPS, LEAST_TRIAL_SECONDS = 150, 1.5
TELLING_STEPS = 100  # a trial that took fewer rules nothing out
# A network lacks data, and not steps, if its validation loss is this many times its training loss.
OVERFITTED = 4.0
# It is given up with this many times the kernel's error: if it lacks data, and if it lacks steps.
HOPELESS = {True: 1.7, False: 3.5}
NETWORK_OPTIONS = ("physics", "exact", "loss", "callback", "learning_rate", "density", "bounds")


def choose_and_train(job: Job, model: str | Surrogate) -> tuple[Surrogate, History]:
    kernels = [] if isinstance(model, str) else kernels_in(model)
    needs = [name for name in NETWORK_OPTIONS if getattr(job.options, name) not in (None, [], ())]
    if model == "kernel" or isinstance(model, KernelMNO):
        if needs:
            raise ValueError(
                f"{needs[0]} is for networks, and a kernel takes no steps; "
                "train a network, like 'separable'"
            )
    elif not kernels and (model != "auto" or needs or (job.checkpoints.saved and not job.saved)):
        given = job.data, model, job.options, job.budget, job.device, job.processes
        return run_network(*given, job.checkpoints)
    if isinstance(model, Surrogate):
        job.data = align(model, job.data)
    job.check_checkpoint(model if isinstance(model, str) else type(model).__name__)
    if model == "auto":
        return _auto(job)
    folds = _scored_folds(job)
    if isinstance(model, str):
        return conclude(job, _kernel(job, folds, ALONE), folds)
    return _adapt(job, model, kernels, folds)


def _scored_folds(job: Job) -> list[Split]:
    data, coverage = job.data, job.options.coverage
    folds, samples = make_folds(data, job.options.seed), data.counted_samples()
    if coverage is not None:
        check_units(data, torch.cat([fold.validation for fold in folds]), coverage)
        units = len(units_of(data, folds[0])[folds[0].validation].unique())
        if units < max(AMPLE_UNITS, tasks_needed(coverage, parts=3)):
            return folds
    return folds if len(samples) <= FEW else folds[:1]


def _kernel(job: Job, folds: list[Split], share: float, given: KernelMNO | None = None) -> Trained:
    kernel = kernel_stage(job, folds, share, given)
    held, total = kernel.settings["samples"], len(job.data.counted_samples())
    part = f"all {total:,}" if held == total else f"a random {held:,} of {total:,}"
    error = Scores(job.data, kernel.samples).text(kernel.y)
    job.say(f"A kernel on {part} samples has an error of {error}, out of fold.")
    return kernel


def _kernel_share(job: Job) -> float:
    """Of the budget. It says why if there is none."""
    data, count = job.data, len(job.data.counted_samples())
    if reason := "the budget is too short" if job.worth < LEAST_WORTH else obstacle(data):
        job.say(f"No kernel is tried: {reason}.")
        return 0.0
    split = split_data(data, job.options.seed)
    on_grid = find_grid(data, split.train, periodic={}) is not None
    if count <= FEW and not on_grid:
        return BESIDE
    runs = min(count, affordable_runs(BESIDE * job.worth, data.sample_values, data.channels or 1))
    if on_grid and count > max(FEW, 2 * runs):
        job.say(
            f"No kernel is tried: it could hold only {runs:,} of {count:,} samples in the time."
        )
        return 0.0
    error = job.decide("forecast", lambda: forecast(data, split, runs))
    if count <= FEW:
        return BESIDE if error < PROMISING["few"] else TOKEN
    kind = "grid" if on_grid else "some" if count <= SOME else "many"
    if error < PROMISING[kind if runs > count / 2 else "too many"]:
        return BESIDE
    job.say(f"No kernel is tried: it would leave about {100 * error:.2g}% of the variation of y.")
    return 0.0


def _auto(job: Job) -> tuple[Surrogate, History]:
    data, coverage, kernel = job.data, job.options.coverage, None
    if not (share := _kernel_share(job)):
        units = len((data.input_ids() if data.alpha is None else data.task_ids()).unique())
        if not coverage or (len(data) > FEW and units * LARGEST_SHARE >= tasks_needed(coverage)):
            model, history = job.run("network", "auto", job.budget)
            return model, _with_notes(job, history)
    folds = _scored_folds(job)
    if share:
        kernel = _kernel(job, folds, share)
        scores = Scores(data, kernel.samples)
        if (scores(kernel.y) <= NEAR_EXACT * scores.of_mean() + 1e-12).all():
            job.say("Chose the kernel: no network comes that close, so none is trained.")
            return conclude(job, kernel, folds)
    try:
        networks, used = _networks(job, kernel, folds)
    except DivergenceError:
        if kernel is None:
            raise
        job.say("Chose the kernel: a network diverged.")
        return conclude(job, kernel, folds)
    shares = torch.ones(data.channels or 1, dtype=torch.float64)
    theirs = averaged(data, None, networks, shares)
    if kernel is None:
        assert used is not None
        job.say(f"Chose the mean of {len(networks)} folds' networks, so that no run is set aside.")
        return conclude(job, theirs, used)
    scores, ours = Scores(data, theirs.samples), kernel.at(theirs.samples)
    shares = scores.best_shares(ours, theirs.y)
    finding = f"the network has {scores.text(theirs.y)} where the kernel has {scores.text(ours)}"
    if used is None or not shares.any():
        job.say(f"Chose the kernel: {finding}.")
        return conclude(job, kernel, folds)
    result = averaged(data, kernel, networks, shares)
    what = "the network" if len(networks) == 1 else f"the networks of {len(networks)} folds"
    if (shares < 1).any():
        what = f"an average of the kernel and {what}, with {scores.text(result.y)}"
    job.say(f"Chose {what}: {finding}.")
    if result is networks[0] and coverage is None:  # it has not seen its validation samples
        history = History(
            result.settings | {k: job.identity[k] for k in ("seconds", "steps")},
            used[0],
            result.records,
        )
        is_useful = check_skill(result.model, data, used[0], result.records[-1].step)
        return result.model, _with_notes(job, replace(history, beats_mean=is_useful))
    return conclude(job, result, used)


def _with_notes(job: Job, history: History) -> History:
    own = history.settings.get("choice") or ()
    notes = [*job.notes, *(note.replace(TRYING, CHOSE, 1) for note in own)]
    return replace(history, settings=history.settings | {"choice": notes})


def _networks(
    job: Job, kernel: Trained | None, folds: list[Split]
) -> tuple[list[Trained], list[Split] | None]:
    """One network or one for each fold, and their splits; None if a trial showed no hope."""

    def train(name: str, model: str, split: Split, share: float) -> Trained:
        scored = split.validation
        scored = scored if kernel is None else scored[torch.isin(scored, kernel.samples)]
        return job.network(name, model, split, share, scored)

    coverage, first = job.options.coverage, folds[0].validation
    units = len(units_of(job.data, folds[0])[first].unique())
    needs_folds = coverage is not None and (len(job.data) <= FEW or units < tasks_needed(coverage))
    single = folds[0] if coverage else split_data(job.data, job.options.seed)
    if kernel is not None and not torch.isin(single.validation, kernel.samples).any():
        single = folds[0]
    least = LEAST_TRIAL_STEPS if job.budget.seconds is None else LEAST_TRIAL_SECONDS / (1 - BESIDE)
    if TRIAL * (job.budget.seconds or job.budget.steps or 0) < least and not needs_folds:
        return [train("network", "auto", single, 1.0)], [single]
    trial = train("fold 0", "auto", folds[0], TRIAL)
    last = trial.records[-1]
    lacks_data = min(r.validation_loss for r in trial.records) > OVERFITTED * last.train_loss
    if kernel is not None and last.step >= TELLING_STEPS:
        scores = Scores(job.data, trial.samples)
        if (scores(trial.y) >= HOPELESS[lacks_data] * scores(kernel.at(trial.samples))).all():
            return [trial], None
    name = next(k for k, kind in NAMES.items() if k != "auto" and kind is type(trial.model))
    if not needs_folds and not (lacks_data and len(folds) > 1):
        return [train("network", name, single, 1.0)], [single]
    rest = [train(f"fold {k}", name, folds[k], 1 / (len(folds) - k)) for k in range(1, len(folds))]
    return [trial, *rest], folds


def _adapt(
    job: Job, model: Surrogate, kernels: list[KernelMNO], folds: list[Split]
) -> tuple[Surrogate, History]:
    """In place. A kernel is fitted again, and the networks that it is averaged with are trained."""
    if len(kernels) > 1:
        raise ValueError(
            "a Mean of several kernels cannot be fitted; fit each, and average them again"
        )
    others = (
        [each for each in model.members if each is not kernels[0]]
        if isinstance(model, Mean)
        else []
    )
    result = kernel = _kernel(job, folds, BESIDE if others else ALONE, kernels[0])
    if others:
        assert isinstance(model, Mean)
        table = model._table()[[each is not kernels[0] for each in model.members]]
        shares = table.sum(0)
        within = (table / shares).where(shares > 0, 1 / len(others)).tolist()
        start = others[0] if len(others) == 1 else Mean(others, shares=within)
        split = folds[0]
        if job.options.coverage is not None:
            check_units(job.data, split.validation, job.options.coverage)
        scored = split.validation[torch.isin(split.validation, kernel.samples)]
        network = job.network("network", start, split, 1.0, scored)
        result, folds = averaged(job.data, kernel, [network], shares), [split]
    _become(kernels[0], kernel.model.to(kernels[0].unit.dtype))
    if isinstance(model, Mean):
        renewed = Mean(model.members, model.clip, model.shares).eval()
        renewed.scaling, renewed.statistics = result.model.scaling, model.statistics
        _become(model, renewed)
    return conclude(job, result._replace(model=model), folds)


def _become(model: Surrogate, other: Surrogate) -> None:
    vars(model).clear()
    vars(model).update(vars(other))
