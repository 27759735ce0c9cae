"""The training of one step network: its windows, its optimiser, and how far it is unrolled."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch

from mno_ext.models import Rollout, Surrogate
from mno_ext.models.spectral import spectral_part
from mno_ext.training import spectral
from mno_ext.training.auto.job import Job
from mno_ext.training.budget import Budget
from mno_ext.training.constraints import Constraints
from mno_ext.training.history import Record
from mno_ext.training.loop import Trainer
from mno_ext.training.rollout.held import Held
from mno_ext.training.rollout.objective import Objective, Validation
from mno_ext.training.rollout.steps import choose_recipe
from mno_ext.training.rollout.windows import Coded, Windows
from mno_ext.training.soap import Soap

# By whether the state is on a grid: the validations of a run, the rollouts of each and their steps,
# and the most steps in a window.
VALIDATIONS, ROLLOUTS = {False: 16, True: 6}, {False: 128, True: 8}
HORIZON, MOST_UNROLLED = {False: 128, True: 16}, {False: 16, True: 4}
# Windows grow by this factor when the error of one step has stopped falling while above this share
# of the change, as noise makes it; or when rollouts stay above this mean square although it is not.
GROWTH, STALLED, NOISY, UNSTABLE = 4, 0.8, 0.03, 0.1
ADAPTING_RATE = 0.3


def unrolled(records: Sequence[Record], change: float, most: int) -> int:
    """The steps in a window after these validations. `change` is a step's mean square."""
    steps = 1
    for earlier, later in pairwise(records):
        is_noisy = later.train_loss > max(STALLED * earlier.train_loss, NOISY**2 * change)
        is_unstable = later.validation_loss > max(STALLED * earlier.validation_loss, UNSTABLE)
        steps = min(most, steps * GROWTH) if is_noisy or is_unstable else steps
    return steps


class Course:
    def __init__(
        self,
        job: Job,
        model: Rollout,
        held: Held,
        coded: Coded,
        budget: Budget,
        cores: int,
        is_adapting: bool = False,
    ) -> None:
        self.model, self.on_grid = model.to(job.device), spectral_part(model) is not None
        like, first = model._like(), model.timing.lead * coded.stride
        coded = coded._replace(
            fixed=coded.fixed.to(like), signals=coded.signals.to(like), states=coded.states.to(like)
        )
        seed = job.options.seed + (job.processes.rank << 32)
        self.train = Windows(
            model, coded, held.allowed(held.trains, first), seed, favours_rare=not self.on_grid
        )
        self.held_out = Windows(model, coded, held.allowed(held.validates, first))
        if not (len(self.train.starts) and len(self.held_out.starts)):
            raise ValueError(
                f"a history of {model.history} needs that many whole frames in a row, and one more"
            )
        self.validation = Validation(self.held_out, ROLLOUTS[self.on_grid], HORIZON[self.on_grid])
        self.job, self.budget, self.is_adapting = job, budget, is_adapting
        self.recipe = choose_recipe(model, cores)
        rate = self.recipe.learning_rate * (ADAPTING_RATE if is_adapting else 1)
        self.rate, self.train.size = job.options.learning_rate or rate, self.recipe.batch
        self.change = float(model.sizes.gain.square().mean())

    @cached_property
    def trainer(self) -> Trainer:
        job, model, recipe = self.job, self.model, self.recipe
        rehearses = self.is_adapting and not job.options.forget
        kept = model.trained.rows.to(model._like()) if rehearses else None
        optimiser = Soap(
            [each for each in model.parameters() if each.requires_grad],
            stacked=spectral.stacked_parameters(model),
            weight_decay=recipe.weight_decay,
            bases_every=recipe.bases_every,
        )
        objective: Any = Objective(model, self.validation, self.on_grid, kept)
        batches: list[Any] = [self.train, self.validation]  # they stand in for those of samples
        trainer = Trainer(
            *(
                objective,
                optimiser,
                Constraints(model),
                batches[0],
                batches[1],
                self.budget,
                job.processes,
            ),
            job.options.callback,
            self._after,
        )
        trainer.validations = VALIDATIONS[self.on_grid]
        return trainer

    def use(self, step: Surrogate) -> None:
        """Put another step in the model."""
        self.model.step = step
        stepper = self.train.stepper._replace(step=self.model.stepper().step)
        self.train.stepper = self.held_out.stepper = self.validation.stepper = stepper

    def _after(self, _: Record) -> float:
        """Set the windows after a validation, and return the weight decay."""
        most = min(MOST_UNROLLED[self.on_grid], self.validation.steps)
        self.train.steps = steps = unrolled(
            self.trainer.records, self.change * self.validation.unit**2, most
        )
        self.train.size = max(2, round(self.recipe.batch / steps**0.6))
        return self.recipe.weight_decay

    @torch.no_grad()
    def step_error(self, windows: Windows) -> float:
        """Relative to the usual change."""
        window = windows.sample(16 if self.on_grid else 1024)
        return float((window.rolled(windows.stepper).square().mean() / self.change).sqrt())
