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
_LEAST_SIZE = 1e-4  # in knees; it keeps the gradient of a size finite at zero
_FAR = 4.0  # in standardized units


class Float64Buffers(nn.Module):
    """Follows the model's device but not its dtype: float32 cannot hold a large offset."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for name, buffer in self._buffers.items():
            if buffer is not None:
                moved = fn(buffer)
                wide = moved.dtype == torch.float64
                self._buffers[name] = moved if wide else buffer.to(moved.device)
        for child in self.children() if recurse else ():
            child._apply(fn)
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
    return torch.where(knee > 0, _asinh(ratio), ratio)


def _asinh(values: Tensor) -> Tensor:
    if torch.compiler.is_exporting():  # onnxruntime has neither this nor sinh in float64
        return values.sign() * (values.abs() + (values * values + 1).sqrt()).log()
    return values.asinh()


def _sinh(values: Tensor) -> Tensor:
    return (values.exp() - (-values).exp()) / 2 if torch.compiler.is_exporting() else values.sinh()


class Affine(Float64Buffers):
    """(warp(values) - shift) / scale, and the training range [low, high], for each column.

    `low` and `high` are physical. In a column with a positive `knee`, `shift` and `scale` are
    those of the warped values. Only an `OutputScale` reads the argument `amplitude`.
    """

    table: Tensor  # (4, columns)
    knee: Tensor | None  # (columns,), or None if no column is warped

    def __init__(self, shift: Any, scale: Any, low: Any, high: Any, knee: Any = None) -> None:
        super().__init__()
        given = shift, scale, low, high, 0 if knee is None else knee
        rows = [torch.as_tensor(row, dtype=torch.float64) for row in given]
        rows = [row.to(rows[0].device) for row in rows]
        table = torch.stack(torch.broadcast_tensors(*torch.atleast_1d(rows)))
        if table.ndim != 2 or not (table.isfinite().all() and (table[1] > 0).all()):
            raise ValueError("a scaling needs finite vectors and a positive scale")
        if (table[4] < 0).any():
            raise ValueError("a knee must be positive, or 0 for a column that is not warped")
        self.register_buffer("table", table[:4].clone())
        self.register_buffer("knee", table[4].clone() if table[4].any() else None)
        self.blur = float(self.blurs().max())  # held, so that a call need not ask the device

    def blurs(self) -> Tensor:
        """About the step of float32 in each column, in standardized units."""
        blurs = torch.finfo(torch.float32).eps * self.shift.abs() / self.scale
        return blurs if self.knee is None else blurs * (self.knee == 0)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.blur = float(self.blurs().max())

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

    def warped(self, values: Tensor, amplitude: Tensor | None = None) -> Tensor:
        """The values that `shift` and `scale` are of."""
        return warp(values, self.knee)

    def standardize(self, values: Tensor, amplitude: Tensor | None = None) -> Tensor:
        return (self.warped(values, amplitude) - self.shift) / self.scale

    def restore(self, values: Tensor, amplitude: Tensor | None = None) -> Tensor:
        values = values * self.scale + self.shift
        if self.knee is None:
            return values
        warped = self.knee > 0
        return torch.where(warped, self.knee * _sinh(torch.where(warped, values, 0)), values)

    def unit(self, values: Tensor, amplitude: Tensor | None = None) -> Tensor:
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


class Radial(Affine):
    """An input whose size spans decades. It keeps its direction, and its size r becomes asinh(r).

    The size is |values * weights|, and columns of weight 0 take no part. This divides each sample
    by one number, so an output that is linear in the input and is divided likewise stays linear.
    """

    weights: Tensor  # (columns,)

    def __init__(self, shift: Any, scale: Any, low: Any, high: Any, knee: Any, weights: Tensor):
        super().__init__(shift, scale, low, high, knee)
        if weights.shape != self.shift.shape or (weights < 0).any():
            raise ValueError("a radial scaling needs one weight for each column, and none negative")
        self.register_buffer("weights", weights.double().clone())

    def _size(self, values: Tensor) -> Tensor:
        return ((values * self.weights).square().sum(-1, keepdim=True) + _LEAST_SIZE**2).sqrt()

    def divisor(self, standardized: Tensor) -> Tensor:
        """(..., 1): what each sample was divided by."""
        size = self._size(standardized * self.scale + self.shift)
        return _sinh(size) / size

    def warped(self, values: Tensor, amplitude: Tensor | None = None) -> Tensor:
        size = self._size(values)
        return warp(values * torch.where(self.weights > 0, _asinh(size) / size, 1), self.knee)

    def restore(self, values: Tensor, amplitude: Tensor | None = None) -> Tensor:
        return super().restore(values) * torch.where(self.weights > 0, self.divisor(values), 1)


def products(alpha: Tensor) -> Tensor:
    """(..., m m): those of each two columns of standardized tasks, which level off far outside."""
    alpha = alpha.clamp(-_FAR, _FAR)
    return (alpha.unsqueeze(-1) * alpha.unsqueeze(-2)).flatten(-2)


class OutputScale(Affine):
    """The scaling of a y that is not affine: (warp(y / amplitude) - shift) / scale.

    A knee makes a channel's scale logarithmic.

    Args:
        sign: 1 for a channel that is never negative, -1 for one that is never positive, or 0.
        growth: (2 + m + q, C), or with m m more rows. The logarithm of a sample's amplitude is
            linear in 1, the logarithm of `Radial.divisor`, the standardized alpha and u, and the
            `products` of alpha. The methods then need the result of `Scaling.amplitude`.
    """

    sign: Tensor  # (C,)
    growth: Tensor | None

    def __init__(
        self,
        shift: Any,
        scale: Any,
        low: Any,
        high: Any,
        knee: Any,
        sign: Tensor,
        growth: Any = None,
    ) -> None:
        super().__init__(shift, scale, low, high, knee)
        if sign.shape != self.shift.shape or (sign != sign.sign()).any():
            raise ValueError("the sign of each channel must be 1, -1 or 0")
        self.register_buffer("sign", sign.double().clone())
        self.register_buffer("growth", None if growth is None else growth.double().clone())

    def _given(self, amplitude: Tensor | None) -> Tensor | float:
        if amplitude is None and self.growth is not None:
            raise ValueError(
                "this y is scaled by its amplitude; pass `scaling.amplitude(alpha, u)`"
            )
        return 1.0 if amplitude is None else amplitude

    def warped(self, values: Tensor, amplitude: Tensor | None = None) -> Tensor:
        return warp(values.double() / self._given(amplitude), self.knee)

    def restore(self, values: Tensor, amplitude: Tensor | None = None) -> Tensor:
        return super().restore(values) * self._given(amplitude)

    def unit(self, values: Tensor, amplitude: Tensor | None = None) -> Tensor:
        return super().unit(values / self._given(amplitude)) * self._given(amplitude)

    def signed(self, y: Tensor) -> Tensor:
        """Physical values, with zero for those of the wrong sign."""
        return torch.where(y * self.sign < 0, 0, y)

    def clipped(self, standardized: Tensor, clip: float, amplitude: Tensor | None) -> Tensor:
        bound = self.standardize(torch.full_like(self.shift, clip), amplitude)
        return standardized.clamp(-bound - 2 * self.shift / self.scale, bound)  # the warp is odd


class Scaling(nn.Module):
    """One `Affine` for each of a model's arguments and for its output."""

    def __init__(self, *, alpha: Affine | None, u: Affine | None, x: Affine, y: Affine) -> None:
        super().__init__()
        if y.knee is not None and not isinstance(y, OutputScale):
            raise ValueError("y cannot be warped by an Affine; that takes an OutputScale")
        self.alpha, self.u, self.x, self.y = alpha, u, x, y

    def amplitude(
        self, alpha: Tensor | None, u: Tensor | None, standardized: bool = False
    ) -> Tensor | None:
        """(..., 1, C): the size that y is divided by in each sample, or None if there is none."""
        if (growth := getattr(self.y, "growth", None)) is None:
            return None
        total, m, q = growth[0], *(0 if rows is None else rows.shape[-1] for rows in (alpha, u))
        if alpha is not None and self.alpha is not None:
            alpha = alpha.double() if standardized else self.alpha.standardize(alpha)
            total = total + alpha @ growth[2 : 2 + m]
            if len(growth) > 2 + m + q:
                total = total + products(alpha) @ growth[2 + m + q :]
        if u is not None and self.u is not None:
            u = u.double() if standardized else self.u.standardize(u)
            total = total + u @ growth[2 + m : 2 + m + q]
            if isinstance(self.u, Radial):
                total = total + self.u.divisor(u).log() * growth[1]
        return total.exp().unsqueeze(-2)

    def output_kinds(self) -> list[str]:
        """For each channel, "linear", "log" or "amplitude". A "log" may have an amplitude too."""
        knee, growth = self.y.knee, getattr(self.y, "growth", None)
        kinds = ["linear"] * len(self.y.shift)
        for channel in range(len(kinds)):
            if knee is not None and knee[channel] > 0:
                kinds[channel] = "log"
            elif growth is not None and growth[:, channel].any():
                kinds[channel] = "amplitude"
        return kinds


def read_scaling(tensors: Mapping[str, Tensor], sizes: Mapping[str, int | None]) -> Scaling | None:
    """The scaling in a model's state dict, for arrays with these numbers of columns."""

    def affine(name: str, size: int | None) -> Any:
        if size is None:
            return None
        table = tensors[f"scaling.{name}.table"]
        if table.shape not in ((4, size), (4, 1)) or table.dtype != torch.float64:
            raise ValueError(f"the scaling of {name} must be float64 of shape (4, {size})")

        def optional(key: str, *rows: int) -> Tensor | None:
            found = tensors.get(f"scaling.{name}.{key}")
            shapes = [(count, *table.shape[1:]) for count in rows] or [table.shape[1:]]
            if found is not None and (found.shape not in shapes or found.dtype != table.dtype):
                what = f"the {key.removesuffix('s')}s of {name}"
                raise ValueError(f"{what} must be float64, one for each column")
            return found

        (shift, scale, low, high), knee = table, optional("knee")
        if name == "u" and (weights := optional("weights")) is not None:
            return Radial(shift, scale, low, high, knee, weights)
        if name == "y" and (sign := optional("sign")) is not None:
            m, q = sizes["alpha"] or 0, sizes["u"] or 0
            growth = optional("growth", 2 + m + q, 2 + m + q + m * m)
            return OutputScale(shift, scale, low, high, knee, sign, growth)
        return Affine(shift, scale, low, high, knee)

    if "scaling.y.table" not in tensors:
        return None
    return Scaling(**{name: affine(name, size) for name, size in sizes.items()})
