"""The paper's sum with the outputs' own modes as its trunk; docs/many-runs.md describes it."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...ops import reference
from .. import hyperparameters
from ..kernel.mesh import Stencil
from ..surrogate import Surrogate
from .nodes import Nodes
from .ring import Ring

ACTIVATION = "silu"


class ModalMNO(Surrogate):
    """sum_n c_n(alpha, u) tau_n(x), with a network c and the training outputs' leading modes tau.

    `fit(data, "modal")` makes it, with `layout`, which holds the sizes that follow from the data.

    Args:
        width, depth: the hidden layers of the network.
        modes: the number N of modes, which all channels share.
    """

    table: Tensor  # (J, C, 1 + N): the mean, and modes that are orthogonal with a mean square of 1
    spreads: Tensor  # (N,): the root mean square of each mode's coefficient
    centre: Tensor  # of the inputs
    axes: Tensor | None  # (q, R). With these, c is affine in u, and the layers read only alpha.

    def __init__(
        self,
        alpha_dim: int | None,
        u_dim: int | None,
        x_dim: int,
        *,
        layout: Mapping[str, Any],
        width: int = 160,
        depth: int = 3,
        modes: int = 128,
        channels: int | None = None,
        clip: float | None = None,
    ) -> None:
        super().__init__(alpha_dim, u_dim, x_dim, channels, clip)
        self.layout, self.width = layout, hyperparameters.count("width", width)
        self.depth = hyperparameters.count("depth", depth)
        self.modes = hyperparameters.count("modes", modes)
        self.nodes = Nodes(x_dim, layout["nodes"], layout["mesh"])
        inputs, outputs = (alpha_dim or 0) + (u_dim or 0), len(self.nodes.points)
        self.ring = Ring(outputs, **layout["ring"]) if layout["ring"] else None
        if self.ring is not None:
            inputs, outputs = self.ring.inputs, self.ring.outputs
        rank = layout["affine"]
        sizes = pairwise([(alpha_dim or 0) if rank else inputs, *[self.width] * self.depth])
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in sizes)
        shape = (self.modes, rank + 1, self.width + 1) if rank else (self.modes, self.width + 1)
        self.register_buffer("axes", torch.empty(u_dim or 0, rank) if rank else None)
        self.head = nn.Parameter(torch.zeros(shape))  # the biases are last
        self.register_buffer("centre", torch.empty(inputs))
        self.register_buffer("spreads", torch.empty(self.modes))
        self.register_buffer("table", torch.empty(outputs, channels or 1, 1 + self.modes))

    def compute(self, alpha: Tensor | None, u: Tensor | None, x: Tensor) -> Tensor:
        rows, shifts = self.inputs(alpha, u)
        coefficients, stencil = self._coefficients(rows), self._stencil(x, shifts)
        if not torch.compiler.is_compiling() and stencil.nodes.numel() < len(self.table):
            return _combined(self._table_at(stencil), coefficients)
        values = coefficients @ self.table.flatten(0, 1).T
        return stencil(values.unflatten(1, self.table.shape[:2]))

    def response(self, u: Tensor | None, x: Tensor) -> Callable[[Tensor], Tensor]:
        """The modes are found at the points once, since u alone decides the shift."""
        count, like = len(x if u is None else u), self.nodes.points
        _, shifts = self.inputs(like.new_zeros(count, self.alpha_dim or 0), u)
        table = self._table_at(self._stencil(x, shifts)).expand(count, -1, -1, -1)

        def outputs(alpha: Tensor) -> Tensor:
            rows = None if u is None else u.repeat(len(alpha), 1)
            rows, _ = self.inputs(alpha.repeat_interleave(count, 0), rows)
            coefficients = self._coefficients(rows).view(len(alpha), count, -1)
            y = coefficients.transpose(0, 1) @ table.flatten(1, 2).mT
            return y.transpose(0, 1).unflatten(2, table.shape[1:3])

        return outputs

    def inputs(self, alpha: Tensor | None, u: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """What the network reads for standardized samples, and their shifts if there is a ring."""
        rows, shifts = torch.cat([each for each in (alpha, u) if each is not None], 1), None
        if self.ring is not None:
            rows, shifts = self.ring(rows)
        return rows.to(self.centre.dtype) - self.centre, shifts

    def weights(self) -> list[Tensor]:
        """[weight, bias, ...] of the hidden layers."""
        return list(self.layers.parameters())

    def hidden(self, rows: Tensor) -> Tensor:
        """(B, W + 1): the last hidden layer, and a one."""
        rows = rows if self.axes is None else rows[:, : self.alpha_dim]
        return F.pad(reference.hidden(rows, self.weights(), ACTIVATION), (0, 1), value=1.0)

    def factors(self, u: Tensor) -> Tensor:
        """(..., R + 1): the coordinates of centred inputs along `axes`, and a one."""
        assert self.axes is not None
        return F.pad(u @ self.axes, (0, 1), value=1.0)

    def coefficients(self, rows: Tensor) -> Tensor:
        """(B, N)"""
        found = self.hidden(rows) @ self.head.flatten(0, -2).T
        if self.axes is None:
            return found
        factors = self.factors(rows[:, self.alpha_dim :])
        return (found.unflatten(1, self.head.shape[:2]) * factors[:, None]).sum(2)

    def _coefficients(self, rows: Tensor) -> Tensor:
        """With a one for the mean."""
        return F.pad(self.coefficients(rows), (1, 0), value=1.0)

    def _stencil(self, x: Tensor, shifts: Tensor | None) -> Stencil:
        stencil = self.nodes(x)
        if self.ring is None or shifts is None:
            return stencil
        return Stencil(self.ring.sources(stencil.nodes, shifts), stencil.weights)

    def _table_at(self, stencil: Stencil) -> Tensor:
        """(1 or B, P, C, 1 + N)"""
        stencil = Stencil(stencil.nodes, stencil.weights.to(self.table.dtype))
        return stencil(self.table.flatten(1)[None]).unflatten(2, self.table.shape[1:])

    def _compute_dtype(self) -> torch.dtype:
        return torch.float64  # the stencils need it


def _combined(table: Tensor, coefficients: Tensor) -> Tensor:
    if table.shape[0] == 1:
        return (coefficients @ table.flatten(0, 2).T).unflatten(1, table.shape[1:3])
    return (table.flatten(1, 2) @ coefficients[..., None]).view(table.shape[:3])
