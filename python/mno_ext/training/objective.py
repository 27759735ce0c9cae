"""The loss of one step, as a module that DistributedDataParallel can wrap."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from mno_ext.data import Samples
from mno_ext.data.batches import WholeFrames
from mno_ext.models import Surrogate
from mno_ext.training.loss import EvenLoss, FieldLoss, RelativeLoss
from mno_ext.training.physics import PhysicsLoss
from mno_ext.training.rehearsal import Rehearsal


class Objective(nn.Module):
    """`weight` is this process's number of samples over the mean number."""

    def __init__(
        self,
        model: Surrogate,
        loss: RelativeLoss | EvenLoss | None,
        physics: PhysicsLoss | None,
        weight: float,
        rehearsal: Rehearsal | None = None,
    ) -> None:
        super().__init__()
        self.rehearsal = rehearsal
        self.model, self.loss, self.physics, self.weight = model, loss, physics, weight

    def forward(self, batch: Samples) -> tuple[Tensor, Tensor]:
        """The loss to minimise, and the data's part of it for the record."""
        grid: Any = getattr(self.model, "grid", None)
        with grid.given(batch.numbers) if isinstance(batch, WholeFrames) else nullcontext():
            loss, recorded = self._of_data(batch)
        if self.weight != 1:
            loss, recorded = loss * self.weight, recorded * self.weight
        terms = (term() for term in (self.physics, self.rehearsal) if term is not None)
        return sum(terms, loss), recorded

    def _of_data(self, batch: Samples) -> tuple[Tensor, Tensor]:
        if isinstance(self.loss, FieldLoss):
            return self.loss.terms(batch)
        loss = self.model(*batch, standardized=True) if self.loss is None else self.loss(batch)
        return loss, loss.detach()
