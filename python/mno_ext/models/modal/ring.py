"""Shifts each sample along the periodic axes of its grid, until its input peaks at the start.

Samples that differ only by a shift then look alike. A ring is the R nodes along those axes.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..scaling import Float64Buffers

# Of two equal peaks, the first wins by this standardized margin, so that rounding never decides.
TILT = 1e-3


class Ring(Float64Buffers):
    """`shape` holds the lengths of the periodic axes; the other arguments size the buffers."""

    columns: Tensor  # (fields, R), of [alpha, u]. The first `leading` rings hold the peak.
    others: Tensor  # the remaining columns
    slots: Tensor  # (J,): each node's place among values that lie ring after ring
    table: Tensor  # (2, fields, R): gains and offsets that undo each sensor's own scaling

    def __init__(
        self, nodes: int, shape: Sequence[int], fields: int, leading: int, others: int, slots: int
    ) -> None:
        super().__init__()
        self.shape, self.size, self.leading = tuple(shape), math.prod(shape), leading
        self.inputs, self.outputs = others + fields * self.size + 2 * len(shape), slots
        self.register_buffer("columns", torch.empty(fields, self.size, dtype=torch.long))
        self.register_buffer("others", torch.empty(others, dtype=torch.long))
        self.register_buffer("slots", torch.empty(nodes, dtype=torch.long))
        self.register_buffer("table", torch.empty(2, fields, self.size, dtype=torch.float64))

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The shifted rows of [alpha, u], followed by the phases of their shifts; and those (B,).

        With the phases, a network can still learn what depends on the place.
        """
        fields, places = rows[:, self.columns] * self.table[0] + self.table[1], self._places()
        lead = fields[:, : self.leading].mean(1)
        shifts = (lead - places.to(lead.dtype) * (TILT / self.size)).argmax(1)
        index = self._sum(places, shifts[:, None], 1)[:, None].expand_as(fields)
        turns = [2 * math.pi / n * (at % n).float()[:, None] for n, _, at in self._axes(shifts)]
        phases = [wave(turn).to(fields.dtype) for turn in turns for wave in (torch.cos, torch.sin)]
        columns = [rows[:, self.others], fields.gather(2, index).flatten(1), *phases]
        return torch.cat(columns, 1), shifts

    def shifted(self, y: Tensor, shifts: Tensor) -> Tensor:
        """The outputs (B, slots, C) of the shifted inputs, from those at the nodes (B, J, C)."""
        nodes = torch.arange(len(self.slots), device=y.device)
        if not self.slots.equal(nodes):  # a grid may repeat its first node at the end
            firsts = nodes.new_full([self.outputs], len(nodes))
            y = y[:, firsts.scatter_reduce(0, self.slots, nodes, "amin")]
        y, index = y.unflatten(1, (-1, self.size)), self._sum(self._places(), shifts[:, None], 1)
        return y.gather(2, index[:, None, :, None].expand_as(y)).flatten(1, 2)

    def sources(self, nodes: Tensor, shifts: Tensor) -> Tensor:
        """(B, P, k): where the `shifted` outputs hold the values at nodes (1 or B, P, k)."""
        nodes = self.slots[nodes]
        places, back = nodes % self.size, self._sum(self._places(), shifts[:, None], -1)
        moved = back.gather(1, places.flatten(1).expand(shifts.shape[0], -1))
        return (nodes - places) + moved.unflatten(1, nodes.shape[1:])

    def _places(self) -> Tensor:
        return torch.arange(self.size, device=self.columns.device)

    def _axes(self, places: Tensor) -> list[tuple[int, int, Tensor]]:
        """Each axis's length and stride, and the places along it, up to whole turns."""
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        along = [torch.div(places, stride, rounding_mode="floor") for stride in strides]
        return list(zip(self.shape, strides, along, strict=True))

    def _sum(self, places: Tensor, shifts: Tensor, sign: int) -> Tensor:
        pairs = zip(self._axes(places), self._axes(shifts), strict=True)
        first, *rest = ((at + sign * by) % n * stride for (n, stride, at), (_, _, by) in pairs)
        return sum(rest, first)
