"""A model that is a few polynomials, for the rough solutions of a sketch."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.models import Surrogate, forward_mode

MOST_DEGREE, MOST_TERMS = 20, 66


class Polynomials(Surrogate):
    """Row b of any call gives the sum with `coefficients[b]`: Chebyshev's, or Fourier's."""

    physical_units = True
    coefficients: Tensor  # (B, K, C)

    def __init__(
        self, data: Dataset, channels: int | None, points: Tensor, periodic: Mapping[int, float]
    ) -> None:
        super().__init__(data.alpha_dim, data.u_dim, data.x_dim, channels)
        self.periodic = dict(periodic)
        self.register_buffer("place", torch.empty(0))  # its arguments are on this device
        self.low, self.high = points.aminmax(dim=0)
        counts = [len(column.unique()) for column in points.T]
        axes, most = sum(count > 1 for count in counts), min(MOST_TERMS, len(points.unique(dim=0)))
        self.degree = max(
            k for k in range(MOST_DEGREE + 1) if math.comb(k + axes, k) <= most or k < 2
        )
        terms = itertools.combinations_with_replacement(range(self.x_dim + 1), self.degree)
        orders = torch.tensor([[each.count(axis) for axis in range(self.x_dim)] for each in terms])
        self.orders = orders[(orders <= torch.tensor(counts) * 2 // 3).all(1)]

    def _basis(self, x: Tensor, orders: Sequence[int]) -> Tensor:
        basis, numbers = x.new_ones(()), torch.arange(self.degree + 1, dtype=x.dtype)
        for axis, order in enumerate(orders):
            at, radius = x[..., axis], float(self.high[axis] - self.low[axis]) / 2 or 1.0
            if period := (self.periodic or {}).get(axis):
                rates = 2 * math.pi / period * (numbers / 2).ceil()
                table = (
                    rates**order
                    * (at[..., None] * rates + (order - numbers % 2) * math.pi / 2).cos()
                )
            else:
                rows = [torch.ones_like(at), (at - self.low[axis]) / radius - 1]
                while len(rows) <= self.degree:
                    rows.append(2 * rows[1] * rows[-1] - rows[-2])
                slopes = np.polynomial.chebyshev.chebder(np.eye(len(rows)), order, 1 / radius)
                table = torch.stack(rows[: len(slopes)], -1) @ torch.from_numpy(slopes)
            basis = basis * table[..., self.orders[:, axis]]
        return basis

    def _sum(self, rows: int, x: Tensor, orders: Sequence[int]) -> Tensor:
        basis = self._basis(x.double().cpu(), orders)
        coefficients = self.coefficients[torch.arange(rows) % len(self.coefficients)]
        if len(basis) == 1:
            return torch.einsum("jk,bkc->bjc", basis[0], coefficients).to(x.device)
        return (basis @ coefficients).to(x.device)

    def compute(self, alpha: Tensor | None, u: Tensor | None, x: Tensor) -> Tensor:
        return self._sum(next(len(t) for t in (alpha, u) if t is not None), x, [0] * self.x_dim)

    def derivative(
        self, alpha: Any, u: Any, x: Tensor, order: Sequence[int] | int, mask: Tensor | None = None
    ) -> Tensor:
        rows = u if alpha is None else alpha
        if rows.ndim != 2 or mask is not None:
            return super().derivative(alpha, u, x, order, mask)
        y = self._sum(
            len(rows), x if x.ndim == 3 else x[None], forward_mode.check_orders(order, self.x_dim)
        )
        return (y if self.channels else y[..., 0]).to(torch.promote_types(rows.dtype, x.dtype))
