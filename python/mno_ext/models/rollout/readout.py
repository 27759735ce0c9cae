"""From states at even times and at the training places to outputs at any points."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernel.mesh import Stencil, nearest, stencil_size
from ..spectral.grid import AT_NODE, _at_nodes, _is_plain, _lagrange, _weights
from .tables import Tables

ORDER = 6  # states in a polynomial through time
# A time within this share of a step is that of a state, and so needs no forecast of the signals.
AT_STATE, SINGLE = 2e-3, 3e-7
GATHERED_VALUES = 1 << 22


class Places(Tables):
    """Where the state is held, in the coordinates other than time."""

    points: Tensor  # (P, d - 1), less `shift` and over `scale`
    shift: Tensor
    scale: Tensor
    shape: tuple[int, ...] | None  # of the grid that they fill, row by row
    periodic: tuple[int, ...]  # its axes that repeat

    def stencil(self, x: Tensor, is_plain: bool) -> tuple[Tensor, Tensor]:
        """The numbers (Q, K) of the places around physical points (Q, d - 1), and their weights."""
        x = (x - self.shift) / self.scale
        weights = x.new_ones(x.shape[0], 1)
        index = torch.zeros_like(weights, dtype=torch.long)
        if self.shape is None:
            if is_plain:
                index = nearest(self.points[None], x[None].contiguous(), 1)[0]
                if (self.points[index[:, 0]] - x).abs().max() <= AT_NODE:
                    return index, weights
            found = Stencil.of(self.points[None], x[None], stencil_size(x.shape[1]))
            return found.nodes[0], found.weights[0]
        grid = self.points.view(*self.shape, x.shape[1])
        for axis, count in enumerate(self.shape):
            nodes = grid[..., axis].movedim(axis, 0).reshape(count, -1)[:, 0]
            given = nodes, x[:, axis], axis in self.periodic
            if is_plain and (at := _at_nodes(*given)) is not None:
                index = index * count + at[:, None]
                continue
            own = _lagrange(*given)
            index = (index[..., None] * count + own[0][:, None]).flatten(1)
            weights = (weights[..., None] * own[1][:, None]).flatten(1)
        return index, weights


class Moments(NamedTuple):
    """Some times, as polynomials through the states up to a `last` one.

    With signals, the last is the first state at or after the time. If it is after, its guess from
    the earlier inputs takes its place, so that no later input counts.
    """

    last: Tensor  # (Q,)
    weights: Tensor  # (Q, K), newest first
    is_guess: Tensor  # (Q,)

    @classmethod
    def of(cls, steps: Tensor, lead: int, has_signals: bool) -> "Moments":
        """For times (Q,) in steps from the origin."""
        at = steps.detach()
        off, nearest = (at - at.round()).abs(), at.round().long().clamp(min=lead)
        if _is_plain(steps) and (off <= SINGLE * (1 + at)).all():
            return cls(nearest, torch.ones_like(at)[:, None], off < 0)
        is_state = (off <= AT_STATE + SINGLE * at) & (nearest > lead)
        last = torch.where(is_state, nearest, at.ceil().long().clamp(min=lead + 1))
        order = ORDER - 1 if has_signals else ORDER
        if not has_signals:
            last = (last + ORDER // 2 - 1).clamp(min=lead + ORDER - 1)
        back = torch.arange(order, device=at.device)
        weights = _weights(steps - last, -back.to(at.dtype), last[:, None] - back >= lead)
        return cls(last, weights, ~is_state & has_signals)


def read(
    frames: Tensor, rows: Tensor, weights: Tensor, places: Places, x: Tensor, is_plain: bool
) -> Tensor:
    """(B, Q, C) from frames (B, R, P, C), whose `rows` (Q, K) the points (Q, d - 1) weigh."""

    def pieces() -> Iterator[slice]:
        if torch.compiler.is_compiling():
            yield slice(None)
            return
        each = frames.shape[0] * frames.shape[3] * rows.shape[1] * ORDER ** x.shape[1]
        step = max(1 << 10, GATHERED_VALUES // each)
        yield from (slice(at, at + step) for at in range(0, rows.shape[0], step))

    found, values = [], frames.flatten(1, 2)
    for part in pieces():
        index, shares = places.stencil(x[part], is_plain)
        index = (rows[part, :, None] * frames.shape[2] + index[:, None]).flatten(1)
        shares = (weights[part, :, None] * shares[:, None]).flatten(1)
        found.append((values[:, index] * shares[..., None]).sum(2))
    return torch.cat(found, 1)
