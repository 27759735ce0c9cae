"""Dense steps in NumPy. For a few records a step is all overhead, and torch's is several times
larger."""

from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from ..spectral.grid import _is_plain
from .dense import Dense
from .stepper import FAR, pushed

MOST_RECORDS = 64


def suits(step: Any, *given: Tensor) -> bool:
    """Whether nothing follows the operations on these inputs of some records."""
    if type(step) is not Dense or torch.is_grad_enabled() or not all(map(_is_plain, given)):
        return False
    if torch._C._are_functorch_transforms_active() or len(given[0]) > MOST_RECORDS:
        return False
    return given[0].device.type == "cpu" and given[0].dtype in (torch.float32, torch.float64)


def advance(
    step: Dense,
    known: Tensor,
    gates: Tensor,
    table: list[Tensor],
    gain: Tensor,
    slips: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """As `Stepper` does: the columns (B, K, F), the states (B, K + 1, D) and the last `table`."""

    def arrays(*tensors: Tensor) -> Any:
        return [np.ascontiguousarray(each.detach().numpy()) for each in tensors]

    lift, bias, linear, constant, head = arrays(
        *(step.lift.weight.T, step.lift.bias, step.linear[1:]),
        *(step.linear[0] + step.head.bias * step.gain, step.head.weight.T * step.gain),
    )
    layers = [
        arrays(*up.weight.T.chunk(2, 1), *up.bias.chunk(2), down.weight.T)
        for up, down in zip(step.up, step.down, strict=True)
    ]
    (scale, factors), own, wrong = arrays(gain, gates), arrays(*table), arrays(*slips or ())
    rows = np.empty((len(factors), len(known), factors.shape[1]), factors.dtype)
    rows[..., : known.shape[2]], states = known.numpy().swapaxes(0, 1), [own[0]]
    with np.errstate(all="ignore"):  # the caller reports what is not finite
        for row, factor in zip(rows, factors, strict=True):
            np.concatenate(own, 1, out=row[:, known.shape[2] :])
            np.minimum(np.maximum(row * factor, -FAR), FAR, out=row)
            h = row.dot(lift) + bias
            for first, second, shift, other, down in layers:
                p = h.dot(first) + shift
                h = h + (p * expit(p) * (h.dot(second) + other)).dot(down)
            change = row.dot(linear) + constant + h.dot(head)
            change = change * wrong[0] + wrong[1] if wrong else change
            own = pushed(own, np.minimum(np.maximum(change, -100 * FAR), 100 * FAR) * scale)
            states.append(own[0])
    both = torch.from_numpy(np.stack(states, 1))
    return torch.from_numpy(rows).transpose(0, 1), both, list(map(torch.from_numpy, own))
