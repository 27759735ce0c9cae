"""Steady flow through two materials in the unit square, after Li et al. (arXiv:2010.08895).

    -div(a grad p) = 1,    p = 0 on the edge

The input is the permeability `a`, and there is no `alpha`. The five-point scheme on 85 x 85 nodes
is part of the family's definition; the data keeps every third node.
"""

import numpy as np
import scipy  # its slow subpackages load at their first use
import torch
from torch import Tensor

from ...schema import Quantity, Schema
from ..box import Box
from ..functions import Functions
from ..rough import RoughField, sum_series
from .family import Family

NODES, KEPT = 85, 29
LOW, HIGH = 3.0, 12.0
SQUARE = Box([0, 0], [1, 1])


class _TwoMaterials(RoughField):
    def evaluate(self, parameters: Tensor, points: Tensor) -> Tensor:
        return LOW + (HIGH - LOW) * (super().evaluate(parameters, points) > 0).double()


def _pressure(a: np.ndarray) -> np.ndarray:
    """The solution at the nodes `(N, N)` where `a` is given, by a banded Cholesky factorisation."""
    inner = len(a) - 2
    along_x, along_y = (a[1:, 1:-1] + a[:-1, 1:-1]) / 2, (a[1:-1, 1:] + a[1:-1, :-1]) / 2
    bands = np.zeros((inner, inner, inner + 1))  # LAPACK's lower form, transposed
    bands[..., 0] = along_x[1:] + along_x[:-1] + along_y[:, 1:] + along_y[:, :-1]
    bands[:, :-1, 1] = -along_y[:, 1:-1]
    bands[:-1, :, inner] = -along_x[1:-1]
    load = np.full(inner**2, (len(a) - 1.0) ** -2)
    p = scipy.linalg.solveh_banded(
        bands.reshape(inner**2, -1).T, load, lower=True, overwrite_ab=True, check_finite=False
    )
    return np.pad(p.reshape(inner, inner), 1)


def solve(alpha: None, u: Functions, x: Tensor, *, nodes: int = NODES) -> Tensor:
    """Map B permeabilities to the pressure `(B, J)` at points `x`; bilinear between the nodes."""
    if not ((x >= 0) & (x <= 1)).all():
        raise ValueError("the solution is known only in the unit square")
    a = u(SQUARE.grid(nodes, nodes).flatten(0, 1)).unflatten(1, (nodes, nodes))
    if not (a > 0).all():
        raise ValueError(f"the permeability must be positive; got {a.min():.3g}")
    p = torch.from_numpy(np.stack([_pressure(each) for each in a.numpy()]))

    def hats(at: Tensor) -> Tensor:
        return (1 - (at[..., None] * (nodes - 1) - torch.arange(nodes)).abs()).clamp(min=0)

    return sum_series(p, hats, x)


FAMILY = Family(
    operator=solve,
    description="-div(a grad p) = 1",
    domain=SQUARE,
    grid=SQUARE.grid(KEPT, KEPT),
    u=_TwoMaterials(dim=2, tau=3, power=2, max_frequency=NODES - 1, periodic=False),
    u_sensors=SQUARE.grid(KEPT, KEPT),
    schema=Schema(u=Quantity("a", axes=["x", "y"]), x=["x", "y"], y="p"),
    grids=lambda size: (SQUARE.grid(size, size),) * 2,
    train=(1, 1000),
    test=(1, 200),
)
