"""The places of a state: whether they fill a grid, and which inputs lie on it."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.records import signals
from mno_ext.models.kernel.mesh import even_metric
from mno_ext.schema import Quantity, Schema
from mno_ext.training.grids import MIN_NODES, find_grid
from mno_ext.training.rollout.records import Reading
from mno_ext.training.rollout.start import Gather


class Space(NamedTuple):
    order: Tensor  # the numbers of the places that the state has, in its order
    entries: dict[str, Any]  # of its `Places`
    layout: dict[str, Any] | None  # the arguments of a spectral step, if there can be one
    fields: list[Gather]  # among the fixed inputs and one sample of the signals, side by side


def find_space(
    reading: Reading,
    places: Tensor,
    inputs: Tensor,
    frames: Tensor,
    is_used: Tensor,
    periodic: dict[int, float] | None,
) -> Space:
    """For some records' `inputs` (n, columns) and a frame (n, P, C) of each."""
    order, axes = is_used.nonzero()[:, 0], places.shape[1]
    nodes = [each.unique() for each in places[order].T]
    shape: tuple[int, ...] | None = tuple(map(len, nodes))
    layout, fields = None, []
    if math.prod(map(len, nodes)) != len(order):
        shape = None
    elif axes:
        for axis in reversed(range(axes)):
            order = order[places[order, axis].argsort(stable=True)]
    wanted = {a - (a > reading.axis): period for a, period in (periodic or {}).items()}
    if shape and len(order) == len(places) and max(shape) >= MIN_NODES and axes <= 3:
        moment = _one_time(reading, places, inputs, frames, order, nodes)
        layout = find_grid(moment, torch.arange(len(moment)), wanted or None)
    if periodic and (layout is None or reading.axis in periodic):
        raise ValueError(
            "with time, periodic is for the other axes, and the places must fill a grid"
        )
    low, high = places[order].aminmax(dim=0) if axes else (places[0], places[0])
    shift, scale = (low + high) / 2, ((high - low) / 2).where(high > low, 1)
    if layout is not None and shape is not None:  # it drops a last node that repeats the first
        kept = [slice(len(each)) for each in layout["nodes"]]
        order, shape = order.view(shape)[tuple(kept)].flatten(), tuple(each.stop for each in kept)
        columns, weights = layout.pop("columns"), layout.pop("weights")
        weights = torch.ones(columns.shape) if weights is None else weights
        fields = [
            (c, w.double())
            for c, w in zip(columns, weights, strict=True)
            if c.max() < inputs.shape[1]
        ]
        layout["nodes"] = [(each - shift[a]) / scale[a] for a, each in enumerate(layout["nodes"])]
        layout["periodic"] = {
            a: p / float(scale[a]) for a, p in (layout["periodic"] or {}).items()
        } or None
    elif shape is None:
        scale = scale / even_metric((places[order] - shift) / scale)
    repeats = tuple((layout or {}).get("periodic") or ())
    points = (places[order] - shift) / scale
    entries = {
        "points": points,
        "shift": shift,
        "scale": scale,
        "shape": shape,
        "periodic": repeats,
    }
    return Space(order, entries, layout, fields)


def _one_time(
    reading: Reading,
    places: Tensor,
    inputs: Tensor,
    frames: Tensor,
    order: Tensor,
    nodes: list[Tensor],
) -> Dataset:
    """A dataset from the inputs and the state at one time to that state."""
    schema, axis = reading.data.schema, reading.axis
    names = [name for k, name in enumerate(schema.columns("x")) if k != axis]
    pairs = list(zip(schema.u, reading.layout, strict=True))
    quantities = [*schema.alpha, *(each for each, (_, after) in pairs if not after)]
    for each in (each for each, (_, after) in pairs if after):
        name, along = signals.time_sensor(each, schema, axis) or ("", 0)
        sensors = {
            k: at.squeeze(along)
            for k, at in each.sensors.items()
            if k != name and at.shape[along] == 1
        }
        quantities.append(
            Quantity(shape=each.shape[:along] + each.shape[along + 1 :], sensors=sensors)
        )
    state = Quantity(sensors={name: at.numpy() for name, at in zip(names, nodes, strict=True)})
    quantities += [state] * frames.shape[2]
    described = Schema(u=[replace(q, name=f"part {k}") for k, q in enumerate(quantities)], x=names)
    u = torch.cat([inputs, frames[:, order].mT.flatten(1)], 1)
    return Dataset(u=u, x=places, y=frames, schema=described)
