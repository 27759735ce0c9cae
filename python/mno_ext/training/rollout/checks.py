"""What a fit says or refuses, so that records are not misread in silence."""

import torch
from torch import Tensor

from mno_ext.models.rollout.model import padded
from mno_ext.models.rollout.tables import Start
from mno_ext.training.inputs import MAX_SCALARS
from mno_ext.training.rollout.held import Held
from mno_ext.training.rollout.records import title_of

SAME_FRAME = 0.1  # of the change in one step


def checked_start(held: Held, start: Start, order: Tensor, is_exact: bool) -> list[str]:
    """Sentences on how the inputs that are no signals were read."""
    reading, data = held.reading, held.reading.data
    starts, lasting, column = list[str](), list[str](), data.alpha_dim or 0
    for index, (size, is_signal) in enumerate(reading.layout):
        if not is_signal:
            own = torch.arange(column, column := column + size)
            left = size - int(torch.isin(own, start.columns).sum())
            is_start = left < size
            if index in reading.doubts and (left > MAX_SCALARS or not is_start):
                raise ValueError(reading.doubts[index])
            (starts if is_start else lasting).append(title_of(data, index))
    if not held.signals.shape[2]:
        _check_same_start(held, start(padded(held.fixed)), order)
    notes = [f"Read {', '.join(lasting)} as holding for a whole record."] * bool(lasting)
    if starts:
        return [*notes, f"Took the start from {', '.join(starts)}."]
    if is_exact and not start.weights.any():
        return [
            *notes,
            "Every rollout starts from the same state, since no part of u varies with it.",
        ]
    return [*notes, "The start follows from the inputs, since u holds no first frame."]


def _check_same_start(held: Held, states: Tensor, order: Tensor) -> None:
    """Without signals, nothing tells a prediction that a record begins later than the others."""
    firsts = held.known.int().argmax(1)
    for record in ((firsts > 0) & (firsts < held.known.shape[1] - 1)).nonzero()[:64, 0].tolist():
        first, second = held.frames[record, int(firsts[record]) :][:2, order].flatten(1)
        if (first - states[record]).norm() < SAME_FRAME * (second - first).norm():
            name, clock = (
                held.reading.data.schema.columns("x")[held.reading.axis],
                held.reading.clock,
            )
            raise ValueError(
                f"one record starts at {name} = {clock.start:g}, and another at "
                f"{clock.times(int(firsts[record]) + 1)[-1]:g}; without signals, let each record's "
                f"{name} start at the same value"
            )
