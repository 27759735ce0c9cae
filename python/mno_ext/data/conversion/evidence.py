"""What a sample of the values says about axes and roles. Only proposals use this."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mno_ext.data.conversion.catalog import Catalog, Match
from mno_ext.data.conversion.listing import PROBE_VALUES, probe
from mno_ext.data.conversion.specs import CHANNEL, FILE, INPUTS, ROW, Axis, Spec, is_sample_axis
from mno_ext.data.conversion.views import View, bind
from mno_ext.data.conversion.vocabulary import kind
from mno_ext.data.formats.arrays import Array, blocks
from mno_ext.data.formats.tables import ROWS

MAX_PARAMETERS = 32
# How many units are compared, spread over all, to see whether an array differs between them.
_UNITS_COMPARED = 8


def sample_scores(y: Array, others: Sequence[tuple[Array, str]]) -> dict[int, float]:
    """How likely each axis of the output is to count samples: above zero if more than not."""
    values, scores = probe(y), {}
    for axis, size in enumerate(y.shape):
        if size == 1:
            continue
        dim = y.dims[axis] if y.dims else ""
        score = 0.5 * (axis == 0) - 2 * (size <= 4)
        score += {"id": 5, "time": -5, "coordinate": -5}.get(kind(dim), 0) + 3 * (dim == ROWS)
        if size > 4:  # neighbouring points have like values, and neighbouring samples need not
            score += np.interp(_roughness(values, axis), [0.15, 0.6], [-1.5, 2])
        coordinates, parameters = 0, 0.0
        for array, role in others:
            if size not in array.shape or (array.dims and y.dims and dim not in array.dims):
                continue
            rest, shared = array.size // size, set(array.shape) & set(y.shape)
            if role in ("time", "coordinate") and rest <= 4:
                coordinates += 1
            elif role == "parameter" and rest <= MAX_PARAMETERS:
                parameters = 6
            elif role == "" and rest == 1:
                parameters = max(parameters, 0.5 if is_monotonic(array) else 2.5)
            elif role in ("", "input") and rest > 1 and shared <= {size, 1}:
                parameters = max(parameters, 3)  # the one axis that ties it to the output
        alike = 1 if y.dims else y.shape.count(size)
        scores[axis] = score + parameters / alike - 6 * min(1, coordinates / alike)
    return scores


def _roughness(values: np.ndarray, axis: int) -> float:
    """Near 0 where neighbours along the axis are alike, and near 1 where they are unrelated."""
    values = np.nan_to_num(values, posinf=0, neginf=0)
    values = values / (np.abs(values).max() or 1)
    spread = 2 * values.var(axis).mean()
    return float(np.square(np.diff(values, axis=axis)).mean() / spread) if spread else 0


def is_monotonic(array: Array, axis: int | None = None) -> bool:
    """Along one axis, or along the only one of a vector."""
    values = probe(array)
    steps = np.diff(values.ravel()) if axis is None else np.diff(values, axis=axis)
    return bool((steps > 0).all() or (steps < 0).all())


def _first_samples(view: View) -> tuple[np.ndarray, list[str]]:
    """(samples, *others): a bounded number of samples, each whole if it is not huge."""
    samples = [name for name in view.sizes if is_sample_axis(name) or name == ROW]
    others = [name for name in view.sizes if name not in samples]
    span = view.span(samples)
    index = next(blocks([view.sizes[name] for name in samples], max(2, 4 * PROBE_VALUES // span)))
    window = dict(zip(samples, index, strict=True))
    window |= dict(
        zip(others, next(blocks([view.sizes[n] for n in others], 16 * PROBE_VALUES)), strict=True)
    )
    values = view.read([*samples, *others], window)
    return values.reshape(-1, *values.shape[len(samples) :]), others


def varies(catalog: Catalog, matches: Sequence[Match], spec: Spec) -> bool:
    """Whether the values differ between samples, within a unit or across the units."""
    first = None
    for position in np.unique(np.linspace(0, len(matches) - 1, _UNITS_COMPARED).astype(int)):
        catalog.keep_open([matches[position].source])
        if matches[position].array.problem:
            continue
        values = np.nan_to_num(_first_samples(bind(spec, matches[position]))[0])
        first = values[0] if first is None else first
        if values.shape[1:] != first.shape:
            return False  # it has no fixed sensors, so it can be no input
        if (values != first).any():
            return True
    return False


def with_channels(spec: Spec, match: Match, points: Sequence[str]) -> Spec:
    """Call an input's axis `channel` if it is short, or if its entries differ a hundredfold."""
    if spec.role not in INPUTS or CHANNEL in spec.axis_names:
        return spec
    values, axes = _first_samples(bind(spec, match))
    for position, name in enumerate(axes, 1) if len(axes) > 1 else ():
        size = values.shape[position]
        peaks = np.abs(np.nan_to_num(values)).swapaxes(0, position).reshape(size, -1).max(1)
        apart = size <= 16 and peaks.any() and peaks.max() > 100 * peaks[peaks > 0].min()
        if name not in (*points, FILE) and (size <= 4 or apart):
            return _changed(spec, Axis(name), Axis(CHANNEL))
    return spec


def _changed(spec: Spec, old: Axis, new: Axis) -> Spec:
    return replace(spec, axes=tuple(new if axis == old else axis for axis in spec.axes or ()))


def missing_values(
    specs: Sequence[Spec], matches: Mapping[str, Match]
) -> tuple[list[Spec], list[str], list[str]]:
    """The specs without empty last channels, the options that the gaps need, and notes on them."""
    result, options, notes = [], {}, []
    for spec in specs:
        if spec.role not in ("x", "y", *INPUTS) or matches[spec.name].array.problem:
            result.append(spec)
            continue
        values, axes = _first_samples(bind(spec, matches[spec.name]))
        gaps = np.isnan(values)
        if spec.role in INPUTS and CHANNEL in axes and not gaps.all():
            position = 1 + axes.index(CHANNEL)
            empty = gaps.swapaxes(0, position).reshape(gaps.shape[position], -1).all(1)
            if (kept := int(np.flatnonzero(~empty)[-1]) + 1) < empty.size:
                notes.append(f"Only the first {kept} channels of {spec.name} hold values.")
                spec = _changed(spec, Axis(CHANNEL), Axis(CHANNEL, slice(None, kept)))
                gaps = gaps.take(range(kept), position)
        if gaps.any() and spec.role not in INPUTS:
            options["--mask-missing"] = f"{spec.name} has missing values; their points are masked."
        elif gaps.any() and (gaps == gaps[0]).all():
            options["--fill=0"] = f"{spec.name} lacks the same sensors throughout; they get 0."
        elif gaps.any():
            notes.append(f"{spec.name} has missing values, which an input cannot have; see --fill.")
        result.append(spec)
    return result, list(options), [*notes, *options.values()]
