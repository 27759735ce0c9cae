"""Distributions of random functions that can be evaluated at any point.

Letters: B functions, K parameters for each, n points, d coordinates.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ._numbers import positive, whole
from .box import Box

MAX_MODES = 2**16

# Points are evaluated in pieces, so that a basis of K numbers for each stays near 32 MB.
_PIECE_VALUES = 2**22

# exp(-z^2 / 2) is 1.5e-8 at z = 6, below float32's resolution. The Gaussian kernel is cut off that
# many length scales out, and its spectrum that many inverse length scales out.
_GAUSSIAN_REACH = 6.0


class FunctionDistribution(ABC):
    """Random functions of `dim` coordinates, each fixed by a row of random parameters."""

    dim: int

    @abstractmethod
    def parameters(self, rng: np.random.Generator, count: int) -> Tensor:
        """Draw independent rows, `(count, K)` in float64."""

    @abstractmethod
    def evaluate(self, parameters: Tensor, points: Tensor) -> Tensor:
        """Map parameters `(B, K)` and points `(n, d)` or `(B, n, d)` to values `(B, n)`."""

    def draw(self, rng: np.random.Generator, count: int) -> "Functions":
        """Draw `count` independent functions."""
        return Functions(self, self.parameters(rng, count))


@dataclass(frozen=True, eq=False)
class Functions:
    """A batch of B functions. Call it on points `(n, d)` or `(B, n, d)` for values `(B, n)`."""

    distribution: FunctionDistribution
    parameters: Tensor

    def __len__(self) -> int:
        return len(self.parameters)

    def __getitem__(self, rows: int | slice | Tensor) -> "Functions":
        return Functions(self.distribution, torch.atleast_2d(self.parameters[rows]))

    def __call__(self, points: Tensor | np.ndarray) -> Tensor:
        points = torch.as_tensor(points, dtype=torch.float64)
        dim = self.distribution.dim
        if (
            points.ndim < 2
            or points.shape[-1] != dim
            or points.shape[:-2] not in ((), (len(self),))
        ):
            raise ValueError(
                f"points must have shape (n, {dim}) or ({len(self)}, n, {dim}); "
                f"got {tuple(points.shape)}"
            )
        per_point = self.parameters.shape[1] * points.shape[:-2].numel()
        step = max(1, _PIECE_VALUES // max(1, per_point))
        pieces = points.split(step, dim=-2)
        return torch.cat([self.distribution.evaluate(self.parameters, p) for p in pieces], 1)


class Sines(FunctionDistribution):
    """`sum_i A_i sin(2 pi n_i . x / period + phi_i)`, with `terms` distinct integer vectors `n_i`.

    `A` is uniform on [0, 1] and `phi` on [0, 2 pi]. No entry of `n` exceeds `max_frequency` in
    size, and `n` and `-n` count as the same, so in one dimension `n` is from 1..`max_frequency`.
    """

    def __init__(
        self, *, dim: int = 1, terms: int = 2, max_frequency: int = 4, period: float = 1.0
    ) -> None:
        self.dim = whole("dim", dim)
        self.terms = whole("terms", terms)
        top = whole("max_frequency", max_frequency)
        if self.dim * math.log(2 * top + 1) > math.log(2 * MAX_MODES + 1):
            raise ValueError(
                f"max_frequency={top} with dim={dim} is over the limit of {MAX_MODES:,} modes"
            )
        vectors = list(itertools.product(range(-top, top + 1), repeat=self.dim))
        half = torch.tensor(vectors[len(vectors) // 2 + 1 :], dtype=torch.float64)
        if self.terms > len(half):
            raise ValueError(f"terms={terms}, but max_frequency={top} gives only {len(half)} modes")
        self._wavevectors = half * (2 * math.pi / positive("period", period))

    def parameters(self, rng: np.random.Generator, count: int) -> Tensor:
        terms = self.terms
        uniform = torch.from_numpy(rng.random((count, 2 * terms + len(self._wavevectors))))
        modes = uniform[:, 2 * terms :].topk(terms).indices
        amplitude, phase = uniform[:, :terms], 2 * math.pi * uniform[:, terms : 2 * terms]
        return torch.cat([amplitude, phase, self._wavevectors[modes].flatten(1)], 1)

    def waves(self, parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Amplitudes `(B, terms)`, phases `(B, terms)` and wave vectors `(B, terms, d)`."""
        amplitude, phase, wavevector = parameters.tensor_split([self.terms, 2 * self.terms], 1)
        return amplitude, phase, wavevector.unflatten(1, (self.terms, self.dim))

    def evaluate(self, parameters: Tensor, points: Tensor) -> Tensor:
        amplitude, phase, wavevector = self.waves(parameters)
        return (amplitude[..., None] * torch.sin(wavevector @ points.mT + phase[..., None])).sum(1)


class GaussianField(FunctionDistribution):
    """A Gaussian field with covariance `std^2 exp(-|x - x'|^2 / (2 length_scale^2))` on `domain`.

    It is a Fourier series with independent normal coefficients, on a box so much larger than the
    domain that the wrap-around cannot be seen. With `periodic=True` the box is the domain itself.
    `length_scale` is one number, or one per axis.
    """

    def __init__(
        self,
        domain: Box,
        *,
        length_scale: float | Sequence[float],
        mean: float = 0.0,
        std: float = 1.0,
        periodic: bool = False,
    ) -> None:
        self.dim = domain.dim
        self.std = positive("std", std)
        if not math.isfinite(mean):
            raise ValueError(f"mean must be finite; got {mean!r}")
        self.mean = mean
        scales = [positive("length_scale", scale) for scale in np.ravel(length_scale)]
        if len(scales) not in (1, self.dim):
            raise ValueError(f"length_scale needs 1 or {self.dim} numbers; got {len(scales)}")

        self._axes: list[tuple[Tensor, Tensor]] = []
        self._modes = 1
        for width, scale in zip(domain.width.tolist(), itertools.cycle(scales)):
            period = positive("the domain's width", width)
            period += 0 if periodic else _GAUSSIAN_REACH * scale
            top = math.ceil(min(_GAUSSIAN_REACH * period / (2 * math.pi * scale), MAX_MODES))
            self._modes *= 2 * top + 1
            if self._modes > MAX_MODES:
                raise ValueError(
                    f"length_scale={length_scale} on {domain} is over the limit of "
                    f"{MAX_MODES:,} modes; use a longer one"
                )
            wavenumber = torch.arange(-top, top + 1, dtype=torch.float64) * (2 * math.pi / period)
            variance = torch.softmax(-((wavenumber * scale) ** 2) / 2, 0)
            self._axes.append((wavenumber, (2 * variance).sqrt()))

    def parameters(self, rng: np.random.Generator, count: int) -> Tensor:
        return torch.from_numpy(rng.standard_normal((count, self._modes)))

    def evaluate(self, parameters: Tensor, points: Tensor) -> Tensor:
        # sqrt(2) sin(kx + pi/4) = cos kx + sin kx is Hartley's real form of the Fourier basis.
        # The kernel is a product over axes, so the basis is too.
        basis = torch.ones_like(points[..., :1])
        for axis, (wavenumber, weight) in enumerate(self._axes):
            factor = weight * torch.sin(points[..., axis, None] * wavenumber + math.pi / 4)
            basis = (basis[..., :, None] * factor[..., None, :]).flatten(-2)
        return self.mean + self.std * (parameters[:, None] @ basis.mT)[:, 0]


class Rescaled(FunctionDistribution):
    """Draws of `base`, each shifted and scaled to span `[low, high]` over the points `on`."""

    def __init__(
        self, base: FunctionDistribution, *, on: Tensor, low: float = 0.0, high: float = 1.0
    ) -> None:
        self.base = base
        self.dim = base.dim
        self.on = torch.as_tensor(on, dtype=torch.float64)
        if self.on.ndim < 2 or self.on.shape[-1] != self.dim or self.on.numel() < 2 * self.dim:
            raise ValueError(
                f"on must hold two or more points, (..., {self.dim}); got {tuple(self.on.shape)}"
            )
        self.low = low
        self.span = positive("high - low", high - low)

    def parameters(self, rng: np.random.Generator, count: int) -> Tensor:
        functions = self.base.draw(rng, count)
        least, most = functions(self.on.flatten(0, -2)).aminmax(dim=1, keepdim=True)
        if (least == most).any():
            raise ValueError("a function is constant over the points `on`, so it has no span")
        return torch.cat([least, most - least, functions.parameters], 1)

    def evaluate(self, parameters: Tensor, points: Tensor) -> Tensor:
        least, span, rest = parameters.tensor_split([1, 2], 1)
        return self.low + self.span * ((self.base.evaluate(rest, points) - least) / span)
