"""List what the files hold, with numbered groups, files and columns folded into one pattern."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from mno_ext.data.conversion.catalog import FILENAME, Catalog, Match
from mno_ext.data.formats.arrays import Array
from mno_ext.data.formats.tables import run_of

# Up to this many numbered names are different things, as X_train0 and X_train1 are.
FEW = 3
# How many values of a large array are looked at.
PROBE_VALUES = 1 << 18
_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e[-+]?\d+)?")


@dataclass(frozen=True)
class Entry:
    """All the arrays that one name, with or without a wildcard, stands for."""

    name: str
    matches: list[Match]

    @property
    def array(self) -> Array:
        return self.matches[0].array

    def seems_finite(self) -> bool:
        """As far as the listing shows."""
        return bool(self.array.problem or np.isfinite(probe(self.array)).all())

    def describe(self) -> tuple[str, str, str, str]:
        """Name, shape, type, and the values or what stands in the way of reading them."""
        array, count = self.array, len(self.matches)
        is_own = array.dims and not array.dims[0].startswith("(") and "@" not in self.name
        dims = array.dims if is_own else None
        sizes = [f"{dims[k]}={size}" if dims else str(size) for k, size in enumerate(array.shape)]
        shape = f"{count} x " * (count > 1) + f"({', '.join(sizes)})"
        shape += " and others" * any(match.array.shape != array.shape for match in self.matches)
        if array.problem:
            return self.name, shape, "", array.problem
        values, is_complex = probe(array), array.dtype.kind == "c"
        finite = values[np.isfinite(values)]
        ends = dict.fromkeys(
            f"{end:.6g}" for end in ((finite.min(), finite.max()) if finite.size else ())
        )
        remarks = [" to ".join(ends)] * bool(ends)
        if units := dict.fromkeys(match.array.unit for match in self.matches if match.array.unit):
            remarks = [" ".join([*remarks, *(f"[{unit}]" for unit in list(units)[:FEW])])]
        remarks = [f"{each} in magnitude" for each in remarks] if is_complex else remarks
        for flaw, test in (("missing", np.isnan), ("infinite", np.isinf)):
            if flawed := test(values).sum():
                remarks.append(f"{flawed} {flaw}")
        if values.size < array.size or count > 1:
            remarks.append("in the first" if values.size == array.size else "in a part")
        return self.name, shape, array.dtype.name, ", ".join(remarks)


def probe(array: Array) -> np.ndarray:
    """All the values of a small array, or a box from the middle of a large one, as float64."""
    widths = list(array.shape)
    while math.prod(widths) > PROBE_VALUES:
        widths[widths.index(max(widths))] = (max(widths) + 1) // 2
    starts = [(size - width) // 2 for size, width in zip(array.shape, widths, strict=True)]
    box = tuple(slice(start, start + width) for start, width in zip(starts, widths, strict=True))
    values = array.read(box)
    return (abs(values) if array.dtype.kind == "c" else values).astype(float)


def entries(catalog: Catalog) -> list[Entry]:
    names: dict[str, None] = {}
    stems, in_tables = set(), set[str]()
    for source, arrays in catalog.arrays.items():
        hidden = _folded_columns(arrays) if source.format == "table" else set()
        hidden |= {name for name, array in arrays.items() if not array.listed}
        names |= dict.fromkeys(name for name in arrays if name not in hidden)
        stems.add(source.path.stem)
        in_tables |= set(arrays) - {source.path.stem} if source.format == "table" else set()
    members = defaultdict(list)
    for name in names:
        for pattern in _patterns(name) if name not in in_tables else ():
            members[pattern].append(name)

    def is_family(pattern: str) -> bool:
        found = members[pattern]
        if pattern.startswith(FILENAME) or len(found) < 2:
            return False
        apart = found[0] in stems or re.search(r"\*[/@]", pattern)  # files, or groups
        return len(found) > FEW or bool(apart and len({_NUMBER.sub("", n) for n in found}) == 1)

    families = {pattern for pattern in members if is_family(pattern)}
    folded = dict.fromkeys(next((p for p in _patterns(n) if p in families), n) for n in names)
    return [Entry(name, catalog.find(name)) for name in folded]


def _patterns(name: str) -> list[str]:
    """The name with a wildcard for one of its groups, or for the number in its last part."""
    *groups, last = re.split("([/@])", name)
    patterns = [
        "".join([*groups[:k], "*", *groups[k + 1 :], last])
        for k in range(0, len(groups), 2)
        if groups[k] and (groups[k + 1] == "/" or _NUMBER.search(groups[k]))
    ]
    if _NUMBER.search(last) and "@" not in name:
        patterns.append("".join(groups) + _NUMBER.sub("*", last))
    return patterns


def _folded_columns(arrays: dict[str, Array]) -> set[str]:
    """Of a run of numbered columns, the columns if they are many, and otherwise the run."""
    runs = {name: run for name in arrays if "*" not in name and (run := run_of(name)) in arrays}
    sizes = Counter(runs.values())
    short = {name for run in sizes if run and sizes[run] <= FEW for name in (run, f"{run}@header")}
    return short | {name for name, run in runs.items() if sizes[run] > FEW}
