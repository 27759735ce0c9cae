"""Which inputs lie on the output's grid, and which of its axes are periodic."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.subsets import bounded_part, random_part
from mno_ext.models import hyperparameters
from mno_ext.models.spectral.grid import divides_evenly
from mno_ext.schema import INPUTS, Quantity, find_name

MIN_NODES = 8  # along an axis that is transformed
MAX_FIELDS = 256
# Positions closer than this share of an axis are one node.
SAME_NODE = 1e-6
# The points of a frame may leave out this share of its nodes, as around a hole.
MOST_MISSING = 0.75
# An axis is periodic if the differences across its ends stand out from those inside by less than
# this many times their scatter, and the ends are no quieter than this share of the typical node.
SEAM, LIVELY = 3.0, 0.05
SEAM_SAMPLES, SEAM_VALUES = 128, 1 << 20
# The usual layout of an input gives way to one that the values favour by these factors.
SMOOTHER, MORE_INFLUENCE, COMPARED_POINTS = 1.1, 1.5, 512


class Field(NamedTuple):
    """An input's columns (channels, *sensors), and its sensors' positions along axes of x."""

    columns: np.ndarray
    sensors: dict[int, np.ndarray]


class Examples(NamedTuple):
    """Standardized columns of [alpha, u], and y (samples, points, C) at these points."""

    inputs: np.ndarray
    y: np.ndarray
    points: np.ndarray


def find_grid(
    data: Dataset, train: Tensor, periodic: dict[int, float] | None = None
) -> dict[str, Any] | None:
    """The arguments that lay a `SpectralMNO` out for this data; None if no input is on its grid."""
    if (found := _output_nodes(data)) is None:
        return None
    nodes, numbers = found
    fields = list(_fields(data, train, nodes, numbers))
    if not fields:
        return None
    widest = max(reversed(fields), key=lambda f: math.prod(len(nodes[a]) for a in f.sensors))
    axes = sorted(widest.sensors)
    fields = [each for each in fields if set(each.sensors) <= set(axes)]
    size = math.prod(map(len, nodes))
    is_whole = len(np.unique(numbers, axis=0)) == size == len(numbers)
    has_frames = size > math.prod(len(nodes[axis]) for axis in axes)
    too_many = sum(len(each.columns) for each in fields) > MAX_FIELDS
    if len(axes) > 3 or too_many or (has_frames and not is_whole):
        return None
    if periodic is None and is_whole:
        periodic = _periods(data, train, nodes, numbers, widest)
    periodic = hyperparameters.periods(periodic, len(nodes))
    for axis, period in (periodic or {}).items():  # the last node may be the first one again
        if np.ptp(nodes[axis]) > period * (1 - 0.1 / len(nodes[axis])):
            nodes[axis] = nodes[axis][:-1]
    columns, weights = _gathering(fields, {axis: nodes[axis] for axis in axes})
    return {
        "nodes": [torch.from_numpy(each) for each in nodes],
        "axes": tuple(axes),
        "periodic": periodic,
        "columns": columns,
        "weights": weights,
    }


def frames_of(data: Dataset, others: tuple[int, ...]) -> Tensor | None:
    """(frames, points of each): the numbers of the shared points, grouped by the `others` axes."""
    if not data.shared_points:
        return None
    if not others:
        return torch.arange(data.points)[None]
    frame = data.x[:, others].nan_to_num().unique(dim=0, return_inverse=True)[1]
    sizes = frame.bincount()
    return frame.argsort(stable=True).view(len(sizes), -1) if sizes.min() == sizes.max() else None


def _output_nodes(data: Dataset) -> tuple[list[np.ndarray], np.ndarray] | None:
    """The nodes of each axis, and each point's node numbers (J, d), if the points fill a grid."""
    if not data.shared_points:
        return None
    points = data.x.double().numpy()
    points = points[np.isfinite(points).all(1)]
    nodes, numbers = [], []
    for values in points.T:
        distinct = np.unique(values)
        nodes.append(distinct[np.diff(distinct, prepend=-np.inf) > SAME_NODE * np.ptp(distinct)])
        numbers.append(nodes[-1].searchsorted(values, side="right") - 1)
    if len(points) < (1 - MOST_MISSING) * math.prod(map(len, nodes)):
        return None
    return nodes, np.stack(numbers, 1)


def _fields(
    data: Dataset, train: Tensor, nodes: list[np.ndarray], numbers: np.ndarray
) -> Iterator[Field]:
    schema, start, examples = data.schema, 0, cache(lambda: _examples(data, train))
    for role in INPUTS:
        for quantity, span in schema.spans(role):
            columns = np.arange(span.start, span.stop) + start
            if quantity.sensors:
                field = _by_sensors(quantity, columns, schema.columns("x"), nodes)
            elif quantity.is_field is not False and not quantity.moving:
                field = _by_size(quantity, columns, nodes, numbers, examples)
            else:
                field = None
            if field is not None:
                yield field
        start += schema.size(role)


def _by_sensors(
    quantity: Quantity, columns: np.ndarray, names: list[str], nodes: list[np.ndarray]
) -> Field | None:
    """Its axes that are named like those of x, and span them. Any others count as channels."""
    shared: dict[int, tuple[int, np.ndarray]] = {}
    unnamed = len(quantity.sensors) <= len(names) and not any(
        find_name(name, names) for name in quantity.sensors
    )
    for place, (name, at) in enumerate(quantity.sensors.items()):
        along, match = np.flatnonzero(np.array(at.shape) > 1), find_name(name, names)
        if len(along) != 1 or not (match or unnamed):
            continue
        axis = names.index(match) if match else len(names) - len(quantity.sensors) + place
        at, own = at.ravel(), nodes[axis]
        slack = np.ptp(at) / (len(at) - 1) * 1.5
        spans = at.min() - slack <= own[0] and own[-1] <= at.max() + slack
        if spans and len(own) >= MIN_NODES and len(np.unique(at)) == len(at):
            shared[axis] = int(along[0]), at
    axes = sorted(shared)
    moved = [shared[axis][0] for axis in axes]
    if not axes or len(set(moved)) < len(moved):
        return None
    columns = np.moveaxis(columns.reshape(quantity.shape), moved, range(-len(axes), 0))
    return Field(columns.reshape(-1, *columns.shape[-len(axes) :]), {a: shared[a][1] for a in axes})


def _by_size(
    quantity: Quantity,
    columns: np.ndarray,
    nodes: list[np.ndarray],
    numbers: np.ndarray,
    examples: Callable[[], Examples],
) -> Field | None:
    """With no positions, an input may hold fields at the nodes. Where its size leaves open along
    which axes and in which order, the values decide."""
    varying = [axis for axis, own in enumerate(nodes) if len(own) > 1]
    steps = np.diff(numbers, axis=0)
    order = sorted(varying, key=lambda axis: np.count_nonzero(steps[:, axis]))  # slowest first
    falls = np.sign(steps).sum(0) < 0
    if not order or steps[:, order[0]].min() < 0 < steps[:, order[0]].max():  # shuffled points
        order, falls = varying, np.zeros_like(falls)
    found = []
    for axes in [*(order[i:] for i in range(len(order))), *([axis] for axis in order[:-1])]:
        shape = tuple(len(nodes[axis]) for axis in axes)
        if min(shape) < MIN_NODES or quantity.size % math.prod(shape):
            continue
        size, given = math.prod(shape), quantity.grid
        stacks = [columns.reshape(-1, size)] * (len(given) == 1 or given[-len(shape) :] == shape)
        stacks += [columns.reshape(size, -1).T] * (len(given) == 1 or given[: len(shape)] == shape)
        # Its values follow the points of x, or else the rows of the grid.
        firsts = np.unique(np.ravel_multi_index(numbers[:, axes].T, shape), return_index=True)[1]
        places = [firsts.argsort().argsort().reshape(shape)] if len(firsts) == size else []
        places.append(np.flip(np.arange(size).reshape(shape), tuple(np.flatnonzero(falls[axes]))))
        ways = [stack[:, each.transpose(np.argsort(axes))] for stack in stacks for each in places]
        if ways:
            way = ways[0]
            if any(not np.array_equal(each, way) for each in ways):
                scores = [_smoothness(examples().inputs[:, each]) for each in ways]
                way = ways[_clear_best(scores, SMOOTHER)]
            found.append(Field(way, {axis: nodes[axis] for axis in sorted(axes)}))
    found.sort(key=lambda field: len(field.columns))
    if len(found) > 1:
        scores = [_influence(each, numbers, examples()) for each in found]
        return found[_clear_best(scores, MORE_INFLUENCE)]
    return found[0] if found else None


def _clear_best(scores: list[float], factor: float) -> int:
    """The first, unless another is clearly higher."""
    return int(np.argmax(scores)) if max(scores) > factor * scores[0] else 0


def _smoothness(fields: np.ndarray) -> float:
    """One over the mean squared step between neighbours in (samples, channels, *nodes)."""
    return 1 / (sum(np.mean(np.diff(fields, axis=a) ** 2) for a in range(2, fields.ndim)) + 1e-12)


def _influence(field: Field, numbers: np.ndarray, examples: Examples) -> float:
    """The mean squared correlation of y with the field at the same point, for the best channels."""
    columns = field.columns[(slice(None), *numbers[examples.points][:, list(field.sensors)].T)]
    products = np.einsum("sfj,sjc->fcj", examples.inputs[:, columns], examples.y)
    return float(np.mean((products / len(examples.y)) ** 2, 2).max()) + 1 / len(examples.y)


def _examples(data: Dataset, train: Tensor) -> Examples:
    inputs, y = _some_rows(data, train)
    y = y[:, data.x.isfinite().all(1).numpy()]
    points = random_part(torch.arange(y.shape[1]), COMPARED_POINTS).numpy()

    def standardized(values: np.ndarray) -> np.ndarray:
        mean = np.nansum(values, 0) / np.isfinite(values).sum(0).clip(1)
        values = np.nan_to_num(values - mean)
        return values / values.std(0).clip(1e-300)

    return Examples(standardized(inputs), standardized(y[:, points]), points)


def _some_rows(data: Dataset, train: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """[alpha, u] and y (samples, J, C), which is NaN where it is not known."""
    count = max(4, min(SEAM_SAMPLES, SEAM_VALUES // data.sample_values))
    rows = data.take(random_part(bounded_part(data, train), count))
    inputs = torch.cat([each for each in (rows.alpha, rows.u) if each is not None], 1).double()
    if rows.y is None:
        return inputs.numpy(), np.full((len(inputs), data.points, 1), np.nan)
    y = torch.atleast_3d(rows.y).double()
    y = y if rows.mask is None else y.where(rows.mask[..., None], torch.nan)
    return inputs.numpy(), y.numpy()


def _gathering(fields: list[Field], nodes: dict[int, np.ndarray]) -> tuple[Tensor, Tensor | None]:
    """The columns and weights (fields, nodes, K) of linear interpolation from the sensors."""
    parts = []
    for columns, sensors in fields:
        columns, weights = columns[..., None], np.ones(1)
        for place, (axis, wanted) in enumerate(nodes.items(), start=1):
            weights = np.broadcast_to(weights, columns.shape)
            if axis not in sensors:  # the field is the same all along this axis
                columns, weights = (np.expand_dims(each, place) for each in (columns, weights))
                columns, weights = (each.repeat(len(wanted), place) for each in (columns, weights))
                continue
            order = np.argsort(sensors[axis])
            at = np.interp(wanted, sensors[axis][order], np.arange(len(order)))
            if abs(at - at.round()).max() < 1e-3:
                ends = [(at.round(), np.ones_like(at))]
            else:
                ends = [(np.floor(at), 1 - at % 1), (np.ceil(at), at % 1)]
            shape = [-1 if each == place else 1 for each in range(columns.ndim)]
            taken = [(order[end.astype(int)], share.reshape(shape)) for end, share in ends]
            weights = np.concatenate([weights.take(i, place) * share for i, share in taken], -1)
            columns = np.concatenate([columns.take(i, place) for i, _ in taken], -1)
        parts.append([each.reshape(len(each), -1, each.shape[-1]) for each in (columns, weights)])
    most = max(columns.shape[2] for columns, _ in parts)
    columns = np.concatenate([np.tile(c, most // c.shape[2]) for c, _ in parts])
    weights = np.concatenate([np.tile(w, most // w.shape[2]) * w.shape[2] / most for _, w in parts])
    return torch.from_numpy(columns), None if most == 1 else torch.from_numpy(weights).float()


def _periods(
    data: Dataset, train: Tensor, nodes: list[np.ndarray], numbers: np.ndarray, field: Field
) -> dict[int, float]:
    """The axes across whose ends the outputs and the input both run on as they do inside."""
    if len(numbers) < data.points:
        return {}
    (inputs, y), shape = _some_rows(data, train), tuple(map(len, nodes))
    y = y[:, np.ravel_multi_index(numbers.T, shape).argsort()].swapaxes(1, 2)
    inputs, y = inputs[:, field.columns], y.reshape(*y.shape[:2], *shape)
    periods = {}
    for place, (axis, sensors) in enumerate(field.sensors.items()):
        steps = np.diff(nodes[axis])
        is_even = divides_evenly(torch.from_numpy(nodes[axis]), (len(steps) + 1) * steps.mean())
        if not is_even or np.ptp(sensors) > 1.1 * steps.sum():
            continue
        along = inputs.take(np.argsort(sensors), 2 + place)
        cells = _cells_in_period(np.moveaxis(y, 2 + axis, -1))
        if cells and _cells_in_period(np.moveaxis(along, 2 + place, -1)):
            periods[axis] = float(cells * steps.mean())
    return periods


def _cells_in_period(values: np.ndarray) -> int | None:
    """For (samples, channels, ..., n): n, or n - 1 if the first node is repeated, or None."""
    values = np.moveaxis(values, 1, 0).reshape(values.shape[1], -1, values.shape[-1])
    is_known = np.isfinite(values)
    counts = is_known.sum(1, keepdims=True).clip(1)
    values = values - (np.nansum(values, 1, keepdims=True) / counts).mean(2, keepdims=True)
    values = values / np.nan_to_num(abs(values)).max((1, 2), keepdims=True).clip(1e-300)

    def squares(each: np.ndarray) -> np.ndarray:
        return np.nansum(each**2, 1) / np.isfinite(each).sum(1).clip(1)

    spread = squares(values - np.nansum(values, 1, keepdims=True) / counts).sum(0)
    if not min(spread[0], spread[-1]) > LIVELY * np.median(spread):
        return None
    if not np.nan_to_num(abs(values[..., 0] - values[..., -1]) > 1e-5).any():
        values = values[..., :-1]
    for order in (1, 2, 3):
        rough = squares(np.diff(values, order, append=values[..., :order]))
        usual, high = np.quantile(rough[:, :-order], [0.5, 0.9], axis=1)
        limit = np.minimum(SEAM * high, 1.05 * high + SEAM * (high - usual))
        if (rough[:, -order:].mean(1) > limit + 1e-12).any():
            return None
    return values.shape[-1]
