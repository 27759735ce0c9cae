"""The support of the query points."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..records import check_shapes
from ..scaling import warp
from .findings import DOMAIN, Finding
from .ranges import UNBOUNDED, Ranges, any_counted, unwarp


@dataclass(frozen=True, eq=False)
class Domain:
    """Ranges for each axis and, if the points do not fill their box, the cells that they do fill.

    Looking up a cell costs far less than the model's own work at a point; a search would not.
    """

    ranges: Ranges
    knee: Tensor | None = None  # (d,): the cells divide each axis's seen range evenly, once warped
    cells: Tensor | None = None  # booleans, with an axis for each coordinate

    def check(self, axes: int) -> None:
        self.ranges.check(axes)
        if self.cells is not None:
            check_shapes(self, knee=(axes,))
            check_shapes(self, torch.bool, cells=(None,) * axes)

    def judge(
        self, x: Tensor, counted: Tensor, titles: list[str], periodic: Collection[int]
    ) -> Iterator[Finding]:
        """For points (1 or B, J, d), of which (B, J) are `counted`."""
        ranges = _without(self.ranges, list(periodic))
        yield from ranges.judge("x", x, counted, titles.__getitem__)
        if self.cells is None or self.knee is None:
            return
        cells, index = self.cells, torch.zeros(x.shape[:2], dtype=torch.long)
        for axis in periodic:
            cells = cells.any(axis, keepdim=True)
        for axis, count in enumerate(cells.shape):
            knee = self.knee[axis]
            low, high = warp(ranges.ends[axis, 1:3], knee).tolist()
            edges = unwarp(torch.linspace(low, high, count + 1, dtype=x.dtype)[1:-1], knee)
            index = index * count + torch.bucketize(x[..., axis].contiguous(), edges)
        new = ~cells.flatten()[index]

        def example(row: int) -> str:
            point = x[row % len(x), new[row % len(x)] & counted[row]][0].tolist()
            place = ", ".join(f"{t} = {value:.6g}" for t, value in zip(titles, point, strict=True))
            return f"{place}, with no training point nearby"

        yield Finding(("x",), DOMAIN, any_counted(new, counted), example)


def _without(ranges: Ranges, axes: list[int]) -> Ranges:
    """Ranges that allow anything along these axes."""
    ends = ranges.ends.clone()
    ends[axes, 0], ends[axes, 3] = -UNBOUNDED, UNBOUNDED
    return Ranges(ends, ranges.gaps[~torch.isin(ranges.gaps[:, 0].long(), torch.tensor(axes))])
