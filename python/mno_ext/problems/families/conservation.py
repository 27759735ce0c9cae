"""A viscous conservation law with a cubic flux.

    u_t + (a1 u + a2 u^2/2 + a3 u^3/3)_x = (a4/pi) u_xx

`alpha = (a1, a2, a3, a4)` is near (1, 1, 1, 0.1), where fronts are about four cells wide. Less
viscosity needs more `cells` and `steps`.
"""

import math

import torch
from torch import Tensor

from ..box import Box
from ..functions import Functions
from ._interpolation import read_periodic
from ._spacetime import CELLS, INTERVALS, LINE, OOD_SPREAD, SPREAD, pde_family
from ._spectral import integrate, wavenumbers

NOMINAL = (1.0, 1.0, 1.0, 0.1)


def solve(
    alpha: Tensor, u: Functions, x: Tensor, *, cells: int = CELLS, steps: int = 4 * INTERVALS
) -> Tensor:
    """Map `alpha` `(B, 4)` and B initial conditions to the solution `(B, J)` at points `(t, x)`."""
    a1, a2, a3, a4 = alpha.T[..., None]
    start = u(LINE.grid(cells, centres=True))
    k = wavenumbers(cells)
    # Transport at the mean wave speed joins the linear part, which allows longer steps.
    drift = (a2 * start + a3 * start**2).mean(1, keepdim=True)
    c1, c2, c3, minus_ddx = -drift, a2 / 2, a3 / 3, -1j * k

    def forcing(v: Tensor) -> Tensor:
        flux = (c3 * v).add_(c2).mul_(v).add_(c1).mul_(v)
        return torch.fft.rfft(flux).mul_(minus_ddx)

    linear = (a1 + drift) * minus_ddx - a4 / math.pi * k**2
    frames = integrate(torch.fft.rfft(start), linear=linear, forcing=forcing, steps=steps)
    return read_periodic(frames, x)


FAMILY = pde_family(
    solve,
    description="u_t + (a1 u + a2 u^2/2 + a3 u^3/3)_x = (a4/pi) u_xx",
    alpha=Box.around(NOMINAL, SPREAD),
    ood_alpha=Box.around(NOMINAL, OOD_SPREAD),
)
