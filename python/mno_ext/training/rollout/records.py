"""A dataset as records: whole frames of the outputs at even times, and the signals beside them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.dataset import CHUNK_VALUES
from mno_ext.data.interpolation import SAME_PLACE
from mno_ext.data.records import signals
from mno_ext.data.records.clock import Clock, Stencil, clock_of
from mno_ext.data.records.retiming import retimed, with_inputs
from mno_ext.models import Rollout
from mno_ext.models.datasets import align
from mno_ext.schema import Quantity, Schema, find_name
from mno_ext.training.inputs import MAX_SCALARS, pieces

# Frames are interpolated across gaps of up to this many steps, and are missing in wider ones.
BRIDGED_GAP = 1.6
# The frames may be this many times as large as the outputs that fill them.
MOST_EMPTY = 8
FEWEST_SAMPLES, LOOKED_RECORDS = 4, 256  # of an input that may be a signal


class Reading(NamedTuple):
    """How a dataset lies along time."""

    data: Dataset  # with its signals on one clock
    axis: int
    clock: Clock  # of the frames
    samples: int  # of the signals, for each frame
    layout: list[tuple[int, int]]  # as `Rollout` takes it
    held: list[int]  # as `Timing` takes it
    notes: list[str]
    doubts: dict[int, str]  # why a quantity of u may be a signal, unless it is the start


def read_time(data: Dataset, time: str | int) -> Reading:
    axis, schema = signals.find_time(data.schema, time), data.schema
    name, longest = schema.columns("x")[axis], data.point_counts().argmax()[None]
    points = data.take(longest).columns("x").double()
    times = points[:, axis].unique().numpy()
    if len(times) < 2:
        raise ValueError(f"{name} takes only one value in a sample, so there is no step to learn")
    clock, places = clock_of(times), max(1, len(points) // len(times))
    for quantity in schema.alpha:
        if (
            signals.time_sensor(quantity, schema, axis)
            or _time_axis(quantity, len(times), places, name, True) is not None
        ):
            raise ValueError(
                f"{quantity.name or 'alpha'} has a value for each {name}, "
                "but alpha holds for a whole "
                "record; give it in u, or if it does not change in time, name its parts"
            )
    quantities, notes = list(schema.u), list[str]()
    for index, quantity in enumerate(quantities):
        count = len(times) if data.shared_points or data.x_dim > 1 else data.points
        if (along := _time_axis(quantity, count, places, name, False)) is not None:
            if along < 0:
                quantity, along = _unflattened(data, index, count)
            quantities[index] = signals.at_outputs(quantity, along, data, axis)
    data, chosen = with_inputs(data, quantities), {}
    for index, quantity in enumerate(quantities):
        if found := signals.time_sensor(quantity, schema, axis):
            is_past = quantity.sensors[found[0]].max() <= times[0] + SAME_PLACE * clock.spacing
            if quantity.moving or quantity.transfer or not is_past:
                chosen[index] = found
    layout = [
        signals.widths(q, chosen[k][1]) if k in chosen else (q.size, 0)
        for k, q in enumerate(quantities)
    ]
    doubts = {
        k: text
        for k in range(len(quantities))
        if k not in chosen and (text := _doubt(data, k, axis, times, places))
    }
    if not chosen:
        first = signals.time_spans(data, axis)[data.counted_samples().numpy(), 0].min()
        return Reading(data, axis, clock._replace(start=float(first)), 1, layout, [], notes, doubts)
    own = [next(signals.groups(data, index, axis))[1] for index in chosen]
    finest = min((clock_of(each).spacing for each in own if len(each) > 1), default=clock.spacing)
    samples, start = math.ceil(0.99 * clock.spacing / finest), max(float(each[0]) for each in own)
    held = [index for index in chosen if signals.is_held(data, index, axis)]
    data = retimed(data, axis, chosen, Clock(start, clock.spacing / samples), held)
    titles = [title_of(data, k) + " (held between samples)" * (k in held) for k in chosen]
    notes.append(
        f"Read {', '.join(titles)} as {'signals' if titles[1:] else 'a signal'} along {name}."
    )
    return Reading(data, axis, clock._replace(start=start), samples, layout, held, notes, doubts)


def title_of(data: Dataset, index: int) -> str:
    """Of a quantity of u."""
    quantities = data.schema.u
    return quantities[index].name or ("u" if len(quantities) == 1 else f"part {index} of u")


def _doubt(data: Dataset, index: int, axis: int, times: np.ndarray, places: int) -> str | None:
    """Why an input that was not read as a signal may be one."""
    (quantity, span), names = list(data.schema.spans("u"))[index], data.schema.columns("x")
    title, name = title_of(data, index), names[axis]
    remedy = (
        f"If it changes in time, give it its times, as in Quantity(name, sensors={{{name!r}: "
        "times}) or with --x of `mno convert`. If it does not, give it sensors in space, or make "
        "it a part of alpha"
    )
    for own, at in quantity.sensors.items():
        ends = np.array([at.min(), at.max()]) - times[[0, -1]]
        is_long = quantity.size > MAX_SCALARS and abs(ends).max() <= 0.1 * np.ptp(times)
        if is_long and places == 1 and not find_name(own, names):
            return f"{title} lies along {own}, which has the range of {name}. {remedy}"
    if quantity.sensors or quantity.moving or quantity.is_field is False:
        return None
    text = (
        f"{title} has {quantity.size} values without sensors, and there are {len(times)} of {name}"
    )
    if quantity.size >= FEWEST_SAMPLES and len(times) - quantity.size in (0, 1):
        return f"{text}. {remedy}"
    if (places > 1 and quantity.size % places == 0) or len(quantity.grid) > 1:
        return None
    rows = data.take(data.counted_samples()[:LOOKED_RECORDS]).columns("u")[:, span]
    is_function = any(each.is_field for each in pieces(Schema(u=quantity), "u", rows))
    return f"{text}. {remedy}" if is_function and quantity.size > MAX_SCALARS else None


def read_like(model: Rollout, data: Dataset, stride: int, time: str | int | None) -> Reading:
    """For a model that exists, with `stride` frames in each of its steps."""
    timing = model.timing
    if time is not None and signals.find_time(model.schema, time) != timing.axis:
        raise ValueError(f"this model steps along {model.time}, and not along {time}")
    clock = Clock(timing.origin + timing.lead * timing.interval, timing.interval / stride)
    layout = [(before, after) for before, after in model.layout]
    samples = timing.samples // stride
    return Reading(align(model, data), timing.axis, clock, samples, layout, timing.held, [], {})


def _time_axis(
    quantity: Quantity, times: int, places: int, name: str, is_alpha: bool
) -> int | None:
    """For an input without sensors: its axis that is time, -1 if it is flat, or None."""
    if quantity.sensors or quantity.moving or quantity.is_field is False:
        return None
    if name in quantity.axes:
        return list(quantity.axes).index(name)
    if quantity.size <= MAX_SCALARS or (places > 1 and quantity.size == places):
        return None
    counts = (times, times - 1) if times > MAX_SCALARS else (times,)
    has_times, has_places = (
        any(quantity.size % n == 0 for n in counts),
        places > 1 and quantity.size % places == 0,
    )
    if has_places and all(quantity.size // places % n for n in counts):
        return None
    if len(quantity.grid) > 1 or (has_times and quantity.size in counts):
        return next((k for k, size in enumerate(quantity.shape) if size in counts), None)
    if has_times and (times > MAX_SCALARS or has_places):
        return -1
    if quantity.size < times or is_alpha or times <= MAX_SCALARS:
        return None
    raise ValueError(
        f"{quantity.name or 'u'} has {quantity.size} values and there are "
        f"{times} of {name}, so it is not "
        "clear which of them change in time; give its parts with u_parts, "
        "or their sensors in a schema"
    )


def _unflattened(data: Dataset, index: int, times: int) -> tuple[Quantity, int]:
    """Several signals in one row: one after another, or time by time if that is smoother."""
    quantity, span = list(data.schema.spans("u"))[index]
    times -= quantity.size % times != 0
    rows, width = (
        data.take(data.counted_samples()[:64]).columns("u")[:, span].double(),
        quantity.size // times,
    )
    ways = rows.unflatten(1, (width, times)), rows.unflatten(1, (times, width)).mT
    rough = [
        float((each.diff().square().mean((0, 2)) / each.var((0, 2)).clamp(min=1e-300)).mean())
        for each in ways
    ]
    if max(rough) < 1.2 * min(rough):
        raise ValueError(
            f"{quantity.name or 'u'} holds {width} values for each of {times} "
            "times, in an order that is "
            f"not clear; give u_shape as ({width}, {times}) or ({times}, {width})"
        )
    is_first = rough[1] < rough[0]
    seams = (ways[0][:, 1:, 0] - ways[0][:, :-1, -1]).square().mean(0)
    if not is_first and (seams <= (rows.diff().square().mean() * 2 * rows.var()).sqrt()).all():
        raise ValueError(
            f"{quantity.name or 'u'} has {quantity.size} values that run on like one signal, and "
            f"there are {times} times; give it its own times as sensors, or if it is several "
            f"signals, give u_shape as ({width}, {times})"
        )
    return replace(
        quantity, shape=(times, width) if is_first else (width, times), axes=()
    ), 0 if is_first else 1


def find_places(data: Dataset, axis: int, samples: Tensor) -> Tensor:
    """(P, d - 1): the other coordinates of the points, in the order in which they first occur."""
    if data.x_dim == 1:
        return torch.zeros(1, 0, dtype=torch.float64)
    points = data.x if data.shared_points else data.take(samples[:1]).columns("x")
    points = np.delete(points[points.isfinite().all(1)].double().numpy(), axis, 1)
    return torch.from_numpy(points[np.sort(np.unique(points, axis=0, return_index=True)[1])])


def read_frames(data: Dataset, axis: int, clock: Clock, places: Tensor, samples: Tensor) -> Tensor:
    """(S, T, P, C) in physical units, and NaN where a value is not known."""
    name, channels = data.schema.columns("x")[axis], data.channels or 1
    count = clock.until(signals.time_spans(data, axis)[samples.numpy(), 1].max())
    if count * len(places) > MOST_EMPTY * data.points:
        raise ValueError(
            f"the points do not form whole frames along {name}: {count:,} even "
            f"times at {len(places):,} places "
            f"would be needed, and a sample has {data.points:,} points. Give "
            "every time the same places, "
            f"and let each record's {name} start at the same value"
        )
    assert data.y is not None
    frames = torch.empty(len(samples), count, len(places), channels, dtype=data.y.dtype)
    wanted, done = clock.times(count), 0
    for times, table in _tables(data, axis, places, samples):
        stencil = Stencil.of(times, wanted, 2, 6)
        values = stencil(table)
        slack = 10 * SAME_PLACE * clock.spacing
        beyond = (wanted < times[0] - slack) | (wanted > times[-1] + slack)
        values[:, beyond | (stencil.gaps > BRIDGED_GAP * clock.spacing)] = np.nan
        frames[done : (done := done + len(values))] = torch.from_numpy(values).unflatten(
            2, (-1, channels)
        )
    return frames


def _tables(
    data: Dataset, axis: int, places: Tensor, samples: Tensor
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rising times (n,) and outputs (B, n, P C), for consecutive samples that share their
    points."""
    from scipy.spatial import KDTree

    extent = np.ptp(places.numpy(), axis=0) + 1e-300
    tree, layout = KDTree(places.numpy() / extent) if places.numel() else None, None
    for chunk in data.chunks(samples, CHUNK_VALUES if data.shared_points else 1):
        assert chunk.y is not None
        y = torch.atleast_3d(chunk.y)
        y = (y if chunk.mask is None else y.where(chunk.mask[..., None], math.nan)).numpy()
        if layout is None or not data.shared_points:
            x = chunk.x.flatten(0, -2).double().numpy()
            used = np.isfinite(x).all(1) & (data.shared_points or ~np.isnan(y[0, :, 0]))
            place = np.zeros(len(x), int)
            if tree is not None:
                distance, place[used] = tree.query(np.delete(x[used], axis, 1) / extent)
                used[used] = distance <= 1e-6
            times, frame = np.unique(x[used, axis], return_inverse=True)
            layout = times, np.flatnonzero(used), frame * len(places) + place[used]
        times, points, cells = layout
        if not len(times):
            raise ValueError(
                "the records have different places, but a rollout needs the same ones in all"
            )
        table = np.full((len(y), len(times) * len(places), y.shape[2]), np.nan, y.dtype)
        table[:, cells] = y[:, points]
        yield times, table.reshape(len(y), len(times), -1)
