"""Move inputs from each run's own sensors onto a schema's, and read its shape from its mesh.

A quantity's `transfer` says how: its `frame` is where the runs are laid over each other, and `axes`
are the coordinates that count, each in units of its `spacing`. `gaps` are the largest mean and
the largest single distance from a sensor to a run's own, and `loss` is what a round trip changes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mno_ext.data.alignment import Alignment
from mno_ext.data.geometry.domain import SHAPE, Domain
from mno_ext.data.geometry.resampling import resampled
from mno_ext.data.geometry.runs import Run, Sampled
from mno_ext.schema import INPUTS, ROLES, Quantity, Schema, find_name, stem

# The coordinates as they are, scaled to the run's own extent, or mapped onto the reference shape.
FIXED, SCALED, MAPPED = "fixed", "scaled", "mapped"
# A run may leave gaps this much wider than any training run did.
WIDER_GAPS = 2.5

Inputs = dict[str, np.ndarray]  # (n, columns) by role
Gaps = dict[tuple[str, str], np.ndarray]  # the mean and the largest, by role and name


def sampled(quantity: Quantity, values: np.ndarray, axes: Iterable[str]) -> Sampled:
    """One sample's values of a quantity that has fixed sensors, along these coordinates."""
    own = {name: quantity.sensors[name] for name in axes}
    first = min(np.flatnonzero(np.array(at.shape) > 1)[0] for at in own.values())
    shape = quantity.shape[first:]
    at = {name: np.broadcast_to(each[(0,) * first], shape).ravel() for name, each in own.items()}
    return Sampled(at, values.reshape(-1, np.prod(shape)))


def framed(
    points: np.ndarray, transfer: Mapping[str, Any], domain: Domain | None, alpha: np.ndarray | None
) -> np.ndarray:
    """A run's own sensors (n, d) in the frame of a transfer."""
    if transfer["frame"] == MAPPED:
        assert domain is not None and alpha is not None
        return domain.to_reference(alpha, points)
    if transfer["frame"] == FIXED:
        return points
    (low, high), size = np.array(transfer["box"]), np.ptp(points, axis=0)
    return low + (points - points.min(0)) * (high - low) / np.where(size > 0, size, 1)


def _is_same(one: Mapping[str, np.ndarray] | None, other: Mapping[str, np.ndarray] | None) -> bool:
    if one is other:
        return True
    one, other = one or {}, other or {}
    return one.keys() == other.keys() and all(np.array_equal(one[k], other[k]) for k in one)


def shape_of(schema: Schema) -> Quantity | None:
    """The input that the domain adds. It is the last of alpha."""
    return schema.alpha[-1] if schema.domain and len(schema.domain["modes"]) else None


def shape_input(count: int, taken: Iterable[Quantity]) -> Quantity:
    name = SHAPE + " of the mesh" * any(stem(str(each)) == SHAPE for each in taken)
    return Quantity(name, shape=count if count > 1 else (), is_field=False)


class Regridding:
    """An `Alignment` that also fills the columns which need each run's own sensors or mesh.

    With `checks`, a run whose sensors leave wider gaps than the transfer knows is refused.
    """

    def __init__(
        self,
        given: Schema,
        wanted: Schema,
        owner: str = "the model",
        *,
        has_meshes: bool,
        checks: bool = True,
        roles: Sequence[str] = ROLES,
        **options: Any,
    ) -> None:
        self.given, self.wanted, self.owner, self.checks = given, wanted, owner, checks
        is_named = any(map(wanted.is_named, ROLES))  # a new model takes the data's own domain
        self.is_new_domain = is_named and not _is_same(given.domain, wanted.domain)
        self.reshapes = self.is_new_domain and has_meshes and shape_of(wanted) is not None
        # The given quantity, its columns, the wanted one and its columns, by role.
        self.moved: dict[str, list[tuple[Quantity, slice, Quantity, slice]]] = {}
        self.kept: dict[str, list[slice | int]] = {}  # given columns, or a count of empty ones
        self.gaps: Gaps = {}
        told = given
        for role in INPUTS if "u" in roles else ():
            told = told.having(role, self._as_wanted(role))
        self.alignment = Alignment(told, wanted, owner, roles=roles, **options)

    def _as_wanted(self, role: str) -> Sequence[Quantity]:
        spans, targets = list(self.given.spans(role)), list(self.wanted.spans(role))
        names = {str(quantity): (quantity, span) for quantity, span in targets}
        own_shape = shape_of(self.given) if self.is_new_domain else None
        found, kept, moved = [], list[slice | int](), []
        for quantity, span in spans:
            name = find_name(str(quantity), names)
            is_only = len(spans) == len(targets) == 1 and role in (quantity.name, *names)
            target = targets[0] if is_only else names.get(name or "")
            if target and self._moves(quantity, target[0]):
                self._check(quantity, target[0])
                moved.append((quantity, span, *target))
                found.append(replace(target[0], unit=quantity.unit))
                kept.append(target[0].size)
            elif quantity is not own_shape:
                found.append(quantity)
                kept.append(span)
        if role == "alpha" and self.reshapes:
            found.append(self.wanted.alpha[-1])
            kept.append(found[-1].size)
        if kept == [span for _, span in spans]:
            return self.given[role]
        self.kept[role], self.moved[role] = kept, moved
        return found

    def _moves(self, given: Quantity, wanted: Quantity) -> bool:
        if not given.transfer:
            return bool(wanted.transfer and (given.sensors or given.moving))
        if not wanted.transfer:
            return bool(wanted.sensors or wanted.moving)
        is_alike = all(given.transfer.get(k) == wanted.transfer.get(k) for k in ("frame", "box"))
        is_stale = self.is_new_domain and wanted.transfer["frame"] == MAPPED
        return is_stale or not (is_alike and _is_same(given.sensors, wanted.sensors))

    def _check(self, given: Quantity, wanted: Quantity) -> None:
        for axis, unit in wanted.sensor_units.items():
            if (own := given.sensor_units.get(axis, unit)) != unit:
                raise ValueError(f"{axis} is in {own}, but {self.owner} has it in {unit}")
        for axis in wanted.sensors.keys() - set(wanted.transfer.get("axes", wanted.sensors)):
            here, there = given.sensors.get(axis, np.empty(0)), wanted.sensors[axis]
            if here.shape != there.shape or not np.allclose(here, there, 0, 1e-6 * np.ptp(there)):
                raise ValueError(f"{given} has other values of {axis} than {self.owner} takes")

    def __call__(self, given: Inputs, runs: Sequence[Run], names: Sequence[str]) -> Inputs:
        """The inputs of some runs, in the wanted form. `names` are for messages."""
        found = {}
        for role in filter(self.wanted.__getitem__, INPUTS):
            values = given.get(role, np.empty((len(runs), 0)))
            if role in self.kept:
                values = np.hstack(
                    [
                        values[:, at] if isinstance(at, slice) else np.zeros((len(values), at))
                        for at in self.kept[role]
                    ]
                )
            found[role] = self.alignment(role, values)
        for row, (run, name) in enumerate(zip(runs, names, strict=True)) if self.kept else ():
            try:
                self._fill(
                    {r: v[row] for r, v in given.items()},
                    {r: v[row] for r, v in found.items()},
                    run,
                )
            except ValueError as error:
                raise ValueError(f"{name}: {error}" if name else str(error)) from None
        return found

    def _fill(self, given: Inputs, found: Inputs, run: Run) -> None:
        domain, alpha = domain_of(self.wanted), found.get("alpha")
        if self.reshapes:
            assert domain is not None and alpha is not None and run.mesh is not None
            alpha[domain.arrays["scores"]] = domain.scores(alpha, run.mesh)
        for role, moved in self.moved.items():
            for quantity, span, wanted, columns in moved:
                own = run.inputs.get((role, str(quantity)))
                if own is None and (quantity.transfer or quantity.moving):
                    raise ValueError(
                        f"the data does not hold the run's own sensors of {quantity}, which "
                        f"{self.owner} needs; give the solver's files themselves"
                    )
                if own is None:
                    others = wanted.sensors.keys() - set(wanted.transfer["axes"])
                    axes = [
                        k for k, at in quantity.sensors.items() if at.size > 1 and k not in others
                    ]
                    own = sampled(quantity, given[role][span], axes)
                found[role][columns] = self._moved(role, own, wanted, domain, alpha)

    def _aligned(self, own: Sampled, wanted: Quantity) -> np.ndarray:
        """For a model whose runs shared their sensors, or had theirs matched by position."""
        shape, sensors = own.values.shape[1:], dict(own.at)
        if len(own.values) > 1:
            shape, sensors = own.values.shape, {name: at[None] for name, at in own.at.items()}
            sensors = {**wanted.sensors, **sensors}
        given = Schema(u=Quantity(wanted.name, shape=shape, sensors=sensors))
        return Alignment(given, Schema(u=wanted), self.owner, roles=["u"])("u", own.values.ravel())

    def _moved(
        self, role: str, own: Sampled, wanted: Quantity, domain: Domain | None, alpha: Any
    ) -> np.ndarray:
        if not wanted.transfer:
            return self._aligned(own, wanted)
        transfer, axes = wanted.transfer, wanted.transfer["axes"]
        names = [find_name(axis, own.at) for axis in axes] if len(axes) > 1 else [*own.at]
        sensors = np.stack([wanted.sensors[axis].ravel() for axis in axes], 1)
        if not all(names) or len(own.at) != len(axes):
            raise ValueError(
                f"the sensors of {wanted} lie along {', '.join(own.at)}, but those of {self.owner} "
                f"along {', '.join(axes)}"
            )
        if len(own.values) * len(sensors) != wanted.size:
            raise ValueError(
                f"{wanted} has {len(own.values)} value(s) at each sensor, but {self.owner} takes "
                f"{wanted.size // len(sensors)}"
            )
        points = framed(np.stack([own.at[n or ""] for n in names], 1), transfer, domain, alpha)
        spacing = np.array(transfer["spacing"])
        values, distances = resampled(points / spacing, own.values, sensors / spacing)
        gaps, key = np.array([distances.mean(), distances.max()]), (role, str(wanted))
        self.gaps[key] = np.maximum(gaps, self.gaps.get(key, 0))
        if self.checks and (gaps > WIDER_GAPS * np.maximum(transfer["gaps"], (0.25, 0.5))).any():
            place = zip(axes, sensors[distances.argmax()], strict=True)
            raise ValueError(
                f"{wanted} does not suit {self.owner}: its sensors leave far wider gaps than those "
                f"of any training run, as near {', '.join(f'{n} = {v:.4g}' for n, v in place)}"
            )
        return values.ravel()


_LAST: list[Domain] = []


def domain_of(schema: Schema) -> Domain | None:
    """The last one is kept, since it prepares its landmarks once."""
    if not schema.domain:
        return None
    last = _LAST[:1]
    if not last or last[0].arrays["landmarks"] is not schema.domain["landmarks"]:
        _LAST[:] = last = [Domain(schema.domain)]
    return last[0]
