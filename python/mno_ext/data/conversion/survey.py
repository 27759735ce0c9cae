"""Look at some runs, to choose what all are moved onto: a reference shape, and inputs' sensors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import scipy

from mno_ext.data.alignment import Alignment
from mno_ext.data.conversion.meshes import COORDINATES
from mno_ext.data.conversion.own_sensors import Keys, read_runs
from mno_ext.data.conversion.parts import Part
from mno_ext.data.conversion.specs import COORD, ROW, SENSORS_AT
from mno_ext.data.conversion.units import Parts
from mno_ext.data.formats.meshes import Mesh
from mno_ext.data.geometry import domain as domains
from mno_ext.data.geometry.regridding import (
    FIXED,
    MAPPED,
    SCALED,
    Gaps,
    domain_of,
    framed,
    shape_input,
    shape_of,
)
from mno_ext.data.geometry.resampling import resampled
from mno_ext.data.geometry.runs import Run, Sampled
from mno_ext.data.geometry.skin import merged
from mno_ext.schema import INPUTS, Quantity, Schema

# The runs that are looked at hold about this many points in all, within these counts.
SURVEYED_POINTS, FEWEST_RUNS, MOST_RUNS = 1 << 22, 32, 200
COMPARED_RUNS, COMPARED_SENSORS = 24, 1024
MAX_SENSORS = 1 << 14
# A frame has to do this much better than a plainer one.
GAIN = 0.95
_FRAMES = {FIXED: "", SCALED: ", scaled to the run's extent", MAPPED: " on the reference shape"}


class Seen(NamedTuple):
    run: Run
    alpha: np.ndarray  # (m,), without its fields


def surveyed(
    schema: Schema, parts: Parts, counts: Sequence[int], keys: Keys, meshes_differ: bool
) -> Schema:
    """The first part's schema, with a domain if the shape changes, and with common sensors for the
    inputs in `keys`. `counts` are the parts' numbers of samples."""
    first = parts[0][0]
    size = max(first.point_count, len(first.mesh.points) if first.mesh else 0)
    wanted = min(sum(counts), max(FEWEST_RUNS, min(MOST_RUNS, SURVEYED_POINTS // size)))
    # In random order, so that any first few are a fair sample, also of a sweep on a grid.
    samples = np.random.default_rng(0).choice(sum(counts), wanted, replace=False)
    found = dict(_read(parts, schema, counts, np.sort(samples), keys))
    if not (seen := [found[sample] for sample in samples if sample in found]):
        raise ValueError("every run that was looked at has NaN or infinity in an input")
    if meshes_differ:
        schema, seen = _with_domain(schema, seen, first)
    may_stay = first.mesh is None and ROW not in first.views
    for role in INPUTS:
        quantities = [
            _with_transfer(schema, role, each, seen[:COMPARED_RUNS], may_stay)
            if (role, str(each)) in keys
            else each
            for each in schema[role]
        ]
        schema = schema.having(role, quantities)
    if schema.domain is None:
        return schema
    columns = _number_columns(schema)
    places = {name: columns[schema.domain[name]] for name in ("parameters", "scores")}
    return replace(schema, domain={**schema.domain, **places})


def _number_columns(schema: Schema) -> np.ndarray:
    spans = [range(at.start, at.stop) for each, at in schema.spans("alpha") if not each.is_field]
    return np.array([column for span in spans for column in span], int)


def _read(
    parts: Parts, schema: Schema, counts: Sequence[int], samples: np.ndarray, keys: Keys
) -> Iterator[tuple[int, Seen]]:
    """Those of the numbered samples whose inputs are finite."""

    def numbers(schema: Schema) -> Schema:
        return Schema(alpha=[each for each in schema.alpha if not each.is_field])

    starts = np.cumsum([0, *counts])
    for number, members in groupby(samples.tolist(), lambda k: starts.searchsorted(k, "right") - 1):
        part, own = parts[number]
        aligned = Alignment(numbers(own), numbers(schema), "the first run", roles=["alpha"])
        for sample in members:
            place = np.unravel_index(sample - starts[number], list(part.samples.values()))
            window = {axis: slice(k, k + 1) for axis, k in zip(part.samples, place, strict=True)}
            inputs = {role: part.inputs(role, window) for role in INPUTS if part.views[role]}
            if all(np.isfinite(values).all() for values in inputs.values()):
                alpha = inputs.get("alpha", np.empty((1, 0)))[:, _number_columns(own)]
                (run,) = read_runs(part, own, window, inputs, keys)
                yield sample, Seen(run, aligned("alpha", alpha)[0].astype(float))


def _with_domain(schema: Schema, seen: list[Seen], first: Part) -> tuple[Schema, list[Seen]]:
    """With the input `shape` too, if the parameters do not explain the whole of it."""
    meshes = [mesh for each in seen if (mesh := each.run.mesh)]
    placed = [view.name for role in ("x", SENSORS_AT) for view in first.views[role]]
    axes = np.unique([COORDINATES[name] for name in placed if name in COORDINATES])
    starts = np.cumsum([0, *(view.sizes.get(COORD, 1) for view in first.views["x"])])
    columns = {COORDINATES.get(v.name): k for v, k in zip(first.views["x"], starts, strict=False)}
    alpha = np.array([each.alpha for each in seen])
    if not (arrays := domains.learn(meshes, axes, alpha)):
        return schema, seen
    arrays["columns"] = np.array([columns[axis] for axis in axes if axis in columns], int)
    schema, domain = replace(schema, domain=arrays), domains.Domain(arrays)
    if not (count := len(arrays["modes"])):
        return schema, seen
    alpha = np.pad(alpha, [(0, 0), (0, count)])
    for row, mesh in zip(alpha[:COMPARED_RUNS], meshes, strict=False):
        row[-count:] = domain.scores(row, mesh)
    schema = schema.having("alpha", [*schema.alpha, shape_input(count, schema.alpha)])
    return schema, [Seen(each.run, row) for each, row in zip(seen, alpha, strict=True)]


def _with_transfer(
    schema: Schema, role: str, quantity: Quantity, some: Sequence[Seen], may_stay: bool
) -> Quantity:
    """The quantity on common sensors, in the frame where the runs differ in the fewest ways.

    If it `may_stay`, and its values agree better by their order, it is left without positions.
    """
    by_position = replace(quantity, sensors={}, sensor_units={}, moving=True)
    if not all((role, str(quantity)) in each.run.inputs for each in some):
        return by_position
    fields = [each.run.inputs[role, str(quantity)] for each in some]
    axes, domain = list(fields[0].at), domain_of(schema)
    if any(
        set(field.at) != set(axes) or len(field.values) != len(fields[0].values) for field in fields
    ):
        raise ValueError(f"{quantity} does not have the same axes in all runs")
    points = [np.stack([field.at[axis] for axis in axes], 1).astype(float) for field in fields]
    typical = int(np.argsort([len(each) for each in points])[len(points) * 3 // 4])
    box = np.mean([[each.min(0), each.max(0)] for each in points], 0)
    mesh = some[typical].run.mesh
    common = {"axes": axes, "spacing": _spacing(points[typical], mesh).tolist()}
    frames: list[dict[str, Any]] = [{"frame": FIXED}]
    if any(not np.allclose([p.min(0), p.max(0)], box, 0, 1e-6 * np.ptp(box)) for p in points):
        frames.append({"frame": SCALED, "box": box.tolist()})
    if mesh and domain and "chosen" in domain.arrays and len(domain.axes) == len(axes):
        frames.append({"frame": MAPPED})

    best, spacing = (math.inf, frames[0], points, points[0]), np.array(common["spacing"])
    for frame in frames:
        laid = [
            framed(p, frame, domain, s.alpha) / spacing for p, s in zip(points, some, strict=True)
        ]
        sensors = _sensors(laid, typical)
        few = sensors[:: math.ceil(len(sensors) / COMPARED_SENSORS)]
        pairs = zip(laid, fields, strict=True)
        variety = _variety([resampled(at, field.values, few)[0] for at, field in pairs])
        if variety < GAIN * best[0] or best[0] == math.inf:
            best = variety, frame, laid, sensors
    variety, frame, laid, sensors = best
    is_even = len({field.values.shape for field in fields}) == 1
    if may_stay and is_even and _variety([field.values for field in fields]) < GAIN * variety:
        return by_position

    losses = [_round_trip(at, field, sensors) for at, field in zip(laid, fields, strict=True)]
    leading = quantity.shape[: _leading_axes(quantity, len(fields[0].values))]
    at = {k: v for k, v in quantity.sensors.items() if k not in axes}
    at = {name: values.reshape(*values.shape[: len(leading)], 1) for name, values in at.items()}
    at |= {
        name: v.reshape(*[1] * len(leading), -1)
        for name, v in zip(axes, (sensors * spacing).T, strict=True)
    }
    return replace(
        quantity,
        shape=(*leading, len(sensors)),
        axes=[*quantity.axes[: len(leading)], "sensor"],
        entries=(),
        sensors=at,
        moving=False,
        transfer=common | frame | {"loss": float(np.mean(losses))},
    )


def _leading_axes(quantity: Quantity, entries: int) -> int:
    return next(k for k in range(len(quantity.shape)) if math.prod(quantity.shape[:k]) == entries)


def _spacing(points: np.ndarray, mesh: Mesh | None) -> np.ndarray:
    """The usual step along each axis, which may differ in its unit or in its resolution."""
    extent, axes = np.ptp(points, axis=0), points.shape[1]
    if mesh and mesh.cells:
        nodes = mesh.cells[0][1]
        steps = np.ptp(mesh.points[nodes[:: 1 + len(nodes) // 4096]], axis=1)
        steps = steps[:, np.sort(np.ptp(mesh.points, axis=0).argsort()[-axes:])]
        return np.maximum(steps.mean(0), 1e-3 * steps.mean()).astype(float)
    levels = np.array([len(np.unique(column)) for column in points.T])
    steps = extent / levels * (levels.prod(dtype=float) / len(points)) ** (1 / axes)
    return np.where(steps > 0, steps, 1)


def _sensors(runs: Sequence[np.ndarray], typical: int) -> np.ndarray:
    """A fine run's own sensors, and those of other runs where it has none, as in a hole."""
    runs = [_thinned(run, MAX_SENSORS) for run in runs] if runs[0].shape[1] > 1 else runs
    sensors = runs[typical][merged(runs[typical])[0]]
    if sensors.shape[1] == 1:  # as dense as the runs' own are on average
        ranks = np.linspace(0, 1, min(MAX_SENSORS, max(map(len, runs))))
        sensors = np.mean([np.quantile(run, ranks) for run in runs], 0)[:, None]
        low, high = min(run.min() for run in runs), max(run.max() for run in runs)
        step = np.ptp(sensors) / max(1, len(sensors) - 1) or 1
        before, after = (
            np.linspace(end, own, 1 + min(round(abs(end - own) / step), len(sensors)))[:-1]
            for end, own in ((low, sensors[0, 0]), (high, sensors[-1, 0]))
        )
        return np.unique(np.concatenate([before, sensors[:, 0], after]))[:, None]
    for run in runs:
        own = scipy.spatial.KDTree(run).query(run, [min(len(run), 2 * run.shape[1] + 1)])[0][:, 0]
        distances, nearest = (tree := scipy.spatial.KDTree(sensors)).query(run)
        gaps = tree.query(sensors[nearest], [min(len(sensors), 3)])[0][:, 0]
        sensors = np.vstack([sensors, run[distances > np.maximum(own, gaps)]])
    return _thinned(sensors, MAX_SENSORS)


def _thinned(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.sort(np.random.default_rng(0).permutation(len(rows))[:count])]


def _variety(runs: Sequence[np.ndarray]) -> float:
    """The sum of the singular values of the runs' deviations: few patterns make it small."""
    rows = np.array(runs, float).reshape(len(runs), -1)
    return float(np.linalg.norm(rows - rows.mean(0), "nuc") / rows.shape[1] ** 0.5)


def _round_trip(points: np.ndarray, field: Sampled, sensors: np.ndarray) -> float:
    """The relative L2 error of a run's values, moved onto the sensors and back."""
    some = _thinned(np.arange(len(points)), MAX_SENSORS)
    there, values = resampled(points, field.values, sensors)[0], field.values[:, some]
    back = resampled(sensors, there, points[some])[0]
    return float(np.linalg.norm(back - values) / (np.linalg.norm(values) or 1))


def with_gaps(schema: Schema, gaps: Gaps) -> Schema:
    """With the widest gaps that the runs left, by which later ones are judged."""
    for role in INPUTS:
        quantities = [
            replace(each, transfer={**each.transfer, "gaps": gaps[role, str(each)].tolist()})
            if each.transfer
            else each
            for each in schema[role]
        ]
        schema = schema.having(role, quantities)
    return schema


def explained(schema: Schema) -> list[str]:
    """What was made of the runs' own shapes and sensors, in sentences."""
    notes = []
    if shape := shape_of(schema):
        beyond = "beyond what the parameters explain" if len(schema.alpha) > 1 else "by run"
        notes.append(f"The shape changes {beyond}; {shape} describes it in {shape.size} number(s).")
    elif schema.domain:
        notes.append("The shape changes from run to run, and the parameters explain how.")
    for each in (*schema.alpha, *schema.u):
        if each.transfer:
            notes.append(
                f"{each} was moved from each run's own sensors onto {each.shape[-1]:,} common ones"
                f"{_FRAMES[each.transfer['frame']]}. Moving it there and back changes it by "
                f"{100 * each.transfer['loss']:.2g}%."
            )
    return notes
