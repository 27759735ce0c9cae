"""What the optimisation loop is given in place of batches, a loss and validation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mno_ext.data import Samples
from mno_ext.models import Surrogate
from mno_ext.training.loop import Trainer
from mno_ext.training.physics import draw
from mno_ext.training.unlabelled.terms import Term


class Draws:
    """Random batches, one for each term."""

    def __init__(self, terms: Sequence[Term], samples: list[Tensor], seed: int, device: Any):
        self.terms, self.samples, self.device = terms, samples, device
        self.rng = np.random.default_rng([seed, 2])

    def draw(self) -> list[Samples]:
        return [
            term.batch(term.data, *draw(self.rng, term.data, samples), self.device)
            for term, samples in zip(self.terms, self.samples, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        return self.rng.bit_generator.state  # type: ignore[return-value]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state


class Residuals(nn.Module):
    """The `Objective` of such a run: the mean squares of the residuals, each times its factor."""

    loss = physics = rehearsal = None

    def __init__(self, model: Surrogate, terms: Sequence[Term], factors: list[float]) -> None:
        super().__init__()
        self.model, self.terms, self.factors = model, terms, factors

    def forward(self, batches: Sequence[Samples]) -> tuple[Tensor, Tensor]:
        found = [
            (term.weight, residual)
            for term, batch in zip(self.terms, batches, strict=True)
            for residual in term.residuals(self.model, batch)
        ]
        pairs = zip(found, self.factors, strict=True)
        squares = [weight * (factor * r.double()).square().mean() for (weight, r), factor in pairs]
        loss = torch.stack(squares).sum().to(self.model._like().dtype)
        return loss, loss.detach()


class ResidualTrainer(Trainer):
    def __init__(self, objective: Any, held_out: list[Samples], *arguments: Any) -> None:
        self.residuals, self.held_out = objective, held_out
        super().__init__(objective, *arguments)

    def validation_loss(self) -> float:
        self.model.eval()
        with torch.enable_grad():  # a residual may differentiate by itself
            return self.processes.mean(float(self.residuals(self.held_out)[1]))[0]

    def _validate(self, batch: Any) -> str:
        return super()._validate(batch).replace("validation", "held-out residual")
