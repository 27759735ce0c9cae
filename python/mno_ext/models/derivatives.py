"""Derivatives in x, in closed form or by forward mode, through the trunk alone.

The output is a dot product of coefficients, which do not depend on x, with the trunk's last hidden
layer. So that layer is differentiated once per point, however many samples share the point.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops import choice, reference
from . import calls, forward_mode, pipeline
from .networks import fusable_weights
from .pipeline import Factorized
from .slopes import hidden_slopes


def _has_closed_form(model: Factorized, orders: list[int]) -> bool:
    is_warped = model.scaling is not None and model.scaling.x.knee is not None
    is_plain = fusable_weights(model.trunk, model.activation) is not None
    return sum(orders) <= 2 and model.activation != "relu" and is_plain and not is_warped


def _closed_form(
    model: Factorized, points: Tensor, orders: list[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """The hidden layer's slopes (G, J, W), the physical size of their steps, and the head."""
    affine = None if model.scaling is None else model.scaling.x
    points = points.double() if affine is None else affine.standardize(points)
    rows, layers, frequencies, head = pipeline.trunk(model, points, model._like().dtype)
    steps = torch.eye(model.x_dim, dtype=rows.dtype, device=rows.device)
    if model.periodicity is not None:
        steps = steps * model.periodicity.stretch(affine).to(rows.dtype)
    axes = [axis for axis, order in enumerate(orders) for _ in range(order)]
    along = steps.unbind()
    slopes = hidden_slopes(rows, frequencies, layers, model.activation, [along[a] for a in axes])
    units = (points.new_ones(1) if affine is None else affine.scale).expand(model.x_dim)
    return slopes, torch.stack([units[axis] for axis in axes]).prod().view(1, 1, 1), head


def _forward_mode(
    model: Factorized, points: Tensor, orders: list[int]
) -> tuple[Tensor, Tensor, Tensor]:
    affine, dtype = None if model.scaling is None else model.scaling.x, model._like().dtype

    def hidden(points: Tensor) -> Tensor:
        points = points if affine is None else affine.standardize(points)
        rows, layers, frequencies, _ = pipeline.trunk(model, points, dtype)
        return reference.hidden(reference.fourier(rows, frequencies), layers, model.activation)

    slopes, steps = forward_mode.differentiate(hidden, points, orders, affine)
    if fusable_weights(model.trunk, model.activation) is None:
        return slopes, steps, pipeline.identity_head(model, slopes)
    return slopes, steps, pipeline.trunk(model, points, dtype).head  # this runs no layer


def derivative(
    model: Factorized,
    alpha: Tensor | None,
    u: Tensor | None,
    x: Tensor,
    order: Sequence[int] | int,
    mask: Tensor | None,
) -> Tensor:
    orders, like = forward_mode.check_orders(order, model.x_dim), model._like()
    if not any(orders):
        return model.forward(alpha, u, x, mask=mask)
    leading = model._check_call(alpha, u, x, like.device)
    scaling = model.scaling
    affine = None if scaling is None else scaling.x
    pairing, points, counted = pipeline.group_points(x, mask, leading, affine)
    if not like.is_cpu:
        choice.note_plain_torch("the trunk's derivatives in x", "no kernel computes them")
    route = _closed_form if _has_closed_form(model, orders) else _forward_mode
    slopes, steps, head = route(model, points, orders)
    factor = (1 if scaling is None else scaling.y.scale) / steps

    standardized = alpha, u
    if scaling is not None:
        standardized = (
            pipeline.standardize(scaling.alpha, alpha),
            pipeline.standardize(scaling.u, u),
        )
    weights = pipeline.coefficients(model, *standardized, head, pairing)[..., :-1]  # (G, T, C, W)
    found = (weights.flatten(1, 2) @ slopes.mT).unflatten(1, weights.shape[1:3]).mT
    found = found * factor.unsqueeze(1).to(calls.output_dtype(like, alpha, u, x))
    if counted is not None:
        found = torch.where(counted.unsqueeze(-1), found, 0)
    found = pairing.restore(found, x.shape[-2], *([model.channels] if model.channels else []))
    if model.clip is None:
        return found
    with torch.no_grad():
        clipped = model.forward(alpha, u, x, mask=mask).abs() >= model.clip
    return found.masked_fill(clipped, 0)
