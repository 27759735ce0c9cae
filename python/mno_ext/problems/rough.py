"""Rough random fields, whose spectrum falls off as a power of the wave number.

Letters: B functions, K modes along each axis, n points, d coordinates.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ._numbers import positive, whole
from .functions import MAX_MODES, FunctionDistribution

_PIECE_VALUES = 2**21  # of a partial sum, so that it takes 16 to 32 MB


class RoughField(FunctionDistribution):
    """A Gaussian field on `[0, 1]^dim` with covariance `(-laplacian + tau^2)^-power`.

    It has no constant mode, and is scaled to a variance of `std^2`. The series ends at
    `max_frequency` along each axis. With `periodic=False` it is a cosine series, whose frequencies
    count half waves, and `std^2` is the mean of the variance over the box.
    """

    def __init__(
        self,
        *,
        dim: int = 1,
        tau: float,
        power: float,
        max_frequency: int,
        std: float = 1.0,
        periodic: bool = True,
    ) -> None:
        self.dim, self.periodic = whole("dim", dim), periodic
        top = whole("max_frequency", max_frequency)
        first = -top if periodic else 0
        if self.dim * math.log(top + 1 - first) > math.log(MAX_MODES + 0.5):
            raise ValueError(
                f"max_frequency={top} with dim={dim} is over the limit of {MAX_MODES:,} modes"
            )
        frequency = torch.arange(first, top + 1, dtype=torch.float64)
        self._wavenumber = frequency * (2 * math.pi if periodic else math.pi)
        squared = torch.stack(torch.meshgrid([self._wavenumber**2] * dim, indexing="ij")).sum(0)
        shift = positive("tau", tau, or_zero=True) ** 2
        log_variance = -positive("power", power) * (squared + shift).log()
        variance = log_variance.masked_fill(squared == 0, -math.inf).flatten().softmax(0)
        self._weight = positive("std", std) * variance.sqrt()

    def parameters(self, rng: np.random.Generator, count: int) -> Tensor:
        return torch.from_numpy(rng.standard_normal((count, len(self._weight))))

    def evaluate(self, parameters: Tensor, points: Tensor) -> Tensor:
        modes = [len(self._wavenumber)] * self.dim
        return sum_series((parameters * self._weight).unflatten(1, modes), self._basis, points)

    def _basis(self, at: Tensor) -> Tensor:
        angle = at[..., None] * self._wavenumber
        if self.periodic:  # Hartley's real form of the Fourier basis
            return math.sqrt(2) * torch.sin(angle + math.pi / 4)
        return torch.where(self._wavenumber == 0, 1.0, math.sqrt(2) * torch.cos(angle))


def sum_series(coefficients: Tensor, basis: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    """The values `(B, n)` of series `(B, K, ..., K)` at `points` `(n, d)` or `(B, n, d)`.

    Each term is a product over the axes of `basis`, which maps positions `(...)` to `(..., K)`.
    """
    if points.ndim == 2:
        axes = [at.unique(return_inverse=True) for at in points.T]
        # Points that nearly fill a grid are summed on that grid, one axis at a time.
        if math.prod(len(at) for at, _ in axes) <= 4 * len(points):
            for at, _ in axes:
                coefficients = coefficients.movedim(1, -1) @ basis(at).T
            return coefficients[(slice(None), *(index for _, index in axes))]
    pieces = []
    per_point = len(coefficients) * max(coefficients.shape[1], coefficients[0, 0].numel())
    for piece in points.split(max(1, _PIECE_VALUES // per_point), dim=-2):
        values = basis(piece[..., 0]) @ coefficients.reshape(*coefficients.shape[:2], -1)
        for axis in range(1, points.shape[-1]):
            factor = basis(piece[..., axis])
            values = (values.unflatten(2, (factor.shape[-1], -1)) * factor[..., None]).sum(2)
        pieces.append(values[..., 0])
    return torch.cat(pieces, 1)
