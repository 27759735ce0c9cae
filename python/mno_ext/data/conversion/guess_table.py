"""Guess the roles of a table's columns: a row is a sample if it is wide, and a point if tall."""

from collections.abc import Sequence

import numpy as np

from mno_ext.data.conversion.catalog import FILENAME, Catalog
from mno_ext.data.conversion.evidence import missing_values, varies
from mno_ext.data.conversion.guess import Guess
from mno_ext.data.conversion.listing import Entry
from mno_ext.data.conversion.specs import FILE, ROW, Axis, Spec
from mno_ext.data.conversion.vocabulary import kind, plain
from mno_ext.data.dataset import row_ids
from mno_ext.data.formats.tables import ROWS


def guess_table(catalog: Catalog, found: Sequence[Entry]) -> Guess | None:
    """None if the columns are not all of one table, or of one table a file."""
    tables = [entry for entry in found if ROWS in (entry.array.dims or ())]
    lead = max(tables, key=lambda entry: len(entry.matches))
    if any(e.matches[0].source is not lead.matches[0].source for e in tables) or any(
        source.format != "table" for source in catalog.arrays
    ):
        return None
    if any(entry.array.problem and len(entry.array.shape) == 2 for entry in tables):
        return None
    usable = [
        e for e in tables if kind(e.name) != "ignored" and (e.array.is_text or not e.array.problem)
    ]
    runs = [entry for entry in usable if len(entry.array.shape) == 2]
    columns = [entry for entry in usable if len(entry.array.shape) == 1]
    positions = [
        e for e in columns if kind(e.name) in ("time", "coordinate") and not e.array.is_text
    ]
    rest = [e for e in usable if e not in positions and kind(e.name) in ("", "output")]
    after = [e for e in rest for last in positions[-1:] if usable.index(e) > usable.index(last)]
    if (
        positions
        and plain(positions[-1].name) in ("y", "t")
        and all(e.array.is_text for e in after)
    ):
        positions.pop()  # the last column is the output: y, or a temperature T
    guess = _tall(catalog, columns, runs, positions) if positions else _wide(columns, runs)
    if guess is None:
        return None
    for entry in found:
        spec = Spec("alpha", entry.name, ())
        named = entry.name.startswith(FILENAME) and kind(entry.name) == "parameter"
        has_alpha = any(spec.role == "alpha" and spec.axes for spec in guess.specs)
        if named and not has_alpha and varies(catalog, entry.matches, spec):
            guess.specs.append(spec)
    if not any(spec.role in ("alpha", "u") for spec in guess.specs):
        return None
    by_name = {entry.name: entry for entry in found}
    for spec in [spec for spec in guess.specs if spec.role == "alpha"]:
        if by_name[spec.name].array.is_text:
            labels = {label for match in by_name[spec.name].matches for label in labels_of(match)}
            guess.options += ["--labels", spec.name, *sorted(labels)]
    guess.specs, options, notes = missing_values(guess.specs, {e.name: e.matches[0] for e in found})
    return Guess(guess.specs, guess.options + options, guess.notes + notes)


def _spec(role: str, entry: Entry, *axes: str) -> Spec:
    return Spec(role, entry.name, tuple(map(Axis, axes[: len(entry.array.shape)])))


def _is_parameter(entry: Entry) -> bool:
    """Numbers, or a few labels that recur; not an identifier, nor numbers spoilt by a text."""
    if not entry.array.is_text:
        return kind(entry.name) != "id"
    labels = labels_of(entry.matches[0])
    return kind(entry.name) != "id" and are_words(labels) and 2 * len(labels) <= entry.array.size


def _header(run: Entry) -> list[Spec]:
    """The numbers in the columns' names, unless they only count the columns."""
    source, name = run.matches[0].source, f"{run.name}@header"
    if name not in source.arrays or (np.diff(source.arrays[name].read()) == 1).all():
        return []
    return [Spec("x", name, (Axis("column"),))]


def _wide(columns: Sequence[Entry], runs: Sequence[Entry]) -> Guess | None:
    numbers = [entry for entry in columns if not entry.array.is_text]
    small = [run for run in runs if kind(run.name) == "parameter"]
    runs = [run for run in runs if run not in small]
    outputs = [e for e in (*runs, *numbers) if kind(e.name) == "output" or plain(e.name) == "y"]
    outputs = [e for e in outputs if e in runs] or outputs or runs[-1:] or numbers[-1:]
    if not outputs or len({entry.array.shape for entry in outputs}) > 1:
        return None
    specs = [_spec("y", entry, "sample", "column") for entry in outputs]
    specs += _header(outputs[0]) if outputs[0] in runs else []
    specs += [_spec("u", run, "sample", "sensor") for run in runs if run not in outputs]
    parameters = [e for e in columns if e not in outputs and _is_parameter(e)]
    return Guess(specs + [_spec("alpha", e, "sample", "parameter") for e in (*parameters, *small)])


def _tall(
    catalog: Catalog, columns: Sequence[Entry], runs: Sequence[Entry], positions: Sequence[Entry]
) -> Guess | None:
    def ids_of(entries: Sequence[Entry]) -> np.ndarray:
        if not entries:
            return np.zeros(positions[0].array.size, int)
        own = [row_ids([e.array.read().reshape(e.array.shape[0], -1)]) for e in entries]
        return row_ids([np.stack(own, axis=1)])

    def is_constant(entry: Entry, ids: np.ndarray) -> bool:
        return ids_of([entry, *keys]).max() == ids.max()

    rest = [entry for entry in (*columns, *runs) if entry not in positions]
    keys = [entry for entry in rest if kind(entry.name) == "id" and entry in columns]
    keys = [entry for entry in keys if 2 * (ids_of([entry]).max() + 1) <= entry.array.size]
    guess = Guess([_spec("group", entry, ROW) for entry in keys])
    if not keys:  # what is not an output repeats: far fewer values than rows
        repeating = [e for e in rest if 2 * (ids_of([e]).max() + 1) <= e.array.shape[0]]
        first = columns.index(positions[0])
        keys = [
            e
            for e in repeating
            if e in runs or kind(e.name) == "parameter" or columns.index(e) < first
        ]
    if not keys and len(positions[0].matches) == 1:
        return None  # one sample, or a sample in each column
    ids = ids_of(keys)
    rest = [entry for entry in rest if kind(entry.name) != "id"]
    fixed = [entry for entry in rest if is_constant(entry, ids)]
    moving = [entry for entry in rest if entry not in fixed and not entry.array.is_text]
    functions = [entry for entry in moving if kind(entry.name) == "input"]
    outputs = [entry for entry in moving if entry not in functions]
    if not outputs or len({entry.array.shape for entry in outputs}) > 1:
        return None
    guess.specs += [_spec("x", entry, ROW) for entry in positions]
    guess.specs += [_spec("y", entry, ROW, "column") for entry in outputs]
    guess.specs += _header(outputs[0]) if outputs[0] in runs else []
    for entry in fixed:
        if entry.array.is_text and len(fixed) > 1 and ids_of([entry]).max() == ids.max() > 0:
            guess.specs.append(_spec("group", entry, ROW))  # a name for each sample
        elif entry in runs or not entry.array.is_text or labels_of(entry.matches[0]):
            guess.specs.append(_spec("u" if entry in runs else "alpha", entry, ROW, "sensor"))

    time = next((entry for entry in positions if kind(entry.name) == "time"), None)
    start = np.nanmin(time.array.read()) if time else 0
    at_start = time.array.read() == start if time else np.ones(len(ids), bool)
    if time and not functions and _start_differs(catalog, outputs[0], positions, at_start):
        functions = outputs
        guess.notes.append("The input function is taken to be the output at its first time.")
    space = [entry for entry in positions if entry is not time]
    still = space and all(
        ids_of([e, *keys, *space]).max() == ids_of([*keys, *space]).max() for e in functions
    )
    if time and functions and (functions is outputs or still):
        guess.options.append(f"--sensors={time.name}={float(start)!r}")
    guess.specs += [_spec("u", entry, ROW, "column") for entry in functions]
    if functions and not any(spec.role == "group" for spec in guess.specs):
        guess.specs += [_spec("group", e, ROW, "sensor") for e in keys] or [Spec("group", FILE)]
    return guess


def _start_differs(
    catalog: Catalog, output: Entry, positions: Sequence[Entry], at_start: np.ndarray
) -> bool:
    """Whether the state at the first time differs between samples, in this file or the last."""
    x = np.stack([entry.array.read() for entry in positions], axis=1)[at_start]
    values = output.array.read()[at_start].reshape(len(x), -1)
    if row_ids([np.hstack([x, values])]).max() > row_ids([x]).max():
        return True
    last = output.matches[-1].array
    return last.shape == output.array.shape and not np.array_equal(
        last.read()[at_start].reshape(values.shape), values, equal_nan=True
    )


def labels_of(match: "object") -> list[str]:
    """The distinct texts of a column, if they are few."""
    labels = np.unique(match.array.read()).tolist()
    return labels if len(labels) <= 64 and "" not in labels else []


def are_words(labels: Sequence[str]) -> bool:
    """As opposed to numbers that a few texts have spoilt."""
    numbers = sum(label.replace(".", "").replace(",", "").lstrip("-").isdigit() for label in labels)
    return 2 * numbers < len(labels)
