"""The edges of the conformal bands that a model carries."""

import math

from torch import Tensor

from mno_ext.models import Surrogate
from mno_ext.models.records import fingerprint


def has_bands(model: Surrogate) -> bool:
    """Whether the model has bands that were calibrated for its present weights."""
    return model.bands is not None and model.bands.weights == fingerprint(model)


def check_bands(model: Surrogate) -> None:
    if model.bands is None:
        raise ValueError("this model has no bands; train it with a coverage, or calibrate it")
    if not has_bands(model):
        raise ValueError(
            "the weights have changed since the bands were calibrated; calibrate again"
        )


def band_edges(model: Surrogate, y: Tensor) -> tuple[Tensor, Tensor]:
    """The low and high edges around the model's outputs `y` (..., C)."""
    assert model.bands is not None
    width, limit = model.bands.half_width.to(y), model.clip or math.inf
    return (y - width).clamp(min=-limit), (y + width).clamp(max=limit)
