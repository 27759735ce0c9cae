"""Fourier collocation in x, with fourth-order time steps that treat the linear part exactly.

Letters: B pairs, N cells, K Fourier modes, T time levels.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ._spacetime import DURATION, LENGTH


def wavenumbers(cells: int) -> Tensor:
    """The wave numbers `(K,)` of `rfft` on `cells` points."""
    return 2 * math.pi * torch.fft.rfftfreq(cells, LENGTH / cells, dtype=torch.float64)


def integrate(
    state: Tensor,
    *,
    linear: Tensor,
    forcing: Callable[[Tensor], Tensor],
    field: Callable[[Tensor], Tensor] = torch.fft.irfft,
    steps: int,
) -> Tensor:
    """Solve `state' = linear * state + forcing(field(state))` by Lawson's Runge-Kutta method.

    `state` and `linear` are complex `(B, K)`. Returns the field at every time level, `(B, T, N)`.
    """
    dt = DURATION / steps
    half = torch.exp(linear * (dt / 2)).to(state.dtype)
    now = field(state)
    frames = now.new_empty(len(now), steps + 1, now.shape[1])
    frames[:, 0] = now
    for step in range(1, steps + 1):
        state = _step(state, forcing(now), lambda stage: forcing(field(stage)), half, dt)
        frames[:, step] = now = field(state)
    return frames


def advance(
    state: Tensor, linear: Tensor, slope: Callable[[Tensor], Tensor], duration: float, steps: int
) -> Tensor:
    """The solution of `state' = linear * state + slope(state)` after `duration`, by that method."""
    dt = duration / steps
    half = torch.exp(linear * (dt / 2)).to(state.dtype)
    for _ in range(steps):
        state = _step(state, slope(state), slope, half, dt)
    return state


def _step(
    state: Tensor, first: Tensor, slope: Callable[[Tensor], Tensor], half: Tensor, dt: float
) -> Tensor:
    """One step, given the `first` slope and the linear part's factor for `half` a step."""
    # The state and the four slopes are all carried to the middle of the step.
    middle = half * state
    k1 = half * first
    k2 = slope(middle.add(k1, alpha=dt / 2))
    k3 = slope(middle.add(k2, alpha=dt / 2))
    k4 = slope(middle.add(k3, alpha=dt).mul_(half))
    middle.add_(k1, alpha=dt / 6).add_(k2.add_(k3), alpha=dt / 3)
    return middle.mul_(half).add_(k4, alpha=dt / 6)
