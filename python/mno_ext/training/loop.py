"""The optimisation loop: the schedule, validation, the best weights and the state of it all."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from mno_ext.data import Samples
from mno_ext.data.batches import Batches
from mno_ext.data.stream import StreamedBatches
from mno_ext.models import Surrogate
from mno_ext.training.budget import Budget
from mno_ext.training.checkpoint import Checkpoints, Interrupted, State
from mno_ext.training.constraints import Constraints
from mno_ext.training.history import Record
from mno_ext.training.objective import Objective
from mno_ext.training.processes import Processes
from mno_ext.training.soap import Soap

_BAR = "Training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
WARM_UP_STEPS = 50
# A run validates this many times at most, and at most once in so many steps.
VALIDATIONS = 40
STEPS_BETWEEN_VALIDATIONS = 20
# Between two validations, the weights are averaged over every so many steps.
STEPS_BETWEEN_AVERAGES = 4
AVERAGED_SHARE = 0.2  # of a lead-in
# Predicting the mean has a loss of 1. A run that ends this many times worse has diverged.
DIVERGED_LOSS = 10.0

# Sees the model and the record of each validation. A true result stops the run.
Callback = Callable[[Surrogate, Record], Any]
# From the steps and the seconds so far to the share of a lead-in that is done.
Progress = Callable[[int, float], float]


class DivergenceError(RuntimeError):
    """Training blew up, so there is no model."""


@torch.no_grad()
def validation_loss(model: Surrogate, batches: Batches) -> float:
    """The mean over samples of each sample's mean squared error."""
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

    def state_dict(self) -> State:
        return {"count": self.count} | {str(index): mean for index, mean in enumerate(self.means)}

    def load_state_dict(self, state: State) -> None:
        self.count = state["count"]
        for index, mean in enumerate(self.means):
            mean.copy_(state[str(index)])


@dataclass
class _Position:
    """Where a run is. Shares are of its budget."""

    first_loss: float
    step: int = 0
    share: float = 0.0
    validated_step: int = 0
    validated_share: float = 0.0

    def validation_is_due(self, validations: int) -> bool:
        return self.share >= 1 or (
            self.share >= self.validated_share + 1 / validations
            and self.step >= self.validated_step + STEPS_BETWEEN_VALIDATIONS
        )


class Trainer:
    """Whatever depends on a clock or a signal is agreed, so that no process leaves early."""

    validations = VALIDATIONS

    def __init__(
        self,
        objective: Objective,
        optimiser: Soap,
        constraints: Constraints,
        train: Batches | StreamedBatches,
        validation: Batches,
        budget: Budget,
        processes: Processes,
        callback: Callback | None,
        decay: Callable[[Record], float],
    ) -> None:
        """`decay` gives the weight decay for the steps after a validation."""
        self.decay = decay
        self.model, self.loss, self.physics = objective.model, objective.loss, objective.physics
        self.rehearsal = objective.rehearsal
        self.callback, self.is_stopped = callback, False
        self.objective = processes.wrap(objective)
        self.optimiser, self.constraints = optimiser, constraints
        self.train, self.validation, self.budget, self.processes = (
            train,
            validation,
            budget,
            processes,
        )
        self.records: list[Record] = []
        self.best_weights = _weights(self.model)
        self.average = _Average(optimiser.parameters)
        self.total = torch.zeros((), device=validation.device)  # of the losses since validating
        # It spares a GPU a launch in each pass, but giving it makes torch import sympy, slowly.
        self.one = None if self.total.is_cpu else torch.ones_like(self.total)
        before = budget.elapsed()
        self.at = _Position(first_loss=self.validation_loss())
        self.validation_seconds = budget.elapsed() - before
        if self.physics is not None:
            self.physics.balance(processes)

    def offer_start(self) -> None:
        """Let the weights as they are be the result, if training finds no better."""
        (loss,) = self.processes.mean(float(self._backward(self.train.draw())))
        self.model.zero_grad()
        eligible = self.constraints.met and self.constraints.bounds is None
        self.records.append(Record(0, self.budget.elapsed(), loss, self.at.first_loss, eligible))
        self._call_back()

    def run(self, rate: float, reserve: float, checkpoints: Checkpoints, speaks: bool) -> None:
        """Train until `reserve` seconds are left. However that ends, the best weights are kept."""
        at = self.at
        used = self.budget.remainder(reserve + self.validation_seconds, at.share)
        done = min(1.0, at.share)
        bar = tqdm(total=1.0, initial=done, bar_format=_BAR, mininterval=0.5, disable=not speaks)
        try:
            with bar, checkpoints.catching_signals():
                self.model.train()
                while at.share < 1 and not self.is_stopped:
                    batch = self._step(rate)
                    at.share, signal, due = self.processes.largest(
                        used(at.step), checkpoints.signal, checkpoints.due()
                    )
                    self.constraints.apply(batch, at.share)
                    if at.step % STEPS_BETWEEN_AVERAGES == 0:
                        self.average.add()
                    bar.update(min(at.share, 1.0) - bar.n)
                    if at.validation_is_due(self.validations):
                        bar.set_postfix_str(self._validate(batch), False)
                    due = due or at.share >= 1 or self.is_stopped
                    if checkpoints.path is not None and (signal or due):
                        checkpoints.write(self.state_dict(), needed=bool(signal))
                        if signal:
                            raise Interrupted(int(signal), at.step, checkpoints.path)
        finally:
            self.model.load_state_dict(self.best_weights)
            self.model.eval()

    def lead_in(self, rate: float, progress: Progress) -> float:
        """The first steps of `run`, which leave no record. It returns the validation
        loss of the mean weights over their last part."""
        at, budget, start = self.at, self.budget, self.budget.elapsed()
        used, done = budget.remainder(0.0, 0.0), 0.0
        self.model.train()
        while done < 1:
            self._step(rate)
            done = progress(at.step, budget.elapsed() - start)
            at.share, done = self.processes.largest(min(used(at.step), 0.5), done)
            if done > 1 - AVERAGED_SHARE:
                self.average.add()
        with self.average.in_place():
            loss = self.validation_loss()
        self._start_interval()
        return loss

    def _step(self, rate: float) -> Samples:
        at, batch = self.at, self.train.draw()
        self.total += self._backward(batch)
        self.constraints.mask_gradient()
        warm_up = min(1.0, max((at.step + 1) / WARM_UP_STEPS, 5 * at.share))
        self.optimiser.step(rate * warm_up * (1 - at.share))
        at.step += 1
        return batch

    def _start_interval(self) -> None:
        """From here to the next validation."""
        self.at.validated_step, self.at.validated_share = self.at.step, self.at.share
        self.total.zero_()
        self.average = _Average(self.optimiser.parameters)

    def _backward(self, batch: Samples) -> Tensor:
        loss, data_loss = self.objective(batch)
        loss.backward(self.one)
        return data_loss

    def validation_loss(self) -> float:
        self.model.eval()
        if self.loss is not None:
            return self.processes.mean(self.loss.on_validation(self.validation.sweep()))[0]
        return self.processes.mean(validation_loss(self.model, self.validation))[0]

    def _call_back(self) -> None:
        """The model holds the weights of the last record. The callback's draws change no step."""
        if self.callback is None:
            return
        record, device = self.records[-1], self.validation.device
        self.model.eval()
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            (stops,) = self.processes.largest(bool(self.callback(self.model, record)))
        self.is_stopped = bool(stops) and any(each.eligible for each in self.records)

    def _validate(self, batch: Samples) -> str:
        at = self.at
        self.processes.align(self.optimiser.parameters + self.average.means)
        # At the end the rate is zero, so the last weights have no noise to average away.
        with self.average.in_place() if at.share < 1 else nullcontext():
            self.constraints.apply(batch, at.share)
            held_out = self.validation_loss()
            (loss,) = self.processes.mean(float(self.total) / (at.step - at.validated_step))
            forgets = at.share < 1 and self.rehearsal is not None and not self.rehearsal.holds()
            eligible = self.constraints.met and not self.processes.largest(forgets)[0]
            record = Record(at.step, self.budget.elapsed(), loss, held_out, eligible)
            _check_convergence(record, at.first_loss if at.share >= 1 else math.inf)
            earlier = (other.validation_loss for other in self.records if other.eligible)
            if record.eligible and held_out <= min(earlier, default=math.inf):
                self.best_weights = _weights(self.model)
            self.records.append(record)
            self._call_back()
        self._start_interval()
        self.optimiser.weight_decay = self.decay(record)
        if self.physics is not None:
            self.physics.balance(self.processes)
        self.model.train()
        return f"step {at.step}, loss {loss:.2e}, validation {held_out:.2e}"

    def _shared_parts(self) -> dict[str, Any]:
        names = ("model", "optimiser", "constraints", "average")
        return {name: getattr(self, name) for name in names}

    def state_dict(self) -> State:
        device = self.validation.device
        own = {
            "batches": self.train.state_dict(),
            "physics": None if self.physics is None else self.physics.state_dict(),
            "rehearsal": None if self.rehearsal is None else self.rehearsal.state_dict(),
            "loss_sum": self.total.cpu(),
            "cpu_generator": torch.get_rng_state(),
            "cuda_generator": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        }
        return {name: part.state_dict() for name, part in self._shared_parts().items()} | {
            "position": asdict(self.at),
            "seconds": self.budget.elapsed(),
            "records": [asdict(record) for record in self.records],
            "best": self.best_weights,
            "processes": {
                str(rank): state for rank, state in enumerate(self.processes.gather(own))
            },
        }

    def load_state_dict(self, state: State) -> None:
        if self.processes.size > 1:  # DDP reorders its sums after a step, and so rounds anew
            self._backward(self.train.draw())
            self.model.zero_grad()
        for name, part in self._shared_parts().items():
            part.load_state_dict(state[name])
        self.at, self.best_weights = _Position(**state["position"]), state["best"]
        self.records = [Record(**record) for record in state["records"]]
        if self.records:
            self.optimiser.weight_decay = self.decay(self.records[-1])
        self.budget.started -= state["seconds"]
        own, device = state["processes"][str(self.processes.rank)], self.validation.device
        self.train.load_state_dict(own["batches"])
        if self.physics is not None:
            self.physics.load_state_dict(own["physics"])
        if self.rehearsal is not None:
            self.rehearsal.load_state_dict(own["rehearsal"])
        self.total.copy_(own["loss_sum"])
        torch.set_rng_state(own["cpu_generator"])
        if device.type == "cuda" and own["cuda_generator"] is not None:
            torch.cuda.set_rng_state(own["cuda_generator"], device)


def _weights(model: Surrogate) -> dict[str, Tensor]:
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
