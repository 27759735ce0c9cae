"""What the columns of alpha, u, x and y mean. Datasets and fitted models both carry a schema."""

import base64
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

import numpy as np

INPUTS = ("alpha", "u")
ROLES = (*INPUTS, "x", "y")
_GEOMETRY = ("mesh", "domain")
# `T [K]` or `T (K)`, but neither the index in `U[0]` nor the argument in `u(t)`.
_UNIT_IN_NAME = re.compile(r"(.*?\S)(?:\s*\[(?!-?\d[-\d,]*\]$)([^][]+)\]|\s+\((.+)\))")
_SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train|training|test|testing|validation)(?![a-z])", re.I)


def split_unit(name: str) -> tuple[str, str | None]:
    """`T [K]` as `T` and `K`."""
    match = _UNIT_IN_NAME.fullmatch(name)
    return (match[1], (match[2] or match[3]).strip()) if match else (name, None)


def stem(name: str) -> str:
    """What two names for one quantity share: all but a unit, and a word like `train` or `test`."""
    return _SPLIT_IN_NAME.sub("train", split_unit(name)[0])


def is_time(name: str) -> bool:
    """Whether a coordinate is called as times usually are."""
    return bool(re.match(r"(t|time|times|\w*_time)(?![a-z])", name, re.IGNORECASE))


def find_name(name: str, names: Collection[str]) -> str | None:
    """`name`, or else the only one of `names` with its stem."""
    if name in names:
        return name
    similar = [other for other in names if stem(other) == stem(name)]
    return similar[0] if len(similar) == 1 else None


@dataclass(frozen=True, eq=False)
class Quantity:
    """A number, a label or a sampled function, which takes up neighbouring columns of an array.

    Args:
        name: None for columns that are matched by position. `T [K]` also gives the unit.
        shape: Of its values, which are flattened in row-major order. By default that of the
            `labels` or `sensors`, and otherwise one number.
        labels: The choices, each of which has a column that is 1 or 0.
        sensors: The positions of a function's values, by coordinate. A vector for each axis makes
            a grid. With `shape`, each may be any array that broadcasts to it.
        sensor_units: The units of those coordinates.
        moving: Whether the sensors differ from sample to sample, and so have no positions here.
        transfer: If each run had its own sensors: how its values were moved onto these.
        is_field: Whether the values are one function or separate numbers. None lets `fit` tell.
        axes: The names of the axes of `shape`; for a coordinate, of the axis that it runs along.
        entries: The names of its columns; for a made-up coordinate, of the points.
        made_up: For a coordinate that no file gave: the n for which point j was put at j / n.
    """

    name: str | None = None
    unit: str | None = None
    _: KW_ONLY
    shape: Any = ()
    labels: Sequence[str] = ()
    sensors: Mapping[str, Any] = field(default_factory=dict)
    sensor_units: Mapping[str, str] = field(default_factory=dict)
    moving: bool = False
    transfer: Mapping[str, Any] = field(default_factory=dict)
    is_field: bool | None = None
    axes: Sequence[str] = ()
    entries: Sequence[str] = ()
    made_up: int | None = None

    def __post_init__(self) -> None:
        if not all(isinstance(text, str | None) for text in (self.name, self.unit)):
            raise ValueError(f"a name and a unit must be text, got {self.name!r} and {self.unit!r}")
        if not isinstance(self.sensors, Mapping):
            raise ValueError(f"the sensors of {self} must be named, as in sensors={{'x': grid}}")
        sensors = {str(name): np.array(at, float) for name, at in self.sensors.items()}
        shape = tuple(np.atleast_1d(self.shape).tolist())
        if not all(isinstance(size, int) and size > 0 for size in shape):
            raise ValueError(f"the shape of {self} must be positive integers, got {self.shape!r}")
        vectors = [at for at in sensors.values() if at.ndim == 1]
        if vectors and len(vectors) == len(sensors) and len(shape) in (0, len(sensors)):
            sensors = dict(zip(sensors, np.ix_(*vectors), strict=True))
        if not shape and (sensors or len(self.labels)):
            shapes = [at.shape for at in sensors.values()]
            shape = np.broadcast_shapes(*shapes) if sensors else (len(self.labels),)
        settled: dict[str, Any] = {
            name: tuple(map(str, getattr(self, name))) for name in ("labels", "axes", "entries")
        }
        settled |= {
            "shape": shape,
            "unit": self.unit or (self.name and split_unit(self.name)[1]) or None,
            "sensors": {name: self._compact(name, at, shape) for name, at in sensors.items()},
            "sensor_units": dict(self.sensor_units),
            "is_field": True if sensors or self.moving else not len(self.labels) and self.is_field,
        }
        for name, value in settled.items():
            object.__setattr__(self, name, value)
        if self.axes and self.shape and len(self.axes) != len(self.shape):
            raise ValueError(f"{self} has the shape {self.shape}, but the axes {self.axes}")
        for names, size in ((self.labels, self.size), (self.entries, self.made_up or self.size)):
            if names and not len(set(names)) == len(names) == size:
                raise ValueError(f"{self} needs {size} different labels or entries, got {names}")

    def _compact(self, name: str, at: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Positions with one entry along each axis that they do not vary along."""
        fits = at.ndim == len(shape) and all(
            size in (1, whole) for size, whole in zip(at.shape, shape, strict=True)
        )
        if not (fits and np.isfinite(at).all()):
            raise ValueError(
                f"the sensors of {self} need finite positions along {name} that fit the shape "
                f"{shape}; got the shape {at.shape}"
            )
        for axis in range(at.ndim):
            if not np.diff(at, axis=axis).any():
                at = at.take([0], axis)
        return at

    def __str__(self) -> str:
        return "an unnamed quantity" if self.name is None else str(self.name)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def grid(self) -> tuple[int, ...]:
        """The shape without its axes of size one."""
        return tuple(size for size in self.shape if size > 1)

    def columns(self) -> list[str]:
        """The name of each column of a quantity that has a name."""
        if self.labels:
            return [f"{self.name}={label}" for label in self.labels]
        if self.size == 1:
            return [str(self)]
        return list(self.entries) or [f"{self.name}[{index}]" for index in range(self.size)]

    def to_dict(self) -> dict[str, Any]:
        """The arguments that differ from their defaults, ready for JSON."""
        found = {each.name: getattr(self, each.name) for each in fields(self)}
        found["sensors"] = {name: at.tolist() for name, at in self.sensors.items()}
        return {name: value for name, value in found.items() if value} | (
            {"is_field": False} if self.is_field is False else {}
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Schema:
    """The quantities of each array, in the order of its columns. A name stands for one number.

    `reading` holds the options with which `convert` read a solver's files. `samples` says where a
    dataset's samples came from: under a heading such as `file`, each name with its count.
    `mesh` is the mesh that all the runs share, and `domain` describes a shape that changes between
    them; docs/meshes.md lists the arrays of both.
    """

    alpha: Any = ()
    u: Any = ()
    x: Any = ()
    y: Any = ()
    reading: Mapping[str, Any] | None = None
    samples: Mapping[str, Sequence[tuple[str, int]]] = field(default_factory=dict)
    mesh: Mapping[str, np.ndarray] | None = field(default=None, repr=False)
    domain: Mapping[str, np.ndarray] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for role in ROLES:
            given = getattr(self, role)
            given = [given] if isinstance(given, str | Quantity) else given
            found = tuple(each if isinstance(each, Quantity) else Quantity(each) for each in given)
            names = [each.name for each in found]
            if any(names) and (not all(names) or len(set(names)) < len(names)):
                raise ValueError(f"each quantity in {role} needs a name of its own, got {names}")
            object.__setattr__(self, role, found)

    @classmethod
    def unnamed(cls, **sizes: int | None) -> "Schema":
        """For arrays with these numbers of columns, by role."""
        given: dict[str, Any] = {role: [Quantity(shape=n)] for role, n in sizes.items() if n}
        return cls(**given)

    def __getitem__(self, role: str) -> tuple[Quantity, ...]:
        return getattr(self, role)

    def having(self, role: str, quantities: Sequence[Quantity]) -> "Schema":
        changes: dict[str, Any] = {role: quantities}
        return replace(self, **changes)

    def size(self, role: str) -> int:
        return sum(quantity.size for quantity in self[role])

    def is_named(self, role: str) -> bool:
        return any(quantity.name for quantity in self[role])

    def spans(self, role: str) -> Iterator[tuple[Quantity, slice]]:
        """Each quantity with its columns."""
        start = 0
        for quantity in self[role]:
            yield quantity, slice(start, start := start + quantity.size)

    def columns(self, role: str) -> list[str]:
        """The name of each column. Unnamed ones are called like `alpha[0]`."""
        if not self.is_named(role):
            return Quantity(role, shape=self.size(role)).columns() if self[role] else []
        return [name for quantity in self[role] for name in quantity.columns()]

    def units(self, role: str) -> list[str | None]:
        return [quantity.unit for quantity in self[role] for _ in range(quantity.size)]

    def titles(self, role: str) -> list[str]:
        """Each column's name with its unit, like `T [K]`."""
        pairs = zip(self.columns(role), self.units(role), strict=True)
        return [title(name, unit) for name, unit in pairs]

    def to_dict(self) -> dict[str, Any]:
        found: dict[str, Any] = {role: [each.to_dict() for each in self[role]] for role in ROLES}
        found |= {"reading": self.reading, "samples": self.samples}
        for name in _GEOMETRY:
            found[name] = {key: _encoded(v) for key, v in (getattr(self, name) or {}).items()}
        return {name: value for name, value in found.items() if value}

    @classmethod
    def from_dict(cls, stored: Any) -> "Schema":
        try:
            roles = {role: [Quantity(**each) for each in stored.get(role, ())] for role in ROLES}
            geometry = {
                name: {key: _decoded(*values) for key, values in stored[name].items()}
                for name in _GEOMETRY
                if name in stored
            }
            return cls(**stored | roles | geometry)
        except (TypeError, AttributeError) as error:
            raise ValueError(f"the schema is damaged: {error}") from None

    def to_bytes(self) -> np.ndarray:
        """JSON as a vector of bytes, which any container of arrays can hold."""
        return np.frombuffer(json.dumps(self.to_dict()).encode(), np.uint8)

    @classmethod
    def from_bytes(cls, stored: np.ndarray) -> "Schema":
        try:
            return cls.from_dict(json.loads(stored.tobytes()))
        except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
            raise ValueError(f"the schema is damaged: {error}") from None


def _encoded(values: np.ndarray) -> list[Any]:
    """An array for JSON: its dtype, its shape, and its bytes in base64."""
    return [values.dtype.str, list(values.shape), base64.b64encode(values.tobytes()).decode()]


def _decoded(dtype: str, shape: list[int], text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()


def title(name: str, unit: str | None) -> str:
    """A name with its unit, once."""
    if unit in (None, split_unit(name)[1]):
        return name
    return f"{split_unit(name)[0] if name.endswith(']') else name} [{unit}]"
