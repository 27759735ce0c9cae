"""The supported values of each column on its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..records import check_shapes
from ..scaling import Affine, warp
from .findings import GAP, RANGE, Finding

# An end that nothing passes. A file holds no infinity.
UNBOUNDED = torch.finfo(torch.float64).max
# A constant column is matched to this share of its value, which allows for six printed digits.
ROUNDING = 1e-5


@dataclass(frozen=True, eq=False)
class Ranges:
    """An interval for each column, less some gaps. All values are physical."""

    ends: Tensor  # (c, 4): the lowest supported, the lowest and highest seen, the highest supported
    gaps: Tensor  # (g, 5): the column, the last seen and supported, the next supported and seen

    def check(self, columns: int) -> None:
        check_shapes(self, ends=(columns, 4), gaps=(None, 5))
        if ((self.gaps[:, 0] < 0) | (self.gaps[:, 0] >= columns)).any():
            raise ValueError("a gap of the support names no column")

    def beyond(self, values: Tensor) -> Tensor:
        return (values < self.ends[:, 0]) | (values > self.ends[:, 3])

    def judge(
        self, role: str, values: Tensor, counted: Tensor, title: Callable[[int], str]
    ) -> Iterator[Finding]:
        """For `values` (1 or B, J, c), at the points that are `counted` (B, J)."""
        across = values[..., self.gaps[:, 0].long()]
        inside = (across > self.gaps[:, 2]) & (across < self.gaps[:, 3])

        def first(new: Tensor, row: int) -> tuple[Tensor, int]:
            point, place = (new[row % len(new)] & counted[row, :, None]).nonzero()[0].tolist()
            return values[row % len(values), point], place

        def past_an_end(row: int) -> str:
            point, column = first(beyond, row)
            _, low, high, _ = self.ends[column].tolist()
            return f"{title(column)} = {point[column]:.6g}, trained on {low:.6g} to {high:.6g}"

        def in_a_gap(row: int) -> str:
            point, gap = first(inside, row)
            column, low, _, _, high = self.gaps[gap].tolist()
            text = f"{title(int(column))} = {point[int(column)]:.6g}"
            return f"{text}, trained on nothing between {low:.6g} and {high:.6g}"

        beyond = self.beyond(values)
        yield Finding((role,), RANGE, any_counted(beyond.any(-1), counted), past_an_end)
        yield Finding((role,), GAP, any_counted(inside.any(-1), counted), in_a_gap)


def any_counted(new: Tensor, counted: Tensor) -> Tensor:
    """(B,), from the points that are `new` (1 or B, J)."""
    return (new & counted).any(1) if new.any() else new.new_zeros(len(counted))


def unwarp(values: Tensor, knee: Tensor) -> Tensor:
    return torch.where(knee > 0, knee * values.sinh(), values).clamp(-UNBOUNDED, UNBOUNDED)


def from_affine(affine: Affine, columns: int, share: float, has_fields: bool) -> Ranges:
    """The ranges of a scaling, widened by `share`, since it does not say how many values it saw."""
    _, scale, low, high = affine.table.cpu().expand(4, columns)
    knee = torch.zeros(()) if affine.knee is None else affine.knee.cpu()
    start, stop = warp(low, knee), warp(high, knee)
    span = stop - start
    if has_fields:  # a sampled function is scaled as a whole, and so judged
        sizes = scale.unique_consecutive(return_counts=True)[1].tolist()
        span = torch.cat([part.max().expand(len(part)) for part in span.split(sizes)])
    # A range wider than that of uniform values of the same spread means tails, which reach further.
    tails = ((span - 12**0.5 * scale) / 2).clamp(min=0).minimum(share * span)
    margin = share * span * torch.where(knee > 0, 0.5, 1) + tails
    margin += ROUNDING * stop.abs() * (span <= 1e-15 * stop.abs())
    ends = [unwarp(start - margin, knee), low, high, unwarp(stop + margin, knee)]
    return Ranges(torch.stack(ends, 1), low.new_zeros(0, 5))
