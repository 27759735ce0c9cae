"""Whether a trained model is any better than the mean of its training outputs."""

import torch
from torch import Tensor

from mno_ext.data import Dataset, Split
from mno_ext.data.subsets import random_part
from mno_ext.models import Surrogate
from mno_ext.models.datasets import output_chunks

# A model beats the mean if, on some channel, it has less than this share of the mean's error.
MARGIN = 0.95
# The values that are read for the mean, and those that are predicted.
MEAN_VALUES, SCORED_VALUES, FEWEST_SAMPLES, MOST_SAMPLES = 1 << 21, 1 << 17, 8, 256


class FitWarning(UserWarning):
    """Training ended with a model that is no better than the mean."""


def beats_mean(model: Surrogate, data: Dataset, split: Split) -> bool:
    """On validation samples. Where outputs never vary, there is nothing to beat."""

    def some(samples: Tensor, values: int) -> Tensor:
        count = values // data.sample_values
        return random_part(samples, min(MOST_SAMPLES, max(FEWEST_SAMPLES, count)))

    mean, errors = _mean(data, some(split.train, MEAN_VALUES)), torch.zeros(())
    for _, chunk, predicted in output_chunks(model, data, some(split.validation, SCORED_VALUES)):
        assert chunk.y is not None
        y = torch.atleast_3d(chunk.y).double()
        sizes = torch.stack([predicted - y, mean - y, y]).abs()
        if chunk.mask is not None:
            sizes = sizes.where(chunk.mask[..., None], 0)
        errors = errors + sizes.sum((1, 2))
    ours, theirs, size = errors
    varies = theirs > 1e-7 * size
    return bool((ours < MARGIN * theirs)[varies].any() or not varies.any())


def _mean(data: Dataset, samples: Tensor) -> Tensor:
    """(J, C) at shared points that have values, and otherwise each channel's one mean."""
    total = count = torch.zeros(())
    for chunk in data.chunks(samples):
        assert chunk.y is not None
        y = torch.atleast_3d(chunk.y).double()
        counted = (
            torch.ones_like(y, dtype=torch.bool) if chunk.mask is None else chunk.mask[..., None]
        )
        total, count = total + y.where(counted, 0).sum(0), count + counted.sum(0)
    overall = total.sum(0) / count.sum(0)
    return torch.where(count > 0, total / count, overall) if data.shared_points else overall
