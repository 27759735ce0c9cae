"""How many states a step must read. Where the outputs are the whole state, one will do."""

import math
from collections.abc import Callable, Sequence

from mno_ext.training.auto.job import Job
from mno_ext.training.rollout.course import Course

SHARE, MOST_SECONDS, MOST_STEPS = 0.04, 5.0, 500  # of the budget, for each
# A longer history must divide the error by this if rollouts fail, as above this share of the
# outputs' variation. Otherwise it must gain more, most of all after few steps: early in training
# it also makes up for what the network has yet to learn.
GAINS, FAILING, TELLING_STEPS = {True: 1.3, False: 2.0}, 0.2, 20
POOR = 0.1  # above this all are tried, since a delay shows only once it is spanned
# On a grid a rival is dear, so there is none while a step finds all but this share of its change.
EXPLAINED = 0.5


def choose_history(job: Job, start: Callable[[int], Course], histories: Sequence[int]) -> Course:
    """Start with ever longer ones, and return the best."""
    best, budget = start(histories[0]), job.budget
    if budget.steps is not None and SHARE * budget.steps < 1:
        return best

    def first(steps: int, seconds: float) -> float:
        if budget.seconds is not None:
            done = seconds / min(MOST_SECONDS, SHARE * budget.seconds)
            return max(done / 3, min(done, steps / TELLING_STEPS))
        return steps / min(MOST_STEPS, int(SHARE * (budget.steps or 0)))

    def error(course: Course, progress: Callable[[int, float], float]) -> float:
        loss = course.trainer.lead_in(course.rate, progress)
        return math.sqrt(loss) if math.isfinite(loss) else math.inf

    errors, count = {histories[0]: error(best, first)}, best.trainer.at.step
    for history in histories[1:]:
        is_done = best.on_grid and job.processes.mean(best.step_error(best.train))[0] < EXPLAINED
        is_late = job.processes.largest(budget.elapsed() > (budget.seconds or math.inf) / 2)[0]
        if is_done or is_late:
            break
        rival = start(history)
        errors[history] = error(rival, lambda steps, _: steps / count)
        fails = errors[best.model.history] > FAILING
        gain = GAINS[fails] + (not fails) * TELLING_STEPS / count
        if gain * errors[history] < errors[best.model.history]:
            best = rival
        elif errors[best.model.history] < POOR:
            break
    if len(errors) > 1:
        listed = ", ".join(f"{100 * e:.3g}% with {h}" for h, e in errors.items())
        job.say(
            f"Chose a history of {best.model.history}: after {count} steps, "
            f"rollouts erred by {listed}."
        )
    best.trainer.budget.spent_steps = count * (len(errors) - 1)
    return best
