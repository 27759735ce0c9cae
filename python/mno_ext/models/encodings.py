"""How a trunk sees its coordinates: Fourier features, and axes along which it repeats."""

import torch
from torch import Tensor

from .scaling import Affine, Float64Buffers


def harmonics(count: int, x_dim: int) -> Tensor | None:
    """The frequencies (count d, d) of sin and cos of pi j x_i, for j = 1..count."""
    if not count:
        return None
    if torch.get_default_device().type == "meta":  # arithmetic there imports Dynamo
        return torch.empty(count * x_dim, x_dim)
    cycles = torch.arange(1, count + 1) / 2
    return (torch.eye(x_dim)[:, None] * cycles[:, None]).flatten(0, 1)


class Periodicity(Float64Buffers):
    """Lets the trunk see a periodic coordinate only through harmonics of its period.

    The coordinate is rescaled to a period of 2, its frequencies are rounded to multiples of 1/2,
    and its raw column is hidden. So the model repeats whatever its scaling and frequencies are.
    """

    rates: Tensor  # (d,), 2 / period, and 0 on the other axes
    fundamentals: Tensor  # (periodic axes, d), so that no such axis is left without a feature

    def __init__(self, periods: dict[int, float], x_dim: int) -> None:
        super().__init__()
        rates = [2 / periods[axis] if axis in periods else 0 for axis in range(x_dim)]
        fundamentals = [[0.5 * (axis == i) for i in range(x_dim)] for axis in periods]
        for name, values in (("rates", rates), ("fundamentals", fundamentals)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64), persistent=False)

    def stretch(self, affine: Affine | None) -> Tensor:
        """(d,): the slope of `fold` along each axis."""
        rates = self.rates if affine is None else self.rates * affine.scale
        return torch.where(self.rates > 0, rates, 1)

    def fold(self, x: Tensor, affine: Affine | None) -> Tensor:
        """Standardized points, with each periodic coordinate brought into [-1, 1)."""
        turned = x * self.stretch(affine)
        return torch.where(self.rates > 0, turned - 2 * ((turned + 1) / 2).floor(), x)

    def harmonics(self, frequencies: Tensor | None, dtype: torch.dtype) -> Tensor:
        fundamentals = self.fundamentals.to(dtype)
        if frequencies is None:
            return fundamentals
        rounded = torch.where(self.rates > 0, (2 * frequencies).round() / 2, frequencies)
        return torch.cat([rounded, fundamentals])

    def hide(self, columns: Tensor) -> Tensor:
        """Zero the raw periodic coordinates among the trunk's features or first weights."""
        shown = (self.rates == 0).to(columns.dtype)
        return columns * torch.cat([shown, shown.new_ones(columns.shape[-1] - len(shown))])
