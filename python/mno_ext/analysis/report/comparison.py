"""A trained model beside the baselines, and a plain statement of which is best."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mno_ext.analysis.cautions import Cautions
from mno_ext.analysis.evaluation import Evaluation, headline, percent, score
from mno_ext.analysis.horizon import Horizon
from mno_ext.analysis.prediction import predict_chunks
from mno_ext.analysis.report.advice import time_advice
from mno_ext.analysis.report.baselines import Baseline, Predictions, fit_baselines, has_fields
from mno_ext.data import Dataset, Samples, Split
from mno_ext.data.records.views import tails
from mno_ext.models import Rollout, Surrogate
from mno_ext.models.datasets import align
from mno_ext.models.mean import kernels_in
from mno_ext.models.morphed import unwrapped

# Validation samples that are scored, and their values at most. Own points each cost a trunk pass.
MAX_SAMPLES, _FEWEST_SAMPLES = 1024, 16
_SHARED_VALUES, _OWN_VALUES = 1 << 22, 1 << 17
_FROM_THE_START = "Each record was rolled out from its start, and only its end was scored."
_CONSTANT = 1e-12  # a channel that the mean predicts this well has nothing to win
# The model wins only by this share of the baseline's error, and by this many standard errors.
MARGIN, STANDARD_ERRORS = 0.05, 2.0
_ALL = {1: "the baselines", 2: "both baselines", 3: "all three baselines"}


@dataclass(frozen=True)
class Comparison:
    """Errors of the model and of each baseline on the same held-out samples."""

    model: Evaluation
    baselines: list[Baseline]  # the mean, the nearest neighbour and, for a network, the kernel
    notes: list[str]
    groups: Tensor  # (S,), equal for samples whose errors move together: their task, or input
    advice: str | None = None

    def winner(self, channel: int | None = None) -> Baseline | None:
        """The best baseline, if it is at least as good as the model, on all or one channel."""
        if channel is not None and headline(self.baselines[0].evaluation, channel) < _CONSTANT:
            return None
        best = self._best(channel)
        return best if headline(best.evaluation, channel) <= headline(self.model, channel) else None

    @property
    def model_wins(self) -> bool:
        """Whether the model's lead over the best baseline is too large to be chance."""
        best = self._best(None).evaluation
        if not headline(self.model) < (1 - MARGIN) * headline(best):
            return False
        leads = best.errors - self.model.errors
        defined = ~leads.isnan()
        _, group, sizes = self.groups[defined].unique(return_inverse=True, return_counts=True)
        if len(sizes) < 2:
            return True
        leads = group.bincount(leads[defined]) / sizes
        return bool(leads.mean() > STANDARD_ERRORS * leads.std() / len(leads) ** 0.5)

    @property
    def verdict(self) -> str:
        """Who wins: by mean relative L2 error, or by RMSE if every target is zero."""
        best = self._best(None)
        measure = "RMSE" if self.model.errors.isnan().all() else "mean relative error"
        ours, theirs = _shown(self.model), _shown(best.evaluation)
        if self.winner():
            verb = "beats" if headline(best.evaluation) < headline(self.model) else "equals"
            text = f"A baseline {verb} the model: {_called(best)} has {theirs} {measure}, "
            text += f"the model {ours}."
        else:
            text = f"The model beats {_ALL[len(self.baselines)]}"
            text = text if self.model_wins else "The model is not clearly better than the baselines"
            text += f": it has {ours} {measure}, "
            text += f"and the best of them, {_called(best)}, has {theirs}"
            text += f" (fitted on {best.fitted})." if best.subsampled else "."
        return text + self._channel_verdict()

    def _channel_verdict(self) -> str:
        """The overall error hides a small channel, so name the worst and those that were lost."""
        channels = range(len(self.model.channel_rmse))
        names = [channel["name"] for channel in self.model.to_dict()["channels"]]
        if len(channels) == 1:
            return ""
        text, defined = (
            "",
            [c for c in channels if self.model.channel_errors[:, c].isfinite().any()],
        )
        if defined:
            worst = max(defined, key=lambda channel: headline(self.model, channel))
            best = self._best(worst)
            text += f" On its worst channel, {names[worst]}, the model has "
            text += f"{_shown(self.model, worst)} and {_called(best)} "
            text += f"{_shown(best.evaluation, worst)}."
        if lost := [names[c] for c in channels if self.winner(c)]:
            text += f" Channels on which a baseline does at least as well: {', '.join(lost)}."
        return text

    def _best(self, channel: int | None) -> Baseline:
        return min(self.baselines, key=lambda baseline: headline(baseline.evaluation, channel))


def _called(baseline: Baseline) -> str:
    return f"the {baseline.name.lower()}"


def _shown(evaluation: Evaluation, channel: int | None = None) -> str:
    error = headline(evaluation, channel)
    return f"{error:.3g}" if evaluation.errors.isnan().all() else percent(error)


def scored_splits(data: Dataset, split: Split) -> list[Split]:
    """The split or all its folds, with an evenly spread part of their validation if it is large."""
    splits = [split] if split.out_of_fold is None else split.out_of_fold.folds
    if max(split.train.max(), split.validation.max()) >= len(data):
        raise ValueError(f"the split is of other data: this has only {len(data)} samples")
    values = _SHARED_VALUES if data.shared_points else _OWN_VALUES
    limit = MAX_SAMPLES if data.shared_points and data.mask is None else MAX_SAMPLES // 4
    if not has_fields(data, split.validation):
        limit = MAX_SAMPLES // min(data.points, 4)
    affordable = max(_FEWEST_SAMPLES, values // (data.points * (data.channels or 1)))

    def thinned(held: Tensor) -> Tensor:
        count = min(len(held), max(1, min(limit, affordable) // len(splits)))
        return held[torch.arange(count) * len(held) // count]

    return [replace(each, validation=thinned(each.validation)) for each in splits]


def held_out_predictions(
    model: Surrogate, data: Dataset, split: Split, samples: Tensor, cautions: Cautions
) -> Predictions:
    """What the model gives for these samples, or gave before it was trained on them too."""
    if (known := split.out_of_fold) is None:
        yield from ((each.chunk, each.y) for each in predict_chunks(model, data, samples, cautions))
        return
    for some in samples.split(16):
        cautions.samples += len(some)
        yield data.take(some), known.y[known.rows(some)]


def scored_on(split: Split) -> str:
    """What `validate` scores, in words."""
    return (split.out_of_fold or split).description


def validate(model: Surrogate, data: Dataset, split: Split) -> Evaluation:
    """The errors on held-out samples. It does not warn: they may well lie beyond the others."""
    if data.y is None:
        raise ValueError("array y is missing; a comparison needs it")
    (model, data), cautions = unwrapped(model, align(model, data)), Cautions()
    samples = torch.cat([each.validation for each in scored_splits(data, split)])
    if split.out_of_fold is None and _has_learned(model, data.take(samples[:16])):
        raise ValueError(
            "the model was trained on this split's validation samples; pass its own history.split, "
            "which holds predictions from before that, or evaluate it on other data"
        )
    if split.tail is not None and isinstance(model, Rollout):
        data = tails(data, model.timing.axis, split.tail)[1]
    horizon = Horizon(model, data, samples)
    predictions = horizon.watch(held_out_predictions(model, data, split, samples, cautions))
    return replace(
        score(samples, predictions, cautions), schema=data.schema, horizon=horizon.result()
    )


def _has_learned(model: Surrogate, some: Samples) -> bool:
    rows = torch.cat([each.double() for each in (some.alpha, some.u) if each is not None], 1)
    return any((k.runs.cpu() == row).all(1).any() for k in kernels_in(model) for row in rows)


def compare(model: Surrogate, data: Dataset, split: Split) -> Comparison:
    """Score a fitted model and the baselines on `split`, which is its `History.split`."""
    if model.scaling is None:
        raise ValueError("the model has no scaling, so it was not fitted; call fit first")
    scaling, (model, data) = model.scaling, unwrapped(model, align(model, data))
    evaluation = validate(model, data, split)
    if split.tail is not None and isinstance(model, Rollout):
        mean = _earlier_mean(*tails(data, model.timing.axis, split.tail), evaluation.samples)
        return Comparison(evaluation, [mean], [_FROM_THE_START], evaluation.samples)
    splits, kernel = scored_splits(data, split), not kernels_in(model)
    baselines, notes = fit_baselines(data, splits, scaling, kernel)
    notes += ["The model is or includes the kernel model, so that is no baseline."] * (not kernel)
    ids = data.input_ids() if split.held_out == "inputs" else data.task_ids()
    advice = None if isinstance(model, Rollout) else time_advice(data, headline(evaluation))
    return Comparison(evaluation, baselines, notes, ids[evaluation.samples], advice)


def _earlier_mean(earlier: Dataset, later: Dataset, samples: Tensor) -> Baseline:
    """No other baseline can continue a record."""

    def predictions() -> Predictions:
        for past, chunk in zip(earlier.chunks(samples, 1), later.chunks(samples, 1), strict=True):
            yield chunk, past.columns("y").double().mean(0).expand(1, later.points, -1)

    return Baseline(
        "Mean", score(samples, predictions(), Cautions()), "all of each record's earlier part", ""
    )
