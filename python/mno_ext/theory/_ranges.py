"""Argument checks that name the argument and the bad value."""

import math
from collections.abc import Collection
from numbers import Integral


def positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, got {value!r}")


def non_negative(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be zero or more, and finite, got {value!r}")


def counting(**values: int) -> None:
    for name, value in values.items():
        if not isinstance(value, Integral) or value < 1:
            raise ValueError(f"{name} must be an integer of at least 1, got {value!r}")


def one_of(options: Collection[str], **values: str) -> None:
    for name, value in values.items():
        if value not in options:
            raise ValueError(f"{name} must be one of {list(options)}, got {value!r}")


def norm_exponent(**values: float) -> None:
    for name, value in values.items():
        if not value >= 1:
            raise ValueError(f"{name} must be at least 1 (inf is the sup norm), got {value!r}")
