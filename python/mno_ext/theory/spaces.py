"""The function spaces of Assumptions 1 and 3, and the covers and liftings of Prop. C.1."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ._ranges import counting, non_negative, norm_exponent, positive

Functions = Callable[[Tensor], Tensor]
"""A batch of B functions: points (n, d) to values (B, n), in float64."""

Operator = Callable[[Functions, Functions, Tensor], Tensor]
"""A multiple operator map G(alpha, u, x): B pairs of functions and points (J, d) to (B, J)."""

MAX_GRID_POINTS = 2**24  # 128 MiB per coordinate in float64


def tensor_grid(axis: Tensor, dim: int) -> Tensor:
    """Every point (len(axis)^dim, dim) with coordinates in `axis`, the last varying fastest."""
    if len(axis) ** dim > MAX_GRID_POINTS:
        raise ValueError(f"a grid of {len(axis)}^{dim} points is past the limit {MAX_GRID_POINTS}")
    return torch.cartesian_prod(*[axis] * dim).reshape(-1, dim)


def as_points(points: Tensor, dim: int) -> Tensor:
    """`points` as a float64 tensor (n, dim)."""
    points = torch.as_tensor(points, dtype=torch.float64)
    if points.ndim != 2 or points.shape[1] != dim:
        raise ValueError(f"points must have shape (n, {dim}), got {tuple(points.shape)}")
    return points


def product_norm(first: Tensor, second: Tensor, p: float = math.inf) -> Tensor:
    """The norm of a pair from the norms of its parts (Assumption 3).

    It meets N.1 with constant 1, N.2 with constant 2^(1/p), and N.3.
    """
    norm_exponent(p=p)
    return torch.linalg.vector_norm(torch.stack([first, second]), ord=p, dim=0)


@dataclass(frozen=True)
class LipschitzSpace:
    """Assumption 1: functions on [-half_width, half_width]^dim with

    |f(x) - f(y)| <= lipschitz * |x - y| in the Euclidean norm, and |f(x)| <= bound.
    """

    dim: int
    half_width: float
    lipschitz: float
    bound: float

    def __post_init__(self) -> None:
        counting(dim=self.dim)
        positive(half_width=self.half_width, bound=self.bound)
        non_negative(lipschitz=self.lipschitz)
        for name in ("half_width", "lipschitz", "bound"):  # a float32 scalar would round the budget
            object.__setattr__(self, name, float(getattr(self, name)))

    @property
    def volume(self) -> float:
        return (2 * self.half_width) ** self.dim

    @property
    def radius(self) -> float:
        """The distance from the centre of the domain to a corner."""
        return self.half_width * math.sqrt(self.dim)

    def grid(self, per_axis: int) -> Tensor:
        """Equally spaced points (per_axis^dim, dim), the boundary included."""
        counting(per_axis=per_axis)
        axis = torch.linspace(-self.half_width, self.half_width, per_axis, dtype=torch.float64)
        return tensor_grid(axis, self.dim)

    def cover(self, radius: float) -> "Cover":
        """The coarsest grid of sensors whose balls of this radius cover the domain (Def. 2.1)."""
        positive(radius=radius)
        return Cover(self, math.ceil(self.radius / radius))

    def sample(self, count: int, *, seed: int = 0, kinks: int = 6) -> Functions:
        """Random members with kinks, at the full Lipschitz constant wherever they are not clipped.

        Each is the lower or upper envelope of `kinks` cones, clipped to the bound.
        """
        counting(count=count, kinks=kinks)
        generator = torch.Generator().manual_seed(seed)

        def uniform(*shape: int) -> Tensor:
            return 2 * torch.rand(shape, generator=generator, dtype=torch.float64) - 1

        tips = self.half_width * uniform(count, kinks, self.dim)
        heights = self.lipschitz * self.half_width / kinks * uniform(count, kinks, 1)
        level, sign = self.bound * uniform(count, 1), uniform(count, 1).sign()

        def functions(points: Tensor) -> Tensor:
            distance = (tips[:, :, None] - as_points(points, self.dim)).norm(dim=-1)
            envelope = (heights + self.lipschitz * distance).amin(dim=1)
            return (level + sign * envelope).clamp(-self.bound, self.bound)

        return functions

    def contains(self, functions: Functions, points: Tensor | None = None) -> Tensor:
        """Whether each function (B,) keeps both bounds at `points` and between all pairs of them.

        False disproves membership; True is evidence. The default is a grid of about 500 points.
        """
        if points is None:
            points = self.grid(max(2, round(500 ** (1 / self.dim))))
        points = as_points(points, self.dim)
        values = functions(points)
        rounding = 1e-12 * self.bound
        inside = values.abs().amax(dim=1) <= self.bound + rounding
        for index, point in enumerate(points):
            allowed = self.lipschitz * (points[index:] - point).norm(dim=1) + rounding
            inside &= ((values[:, index:] - values[:, index, None]).abs() <= allowed).all(dim=1)
        return inside


@dataclass(frozen=True)
class Cover:
    """Sensors at the centres of per_axis^dim equal cells, with the maps P and I of Prop. C.1."""

    space: LipschitzSpace
    per_axis: int

    def __post_init__(self) -> None:
        counting(per_axis=self.per_axis)

    @property
    def count(self) -> int:
        return self.per_axis**self.space.dim

    @property
    def spacing(self) -> float:
        return 2 * self.space.half_width / self.per_axis

    @property
    def radius(self) -> float:
        """The paper's delta: no point of the domain is farther from its nearest sensor."""
        return self.space.radius / self.per_axis

    @property
    def error(self) -> float:
        """The most that `lift(project(f))` differs from a member f, in the sup norm."""
        return self.space.lipschitz * self.radius

    @property
    def sensors(self) -> Tensor:
        """The sensors (count, dim)."""
        centres = torch.arange(self.per_axis, dtype=torch.float64) + 0.5
        return tensor_grid(centres * self.spacing - self.space.half_width, self.space.dim)

    def project(self, functions: Functions) -> Tensor:
        """The projection P: values (B, count) at the sensors."""
        return functions(self.sensors)

    def partition(self, points: Tensor) -> Tensor:
        """A C-infinity partition of unity rho_i(x), as (n, count).

        Along each axis it steps smoothly from one sensor to the next, never giving the farther
        one more weight than linear interpolation would. So sum_i rho_i(x) |x - a_i| <= radius.
        """
        points = as_points(points, self.space.dim)
        position = (points + self.space.half_width) / self.spacing - 0.5
        position = position.clamp(0, self.per_axis - 1)
        t = (position[:, :, None] - torch.arange(self.per_axis)).abs().clamp(max=1)
        per_axis = torch.sigmoid(1 / t - 1 / (1 - t))
        weights = per_axis[:, 0]
        for axis in range(1, self.space.dim):
            weights = (weights[:, :, None] * per_axis[:, axis, None, :]).flatten(1)
        return weights

    def lift(self, values: Tensor) -> Functions:
        """The lifting I: smooth functions that take `values` (B, count) at the sensors."""
        values = torch.as_tensor(values, dtype=torch.float64)
        if values.ndim != 2 or values.shape[1] != self.count:
            raise ValueError(f"values must have shape (B, {self.count}), got {tuple(values.shape)}")
        return lambda points: values @ self.partition(points).T
