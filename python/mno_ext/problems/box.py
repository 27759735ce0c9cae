"""A box of numbers: a range of parameters, or the domain of a function."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ._numbers import whole

MAX_GRID_POINTS = 2**24


class Box:
    """The uniform distribution on `[low_1, high_1] x ... x [low_d, high_d]`."""

    def __init__(self, low: float | Sequence[float], high: float | Sequence[float]) -> None:
        self.low = torch.tensor(np.array(low, dtype=np.float64, ndmin=1))
        self.high = torch.tensor(np.array(high, dtype=np.float64, ndmin=1))
        if self.low.ndim != 1 or self.low.shape != self.high.shape or not len(self.low):
            raise ValueError(f"low and high must give one number per axis; got {low} and {high}")
        if not (self.width.isfinite() & (self.width >= 0)).all():
            raise ValueError(f"low and high must be finite with low <= high; got {low} and {high}")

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
        return self.low + self.width * torch.from_numpy(rng.random((count, self.dim)))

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
        return self.low + self.width * torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)

    def __repr__(self) -> str:
        return f"Box({self.low.tolist()}, {self.high.tolist()})"
