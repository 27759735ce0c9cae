"""The bounds on alpha and the noise of the readings, given by position or by name."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mno_ext.schema import Schema, split_unit


def as_tensor(name: str, values: Any) -> Tensor:
    try:
        if torch.as_tensor(values).is_complex():
            raise TypeError("it is complex")
        return torch.as_tensor(values, dtype=torch.float64).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}") from None


def as_vector(name: str, values: Any, m: int) -> Tensor:
    vector = as_tensor(name, values)
    if vector.shape not in ((), (m,)) or vector.isnan().any():
        shape = tuple(vector.shape)
        raise ValueError(f"{name} must be one number or {m}, and none NaN; got shape {shape}")
    return vector.expand(m)


def by_name(what: str, given: Mapping[str, Any], schema: Schema, role: str) -> Tensor:
    """A value for each column, and NaN for those left out.

    A name is that of a quantity or of one column, with or without its unit. A quantity that has
    labels takes one of them.
    """
    names = schema.columns(role)
    places = {name: slice(index, index + 1) for index, name in enumerate(names)}
    places |= {quantity.name: span for quantity, span in schema.spans(role) if quantity.name}
    stems = [split_unit(name)[0] for name in places]
    titles = dict(zip(schema.titles(role), (places[name] for name in names), strict=True))
    short = {s: span for s, span in zip(stems, places.values(), strict=True) if stems.count(s) == 1}
    places = titles | short | places
    labels = {span.start: each.labels for each, span in schema.spans(role) if each.labels}
    values = torch.full((len(names),), math.nan, dtype=torch.float64)
    for name, value in given.items():
        if name not in places:
            known = [str(each) for each in schema[role]] if schema.is_named(role) else names
            raise ValueError(f"{what} names {name}, but the model's {role} has {', '.join(known)}")
        span = places[name]
        size, choices = span.stop - span.start, labels.get(span.start, ())
        if len(choices) == size:
            if str(value) not in choices:
                raise ValueError(f"{name} has the labels {', '.join(choices)}; got {value}")
            value = [label == str(value) for label in choices]
        elif isinstance(value, str):
            try:
                value = float(value)
            except ValueError:
                raise ValueError(f"{what} of {name} must be a number, got {value!r}") from None
        values[span] = as_vector(f"{what} of {name}", value, size)
    return values


def given_limits(bounds: Any, fixed: Mapping[str, Any] | None, schema: Schema) -> Tensor:
    """The low and high bounds (2, m), with NaN for each that is left out."""
    m, bounds = schema.size("alpha"), (None, None) if bounds is None else bounds
    if isinstance(bounds, Mapping) or len(bounds) != 2:
        raise ValueError(f"bounds must be (low, high), each one number, {m}, or numbers by name")

    def side(what: str, given: Any) -> Tensor:
        if given is None or isinstance(given, Mapping):
            return by_name(what, given or {}, schema, "alpha")
        return as_vector(what, given, m)

    limits = torch.stack([side("the low bound", bounds[0]), side("the high bound", bounds[1])])
    known = side("a fixed value", fixed)
    return limits.where(known.isnan(), known)


def check_limits(low: Tensor, high: Tensor, schema: Schema) -> None:
    """Refuse bounds that leave no room, or that leave a label to be searched for."""
    for at in (low > high).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"bounds must be (low, high), but {schema.titles('alpha')[at]} has {low[at]} > "
            f"{high[at]}; a bound that is left out is that of the training range"
        )
    for quantity, span in schema.spans("alpha"):
        if labels := quantity.labels:
            one_choice = [0] * (len(labels) - 1) + [1]
            if not (low[span].equal(high[span]) and sorted(low[span].tolist()) == one_choice):
                raise ValueError(
                    f"{quantity} is one of {', '.join(labels)}, which cannot be searched for; "
                    f"fix it with --set {quantity}={labels[0]}, or "
                    f"fixed={ ({str(quantity): labels[0]}) } in Python"
                )


def check_noise(noise: Any, shape: torch.Size, schema: Schema) -> Tensor:
    """The standard deviation of each reading."""
    if isinstance(noise, Mapping):
        noise = by_name("the noise", noise, schema, "y")
        for at in noise.isnan().nonzero()[:1, 0].tolist():
            raise ValueError(f"the noise of {schema.titles('y')[at]} is missing")
    noise = as_tensor("noise", noise)
    if noise.shape not in ((), (schema.size("y"),), shape):
        raise ValueError(
            f"noise must be one number, one for each channel, or of the readings' shape "
            f"{tuple(shape)}; got {tuple(noise.shape)}"
        )
    if not (noise.isfinite().all() and (noise >= 0).all()):
        raise ValueError("noise is a standard deviation, so it must be finite and not negative")
    return noise.expand(shape).contiguous()
