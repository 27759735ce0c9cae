"""Every setting that `fit` chooses from the data's size and shape."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.batches import BatchShape, keeps_shared_points

SECONDS = 60.0
MAX_FOURIER_FEATURES = 8
# Validation looks at no more than this, so that its cost does not grow with the data.
VALIDATION_SAMPLES = 1024


@dataclass(frozen=True)
class Recipe:
    """How a model is trained."""

    batch: BatchShape
    validation_batch: BatchShape
    learning_rate: float
    weight_decay: float


def choose_recipe(data: Dataset, train: Tensor) -> Recipe:
    if keeps_shared_points(data):
        batch, validation = BatchShape(32, 8, 512), BatchShape(32, 8, 2048)
    else:  # the trunk runs for every point of every sample
        batch, validation = BatchShape(16, 8, 32), BatchShape(16, 8, 128)
    return Recipe(batch, validation, 3e-3, weight_decay=0.01 if len(train) >= 2000 else 0.1)


def choose_architecture(name: str, data: Dataset, train: Tensor) -> dict[str, Any]:
    """Keyword arguments for the model class that `name` stands for."""
    small = len(train) < 2000
    ranks = {
        "separable": (16, 64, 64 if small else 128),
        "mno": (4, 32),
        "deeponet": (128,),
        "mionet": (128,),
    }
    return {
        "ranks": ranks[name],
        "width": 64 if small else 128,
        "depth": 3,
        "activation": "gelu",
        "fourier_features": min(MAX_FOURIER_FEATURES, resolved_frequency(data, train)),
    }


def resolved_frequency(data: Dataset, train: Tensor) -> int:
    """The largest j for which the training points sample sin(pi j x) four times a period.

    That is half the Nyquist limit, since the trunk also forms harmonics. Faster features would fit
    the points just as well, but swing freely between them.
    """
    points = next(data.chunks(train, at_most=256)).columns("x").double()
    axes = [axis for axis in map(torch.unique, points.T) if len(axis) > 1]
    if not axes:
        return 0
    along_axes = min(float((axis[-1] - axis[0]) / axis.diff().max()) for axis in axes)
    # Scattered points are dense along each axis, but no denser in space than a grid of as many.
    in_space = min(data.points * (1 if data.shared_points else 4), len(points)) ** (1 / len(axes))
    return int(min(along_axes, in_space) / 4 + 1e-3)
