"""Bring records of any length, start and sampling rate onto one clock."""

import copy
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch

from mno_ext.data.dataset import Dataset
from mno_ext.data.descriptions import sizes_of
from mno_ext.data.formats.arrays import MAX_BYTES
from mno_ext.data.interpolation import SAME_PLACE
from mno_ext.data.records import signals
from mno_ext.data.records.clock import Clock, resampled
from mno_ext.data.records.signals import Chosen
from mno_ext.data.run_names import run_names
from mno_ext.schema import Quantity, Schema, find_name


def with_inputs(data: Dataset, quantities: list[Quantity]) -> Dataset:
    """The same arrays under another description of u."""
    data = copy.copy(data)
    data.schema = data.schema.having("u", quantities)
    data.u_shape, data.u_parts = map(sizes_of(data.schema).get, ("u_shape", "u_parts"))
    return data


def retimed(
    data: Dataset, axis: int, chosen: Chosen, clock: Clock, held: Collection[int]
) -> Dataset:
    """With the `chosen` signals of u at the clock's times, by the name and the axis of their time.

    A record starts when all its signals have, and x is moved along with it. A shorter record holds
    its last values. The `held` signals keep each value until their next.
    """
    read = {index: list(signals.groups(data, index, axis)) for index in chosen}
    starts, ends = np.full(len(data), -np.inf), np.full(len(data), np.inf)
    for samples, times, _ in (group for each in read.values() for group in each):
        starts[samples] = np.maximum(starts[samples], times[0])
        ends[samples] = np.minimum(ends[samples], times[-1])
    counted = np.isfinite(starts)
    _check_cover(data, axis, starts, ends, clock)
    shifts = np.where(counted, starts, starts[counted][0]) - clock.start
    count = max(2, clock.until((ends - shifts)[counted].max()))
    quantities = list(data.schema.u)
    for index, (name, along) in chosen.items():
        quantities[index] = signals.at_times(quantities[index], name, along, clock.times(count))
        units = dict(quantities[index].sensor_units)
        units.pop(name, None)
        quantities[index] = replace(quantities[index], sensor_units=units)
    if 8 * len(data) * sum(each.size for each in quantities) > MAX_BYTES:
        raise ValueError(
            f"{len(data):,} records of {count:,} samples, {clock.spacing:g} apart, pass the limit "
            f"of {MAX_BYTES >> 30} GiB; check the unit of time, or give them in parts"
        )
    pieces, unresolved = [], np.zeros(len(data), bool)
    everything = torch.arange(len(data))
    for index, (_, span) in enumerate(data.schema.spans("u")):
        if index not in chosen:
            rows = torch.cat([rows[:, span] for _, rows in data.row_blocks("u")])
            pieces.append(rows[data.rows_of("u", everything)].double())
            continue
        before, after = signals.widths(quantities[index], chosen[index][1])
        values = np.zeros((len(data), count, before * after))
        for samples, times, given in read[index]:
            own = Clock(starts[samples[0]], clock.spacing)
            values[samples], lost = resampled(times, given, own, count, index in held)
            unresolved[samples] |= lost
        pieces.append(
            torch.from_numpy(values).unflatten(2, (before, after)).transpose(1, 2).flatten(1)
        )
    result = with_inputs(data, quantities)
    result.u, result._stored_ids = torch.cat(pieces, 1).unflatten(0, data.sample_shape), {}
    result.unresolved = torch.from_numpy(unresolved) | (
        False if data.unresolved is None else data.unresolved
    )
    if (abs(shifts) > 1e-9 * clock.spacing).any():
        x = data.x if data.shared_points else data.read("x", everything)
        moves = torch.from_numpy(shifts)[:, None, None] * torch.eye(data.x_dim)[axis]
        is_shared = data.shared_points and np.ptp(shifts) == 0
        result.x = x - moves[0] if is_shared else (x - moves).unflatten(0, data.sample_shape)
    return result


def _check_cover(
    data: Dataset, axis: int, starts: np.ndarray, ends: np.ndarray, clock: Clock
) -> None:
    """An input that is held during each step may lack its last sample."""
    first, last = signals.time_spans(data, axis).T
    slack = SAME_PLACE * clock.spacing + 1e-6 * (ends - starts)
    outside = np.isfinite(starts) & (
        (first < starts - slack) | (last > ends + clock.spacing + slack)
    )
    if outside.any():
        k, name = int(outside.argmax()), data.schema.columns("x")[axis]
        raise ValueError(
            f"in {run_names(data.schema, data.sample_shape, [k])} the signals of u run from {name} "
            f"= {starts[k]:.10g} to {ends[k]:.10g}, but the points lie from {first[k]:.10g} to "
            f"{last[k]:.10g}; a rollout needs its inputs for all that time"
        )


def timed_like(
    data: Dataset, schema: Schema, axis: int, wanted: Chosen, clock: Clock, held: Collection[int]
) -> tuple[Dataset, int | None]:
    """`data` with the `wanted` signals of a schema on its clock, and their number of samples."""
    if data.u is None or not wanted:
        return data, None
    data = data.aligned_to(replace(schema, alpha=data.schema.alpha, u=data.schema.u))
    given, chosen = _parts(data, schema, wanted), {}
    names = [str(each) for each in given]
    for index, (name, along) in wanted.items():
        own = find_name(str(schema.u[index]), names) if schema.is_named("u") else None
        if own is None and (
            len(given) != len(schema.u) or (schema.is_named("u") and given[0].name and given[1:])
        ):
            return data, None  # the alignment says what is missing
        place = index if own is None else names.index(own)
        if signals.time_sensor(given[place], data.schema, axis) is None:
            given[place] = _placed(given[place], schema.u[index], name, along, data, axis, clock)
        chosen[place] = signals.time_sensor(given[place], data.schema, axis) or (name, along)
    data = with_inputs(data, given)
    counts = {given[k].shape[along] for k, (_, along) in chosen.items()}
    if len(counts) == 1 and all(
        _is_on(given[k], name, clock, data, axis) for k, (name, _) in chosen.items()
    ):
        spans = np.full((2, len(data)), clock.times(count := counts.pop())[[0, -1], None])
        _check_cover(data, axis, spans[0], spans[1], clock)
        return data, count
    places = [place for place, index in zip(chosen, wanted, strict=True) if index in held]
    data = retimed(data, axis, chosen, clock, places)
    place, (_, along) = next(iter(chosen.items()))
    return data, data.schema.u[place].shape[along]


def _is_on(quantity: Quantity, name: str, clock: Clock, data: Dataset, axis: int) -> bool:
    times, unit = quantity.sensors[name].ravel(), quantity.sensor_units.get(name)
    is_plain = not (quantity.moving or quantity.transfer) and unit in (
        None,
        data.schema.units("x")[axis],
    )
    return is_plain and abs(times - clock.times(len(times))).max() <= SAME_PLACE / 2 * clock.spacing


def _parts(data: Dataset, schema: Schema, wanted: Chosen) -> list[Quantity]:
    """Those of the data's u. Plain columns are shared out as the model's are."""
    given = list(data.schema.u)
    if len(given) > 1 or len(schema.u) == 1 or given[0].sensors:
        return given
    rates = {k: schema.u[k].size // schema.u[k].shape[along] for k, (_, along) in wanted.items()}
    fixed = sum(each.size for k, each in enumerate(schema.u) if k not in wanted)
    count, left = divmod(given[0].size - fixed, sum(rates.values()))
    if left or count < 1:
        return given
    return [
        Quantity(shape=rates[k] * count if k in rates else q.size) for k, q in enumerate(schema.u)
    ]


def _placed(
    given: Quantity, wanted: Quantity, name: str, along: int, data: Dataset, axis: int, clock: Clock
) -> Quantity:
    """A signal without times is at those of the outputs, or else on the model's clock."""
    count, left = divmod(given.size, wanted.size // wanted.shape[along])
    times = signals.output_times(data, axis)
    outputs = (data.points if data.x_dim == 1 else 0) if times is None else len(times)
    placed = replace(
        signals.at_times(wanted, name, along, clock.times(max(1, count))),
        name=given.name,
        unit=given.unit,
    )
    if not left and count > 1 and outputs - count in (0, 1):
        sensors = {k: at for k, at in placed.sensors.items() if k != name}
        return signals.at_outputs(replace(placed, sensors=sensors), along, data, axis)
    reached = clock.until(signals.time_spans(data, axis)[:, 1].max())
    if left or count not in (wanted.shape[along], reached):
        raise ValueError(
            f"{given.name or 'u'} has {given.size} values, but not their times, and they match "
            f"neither the {outputs} times of x nor the model's sampling; "
            "give it its sensors, as in "
            "Quantity(name, sensors={'t': times}), or with --x of `mno convert`"
        )
    return placed
