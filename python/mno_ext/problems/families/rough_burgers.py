"""Burgers' equation with a drift, from a rough state on the unit circle to the state at t = 0.5.

    v_t + c v_x + v v_x = nu v_xx

`alpha = (nu, c)`. The 256 cells resolve the shocks at these viscosities; less needs more.
"""

import math

import torch
from torch import Tensor

from ...schema import Quantity, Schema
from ..box import Box
from ..functions import Functions
from ..rough import RoughField
from ._spectral import advance
from ._torus import read_modes, torus_grid
from .family import Family

DURATION = 0.5
CELLS, KEPT = 256, 128


def solve(
    alpha: Tensor, u: Functions, x: Tensor, *, cells: int = CELLS, steps: int = 100
) -> Tensor:
    """Map `alpha` `(B, 2)` and B initial states to the final state `(B, J)` at points `x`."""
    nu, c = alpha.T[..., None]
    k = 2 * math.pi * torch.arange(cells // 2 + 1, dtype=torch.float64)
    top = (cells - 1) // 2  # leaves out the Nyquist mode, which has no derivative
    minus_half_ddx = -0.5j * k

    def slope(state: Tensor) -> Tensor:
        v = torch.fft.irfft(state, cells)
        return torch.fft.rfft(v.mul_(v)).mul_(minus_half_ddx)

    start = torch.fft.rfft(u(torus_grid(cells, 1)))
    linear = -1j * c * k - nu * k**2
    modes = advance(start, linear, slope, DURATION, steps)[:, : top + 1] / cells
    return read_modes(torch.cat([modes[:, 1:].flip(1).conj(), modes], 1), x)


FAMILY = Family(
    operator=solve,
    description="v_t + c v_x + v v_x = nu v_xx",
    domain=Box(0, 1),
    grid=torus_grid(KEPT, 1),
    alpha=Box([10**-2.3, -0.5], [10**-1.7, 0.5], log=[True, False]),
    ood_alpha=Box([10**-2.45, -0.75], [10**-1.55, 0.75], log=[True, False]),
    u=RoughField(tau=15, power=2, max_frequency=CELLS // 2 - 1, std=0.5),
    u_sensors=torus_grid(KEPT, 1),
    schema=Schema(alpha=["nu", "c"], u=Quantity("v0", axes=["x"]), x="x", y="v"),
    grids=lambda size: (torus_grid(size, 1),) * 2,
    train=(100, 20),
    test=(20, 10),
)
