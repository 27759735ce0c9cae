"""The dataset: checked arrays in either layout, read through one flat sample index."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mno_ext.data.checks import as_grid, as_mask, as_real, check_finite, find_layout

# Values handled at once in a pass over the data: 8 MB as float64, so temporaries stay small.
CHUNK_VALUES = 1 << 20


class Samples(NamedTuple):
    """Some samples, with the same leading axes on everything but shared points."""

    alpha: Tensor | None  # (..., m)
    u: Tensor | None  # (..., q)
    x: Tensor  # (J, d) or (..., J, d)
    y: Tensor | None  # (..., J) or (..., J, C)
    mask: Tensor | None  # (..., J)

    def columns(self, name: str) -> Tensor:
        """The values of one array that count, as (n, columns), for samples that are rows."""
        values: Tensor = getattr(self, name)
        if name == "y" and values.ndim == 2:
            values = values[..., None]
        if self.mask is not None and name in ("x", "y"):
            return values[self.mask.any(0) if values.ndim == 2 else self.mask]
        return values.flatten(0, -2)


class Dataset:
    """Samples of a multiple operator map, from numpy arrays or tensors.

    ======= ====== ====================== ====================== =========================
    layout  alpha  u                      x                      y
    ======= ====== ====================== ====================== =========================
    grouped (A, m) (A, I, q) or (1, I, q) (J, d) or (A, I, J, d) (A, I, J) or (A, I, J, C)
    rows    (S, m) (S, q)                 (J, d) or (S, J, d)    (S, J) or (S, J, C)
    ======= ====== ====================== ====================== =========================

    `alpha` or `u` may be absent, and `y` too if the data is only for prediction. `mask`, shaped
    like `y` without channels, marks the points that count; `x` and `y` may hold anything at the
    others. `u_shape` and `alpha_shape` give the grid that a flattened function came from.

    The arrays stay in their layout as CPU tensors, sharing memory with the arguments where
    possible. Samples are numbered in row-major order, so (a, i) is sample `a * I + i`.
    """

    def __init__(
        self,
        *,
        alpha: Any = None,
        u: Any = None,
        x: Any,
        y: Any = None,
        mask: Any = None,
        u_shape: Any = None,
        alpha_shape: Any = None,
    ) -> None:
        if alpha is None and u is None:
            raise ValueError("alpha and u are both missing; at least one is needed")
        self.alpha = None if alpha is None else _as_columns(as_real("alpha", alpha))
        self.u = None if u is None else as_real("u", u)
        self.x = _as_columns(as_real("x", x))
        self.y = None if y is None else as_real("y", y)
        self.mask = None if mask is None else as_mask(mask)
        shapes = {name: tuple(values.shape) for name, values in self.arrays().items()}
        self.layout, self.sample_shape = find_layout(shapes)
        self.u_shape = as_grid("u", u_shape, self.u)
        self.alpha_shape = as_grid("alpha", alpha_shape, self.alpha)

        counted_x = self.mask
        if self.mask is not None and self.shared_points:
            counted_x = self.mask.reshape(-1, self.points).any(0)
        if self.mask is not None:
            self.mask = self.mask.expand(*self.sample_shape, -1)
        for name, values in self.arrays().items():
            if name != "mask":
                check_finite(name, values, {"x": counted_x, "y": self.mask}.get(name))

    def arrays(self) -> dict[str, Tensor]:
        """Those of alpha, u, x, y and mask that are present."""
        named = {name: getattr(self, name) for name in Samples._fields}
        return {name: values for name, values in named.items() if values is not None}

    def __len__(self) -> int:
        return math.prod(self.sample_shape)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={tuple(v.shape)}" for name, v in self.arrays().items())
        return f"Dataset({self.layout}: {shapes})"

    @property
    def alpha_dim(self) -> int | None:
        return None if self.alpha is None else self.alpha.shape[-1]

    @property
    def u_dim(self) -> int | None:
        return None if self.u is None else self.u.shape[-1]

    @property
    def x_dim(self) -> int:
        return self.x.shape[-1]

    @property
    def points(self) -> int:
        """J, the number of points of a sample, padding included."""
        return self.x.shape[-2]

    @property
    def shared_points(self) -> bool:
        return self.x.ndim == 2

    @property
    def channels(self) -> int | None:
        """C, or None if y has no channel axis."""
        if self.y is None or self.y.ndim == len(self.sample_shape) + 1:
            return None
        return self.y.shape[-1]

    def counted_samples(self) -> Tensor:
        """The numbers of the samples that have at least one point."""
        if self.mask is None:
            return torch.arange(len(self))
        return self.mask.any(-1).flatten().nonzero()[:, 0]

    def task_ids(self) -> Tensor:
        """(S,) integers, equal for samples whose alpha is equal."""
        if self.alpha is None:
            return torch.zeros(len(self), dtype=torch.long)
        return _row_ids(self.alpha).repeat_interleave(len(self) // len(self.alpha))

    def input_ids(self) -> Tensor:
        """(S,) integers, equal for samples whose u is equal."""
        if self.u is None:
            return torch.zeros(len(self), dtype=torch.long)
        ids = _row_ids(self.u.flatten(0, -2))
        return ids.repeat(len(self) // len(ids))

    def take(self, samples: Tensor) -> Samples:
        """The samples with these numbers, one per row."""

        def rows(values: Tensor | None) -> Tensor | None:
            if values is None:
                return None
            flat = values.flatten(0, len(self.sample_shape) - 1)
            return flat.index_select(0, samples % len(flat))  # wraps for u of shape (1, I, q)

        alpha = self.alpha
        if alpha is not None:
            alpha = alpha[samples // (len(self) // len(alpha))]
        x = self.x if self.shared_points else rows(self.x)
        assert x is not None
        return Samples(alpha, rows(self.u), x, rows(self.y), rows(self.mask))

    def chunks(self, samples: Tensor, at_most: int = CHUNK_VALUES) -> Iterator[Samples]:
        """`take` in pieces of bounded size, and of `at_most` samples."""
        per_point = (self.channels or 1) + (0 if self.shared_points else self.x_dim)
        per_sample = self.points * per_point + (self.alpha_dim or 0) + (self.u_dim or 0)
        return map(self.take, samples.split(max(1, min(at_most, CHUNK_VALUES // per_sample))))


def _as_columns(values: Tensor) -> Tensor:
    """Read a vector as one number per row."""
    return values[:, None] if values.ndim == 1 else values


def _row_ids(rows: Tensor) -> Tensor:
    """Number the distinct rows in order of first appearance."""
    ids: dict[bytes, int] = {}
    canonical = rows.numpy() + np.float32(0)  # -0.0 becomes 0.0, so equal rows have equal bytes
    return torch.tensor([ids.setdefault(row.tobytes(), len(ids)) for row in canonical])
