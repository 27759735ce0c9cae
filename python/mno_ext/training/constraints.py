"""What the weights must obey while they train: bounds, and a theta that thins out."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from mno_ext.data.dataset import Samples
from mno_ext.models import OperatorModel

# The shares of the budget between which theta is pruned, and the number of cuts.
PRUNING_STARTS, PRUNING_ENDS, CUTS = 0.1, 0.6, 50


class Projection(Protocol):
    """What training needs of `mno_ext.theory.Bounds`."""

    @property
    def output(self) -> float | None: ...

    def project(
        self,
        model: OperatorModel,
        alpha: Tensor | None = None,
        u: Tensor | None = None,
        x: Tensor | None = None,
        *,
        standardized: bool = False,
    ) -> None: ...


class Constraints:
    """Holds `model` inside `bounds`, and zeroes the smallest entries of theta until `density`
    of them are left, quickly at first (the cubic schedule of Zhu and Gupta, 2017)."""

    def __init__(
        self, model: Any, bounds: Projection | None = None, density: float | None = None
    ) -> None:
        """With either constraint, `model` must be an `OperatorModel`."""
        self.model, self.bounds = model, bounds
        self.theta: Tensor | None = None if density is None else model.theta
        self.kept: Tensor | None = None  # 1 at the entries of theta that are left, else 0
        self.cuts = CUTS
        if density is not None:
            if self.theta is None:
                raise ValueError(f"density: this {type(model).__name__} has no theta to prune")
            entries = math.prod(model.factors)
            self.target = min(self.theta.numel(), max(1, round(density * entries)))
            self.cuts = 0

    @property
    def met(self) -> bool:
        """Whether pruning is over, so that the weights could be the result."""
        return self.cuts == CUTS

    def state_dict(self) -> dict[str, Any]:
        return {"cuts": self.cuts, "kept": self.kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cuts, kept = state["cuts"], state["kept"]
        self.kept = None if kept is None else kept.to(self.theta)

    def mask_gradient(self) -> None:
        if self.kept is not None and self.theta is not None and self.theta.grad is not None:
            self.theta.grad.mul_(self.kept)

    @torch.no_grad()
    def apply(self, batch: Samples, share: float) -> None:
        """Call after each change of the weights, with the share of the budget that is used."""
        if self.theta is not None:
            if self.kept is not None:
                self.theta.mul_(self.kept)
            due = min(CUTS, int(CUTS * (share - PRUNING_STARTS) / (PRUNING_ENDS - PRUNING_STARTS)))
            if due > self.cuts:
                self.cuts, sizes = due, self.theta.abs().flatten()
                count = self.target + round((len(sizes) - self.target) * (1 - due / CUTS) ** 3)
                kept = torch.zeros_like(sizes).index_fill_(0, sizes.topk(count).indices, 1)
                self.kept = kept.view_as(self.theta)
                self.theta.mul_(self.kept)
        if self.bounds is not None:
            self.bounds.project(self.model, batch.alpha, batch.u, batch.x, standardized=True)
