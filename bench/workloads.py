"""The benchmark's models and data."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

import mno_ext as mno

ALPHA_DIM, U_DIM, X_DIM, CLIP = 16, 64, 2, 3.0


@dataclass(frozen=True)
class Workload:
    tasks: int
    inputs: int
    points: int
    shared: bool
    ranks: tuple[int, int, int]
    width: int
    density: float | None = None
    activation: str = "relu"
    depth: int = 3

    def model(self, device: str) -> mno.SeparableMNO:
        torch.manual_seed(0)
        model = mno.SeparableMNO(
            ALPHA_DIM, U_DIM, X_DIM, self.ranks, self.width, self.depth, self.activation, clip=CLIP
        )
        return (model if self.density is None else model.pruned(self.density)).to(device)

    def data(self, device: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """alpha, u, x and the target."""
        samples = self.tasks, self.inputs
        return (
            torch.randn(self.tasks, 1, ALPHA_DIM, device=device),
            torch.randn(*samples, U_DIM, device=device),
            torch.rand(*(() if self.shared else samples), self.points, X_DIM, device=device),
            torch.randn(*samples, self.points, device=device),
        )

    def operations(self) -> float:
        """The multiplies and adds of one step in the best order of contraction: two for each
        weight and row forward, and twice that backward. Recomputation does not count."""
        p, h, n = self.ranks
        samples, w = self.tasks * self.inputs, self.width
        hidden = (self.depth - 1) * w * w
        theta = self.tasks * p * h * n + samples * h * n
        if self.density is not None:
            theta = round(samples * p * h * n * self.density)
        branches = self.tasks * (hidden + w * (ALPHA_DIM + p)) + samples * (
            hidden + w * (U_DIM + h)
        )
        trunk = self.points * (1 if self.shared else samples) * (hidden + w * X_DIM)
        return 6.0 * (theta + branches + trunk + samples * w * (n + self.points))


_SCATTERED = Workload(32, 16, 512, False, (32, 64, 64), 64)
_GRID = Workload(32, 8, 8192, True, (16, 64, 128), 128)
WORKLOADS = {
    "scattered": _SCATTERED,
    "small": Workload(16, 8, 128, False, (32, 64, 64), 64),
    "grid": _GRID,
    "sparse": Workload(256, 16, 64, True, (256, 256, 256), 64, density=0.001),
    "scattered-gelu": replace(_SCATTERED, activation="gelu"),
    "grid-gelu": replace(_GRID, activation="gelu"),
    "awkward": Workload(32, 11, 777, False, (31, 61, 67), 96),
    "large": replace(_SCATTERED, tasks=16 * 32),
}
