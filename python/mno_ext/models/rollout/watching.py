"""Follow a rollout: whether it leaves what was trained on, and how fast its errors grow."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from scipy.spatial import KDTree
from torch import Tensor

from ..support.features import scrambled
from ..support.findings import BETWEEN, RANGE, SHAPE, SIGNAL, STATES, Finding, first_of
from .model import Block, Inputs, Rollout, padded
from .readout import AT_STATE, SINGLE

if TYPE_CHECKING:
    from ...data import Samples

# What stands for a part of several columns.
MEASURES = ("least value", "greatest value", "size", "roughness")
LEADING = 8  # of a state's columns, in which it must be near a trained one
# Interpolation between states errs by this share of their difference of this order: without
# signals, and with them. It may err by so many standard deviations.
INTERPOLATION, MOST_INTERPOLATED = {False: (0.005, 6), True: (0.027, 5)}, 0.05
KINDS = {"fixed": ("u", RANGE), "signal": ("u", SIGNAL), "state": ("y", STATES)}


def summaries(rows: Tensor, spans: Sequence[Sequence[Any]]) -> Tensor:
    """(..., n) on the CPU, from steps' columns: a column as it is, or a part's MEASURES."""
    found = []
    for start, stop, stride, _, _ in spans:
        part = rows[..., start:stop:stride]
        if part.shape[-1] > 1:
            part = torch.stack(
                [*part.aminmax(dim=-1), part.std(-1), part.diff().abs().mean(-1)], -1
            )
        found.append(part)
    return torch.cat(found, -1).double().cpu()


def leading_state(model: Rollout, rows: Tensor) -> Tensor | None:
    """None for a field on a grid, where no two states are near each other."""
    if model.state.basis is None and model.state.size > 2 * LEADING:
        return None
    first = rows.shape[-1] - model.history * model.state.size
    return rows[..., first : first + min(LEADING, model.state.size)].double().cpu()


def remainders(model: Rollout, fixed: Tensor, signals: Tensor) -> Tensor:
    """(B,): the most that a basis leaves out of these physical inputs."""
    parts = (
        model.fixed.remainder(fixed[:, model.start.kept]),
        model.signals.remainder(signals).amax(1),
        model.state.remainder(model.start(padded(fixed))),
    )
    return torch.stack(parts).amax(0)


def _given(model: Rollout, chunk: "Samples") -> tuple[Tensor | None, Tensor | None, Tensor]:
    """alpha and u for the model, and the time (1 or B, J) of each point in steps."""
    device = model._like().device
    alpha, u = (None if t is None else t.to(device, torch.float64) for t in chunk[:2])
    steps = torch.atleast_2d(model.steps_at(chunk.x.to(device))).cpu()
    return alpha, u, (steps if chunk.mask is None else steps.where(chunk.mask, 0)).nan_to_num()


class _Between:
    """Estimates the error of outputs between steps, from how rough the states are in time."""

    def __init__(self, model: Rollout, inputs: Inputs, steps: Tensor) -> None:
        self.model, self.states = model, inputs.first[:, None][:, model.timing.lead :]
        self.asked = ((steps - steps.round()).abs() > AT_STATE + SINGLE * steps).any(1)
        self.sums = torch.zeros(2, len(inputs.first))

    def watch(self, block: Block, needed: Tensor) -> None:
        share, order = INTERPOLATION[bool(self.model.lags)]
        self.states = torch.cat([self.states[:, -order:], block.after], 1)
        if self.asked.any() and self.states.shape[1] > order:
            squares = (share * self.states.diff(order, dim=1)).square().sum(2).cpu()
            counted = block.ages[-squares.shape[1] :].cpu() <= needed[:, None]
            self.sums += torch.stack(
                [(squares * counted).sum(1), counted.expand_as(squares).sum(1)]
            )

    def finding(self) -> Finding:
        state, interval = self.model.state, self.model.timing.interval
        columns = state.size if state.basis is None else 1  # the first pattern has a variance of 1
        errors = (self.sums[0] / self.sums[1].clamp(min=1) / columns).sqrt()
        text = f"outputs that change too abruptly in steps of {interval:g}"
        return Finding(("x",), BETWEEN, self.asked & (errors > MOST_INTERPOLATED), lambda _: text)


@torch.no_grad()
def judge_rollout(model: Rollout, chunk: "Samples") -> list[Finding]:
    """This runs the model, as far as each sample's last point."""
    trained, (alpha, u, steps) = model.trained, _given(model, chunk)
    inputs, needed = model.inputs(alpha, u), (steps.amax(1) + AT_STATE).clamp(min=1).long()
    titles = [
        (role, title if len(range(start, stop, stride)) == 1 else f"the {measure} of {title}")
        for start, stop, stride, role, title in trained.spans
        for measure in MEASURES[: 1 if len(range(start, stop, stride)) == 1 else None]
    ]
    titles.append(("state", "the combination of its values"))
    known, (low, high) = leading_state(model, trained.rows), trained.ends.cpu()
    tree, never = None if known is None else KDTree(known.numpy()), int(needed.max())
    # The first step at which each measure of each sample is new.
    firsts = torch.full((len(inputs.first), len(titles)), never)
    between = _Between(model, inputs, steps)
    for block in model.blocks(inputs, never):
        between.watch(block, needed)
        values, ages = summaries(block.rows, trained.spans), block.ages.cpu()
        is_far = torch.zeros_like(values[..., 0], dtype=torch.bool)
        if tree is not None and (states := leading_state(model, block.rows)) is not None:
            distances = tree.query(states.nan_to_num().numpy(), distance_upper_bound=trained.reach)[
                0
            ]
            is_far = torch.from_numpy(distances).isinf()
        is_new = torch.cat([~((low <= values) & (values <= high)), is_far[..., None]], 2)
        firsts = firsts.minimum(
            ages[:, None].where(is_new & (ages < needed[:, None])[..., None], never).amin(1)
        )

    def finding(role: str) -> Finding:
        own = firsts.where(torch.tensor([each == role for each, _ in titles]), never)

        def example(row: int) -> str:
            time = (
                model.timing.origin
                + max(model.timing.lead, int(own[row].min())) * model.timing.interval
            )
            since = "" if role == "fixed" else f" at {model.time} = {time:.6g}"
            return f"{titles[int(own[row].argmin())][1]} out of the trained range{since}"

        return Finding((KINDS[role][0],), KINDS[role][1], own.amin(1) < never, example)

    left = remainders(model, *model.split(alpha, u)).cpu()
    text = "an input of which the trained patterns leave {:.2g} standard deviations"
    shape = Finding(("u",), SHAPE, left > trained.remainder, lambda row: text.format(left[row]))
    return first_of([shape, *map(finding, KINDS), between.finding()])


@torch.no_grad()
def growth(model: Rollout, chunk: "Samples") -> Tensor:
    """(B, J, 1), from 1: by how much the errors of single steps have added up at each point.

    The rollout is repeated with steps that are a little too long, biased, and distorted, each by
    the error that a step has. The result is how far those have strayed so far.
    """
    alpha, u, steps = _given(model, chunk)
    inputs, stepper, error = model.inputs(alpha, u), model.stepper(), model.trained.error
    count, size = inputs.first.shape
    signs = (2 * scrambled(0, 2 * size).round() - 1).view(2, size).to(inputs.first)
    zeros, ones = torch.zeros_like(signs[0]), torch.ones_like(signs[0])
    factors = (1 + error * torch.stack([zeros, ones, zeros, signs[0]])).repeat_interleave(count, 0)
    biases = (error * torch.stack([zeros, zeros, signs[1], zeros])).repeat_interleave(count, 0)
    needed, strayed = (steps - AT_STATE).ceil().clamp(min=0).long(), [torch.zeros(count, 1)]
    for block in model.blocks(
        Inputs(*(torch.cat([each] * 4) for each in inputs)),
        int(needed.max()),
        stepper,
        (factors, biases),
    ):
        runs = block.after.unflatten(0, (4, count))
        strayed.append(
            (runs[1:] - runs[0]).square().mean((0, 3)).cpu() / stepper.gain.square().mean().cpu()
        )
    sizes = (1 + torch.cat(strayed, 1).double().cummax(1).values / error**2).sqrt()
    return sizes.gather(1, needed.expand(count, -1))[..., None]
