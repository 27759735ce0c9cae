"""The maps between physical units and the units that the networks see."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

# A column is warped if its magnitudes span these ratios between these quantiles. Normal values
# give 31 and 3.6; log-uniform ones over three decades give 500 and 32.
_WIDE_TAILS, _WIDE_BULK = 300.0, 6.0
_QUANTILES = (0.05, 0.25, 0.75, 0.95)
_ROUNDING = 1e-15  # relative to a column's largest value


class Float64Buffers(nn.Module):
    """Follows the model's device but not its dtype: float32 cannot hold a large offset."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for name, buffer in self._buffers.items():
            if buffer is not None:
                moved = fn(buffer)
                wide = moved.dtype == torch.float64
                self._buffers[name] = moved if wide else buffer.to(moved.device)
        return self


def choose_knees(values: Tensor) -> Tensor:
    """For each column of a sample (n, columns), its knee if it spans many decades, or else 0.

    A column of one sign gets a knee far below its values, which makes the warp a logarithm. One
    with zeros or both signs gets a knee among its smallest values.
    """
    knees = torch.zeros(values.shape[1], dtype=torch.float64)
    for index, column in enumerate(values.detach().cpu().double().T):
        sizes = column.abs().sort().values
        sizes = sizes[sizes > _ROUNDING * sizes[-1:]]
        if len(sizes.unique_consecutive()) <= len(_QUANTILES):
            continue
        least, small, large, most = (sizes[round(q * (len(sizes) - 1))] for q in _QUANTILES)
        if most >= _WIDE_TAILS * least and large >= _WIDE_BULK * small:
            one_sign = column.min() > 0 or column.max() < 0
            knees[index] = least / 100 if one_sign else least
    return knees


def warp(values: Tensor, knee: Tensor | None) -> Tensor:
    """asinh(values / knee) in the columns with a knee: log(2 values / knee) far above it."""
    if knee is None:
        return values
    ratio = values / torch.where(knee > 0, knee, 1)
    if torch.compiler.is_exporting():  # onnxruntime has no float64 asinh
        warped = ratio.sign() * (ratio.abs() + (ratio * ratio + 1).sqrt()).log()
    else:
        warped = ratio.asinh()
    return torch.where(knee > 0, warped, ratio)


class Affine(Float64Buffers):
    """(warp(values) - shift) / scale, and the training range [low, high], for each column.

    `low` and `high` are physical. In a column with a positive `knee`, `shift` and `scale` are
    those of the warped values.
    """

    table: Tensor  # (4, columns)
    knee: Tensor | None  # (columns,), or None if no column is warped

    def __init__(self, shift: Any, scale: Any, low: Any, high: Any, knee: Any = None) -> None:
        super().__init__()
        given = shift, scale, low, high, 0 if knee is None else knee
        rows = [torch.as_tensor(row, dtype=torch.float64) for row in given]
        table = torch.stack(torch.broadcast_tensors(*torch.atleast_1d(rows)))
        if table.ndim != 2 or not (table.isfinite().all() and (table[1] > 0).all()):
            raise ValueError("a scaling needs finite vectors and a positive scale")
        if (table[4] < 0).any():
            raise ValueError("a knee must be positive, or 0 for a column that is not warped")
        self.register_buffer("table", table[:4].clone())
        self.register_buffer("knee", table[4].clone() if table[4].any() else None)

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
        return (warp(values, self.knee) - self.shift) / self.scale

    def restore(self, values: Tensor) -> Tensor:
        values = values * self.scale + self.shift
        if self.knee is None:
            return values
        warped = self.knee > 0
        return torch.where(warped, self.knee * torch.where(warped, values, 0).sinh(), values)

    def unit(self, values: Tensor) -> Tensor:
        """The physical size of a standardized unit, at each of these physical values."""
        if self.knee is None:
            return self.scale.expand(values.shape)
        return self.scale * torch.where(self.knee > 0, values.double().hypot(self.knee), 1)

    def output_table(self, clip: float, standardized: bool) -> Tensor:
        """The shift, scale and bounds (4, columns) that take a raw output to a clipped one."""
        shift, scale = self.table[:2]
        high = torch.full_like(shift, clip)
        if standardized:
            bounds = self.standardize(-high), self.standardize(high)
            return torch.stack([torch.zeros_like(shift), torch.ones_like(scale), *bounds])
        return torch.stack([shift, scale, -high, high])


class Scaling(nn.Module):
    """One `Affine` for each of a model's arguments and for its output."""

    def __init__(self, *, alpha: Affine | None, u: Affine | None, x: Affine, y: Affine) -> None:
        super().__init__()
        if y.knee is not None:
            raise ValueError("y cannot be warped; take its logarithm in the data instead")
        self.alpha, self.u, self.x, self.y = alpha, u, x, y


def read_scaling(tensors: Mapping[str, Tensor], sizes: Mapping[str, int | None]) -> Scaling | None:
    """The scaling in a model's state dict, for arrays with these numbers of columns."""

    def affine(name: str, size: int | None) -> Any:
        if size is None:
            return None
        table = tensors[f"scaling.{name}.table"]
        if table.shape not in ((4, size), (4, 1)) or table.dtype != torch.float64:
            raise ValueError(f"the scaling of {name} must be float64 of shape (4, {size})")
        knee = tensors.get(f"scaling.{name}.knee")
        if knee is not None and (knee.shape != table.shape[1:] or knee.dtype != table.dtype):
            raise ValueError(f"the knees of {name} must be float64, one for each column")
        shift, scale, low, high = table
        return Affine(shift, scale, low, high, knee)

    if "scaling.y.table" not in tensors:
        return None
    return Scaling(**{name: affine(name, size) for name, size in sizes.items()})
