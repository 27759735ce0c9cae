"""A channel's values on the mesh, as coefficients that a kernel can learn."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mno_ext.data.subsets import random_part
from mno_ext.models import warp
from mno_ext.training.decades import NOISE, ZERO
from mno_ext.training.kernel.features import principal_components
from mno_ext.training.outputs import DEEP_KNEE

_NEGLIGIBLE = 1e-8  # a mode's spread, relative to the channel's
_VALUES = 1 << 20  # that show a typical size
# Below these ratios of the largest value or size to the least, another scale changes nothing.
LOG_RATIO, SIZE_RATIO = 1.2, 1.5


class Scale(NamedTuple):
    knee: float = 0.0  # of asinh(y / knee), if it is positive
    is_sized: bool = False  # whether each run is divided by its root mean square

    @property
    def kind(self) -> str:
        return "log" if self.knee else "amplitude" if self.is_sized else "linear"


def sign_of(y: Tensor) -> int:
    """1 or -1 for values that come near zero and never pass it, and otherwise 0."""
    for sign in (1, -1):
        low, high = (sign * y).aminmax()
        if -NOISE * high <= low < high / 2:
            return sign
    return 0


def possible_scales(y: Tensor, wanted: str, name: str) -> list[Scale]:
    """For one channel (n, J), the plainest first."""
    magnitudes, sizes = y.abs(), relative_sizes(y)
    if (low := y.min()) == (high := y.max()):
        return [Scale()]
    peaks = magnitudes.amax(1, keepdim=True)
    some = random_part(peaks[:, 0].nonzero()[:, 0], max(1, _VALUES // y.shape[1]))
    typical = float(magnitudes[some][magnitudes[some] > NOISE * peaks[some]].median())
    is_strict = low.sign() == high.sign() and bool((magnitudes > ZERO * peaks).all())
    logs = [Scale(DEEP_KNEE * typical if is_strict else typical / 30)]
    sized = [Scale(0.0, True)] if y.shape[1] > 1 and sizes.min() > 0 else []
    if wanted == "log" and not (is_strict or sign_of(y)):
        raise ValueError(
            f"{name} has both signs, so output_scale cannot be log for it; try amplitude, or give "
            "one scale for each channel"
        )
    if wanted != "auto":
        return {"log": logs, "amplitude": sized or [Scale()], "linear": [Scale()]}[wanted]
    found = [Scale()] + sized * bool(sizes.max() > SIZE_RATIO * sizes.min())
    found += logs * bool(
        magnitudes.max() > LOG_RATIO * magnitudes.min() and (is_strict or sign_of(y))
    )
    return found + [Scale(typical)] * bool(magnitudes.max() > 5 * typical)


def relative_sizes(y: Tensor) -> Tensor:
    """(n,): the norm of each run of (n, ...), over the largest value, so that none overflows."""
    return (y / y.abs().max().clamp(min=1e-300)).flatten(1).norm(dim=1)


def relative_error(predicted: Tensor, y: Tensor) -> Tensor:
    """(n,) for runs (n, J). A run that is small only by passing through zero counts no more."""
    peak = y.abs().max().clamp(min=1e-300)
    sizes = relative_sizes(y)
    if not (y.min() > 0 or y.max() < 0):
        sizes = sizes.maximum(0.1 * sizes.median() if y.shape[1] > 1 else 0.3 * sizes.median())
    errors = ((predicted - y) / peak).norm(dim=1) / sizes.where(
        sizes > 0, sizes.max().clamp(min=1e-300)
    )
    return errors.nan_to_num(1e30, 1e30)


class Channel(NamedTuple):
    """Standardized values are `exp(a[0]) * (table[:, 0] + table[:, 1:] @ a[1:]) - offset`."""

    scale: Scale
    shift: float
    unit: float
    offset: float
    table: Tensor  # (J, 1 + N); each mode has a root mean square of 1
    coefficients: Tensor  # (n, 1 + N)

    @classmethod
    def of(cls, y: Tensor, scale: Scale, most_modes: int) -> "Channel":
        values = warp(y, y.new_tensor(scale.knee)) if scale.knee else y
        shift, peak = float(values.mean()), float(values.abs().max()) or 1.0
        unit = peak * float(((values - shift) / peak).square().mean().sqrt())
        if not unit > 1e-15 * peak:
            shift, unit = float(values[0, 0]), 1e-6 * peak
        offset = shift / unit if scale.is_sized else 0.0
        values, sizes = (values - shift) / unit + offset, torch.ones_like(y[:, :1])
        if scale.is_sized:
            values = values / (sizes := values.square().mean(1, keepdim=True).sqrt())
        mean, root = values.mean(0), math.sqrt(y.shape[1])
        spreads, axes = principal_components(values := values - mean, most_modes)
        axes = axes[spreads > _NEGLIGIBLE * root]
        table = torch.cat([mean[None], axes * root]).T
        return cls(
            scale, shift, unit, offset, table, torch.cat([sizes.log(), values @ axes.T / root], 1)
        )

    def restore(self, coefficients: Tensor) -> Tensor:
        values = self.table[:, 0] + coefficients[:, 1:] @ self.table[:, 1:].T
        values = (coefficients[:, :1].exp() * values - self.offset) * self.unit + self.shift
        return self.scale.knee * values.sinh() if self.scale.knee else values
