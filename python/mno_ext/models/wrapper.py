"""A surrogate that is made of other surrogates of the same quantities."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ..schema import ROLES, Quantity, Schema
from .scaling import Affine, Scaling
from .surrogate import Surrogate


class Wrapper(Surrogate):
    """Holds `members`, which `compute` calls in physical units like any other model.

    It takes over what its fitted members know: their schema, scaling, points, support and
    prior. `fit` trains the members in place, and scales those that are new.
    """

    physical_units = True
    members: Any  # a ModuleList of surrogates

    def __init__(self, members: Iterable[Surrogate], clip: float | None = None) -> None:
        members = [members] if isinstance(members, Surrogate) else list(members)
        if not members or not all(isinstance(member, Surrogate) for member in members):
            given = [type(member).__name__ for member in members]
            raise TypeError(f"members must be one or more models, got {given}")
        _check_alike(members)
        first = members[0]
        super().__init__(first.alpha_dim, first.u_dim, first.x_dim, first.channels, clip)
        self.members = nn.ModuleList(members)
        self.training = any(member.training for member in members)
        self.schema = next(filter(_is_described, members), first).schema
        if fitted := [member for member in members if member.scaling is not None]:
            self._inherit(fitted)

    def _inherit(self, fitted: Sequence[Surrogate]) -> None:
        affines = {role: [getattr(each.scaling, role) for each in fitted] for role in ROLES}
        shared: dict[str, Any] = {role: _shared_range(found) for role, found in affines.items()}
        self.scaling = Scaling(**shared)
        self.points = next((each.points for each in fitted if each.points is not None), None)
        self.support = next((each.support for each in fitted if each.support is not None), None)
        if (statistics := fitted[0].statistics) is not None:  # the prior, but not the error
            self.statistics = replace(statistics, weights="")


def with_members(model: Surrogate) -> list[Surrogate]:
    """`model`, and every model inside it that predicts the same quantities."""
    members = model.members if isinstance(model, Wrapper) else ()
    return list(dict.fromkeys([model, *(each for one in members for each in with_members(one))]))


def _shared_range(affines: Sequence[Affine | None]) -> Affine | None:
    """The first one's map, with the part of the training range that all of them have."""
    if (first := affines[0]) is None:
        return None
    low, high = first.low, first.high
    for other in filter(None, affines):
        low, high = low.maximum(other.low), high.minimum(other.high)
    middle, shared = low / 2 + high / 2, copy.deepcopy(first)
    rows = first.shift, first.scale, low.minimum(middle), high.maximum(middle)
    shared.table = torch.stack(torch.broadcast_tensors(*rows))
    if first.knee is not None:
        shared.knee = first.knee.expand(len(middle)).clone()
    return shared


def _is_described(model: Surrogate) -> bool:
    return model.scaling is not None or any(map(model.schema.is_named, ROLES))


def _check_alike(members: Sequence[Surrogate]) -> None:
    for name in ("alpha_dim", "u_dim", "x_dim", "channels"):
        if len(set(sizes := [getattr(member, name) for member in members])) > 1:
            raise ValueError(f"the members must have the same {name}, but they have {sizes}")
    described = [(index, each.schema) for index, each in enumerate(members) if _is_described(each)]
    for index, schema in described[1:]:
        if found := _difference(described[0][1], schema):
            raise ValueError(f"members {described[0][0]} and {index} differ: {found}")


def _difference(first: Schema, second: Schema) -> str | None:
    for role in ROLES:
        pairs = zip(first.titles(role), second.titles(role), strict=True)
        for column, (one, other) in enumerate(pairs):
            if one != other:
                return f"column {column} of {role} is {one} in one, and {other} in the other"
        for quantity, twin in zip(first[role], second[role], strict=False):
            if not _same_sensors(quantity, twin):
                return f"they have {quantity.name or role} at different sensors"
    return None


def _same_sensors(one: Quantity, other: Quantity) -> bool:
    if one.is_field and other.is_field and one.grid != other.grid:
        return False
    if any(getattr(one, n) != getattr(other, n) for n in ("sensor_units", "made_up", "entries")):
        return False
    if not (one.sensors and other.sensors):
        return True
    return one.sensors.keys() == other.sensors.keys() and all(
        at.shape == other.sensors[name].shape
        and np.allclose(at, other.sensors[name], rtol=0, atol=1e-6 * np.ptp(at))
        for name, at in one.sensors.items()
    )
