"""Decaying two-dimensional turbulence on the unit torus, from the vorticity to that at t = 4.

    w_t + v . grad w = nu lap w - drag w,    div v = 0,    curl v = w

`alpha = (nu, drag)`. The 2/3 rule on 48 x 48 cells keeps frequencies up to 15, which the 32 x 32
points of the data hold exactly. That truncation is part of the family's definition.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...schema import Quantity, Schema
from ..box import Box
from ..functions import Functions
from ..rough import RoughField
from ._spectral import advance
from ._torus import read_modes, torus_grid
from .family import Family

DURATION = 4.0
CELLS, KEPT = 48, 32
_CACHED_PAIRS = 8  # solved together; each of their complex fields then takes 300 KB


def solve(
    alpha: Tensor,
    u: Functions,
    x: Tensor,
    *,
    cells: int = CELLS,
    steps: int = 50,
    duration: float = DURATION,
) -> Tensor:
    """Map `alpha` `(B, 2)` and B initial vorticities to the final one `(B, J)` at points `x`."""
    return next(frames(alpha, u, x, cells=cells, steps=steps, interval=duration))


def frames(
    alpha: Tensor, u: Functions, x: Tensor, *, cells: int = CELLS, steps: int, interval: float
) -> Iterator[Tensor]:
    """The vorticity after each further `interval`, which takes so many steps."""
    top = (cells - 1) // 3
    frequency = torch.arange(-top, top + 1)
    k = 2 * math.pi * frequency.double()
    # With z = v_x + i v_y and D = d/dx - i d/dy, the curl is D z / i and v . grad w is
    # Im(D^2 z^2) / 2. So a slope takes one complex transform each way, and not five real ones.
    derivative = 1j * k[:, None] + k
    to_velocity = torch.where(derivative == 0, 0, 1j / derivative)
    to_slope = 0.25j * derivative**2 / cells**2
    # Index 0 holds frequency -top, so in the square of z it holds -2 top.
    kept = slice(top, 3 * top + 1)

    def slope(modes: Tensor) -> Tensor:
        z = torch.fft.ifft2(modes * to_velocity, (cells, cells), norm="forward")
        half = torch.fft.fft2(z.mul_(z))[:, kept, kept] * to_slope
        return half.add_(half.flip(1, 2).conj())

    start = u(torus_grid(cells, 2).flatten(0, 1)).unflatten(1, (cells, cells))
    modes = torch.fft.fft2(start, norm="forward")[:, frequency[:, None], frequency]
    nu, drag = alpha.T[..., None, None]
    linear = -nu * (k[:, None] ** 2 + k**2) - drag
    while True:
        groups = zip(modes.split(_CACHED_PAIRS), linear.split(_CACHED_PAIRS), strict=True)
        modes = torch.cat([advance(*each, slope, interval, steps) for each in groups])
        yield read_modes(modes, x)


FAMILY = Family(
    operator=solve,
    description="w_t + v . grad w = nu lap w - drag w",
    domain=Box([0, 0], [1, 1]),
    grid=torus_grid(KEPT, 2),
    alpha=Box([10**-3.3, 0], [10**-2.7, 0.2], log=[True, False]),
    ood_alpha=Box([10**-3.45, 0], [10**-2.55, 0.3], log=[True, False]),
    u=RoughField(dim=2, tau=7, power=2.5, max_frequency=(CELLS - 1) // 3),
    u_sensors=torus_grid(KEPT, 2),
    schema=Schema(alpha=["nu", "drag"], u=Quantity("w0", axes=["x", "y"]), x=["x", "y"], y="w"),
    grids=lambda size: (torus_grid(size, 2),) * 2,
    train=(100, 20),
    test=(20, 10),
)
