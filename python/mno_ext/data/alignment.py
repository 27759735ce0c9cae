"""Bring columns into the form that another schema describes: by name, and onto its sensors.

This is the one place where new data meets a model, and where a file meets the others of its
conversion. What cannot be brought into that form for certain is refused by name.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mno_ext.data.interpolation import Unreachable, transfer
from mno_ext.schema import INPUTS, ROLES, Quantity, Schema, stem

# Takes values (n, columns). Where there is nothing to do, None stands in its place.
Change = Callable[[np.ndarray], np.ndarray]
_EPOCH = re.compile(r"(\w+ since .+?)(?: \((\w+)\))?")
_RENAME = "`mno convert --rename OLD=NEW` gives a quantity another name"


class _Held(NamedTuple):
    """A quantity, and its columns in its array."""

    quantity: Quantity
    columns: np.ndarray


class Alignment:
    """How arrays that `given` describes become those that `wanted` does.

    Args:
        owner: What `wanted` belongs to, for messages.
        points: The given shared points (J, d), if there are any.
        exact: Whether the given sensors may also not reach beyond the wanted ones.
    """

    def __init__(
        self,
        given: Schema,
        wanted: Schema,
        owner: str = "the model",
        *,
        roles: Sequence[str] = ROLES,
        points: np.ndarray | None = None,
        exact: bool = False,
    ) -> None:
        self.given, self.wanted, self.owner = given, wanted, owner
        self.points, self.exact = points, exact
        self.changes: dict[str, Change] = {}
        # For each wanted channel, the given one.
        self.channels = list(range(wanted.size("y")))
        taken: dict[str, Any] = {}
        for role in roles:
            if given[role] != wanted[role] and (given[role] or role != "y"):
                self._align(role)
            knows_more = given.is_named(role) or (given[role] and _is_bare(wanted[role]))
            if wanted.is_named(role) or role in self.changes or not knows_more:
                taken[role] = wanted[role]
        if self.changes or any(map(wanted.is_named, ROLES)):
            taken["reading"] = wanted.reading
        if any(map(wanted.is_named, ROLES)):
            taken |= {"domain": wanted.domain, "mesh": wanted.mesh}
        self.schema = replace(given, **taken)

    def __call__(self, role: str, values: np.ndarray) -> np.ndarray:
        """Values (..., given columns) as (..., wanted columns)."""
        if role not in self.changes:
            return values
        changed = self.changes[role](values.reshape(-1, values.shape[-1]))
        return changed.reshape(*values.shape[:-1], -1)

    def _align(self, role: str) -> None:
        given, wanted = (_held(schema, role) for schema in (self.given, self.wanted))
        if not given or not wanted:
            if given or wanted:
                raise self._other_size(role)
            return
        by_position = _is_anonymous(role, given, wanted) or _is_anonymous(role, wanted, given)
        pairs = (self._by_position if by_position else self._by_name)(role, given, wanted)
        steps = [(a.columns, b.columns, self._change(role, a, b.quantity)) for a, b in pairs]
        if all(change is None and np.array_equal(a, b) for a, b, change in steps):
            return
        size = self.wanted.size(role)
        if role == "y":
            for source, target, _ in steps:
                self.channels[target[0]] = int(source[0])
        is_copy = all(change is None for _, _, change in steps)

        def apply(values: np.ndarray) -> np.ndarray:
            result = np.empty((len(values), size), values.dtype if is_copy else float)
            for source, target, change in steps:
                part = values[:, source]
                result[:, target] = part if change is None else change(part.astype(float))
            return result

        self.changes[role] = apply

    def _by_position(
        self, role: str, given: list[_Held], wanted: list[_Held]
    ) -> list[tuple[_Held, _Held]]:
        if role in INPUTS and len(given) == len(wanted):
            return list(zip(given, wanted, strict=True))
        if self.given.size(role) != self.wanted.size(role):
            raise self._other_size(role)
        if role in INPUTS:  # the columns are shared out in another way, so only they can match
            columns = np.arange(self.given.size(role))
            return [(whole := _Held(Quantity(shape=len(columns)), columns), whole)]
        return list(zip(_singly(given), _singly(wanted), strict=True))

    def _other_size(self, role: str) -> ValueError:
        has, takes = (_listed(schema, role) for schema in (self.given, self.wanted))
        return ValueError(f"the data has {has}, but {self.owner} takes {takes}")

    def _by_name(
        self, role: str, given: list[_Held], wanted: list[_Held]
    ) -> list[tuple[_Held, _Held]]:
        pairs: list[tuple[_Held, _Held]] = []
        if role in INPUTS:
            pairs, given, wanted = _paired(given, wanted, role)
            # Columns that have names of their own are matched one by one, unless they have places.
            for pair in [pair for pair in pairs if _has_named_columns(*pair)]:
                pairs.remove(pair)
                given, wanted = [*given, pair[0]], [*wanted, pair[1]]
        more, unknown, missing = _paired(_singly(given), _singly(wanted), role)
        if missing or unknown:
            problems = [f"lacks {_names(missing)}"] * bool(missing)
            problems += [f"has {_names(unknown)}, unknown to {self.owner}"] * bool(unknown)
            hint = f"; {_RENAME}" if missing and unknown else ""
            raise ValueError(f"{role} of the data {', and '.join(problems)}{hint}")
        return pairs + more

    def _change(self, role: str, held: _Held, wanted: Quantity) -> Change | None:
        given = held.quantity
        name = wanted.name or given.name or role
        first = self._units(name, given.unit, wanted.unit)
        second: Change | None = None
        if given.labels and wanted.labels:
            second = self._labels(name, given.labels, wanted.labels)
        elif given.name and wanted.name and bool(given.labels) != bool(wanted.labels):
            raise ValueError(
                f"{name} holds {'labels' if given.labels else 'numbers'} in the data, but not for "
                f"{self.owner}; convert both with --labels {name}, or neither"
            )
        elif role == "x":
            second = self._coordinate(name, held, wanted)
        elif role in INPUTS:
            second = self._sensors(role, name, given, wanted)
        if first is None or second is None:
            return first or second
        return lambda values: second(first(values))

    def _units(self, name: str, given: str | None, wanted: str | None) -> Change | None:
        """Times are moved to the wanted epoch and step, as the CF conventions define them."""
        if given is None or wanted is None or given.split() == wanted.split():
            return None
        here, there = _EPOCH.fullmatch(given), _EPOCH.fullmatch(wanted)
        if not (here and there and here[2] == there[2]):
            raise ValueError(
                f"{name} is in {given}, but {self.owner} has it in {wanted}; convert its values, "
                f"or if these are one unit, give `mno convert` --unit '{stem(name)}={wanted}'"
            )
        import cftime

        # The second date is far from the first, so that their difference keeps its digits.
        calendar, span = here[2] or "standard", 3600
        try:
            dates = cftime.num2date([0, span], here[1], calendar)
            start, stop = map(float, cftime.date2num(dates, there[1], calendar))
        except ValueError as error:
            raise ValueError(f"{name} cannot go from {given} to {wanted}: {error}") from None
        return lambda values: start + values * (stop - start) / span

    def _labels(self, name: str, given: Sequence[str], wanted: Sequence[str]) -> Change | None:
        if given == wanted:
            return None
        matrix = np.array(given)[:, None] == np.array(wanted)

        def relabel(values: np.ndarray) -> np.ndarray:
            if (unknown := values.any(0) & ~matrix.any(1)).any():
                raise ValueError(
                    f"{name} has the label {given[unknown.argmax()]!r}, unknown to {self.owner}, "
                    f"which has {', '.join(wanted)}"
                )
            return values @ matrix

        return relabel

    def _coordinate(self, name: str, held: _Held, wanted: Quantity) -> Change | None:
        """Made-up coordinates j / n mean the same only at the same n: nothing says whether the
        last point lies on the domain's end, or a step before it."""
        given = held.quantity
        if given.made_up == wanted.made_up:
            if not (given.entries and wanted.entries) or given.entries == wanted.entries:
                return None
            if unknown := set(given.entries) - set(wanted.entries):
                raise ValueError(f"the data has the point {min(unknown)}, unknown to {self.owner}")
            places = np.array([*map(wanted.entries.index, given.entries)]) / len(given.entries)
            return lambda at: np.interp((at * len(places)).round(), range(len(places)), places)
        if not (self.given.is_named("x") and self.wanted.is_named("x")):
            return None
        if not given.made_up and (not self.given.y or self._confirms(held, wanted.made_up or 1)):
            return None
        axis = next(iter((given if given.made_up else wanted).axes), name)
        here, there = (
            f"{each.made_up} points without coordinates" if each.made_up else "coordinates"
            for each in (given, wanted)
        )
        raise ValueError(
            f"along {axis} the data has {here}, and {self.owner} has {there}, so their places "
            f"cannot be compared; convert both with --x, or with --grid {axis}=START:STOP"
        )

    def _confirms(self, held: _Held, count: int) -> bool:
        """Whether the given coordinates are themselves j / n, for the wanted n or their own."""
        if self.points is None:
            return False
        at = np.unique(self.points[:, held.columns[0]])
        on_wanted = np.allclose(at * count, (at * count).round(), atol=1e-3) and at[-1] < 1
        return on_wanted or np.allclose(at * len(at), np.arange(len(at)), atol=1e-2)

    def _sensors(self, role: str, name: str, given: Quantity, wanted: Quantity) -> Change | None:
        if given.moving and wanted.sensors:
            raise ValueError(
                f"the sensors of {name} differ from sample to sample, but {self.owner} reads it at "
                "fixed ones; give the solver's files themselves, with one set of sensors in each"
            )
        here, there = self._positions(name, given, wanted)
        free = [_free_axes(*each) for each in ((given, here), (wanted, there))]
        if given.axes and wanted.axes:  # stored with its axes in another order
            order = [wanted.axes[k] for k in free[1]]
            if sorted(order) == sorted(given.axes[k] for k in free[0]):
                free[0] = list(map(given.axes.index, order))
        sizes = [[given.shape[k] for k in free[0]], [wanted.shape[k] for k in free[1]]]
        if sizes[0] != sizes[1]:
            is_flat = any(len(each.grid) < 2 and not each.is_field for each in (given, wanted))
            if given.size == wanted.size and is_flat:
                return None
            if not (given.name or wanted.name or given.is_field or wanted.is_field):
                raise self._other_size(role)
            raise ValueError(
                f"{name} has {_extent(given)}, but {self.owner} takes {_extent(wanted)}; to be "
                "interpolated, it needs the positions of its sensors in both, from --x, --grid or "
                "--sensors-at of `mno convert`"
            )
        if not here and free[0] == sorted(free[0]):
            return None
        for number, (one, other) in enumerate(zip(*free, strict=True)):
            here[f"axis {number}"] = np.indices(given.shape, sparse=True)[one]
            there[f"axis {number}"] = np.indices(wanted.shape, sparse=True)[other]
        points = [_flattened(here, given.shape), _flattened(there, wanted.shape)]
        return self._interpolation(name, points[0], points[1], list(there))

    def _positions(
        self, name: str, given: Quantity, wanted: Quantity
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The sensors of both, under the wanted names and in the wanted units; or of neither."""
        here, there = _coordinates(given), _coordinates(wanted)
        if not here or not there:
            return {}, {}
        anonymous = any(str(each.quantity).startswith("x[") for each in (*here, *there))
        if len(here) == len(there) and (len(here) == 1 or anonymous):
            pairs = list(zip(here, there, strict=True))
        else:
            pairs, unknown, missing = _paired(here, there, "x")
            if missing or unknown:
                raise ValueError(
                    f"the sensors of {name} lie along {_names(here)}, but those of {self.owner} "
                    f"along {_names(there)}"
                )
        found = {}
        for (one, at), (other, _) in sorted(pairs, key=lambda pair: _index(there, pair[1])):
            change = self._units(str(other), one.unit, other.unit)
            found[str(other)] = at if change is None else change(at)
        return found, {str(each): at for each, at in there}

    def _interpolation(
        self, name: str, given: np.ndarray, wanted: np.ndarray, axes: list[str]
    ) -> Change | None:
        def refusal(error: Unreachable) -> ValueError:
            return ValueError(f"{name} does not suit {self.owner}: its sensors {error}")

        try:
            move = transfer(given, wanted, axes)
            if move is not None and self.exact:
                _check_reach(given, wanted, axes)
        except Unreachable as error:
            raise refusal(error) from None

        def change(values: np.ndarray) -> np.ndarray:
            try:
                return values if move is None else move(values)
            except Unreachable as error:
                raise refusal(error) from None

        return move and change


def _check_reach(given: np.ndarray, wanted: np.ndarray, axes: list[str]) -> None:
    for name, here, there in zip(axes, given.T, wanted.T, strict=True):
        step = 1.5 * np.diff(np.unique(there)).max(initial=0)
        if here.min() < there.min() - step or here.max() > there.max() + step:
            raise Unreachable(
                f"lie from {name} = {here.min():.6g} to {here.max():.6g}, and all but "
                f"{there.min():.6g} to {there.max():.6g} would be lost"
            )


def _held(schema: Schema, role: str) -> list[_Held]:
    return [_Held(each, np.arange(at.start, at.stop)) for each, at in schema.spans(role)]


def _index(among: list[_Held], held: _Held) -> int:
    return [each.quantity for each in among].index(held.quantity)


def _is_bare(quantities: Sequence[Quantity]) -> bool:
    return len(quantities) == 1 and not quantities[0].is_field


def _is_anonymous(role: str, own: list[_Held], other: list[_Held]) -> bool:
    """Whether nothing but their order tells these columns apart."""
    first = own[0].quantity
    if first.name is None or (role == "x" and len(own) == len(other) == 1 and not first.entries):
        return True
    if role != "x" and all(re.fullmatch(rf"{role}(\[\d+\])?", str(each)) for each, _ in own):
        return role != "alpha" or first.size > 1  # one number may well be called alpha
    is_matrix = first.size > 1 and not (first.labels or first.entries or first.is_field)
    is_known = is_matrix and not {str(each) for each, _ in other}.isdisjoint(first.columns())
    return len(own) == 1 < len(other) and is_matrix and not is_known


def _has_named_columns(given: _Held, wanted: _Held) -> bool:
    one, other = given.quantity, wanted.quantity
    return bool(one.entries and other.entries and not (one.sensors and other.sensors))


def _singly(held: list[_Held]) -> list[_Held]:
    """Each column as a quantity of its own, where that is how it can be told."""
    found = []
    for quantity, columns in held:
        if quantity.size == 1 or quantity.labels or (quantity.is_field and not quantity.entries):
            found.append(_Held(quantity, columns))
        else:
            names = quantity.columns() if quantity.name else [None] * quantity.size
            each = zip(names, columns[:, None], strict=True)
            found += [_Held(Quantity(name, quantity.unit), column) for name, column in each]
    return found


def _paired(
    given: list[_Held], wanted: list[_Held], role: str
) -> tuple[list[tuple[_Held, _Held]], list[_Held], list[_Held]]:
    """The pairs, and what is left of each side. A coordinate also answers to its axis's name."""
    keys: list[Callable[[Quantity], str]] = [str, lambda each: stem(str(each))]
    keys += [lambda each: each.axes[0] if len(each.axes) == 1 else stem(str(each))] * (role == "x")
    pairs = []
    for key in keys:
        sides: list[dict[str, _Held | None]] = [{}, {}]
        for side, members in zip(sides, (given, wanted), strict=True):
            for held in members:  # a key that two quantities have tells nothing
                side[key(held.quantity)] = None if key(held.quantity) in side else held
        found = [(a, b) for name, b in sides[1].items() if b and (a := sides[0].get(name))]
        given = _without(given, [a for a, _ in found])
        wanted = _without(wanted, [b for _, b in found])
        pairs += found
    return pairs, given, wanted


def _without(held: list[_Held], taken: list[_Held]) -> list[_Held]:
    gone = set(map(id, taken))
    return [each for each in held if id(each) not in gone]


def _coordinates(field: Quantity) -> list[_Held]:
    """The coordinates along which its sensors differ, each with its positions."""
    return [
        _Held(Quantity(name, field.sensor_units.get(name), axes=_axes_of(field, at)), at)
        for name, at in field.sensors.items()
        if at.size > 1
    ]


def _axes_of(field: Quantity, positions: np.ndarray) -> list[str]:
    return [axis for axis, size in zip(field.axes, positions.shape, strict=False) if size > 1]


def _free_axes(field: Quantity, positions: dict[str, np.ndarray]) -> list[int]:
    """The axes along which no coordinate varies, whose entries are matched in order."""
    placed = np.broadcast_shapes([1] * len(field.shape), *(at.shape for at in positions.values()))
    return [axis for axis, size in enumerate(field.shape) if size > placed[axis]]


def _flattened(positions: dict[str, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    columns = [np.broadcast_to(at, shape).ravel() for at in positions.values()]
    return np.stack(columns, 1).astype(float)


def _extent(quantity: Quantity) -> str:
    if len(quantity.grid) > 1:
        return f"a grid of {quantity.grid}"
    return f"{quantity.size} values" if quantity.size > 1 else "one value"


def _names(held: Sequence[_Held], at_most: int = 8) -> str:
    shown = ", ".join(str(each.quantity) for each in held[:at_most])
    return shown + f" and {len(held) - at_most} more" * (len(held) > at_most)


def _listed(schema: Schema, role: str) -> str:
    if not schema[role]:
        return f"no {role}"
    names = f" ({_names(_held(schema, role))})" * schema.is_named(role)
    return f"{role} with {schema.size(role)} {'channel' if role == 'y' else 'column'}(s){names}"
