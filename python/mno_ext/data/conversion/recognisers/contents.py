"""What a recogniser is given, and what it returns."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from mno_ext.data.conversion.catalog import FILENAME, UNNAMED, Catalog, Unit
from mno_ext.data.conversion.listing import Entry, probe
from mno_ext.data.conversion.recognisers.names import FUNCTION, ID, OUTPUT, PARAMETER, kind, word
from mno_ext.data.conversion.specs import FILE, INPUTS, Spec, parse_axis
from mno_ext.data.formats.arrays import Array
from mno_ext.data.formats.conventions import ENCODING, LIMITS
from mno_ext.data.formats.dialect import ROWS
from mno_ext.data.formats.source import Source
from mno_ext.data.formats.writer import VERSION_KEY

# An axis up to this size could list channels as well as points.
MAX_CHANNELS = 8
# In the name of a file or group, the number after one of these only counts the runs.
COUNTERS: tuple[str, ...] = ("data", "out", "part", "result", "results", "u", "x", "y")
COUNTERS += (UNNAMED, "experiment", "realization", "simulation", "traj", "trajectory")
_BOOKKEEPING = (*ENCODING, *LIMITS, "actual_range", VERSION_KEY)
# A coordinate that spans less than this share of the widest one is constant, but for rounding.
_FLAT = 1e-6


class Doubt(Exception):
    """The layout is known, but the files leave something open. The message tells the user what.

    `words` are the options of `mno convert`, with blanks for only that.
    """

    def __init__(self, message: str, words: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.words = words


@dataclass
class Reading:
    """`aside` names arrays that belong to the layout and have no role, such as its test set.

    `structure` names those that only describe the others, of which no note need tell. `options`
    are further words for `mno convert`.
    """

    specs: list[Spec]
    aside: Collection[str] = ()
    notes: list[str] = field(default_factory=list)
    structure: Collection[str] = ()
    options: Sequence[str] = ()


def spec(role: str, name: str, *axes: str | int) -> Spec:
    return Spec(role, name, tuple(a if isinstance(a, int) else parse_axis(a) for a in axes))


class Contents:
    """The entries that could be data, by name."""

    def __init__(self, catalog: Catalog, found: Iterable[Entry]) -> None:
        self.catalog = catalog
        self.formats = {source.format for source in catalog.arrays}
        self.entries = {entry.name: entry for entry in found if not _is_bookkeeping(entry)}
        self.sources = list(catalog.arrays)
        self.first = catalog.arrays[self.sources[0]]  # all its arrays, each under its own name

    def all_have(self, name: str) -> bool:
        return all(name in arrays for arrays in self.catalog.arrays.values())

    def each_file(self) -> Iterator[tuple[Source, Mapping[str, Array]]]:
        for source, arrays in self.catalog.arrays.items():
            self.catalog.keep_open([source])
            yield source, arrays

    def read_all(
        self, names: Sequence[str], probed: Sequence[str] = ()
    ) -> dict[str, list[np.ndarray]]:
        """For each file, the least and the greatest value of a column, or all of a parameter's.

        Of the arrays that are only `probed`, a part gives these, with NaN if it has any.
        """
        found: dict[str, list[np.ndarray]] = {name: [] for name in (*names, *probed)}
        for source, arrays in self.each_file():
            for name, values in found.items():
                if (array := arrays[name]).problem:
                    raise Doubt(f"{source.path}: {name} {array.problem}.")
                own = probe(array) if name in probed else np.atleast_1d(array.read())
                values.append(
                    np.array([own.min(), own.max()]) if ROWS in (array.dims or ()) else own
                )
        return found

    @staticmethod
    def spread(names: Sequence[str], values: Mapping[str, list[np.ndarray]]) -> list[str]:
        """Those columns that are not one constant throughout the files."""
        spans = {name: np.ptp(np.hstack(values[name])) for name in names}
        return [name for name in names if not spans[name] <= _FLAT * max(spans.values())]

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
                for name in self.unused([*(s.name for s in specs), *reading.structure])
            )
        )


def _is_bookkeeping(entry: Entry) -> bool:
    """Attributes that say how values are stored, and numbers in names that are no parameters."""
    owner, at, key = entry.matches[0].name.rpartition("@")
    counts = key in COUNTERS or kind(key) in (ID, FUNCTION, OUTPUT)
    if entry.name.startswith(FILENAME):
        return counts or len({m.array.problem or m.array.read().item() for m in entry.matches}) == 1
    if entry.matches[0].source.format == "table":
        return "*" in entry.name and entry.name.endswith("@header")
    return bool(at) and (key in _BOOKKEEPING or (counts and key in owner))
