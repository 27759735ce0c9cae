"""Fixed inputs on which a copy of a model can be compared with the model."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .rollout import Rollout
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


def example_records(
    model: Surrogate, samples: int, points: Sequence[int], steps: int
) -> dict[str, Tensor]:
    """The `example_inputs`, unless the model is or holds a rollout, which noise would blow up.

    That gets the beginnings of training records, with points at and between its first `steps`.
    """
    inputs = example_inputs(model, samples, points)
    rollout = next((each for each in model.modules() if isinstance(each, Rollout)), None)
    if rollout is None:
        return inputs
    if found := rollout.support and rollout.support.examples(samples, torch.Generator()):
        real = zip(("alpha", "u"), found, strict=False)
        inputs |= {name: values for name, values in real if values is not None}
    timing, steps = rollout.timing, steps + rollout.young
    if rollout.lags:
        if rollout is model:  # a model around it takes only the length of training
            inputs["u"] = rollout.with_length(inputs["u"], steps * timing.samples + 1)
        steps = min(steps, int(rollout.last_step(rollout.record_length(inputs["u"].shape[1]))))
    index = torch.arange(math.prod(points), dtype=torch.float64)
    times = steps - (index * _GOLDEN).frac() * (steps - timing.lead)
    times = times.where(index % 2 == 1, times.round())
    inputs["x"][..., timing.axis] = (timing.origin + times * timing.interval).view(*points)
    return inputs
