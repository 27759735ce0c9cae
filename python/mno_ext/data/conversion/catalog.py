"""Find arrays by name across the files, and pair them up into units.

A unit is one file, or one match of a wildcard, and holds one sample or many. The units follow one
another in the converted data.
"""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

import numpy as np

from mno_ext.data.files import listed
from mno_ext.data.formats.arrays import Array, Index, ReadOptions, in_memory, unreadable
from mno_ext.data.formats.complex_values import part_of, split_part
from mno_ext.data.formats.meshes import MESH
from mno_ext.data.formats.source import Source
from mno_ext.data.formats.tables import ROWS, joined
from mno_ext.schema import find_name

FILENAME = "filename@"
# Files that are parsed, or small, stay in memory up to this size and are not opened for each pass.
KEPT_BYTES, SMALL_FILE_BYTES = 256 << 20, 256 << 10
UNNAMED = "number"  # after FILENAME, for the first number in a name that follows no word
_UNSIGNED = r"\d+(?:[.,p]\d+|\.(?=[eE]-\d))?(?:[eE][-+]?\d+)?"  # names often have 0p25 for 0.25
_NAMED_NUMBER = re.compile(rf"([A-Za-z]+)[_=]?(-?{_UNSIGNED})(_\d+)?")
_NUMBER = re.compile(rf"((?:(?<![^\W_])-)?{_UNSIGNED})")  # run-2 has no sign, but a_-2 has


@dataclass(frozen=True)
class Match:
    source: Source
    name: str
    array: Array
    key: tuple[str, ...] = ()  # what the wildcards stood for

    def __str__(self) -> str:
        return f"{self.source.path}: {self.name}"


Unit = list[Match]  # one for each name that was asked for


def words_and_numbers(text: str) -> list[str]:
    """The text in pieces, of which every second is a number."""
    return _NUMBER.split(text)


def natural(text: object) -> list[str | Decimal]:
    """A sort key that puts run_2 before run_10, and nu_0.25 before nu_0.5."""
    pieces = words_and_numbers(str(text))
    return [_value(piece) if k % 2 else piece for k, piece in enumerate(pieces)]


def _value(number: str) -> Decimal:
    """Exact for integers, because long serial numbers differ in their last digits."""
    text = re.sub("[,p]", ".", number)
    return Decimal(text if text.isdigit() else float(text))


class Catalog:
    """The arrays of the files, and the numbers in their names. Only files in use stay open."""

    def __init__(
        self,
        paths: Sequence[str | os.PathLike[str]],
        options: ReadOptions,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        given = [Path(path) for path in paths]
        if len({path.resolve() for path in given}) < len(given):
            raise ValueError("a file is given twice")
        self._given, self._given_paths = given, set(given)
        self.arrays: dict[Source, dict[str, Array]] = {}
        self._open: set[Source] = set()
        self._room = KEPT_BYTES
        for done, path in enumerate(sorted(given, key=natural), 1):
            self.add(path, options)
            progress(done, len(given))

    def add(self, path: Path, options: ReadOptions) -> None:
        source = Source(path, options)
        self.keep_open([source])
        size = sum(array.nbytes for array in source.arrays.values())
        if source.format in ("table", MESH) and size <= self._room:  # parsed, and so in memory
            arrays, self._room = source.arrays, self._room - size
        else:
            arrays = {name: self._reopening(source, name) for name in source.arrays}
            if len(self._given) > 1 and size <= min(SMALL_FILE_BYTES, self._room):
                arrays, self._room = {k: _loaded(v) for k, v in arrays.items()}, self._room - size
        grouped = {} if source.format == "table" else arrays  # a title's slash is in its unit
        self.arrays[source] = _numbers_in_names(path, grouped) | arrays

    def _reopening(self, source: Source, name: str) -> Array:
        self._open.add(source)

        def fetch(index: Index) -> np.ndarray:
            self._open.add(source)
            return source.arrays[name].read(index)

        return replace(source.arrays[name], fetch=fetch)

    def keep_open(self, sources: Sequence[Source]) -> None:
        for source in self._open.difference(sources):
            source.close()
        self._open.intersection_update(sources)

    def close(self) -> None:
        self.keep_open([])

    def is_own_order(self, paths: set[Path]) -> bool:
        """Whether these files were given neither by their names nor as a shell's wildcard does."""
        given = [path for path in self._given if path in paths]
        return given not in (sorted(given, key=natural), sorted(given, key=str))

    def is_given(self, source: Source) -> bool:
        """As opposed to added later."""
        return source.path in self._given_paths

    def has(self, name: str) -> bool:
        return any(name in arrays for arrays in self.arrays.values())

    def resolve(self, name: str) -> str | None:
        """The name under which an array is found: this one, or the same with another unit."""
        if ("*" in name or "/" in name or split_part(name)[1]) and not self.has(name):
            with suppress(ValueError):
                if self.find(name):
                    return name
        return find_name(name, {other for arrays in self.arrays.values() for other in arrays})

    def find(self, name: str) -> list[Match]:
        """`*` stands for part of a name: for several columns in a table, and else for units."""
        wildcard = re.compile("([^/@]+)".join(map(re.escape, name.split("*"))))
        matches = []
        for source, arrays in self.arrays.items():
            if name in arrays:
                matches.append(Match(source, name, arrays[name]))
                continue
            hits = [hit for other in arrays if "*" in name and (hit := wildcard.fullmatch(other))]
            titles = [hit[0] for hit in hits if arrays[hit[0]].dims == (ROWS,)]
            if source.format == "table" and titles:
                columns = [arrays[title] for title in titles]
                matches.append(Match(source, name, joined(name, columns, titles)))
            else:
                hits.sort(key=lambda hit: natural(hit[0]))
                matches += [Match(source, hit[0], arrays[hit[0]], hit.groups()) for hit in hits]
        file, _, column = name.partition("/")
        tables = [s for s in self.arrays if not matches and s.format == "table" and column]
        if tables := [source for source in tables if source.path.stem == file]:
            return [match for match in self.find(column) if match.source in tables]
        whole, part = split_part(name)
        if part and not matches:
            return [
                replace(m, name=m.name + name[len(whole) :], array=part_of(m.array, part))
                for m in self.find(self.resolve(whole) or whole)
            ]
        if not matches:
            held = self.arrays.values()
            names = dict.fromkeys(other for each in held for other in each if each[other].listed)
            problems = [
                f"; {other} {array.problem}"
                for arrays in self.arrays.values()
                for other, array in arrays.items()
                if array.problem and name.startswith(f"{other}/")
            ]
            reason = problems[0] if problems else f"; there are {listed(names)}"
            raise ValueError(f"no array is named {name!r}{reason}")
        return matches

    def units(self, names: Sequence[str], key: str | None = None) -> list[Unit]:
        """One unit for each match of the first name, with its partners among the others.

        Only the column `key` may also be in files that give no unit.
        """
        leads = self.find(names[0])
        places = [_places(lead) for lead in leads]
        columns = [leads, *(_partners(leads, places, self.find(n), n, n == key) for n in names[1:])]
        return [list(unit) for unit in zip(*columns, strict=True)]

    def visit(self, units: Sequence[Unit]) -> Iterator[Unit]:
        for unit in units:
            self.keep_open([match.source for match in unit])
            yield unit

    def warn_of_unused(self, units: Sequence[Unit]) -> None:
        used = {match.source for unit in units for match in unit}
        if unused := [str(source.path) for source in self.arrays if source not in used]:
            warnings.warn(f"none of the arrays is in {listed(unused)}", stacklevel=3)


def _loaded(array: Array) -> Array:
    """A fault is left for the time when the array is asked for, which may never come."""
    with suppress(ValueError):
        return array if array.problem else replace(array, fetch=array.read().__getitem__)
    return array


def _numbers_in_names(path: Path, arrays: dict[str, Array]) -> dict[str, Array]:
    """`filename@Nu` for Burgers_Nu0.01.h5 or Nu0.01/out.h5, and `nu_0.1@nu` for such a group."""
    texts = [(FILENAME, path.parent.name), (FILENAME, path.stem)]
    groups = dict.fromkeys(name.split("/")[0] for name in arrays if "/" in name)
    texts += [(f"{group}@", group) for group in groups if "." in group or len(groups) > 2]
    named = {found.end(2) for found in _NAMED_NUMBER.finditer(path.stem)}
    bare = [found[0] for found in _NUMBER.finditer(path.stem) if found.end() not in named]
    texts += [(FILENAME, f"{UNNAMED}={number}") for number in bare[:1]]
    return {
        prefix + key: unreadable(f"could be {number}.{rest[1:]} or 0; write a point in the name")
        if rest and number.lstrip("-") == "0"
        else in_memory(np.array(float(_value(number))))
        for prefix, text in texts
        for key, number, rest in _NAMED_NUMBER.findall(text)
    }


def _partners(
    leads: list[Match],
    homes: list[tuple[Path, Path]],
    matches: list[Match],
    name: str,
    is_key: bool,
) -> list[Match]:
    """For each lead, the match with its wildcard's value: in its file, its folder, or apart."""
    if [(m.source, m.key) for m in matches] == [(lead.source, lead.key) for lead in leads]:
        return matches
    lead_places = {place for home in homes for place in home}
    if len(matches) == 1 and not matches[0].key and matches[0].source.path not in lead_places:
        folder = matches[0].source.path.parent
        if folder not in lead_places or all(home[1] == folder for home in homes):
            return matches * len(leads)
    by_place = defaultdict(list)
    for match in matches:
        # An array in the file or folder of one unit is never lent to another unit.
        home = next((place for place in _places(match) if place in lead_places), None)
        by_place[home, match.key if leads[0].key else ()].append(match)
    partners = []
    for lead, own in zip(leads, homes, strict=True):
        places = [(place, key) for place in (*own, None) for key in (lead.key, ())]
        found = next((by_place[place] for place in places if place in by_place), [])
        if not found:
            raise ValueError(f"there is no {name} to go with {lead}")
        if len(found) > 1:
            raise ValueError(f"{lead} could go with {found[0]} or with {found[1]}")
        partners.append(found[0])
    if not (is_key or name.startswith(FILENAME)):
        used = set(map(id, partners))
        if left := next((match for match in matches if id(match) not in used), None):
            raise ValueError(f"{left} has no partner like {leads[0].name}, and would be left out")
    return partners


def _places(match: Match) -> tuple[Path, Path]:
    return match.source.path, match.source.path.parent
