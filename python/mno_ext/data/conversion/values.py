"""Values that a user sets by name, in place of those in files."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mno_ext.data.files import listed
from mno_ext.schema import INPUTS, Quantity, Schema, find_name, split_unit


def settable(schema: Schema, role: str) -> Sequence[Quantity]:
    """The quantities; unnamed columns are one, called like their array."""
    if schema.is_named(role) or not schema[role]:
        return schema[role]
    return [Quantity(role, shape=schema.size(role))]


def checked_values(schema: Schema, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The values under the model's own names. Numbers may be given as text, parted by commas."""
    inputs = {str(each): each for role in INPUTS for each in settable(schema, role)}
    units = {name: each.unit for name, each in inputs.items()}
    units |= zip(schema.columns("x"), schema.units("x"), strict=True)
    found: dict[str, np.ndarray] = {}
    for given, value in values.items():
        if (name := find_name(given, units)) is None:
            raise ValueError(f"{given} cannot be set; the model takes {listed(units)}")
        if name in found:
            raise ValueError(f"{name} is set twice")
        if name != given and units[name] and split_unit(given)[1] not in (None, units[name]):
            raise ValueError(f"{given} cannot be set, since the model has it in {units[name]}")
        found[name] = _parsed(name, value, inputs.get(name))
    return found


def _parsed(name: str, value: Any, quantity: Quantity | None) -> np.ndarray:
    """A coordinate, which has no `quantity`, takes any number of values."""
    if quantity and quantity.labels:
        if str(value) not in quantity.labels:
            raise ValueError(f"{name} is one of {', '.join(quantity.labels)}, not {value!r}")
        return np.array(str(value))
    try:
        numbers = np.array(value.split(",") if isinstance(value, str) else value, float).ravel()
    except ValueError:
        numbers = np.array([np.nan])
    if not np.isfinite(numbers).all() or len(numbers) != (quantity or numbers).size:
        wanted = f"{quantity.size} finite number(s)" if quantity else "finite numbers"
        raise ValueError(f"{name} takes {wanted}, parted by commas; got {value!r}")
    return numbers.squeeze() if quantity else numbers
