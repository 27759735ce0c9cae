"""Derivatives in x, in closed form or by forward mode, through the trunk alone.

The output is a dot product of coefficients, which do not depend on x, with the trunk's last hidden
layer. So that layer is differentiated once per point, however many samples share the point.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..ops import reference
from . import hyperparameters, pipeline
from .networks import fusable_weights
from .slopes import hidden_slopes

if TYPE_CHECKING:
    from .base import OperatorModel

# From points to the last hidden layer, or a derivative of it, and to the head.
Basis = Callable[[Tensor], tuple[Tensor, Tensor]]


class _RefuseKinks(TorchFunctionMode):
    """Watches the calls rather than the modules, so that it sees into a user's own trunk."""

    KINKED = ("relu", "relu6", "leaky_relu", "prelu", "rrelu", "hardtanh")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").rstrip("_") in self.KINKED:
            raise ValueError(
                "a ReLU trunk is piecewise linear, so its second and higher derivatives mean "
                'nothing; train with activation="gelu", "silu" or "tanh"'
            )
        return func(*args, **(kwargs or {}))


def _orders(order: Any, x_dim: int) -> list[int]:
    orders = order if isinstance(order, Sequence) else [order]
    if len(orders) != x_dim:
        raise ValueError(
            f"order must give one count for each of the {x_dim} axes of x, "
            f"like {(0,) * (x_dim - 1) + (2,)}; got {order!r}"
        )
    return [hyperparameters.count("each order", each, least=0) for each in orders]


def _along(basis: Basis, direction: Tensor) -> Basis:
    def differentiated(x: Tensor) -> tuple[Tensor, Tensor]:
        _, slope, head = torch.func.jvp(basis, (x,), (direction,), has_aux=True)  # type: ignore[misc]
        return slope, head

    return differentiated


def _has_closed_form(model: "OperatorModel", orders: list[int]) -> bool:
    is_warped = model.scaling is not None and model.scaling.x.knee is not None
    is_plain = fusable_weights(model.trunk, model.activation) is not None
    return sum(orders) <= 2 and model.activation != "relu" and is_plain and not is_warped


def _closed_form(
    model: "OperatorModel", points: Tensor, orders: list[int]
) -> tuple[Tensor, Tensor]:
    affine = None if model.scaling is None else model.scaling.x
    points = points if affine is None else affine.standardize(points)
    rows, layers, frequencies, head = pipeline.trunk(model, points, model._like().dtype)
    steps = torch.eye(model.x_dim, dtype=rows.dtype, device=rows.device)
    if model.periodicity is not None:
        steps = steps * model.periodicity.stretch(affine).to(rows.dtype)
    directions = [step for step, order in zip(steps, orders, strict=True) for _ in range(order)]
    return hidden_slopes(rows, frequencies, layers, model.activation, directions), head


def derivative(
    model: "OperatorModel",
    alpha: Tensor | None,
    u: Tensor | None,
    x: Tensor,
    order: Sequence[int] | int,
    mask: Tensor | None,
) -> Tensor:
    orders, like = _orders(order, model.x_dim), model._like()
    if not any(orders):
        return model.forward(alpha, u, x, mask=mask)
    leading = pipeline.check_call(model, alpha, u, x, like.device)
    wide = any(t is not None and t.dtype == torch.float64 for t in (alpha, u, x))
    scaling = model.scaling
    affine = None if scaling is None else scaling.x
    pairing, points, counted = pipeline.group_points(x, mask, leading, affine)
    points = points.to(torch.float64, copy=True, memory_format=torch.contiguous_format)

    def hidden(points: Tensor) -> tuple[Tensor, Tensor]:
        with _RefuseKinks() if sum(orders) > 1 else contextlib.nullcontext():
            points = points if affine is None else affine.standardize(points)
            rows, layers, frequencies, head = pipeline.trunk(model, points, like.dtype)
            rows = reference.fourier(rows, frequencies)
            return reference.hidden(rows, layers, model.activation), head

    # Steps of one standardized unit keep the slopes near one, whatever the physical units are.
    units = torch.ones_like(points) if affine is None else affine.unit(points.detach())
    factor = torch.ones_like(points[..., :1]) if scaling is None else scaling.y.scale
    basis: Basis = hidden
    for axis, step in enumerate(torch.eye(model.x_dim, dtype=units.dtype, device=units.device)):
        for _ in range(orders[axis]):
            basis, factor = _along(basis, units * step), factor / units[..., axis, None]
    if _has_closed_form(model, orders):
        slopes, head = _closed_form(model, points, orders)  # (G, J, W)
    else:
        with torch.enable_grad():  # without it, SiLU's forward mode cannot be nested
            slopes, head = basis(points)

    standardized = alpha, u
    if scaling is not None:
        standardized = (
            pipeline.standardize(scaling.alpha, alpha),
            pipeline.standardize(scaling.u, u),
        )
    weights = pipeline.coefficients(model, *standardized, head, pairing)[..., :-1]  # (G, T, C, W)
    found = (weights.flatten(1, 2) @ slopes.mT).unflatten(1, weights.shape[1:3]).mT
    found = found * factor.unsqueeze(1).to(torch.float64 if wide else like.dtype)
    if counted is not None:
        found = torch.where(counted.unsqueeze(-1), found, 0)
    found = pairing.restore(found, x.shape[-2], *([model.channels] if model.channels else []))
    if model.clip is None:
        return found
    with torch.no_grad():
        clipped = model.forward(alpha, u, x, mask=mask).abs() >= model.clip
    return found.masked_fill(clipped, 0)
