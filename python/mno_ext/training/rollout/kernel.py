"""A kernel as the step. With few records and little noise, it is far better than a network."""

from dataclasses import replace

import torch

from mno_ext.models import Surrogate
from mno_ext.models.mean import kernels_in
from mno_ext.training.auto.choice import choose_and_train
from mno_ext.training.auto.job import Job
from mno_ext.training.budget import Budget
from mno_ext.training.checkpoint import Checkpoints
from mno_ext.training.history import Record
from mno_ext.training.rollout.course import Course
from mno_ext.training.rollout.steps import as_dataset, some_pairs

PAIRS = 1500
SHARE, MOST_SECONDS = 0.35, 30.0  # of the budget, when it is a network's rival
# It is one with at least this much time, up to so many columns and this error of a network's step,
# if the tasks or the steps in the records are fewer than these.
LEAST_WORTH, MOST_COLUMNS, NOISY, FEW_TASKS, FEW_STEPS = 15.0, 48, 0.1, 300, 3000


def rival_seconds(job: Job, course: Course, tasks: int) -> float:
    """What a kernel is given after this network, which has made its first steps; or 0."""
    is_few = 1 < tasks < FEW_TASKS or len(course.train.starts) < FEW_STEPS
    is_small = not course.on_grid and len(course.train.stepper.scales) <= MOST_COLUMNS
    if not (is_few and is_small and job.worth >= LEAST_WORTH) or job.options.callback:
        return 0.0
    is_clean = job.processes.mean(course.step_error(course.train))[0] < NOISY
    return min(MOST_SECONDS, SHARE * job.worth) * is_clean


def fit_kernel(job: Job, course: Course, seconds: float) -> tuple[Surrogate, list[Record]]:
    """An adapted one also learns what the old one says of the steps that the model has kept."""
    model = course.model
    rows, changes = some_pairs(course.train, PAIRS)
    if kernels_in(model.step) and not job.options.forget:
        old = model.trained.rows[: PAIRS // 2].to(rows)
        with torch.no_grad():
            changes = torch.cat([changes[: PAIRS - len(old)], course.train.stepper.step(old)])
        rows = torch.cat([rows[: PAIRS - len(old)], old])
    budget = Budget(job.budget.seconds and max(0.1, seconds), job.budget.steps)
    plain = replace(job.options, time=None, coverage=None, progress=False, architecture={})
    plain = replace(plain, output_scale="linear", learning_rate=None, callback=None)
    pairs = as_dataset(model, rows.cpu(), changes.cpu(), on_grid=False)
    given = budget, job.device, job.processes, Checkpoints(None, False, job.processes)
    step, history = choose_and_train(Job(pairs, plain, *given), "kernel")
    step.support = step.seen = None
    return step, history.records


def take_if_better(job: Job, course: Course, seconds: float) -> None:
    network, theirs = course.model.step, course.trainer.validation_loss()
    course.use(fit_kernel(job, course, seconds)[0])
    ours = course.trainer.validation_loss()
    if not ours < theirs:
        course.use(network)
    job.say(
        f"Chose the {'kernel' if ours < theirs else 'network'} as the step: its rollouts err by "
        f"{100 * min(ours, theirs) ** 0.5:.3g}%, and the other's by "
        f"{100 * max(ours, theirs) ** 0.5:.3g}%."
    )
