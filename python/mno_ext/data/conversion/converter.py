"""Convert what a solver wrote into the rows layout, a block of samples at a time."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from mno_ext.data.conversion.catalog import Catalog
from mno_ext.data.conversion.own_sensors import Keys, read_runs
from mno_ext.data.conversion.parts import BLOCK_VALUES
from mno_ext.data.conversion.plan import Plan
from mno_ext.data.conversion.specs import ROW, Request
from mno_ext.data.conversion.survey import explained, with_gaps
from mno_ext.data.conversion.units import Parts, coordinate_columns, text_columns
from mno_ext.data.descriptions import sizes_of
from mno_ext.data.formats.arrays import ReadOptions, blocks
from mno_ext.data.formats.writer import ArrayWriter, write_arrays
from mno_ext.data.geometry.regridding import Gaps, shape_of
from mno_ext.data.geometry.runs import RunsSpool
from mno_ext.data.run_names import run_names
from mno_ext.schema import INPUTS, ROLES, Schema

Progress = Callable[[int, int], None]


@dataclass
class Conversion:
    """What was written. `origins` says, for each array, what its values or columns came from."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    schema: Schema = field(default_factory=Schema)
    notes: list[str] = field(default_factory=list)


def convert(
    paths: Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    request: Request,
    options: ReadOptions | None = None,
    *,
    overwrite: bool = False,
    progress: Progress = lambda done, total: None,
    reading: Progress = lambda done, total: None,
) -> Conversion:
    """Write `out`, which appears only if every value was read and found sound.

    `reading` is told how many files have been opened, and `progress` how many samples written.
    """
    if Path(out).exists() and any(Path(out).samefile(path) for path in paths):
        raise ValueError(f"{out} is one of the files to convert; choose another --out")
    options = options or ReadOptions()
    own = replace(options, texts=text_columns(request), instants=coordinate_columns(request))
    with closing(Catalog(paths, own, reading)) as catalog:
        parts = Parts(catalog, request)
        parts.check_names()
        catalog.warn_of_unused(parts.units)
        # Consent to unpickle is for the files at hand, so it is not kept for later ones.
        table = {
            k: v
            for k, v in asdict(options).items()
            if k not in ("allow_pickle", "texts", "instants")
        }
        plan = Plan(parts)
        memory = {"request": parts.request.to_dict(), "options": table, **parts.memory()}
        plan.schema = replace(plan.schema, reading=memory)
        with write_arrays(out, overwrite) as writer:
            return write(plan, writer, progress)


def _declare(plan: Plan, writer: ArrayWriter) -> Conversion:
    schema, count, points = plan.schema, plan.count, plan.points
    channels, result = schema.size("y"), Conversion(schema=plan.schema)
    shapes = {role: [count, schema.size(role)] for role in INPUTS} | {
        "x": [count] * (plan.x is None) + [points, schema.size("x")],
        "y": [count, points] + [channels] * (channels > 1),
    }
    for role in ROLES:
        if schema[role]:
            origins = [view.name + _axes(view.sizes) for view in plan.first.views[role]]
            shape = shape_of(schema) if role == "alpha" else None
            writer.declare(role, shapes[role], float if shape else plan.dtypes[role])
            result.shapes[role] = tuple(shapes[role])
            result.origins[role] = ", ".join(origins + [f"the {shape} of the mesh"] * bool(shape))
            if any(quantity.moving for quantity in schema[role]):
                result.origins[role] += "; matched by position, as its sensors differ by sample"
    if plan.x is not None:
        writer.append("x", plan.x)
    if ROW in plan.first.views:
        writer.declare("source_rows", (count, points), np.int64)
    for name, sizes in sizes_of(schema).items():
        writer.put(name, sizes)
    return result


def _axes(sizes: dict[str, int]) -> str:
    return f"[{', '.join(f'{name}={size}' for name, size in sizes.items())}]" * bool(sizes)


def write(plan: Plan, writer: ArrayWriter, progress: Progress = lambda *_: None) -> Conversion:
    result = _declare(plan, writer)
    keys = [(r, str(q)) for r in INPUTS for q in plan.schema[r] if q.transfer or q.moving]
    gaps: Gaps = {}
    with tempfile.TemporaryFile() as file:
        spool = RunsSpool(file)
        for done in _write_samples(plan, writer, result, keys, spool, gaps):
            progress(done, plan.count)
        if file.tell():
            spool.finished().write(writer)
    if plan.like is None:
        result.schema = with_gaps(plan.schema, gaps)
    writer.put("schema", result.schema.to_bytes())
    result.notes = explained(result.schema)
    return result


def _write_samples(
    plan: Plan, writer: ArrayWriter, result: Conversion, keys: Keys, spool: RunsSpool, gaps: Gaps
) -> Iterator[int]:
    """Yields how many are done. The inputs in `keys` are also kept at their own sensors."""
    count, points = plan.count, plan.points
    channels = plan.schema.size("y")
    # Without u or a mask, y of shape (S, J, J) would fit both layouts.
    always_mask = "u" not in result.shapes and channels == points > 1
    done, counted, dropped = 0, 0, list[int]()
    for name, (part, schema) in zip(plan.names, plan.parts, strict=True):
        regridding, padding = plan.regridding(schema, name), points - part.point_count
        aligned, regridding.gaps = regridding.alignment, gaps
        for window in part.windows(points):
            x, y, mask = part.outputs(window)
            inputs = {role: part.inputs(role, window) for role in INPUTS if part.views[role]}
            if part.request.bad_runs == "drop":
                failed = _failed(inputs.values(), y, mask)
                dropped += (done + np.flatnonzero(failed)).tolist()
                mask = mask & ~failed[:, None]
                inputs = {role: np.where(np.isfinite(v), v, 0) for role, v in inputs.items()}
            runs = read_runs(part, schema, window, inputs, keys) if keys or part.mesh else []
            for run in runs:
                spool.add(run)
            for role, values in regridding(inputs, runs, [name] * len(runs)).items():
                writer.append(role, values)
            if plan.x is None:
                x = np.broadcast_to(aligned("x", x), (len(mask), *x.shape[1:]))
                writer.append("x", _padded(x, padding))
            if y is not None:
                y = aligned("y", y)
                writer.append("y", _padded(y if channels > 1 else y[..., 0], padding))
            if ROW in part.views:
                writer.append("source_rows", _padded(part.source_rows(window), padding))
            if "mask" not in result.shapes and (always_mask or padding or not mask.all()):
                result.shapes["mask"] = (count, points)
                writer.declare("mask", (count, points), bool)
                for (rows,) in blocks([done], BLOCK_VALUES // points):
                    writer.append("mask", np.ones((rows.stop - rows.start, points), bool))
            if "mask" in result.shapes:
                writer.append("mask", _padded(mask, padding))
            done, counted = done + len(mask), counted + int(mask.sum())
            yield done
    if not counted:
        raise ValueError("every point is masked or missing")
    if dropped:
        names = run_names(plan.schema, (count,), dropped)
        message = f"dropped {len(dropped)} of {count} runs with NaN or infinity: {names}"
        warnings.warn(message, stacklevel=4)
    if "mask" in result.shapes:
        result.origins["mask"] = f"{counted:,} of {count * points:,} points count"


def _failed(inputs: Iterable[np.ndarray], y: np.ndarray | None, mask: np.ndarray) -> np.ndarray:
    """(n,): the samples with NaN or infinity in a value that counts."""
    flaws = [~np.isfinite(values) for values in inputs]
    flaws += [] if y is None else [~np.isfinite(y).all(-1) & mask]
    return np.any([each.any(1) for each in flaws], axis=0)


def _padded(values: np.ndarray, padding: int) -> np.ndarray:
    widths = [(0, padding * (axis == 1)) for axis in range(values.ndim)]
    filler = {"b": False, "i": -1}.get(values.dtype.kind, np.nan)
    return np.pad(values, widths, constant_values=filler) if padding else values
