"""Fixed inputs on which a copy of a model can be compared with the model."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .surrogate import Surrogate

_GOLDEN = (math.sqrt(5) - 1) / 2


def example_inputs(model: Surrogate, samples: int, points: Sequence[int]) -> dict[str, Tensor]:
    """alpha, u and x (*points, d) of a model on the CPU: float64, within its training ranges.

    No generator is used, so they are the same under every release of torch.
    """
    inputs, start = {}, 1
    for name, leading in (("alpha", [samples]), ("u", [samples]), ("x", points)):
        if (size := getattr(model, f"{name}_dim")) is None:
            continue
        index = torch.arange(start, start := start + math.prod(leading) * size, dtype=torch.float64)
        values = (index * (index * _GOLDEN).frac()).frac().view(*leading, size)
        if (affine := getattr(model.scaling, name, None)) is not None:
            low, high = affine.standardize(affine.low), affine.standardize(affine.high)
            values = affine.restore(low + values * (high - low))
        inputs[name] = values
    return inputs
