"""What the errors of held-out rollouts show about the data."""

import warnings

from torch import Tensor

from mno_ext.training.rollout.course import Course
from mno_ext.training.rollout.held import Held
from mno_ext.training.skill import MARGIN, FitWarning

UNEXPLAINED_START, LOST = 0.3, 0.7  # of the outputs' variation
UNRESOLVED_SHARE = 0.2


def check_skill(course: Course, held: Held, errors: Tensor) -> bool:
    """Warn of what the `errors` after each step show, and say whether the model is of any use."""
    model, unresolved, texts = course.model, held.reading.data.unresolved, []
    if unresolved is not None and unresolved.double().mean() > UNRESOLVED_SHARE:
        texts.append(
            "the signals' samples do not show what lies between them, at the times of the steps; "
            "give the signals at the times of the outputs"
        )
    if model.timing.lead and course.validation.from_start and errors[0] > UNEXPLAINED_START:
        texts.append(
            "the first frames differ between records, and the inputs leave "
            f"{100 * errors[0]:.0f}% of the outputs' variation there unexplained; a start that "
            "varies must be a part of u"
        )
    if not (is_useful := bool(errors.min() < MARGIN)):
        texts.append(
            "the rollouts are no better than the mean of the training outputs; train for longer, "
            "and check that the inputs explain y"
        )
    elif errors[len(errors) // 2 :].median() > LOST and not texts:
        texts.append(
            f"after {int((errors > LOST).int().argmax()) + 1} steps the rollouts are hardly better "
            "than the mean of the outputs. Unless the system is chaotic, train for longer, or if "
            f"it has a delay of more than {model.history} steps, give a history that spans it"
        )
    for text in texts:
        warnings.warn(text, FitWarning, stacklevel=5)
    return is_useful
