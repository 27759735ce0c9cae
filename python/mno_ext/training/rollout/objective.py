"""The losses of a rollout: on short windows for training, and on long ones for validation."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from mno_ext.models.rollout import Rollout
from mno_ext.training.rollout.windows import Window, Windows

# A field counts as having at least this share of the usual mean square.
LEAST_SHARE = 0.02


class Validation:
    """Rollouts of up to `steps` steps, from the first held-out frame of each record and later."""

    def __init__(self, windows: Windows, count: int, steps: int) -> None:
        length, stride = windows.coded.known.shape[1], windows.coded.stride
        records, sizes = (windows.starts // length).unique_consecutive(return_counts=True)
        self.steps = min(steps, -(-int(sizes.max()) // stride))
        # A record that is much longer than a rollout gives several.
        each = max(1, min(count // len(records), int(sizes.max()) // (self.steps * stride)))
        places = (sizes.cumsum(0) - sizes)[:, None] + torch.arange(each) * sizes[:, None] // each
        places = places[torch.linspace(0, len(places) - 1, min(count, len(places))).long()]
        starts = windows.starts[places.flatten()]
        self.from_start = bool((starts % length == 0).any())
        self.window = windows.at(starts, self.steps)
        self.stepper, self.device = windows.stepper, windows.device
        # Patterns are scaled by the largest, and not by the variation of them all.
        basis, states = windows.model.state.basis, windows.coded.states
        self.unit = 1.0 if basis is None else float(states.square().mean().clamp(min=1e-30)) ** -0.5

    def sweep(self) -> Iterator[Window]:
        yield self.window

    @torch.no_grad()
    def _squares(self, window: Window) -> tuple[Tensor, Tensor]:
        """(K,): the mean squared error after each step, and whether any rollout is scored there."""
        counts = window.counted.sum(0)
        squares = window.rolled(self.stepper).double().square().mean(2).sum(0)
        return (squares / counts.clamp(min=1)).cpu(), counts.cpu() > 0

    def by_step(self) -> Tensor:
        """The root mean squared error after each step, in standard deviations."""
        squares, is_scored = self._squares(self.window)
        latest = (is_scored * torch.arange(self.steps)).cummax(0).values
        return squares[latest].sqrt() * self.unit

    def on_validation(self, windows: Iterator[Window]) -> float:
        """A geometric mean over the horizon of the mean squared error. The late steps of a chaotic
        system, which no model gets right, would drown the early ones in an arithmetic mean."""
        squares, is_scored = self._squares(next(windows))
        weights = is_scored / torch.arange(1, self.steps + 1).sqrt()
        return (
            float((squares.clamp(min=1e-30).log() @ weights.double() / weights.sum()).exp())
            * self.unit**2
        )


class Objective(nn.Module):
    """The mean size, not squared, of the windows' errors. A field's is relative to the field."""

    physics = rehearsal = None

    def __init__(
        self, model: Rollout, loss: Validation, is_field: bool, kept: Tensor | None
    ) -> None:
        """`kept` are the columns of earlier steps, whose answers an adapted model must keep."""
        super().__init__()
        self.model, self.loss, self.is_field, self.stepper = model, loss, is_field, loss.stepper
        gain = self.stepper.gain
        self.weights = gain.maximum(0.1 * gain.max() * (model.state.basis is not None)) ** -2
        self.kept = kept
        if kept is not None:
            with torch.no_grad():
                self.answers = torch.cat([self.stepper.change(each) for each in kept.split(64)])

    def forward(self, batch: Window) -> tuple[Tensor, Tensor]:
        errors = batch.rolled(self.stepper).square()
        squares = (errors * self.weights).mean((1, 2))
        if self.is_field:
            squares = squares / (batch.targets[:, 0].square().mean(1) + LEAST_SHARE)
        loss = (squares + 1e-14).sqrt().mean()
        if self.kept is not None:
            some = torch.randint(len(self.kept), (len(errors),), device=errors.device)
            drift = (self.stepper.change(self.kept[some]) - self.answers[some]).square()
            loss = loss + ((drift * self.weights).mean(1) + 1e-14).sqrt().mean()
        return loss, errors.detach()[:, 0].mean() * self.loss.unit**2
