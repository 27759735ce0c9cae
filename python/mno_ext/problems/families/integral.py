"""Volterra integral operators whose kernel is the task.

    G[alpha][u](x) = integral from 0 to x of alpha(x - s) u(s) ds,    x in [0, 1]

`alpha` and `u` are sums of sines, so the integral has a closed form and nothing is solved.
"""

import math

import torch
from torch import Tensor

from ..box import Box
from ..functions import Functions, Sines
from .family import Family

_UNIT = Box(0, 1)


def solve(alpha: Functions, u: Functions, x: Tensor) -> Tensor:
    """Map B kernels and B inputs, both drawn from `Sines`, to the integral `(B, J)`."""
    at = x[..., 0]
    total = torch.zeros(len(u), at.shape[-1], dtype=torch.float64)
    for a, p, k in _waves(alpha):
        for b, q, m in _waves(u):
            # sin(k (x - s) + p) sin(m s + q) is half the difference of two cosines in s.
            difference = _cosine_integral(k * at + p - q, -k - m, at)
            total += a * b / 2 * (difference - _cosine_integral(k * at + p + q, m - k, at))
    return total


def _cosine_integral(phase: Tensor, rate: Tensor, end: Tensor) -> Tensor:
    """The integral of `cos(phase + rate s)` from 0 to `end`, also where `rate` is zero."""
    turn = rate * end / 2
    return end * torch.cos(phase + turn) * torch.sinc(turn / math.pi)


def _waves(functions: Functions) -> Tensor:
    """Amplitude, phase and wave number of each term, `(terms, 3, B, 1)`."""
    if not isinstance(functions.distribution, Sines) or functions.distribution.dim != 1:
        raise ValueError("the integral family has a closed form only for one-dimensional Sines")
    amplitude, phase, wavevector = functions.distribution.waves(functions.parameters)
    return torch.stack([amplitude.T, phase.T, wavevector[..., 0].T], 1)[..., None]


FAMILY = Family(
    operator=solve,
    description="the integral from 0 to x of alpha(x - s) u(s) ds",
    domain=_UNIT,
    grid=_UNIT.grid(64),
    alpha=Sines(terms=2, max_frequency=3, period=2.0),
    ood_alpha=Sines(terms=2, max_frequency=4, period=2.0),
    alpha_sensors=_UNIT.grid(32),
    u=Sines(terms=3, max_frequency=4, period=2.0),
    u_sensors=_UNIT.grid(32),
    grids=lambda size: (_UNIT.grid(size), _UNIT.grid(2 * size)),
)
