"""Guess which arrays are inputs, coordinates and outputs, and which axis counts the samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mno_ext.data.conversion.catalog import FILENAME, Catalog
from mno_ext.data.conversion.evidence import (
    MAX_PARAMETERS,
    is_monotonic,
    missing_values,
    sample_scores,
    varies,
    with_channels,
)
from mno_ext.data.conversion.inference import (
    MAX_AXES,
    Frame,
    frame_of,
    placements,
    with_plain_names,
)
from mno_ext.data.conversion.kinds import MAX_CHANNELS, rank, settle_kinds
from mno_ext.data.conversion.listing import Entry
from mno_ext.data.conversion.specs import CHANNEL, COORD, FILE, INPUTS, ROW, Axis, Spec
from mno_ext.data.conversion.vocabulary import kind, plain

# Two axes whose scores differ by less could each be the sample axis.
_UNDECIDED = 1.0
_MANY_POINTS = 100_000


@dataclass
class Guess:
    specs: list[Spec]
    options: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def guess_arrays(catalog: Catalog, found: Sequence[Entry]) -> list[Guess]:
    """No reading, the likeliest one, or two that are about as likely."""
    found = [e for e in found if kind(e.name) != "ignored" and len(e.array.shape) <= MAX_AXES]
    kinds = settle_kinds(found)
    outputs = [entry for entry in found if kinds[entry.name] == "output"]
    if not outputs:
        return []
    y, units = outputs[0].array, len(outputs[0].matches)
    others = [entry for entry in found if kinds[entry.name] != "output"]
    scores = sample_scores(y, [(entry.array, kinds[entry.name]) for entry in others])
    if plain(outputs[0].name) == "tensor" and 0 in scores:  # PDEBench's, however few it holds
        scores[0] += 5
    ranked = sorted(scores, key=lambda axis: -scores[axis])

    def attempt(samples: Sequence[int], rows: bool = False) -> Guess | None:
        return _Attempt(catalog, outputs, others, kinds, samples, rows).guess()

    long = [axis for axis in ranked if y.shape[axis] > MAX_CHANNELS]
    if len(long) == 1 and units == 1 and (guess := attempt(long, rows=True)):
        return [guess]
    likely = [axis for axis in ranked if scores[axis] > (1.9 if units > 1 else 0)]
    likely = likely if len(ranked) > 1 or units == 1 else []
    for count in range(min(len(likely), len(ranked) - 1), 1, -1):
        if guess := attempt(sorted(likely[:count])):
            return [guess]
    if units > 1 and not likely and (guess := attempt([])):
        return [guess]
    found_by_axis = [(scores[axis], guess) for axis in ranked if (guess := attempt([axis]))]
    if units > 1 and not found_by_axis:
        return [guess] if (guess := attempt([])) else []
    best = [guess for score, guess in found_by_axis[:2] if score > found_by_axis[0][0] - _UNDECIDED]
    return best


class _Attempt:
    """The roles that follow from one choice of sample axes."""

    def __init__(
        self,
        catalog: Catalog,
        outputs: Sequence[Entry],
        others: Sequence[Entry],
        kinds: dict[str, str],
        samples: Sequence[int],
        rows: bool,
    ) -> None:
        self.catalog, self.outputs, self.others, self.kinds = catalog, outputs, others, kinds
        self.y, self.units, self.samples, self.rows = (
            outputs[0].array,
            len(outputs[0].matches),
            samples,
            rows,
        )
        self.frame: Frame = frame_of(self.y, samples, None, rows)
        self.specs: list[Spec] = []
        self.notes: list[str] = []

    def guess(self) -> Guess | None:
        if not self._add_coordinates():
            return None
        covered = self._axes("x")
        small = [
            axis
            for axis, name in enumerate(self.frame.names)
            if name in self.frame.points
            and name not in covered
            and self.y.shape[axis] <= MAX_CHANNELS
        ]
        if small:
            names = tuple(CHANNEL if k == small[-1] else n for k, n in enumerate(self.frame.names))
            self.frame = replace(self.frame, names=names)
        axes = tuple(Axis(name) if name else 0 for name in self.frame.names)
        self.specs += [Spec("y", entry.name, axes) for entry in self.outputs]
        for entry in self.others:
            if self.kinds[entry.name] == "mask":
                self.specs += self._placed("mask", entry)[:1]
        self._add_inputs()
        samples = set(self.frame.samples)
        if not self._axes(*INPUTS) >= samples or not any(s.role in INPUTS for s in self.specs):
            return None
        inputs = [spec for spec in self.specs if spec.role in INPUTS]
        if len(samples) > 1 and all(samples <= set(spec.axis_names) for spec in inputs):
            return None
        if self.rows and ROW not in self._axes("x"):
            return None
        return self._finish()

    def _finish(self) -> Guess:
        first = {entry.name: entry.matches[0] for entry in (*self.outputs, *self.others)}
        free = [name for name in self.frame.points if name not in self._axes("x")]
        if free:
            self.notes.append(
                "A point axis without coordinates gets index / size; --grid AXIS=START:STOP "
                "gives others."
            )
        sizes = dict(zip(self.frame.names, self.y.shape, strict=True))
        if (
            not self.rows
            and (points := math.prod(sizes[n] for n in self.frame.points)) > _MANY_POINTS
        ):
            self.notes.append(f"A sample has {points:,} points; --stride AXIS=N keeps fewer.")
        if FILE in self._axes(*INPUTS):
            self.notes.append("The axis `file` must follow the files in the order of their names.")
        specs = [with_channels(spec, first[spec.name], self.frame.points) for spec in self.specs]
        specs, options, notes = missing_values(specs, first)
        return Guess(with_plain_names(specs, self.frame), options, self.notes + notes)

    def _axes(self, *roles: str) -> set[str]:
        return {name for spec in self.specs if spec.role in roles for name in spec.axis_names}

    def _placed(self, role: str, entry: Entry) -> list[Spec]:
        files = self.units if len(entry.matches) == 1 < self.units else 0
        return placements(Spec(role, entry.name), entry.array, self.frame, files)

    def _add_coordinates(self) -> bool:
        """False if an array that is named like a coordinate runs along the samples only."""
        named = [e for k in ("time", "coordinate") for e in self.others if self.kinds[e.name] == k]
        named.sort(key=lambda entry: (self.kinds[entry.name] != "time", plain(entry.name)))
        for entry in named:
            options = self._placed("x", entry)
            new = [
                spec
                for spec in options
                if set(spec.axis_names) & set(self.frame.points) - self._axes("x")
            ]
            if len(new) > 1 and len(new[0].axis_names) == 1:
                self.notes.append(
                    f"Several axes have the size of {entry.name}; check that it has the right one."
                )
            if entry.array.dims and rank(entry.array) == 1 and not options:
                continue  # netCDF gives every dimension a coordinate
            if not options and any(
                s in self.y.shape for s in entry.array.shape if s > MAX_CHANNELS
            ):
                return False
            # An output's header and a list of points that is already there are not needed twice.
            if new or (options and COORD not in self._axes("x") and "@" not in entry.name):
                self.specs += (new or options)[:1]
        for entry in self.others:
            if self.kinds[entry.name] == "" and (rank(entry.array) == 1 or entry.array.dims):
                for spec in self._placed("x", entry):
                    along = set(spec.axis_names) & set(self.frame.points) - self._axes("x")
                    axis = [a.name if isinstance(a, Axis) else "" for a in spec.axes or ()]
                    position = axis.index(min(along)) if along and rank(entry.array) > 1 else None
                    if len(along) == 1 and is_monotonic(entry.array, position):
                        self.specs.append(spec)
                        break
        return True

    def _add_inputs(self) -> None:
        taken = {spec.name for spec in self.specs}
        usable = [
            e
            for e in self.others
            if e.name not in taken and self.kinds[e.name] in ("", "input", "parameter")
        ]
        found = [(entry, spec) for entry in usable if (spec := self._input(entry))]
        inside = [pair for pair in found if not pair[0].name.startswith(FILENAME)]
        if any(spec.role == "alpha" and not spec.axes for _, spec in inside):
            found = inside  # the file's name only repeats what the file says
        self.specs += [spec for _, spec in found if spec.role == "alpha"]
        functions = [(entry, spec) for entry, spec in found if spec.role == "u"]
        named = [spec for entry, spec in functions if self.kinds[entry.name]]
        named = [s for s in named if not any(s.name.startswith(f"{o.name}_") for o in named)]
        unknown = [spec for entry, spec in functions if not self.kinds[entry.name]]
        if self._axes("alpha"):  # the parameters explain any field on the same points
            for entry, spec in functions:
                if spec in unknown and (as_output := self._placed("y", entry)):
                    self.specs.append(as_output[0])
                    unknown.remove(spec)
        self.specs += named or self._initial_states(bool(functions)) or unknown
        if not any(spec.role in INPUTS for spec in self.specs) and not self.rows:
            moving = [
                s for s in self.specs if s.role == "x" and {*s.axis_names} & {*self.frame.samples}
            ]
            self.specs += [replace(spec, role="u") for spec in moving]  # the shape is the input

    def _input(self, entry: Entry) -> Spec | None:
        """The array as alpha if it is small, or goes with one of several sample axes; else as u."""
        options = self._placed("u", entry)
        samples = set(self.frame.samples)
        if len(samples) > 1 and not any(samples & set(spec.axis_names) for spec in options):
            options = self._placed("alpha", entry)
        if not options:
            return None
        same_place = [
            s
            for s in options
            if any(
                isinstance(a, Axis) and a.name == n
                for a, n in zip(s.axes or (), self.frame.names, strict=False)
            )
        ]
        spec = (same_place or options)[0]
        own = set(spec.axis_names) & {*self.frame.samples, FILE}
        if not own and not (len(entry.matches) > 1 and varies(self.catalog, entry.matches, spec)):
            return None
        if len(entry.matches) not in (1, self.units) and not entry.name.startswith(FILENAME):
            return None
        sizes = dict(zip(self.frame.names, self.y.shape, strict=True)) | {FILE: self.units}
        values = entry.array.size // math.prod(sizes[name] for name in own)
        is_parameter = self.kinds[entry.name] == "parameter"
        few = values <= (MAX_PARAMETERS if is_parameter else MAX_PARAMETERS // 4)
        if few or (
            is_parameter and (plain(entry.name) == "alpha" or own < set(self.frame.samples))
        ):
            as_alpha = [s for s in self._placed("alpha", entry) if set(s.axis_names) & own == own]
            return next(
                (s for s in as_alpha if _same_places(s, spec, own)), replace(spec, role="alpha")
            )
        return spec

    def _initial_states(self, has_functions: bool) -> list[Spec]:
        """The outputs at the first time, if they differ between samples."""
        times = [s for s in self.specs if s.role == "x" and self.kinds[s.name] == "time"]
        time = next((n for s in times for n in s.axis_names if n in self.frame.points), None)
        time = time or next((n for n in self.frame.points if kind(n) == "time"), None)
        unexplained = (
            not any(s.role == "alpha" and s.axes for s in self.specs) and not has_functions
        )
        if time is None and unexplained and len(self.frame.points) > 1:
            free = [name for name in self.frame.points if name not in self._axes("x")]
            time = free[0] if free else None
        lone = self.units > 1 and self.samples and self.frame.points == [time]
        if time is None or self.rows or lone:  # a run's (t, x) is not many runs over t
            return []
        axes = tuple(0 if name in (None, time) else Axis(name or "") for name in self.frame.names)
        states = [Spec("u", entry.name, axes) for entry in self.outputs]
        pairs = zip(self.outputs, states, strict=True)
        if not any(varies(self.catalog, entry.matches, spec) for entry, spec in pairs):
            return []
        self.notes.append("The input function is taken to be the output at its first time.")
        return states


def _same_places(one: Spec, other: Spec, names: set[str]) -> bool:
    return all(one.axis_names.index(name) == other.axis_names.index(name) for name in names)
