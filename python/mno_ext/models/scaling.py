"""The maps between physical units and the units that the networks see."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Affine(nn.Module):
    """A shift, a scale and the training range [low, high], for each column or channel."""

    table: Tensor  # (4, columns)

    def __init__(self, shift: Any, scale: Any, low: Any, high: Any) -> None:
        super().__init__()
        rows = [torch.as_tensor(row, dtype=torch.float64) for row in (shift, scale, low, high)]
        table = torch.stack(torch.broadcast_tensors(*torch.atleast_1d(rows)))
        if table.ndim != 2 or not (table.isfinite().all() and (table[1] > 0).all()):
            raise ValueError("a scaling needs finite vectors and a positive scale")
        self.register_buffer("table", table)

    @property
    def shift(self) -> Tensor:
        return self.table[0]

    @property
    def scale(self) -> Tensor:
        return self.table[1]

    @property
    def low(self) -> Tensor:
        return self.table[2]

    @property
    def high(self) -> Tensor:
        return self.table[3]

    def standardize(self, values: Tensor) -> Tensor:
        return (values - self.shift) / self.scale

    def restore(self, values: Tensor) -> Tensor:
        return values * self.scale + self.shift

    def output_table(self, clip: float, standardized: bool) -> Tensor:
        """The shift, scale and bounds (4, columns) that take a raw output to a clipped one."""
        shift, scale = self.table[:2]
        high = torch.full_like(shift, clip)
        if standardized:
            bounds = self.standardize(-high), self.standardize(high)
            return torch.stack([torch.zeros_like(shift), torch.ones_like(scale), *bounds])
        return torch.stack([shift, scale, -high, high])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Affine":
        # Follow the model's device but not its dtype: float32 cannot hold a large offset.
        moved = fn(self.table)
        self.table = moved if moved.dtype == torch.float64 else self.table.to(moved.device)
        return self


class Scaling(nn.Module):
    """One `Affine` for each of a model's arguments and for its output."""

    def __init__(self, *, alpha: Affine | None, u: Affine | None, x: Affine, y: Affine) -> None:
        super().__init__()
        self.alpha, self.u, self.x, self.y = alpha, u, x, y
