"""A box of numbers: a range of parameters, or the domain of a function."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ._numbers import whole

MAX_GRID_POINTS = 2**24


class Box:
    """The uniform distribution on `[low_1, high_1] x ... x [low_d, high_d]`.

    Along the axes for which `log` is true, the logarithm is uniform instead.
    """

    def __init__(
        self,
        low: float | Sequence[float],
        high: float | Sequence[float],
        *,
        log: bool | Sequence[bool] = False,
    ) -> None:
        self.low = torch.tensor(np.array(low, dtype=np.float64, ndmin=1))
        self.high = torch.tensor(np.array(high, dtype=np.float64, ndmin=1))
        if self.low.ndim != 1 or self.low.shape != self.high.shape or not len(self.low):
            raise ValueError(f"low and high must give one number per axis; got {low} and {high}")
        if not (self.width.isfinite() & (self.width >= 0)).all():
            raise ValueError(f"low and high must be finite with low <= high; got {low} and {high}")
        self.log = torch.tensor(np.array(log, ndmin=1))
        if self.log.dtype != torch.bool or self.log.shape not in ((1,), (self.dim,)):
            raise ValueError(f"log must be True or False, or one of those per axis; got {log}")
        if (self.log & (self.low <= 0)).any():
            raise ValueError(f"a logarithmic axis needs low above zero; got {low}")

    @classmethod
    def around(cls, centre: Sequence[float], fraction: float) -> "Box":
        """The box within `fraction` of each entry of `centre`: 0.1 means 10% either way."""
        return cls(
            [value - fraction * abs(value) for value in centre],
            [value + fraction * abs(value) for value in centre],
        )

    @property
    def dim(self) -> int:
        return len(self.low)

    @property
    def width(self) -> Tensor:
        return self.high - self.low

    def draw(self, rng: np.random.Generator, count: int) -> Tensor:
        """Draw `count` independent vectors, `(count, d)` in float64."""
        return self._place(torch.from_numpy(rng.random((count, self.dim))))

    def grid(self, *counts: int, centres: bool = False) -> Tensor:
        """Regular points `(*counts, d)` that include both ends, or else lie at cell centres."""
        sizes = [whole("a grid's size", count) for count in counts]
        if len(sizes) != self.dim:
            raise ValueError(f"a grid needs one size for each of {self.dim} axes; got {counts}")
        if math.prod(sizes) > MAX_GRID_POINTS:
            raise ValueError(f"a grid of {counts} is over the limit of {MAX_GRID_POINTS:,} points")
        axes = []
        for size in sizes:
            index = torch.arange(size, dtype=torch.float64)
            axes.append((index + 0.5) / size if centres or size == 1 else index / (size - 1))
        return self._place(torch.stack(torch.meshgrid(*axes, indexing="ij"), -1))

    def _place(self, fractions: Tensor) -> Tensor:
        linear = self.low + self.width * fractions
        if not self.log.any():
            return linear
        return torch.where(self.log, self.low ** (1 - fractions) * self.high**fractions, linear)

    def __repr__(self) -> str:
        log = f", log={self.log.tolist()}" if self.log.any() else ""
        return f"Box({self.low.tolist()}, {self.high.tolist()}{log})"
