"""Settle which arrays are outputs, where the names alone mislead: x and y have two senses."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mno_ext.data.conversion.evidence import is_monotonic
from mno_ext.data.conversion.listing import Entry, probe
from mno_ext.data.conversion.vocabulary import kind, plain
from mno_ext.data.formats.arrays import Array

# An axis of the output up to this size lists its channels, unless it has coordinates.
MAX_CHANNELS = 4


def rank(array: Array) -> int:
    return sum(size > 1 for size in array.shape)


def settle_kinds(found: Sequence[Entry]) -> dict[str, str]:
    """The kind of each name, as in `vocabulary.kind`. The outputs all have one shape."""
    kinds = {entry.name: "" if _is_field(entry) else kind(entry.name) for entry in found}
    arrays = [entry for entry in found if "@" not in entry.name and entry.array.size > 1]

    def of_kind(*wanted: str) -> list[Entry]:
        return [entry for entry in arrays if kinds[entry.name] in wanted]

    x, y = (next((e for e in arrays if plain(e.name) == word), None) for word in "xy")
    if y and not _is_coordinate(y, x, of_kind("", "output")):
        kinds[y.name] = "output"
    named = of_kind("output")
    candidates = named or of_kind("") or of_kind("parameter")
    by_shape = defaultdict(list)
    for entry in candidates:
        by_shape[entry.array.shape, len(entry.matches)].append(entry)
    if not by_shape:
        return kinds

    def weight(group: list[Entry]) -> tuple[int, int]:
        return group[0].array.size * len(group) * len(group[0].matches), found.index(group[0])

    outputs = max(by_shape.values(), key=weight)
    shape, has_time = outputs[0].array.shape, "time" in kinds.values()
    inputs = [entry for entry in of_kind("", "input", "parameter") if entry not in outputs]
    if not inputs and not has_time:
        if x and y in outputs and rank(x.array) > 1:
            kinds[x.name] = "input"  # as machine learning has it
        elif not named and len(outputs) > 1 and len(outputs[0].matches) == 1:
            kinds[outputs.pop(0).name] = "input"
    if has_time and not named:  # rho, beside u and p, is a field
        outputs += [entry for entry in of_kind("parameter") if entry.array.shape == shape]
    return kinds | {entry.name: "" for entry in named} | {e.name: "output" for e in outputs}


def _is_field(entry: Entry) -> bool:
    """`traj` may be the trajectories rather than their numbers, and `T` a temperature."""
    if rank(entry.array) < 2:
        return False
    if entry.name.split("/")[-1] == "T":
        values = probe(entry.array)
        return sum(bool(np.diff(values, axis=axis).any()) for axis in range(values.ndim)) > 1
    return kind(entry.name) == "id"


def _is_coordinate(y: Entry, x: Entry | None, others: Sequence[Entry]) -> bool:
    """Whether y goes with x, or rises, along the axes of something that could be the output."""
    larger = [e.array for e in others if set(y.array.shape) - {1} <= set(e.array.shape)]
    if x and x.array.shape == y.array.shape and larger:
        return True
    return rank(y.array) == 1 and any(rank(a) > 1 for a in larger) and is_monotonic(y.array)
