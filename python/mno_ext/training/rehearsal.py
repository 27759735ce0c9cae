"""Keeps an adapted model's old tasks, by training on what it predicted for them before."""

from typing import Any

import torch
from torch import Tensor

from mno_ext.data.batches import BatchShape
from mno_ext.models import Surrogate
from mno_ext.models.datasets import evaluating
from mno_ext.training import start
from mno_ext.training.old_tasks import OldSamples, least_loss

BATCH = BatchShape(64, 4, 256)
HELD_OUT = 0.1  # of the old samples, to measure the drift
# The old samples weigh this much over the model's old loss, so that an accurate model is held
# more tightly. Noise in the new samples makes them weigh more.
FIRMNESS, LEAST_WEIGHT, MOST_WEIGHT = 1e-4, 2.0, 1e3
# Weights from before the end of a run are kept only with a drift below this share of that loss.
SMALL_DRIFT = 0.5


class Rehearsal:
    """The mean squared change of the outputs on `old` samples, as a loss."""

    def __init__(self, model: Surrogate, old: OldSamples, seed: int) -> None:
        self.model, self.old_loss, data = model, least_loss(model), old.data
        firmness = max(FIRMNESS, old.noise) / self.old_loss
        self.weight = old.share * min(MOST_WEIGHT, max(LEAST_WEIGHT, firmness))
        samples, cut = torch.arange(len(data)), len(data) - round(HELD_OUT * len(data) + 0.5)
        self.train = start.training_batches(model, data, samples[: max(1, cut)], BATCH, seed, None)
        self.held_out = start.validation_batches(model, data, samples[cut:], BATCH, 0, None)

    def __call__(self) -> Tensor:
        return self.weight * self.model(*self.train.draw(), standardized=True)

    @torch.no_grad()
    def drift(self) -> float:
        """The loss on old samples that no step has seen."""
        with evaluating(self.model):
            losses = [self.model(*batch, standardized=True) for batch in self.held_out.sweep()]
        return float(torch.stack(losses).mean())

    def holds(self) -> bool:
        """Whether the present weights have surely kept the old tasks."""
        return self.drift() <= SMALL_DRIFT * self.old_loss

    def state_dict(self) -> dict[str, Any]:
        return self.train.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.train.load_state_dict(state)
