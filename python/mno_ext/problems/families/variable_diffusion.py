"""Logistic growth with a diffusivity that varies in space.

    u_t = (a(x) u_x)_x + u (1 - u)

`alpha` is the diffusivity `a`, 0.01 times a profile, recorded at the 129 cell edges.

A profile has a kink where its ends meet, and is often zero there. Nothing then crosses x = 0 and
the solution grows a jump, which a Fourier series cannot follow. So u is one polynomial on [0, 2],
held at Gauss nodes, and only the flux, held at Lobatto nodes, is periodic. This is the staggered
finite-volume scheme at spectral order. Diffusion and growth are each exact over a time step, and
Strang splitting joins them at second order.
"""

import math
from functools import lru_cache

import numpy as np
import scipy  # its slow subpackages load at their first use
import torch
from numpy.polynomial import legendre
from torch import Tensor

from ..functions import Functions
from ._interpolation import read
from ._spacetime import (
    CELLS,
    DURATION,
    EDGES,
    INTERVALS,
    OOD_PROFILE_SCALE,
    PROFILE_SCALE,
    Profile,
    pde_family,
)

MAX_DIFFUSIVITY = 0.01


@lru_cache(maxsize=4)
def _element(cells: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Gauss nodes and weights `(N,)`, Lobatto ones `(N + 1,)`, and d/dx from Lobatto to Gauss."""
    gauss, gauss_weight = scipy.special.roots_legendre(cells)
    lobatto = np.r_[-1, scipy.special.roots_jacobi(cells - 1, 1, 1)[0], 1]
    values = legendre.legvander(lobatto, cells)
    lobatto_weight = 2 / (cells * (cells + 1) * values[:, -1] ** 2)
    slopes = legendre.legvander(gauss, cells - 1) @ legendre.legder(np.eye(cells + 1))
    ddx = np.linalg.solve(values.T, slopes.T).T
    as_tensor = torch.from_numpy
    return (
        as_tensor(gauss + 1),
        as_tensor(gauss_weight),
        as_tensor(lobatto + 1),
        as_tensor(lobatto_weight),
        as_tensor(ddx),
    )


def _diffusion_step(a: Tensor, dt: float) -> Tensor:
    """The matrix `(N, N)` that diffuses row vectors for `dt`, given `a` at the Lobatto nodes."""
    _, weight, _, flux_weight, ddx = _element(len(a) - 1)
    # The two ends are one node of the flux: their columns add, and so do their resistances.
    resistance = flux_weight / a
    resistance[0] += resistance[-1]
    divergence = ddx[:, :-1].clone()
    divergence[:, 0] += ddx[:, -1]
    root = weight.sqrt()
    half = root[:, None] * divergence / resistance[:-1].sqrt()
    decay, modes = torch.linalg.eigh(half @ half.T)
    return root[:, None] * ((modes * torch.exp(-dt * decay)) @ modes.T) / root


def solve(
    alpha: Functions, u: Functions, x: Tensor, *, cells: int = CELLS, steps: int = 2 * INTERVALS
) -> Tensor:
    """Map B diffusivities and B initial conditions to the solution `(B, J)` at points `(t, x)`."""
    nodes, _, flux_nodes, _, _ = _element(cells)
    dt = DURATION / steps
    diffusivity = alpha(flux_nodes[:, None])
    if (diffusivity < 0).any():
        raise ValueError(f"the diffusivity must not be negative; got {diffusivity.min():.3g}")
    tasks, counts = diffusivity.unique_consecutive(dim=0, return_counts=True)
    matrices = [_diffusion_step(a, dt) for a in tasks]
    sizes, shrink = counts.tolist(), math.exp(-dt / 2)

    def grow(v: Tensor) -> Tensor:
        return v / (shrink + (1 - shrink) * v)

    now = u(nodes[:, None])
    frames = now.new_empty(len(now), steps + 1, cells)
    frames[:, 0] = now
    for step in range(1, steps + 1):
        groups = zip(grow(now).split(sizes), matrices, strict=True)
        frames[:, step] = now = grow(torch.cat([v @ matrix for v, matrix in groups]))
    return read(frames, nodes, x)


FAMILY = pde_family(
    solve,
    description="u_t = (a(x) u_x)_x + u (1 - u)",
    alpha=Profile(EDGES, length_scale=PROFILE_SCALE, high=MAX_DIFFUSIVITY),
    ood_alpha=Profile(EDGES, length_scale=OOD_PROFILE_SCALE, high=MAX_DIFFUSIVITY),
    alpha_sensors=EDGES,
)
