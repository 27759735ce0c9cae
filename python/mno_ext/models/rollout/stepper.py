"""What one step reads, and how it advances the state. Training and prediction share this."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..spectral import SpectralMNO
from ..surrogate import Surrogate
from .dense import Dense

# No column passes this many times its usual size. So a rollout that blows up stays finite,
# and can be reported.
FAR = 100.0


def differences(window: Tensor) -> list[Tensor]:
    """For values (..., L, D), newest first: the newest, its change, and each second difference.

    Entry j needs j earlier values. Unlike the values themselves, they are far from collinear.
    """
    changes = window[..., :-1, :] - window[..., 1:, :]
    bends = changes[..., :-1, :] - changes[..., 1:, :]
    return [window[..., 0, :], *changes[..., :1, :].unbind(-2), *bends.unbind(-2)]


def pushed(table: list[Tensor], change: Tensor) -> list[Tensor]:
    """The `differences` once the newest value has changed so."""
    bend = [change - table[1], *table[2:-1]] if len(table) > 2 else []
    return [table[0] + change, change, *bend][: len(table)]


def frame_numbers(step: Surrogate, points: Tensor) -> Tensor | None:
    """For a spectral step whose nodes are the points. Finding that out waits for a GPU."""
    if type(step) is SpectralMNO and step.scaling is None and not torch.compiler.is_compiling():
        return step.grid.whole_frames(points[None], None)
    return None


def step_function(
    step: Surrogate, points: Tensor, numbers: Tensor | None
) -> Callable[[Tensor], Tensor]:
    """`step` at these points, from columns (B, F) to (B, D). It takes their `frame_numbers`."""
    first = step.alpha_dim or 0

    def call(rows: Tensor) -> Tensor:
        with nullcontext() if numbers is None else cast(SpectralMNO, step).grid.given(numbers):
            change = step(rows[:, :first] if first else None, rows[:, first:], points)
        return change.flatten(1).to(rows.dtype)

    return step.of_rows if type(step) is Dense else call


class Inputs(NamedTuple):
    """Those of B records, as a step reads them."""

    fixed: Tensor  # (B, columns)
    signals: Tensor  # (B, N, columns)
    first: Tensor  # (B, D): state 0


class Stepper(NamedTuple):
    """A step's columns are the fixed inputs, a flag for each of the first steps, the signals'
    `differences` at its end, and the state's at its start. Those that reach back before the
    record are zero."""

    step: Callable[[Tensor], Tensor]  # from columns (B, F) to (B, D)
    lags: int  # of the signals
    young: int  # the number of flags
    scales: Tensor  # (F,)
    since: Tensor  # (F,): the first step that reads each column
    until: Tensor  # (F,): and the first that does not
    gain: Tensor  # (D,)

    def windows(self, signals: Tensor, records: Tensor, ends: Tensor) -> Tensor:
        """(B, K, lags, signals) of (S, N, signals), up to the samples `ends` (B, K)."""
        index = ends[..., None] - torch.arange(self.lags, device=ends.device)
        index = (
            index.clamp(min=0).clamp(max=signals.shape[1] - 1)
            + records[:, None, None] * signals.shape[1]
        )
        return signals.flatten(0, 1)[index]

    def known(self, fixed: Tensor, windows: Tensor) -> Tensor:
        """(B, K, columns): all but the state's."""
        flags = fixed.new_ones(()).expand(*windows.shape[:2], self.young)
        signals = differences(windows) if self.lags else []
        return torch.cat([fixed[:, None].expand(-1, windows.shape[1], -1), flags, *signals], 2)

    def gates(self, ages: Tensor) -> Tensor:
        """(..., F): the factor of each column, in the steps with these numbers."""
        return self.scales * ((ages[..., None] >= self.since) & (ages[..., None] < self.until))

    def rows(self, known: Tensor, table: list[Tensor], gate: Tensor) -> Tensor:
        return (torch.cat([known, *table], -1) * gate).clamp(-FAR, FAR)

    def change(self, rows: Tensor) -> Tensor:
        return self.step(rows).clamp(-100 * FAR, 100 * FAR) * self.gain
