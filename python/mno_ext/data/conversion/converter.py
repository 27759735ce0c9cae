"""Convert what a solver wrote into the rows layout, a block of samples at a time."""

import os
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from mno_ext.data.alignment import Alignment
from mno_ext.data.conversion.catalog import Catalog
from mno_ext.data.conversion.parts import BLOCK_VALUES, Part
from mno_ext.data.conversion.specs import FILE, ROW, Request
from mno_ext.data.conversion.units import Parts, text_columns
from mno_ext.data.descriptions import sizes_of
from mno_ext.data.formats.arrays import ReadOptions, blocks
from mno_ext.data.formats.writer import ArrayWriter, write_arrays
from mno_ext.data.interpolation import ROUNDING
from mno_ext.data.layouts import real_dtype
from mno_ext.data.run_names import run_names
from mno_ext.schema import INPUTS, ROLES, Quantity, Schema

Progress = Callable[[int, int], None]


@dataclass
class Conversion:
    """What was written. `origins` says, for each array, what its values or columns came from."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    schema: Schema = field(default_factory=Schema)


def convert(
    paths: Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    request: Request,
    options: ReadOptions | None = None,
    *,
    overwrite: bool = False,
    progress: Progress = lambda done, total: None,
) -> Conversion:
    """Write `out`, which appears only if every value was read and found sound."""
    if Path(out).exists() and any(Path(out).samefile(path) for path in paths):
        raise ValueError(f"{out} is one of the files to convert; choose another --out")
    options = options or ReadOptions()
    with closing(Catalog(paths, replace(options, texts=text_columns(request)))) as catalog:
        parts = Parts(catalog, request)
        parts.check_names()
        catalog.warn_of_unused(parts.units)
        # Consent to unpickle is for the files at hand, so it is not kept for later ones.
        table = {k: v for k, v in asdict(options).items() if k not in ("allow_pickle", "texts")}
        plan = Plan(parts)
        reading = {"request": parts.request.to_dict(), "options": table, **parts.memory()}
        plan.schema = replace(plan.schema, reading=reading)
        with write_arrays(out, overwrite) as writer:
            return write(plan, writer, progress)


class _SensorSets:
    """Counts the different sets of sensors that an input has, in any order and but for rounding."""

    COMPARED = 8

    def __init__(self) -> None:
        self.count, self.moving, self.shapes = 0, False, set[tuple[int, ...]]()
        self.recent: deque[tuple[object, np.ndarray]] = deque(maxlen=self.COMPARED)

    def add(self, quantity: Quantity) -> None:
        self.moving |= quantity.moving
        self.shapes.add(quantity.shape)
        columns = [np.sort(at, None) for at in quantity.sensors.values()]
        at = np.concatenate([np.empty(0), *columns])
        slack = np.repeat([ROUNDING * np.ptp(each) for each in columns], list(map(len, columns)))
        kind = quantity.sensor_units, len(at)
        if not any(kind == other and (abs(at - old) <= slack).all() for other, old in self.recent):
            self.recent.append((kind, at))
            self.count += 1


class Plan:
    """A first pass, for the shapes to declare. It reads no more than the coordinates.

    Every part is aligned to the first, or its inputs to those of a model's schema `like`.
    """

    def __init__(self, parts: Parts, like: Schema | None = None) -> None:
        self.parts, self.like = parts, like
        self.first, self.schema = next(iter(parts))
        self.count = self.points = 0
        self.dtypes: dict[str, np.dtype] = {}
        # The points of all the samples, or None once two have differed.
        self.x: np.ndarray | None = self.first.coordinates(next(self.first.windows()))[0].copy()
        self._sensors: dict[tuple[str, str], _SensorSets] = defaultdict(_SensorSets)
        self.names, names = parts.names(), defaultdict(list)
        heading = FILE if len({lead.source for lead in parts.leads}) > 1 else "name"
        for name, (part, schema) in zip(self.names, parts, strict=True):
            self._add(part, schema, name)
            if len(self.names) > 1:
                names[heading].append((name, part.count))
            for view in part.views["group"] if ROW in part.views else ():
                if len(view.sizes) == 1:
                    names[view.title] += [(str(each), 1) for each in view.read(list(view.sizes))]
        self.schema = replace(self.schema, samples=dict(names))
        for role in INPUTS:
            quantities = [self._settled(role, quantity) for quantity in self.schema[role]]
            self.schema = self.schema.having(role, quantities if like is None else like[role])

    def _add(self, part: Part, schema: Schema, name: str) -> None:
        alignment = self.alignment(schema, name, ("x", "y"))
        self.count += part.count
        self.points = max(self.points, part.point_count)
        for role in ROLES:
            dtypes = [view.dtype for view in part.views[role]]
            if set(schema.units(role)) != set((self.like or self.schema).units(role)):
                dtypes.append(np.dtype(float))  # times from another epoch may need its digits
            if part.views[role]:
                self.dtypes[role] = real_dtype(*dtypes, self.dtypes.get(role, dtypes[0]))
        for role in INPUTS:
            for each in schema[role]:
                self._sensors[role, str(each)].add(each)
        for window in part.windows() if self.x is not None else ():
            if not _all_equal(alignment("x", part.coordinates(window)), self.x):
                self.x = None
            if self.x is None or not part.moves:
                break

    def _settled(self, role: str, quantity: Quantity) -> Quantity:
        """Without positions, if its sensors differ from sample to sample."""
        seen = self._sensors[role, str(quantity)]
        moving = seen.moving or (len(seen.shapes) == 1 < seen.count and 2 * seen.count > self.count)
        return replace(quantity, sensors={}, sensor_units={}, moving=True) if moving else quantity

    def alignment(self, schema: Schema, name: str, roles: Sequence[str] = ROLES) -> Alignment:
        owner = self.names[0] if self.like is None else "the model"
        try:
            return Alignment(schema, self.schema, owner, roles=roles, exact=self.like is None)
        except ValueError as error:
            raise ValueError(f"{name}: {error}" if name else str(error)) from None


def _all_equal(x: np.ndarray, shared: np.ndarray | None) -> bool:
    return shared is not None and x.shape[1:] == shared.shape and bool((x == shared).all())


def _declare(plan: Plan, writer: ArrayWriter) -> Conversion:
    schema, count, points = plan.schema, plan.count, plan.points
    channels, result = schema.size("y"), Conversion(schema=plan.schema)
    shapes = {role: [count, schema.size(role)] for role in INPUTS} | {
        "x": [count] * (plan.x is None) + [points, schema.size("x")],
        "y": [count, points] + [channels] * (channels > 1),
    }
    for role in ROLES:
        if views := plan.first.views[role]:
            writer.declare(role, shapes[role], plan.dtypes[role])
            result.shapes[role] = tuple(shapes[role])
            result.origins[role] = ", ".join(view.name + _axes(view.sizes) for view in views)
            if any(quantity.moving for quantity in schema[role]):
                result.origins[role] += "; matched by position, as its sensors differ by sample"
    if plan.x is not None:
        writer.append("x", plan.x)
    if ROW in plan.first.views:
        writer.declare("source_rows", (count, points), np.int64)
    for name, sizes in sizes_of(schema).items():
        writer.put(name, sizes)
    writer.put("schema", schema.to_bytes())
    return result


def _axes(sizes: dict[str, int]) -> str:
    return f"[{', '.join(f'{name}={size}' for name, size in sizes.items())}]" * bool(sizes)


def write(plan: Plan, writer: ArrayWriter, progress: Progress = lambda *_: None) -> Conversion:
    result, count, points = _declare(plan, writer), plan.count, plan.points
    channels = plan.schema.size("y")
    # Without u or a mask, y of shape (S, J, J) would fit both layouts.
    always_mask = "u" not in result.shapes and channels == points > 1
    done, counted, dropped = 0, 0, list[int]()
    for name, (part, schema) in zip(plan.names, plan.parts, strict=True):
        aligned, padding = plan.alignment(schema, name), points - part.point_count
        for window in part.windows(points):
            x, y, mask = part.outputs(window)
            inputs = {role: part.inputs(role, window) for role in result.shapes.keys() & INPUTS}
            if part.request.bad_runs == "drop":
                failed = _failed(inputs.values(), y, mask)
                dropped += (done + np.flatnonzero(failed)).tolist()
                mask = mask & ~failed[:, None]
                inputs = {role: np.where(np.isfinite(v), v, 0) for role, v in inputs.items()}
            for role, values in inputs.items():
                writer.append(role, aligned(role, values))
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
            progress(done, count)
    if not counted:
        raise ValueError("every point is masked or missing")
    if dropped:
        names = run_names(plan.schema, (count,), dropped)
        message = f"dropped {len(dropped)} of {count} runs with NaN or infinity: {names}"
        warnings.warn(message, stacklevel=3)
    if "mask" in result.shapes:
        result.origins["mask"] = f"{counted:,} of {count * points:,} points count"
    return result


def _failed(inputs: Iterable[np.ndarray], y: np.ndarray | None, mask: np.ndarray) -> np.ndarray:
    """(n,): the samples with NaN or infinity in a value that counts."""
    flaws = [~np.isfinite(values) for values in inputs]
    flaws += [] if y is None else [~np.isfinite(y).all(-1) & mask]
    return np.any([each.any(1) for each in flaws], axis=0)


def _padded(values: np.ndarray, padding: int) -> np.ndarray:
    widths = [(0, padding * (axis == 1)) for axis in range(values.ndim)]
    filler = {"b": False, "i": -1}.get(values.dtype.kind, np.nan)
    return np.pad(values, widths, constant_values=filler) if padding else values
