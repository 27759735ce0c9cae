"""The loss of one step, as a module that DistributedDataParallel can wrap."""

from torch import Tensor, nn

from mno_ext.data import Samples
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
        if isinstance(self.loss, FieldLoss):
            loss, recorded = self.loss.terms(batch)
            return loss * self.weight, recorded * self.weight
        if self.loss is None:
            alpha, u, x, y, mask = batch
            loss = self.model(alpha, u, x, target=y, mask=mask, standardized=True)
        else:
            loss = self.loss(batch)
        if self.weight != 1:
            loss = loss * self.weight
        terms = (term() for term in (self.physics, self.rehearsal) if term is not None)
        return sum(terms, loss), loss.detach()
