"""The nonlinear Klein-Gordon equation, from rest.

    u_tt = a1^2 u_xx - a2^2 a1^4 u - a3 u^3

`alpha = (a1, a2, a3)`, the wave speed, the mass and the coupling, is near (1, 1, 1).
"""

import math

import torch
from torch import Tensor

from ..box import Box
from ..functions import Functions
from ._interpolation import read_periodic
from ._spacetime import CELLS, INTERVALS, LENGTH, LINE, OOD_SPREAD, SPREAD, pde_family
from ._spectral import integrate

NOMINAL = (1.0, 1.0, 1.0)


def solve(
    alpha: Tensor, u: Functions, x: Tensor, *, cells: int = CELLS, steps: int = INTERVALS
) -> Tensor:
    """Map `alpha` `(B, 3)` and B initial conditions to the solution `(B, J)` at points `(t, x)`."""
    a1, a2, a3 = alpha.T[..., None]
    k = 2 * math.pi * torch.fft.fftfreq(cells, LENGTH / cells, dtype=torch.float64)
    # z = u + i u_t / omega obeys a first-order equation with a diagonal linear part. The mass in
    # omega is fixed at one, so that omega is never zero; the rest of it joins the forcing.
    omega = torch.sqrt((a1 * k) ** 2 + 1)
    extra_mass, response = a2**2 * a1**4 - 1, -1j / omega

    def forcing(v: Tensor) -> Tensor:
        return torch.fft.fft((a3 * v * v + extra_mass) * v) * response

    frames = integrate(
        torch.fft.fft(u(LINE.grid(cells, centres=True))),
        linear=-1j * omega,
        forcing=forcing,
        field=lambda z: torch.fft.ifft(z).real,
        steps=steps,
    )
    return read_periodic(frames, x)


FAMILY = pde_family(
    solve,
    description="u_tt = a1^2 u_xx - a2^2 a1^4 u - a3 u^3",
    alpha=Box.around(NOMINAL, SPREAD),
    ood_alpha=Box.around(NOMINAL, OOD_SPREAD),
)
