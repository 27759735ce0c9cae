"""Infinite-dimensional cubes inside the Lipschitz classes (Def. 2.8, Lemmas 3.13 and 3.23)."""

import math
from dataclasses import dataclass
from functools import cached_property

import scipy  # its slow subpackages load at their first use
import torch
from torch import Tensor

from ._ranges import counting, norm_exponent, one_of, positive
from .spaces import Cover, Functions, LipschitzSpace, as_points, tensor_grid


def sine_norm(volume: float, r: float) -> float:
    """Lemma B.1: the L^r norm of sin(kappa . x) over whole periods, whatever kappa is."""
    norm_exponent(r=r)
    if math.isinf(r):
        return 1.0
    log_mean = math.lgamma((r + 1) / 2) - math.lgamma(r / 2 + 1) - math.log(math.pi) / 2
    return math.exp((math.log(volume) + log_mean) / r)


@dataclass(frozen=True)
class Cube:
    """Lemma 3.13: the functions A sum_j j^-eta y_j e_j, with each y_j in [0, 1], inside `space`.

    e_j is sin(kappa(j) . t) with unit L^r norm, where t maps the domain onto [0, 2 pi]^dim.
    The first `terms` coordinates are kept, but A is small enough for the whole infinite cube.
    """

    space: LipschitzSpace
    eta: float
    terms: int = 32
    r: float = 2.0

    def __post_init__(self) -> None:
        counting(terms=self.terms)
        norm_exponent(r=self.r)
        positive(eta=self.eta, lipschitz=self.space.lipschitz)
        least = 1 + 1 / self.space.dim
        if not self.eta > least:
            raise ValueError(f"eta must exceed 1 + 1/dim = {least:g}, got {self.eta!r}")

    @cached_property
    def frequencies(self) -> Tensor:
        """kappa(j) as (terms, dim), in order of the largest entry."""
        largest = math.ceil(self.terms ** (1 / self.space.dim))
        kappa = tensor_grid(torch.arange(1, largest + 1), self.space.dim)
        return kappa[kappa.amax(dim=1).argsort(stable=True)[: self.terms]]

    @property
    def basis_height(self) -> float:
        """The sup norm of each e_j: 1 / c_r."""
        return 1 / sine_norm(self.space.volume, self.r)

    @property
    def amplitude(self) -> float:
        """A, from |kappa(j)| <= sqrt(dim) (j^(1/dim) + 1) in Eq. 50. In 1-D, kappa(j) = j."""
        dim, eta = self.space.dim, self.eta
        zeta = scipy.special.zeta
        slopes = zeta(eta - 1) if dim == 1 else math.sqrt(dim) * (zeta(eta - 1 / dim) + zeta(eta))
        by_slope = self.space.lipschitz * self.space.half_width / (math.pi * slopes)
        return float(min(by_slope, self.space.bound / zeta(eta))) / self.basis_height

    @property
    def sides(self) -> Tensor:
        """The side lengths A j^-eta, as (terms,)."""
        return self.amplitude * torch.arange(1, self.terms + 1, dtype=torch.float64) ** -self.eta

    @property
    def dual_bound(self) -> float:
        """M of Def. 2.8, by Hoelder's inequality: 2 c_r c_r' / volume."""
        conjugate = math.inf if self.r == 1 else 1 / (1 - 1 / self.r)
        return 2 * sine_norm(self.space.volume, conjugate) / (self.basis_height * self.space.volume)

    def basis(self, points: Tensor) -> Tensor:
        """e_j at points (n, dim), as (terms, n)."""
        t = (as_points(points, self.space.dim) / self.space.half_width + 1) * math.pi
        return self.basis_height * torch.sin(self.frequencies.double() @ t.T)

    def element(self, y: Tensor) -> Functions:
        """The members with coordinates y (B, terms)."""
        y = torch.as_tensor(y, dtype=torch.float64)
        if y.ndim != 2 or y.shape[1] != self.terms:
            raise ValueError(f"y must have shape (B, {self.terms}), got {tuple(y.shape)}")
        if not ((y >= 0) & (y <= 1)).all():
            raise ValueError("y must lie in [0, 1]")
        coefficients = y * self.sides
        return lambda points: coefficients @ self.basis(points)

    def sample(self, count: int, *, seed: int = 0) -> Functions:
        """Members with independent uniform coordinates."""
        counting(count=count)
        generator = torch.Generator().manual_seed(seed)
        return self.element(torch.rand(count, self.terms, generator=generator, dtype=torch.float64))

    def duals(self, functions: Functions) -> Tensor:
        """e_j^*(f) as (B, terms), by a midpoint rule that is exact for the cube's members."""
        points = Cover(self.space, 4 * int(self.frequencies.max())).sensors
        return 2 * functions(points) @ self.basis(points).T / (len(points) * self.basis_height**2)

    def coordinates(self, functions: Functions) -> Tensor:
        """y (B, terms): the inverse of `element`."""
        return self.duals(functions) / self.sides


@dataclass(frozen=True)
class ProductCube:
    """Lemma 3.23: `cube` placed in one factor of W x U, with zero in the other."""

    cube: Cube
    factor: str = "alpha"

    def __post_init__(self) -> None:
        one_of(("alpha", "u"), factor=self.factor)

    def _embed(self, functions: Functions, count: int) -> tuple[Functions, Functions]:
        """The pairs (alpha, u) for a batch of `count` functions in the cube's factor."""

        def zero(points: Tensor) -> Tensor:
            return torch.zeros(count, len(points), dtype=torch.float64)

        return (functions, zero) if self.factor == "alpha" else (zero, functions)

    def element(self, y: Tensor) -> tuple[Functions, Functions]:
        """The pairs (alpha, u) with coordinates y (B, terms)."""
        return self._embed(self.cube.element(y), len(y))

    def sample(self, count: int, *, seed: int = 0) -> tuple[Functions, Functions]:
        return self._embed(self.cube.sample(count, seed=seed), count)

    def duals(self, alpha: Functions, u: Functions) -> Tensor:
        """The dual functionals (B, terms), which read only the cube's factor."""
        return self.cube.duals(alpha if self.factor == "alpha" else u)
