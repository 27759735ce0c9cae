"""Functions of x that are given by their values on a mesh."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..scaling import Float64Buffers
from .mesh import Stencil, is_plain, nearest

_SAME = 1e-12  # points this close are one


class _Kept(NamedTuple):
    table: Tensor  # at some points
    rows: Tensor  # those of the mesh's table that went into it
    sources: list[Tensor]  # copies of all that it was made from


class MeshTrunk(Float64Buffers):
    """Each channel's mean and modes. A mesh that moves has its coordinates as the last channels."""

    nodes: Tensor  # (J, d), standardized
    metric: Tensor  # (d,), from `even_metric`
    order: Tensor  # from `find_factors`
    table: Tensor  # (J, C, 1 + N): the mean, and then the modes
    offsets: Tensor  # (C,): what a channel had added before its size was divided out

    def __init__(self, axes: int, outputs: int, layout: Mapping[str, Any]) -> None:
        super().__init__()
        self.factors, self.size, self.is_moving = (layout[k] for k in ("mesh", "stencil", "moving"))
        self.register_buffer("order", torch.empty(layout["nodes"], dtype=torch.long))
        count = self.order.numel()
        shapes = {"nodes": (count, axes), "table": (count, outputs, 1 + layout["modes"])}
        others = {"metric": (axes,), "offsets": (outputs - axes * self.is_moving,)}
        for name, shape in {**shapes, **others}.items():
            self.register_buffer(name, torch.empty(shape, dtype=torch.float64))
        self._last: _Kept | None = None

    def forward(self, coefficients: Tensor, x: Tensor) -> Tensor:
        """(B, J, C) for coefficients (B, C, N) and points (1 or B, J, d)."""
        if x.shape[0] == 1 and not self.is_moving:
            return _combined(self._table_at(x), coefficients)
        values = self.at_nodes(coefficients)
        if not self.is_moving:
            return self._stencil(x)(values)
        values, nodes = values.tensor_split([len(self.offsets)], -1)
        return Stencil.of(nodes * self.metric, x * self.metric, self.size)(values)

    def at_nodes(self, coefficients: Tensor) -> Tensor:
        return _combined(self.table, coefficients)

    def stencil_at(self, x: Tensor) -> Stencil:
        """For plain points (1, J, d). Points that are all nodes need no neighbours."""
        if (index := self._node_numbers(x)) is None:
            return self._stencil(x)
        return Stencil(index[None, :, None], torch.ones_like(x[..., :1]))

    def _node_numbers(self, x: Tensor) -> Tensor | None:
        if x[0].equal(self.nodes):
            return torch.arange(x.shape[1], device=x.device)
        index = nearest(self.nodes[None], x, 1).flatten()
        return index if ((self.nodes[index] - x[0]).abs() <= _SAME).all() else None

    def _stencil(self, x: Tensor) -> Stencil:
        nodes, x = self.nodes[None] * self.metric, x * self.metric
        if len(self.factors) == 1:
            return Stencil.of(nodes, x, self.size)
        return Stencil.of_product(nodes, x, self.factors, self.order)

    def _table_at(self, x: Tensor) -> Tensor:
        """Loops call a model at the same points again and again, and often at its own."""
        if not is_plain(x, self.table):
            return self._interpolated(self._stencil(x))
        if x[0].equal(self.nodes):
            return self.table
        if (last := self._last) is None or not self._is_current(last, x):
            stencil = self.stencil_at(x)
            rows = stencil.nodes.unique()
            sources = [each.clone() for each in self._sources(x, rows)]
            last = self._last = _Kept(self._interpolated(stencil), rows, sources)
        return last.table

    def _is_current(self, last: _Kept, x: Tensor) -> bool:
        """By value, since a write through `.data` or NumPy leaves no other trace."""
        if last.table.is_inference() > torch.is_inference_mode_enabled():
            return False
        is_here = last.table.device == x.device
        return is_here and all(map(torch.equal, self._sources(x, last.rows), last.sources))

    def _sources(self, x: Tensor, rows: Tensor) -> list[Tensor]:
        return [x, self.nodes, self.metric, self.order, self.table.index_select(0, rows)]

    def _interpolated(self, stencil: Stencil) -> Tensor:
        return stencil(self.table.flatten(1)[None]).view(-1, *self.table.shape[1:])


def _combined(table: Tensor, coefficients: Tensor) -> Tensor:
    modes = coefficients.transpose(0, 1) @ table[..., 1:].permute(1, 2, 0)
    return table[..., 0] + modes.permute(1, 2, 0)
