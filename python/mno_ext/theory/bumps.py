"""Partitions of unity on a grid: the networks l_p, b_k and tau_l of Theorem 3.1.

A family has nodes^n members, too many to list. It finds the few that are non-zero at an input,
and writes out any one member as a ReLU network.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

import torch
from torch import Tensor

from .relu import ReluNetwork, multiply, product_bump_network, simplex_bump_network
from .spaces import as_points

Index = int | Sequence[int] | Tensor
"""A bump: its node on each axis, or its row-major number as a Python int of any size."""

INPUT_TOLERANCE = 1e-6  # relative; lets a float32 rounding of the box's edge through


@dataclass(frozen=True)
class Bumps(ABC):
    """One bump at each node of a grid with `nodes` nodes per axis, on a box around zero."""

    half_widths: tuple[float, ...]
    nodes: int

    reach: ClassVar[float]
    """A bump is zero from this many spacings away from its node, on any axis."""

    @property
    def inputs(self) -> int:
        return len(self.half_widths)

    @property
    def size(self) -> int:
        return self.nodes**self.inputs

    @property
    def log_size(self) -> float:
        return self.inputs * math.log(self.nodes)

    @property
    def spacing(self) -> Tensor:
        return 2 * self._edge / (self.nodes - 1)

    @property
    def _edge(self) -> Tensor:
        return torch.tensor(self.half_widths, dtype=torch.float64)

    def centres(self, nodes: Tensor) -> Tensor:
        """The coordinates (..., n) of nodes (..., n)."""
        return self._edge * (2 * nodes.double() / (self.nodes - 1) - 1)

    def node(self, index: Index) -> Tensor:
        """The node (n,) of one bump."""
        if isinstance(index, Integral) or (isinstance(index, Tensor) and index.ndim == 0):
            number = int(index)
            if not 0 <= number < self.size:
                raise ValueError(f"index must lie in [0, {self.nodes}^{self.inputs}), got {index}")
            index = [number // self.nodes**k % self.nodes for k in reversed(range(self.inputs))]
        node = torch.as_tensor(index)
        in_grid = bool(((node >= 0) & (node < self.nodes)).all())
        if node.shape != (self.inputs,) or node.is_floating_point() or not in_grid:
            raise ValueError(
                f"index must be {self.inputs} integers in [0, {self.nodes}), got {node.tolist()}"
            )
        return node

    def active(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The non-zero bumps at inputs z (S, n): row of z (R,), node (R, n) and value (R,)."""
        z = as_points(z, self.inputs)
        if not (z.abs() <= self._edge * (1 + INPUT_TOLERANCE)).all():
            raise ValueError(f"inputs must be finite and within +-{self.half_widths}")
        counts = self.count(z)
        rows = torch.repeat_interleave(counts)
        which = torch.arange(len(rows)) - (counts.cumsum(0) - counts)[rows]
        nodes, values = self.pick(z[rows], which)
        keep = values > 0
        return rows[keep], nodes[keep], values[keep]

    def _locate(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest node (S, n) of the cell that holds z, and z's place in it, in [0, 1]."""
        position = ((z + self._edge) / self.spacing).clamp(0, self.nodes - 1)
        corner = position.floor().clamp(max=self.nodes - 2)
        return corner.long(), position - corner

    @property
    @abstractmethod
    def defect(self) -> float:
        """A bound on sum_p |network_p - exact bump_p|, and so on |sum_p network_p - 1| (Eq. 29)."""

    @abstractmethod
    def count(self, z: Tensor) -> Tensor:
        """How many bumps (S,) may be non-zero at z (S, n)."""

    @abstractmethod
    def pick(self, z: Tensor, which: Tensor) -> tuple[Tensor, Tensor]:
        """The node (S, n) and value (S,) of candidate `which` < count(z), for each row of z."""

    @abstractmethod
    def network(self, index: Index) -> ReluNetwork:
        """One bump as a literal float64 ReLU network from (..., n) to (..., 1)."""


@dataclass(frozen=True)
class ProductBumps(Bumps):
    """The bumps that the paper cites: prod_j psi(3 (z_j - c_j) / h), by approximate products.

    Each axis lies on a plateau (one node) or, a third of the time, on a ramp (two nodes).
    """

    levels: int
    reach = 2 / 3

    @property
    def defect(self) -> float:
        return 2.0**self.inputs * (self.inputs - 1) / 4.0**self.levels

    def _ramps(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        corner, place = self._locate(z)
        upper = (3 * place - 1).clamp(0, 1)  # psi of the upper node; the lower has the rest
        return corner, upper, (upper > 0) & (upper < 1)

    def count(self, z: Tensor) -> Tensor:
        return 2 ** self._ramps(z)[2].sum(dim=1)

    def pick(self, z: Tensor, which: Tensor) -> tuple[Tensor, Tensor]:
        corner, upper, on_ramp = self._ramps(z)
        bit = (on_ramp.cumsum(dim=1) - 1).clamp(min=0)  # one bit of `which` per ramp
        go_up = torch.where(on_ramp, (which[:, None] >> bit) & 1 == 1, upper == 1)
        value, *factors = torch.where(go_up, upper, 1 - upper).unbind(dim=1)
        for factor in factors:
            value = multiply(value, factor, self.levels)
        return corner + go_up, value

    def network(self, index: Index) -> ReluNetwork:
        return product_bump_network(self.centres(self.node(index)), self.spacing, self.levels)


@dataclass(frozen=True)
class SimplexBumps(Bumps):
    """The hat functions of the grid's Kuhn triangulation: exact, and at most n + 1 are non-zero."""

    reach = 1.0

    @property
    def defect(self) -> float:
        return 0.0

    def count(self, z: Tensor) -> Tensor:
        return torch.full((len(z),), self.inputs + 1)

    def pick(self, z: Tensor, which: Tensor) -> tuple[Tensor, Tensor]:
        # Vertex k of the simplex steps up along the k axes on which z is farthest into its cell.
        corner, place = self._locate(z)
        ordered, axes = place.sort(dim=1, descending=True, stable=True)
        steps = (torch.arange(self.inputs) < which[:, None]).long()
        ones = torch.ones(len(z), 1, dtype=z.dtype)
        barycentric = -ordered.diff(dim=1, prepend=ones, append=0 * ones)
        return corner.scatter_add(1, axes, steps), barycentric.gather(1, which[:, None])[:, 0]

    def network(self, index: Index) -> ReluNetwork:
        return simplex_bump_network(self.centres(self.node(index)), self.spacing)
