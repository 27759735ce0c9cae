"""Diffusion, advection and a generalised logistic reaction.

    u_t = a1 u_xx + a2 u_x + a3 u^a4 (1 - u^a5)

`(a1, a2, a3)` is near (0.01, 1, 1), and the exponents `a4` and `a5` are in [1, 3].
"""

import torch
from torch import Tensor

from ..box import Box
from ..functions import Functions
from ._interpolation import read_periodic
from ._spacetime import CELLS, INTERVALS, LINE, OOD_SPREAD, SPREAD, pde_family
from ._spectral import integrate, wavenumbers

NOMINAL = (0.01, 1.0, 1.0)

# A fractional power needs a positive base, and u dips just below zero between two sensors.
_FLOOR = 1e-30


def solve(
    alpha: Tensor, u: Functions, x: Tensor, *, cells: int = CELLS, steps: int = INTERVALS
) -> Tensor:
    """Map `alpha` `(B, 5)` and B initial conditions to the solution `(B, J)` at points `(t, x)`."""
    a1, a2, a3, a4, a5 = alpha.T[..., None]
    k = wavenumbers(cells)

    def forcing(v: Tensor) -> Tensor:
        log = v.clamp(min=_FLOOR).log_()
        return torch.fft.rfft(a3 * torch.exp(a4 * log) * (1 - torch.exp(a5 * log)))

    state = torch.fft.rfft(u(LINE.grid(cells, centres=True)))
    frames = integrate(state, linear=1j * a2 * k - a1 * k**2, forcing=forcing, steps=steps)
    return read_periodic(frames, x)


def _parameters(spread: float) -> Box:
    rates = Box.around(NOMINAL, spread)
    return Box([*rates.low.tolist(), 1, 1], [*rates.high.tolist(), 3, 3])


FAMILY = pde_family(
    solve,
    description="u_t = a1 u_xx + a2 u_x + a3 u^a4 (1 - u^a5)",
    alpha=_parameters(SPREAD),
    ood_alpha=_parameters(OOD_SPREAD),
)
