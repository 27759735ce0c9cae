"""First and second derivatives of the trunk's hidden layers, by the chain rule written out.

`torch.func.jvp` gives the same, but spends milliseconds in Python on each layer, which would be
most of a step with a physics loss.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear


def _activated(p: Tensor, activation: str) -> tuple[Tensor, Tensor, Tensor]:
    """A smooth activation's value, slope and curvature."""
    if activation == "tanh":
        value = p.tanh()
        slope = 1 - value * value
        return value, slope, -2 * value * slope
    if activation == "silu":
        gate = p.sigmoid()
        rise = gate * (1 - gate)
        return p * gate, gate + p * rise, rise * (2 + p * (1 - 2 * gate))
    square = p * p
    gate = 0.5 + 0.5 * (p / math.sqrt(2)).erf()
    bell = (-0.5 * square).clamp(min=-60).exp() / math.sqrt(2 * math.pi)  # never subnormal
    return p * gate, gate + p * bell, bell * (2 - square)


def hidden_slopes(
    x: Tensor,
    frequencies: Tensor | None,
    layers: Sequence[Tensor],
    activation: str,
    directions: Sequence[Tensor],
) -> Tensor:
    """The derivative of `reference.hidden(reference.fourier(x))` along one or two vectors (d,).

    Passing the same tensor twice halves the work on the first derivatives.
    """
    second = len(directions) == 2
    distinct = directions[:1] if directions[0] is directions[-1] else directions
    rows, slopes, curve = x, [each.expand_as(x) for each in distinct], torch.zeros_like(x)
    if frequencies is not None:
        phase = 2 * math.pi * (x.unsqueeze(-2) * frequencies).sum(-1)
        sin, cos = phase.sin(), phase.cos()
        rates = [2 * math.pi * (each * frequencies).sum(-1) for each in distinct]
        rows, bend = torch.cat([x, sin, cos], -1), -rates[0] * rates[-1]
        slopes = [torch.cat([s, r * cos, -r * sin], -1) for s, r in zip(slopes, rates, strict=True)]
        curve = torch.cat([curve, bend * sin, bend * cos], -1)
    for weight, bias in zip(layers[::2], layers[1::2], strict=True):
        rows, slope, curvature = _activated(linear(rows, weight, bias), activation)
        slopes = [linear(each, weight) for each in slopes]
        if second:
            curve = curvature * slopes[0] * slopes[-1] + slope * linear(curve, weight)
        slopes = [slope * each for each in slopes]
    return curve if second else slopes[0]
