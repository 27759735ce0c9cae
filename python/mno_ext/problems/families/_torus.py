"""What the two rough periodic families share: grids on the unit torus, and Fourier series."""

import math

import torch
from torch import Tensor

from ..box import Box
from ..rough import sum_series


def torus_grid(size: int, dim: int) -> Tensor:
    """The points `j / size` along each axis, `(size, ..., size, dim)`."""
    return Box([0] * dim, [(size - 1) / size] * dim).grid(*[size] * dim)


def read_modes(modes: Tensor, points: Tensor) -> Tensor:
    """Sum real fields' Fourier series at `points`. Each axis of `modes` has `k = -m, ..., m`."""
    top = modes.shape[1] // 2
    k = 2 * math.pi * torch.arange(-top, top + 1, dtype=torch.float64)
    return sum_series(modes, lambda at: torch.exp(1j * (at[..., None] * k)), points).real
