"""Derivatives in x of any function that treats its points separately, by nested `jvp`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from . import hyperparameters
from .scaling import Affine

Field = Callable[[Tensor], Tensor]


class _RefuseKinks(TorchFunctionMode):
    """Watches the calls rather than the modules, so that it sees into a user's own networks."""

    KINKED = ("relu", "relu6", "leaky_relu", "prelu", "rrelu", "hardtanh")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").rstrip("_") in self.KINKED:
            values = args[0] if args else kwargs["input"]
            if forward_ad.unpack_dual(values).tangent is not None:  # it depends on x
                raise ValueError(
                    "a ReLU trunk is piecewise linear, so its second and higher derivatives mean "
                    'nothing; train with activation="gelu", "silu" or "tanh"'
                )
        return func(*args, **(kwargs or {}))


def check_orders(order: Any, x_dim: int) -> list[int]:
    orders = order if isinstance(order, Sequence) else [order]
    if len(orders) != x_dim:
        raise ValueError(
            f"order must give one count for each of the {x_dim} axes of x, "
            f"like {(0,) * (x_dim - 1) + (2,)}; got {order!r}"
        )
    return [hyperparameters.count("each order", each, least=0) for each in orders]


def _along(field: Field, direction: Tensor) -> Field:
    return lambda x: torch.func.jvp(field, (x,), (direction,))[1]


def differentiate(
    field: Field, x: Tensor, orders: list[int], affine: Affine | None
) -> tuple[Tensor, Tensor]:
    """The derivative at physical points (..., d), as a numerator and a denominator (..., 1).

    Steps of one standardized unit keep the numerator near one, whatever the physical units are.
    """
    x = x.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    units = torch.ones_like(x) if affine is None else affine.unit(x.detach().nan_to_num(0, 0, 0))

    def watched(points: Tensor) -> Tensor:
        with _RefuseKinks() if sum(orders) > 1 else contextlib.nullcontext():
            return field(points)

    derived: Field = watched
    steps = torch.ones_like(x[..., :1])
    for axis, step in enumerate(torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)):
        for _ in range(orders[axis]):
            derived, steps = _along(derived, units * step), steps * units[..., axis, None]
    with torch.enable_grad():  # without it, SiLU's forward mode cannot be nested
        return derived(x), steps
