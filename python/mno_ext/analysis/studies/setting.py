"""The quantities that a study can sweep."""

import math
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any


@dataclass(frozen=True)
class Setting:
    """The sizes of Def. 2.5, and of the model. None means all points, or `fit`'s own width."""

    n_alpha: int
    n_u: int
    n_x: int | None
    noise: float
    width: int | None

    def having(self, variable: str, value: Any) -> "Setting":
        return replace(self, **{variable: value})


VARIABLES = tuple(field.name for field in fields(Setting))


def checked(name: str, value: Any, least: int = 1) -> Any:
    """`value` as a plain number: the noise is a float from zero, and all else counts."""
    if name == "noise":
        if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise ValueError(f"noise must be finite and not negative, got {value!r}")
        return float(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return int(value)
