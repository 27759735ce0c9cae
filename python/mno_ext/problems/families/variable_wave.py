"""The wave equation with a speed that changes in time, from rest.

    u_tt = a(t)^2 u_xx

`alpha` is the speed `a`, a profile read at the 64 output times and held until the next one. While
it is held every Fourier mode is a harmonic oscillator, so the time steps are exact.
"""

import math

import torch
from torch import Tensor

from ..functions import Functions
from ._interpolation import read_periodic
from ._spacetime import (
    CELLS,
    DURATION,
    INTERVALS,
    LINE,
    OOD_PROFILE_SCALE,
    PROFILE_SCALE,
    TIMES,
    Profile,
    pde_family,
)
from ._spectral import wavenumbers


def solve(
    alpha: Functions, u: Functions, x: Tensor, *, cells: int = CELLS, steps: int = 3 * INTERVALS
) -> Tensor:
    """Map B speeds and B initial conditions to the solution `(B, J)` at points `(t, x)`.

    `steps` matters only between output times, where the solution is interpolated.
    """
    if steps % INTERVALS:
        raise ValueError(f"steps must be a multiple of {INTERVALS}; got {steps}")
    dt, k = DURATION / steps, wavenumbers(cells)
    start = torch.fft.rfft(u(LINE.grid(cells, centres=True)))
    # From rest, each mode is its initial value times a real gain.
    gain, rate = torch.ones_like(start.real), torch.zeros_like(start.real)
    gains = [gain]
    for speed in alpha(TIMES[:-1]).T:
        omega = speed[:, None] * k
        cos, sin_over_omega = torch.cos(omega * dt), dt * torch.sinc(omega * dt / math.pi)
        omega_sin = omega**2 * sin_over_omega
        for _ in range(steps // INTERVALS):
            gain, rate = cos * gain + sin_over_omega * rate, cos * rate - omega_sin * gain
            gains.append(gain)
    return read_periodic(torch.fft.irfft(torch.stack(gains, 1) * start[:, None]), x)


FAMILY = pde_family(
    solve,
    description="u_tt = a(t)^2 u_xx",
    alpha=Profile(TIMES, length_scale=PROFILE_SCALE),
    ood_alpha=Profile(TIMES, length_scale=OOD_PROFILE_SCALE),
    alpha_sensors=TIMES,
    along="t",
)
