"""One run of `fit` with a time axis."""

import copy
import sys
from typing import Any

import torch

from mno_ext.data import Split
from mno_ext.models import Rollout, Surrogate
from mno_ext.models.configuration import summarize
from mno_ext.models.mean import kernels_in
from mno_ext.models.records import fingerprint
from mno_ext.training import defaults
from mno_ext.training.auto.job import Job, from_bytes, to_bytes
from mno_ext.training.checkpoint import describe_data
from mno_ext.training.history import History, Record
from mno_ext.training.output_choice import wanted_kinds
from mno_ext.training.rollout import bands, kernel, knowledge, skill, steps
from mno_ext.training.rollout.blueprint import Blueprint
from mno_ext.training.rollout.course import Course
from mno_ext.training.rollout.held import Held, coded_for, hold, split_records
from mno_ext.training.rollout.history import choose_history
from mno_ext.training.rollout.records import read_like, read_time
from mno_ext.training.rollout.windows import Windows

# The values of the outputs that are held: for each second of the budget, at least and at most.
HELD_PER_SECOND, HELD_VALUES = 1 << 19, (1 << 24, 1 << 28)
HISTORIES = {False: (1, 2, 4, 8, 16), True: (1, 2, 4)}  # by whether the state is on a grid
# The share of a budget that is left for the end, and the most seconds: without bands, and with.
RESERVE = (0.04, 3.0), (0.1, 10.0)


def fit_rollout(job: Job, given: str | Surrogate) -> tuple[Rollout, History]:
    options, budget, saved = job.options, job.budget, job.checkpoints.saved
    settings = _settings(job, given)
    cores = (
        saved["cores"] if saved else job.processes.lead(lambda: defaults.count_cores(job.device))
    )
    if job.checkpoints.path is not None or job.processes.size > 1:
        job.checkpoints.identify(describe_data(job.data), settings, cores)
    torch.default_generator.manual_seed(options.seed)
    state: dict[str, Any] = saved["rollout"] if saved else {"stride": 1}
    model = given
    if saved:
        job.notes += state["notes"]
        model = given if isinstance(given, Rollout) else from_bytes(state["model"])
        if model is given and isinstance(model, Rollout):  # it is the teacher of its old steps
            model.load_state_dict(from_bytes(state["model"]).state_dict())
    if isinstance(model, Rollout):
        reading = read_like(model, job.data, state["stride"], options.time)
    else:
        assert options.time is not None
        reading = read_time(job.data, options.time)
    data = reading.data
    split, set_aside = bands.set_aside(data, split_records(data, options.seed), options, given)
    values = HELD_PER_SECOND * cores * (budget.seconds or 0.02 * (budget.steps or 0))
    held = hold(reading, split, int(min(max(values, HELD_VALUES[0]), HELD_VALUES[1])))
    for note in reading.notes:
        job.say(note)
    if (count := int(held.trains.any(1).sum())) < len(split.train) and not saved:
        job.say(
            f"Training on a random {count:,} of {len(split.train):,} records; more time takes more."
        )

    if isinstance(model, Rollout):
        course = Course(
            job, model, held, coded_for(model, held, state["stride"]), budget, cores, model is given
        )
        budget.spent_steps = state.get("spent", 0)
    else:
        assert isinstance(model, str)
        course = _new_course(job, model, held, cores)
    model, rival = course.model, state.get("rival", 0.0)
    if isinstance(given, str) and not saved:
        knowledge.describe(model, data, split, forgets=False)
        knowledge.record_states(model, held, course.train.coded, forgets=False)
        if given == "auto" and not options.architecture.keys() - {"history", "clip", "periodic"}:
            rival = kernel.rival_seconds(job, course, len(data.task_ids().unique()))
    if job.checkpoints.path is not None:
        job.checkpoints.header["rollout"] = {
            "model": state["model"] if saved else to_bytes(model),
            "stride": course.train.coded.stride,
            "spent": course.budget.spent_steps,
            "rival": rival,
            "notes": job.notes,
        }

    share, most = RESERVE[options.coverage is not None]
    reserve = min(most, share * (budget.seconds or 0))
    if given == "kernel" or kernels_in(model.step):
        step, records = kernel.fit_kernel(
            job, course, (budget.seconds or 0) - budget.elapsed() - 2 * reserve
        )
        course.use(step)
    else:
        records = _train(job, course, split, reserve + 1.2 * rival)
    if rival:
        kernel.take_if_better(job, course, rival)
    if isinstance(given, Rollout):
        knowledge.describe(model, data, split, options.forget)
        knowledge.record_states(model, held, course.train.coded, options.forget)
    model.trained.error, model.bands = max(1e-4, min(0.3, course.step_error(course.held_out))), None
    knowledge.record_statistics(model, data, split, course.on_grid)
    if options.coverage is not None:
        bands.calibrate(model, data, split, set_aside, options.coverage)
    errors = course.validation.by_step()
    is_useful = skill.check_skill(course, held, errors)
    shown = sorted({0, *(10**k - 1 for k in range(1, 3) if 10**k < len(errors)), len(errors) - 1})
    listed = ", ".join(f"{100 * errors[k]:.3g}% after {k + 1}" for k in shown)
    job.say(
        f"In steps of {model.timing.interval:g} along {model.time}, "
        f"held-out rollouts err by {listed}."
    )
    settings |= {
        "architecture": {
            "history": model.history,
            "interval": model.timing.interval,
            "step": summarize(model.step),
        },
        "learning_rate": course.rate,
        "choice": job.notes,
        "horizon": [float(f"{each:.4g}") for each in errors.tolist()],
        "unrolled": course.train.steps,
        "parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
        "device": str(job.device),
        "threads": torch.get_num_threads(),
    }
    return model.eval(), History(settings, split, records, is_useful)


def _settings(job: Job, given: str | Surrogate) -> dict[str, Any]:
    """All that a resumed run must share with its checkpoint, beside the data."""
    options, saved = job.options, job.checkpoints.saved
    start = None if isinstance(given, str) else fingerprint(given)
    if saved and not isinstance(given, str) and "rollout" in saved:
        # An interrupted call leaves its model with the best weights, and may be repeated on it.
        weights = given.state_dict()
        if weights.keys() == saved["best"].keys() and all(
            v.equal(weights[k].cpu()) for k, v in saved["best"].items()
        ):
            start = saved["settings"]["start"]
    return {
        "model": "Rollout",
        "time": options.time,
        "step": given if isinstance(given, str) else None,
        "architecture": summarize(options.architecture),
        "start": start,
        "seconds": job.budget.seconds,
        "steps": job.budget.steps,
        "seed": int(options.seed),
        "learning_rate": options.learning_rate,
        "output_scale": None if options.output_scale == "auto" else summarize(options.output_scale),
        "forget": options.forget or None,
        "coverage": options.coverage and float(options.coverage),
        "dropped": job.data.dropped.tolist() or None,
        "processes": job.processes.size,
    }


def _new_course(job: Job, name: str, held: Held, cores: int) -> Course:
    given, data = dict(job.options.architecture), held.reading.data
    history, clip, periodic, maker = (
        given.pop(k, None) for k in ("history", "clip", "periodic", "step")
    )
    logarithmic = [k == "log" for k in wanted_kinds(job.options.output_scale, data.channels or 1)]
    kind = maker or ("auto" if name == "kernel" else name)
    blueprint = job.processes.lead(
        lambda: Blueprint(held, "own" if maker else name, logarithmic, periodic)
    )
    for note in blueprint.notes:
        job.say(note)

    def start(history: int) -> Course:
        model, coded = blueprint.outline(history, clip), blueprint.coded
        windows = Windows(model, coded, held.allowed(held.trains, blueprint.lead * coded.stride))
        if len(windows.starts):
            model.step = steps.new_step(blueprint, model, windows, kind, given, job.budget, cores)
        return Course(job, model, held, coded, copy.copy(job.budget), cores)

    longest = max(1, (held.known.shape[1] // blueprint.coded.stride + 2) // 3)
    if history is not None and history > longest:
        raise ValueError(f"history must be at most {longest}, a third of the steps of a record")
    histories = [each for each in HISTORIES[blueprint.on_grid] if each <= longest]
    return choose_history(job, start, histories if history is None else [history])


def _train(job: Job, course: Course, split: Split, reserve: float) -> list[Record]:
    trainer, options, saved = course.trainer, job.options, job.checkpoints.saved
    # The choice of a history made the trainer, before the model had its scaling.
    trainer.best_weights = copy.deepcopy(course.model.state_dict())
    if saved:
        trainer.load_state_dict(saved)
    elif course.is_adapting:
        trainer.offer_start()
    if speaks := options.progress and job.processes.rank == 0:
        resumes = f"\nResuming at step {trainer.at.step}." if saved else ""
        print(f"Validating on {split.description}.{resumes}", file=sys.stderr)
    trainer.run(course.rate, reserve, job.checkpoints, speaks)
    job.processes.align(trainer.optimiser.parameters)
    return trainer.records
