"""Recognises tasks and inputs by value, so that held-out ones stay out of training."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.subsets import bounded_part, inputs_only, random_part
from mno_ext.models import Seen, Surrogate
from mno_ext.models.wrapper import with_members

# A model remembers this many at most, which adds 64 kB to its file.
MAX_SEEN = 1 << 13
# float32 cannot tell a column's values apart if their mean is this many times their spread.
LARGE_OFFSET = 1e3

# Some samples of a dataset.
Source = tuple[Dataset, Tensor]


def unit_of(model: Surrogate) -> str:
    """The array whose rows must be new in calibration."""
    return "u" if model.alpha_dim is None else "alpha"


def row_keys(model: Surrogate, name: str, data: Dataset, samples: Tensor) -> Tensor:
    """A 48-bit digest of each sample's alpha or u, the same for a float32 copy of the data."""
    offset = torch.zeros(1, dtype=torch.float64)
    if model.scaling is not None:
        shift, scale = getattr(model.scaling, name).table[:2].cpu()
        offset = shift.where(shift.abs() > LARGE_OFFSET * scale, 0)
    view, keys = inputs_only(data), []
    for chunk in view.chunks(samples):
        rows = (chunk.columns(name) - offset).float() + 0.0  # adding zero turns -0.0 into 0.0
        digests = (hashlib.sha256(row.tobytes()).digest() for row in rows.numpy().astype("<f4"))
        keys += [int.from_bytes(digest[:6], "little") for digest in digests]
    return torch.tensor(keys, dtype=torch.float64)


def _distinct(name: str, data: Dataset, samples: Tensor) -> tuple[Tensor, Tensor]:
    """The first sample with each distinct row, and each sample's place among those."""
    ids = data.task_ids() if name == "alpha" else data.input_ids()
    distinct, places = ids[samples].unique(return_inverse=True)
    return distinct.scatter_reduce(0, places, samples, "amin", include_self=False), places


def _has_key(model: Surrogate, name: str, source: Source, keys: Tensor) -> Tensor:
    firsts, places = _distinct(name, *source)
    return torch.isin(row_keys(model, name, source[0], firsts), keys)[places]


def outside(model: Surrogate, data: Dataset, held: Sequence[tuple[str, Source]]) -> Tensor:
    """The samples of `data` that share no named array's row with the `held` samples."""
    samples = torch.arange(len(data))
    for name, (other, theirs) in held:
        keys = row_keys(model, name, other, _distinct(name, other, theirs)[0])
        samples = samples[~_has_key(model, name, (data, samples), keys)]
        if not len(samples):
            raise ValueError(
                f"the data of a Physics has only rows of {name} that are held out from training; "
                "give it more, or others"
            )
    return samples


def remember(model: Surrogate, sources: Sequence[Source]) -> None:
    """Add these samples to `model.seen`, or a random part of them if they are many."""
    name, keys = unit_of(model), [] if model.seen is None else [model.seen.keys]
    for data, samples in sources:
        some = random_part(_distinct(name, data, samples)[0], MAX_SEEN)
        keys.append(row_keys(model, name, data, bounded_part(inputs_only(data), some)))
    model.seen = Seen(torch.cat(keys).unique()[:MAX_SEEN].clone())


def refuse_seen(model: Surrogate, data: Dataset, samples: Tensor) -> None:
    name = unit_of(model)
    if any(  # a key depends on the scaling, and each member has its own
        each.seen is not None and _has_key(each, name, (data, samples), each.seen.keys).any()
        for each in with_members(model)
    ):
        units = "tasks" if name == "alpha" else "inputs"
        raise ValueError(
            f"some of these {units} were used to train or validate the model, which would make "
            f"the bands too narrow; calibrate on new {units}"
        )
