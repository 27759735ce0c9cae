"""The records that a fit holds in memory, and which of their frames train and which validate."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from mno_ext.data import Dataset, Split, split_data
from mno_ext.data.split import ENOUGH
from mno_ext.data.subsets import random_part
from mno_ext.models.kernel.mesh import nearest
from mno_ext.models.rollout.model import Rollout, padded, split_inputs
from mno_ext.models.rollout.tables import Code, Start
from mno_ext.training.rollout.records import Reading, find_places, read_frames
from mno_ext.training.rollout.windows import Coded

TAIL = 0.15  # of each record, which validates if there are few
VALIDATED_RECORDS = 256
ENCODED_VALUES = 1 << 20  # at a time


def split_records(data: Dataset, seed: int) -> Split:
    """By records, as for any model. If they are few, each is needed, and its end validates."""
    samples = data.counted_samples()
    if max(len(ids[samples].unique()) for ids in (data.task_ids(), data.input_ids())) >= ENOUGH:
        return split_data(data, seed)
    which = f"each of the {len(samples)} records" if len(samples) > 1 else "the record"
    text = f"the last {100 * TAIL:g}% of {which}"
    return Split(samples, samples, "inputs", text, tail=TAIL)


class Held(NamedTuple):
    reading: Reading
    places: Tensor  # (P, d - 1)
    is_used: Tensor  # (P,): those at which any output is known
    fixed: Tensor  # (S, n), physical
    signals: Tensor  # (S, N, F)
    frames: Tensor  # (S, T, P, C), from the first time that has one
    missing: int  # the times before that
    known: Tensor  # (S, T): the whole frames
    trains: Tensor  # (S, T)
    validates: Tensor

    @staticmethod
    def allowed(frames: Tensor, first: int) -> Tensor:
        """`trains` or `validates`, for states with so many more at the start."""
        return torch.cat([frames[:, :1].expand(-1, first), frames], 1)


def hold(reading: Reading, split: Split, values: int) -> Held:
    """A random part of the training records, if they have more than so many `values`."""
    data, name = reading.data, reading.data.schema.columns("x")[reading.axis]
    count = max(2 * ENOUGH, values // data.sample_values)
    train = random_part(split.train, count)
    samples = torch.cat(
        [train, random_part(split.validation, min(VALIDATED_RECORDS, max(ENOUGH, count // 8)))]
    ).unique()
    places = find_places(data, reading.axis, samples)
    frames = read_frames(data, reading.axis, reading.clock, places, samples)
    is_known = ~frames.sum(3).isnan()
    is_used = is_known.flatten(0, 1).any(0)
    known = is_known[:, :, is_used].all(2)
    missing = int(known.any(0).int().argmax())
    frames, known = frames[:, missing:], known[:, missing:]
    trains = torch.isin(samples, train)[:, None].expand_as(known)
    validates = ~trains
    if split.tail is not None:
        last = (known * torch.arange(known.shape[1])).amax(1, keepdim=True)
        validates = torch.arange(known.shape[1]) > (1 - split.tail) * last
        trains = ~validates
    pairs = known[:, 1:] & known[:, :-1]
    if not ((pairs & trains[:, 1:]).any() and (pairs & validates[:, 1:]).any()):
        raise ValueError(
            "a step is learned and validated on two whole frames in a row, "
            f"{reading.clock.spacing:g} apart "
            f"along {name}, and the records have too few; a frame with a masked or "
            "missing point does not count"
        )
    if missing > 1:
        raise ValueError(
            f"the records start at {name} = {reading.clock.start:g}, but their first "
            f"whole frame is {missing} steps "
            "later; cut the inputs to the times of the outputs"
        )
    alpha, u = (
        None
        if getattr(data, role) is None
        else data.read(role, data.rows_of(role, samples)).double()
        for role in ("alpha", "u")
    )
    rate = sum(before * after for before, after in reading.layout)
    length = (
        (data.u_dim or 0) - sum(before for before, after in reading.layout if not after)
    ) // max(1, rate)
    fixed, signals = split_inputs(alpha, u, reading.layout, length)
    return Held(reading, places, is_used, fixed, signals, frames, missing, known, trains, validates)


def coded_for(model: Rollout, held: Held, stride: int) -> Coded:
    """For a model that has its codes already."""
    model, order = model.cpu(), torch.zeros(1, dtype=torch.long)
    if model.space:
        places = (held.places - model.places.shift) / model.places.scale
        order = nearest(places[None], model.places.points[None], 1).flatten()
        if (places[order] - model.places.points).abs().max() > 1e-5 or not held.is_used[
            order
        ].all():
            raise ValueError(
                "a rollout is adapted on whole frames at the places that it was trained on"
            )
    if held.missing:
        raise ValueError(
            f"the records must start at {model.time} = "
            f"{held.reading.clock.start:g}, as the model's do"
        )
    codes = model.fixed, model.signals, model.state, model.start
    return encoded(held, *codes, order, lead=model.timing.lead, stride=stride)


def encoded(
    held: Held,
    fixed: Code,
    signals: Code,
    state: Code,
    start: Start,
    order: Tensor,
    *,
    lead: int,
    stride: int,
    states: Tensor | None = None,
) -> Coded:
    """`order` picks the state's places. `states` spares their encoding, if it was done before."""
    if states is None:
        pieces = held.frames.flatten(0, 1).split(
            max(1, ENCODED_VALUES // held.frames[0, 0].numel())
        )
        found = [
            state.encode(each[:, order].flatten(1).double()).float().nan_to_num_()
            for each in pieces
        ]
        states = torch.cat(found).unflatten(0, held.known.shape)
    known = held.known
    if lead:
        first = state.encode(start(padded(held.fixed))).float()
        states = torch.cat([first[:, None].expand(-1, stride, -1), states], 1)
        known = nn.functional.pad(known, (stride, 0), value=True)
    inputs = fixed.encode(held.fixed[:, start.kept]).float(), signals.encode(held.signals).float()
    return Coded(*inputs, states, known, stride)
