"""Prediction bands that cover a stated share of the points of a new task.

Errors at the points of one task move together, so the task is the exchangeable unit. With n
calibration tasks, the half-width is the least that covers coverage (n + 1) / n of their points,
each task weighing the same. The expected share covered on a new task is then at least `coverage`.
That is exact for a constant width. Widths that are fitted to the same errors are scored on tasks
that they left out, which comes close.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from mno_ext.data import Dataset, Split
from mno_ext.data.split import OutOfFold
from mno_ext.models import Bands, Rollout, Surrogate
from mno_ext.models.datasets import align, output_chunks, warped_outputs
from mno_ext.models.morphed import unwrapped
from mno_ext.models.records import fingerprint
from mno_ext.models.rollout.watching import growth
from mno_ext.training.seen import refuse_seen
from mno_ext.training.widths import fit_widths

# Errors kept at once. Beyond this, each sample gives a random part of its points.
MAX_SCORES = 1 << 20
# `reserve` takes this share of the tasks, if that is more than it needs, and never more than that.
USUAL_SHARE, LARGEST_SHARE = 0.1, 1 / 3
# It takes no more tasks than this unless it needs to, and returns about this many samples at most.
AMPLE_TASKS, MAX_SAMPLES = 500, 1024


def tasks_needed(coverage: float, parts: int = 2) -> int:
    """The n at which the margin 1 / (n + 1) takes one of `parts` parts of the misses allowed.

    At two parts, 90% bands cover up to 95%; with fewer tasks they would be needlessly wide.
    """
    if not 0 < coverage < 1:
        raise ValueError(f"coverage must lie between 0 and 1, like 0.9; got {coverage!r}")
    return math.ceil(parts / (1 - coverage) - 1 - 1e-9)


def _units(data: Dataset, has_tasks: bool) -> tuple[Tensor, str]:
    return (data.task_ids(), "tasks") if has_tasks else (data.input_ids(), "inputs")


def reserve(data: Dataset, split: Split, coverage: float, seed: int = 0) -> tuple[Split, Tensor]:
    """Take calibration samples out of `split.train`, by whole tasks, or by inputs with no alpha."""
    ids, units = _units(data, data.alpha is not None)
    least, total = tasks_needed(coverage), len(ids.unique())
    candidates = ids[split.train].unique()
    count = max(tasks_needed(coverage, parts=3), min(AMPLE_TASKS, round(USUAL_SHARE * total)))
    count = min(count, int(LARGEST_SHARE * total + 1e-9))
    if count < least:
        raise ValueError(
            f"too few {units} for {100 * coverage:g}% bands: {least} must be set aside for "
            f"them, which needs {round(least / LARGEST_SHARE)} in all, and the data has {total}; "
            f"add {units} or ask for a lower coverage"
        )
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(candidates), generator=generator)
    chosen, samples = candidates[order[:count]], data.counted_samples()
    train = split.train[~torch.isin(ids[split.train], chosen)]
    samples = samples[torch.isin(ids[samples], chosen)]
    # Where tasks share inputs, errors on the inputs seen in training are too small.
    inputs = data.input_ids()
    fresh = samples[~torch.isin(inputs[samples], inputs[train])]
    if len(ids[fresh].unique()) >= least:
        samples = fresh
    if len(samples) > MAX_SAMPLES:  # equally many from each, at random
        samples = samples[torch.randperm(len(samples), generator=generator)]
        parts = [samples[ids[samples] == each][: max(1, MAX_SAMPLES // count)] for each in chosen]
        samples = torch.cat(parts).sort().values
    description = f"{split.description}, with {count} more {units} set aside for the bands"
    return replace(split, train=train, description=description), samples


def calibrate(
    model: Surrogate,
    data: Dataset,
    coverage: float = 0.9,
    samples: Tensor | None = None,
    *,
    constant: bool = False,
) -> Bands:
    """Set `model.bands` from `data`, or from its `samples`, and return them.

    The tasks must have played no part in choosing the weights, in training or in validation.
    Each prediction gets a width of its own, unless the bands are to be `constant`.
    """
    tasks_needed(coverage)
    if not isinstance(data, Dataset):
        raise TypeError(f"data must be a Dataset, as from read_for; got {type(data).__name__}")
    if data.y is None:
        raise ValueError("array y is missing; calibration needs it")
    model, data = unwrapped(model, align(model, data))
    counted = data.counted_samples()
    samples = counted if samples is None else counted[torch.isin(counted, samples)]
    check_units(data, samples, coverage)
    refuse_seen(model, data, samples)
    return set_bands(model, data, coverage, samples, constant=constant)


def check_units(data: Dataset, samples: Tensor, coverage: float) -> None:
    ids, units = _units(data, data.alpha is not None)
    if (count := len(ids[samples].unique())) < (least := tasks_needed(coverage)):
        raise ValueError(
            f"too few {units} to calibrate {100 * coverage:g}% bands: there are {count}, and "
            f"{least} are needed; add {units} or ask for a lower coverage"
        )


def set_bands(
    model: Surrogate,
    data: Dataset,
    coverage: float,
    samples: Tensor,
    known: OutOfFold | None = None,
    constant: bool = False,
) -> Bands:
    """`calibrate` without its checks, for the samples from `reserve` or for `known` predictions."""
    ids, _ = _units(data, model.alpha_dim is not None)
    if constant or model.scaling is None or isinstance(model, Rollout):
        widths, (sizes, numbers) = None, error_sizes(model, data, samples)
    else:
        widths, errors, scores = fit_widths(model, data, spread_over(ids, samples), ids, known)
        unit, numbers = model.scaling.y.scale.cpu(), errors.samples
        widths = replace(widths, scale=unit * _quantile(scores, ids, numbers, coverage))
        sizes = unit * errors.sizes
    half_width, count = _quantile(sizes, ids, numbers, coverage), len(ids[numbers].unique())
    model.bands = Bands(half_width, float(coverage), count, fingerprint(model), widths)
    return model.bands


def _quantile(scores: Tensor, ids: Tensor, samples: Tensor, coverage: float) -> Tensor:
    """(C,) for scores (n, C) of these `samples`. Tasks weigh the same, and so do their samples."""
    sizes = ids[samples.unique()].bincount()
    weights = 1 / (sizes[ids[samples]] * samples.bincount()[samples]).double()
    ordered, order = scores.sort(0)
    goal = coverage * (int(sizes.count_nonzero()) + 1) - 1e-9
    place = (weights[order].cumsum(0) < goal).sum(0, keepdim=True)
    return ordered.gather(0, place.clamp(max=len(scores) - 1))[0]


def spread_over(ids: Tensor, samples: Tensor, count: int = MAX_SAMPLES) -> Tensor:
    """`count` at most, from as many tasks as possible."""
    if len(samples) <= count:
        return samples
    samples = samples[torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))]
    tasks, order = ids[samples].sort(stable=True)
    turn = torch.empty_like(order)
    turn[order] = torch.arange(len(order)) - torch.searchsorted(tasks, tasks)
    return samples[turn.argsort(stable=True)[:count]].sort().values


def error_sizes(model: Surrogate, data: Dataset, samples: Tensor) -> tuple[Tensor, Tensor]:
    """Their sizes (n, C) on the scale of learning, and the number of each one's sample."""
    kept = max(1, MAX_SCORES // (len(samples) * (model.channels or 1)))
    generator, scores, owners = torch.Generator().manual_seed(0), [], []
    for numbers, chunk, predicted in output_chunks(model, data, samples):
        assert chunk.y is not None
        predicted, y = (warped_outputs(model.scaling, chunk, each) for each in (predicted, chunk.y))
        errors = (predicted - y).abs()
        if isinstance(model, Rollout):
            errors = errors / growth(model, chunk)
        mask = torch.ones(errors.shape[:2], dtype=torch.bool) if chunk.mask is None else chunk.mask
        if kept < mask.shape[1]:
            points = (torch.rand(mask.shape, generator=generator) + mask).topk(kept).indices
            errors, mask = errors.take_along_dim(points[..., None], 1), mask.gather(1, points)
        scores.append(errors[mask])
        owners.append(numbers.repeat_interleave(mask.sum(1)))
    return torch.cat(scores), torch.cat(owners)
