"""Whether a trained model is any better than the mean of its training outputs."""

import math
import warnings
from collections.abc import Callable

import torch
from scipy.spatial import KDTree
from torch import Tensor

from mno_ext.data import Dataset, Samples, Split
from mno_ext.data.subsets import random_part
from mno_ext.models import Surrogate
from mno_ext.models.datasets import held_out_chunks

# A model beats the mean if it has less than this share of the mean's error, on average over the
# channels. One that is mostly noise cannot count for more than the second.
MARGIN, WORST = 0.95, 1.25
NEIGHBOURS = 32  # that give the mean at a point which samples do not share
# The values that are read for the mean, and those that are predicted.
MEAN_VALUES, SCORED_VALUES, FEWEST_SAMPLES, MOST_SAMPLES = 1 << 21, 1 << 17, 8, 256


class FitWarning(UserWarning):
    """Training went through, but may not have given the model that was meant."""


def check_skill(model: Surrogate, data: Dataset, split: Split, step: int) -> bool:
    """Whether the model beats the mean. It warns if not, or of the channels that do not."""
    ratios = _error_ratios(model, data, split)
    is_useful = not ratios.nanmean() >= MARGIN
    if is_useful and not (ratios >= MARGIN).any():
        return True
    titles = [
        title for title, r in zip(data.schema.titles("y"), ratios, strict=True) if r >= MARGIN
    ]
    what = f"the model's {', '.join(titles)}" if is_useful else "the model"
    warnings.warn(
        f"at step {step} {what} is no better than the mean of the training outputs; train for "
        "longer, and check that the inputs explain y",
        FitWarning,
        stacklevel=5,
    )
    return is_useful


def _error_ratios(model: Surrogate, data: Dataset, split: Split) -> Tensor:
    """(C,): its RMS error on validation samples over the mean's. NaN where outputs never vary."""

    def some(samples: Tensor, values: int) -> Tensor:
        count = values // data.sample_values
        return random_part(samples, min(MOST_SAMPLES, max(FEWEST_SAMPLES, count)))

    assert model.scaling is not None
    mean = _mean_curve(data, some(split.train, MEAN_VALUES), model.scaling.x.scale.cpu())
    errors, scored = torch.zeros(()), some(split.validation, SCORED_VALUES)
    for _, chunk, predicted in held_out_chunks(model, data, scored, split.out_of_fold):
        y = _outputs(chunk)
        squares = torch.stack([predicted - y, mean(chunk.x) - y, y]).square()
        errors = errors + squares.nansum((1, 2))
    ours, theirs, size = errors.sqrt()
    return (ours / theirs).where(theirs > 1e-7 * size, math.nan).clamp(max=WORST)


def _outputs(chunk: Samples) -> Tensor:
    """(B, J, C), with NaN at the points that do not count."""
    assert chunk.y is not None
    y = torch.atleast_3d(chunk.y).double()
    return y if chunk.mask is None else y.where(chunk.mask[..., None], math.nan)


def _mean_curve(data: Dataset, samples: Tensor, scale: Tensor) -> Callable[[Tensor], Tensor]:
    """The mean output at given points: of that point if they are shared, or of its neighbours."""
    chunks = list(data.chunks(samples))
    y = torch.cat([_outputs(chunk) for chunk in chunks])
    if data.shared_points:
        mean = y.nanmean(0)
        return lambda _: mean.where(~mean.isnan(), y.nanmean((0, 1)))
    counted = ~y[..., 0].isnan()
    x, y = (torch.cat([chunk.x for chunk in chunks]).double() / scale)[counted], y[counted]
    tree, count = KDTree(x.numpy()), [*range(1, min(NEIGHBOURS, len(x)) + 1)]

    def at(points: Tensor) -> Tensor:
        return y[tree.query((points.double() / scale).nan_to_num().numpy(), count)[1]].mean(-2)

    return at
