"""The supported combinations of some features: near their span, and near one of their rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..records import check_shapes


@dataclass(frozen=True, eq=False)
class Cloud:
    """The principal axes of training rows, and some of those rows in the leading axes."""

    mean: Tensor  # (k,)
    axes: Tensor  # (r, k) float32, orthonormal
    variances: Tensor  # (r,)
    floor: float  # the variance that is added in every direction, also outside those axes
    limit: float  # of `distance`
    rows: Tensor  # (n, l) float32, l <= r
    reach: float  # of `separation`

    def check(self, features: int) -> None:
        rank = len(self.axes)
        check_shapes(self, mean=(features,), variances=(rank,))
        check_shapes(self, torch.float32, axes=(rank, features), rows=(None, None))
        if self.rows.shape[1] > rank or not min(self.floor, self.limit, self.reach) > 0:
            raise ValueError("a cloud of the support needs positive limits, and axes for its rows")

    def place(self, features: Tensor) -> Tensor:
        """(B, l): the coordinates in which `rows` are given."""
        return (features - self.mean) @ self.axes[: self.rows.shape[1]].T.double()

    def whitened(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The parts along the axes (B, r) and outside them (B, k), in standard deviations."""
        centred, axes = features - self.mean, self.axes.double()
        along = centred @ axes.T
        rest = torch.addmm(centred, along, axes, alpha=-1)
        return along / (self.variances + self.floor).sqrt(), rest / self.floor**0.5

    def distance(self, features: Tensor) -> Tensor:
        """(B,): Mahalanobis's distance, which is large outside the span of the training rows."""
        along, rest = self.whitened(features)
        return along.norm(dim=1).hypot(rest.norm(dim=1))

    def separation(self, features: Tensor) -> Tensor:
        """(B,): the distance to the nearest row."""
        if not self.rows.numel():
            return features.new_zeros(len(features))
        return torch.cdist(self.place(features).float(), self.rows).amin(1).double()

    def excess(self, features: Tensor, snapped: Tensor) -> Tensor:
        """(B,): above 1 for a row that is not supported. `snapped` is as `Features` gives it."""
        ratio = (self.distance(features) / self.limit).maximum(
            self.separation(snapped) / self.reach
        )
        return ratio.nan_to_num(nan=torch.inf, posinf=torch.inf)

    def culprits(self, features: Tensor, snapped: Tensor) -> Tensor:
        """(k,): how much each feature of one unsupported row (1, k) adds to its excess."""
        if not self.distance(features) <= self.limit:
            along, rest = self.whitened(features)
            along = along / (self.variances + self.floor).sqrt()
            return (along @ self.axes.double() + rest / self.floor**0.5)[0].square()
        steps = self.place(snapped) - self.rows
        return (steps[steps.norm(dim=1).argmin()] @ self.axes[: steps.shape[1]].double()).square()
