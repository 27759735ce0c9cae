"""A trained model beside the baselines, and a plain statement of which is best."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mno_ext.analysis.cautions import Cautions
from mno_ext.analysis.evaluation import Evaluation, headline, percent, score
from mno_ext.analysis.prediction import predict_chunks
from mno_ext.analysis.report.baselines import Baseline, fit_baselines, has_fields
from mno_ext.data import Dataset, Split
from mno_ext.models import Surrogate
from mno_ext.models.datasets import align
from mno_ext.models.morphed import unwrapped

# Validation samples that are scored, and their values at most. Own points each cost a trunk pass.
MAX_SAMPLES, _FEWEST_SAMPLES = 1024, 16
_SHARED_VALUES, _OWN_VALUES = 1 << 22, 1 << 17
_CONSTANT = 1e-12  # a channel that the mean predicts this well has nothing to win
# The model wins only by this share of the baseline's error, and by this many standard errors.
MARGIN, STANDARD_ERRORS = 0.05, 2.0


@dataclass(frozen=True)
class Comparison:
    """Errors of the model and of each baseline on the same held-out samples."""

    model: Evaluation
    baselines: list[Baseline]  # the mean, the nearest neighbour and kernel ridge
    notes: list[str]
    groups: Tensor  # (S,), equal for samples whose errors move together: their task, or input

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
            text = f"A baseline {verb} the model: {best.name.lower()} has {theirs} {measure}, "
            text += f"the model {ours}."
        else:
            text = "The model beats all three baselines"
            text = text if self.model_wins else "The model is not clearly better than the baselines"
            text += f": it has {ours} {measure}, "
            text += f"and the best of them, {best.name.lower()}, has {theirs}"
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
            text += f"{_shown(self.model, worst)} and {best.name.lower()} "
            text += f"{_shown(best.evaluation, worst)}."
        if lost := [names[c] for c in channels if self.winner(c)]:
            text += f" Channels on which a baseline does at least as well: {', '.join(lost)}."
        return text

    def _best(self, channel: int | None) -> Baseline:
        return min(self.baselines, key=lambda baseline: headline(baseline.evaluation, channel))


def _shown(evaluation: Evaluation, channel: int | None = None) -> str:
    error = headline(evaluation, channel)
    return f"{error:.3g}" if evaluation.errors.isnan().all() else percent(error)


def scored_samples(data: Dataset, split: Split) -> Tensor:
    """The validation samples, or an evenly spread part of them if they are many or large."""
    held = split.validation
    values = _SHARED_VALUES if data.shared_points else _OWN_VALUES
    limit = MAX_SAMPLES if data.shared_points and data.mask is None else MAX_SAMPLES // 4
    if not has_fields(data, held):
        limit = MAX_SAMPLES // min(data.points, 4)
    affordable = max(_FEWEST_SAMPLES, values // (data.points * (data.channels or 1)))
    count = min(len(held), limit, affordable)
    return held[torch.arange(count) * len(held) // count]


def validate(model: Surrogate, data: Dataset, split: Split) -> Evaluation:
    """The errors on `scored_samples`. It does not warn: they may well lie beyond the others."""
    if data.y is None:
        raise ValueError("array y is missing; a comparison needs it")
    data = align(model, data)
    if max(split.train.max(), split.validation.max()) >= len(data):
        raise ValueError(f"the split is of other data: this has only {len(data)} samples")
    samples, cautions = scored_samples(data, split), Cautions()
    chunks = predict_chunks(model, data, samples, cautions)
    evaluation = score(samples, ((each.chunk, each.y) for each in chunks), cautions)
    return replace(evaluation, schema=data.schema)


def compare(model: Surrogate, data: Dataset, split: Split) -> Comparison:
    """Score a fitted model and the baselines on `split`, which is its `History.split`."""
    if model.scaling is None:
        raise ValueError("the model has no scaling, so it was not fitted; call fit first")
    evaluation, data = validate(model, data, split), unwrapped(model, align(model, data))[1]
    baselines, notes = fit_baselines(
        data, replace(split, validation=evaluation.samples), model.scaling
    )
    ids = data.input_ids() if split.held_out == "inputs" else data.task_ids()
    return Comparison(evaluation, baselines, notes, ids[evaluation.samples])
