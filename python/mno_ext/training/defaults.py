"""Every setting that `fit` chooses from the data and the budget."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.batches import BatchShape, keeps_shared_points
from mno_ext.models import MODELS, OperatorModel, Surrogate
from mno_ext.training.budget import Budget
from mno_ext.training.history import Record
from mno_ext.training.inputs import MAX_SCALARS
from mno_ext.training.structure import affine_rank, is_smooth, resolved_harmonics

SECONDS = 60.0
MAX_HARMONICS = 8
# Harmonics of the domain tie its two ends together, so slopes ring there. Slower ones do not, but
# only smooth outputs can afford them: they are halved for each (degree, misfit) that y meets.
SMOOTHNESS = ((15, 0.03), (5, 0.001))
# Validation looks at no more than this, so that its cost does not grow with the data.
VALIDATION_SAMPLES = 1024
# Fewer training samples get a low rate and more weight decay, and never the large model.
FEW_SAMPLES = 2000
# An affine u branch needs a rank above the dimension of the inputs, and theta grows with it.
MAX_AFFINE_RANK = 64
# Convolutions learn local patterns, which needs a grid of several axes and of some size.
MIN_CONVOLVED_AXIS = 8
CONVOLUTION_DROPOUT = 0.2
# With more samples than this, the rate for a fitted model grows with their square root.
ADAPTING_SAMPLES = 30
# Noise is looked for after so many passes over the samples, and within these ratios of the losses.
SETTLED_PASSES, NOISY_RATIOS = 6, (0.75, 1.0, 1.4, 1.8)


@dataclass(frozen=True)
class Preset:
    """A separable model, a batch for shared points and a rate that suit each other."""

    ranks: tuple[int, int, int]
    width: tuple[int, int, int]
    batch: BatchShape
    learning_rate: float


SMALL = Preset((16, 64, 64), (64, 64, 64), BatchShape(32, 8, 512), 0.014)
MEDIUM = Preset((16, 64, 96), (64, 128, 128), BatchShape(32, 16, 768), 0.014)
LARGE = Preset((16, 128, 128), (128, 192, 256), BatchShape(64, 8, 1024), 0.008)
# A task that is a function changes y in more ways than a few parameters do.
LARGE_RANKS_FOR_A_FUNCTION = (32, 112, 96)
# A larger model is more accurate once it gets enough steps: from these seconds of one core on,
# or with these budgets of steps.
MEDIUM_SECONDS, LARGE_SECONDS = 8, 100
MEDIUM_STEPS, LARGE_STEPS = 1000, 3000


@dataclass(frozen=True)
class Recipe:
    """How a model is trained."""

    batch: BatchShape
    validation_batch: BatchShape
    learning_rate: float
    weight_decay: float
    # Gradients shrink quickly in noise-free regression. A second moment with a long memory (0.99)
    # lags behind them, and the steps become too short.
    betas: tuple[float, float] = (0.9, 0.9)
    bases_every: int = 20  # steps between the optimiser's changes of basis
    # Added to the decay while most of the error is noise, which a network would learn by heart.
    # Both losses are then alike. Otherwise validation, on averaged weights, is well below the
    # loss of the steps, or for lack of samples far above it; more decay hurts in both cases.
    noise_decay: float = 0.0

    def decay(self, record: Record, samples: int) -> float:
        """The weight decay after this validation, with so many samples to train on."""
        passes = record.step * self.batch.tasks * self.batch.inputs / samples
        if passes < SETTLED_PASSES or record.train_loss <= 0:
            return self.weight_decay
        share = np.interp(record.validation_loss / record.train_loss, NOISY_RATIOS, (0, 1, 1, 0))
        return self.weight_decay + self.noise_decay * float(share)


def count_cores(device: torch.device) -> int:
    return min(4, torch.get_num_threads()) if device.type == "cpu" else 4


def choose_size(train: Tensor, budget: Budget, cores: int) -> Preset:
    if budget.seconds is None:
        work, medium, large = float(budget.steps or 0), MEDIUM_STEPS, LARGE_STEPS
    else:
        work, medium, large = budget.seconds * cores, MEDIUM_SECONDS, LARGE_SECONDS
    if work >= large and len(train) >= FEW_SAMPLES:
        return LARGE
    return MEDIUM if work >= medium else SMALL


def choose_recipe(model: Surrogate, data: Dataset, train: Tensor, size: Preset) -> Recipe:
    if keeps_shared_points(data):
        batch, validation = size.batch, BatchShape(64, 8, 2048)
        if len(train) < FEW_SAMPLES:
            batch = SMALL.batch
        parts = [each for each in model.modules() if isinstance(each, OperatorModel)]
        if any(each.alpha_shape or each.u_shape for each in parts):  # convolutions are dear
            batch, validation = replace(batch, tasks=8, inputs=8), replace(validation, tasks=8)
    else:  # the trunk runs for every point of every sample
        points = max(32, min(2048, 300_000 // len(train)))  # some 30,000 in all for validation
        batch, validation = BatchShape(16, 8, 32), BatchShape(16, 8, points)
    if len(train) < FEW_SAMPLES:
        return Recipe(batch, validation, learning_rate=0.008, weight_decay=0.1)
    return Recipe(batch, validation, size.learning_rate, weight_decay=0.01)


def adapting_rate(rate: float, first_loss: float, samples: int) -> float:
    """For a fitted model. Steps much larger than its error would erase what it knows, and only
    many samples could teach it that again."""
    return rate * min(1.0, abs(first_loss) * max(1.0, samples / ADAPTING_SAMPLES)) ** 0.5


def new_model(
    name: str,
    data: Dataset,
    train: Tensor,
    given: dict[str, Any],
    size: Preset = SMALL,
    convolutions: bool = True,
    affine: bool = True,
) -> OperatorModel:
    """The model that `name` stands for, with the `given` arguments in place of the defaults."""
    p, h, n = size.ranks
    width, depth = list(size.width), [3 if size is LARGE or data.u is None else 2, 3, 3]
    if data.u is None:
        p, width[0] = h, width[1]
    if not keeps_shared_points(data):
        width[2] = min(width[2], 128)
    grids: dict[str, Any] = {}
    may_be_affine = name != "deeponet" and not given.keys() & {"depth", "u_shape", "u_branch"}
    rank = affine_rank(data, train) if affine and may_be_affine else None
    is_affine = rank is not None and rank < MAX_AFFINE_RANK
    if rank is not None and is_affine:
        # y is affine in u, so all that is hard to learn lies in alpha.
        p, h, width[0], depth[:2] = 64, rank + 1, max(96, width[0]), [3, 0]
    elif size is LARGE and data.u is not None and (data.alpha_dim or 0) > MAX_SCALARS:
        p, h, n = LARGE_RANKS_FOR_A_FUNCTION
    if convolutions and not is_affine:
        grids = _convolved_grids(name, data)
        for index, key in enumerate(("alpha_shape", "u_shape")):
            if given.get(key, grids.get(key)):
                depth[index] = 0  # hidden layers after the convolutions only overfit
    terms = 4 * n if is_affine else 2 * n  # each term of these two has its own trunk function
    group = h if is_affine else 24
    ranks = {
        "separable": (p, h, n),
        "mno": (-(-terms // group), group) if data.alpha_dim and data.u_dim else (n, n),
        "deeponet": (max(n, 128),),
        "mionet": (terms,),
    }
    limits = [min(MAX_HARMONICS, limit) for limit in resolved_harmonics(data, train)]
    frequencies = _frequencies(limits)
    chosen: dict[str, Any] = {
        "ranks": ranks[name],
        "width": tuple(width),
        "depth": tuple(depth),
        "activation": "gelu",
        "fourier_features": len(frequencies) // data.x_dim,
        "channels": data.channels,
    }
    model = MODELS[name](data.alpha_dim, data.u_dim, data.x_dim, **chosen | grids | given)
    if model.frequencies is not None and "fourier_features" not in given:
        bounded = [axis for axis in range(data.x_dim) if axis not in (model.periodic or ())]
        frequencies[:, bounded] /= 2 ** sum(is_smooth(data, train, *each) for each in SMOOTHNESS)
        model.frequencies.copy_(frequencies)
    return model


def _convolved_grids(name: str, data: Dataset) -> dict[str, tuple[int, ...]]:
    """The model's `alpha_shape` and `u_shape`, for the inputs that convolutions should read."""
    if name == "deeponet" and data.alpha is not None:
        return {}  # its one branch reads alpha and u together
    grids = {"alpha_shape": data.alpha_shape, "u_shape": data.u_shape}
    return {
        key: grid
        for key, grid in grids.items()
        if grid and len(grid) <= 3 and sum(size >= MIN_CONVOLVED_AXIS for size in grid) >= 2
    }


def _frequencies(limits: list[int]) -> Tensor:
    """Cycles per unit (F, d): each axis's harmonics up to its limit, then random plane waves.

    Those are slow, and stand for products of harmonics, which the trunk would have to learn.
    """
    fastest = torch.tensor(limits) / 2
    cycles = torch.arange(1, max(limits) + 1) / 2
    harmonics = (torch.eye(len(limits))[:, None] * cycles[:, None]).flatten(0, 1)
    harmonics[harmonics > fastest] = 0  # a coarse axis must not hold back a fine one
    if (fastest > 0).sum() < 2:
        return harmonics
    waves = torch.randn(2 * len(harmonics), len(limits)) / 3
    waves /= waves.norm(dim=1, keepdim=True).clamp(min=1)
    return torch.cat([harmonics, waves * fastest])
