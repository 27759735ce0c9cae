"""Checks of the numbers that users pass in."""

import math
from numbers import Integral, Real


def whole(name: str, value: object, least: int = 1) -> int:
    """Return `value` as a Python integer, whose products cannot overflow."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}")
    return int(value)


def positive(name: str, value: object, *, or_zero: bool = False) -> float:
    """Return `value` as a finite float above zero."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not math.isfinite(number) or number < 0 or (number == 0 and not or_zero):
        bound = "zero or more" if or_zero else "above zero"
        raise ValueError(f"{name} must be a finite number, {bound}; got {value!r}")
    return number
