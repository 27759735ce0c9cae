"""The optimisation loop: the budget, the schedule, validation and the best weights."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from tqdm import tqdm

from mno_ext.data.batches import Batches
from mno_ext.models import OperatorModel
from mno_ext.training.constraints import Constraints
from mno_ext.training.history import Record
from mno_ext.training.soap import Soap

WARM_UP_STEPS = 50
# A run validates this many times at most, and at most once in so many steps.
VALIDATIONS = 40
STEPS_BETWEEN_VALIDATIONS = 20
# Between two validations, the weights are averaged over every so many steps.
STEPS_BETWEEN_AVERAGES = 4
# Predicting the mean has a loss of 1. A run that ends this many times worse has diverged.
DIVERGED_LOSS = 10.0


class DivergenceError(RuntimeError):
    """Training blew up, so there is no model."""


class Budget:
    """Seconds from now on, or a number of steps."""

    def __init__(self, seconds: float | None, steps: int | None) -> None:
        if (seconds is None) == (steps is None):
            raise ValueError("give seconds or steps, not both")
        if seconds is not None and not 0 < seconds < math.inf:
            raise ValueError(f"seconds must be positive and finite, got {seconds}")
        if steps is not None and not (1 <= steps < math.inf and steps == int(steps)):
            raise ValueError(f"steps must be a positive integer, got {steps}")
        self.seconds, self.steps = seconds, steps
        self.started = time.perf_counter()

    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    def remainder(self, reserve: float) -> Callable[[int], float]:
        """Maps the steps done to the share used of what is left now, less `reserve` seconds."""
        steps, start = self.steps, self.elapsed()
        if steps is not None:
            return lambda done: done / steps
        assert self.seconds is not None
        span = max(self.seconds - start - reserve, 1e-9)
        return lambda done: (self.elapsed() - start) / span


@torch.no_grad()
def validation_loss(model: OperatorModel, batches: Batches) -> float:
    """The mean over samples of each sample's mean squared error."""
    model.eval()
    losses = []
    for alpha, u, x, y, mask in batches.sweep():
        errors = (model(alpha, u, x, standardized=True) - y).double().square()
        errors = errors if model.channels is None else errors.mean(-1)
        losses.append(errors.mean(-1) if mask is None else (errors * mask).sum(-1) / mask.sum(-1))
    return float(torch.cat(losses).mean())


class _Average:
    """The mean of the weights over some steps, which lacks the noise of a high rate."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters, self.count = parameters, 0
        self.means = [parameter.detach().clone() for parameter in parameters]

    @torch.no_grad()
    def add(self) -> None:
        self.count += 1
        torch._foreach_lerp_(self.means, self.parameters, 1 / self.count)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Inside the block, the parameters hold their means."""
        latest = [parameter.detach().clone() for parameter in self.parameters]
        with torch.no_grad():
            torch._foreach_copy_(self.parameters, self.means)
            yield
            torch._foreach_copy_(self.parameters, latest)


def optimise(
    model: OperatorModel,
    optimiser: Soap,
    train: Batches,
    validation: Batches,
    *,
    budget: Budget,
    learning_rate: float,
    constraints: Constraints,
    bar: tqdm,
) -> list[Record]:
    """Train until the budget is spent. However that ends, the model has its best weights."""
    before = budget.elapsed()
    first_loss = validation_loss(model, validation)
    used = budget.remainder(reserve=budget.elapsed() - before)  # for the last validation
    records: list[Record] = []
    best_loss, best_weights = math.inf, _weights(model)
    step, share = 0, 0.0
    try:
        while share < 1:
            model.train()
            start, until = step, share + 1 / VALIDATIONS
            total = torch.zeros((), device=train.device)
            average = _Average(optimiser.parameters)
            while share < 1 and (share < until or step < start + STEPS_BETWEEN_VALIDATIONS):
                alpha, u, x, y, mask = batch = train.draw()
                loss = model(alpha, u, x, target=y, mask=mask, standardized=True)
                loss.backward()
                total += loss.detach()
                constraints.mask_gradient()
                warm_up = min(1.0, max((step + 1) / WARM_UP_STEPS, 5 * share))
                optimiser.step(learning_rate * warm_up * (1 - share))
                step += 1
                share = used(step)
                constraints.apply(batch, share)
                if step % STEPS_BETWEEN_AVERAGES == 0:
                    average.add()
                bar.update(min(share, 1.0) - bar.n)

            # At the end the rate is zero, so the last weights have no noise to average away.
            with average.in_place() if share < 1 else nullcontext():
                constraints.apply(batch, share)
                held_out = validation_loss(model, validation)
                train_loss = float(total) / (step - start)
                record = Record(step, budget.elapsed(), train_loss, held_out, constraints.met)
                _check_convergence(record, first_loss if share >= 1 else math.inf)
                records.append(record)
                if record.eligible and held_out <= best_loss:
                    best_loss, best_weights = held_out, _weights(model)
            bar.set_postfix_str(
                f"step {step}, loss {record.train_loss:.2e}, validation {held_out:.2e}", False
            )
    finally:
        model.load_state_dict(best_weights)
        model.eval()
    return records


def _weights(model: OperatorModel) -> dict[str, Tensor]:
    return copy.deepcopy(model.state_dict())


def _check_convergence(record: Record, first_loss: float) -> None:
    limit = DIVERGED_LOSS * max(1.0, first_loss)
    finite = math.isfinite(record.train_loss) and math.isfinite(record.validation_loss)
    if not finite or min(record.train_loss, record.validation_loss) > limit:
        raise DivergenceError(
            f"training diverged: at step {record.step} the loss is {record.train_loss:.3g}, and "
            f"{record.validation_loss:.3g} on validation. Lower the learning rate, and look for "
            "outliers in the data"
        )
