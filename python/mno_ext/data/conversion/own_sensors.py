"""Read what each sample of a part has of its own: its mesh, and its inputs at their own sensors."""

import math
from collections.abc import Collection, Iterator

import numpy as np

from mno_ext.data.conversion import naming
from mno_ext.data.conversion.parts import Part
from mno_ext.data.conversion.specs import COORD
from mno_ext.data.conversion.views import View, Window
from mno_ext.data.formats.meshes import PLACES
from mno_ext.data.geometry.regridding import Inputs, sampled
from mno_ext.data.geometry.runs import Run, Sampled
from mno_ext.schema import Quantity, Schema, find_name

Keys = Collection[tuple[str, str]]  # of inputs: the role and the name


def read_runs(part: Part, schema: Schema, window: Window, inputs: Inputs, keys: Keys) -> list[Run]:
    """`inputs` are those of the window. Of these, the ones that have positions are taken."""
    count = math.prod(each.stop - each.start for each in window.values())
    found: list[dict[tuple[str, str], Sampled]] = [{} for _ in range(count)]
    for role, name in keys:
        spans = {str(quantity): (quantity, span) for quantity, span in schema.spans(role)}
        if (own := find_name(name, spans)) is not None:
            quantity, span = spans[own]
            fields = _fields(
                part, _view_at(part, role, span.start), quantity, window, inputs[role][:, span]
            )
            for held, field in zip(found, fields, strict=False):
                held[role, own] = field
    return [Run(part.mesh, held) for held in found]


def _view_at(part: Part, role: str, column: int) -> View:
    ends = np.cumsum([math.prod(part.sensors(view).values()) for view in part.views[role]])
    return part.views[role][ends.searchsorted(column, "right")]


def _fields(
    part: Part, view: View, quantity: Quantity, window: Window, values: np.ndarray
) -> Iterator[Sampled]:
    """One for each sample, or none."""
    if not quantity.moving:
        is_on_mesh = part.mesh and quantity.axes and quantity.axes[-1] in PLACES
        axes = [k for k, at in quantity.sensors.items() if at.shape[-1] > 1 or not is_on_mesh]
        if axes and _fills(quantity, [quantity.sensors[axis].shape for axis in axes]):
            yield from (sampled(quantity, row, axes) for row in values)
        return
    at, leading = dict[str, np.ndarray](), [each.stop - each.start for each in window.values()]
    for coordinate, columns in naming.sensor_coordinates(part, view, list(quantity.axes)):
        if set(coordinate.sizes) <= {*part.samples, *quantity.axes, COORD}:
            read = coordinate.read([*part.samples, *quantity.axes, COORD], window)
            read = np.broadcast_to(read, (*leading, *read.shape[len(leading) :]))
            read = read.reshape(len(values), *read.shape[len(leading) :])
            at |= {name: read[..., k] for k, (name, _) in enumerate(columns)}
    at = {name: each for name, each in at.items() if np.nanmax(each) > np.nanmin(each)}
    if not at or not (first := _fills(quantity, [each.shape[1:] for each in at.values()])):
        return
    shape = quantity.shape[first - 1 :]
    for sample, row in enumerate(values):
        own = [np.broadcast_to(v[(sample, *[0] * (first - 1))], shape).ravel() for v in at.values()]
        points = np.stack(own, 1)
        kept = np.isfinite(points).all(1)
        kept[1:] &= (points[1:] != points[0]).any(1)  # a tall table is padded with its first row
        if not kept.any():
            kept[0], points[0] = True, 0
        yield Sampled(
            dict(zip(at, points[kept].T, strict=True)), row.reshape(-1, len(kept))[:, kept]
        )


def _fills(quantity: Quantity, shapes: list[tuple[int, ...]]) -> int:
    """From which axis on, counted from 1, positions of these shapes cover it; or 0."""
    placed = np.broadcast_shapes(*shapes)
    first = next((k for k, size in enumerate(placed) if size > 1), 0)
    return (first + 1) * (placed[first:] == quantity.shape[first:])
