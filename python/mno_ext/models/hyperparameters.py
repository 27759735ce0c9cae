"""The checks on a model's constructor arguments."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from ..schema import Quantity, Schema


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return int(value)


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else count(name, value)


def clip(value: Any) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"clip must be a positive, finite number or None, got {value!r}")
    return None if value is None else float(value)


def per_network(name: str, value: Any, least: tuple[int, int, int]) -> int | tuple[int, ...]:
    """One count for all networks, or one each for the alpha branch, the u branch and the trunk."""
    if not isinstance(value, Sequence):
        return count(name, value)
    if len(value) != 3:
        raise ValueError(f"{name} must be one integer, or three for alpha, u and x, got {value!r}")
    return tuple(count(f"each {name}", *pair) for pair in zip(value, least, strict=True))


def grid(name: str, shape: Any) -> tuple[int, ...] | None:
    if shape is None:
        return None
    if not isinstance(shape, Sequence) or not 1 <= len(shape) <= 3:
        raise ValueError(f"{name} must be the sizes of one to three axes, got {shape!r}")
    return tuple(count(f"each size in {name}", size) for size in shape)


def with_grids(schema: Schema, alpha: Any = None, u: Any = None) -> Schema:
    """`schema` with each unnamed input whose grid is given as fields on that grid."""
    for role, shape in (("alpha", alpha), ("u", u)):
        if shape and not schema.is_named(role):
            field = Quantity(shape=shape, is_field=True)
            schema = schema.having(role, [field] * (schema.size(role) // field.size))
    return schema


def periods(periodic: Any, x_dim: int) -> dict[int, float] | None:
    if periodic is None:
        return None
    if not isinstance(periodic, Mapping):
        raise ValueError(f"periodic must map axes of x to periods, like {{0: 2.0}}: {periodic!r}")
    for axis, period in periodic.items():
        if count("each axis in periodic", axis, least=0) >= x_dim:
            raise ValueError(f"periodic names axis {axis}, but x has axes 0 to {x_dim - 1}")
        if isinstance(period, bool | str) or not 0 < period < math.inf:
            raise ValueError(f"the period of axis {axis} must be a positive number, got {period!r}")
    return {int(axis): float(periodic[axis]) for axis in sorted(periodic)} or None
