"""Keeps an adapted model's old tasks, by training on what it predicted for them before."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mno_ext.data import Dataset, Samples
from mno_ext.data.batches import Batches, BatchShape
from mno_ext.data.subsets import bounded_part, inputs_only, random_part
from mno_ext.models import Surrogate
from mno_ext.models.datasets import evaluating, output_chunks
from mno_ext.models.support.findings import Finding
from mno_ext.models.support.judging import Judge
from mno_ext.training import start
from mno_ext.training.support.regions import measure_support

# The old tasks that are rehearsed, each with so many inputs and at so many points, unless that
# makes more values than this. A share of them is held out, to measure the drift.
TASKS, INPUTS, POINTS, VALUES, HELD_OUT = 512, 8, 1024, 1 << 23, 0.1
BATCH = BatchShape(64, 4, 256)
REACH = 0.3  # of the way to another example
# The old samples weigh this much over the model's old loss, so that an accurate model is held
# more tightly. A model that does not know its loss is taken to be accurate.
FIRMNESS, LEAST_WEIGHT, MOST_WEIGHT, UNKNOWN_LOSS = 1e-4, 1.0, 1e3, 1e-5
# Weights from before the end of a run are kept only with a drift below this share of that loss.
SMALL_DRIFT = 0.5
# So many new samples contradict the model if its loss on them is this many times its old one.
COMPARED, CONTRADICTION = 256, 100.0


class Rehearsal:
    """The mean squared change of the outputs on `old` samples, as a loss."""

    def __init__(self, model: Surrogate, old: Dataset, seed: int) -> None:
        self.model = model
        self.weight = min(MOST_WEIGHT, max(LEAST_WEIGHT, FIRMNESS / _old_loss(model)))
        samples, cut = torch.arange(len(old)), len(old) - round(HELD_OUT * len(old) + 0.5)
        self.train = start.training_batches(model, old, samples[: max(1, cut)], BATCH, seed, None)
        self.held_out = start.validation_batches(model, old, samples[cut:], BATCH, 0, None)

    def __call__(self) -> Tensor:
        return self.weight * self.model(*self.train.draw(), standardized=True)

    def holds(self) -> bool:
        """Whether the present weights have surely kept the old tasks."""
        return _mean_loss(self.model, self.held_out) <= SMALL_DRIFT * _old_loss(self.model)

    def state_dict(self) -> dict[str, Any]:
        return self.train.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.train.load_state_dict(state)


def old_samples(model: Surrogate, data: Dataset, train: Tensor) -> Dataset | None:
    """Samples like those that `model` was trained on, with its own outputs.

    Where the new data contradicts the model, the new outputs hold, and nothing is rehearsed.
    """
    generator = torch.Generator().manual_seed(0)
    examples = model.support and model.support.examples(TASKS, generator)
    if (examples := examples or _guessed(model, data, train, generator)) is None:
        return None
    alpha, u, x = examples
    if alpha is not None:
        alpha = _between(model, "alpha", alpha, generator)
    elif u is not None:
        u = _between(model, "u", u, generator)
    x = x[torch.randperm(len(x), generator=generator)[:POINTS]]
    if alpha is not None and u is not None:  # each task also meets other tasks' inputs
        partners = torch.randint(len(u), (len(u), INPUTS), generator=generator)
        partners[:, 0] = torch.arange(len(u))
        partners = partners[:, : max(1, VALUES // u.numel())]
        alpha, u = alpha.repeat_interleave(partners.shape[1], 0), u[partners.flatten()]

    rows = Samples(alpha, u, x, None, None)
    kept = ~_marked(rows, [each for each in Judge(model)(rows) if each.roles != ("x",)])
    if _contradicts(model, data, train):
        periodic = tuple(model.periodic or ())
        new = measure_support(data, train, periodic)
        kept &= _marked(rows, new.judge(alpha, u, x, None, data.schema, periodic))
    chosen = kept.nonzero()[: max(2, VALUES // (len(x) * (model.channels or 1))), 0]
    if len(chosen) < 2:
        return None
    alpha, u = (None if each is None else each[chosen] for each in (alpha, u))
    chunks = output_chunks(model, Dataset(alpha=alpha, u=u, x=x), torch.arange(len(chosen)))
    y = torch.cat([values for _, _, values in chunks])
    mask = torch.ones(y.shape[:2], dtype=torch.bool) if y.shape[1] == y.shape[2] else None
    return Dataset(alpha=alpha, u=u, x=x, y=y if model.channels else y[..., 0], mask=mask)


def _marked(rows: Samples, findings: Sequence[Finding]) -> Tensor:
    none = torch.zeros(len(rows.columns("u" if rows.alpha is None else "alpha")), dtype=torch.bool)
    return torch.stack([none, *(each.rows for each in findings)]).any(0)


def _old_loss(model: Surrogate) -> float:
    return UNKNOWN_LOSS if model.accuracy is None else model.accuracy.loss


@torch.no_grad()
def _mean_loss(model: Surrogate, batches: Batches) -> float:
    with evaluating(model):
        losses = [model(*batch, standardized=True) for batch in batches.sweep()]
    return float(torch.stack(losses).mean())


def _contradicts(model: Surrogate, data: Dataset, train: Tensor) -> bool:
    """Whether the new samples are mostly of a kind that the model knows, but with other outputs."""
    some, judge = random_part(bounded_part(data, train), COMPARED), Judge(model)
    known = some[~torch.cat([_marked(chunk, judge(chunk)) for chunk in data.chunks(some)])]
    if 2 * len(known) <= len(some):
        return False
    batches = start.validation_batches(model, data, known, BATCH, 0, None)
    return _mean_loss(model, batches) > CONTRADICTION * _old_loss(model)


def _between(model: Surrogate, role: str, rows: Tensor, generator: torch.Generator) -> Tensor:
    """Each row moved toward or away from another, so that the gaps between them are held too."""
    affine = getattr(model.scaling, role)
    places = affine.standardize(rows.to(affine.table.device))
    steps = REACH * (2 * torch.rand(len(rows), 1, generator=generator).to(places) - 1)
    others = places[torch.randperm(len(rows), generator=generator)]
    moved = affine.restore(places.lerp(others, steps)).cpu()
    for quantity, span in model.schema.spans(role):
        if quantity.labels:
            moved[:, span] = rows[:, span]
    return moved


def _guessed(
    model: Surrogate, data: Dataset, train: Tensor, generator: torch.Generator
) -> tuple[Tensor | None, Tensor | None, Tensor] | None:
    """For a model that kept no examples: tasks from its prior, with the new inputs and points."""
    prior, affine = model.statistics, model.scaling and model.scaling.alpha
    if prior is None or not affine:
        return None
    # Uniform draws of variance one, which reach the corners of a box as normal ones do not.
    draws = (torch.rand(TASKS, len(prior.basis), generator=generator).double() - 0.5) * 4.5
    alpha = (
        affine.restore((prior.mean + draws @ prior.basis).to(affine.table))
        .cpu()
        .clamp(prior.low, prior.high)
    )
    picks = train[torch.randint(len(train), (TASKS,), generator=generator)]
    u = inputs_only(data).take(picks).u
    return alpha, u if u is None else u.double(), data.take(picks[:8]).columns("x").double()
