"""The benchmark's models and data."""

from dataclasses import dataclass, replace

import torch
from timing import Step
from torch import Tensor

import mno_ext as mno
from mno_ext.models import OperatorModel
from mno_ext.training.soap import Soap

ALPHA_DIM, U_DIM, X_DIM, CLIP = 16, 64, 2, 3.0
TRAINING_STEPS, WARM_UP_STEPS, TRAINING_RATE = 300, 50, 0.004


def _wave(alpha: Tensor, u: Tensor, x: Tensor) -> Tensor:
    """A travelling wave, whose speed alpha sets and whose height u sets."""
    speed, height = 1 + alpha[..., :1] / 4, 1 + u[..., :1] / 4
    return height * torch.sin(torch.pi * (x[..., 1] - speed * x[..., 0]))


@dataclass(frozen=True)
class Workload:
    tasks: int
    inputs: int
    points: int
    shared: bool
    ranks: tuple[int, int, int]
    width: int
    density: float | None = None
    activation: str = "gelu"  # as `fit` chooses
    depth: int = 3
    u_dim: int = U_DIM
    channels: int | None = None

    def model(self, device: str) -> mno.SeparableMNO:
        torch.manual_seed(0)
        model = mno.SeparableMNO(
            ALPHA_DIM,
            self.u_dim,
            X_DIM,
            self.ranks,
            self.width,
            self.depth,
            self.activation,
            clip=CLIP,
            channels=self.channels,
        )
        return (model if self.density is None else model.pruned(self.density)).to(device)

    def trained_model(self, device: str) -> mno.SeparableMNO:
        """After the optimiser of `fit` has taught it `_wave`, so that no time rests on the small
        activations of a new model."""
        model, batch = self.model("cpu"), replace(self, tasks=16, inputs=8, points=32)
        optimiser = Soap(model.parameters())
        for step in range(TRAINING_STEPS):
            model(*batch.data("cpu")).backward()
            optimiser.step(TRAINING_RATE * min(step / WARM_UP_STEPS, 1 - step / TRAINING_STEPS))
        return model.to(device)

    def data(self, device: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """alpha, u, x and the target."""
        samples = self.tasks, self.inputs
        alpha = torch.randn(self.tasks, 1, ALPHA_DIM, device=device)
        u = torch.randn(*samples, self.u_dim, device=device)
        x = torch.rand(*(() if self.shared else samples), self.points, X_DIM, device=device)
        y = _wave(alpha, u, x)
        return alpha, u, x, torch.stack([y] * self.channels, -1) if self.channels else y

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
            hidden + w * (self.u_dim + h)
        )
        trunk = self.points * (1 if self.shared else samples) * (hidden + w * X_DIM)
        return 6.0 * (theta + branches + trunk + samples * w * (n + self.points))


def make_step(model: OperatorModel, data: tuple[Tensor, ...], train: bool, backend: str) -> Step:
    """A training step on alpha, u, x and the target, or else a prediction."""

    def step() -> None:
        with mno.backend(backend), torch.set_grad_enabled(train):
            if train:
                model.zero_grad()
                model(*data).backward()
            else:
                model(*data[:3])

    return step


_SCATTERED = Workload(32, 16, 512, False, (32, 64, 64), 64)
WORKLOADS = {
    "scattered": _SCATTERED,
    "small": Workload(16, 8, 128, False, (32, 64, 64), 64),
    "grid": Workload(32, 8, 8192, True, (16, 64, 128), 128),
    "sparse": Workload(256, 16, 64, True, (256, 256, 256), 64, density=0.001),
    "awkward": Workload(32, 11, 777, False, (31, 61, 67), 96),
    "scattered-relu": replace(_SCATTERED, activation="relu"),
    "large": replace(_SCATTERED, tasks=16 * 32),
}
