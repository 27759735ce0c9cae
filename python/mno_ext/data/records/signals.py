"""Which inputs are signals: those with a value at each time. The others hold for a whole record."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice

import numpy as np
import torch

from mno_ext.data.alignment import Alignment
from mno_ext.data.dataset import CHUNK_VALUES, Dataset
from mno_ext.schema import Quantity, Schema, find_name, is_time

# The signals of u by their numbers: the name of each one's time, and the axis that it runs along.
Chosen = Mapping[int, tuple[str, int]]
# The numbers of some samples, their rising times (n,), and their values (B, n, F) at those.
Group = tuple[np.ndarray, np.ndarray, np.ndarray]

# A signal is held if jumps from or to a repeated value make up this share of its squared changes.
HELD_SHARE, LOOKED_GROUPS = 0.6, 16


def find_time(schema: Schema, time: str | int) -> int:
    """The column of x that has this name or number."""
    names = schema.columns("x")
    if isinstance(time, str) and (name := find_name(time, names)):
        return names.index(name)
    if str(time).isdecimal() and int(time) < len(names):
        return int(time)
    if isinstance(time, str) and len(names) == 1 and not schema.is_named("x"):
        return 0
    raise ValueError(
        f"time must be the name or the number of a coordinate, got {time!r}; there "
        f"{'is' if len(names) == 1 else 'are'} {', '.join(names)}"
    )


def time_sensor(quantity: Quantity, schema: Schema, axis: int) -> tuple[str, int] | None:
    """The name of its sensors' time, and the axis of its shape along which that runs."""
    varying = {name: at for name, at in quantity.sensors.items() if at.size > 1}
    name = find_name(schema.columns("x")[axis], varying)
    if name is None and schema.size("x") == len(varying) == 1 and not schema.is_named("x"):
        name = next(iter(varying))
    if name is None:
        others = [each for k, each in enumerate(schema.columns("x")) if k != axis]
        name = next((k for k in varying if is_time(k) and not find_name(k, others)), None)
    if name is None or max(varying[name].shape) < varying[name].size:
        return None
    return name, int(np.argmax(varying[name].shape))


def at_times(quantity: Quantity, name: str, along: int, times: np.ndarray) -> Quantity:
    """The same signal at other times."""
    shape, own = list(quantity.shape), [1] * len(quantity.shape)
    shape[along] = own[along] = len(times)
    sensors = {**quantity.sensors, name: times.reshape(own)}
    return replace(quantity, shape=shape, sensors=sensors, transfer={}, moving=False, entries=())


def widths(quantity: Quantity, along: int) -> tuple[int, int]:
    """How many entries its axes before and after time have."""
    return math.prod(quantity.shape[:along]), math.prod(quantity.shape[along + 1 :])


def output_times(data: Dataset, axis: int) -> np.ndarray | None:
    """The distinct times of shared points, in the order in which they first occur."""
    if not data.shared_points:
        return None
    times = data.x[:, axis].double().numpy()
    times = times[np.isfinite(times)]
    return times[np.sort(np.unique(times, return_index=True)[1])]


def at_outputs(quantity: Quantity, along: int, data: Dataset, axis: int) -> Quantity:
    """A signal without sensors, taken to be at the times of the outputs. It may lack the last."""
    count, times = quantity.shape[along], output_times(data, axis)
    timed = at_times(
        quantity,
        data.schema.columns("x")[axis],
        along,
        np.arange(count) if times is None else times[:count],
    )
    return replace(timed, moving=times is None)


def groups(data: Dataset, index: int, axis: int) -> Iterator[Group]:
    """The signal `data.schema.u[index]` as it was recorded, with its times in the unit of x."""
    (quantity, span), schema = list(data.schema.spans("u"))[index], data.schema
    name, along = time_sensor(quantity, schema, axis) or ("", 0)
    units = [quantity.sensor_units.get(name), schema.units("x")[axis]]
    own_unit, unit_of_x = (Schema(x=Quantity(name, unit)) for unit in units)
    convert = Alignment(own_unit, unit_of_x, roles=["x"])

    def ordered(samples: np.ndarray, times: np.ndarray, values: np.ndarray) -> Group:
        times, order = np.unique(convert("x", times[:, None])[:, 0], return_index=True)
        return samples, times, values[:, order].astype(float)

    if data.runs is None and name in quantity.transfer.get("axes", ()):
        first, last = time_spans(data, axis)[data.counted_samples().numpy()].T
        if np.ptp(first) > np.median(last - first) / 2:
            raise ValueError(
                f"the records start at different times, and {quantity} is only known at sensors "
                "that are common to all; use the data as `mno convert` wrote it, which has each "
                "record's own samples"
            )
    before, after = widths(quantity, along)
    for samples in data.counted_samples().split(max(1, CHUNK_VALUES // data.sample_values)):
        values = data.read("u", data.rows_of("u", samples))[:, span]
        rows = values.reshape(len(samples), before, -1, after).transpose(1, 2).flatten(2).numpy()
        if quantity.moving:
            x = data.read("x", samples)[..., axis].double().numpy()
            counted = np.isfinite(x) if data.mask is None else data.read("mask", samples).numpy()
            for k, known in enumerate(counted):
                known = known[: rows.shape[1]]
                yield ordered(
                    samples[k, None].numpy(), x[k, : len(known)][known], rows[k, None, known]
                )
        elif data.runs is not None and list(quantity.transfer.get("axes", ())) == [name]:
            for sample in samples.tolist():
                own = data.runs[sample].inputs["u", str(quantity)]
                yield ordered(np.array([sample]), own.at[name], own.values.T[None])
        else:
            yield ordered(samples.numpy(), quantity.sensors[name].ravel(), rows)


def is_held(data: Dataset, index: int, axis: int) -> bool:
    """Whether the signal keeps each value until the next, as steps and switches do."""
    sums = np.zeros((2, 1))
    for _, _, values in islice(groups(data, index, axis), LOOKED_GROUPS):
        squares = np.square(np.diff(values, axis=1))
        inner, is_jump = squares[:, 1:-1], (squares[:, :-2] == 0) | (squares[:, 2:] == 0)
        sums = sums + np.stack([(inner * is_jump).sum((0, 1)), inner.sum((0, 1))])
    return bool(sums.any() and (sums[0] >= HELD_SHARE * sums[1]).all())


def time_spans(data: Dataset, axis: int) -> np.ndarray:
    """(S, 2): the first and the last time that count in each sample."""
    if data.shared_points and data.mask is None:
        return np.tile(torch.stack(data.x[:, axis].double().aminmax()).numpy(), (len(data), 1))
    found = []
    for samples in torch.arange(len(data)).split(max(1, CHUNK_VALUES // data.sample_values)):
        times = (data.x if data.shared_points else data.read("x", samples))[..., axis].double()
        counted = times.isfinite() if data.mask is None else data.read("mask", samples)
        ends = times.where(counted, math.inf).amin(-1), times.where(counted, -math.inf).amax(-1)
        found.append(torch.stack(ends, 1))
    return torch.cat(found).numpy()
