"""What the user asks for: which arrays, and which of their axes, play which role."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from mno_ext.schema import INPUTS

SENSORS_AT = "sensors_at"
# The options that name arrays. The first output leads, since it has every sample and point.
ARRAY_ROLES = ("y", "x", *INPUTS, "mask", "group", SENSORS_AT)
# Axis names with a fixed meaning. Any other name is an axis of points, or of sensors.
CHANNEL, COORD, ROW, FILE = "channel", "coord", "row", "file"
_SAMPLE_AXIS = re.compile(r"(sample|task|input)s?\d*")
_SPEC = re.compile(r"(.+)\[([^][]*)\]", re.DOTALL)


def is_sample_axis(name: str) -> bool:
    return bool(_SAMPLE_AXIS.fullmatch(name))


def is_point_axis(name: str) -> bool:
    return not is_sample_axis(name) and name not in (CHANNEL, COORD, FILE)


class Axis(NamedTuple):
    """A named axis, or a slice of one. An int in its place picks one entry and drops the axis."""

    name: str
    part: slice = slice(None)

    def __str__(self) -> str:
        if self.part == slice(None):
            return self.name
        bounds = (self.part.start, self.part.stop, self.part.step)
        return f"{self.name}=" + ":".join("" if b is None else str(b) for b in bounds).removesuffix(
            ":"
        )


Factors = tuple[tuple[str, int], ...]  # the names and sizes in `x:50*y:40`


@dataclass(frozen=True)
class Spec:
    """`--y 'tensor[sample,t,x]'`. Without `axes`, they are to be told from the shapes.

    Each of `factors` lists neighbouring `axes` that the file holds flattened into one.
    """

    role: str
    name: str
    axes: tuple[Axis | int, ...] | None = None
    factors: tuple[Factors, ...] = ()

    @property
    def axis_names(self) -> list[str]:
        return [axis.name for axis in self.axes or () if isinstance(axis, Axis)]

    def stored_axes(self) -> list[Axis | int | Factors]:
        """An entry for each axis that the file has."""
        homes = {name: factors for factors in self.factors for name, _ in factors}
        stored: list[Axis | int | Factors] = []
        for axis in self.axes or ():
            if isinstance(axis, int) or axis.name not in homes:
                stored.append(axis)
            elif homes[axis.name] not in stored:
                stored.append(homes[axis.name])
        return stored

    def __str__(self) -> str:
        items = [
            str(item) if isinstance(item, Axis | int) else "*".join(f"{n}:{k}" for n, k in item)
            for item in self.stored_axes()
        ]
        return f"{self.name}[{','.join(items)}]" if items else self.name


def parse_spec(role: str, text: str) -> Spec:
    if not (match := _SPEC.fullmatch(text)):
        return Spec(role, text)
    items = [item.strip() for item in match[2].split(",")] if match[2].strip() else []
    axes, factors = list[Axis | int](), []
    for item in items:
        if "*" in item:
            factors.append(_parse_factors(item))
            axes += [Axis(name) for name, _ in factors[-1]]
        else:
            axes.append(int(item) if re.fullmatch(r"-?\d+", item) else parse_axis(item))
    spec = Spec(role, match[1], tuple(axes), tuple(factors))
    if len(set(spec.axis_names)) < len(spec.axis_names):
        raise ValueError(f"{text} gives two axes the same name")
    return spec


def _parse_factors(text: str) -> Factors:
    found = [re.fullmatch(r"\s*([^\W\d]\w*):([1-9]\d*)\s*", each) for each in text.split("*")]
    if not all(found):
        raise ValueError(f"{text!r} is no grid; give each axis a name and a size, as in x:50*y:40")
    return tuple((match[1], int(match[2])) for match in found if match)


def parse_axis(text: str) -> Axis:
    match = re.fullmatch(r"([^\W\d]\w*)(?:=(-?\d+)?:(-?\d+)?(?::([1-9]\d*)?)?)?", text)
    if not match:
        raise ValueError(
            f"{text!r} is no axis; write a name such as t, or a name and a slice such as t=1: or "
            "x=::4"
        )
    return Axis(match[1], slice(*(bound and int(bound) for bound in match.groups()[1:])))


def as_arguments(specs: Sequence[Spec]) -> list[str]:
    """The options of `mno convert` that ask for these."""
    words = []
    for role in (*INPUTS, "x", "y", "mask", "group"):
        texts = [str(spec) for spec in specs if spec.role == role]
        if any(text.startswith("-") for text in texts):
            words += [f"--{role}={text}" for text in texts]
        elif texts:
            words += [f"--{role}", *texts]
    return words


def quoted(specs: Sequence[Spec]) -> str:
    return shlex.join(as_arguments(specs))


@dataclass(frozen=True)
class Rereading:
    """What differs when files are read for a model, and not for the first time."""

    dims: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of the training arrays
    respelt: Sequence[str] | None = None  # the only stated units that `--unit` may replace
    unsliced: Sequence[str] = ()  # inputs that the model's sensors are picked from
    is_query: bool = False  # whether the outputs only say where the points are
    constant: Sequence[str] = ()  # the coordinates of a mesh that were left out


class Grid(NamedTuple):
    """Evenly spaced coordinates, both ends included."""

    start: float
    stop: float
    size: int | None = None


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of `mno convert`. `grids` is `--grid`; `slices` is `--slice` and `--stride`.

    An empty list in `labels` stands for the labels that the files hold.
    """

    alpha: Sequence[str] = ()
    u: Sequence[str] = ()
    x: Sequence[str] = ()
    y: Sequence[str] = ()
    mask: Sequence[str] = ()
    group: Sequence[str] = ()
    key: str | None = None
    sensors: tuple[str, float] | None = None
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    grids: Mapping[str, Grid] = field(default_factory=dict)
    slices: Sequence[Axis] = ()
    mask_missing: bool = False
    missing: float | None = None
    fill: float | None = None
    sensors_at: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    units: Mapping[str, str] = field(default_factory=dict)
    bad_runs: str = "stop"

    def __post_init__(self) -> None:
        if self.bad_runs not in ("stop", "drop"):
            raise ValueError(f"bad_runs must be stop or drop, got {self.bad_runs!r}")

    @property
    def masks_missing(self) -> bool:
        return self.mask_missing or self.missing is not None

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON. Consent to drop runs is for the files at hand, so it is left out."""
        stored = asdict(self) | {"slices": list(map(str, self.slices))}
        return {name: value for name, value in stored.items() if name != "bad_runs"}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Request":
        grids = {name: Grid(*grid) for name, grid in stored["grids"].items()}
        return cls(**{**stored, "grids": grids, "slices": list(map(parse_axis, stored["slices"]))})
