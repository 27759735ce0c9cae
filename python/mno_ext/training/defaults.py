"""Every setting that `fit` chooses from the data's size and shape."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.batches import BatchShape, keeps_shared_points
from mno_ext.models import MODELS, OperatorModel

SECONDS = 60.0
MAX_FOURIER_FEATURES = 8
# Far above Nyquist's 2, because the trunk forms harmonics of its features. At 5, the error
# between the points of a smooth test field was 20 times that on them.
POINTS_PER_PERIOD = 7.5
# Validation looks at no more than this, so that its cost does not grow with the data.
VALIDATION_SAMPLES = 1024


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


def choose_recipe(data: Dataset, train: Tensor) -> Recipe:
    if keeps_shared_points(data):
        batch, validation = BatchShape(32, 8, 512), BatchShape(32, 8, 2048)
    else:  # the trunk runs for every point of every sample
        points = max(32, min(2048, 300_000 // len(train)))  # some 30,000 in all for validation
        batch, validation = BatchShape(16, 8, 32), BatchShape(16, 8, points)
    return Recipe(batch, validation, 6e-3, weight_decay=0.01 if len(train) >= 2000 else 0.1)


def new_model(name: str, data: Dataset, train: Tensor, given: dict[str, Any]) -> OperatorModel:
    """The model that `name` stands for, with the `given` arguments in place of the defaults."""
    small = len(train) < 2000
    ranks = {
        "separable": (16, 64, 64 if small else 128),
        "mno": (4, 32),
        "deeponet": (128,),
        "mionet": (128,),
    }
    limits = resolved_harmonics(data, train)
    chosen: dict[str, Any] = {
        "ranks": ranks[name],
        "width": 64 if small else 128,
        "depth": 3,
        "activation": "gelu",
        "fourier_features": min(MAX_FOURIER_FEATURES, max(limits)),
        "channels": data.channels,
    }
    model = MODELS[name](data.alpha_dim, data.u_dim, data.x_dim, **chosen | given)
    if model.frequencies is not None and "fourier_features" not in given:
        # A coarse axis must not hold back a fine one, so its faster features are switched off.
        # The frequencies count cycles per unit, and harmonic j has j / 2.
        model.frequencies.masked_fill_(2 * model.frequencies > torch.tensor(limits), 0)
    return model


def resolved_harmonics(data: Dataset, train: Tensor) -> list[int]:
    """For each axis of x, the largest j for which the training points resolve sin(pi j x).

    Faster features would fit the points just as well, but swing freely between them.
    """
    points = next(data.chunks(train, at_most=256)).columns("x").double()
    intervals = [  # the axis's length over its widest gap
        float((axis[-1] - axis[0]) / axis.diff().max()) if len(axis) > 1 else 1.0
        for axis in map(torch.unique, points.T)
    ]
    # Scattered points are dense along each axis, but no denser in space than a grid of as many.
    # Samples with their own points fill in each other's gaps, up to a point.
    cells = float(min(len(points), data.points * (1 if data.shared_points else 16)))
    for done, axis in enumerate(sorted(range(data.x_dim), key=intervals.__getitem__)):
        intervals[axis] = min(intervals[axis], cells ** (1 / (data.x_dim - done)))
        cells /= intervals[axis]
    return [int(count / POINTS_PER_PERIOD + 1e-3) for count in intervals]
