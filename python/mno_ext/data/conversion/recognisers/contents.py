"""What a recogniser is given, and what it returns."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from mno_ext.data.conversion.catalog import FILENAME, UNNAMED, Catalog, Unit
from mno_ext.data.conversion.listing import Entry
from mno_ext.data.conversion.recognisers.names import FUNCTION, ID, OUTPUT, PARAMETER, kind, word
from mno_ext.data.conversion.specs import FILE, INPUTS, Spec, parse_axis
from mno_ext.data.formats.conventions import ENCODING, LIMITS
from mno_ext.data.formats.writer import VERSION_KEY

# An axis up to this size could list channels as well as points.
MAX_CHANNELS = 8
# In the name of a file or group, the number after one of these only counts the runs.
_COUNTERS: tuple[str, ...] = ("data", "out", "part", "result", "results", "u", "x", "y")
_COUNTERS += (UNNAMED,)
_COUNTERS += ("experiment", "realization", "simulation", "traj", "trajectory")
_BOOKKEEPING = (*ENCODING, *LIMITS, "actual_range", VERSION_KEY)


@dataclass
class Reading:
    """`aside` names arrays that belong to the layout and have no role, such as its test set."""

    specs: list[Spec]
    aside: Collection[str] = ()
    notes: list[str] = field(default_factory=list)


def spec(role: str, name: str, *axes: str | int) -> Spec:
    return Spec(role, name, tuple(a if isinstance(a, int) else parse_axis(a) for a in axes))


class Contents:
    """The entries that could be data, by name."""

    def __init__(self, catalog: Catalog, found: Iterable[Entry]) -> None:
        self.catalog = catalog
        self.formats = {source.format for source in catalog.arrays}
        self.entries = {entry.name: entry for entry in found if not _is_bookkeeping(entry)}

    def shape(self, name: str) -> tuple[int, ...]:
        """Empty if there is no such array."""
        return self.entries[name].array.shape if name in self.entries else ()

    def named(self, *words: str) -> list[str]:
        return [name for name in self.entries if word(name) in words]

    def of_kind(self, wanted: str) -> list[str]:
        return [name for name in self.entries if kind(name) == wanted]

    def is_constant(self, name: str) -> bool:
        """One number, or one text, for all the samples."""
        entry = self.entries[name]
        return len(entry.matches) == 1 and entry.array.size == 1

    def parameters(self, *more: str) -> list[str]:
        """Those that may differ between samples. A file's name yields to what the file says."""
        names = [n for n in self.of_kind(PARAMETER) + self.named(*more) if not self.is_constant(n)]
        return [name for name in names if not self._repeats(name)]

    def _repeats(self, name: str) -> bool:
        inside = (word(other).lower() for other in self.entries if not other.startswith(FILENAME))
        return name.startswith(FILENAME) and word(name).lower() in inside

    def units(self, names: Sequence[str]) -> list[Unit]:
        """None at all if the arrays do not pair up."""
        try:
            return self.catalog.units(names)
        except ValueError:
            return []

    def unused(self, used: Collection[str]) -> list[str]:
        return [name for name in self.entries if name not in used and not self._repeats(name)]

    def is_explained_by(self, reading: Reading) -> bool:
        """Whether its arrays can be read, and all that it leaves out is known to be no data."""
        specs = [s for s in reading.specs if (s.role, s.name) != ("group", FILE)]
        specs.sort(key=lambda s: s.role != "y")
        units = self.units([s.name for s in specs])
        return (
            any(s.role in INPUTS for s in specs)
            and {match.source for unit in units for match in unit} == set(self.catalog.arrays)
            and not any(
                match.array.problem and not (s.role == "group" and match.array.is_text)
                for unit in units
                for s, match in zip(specs, unit, strict=True)
            )
            and all(
                name in reading.aside or kind(name) == ID or self.is_constant(name)
                for name in self.unused([s.name for s in specs])
            )
        )


def _is_bookkeeping(entry: Entry) -> bool:
    """Attributes that say how values are stored, and numbers in names that are no parameters."""
    owner, at, key = entry.matches[0].name.rpartition("@")
    counts = key in _COUNTERS or kind(key) in (ID, FUNCTION, OUTPUT)
    if entry.name.startswith(FILENAME):
        return counts or len({m.array.problem or m.array.read().item() for m in entry.matches}) == 1
    if entry.matches[0].source.format == "table":
        return "*" in entry.name and entry.name.endswith("@header")
    return bool(at) and (key in _BOOKKEEPING or (counts and key in owner))
