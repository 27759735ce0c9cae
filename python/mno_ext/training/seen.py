"""Recognises tasks and samples by value, so that those that chose the weights judge nothing."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.subsets import inputs_only, random_part
from mno_ext.models import Seen, Surrogate
from mno_ext.models.wrapper import with_members
from mno_ext.schema import INPUTS
from mno_ext.training.signatures import matches, signatures, stored

# A model remembers this many tasks and this many samples at most, at 12 bytes each.
MAX_SEEN = 1 << 18
# For version 1 keys: a column whose mean is this many times its spread had the mean subtracted.
LARGE_OFFSET = 1e3

# Some samples of a dataset.
Source = tuple[Dataset, Tensor]


class Recognised(NamedTuple):
    """(S,) booleans."""

    samples: Tensor  # the same task with the same input
    units: Tensor  # the same task, or with no alpha the same input


def unit_of(model: Surrogate) -> str:
    """The array whose rows must be new in calibration."""
    return "u" if model.alpha_dim is None else "alpha"


def _roles(model: Surrogate) -> list[str]:
    return [role for role in INPUTS if getattr(model, f"{role}_dim") is not None]


def _usual(precisions: Tensor) -> float:
    """Not the coarsest, because any row may look rounded by chance."""
    return float(np.quantile(precisions.numpy(), 0.75, method="lower"))


def outside(model: Surrogate, data: Dataset, held: Sequence[tuple[str, Source]]) -> Tensor:
    """The samples of `data` that share no named array's row with the `held` samples."""
    samples = torch.arange(len(data))
    for name, source in held:
        theirs, ours = signatures(model, name, *source), signatures(model, name, data, samples)
        slack = ours.slack(_usual(theirs.precision))
        samples = samples[~matches(_distinct(stored(theirs.sums)), ours.sums, slack)]
        if not len(samples):
            raise ValueError(
                f"the data of a Physics has only rows of {name} that are held out from training; "
                "give it more, or others"
            )
    return samples


def _distinct(keys: Tensor) -> Tensor:
    rows = np.unique(keys.contiguous().numpy().view("V12"))
    return torch.from_numpy(rows.view(np.int32).reshape(-1, 3))


def remember(model: Surrogate, sources: Sequence[Source], new_tasks: bool = True) -> None:
    """Add these samples to `model.seen`. `new_tasks` says whether it is meant for other tasks."""
    old, roles = model.seen or Seen(new_tasks=False), _roles(model)
    units, pairs, precisions = [old.units], [old.pairs], [[each] for each in old.precision]
    is_partial = old.is_partial
    for data, samples in sources:
        is_partial |= len(samples) > 4 * MAX_SEEN
        found = [
            signatures(model, role, data, random_part(samples, 4 * MAX_SEEN)) for role in roles
        ]
        units.append(stored(found[0].sums))
        if len(found) == 2:
            pairs.append(stored(found[0].sums + found[1].sums))
        for known, each in zip(precisions, found, strict=False):
            known.append(_usual(each.precision))
    keys = [_distinct(torch.cat(each)) for each in (units, pairs)]
    kept = [each[random_part(torch.arange(len(each)), MAX_SEEN)] for each in keys]
    model.seen = Seen(
        keys=old.keys,
        units=kept[0],
        pairs=kept[1],
        precision=[max(each) for each in precisions],
        new_tasks=old.new_tasks or new_tasks,
        is_partial=is_partial or max(map(len, keys)) > MAX_SEEN,
    )


def recognise(model: Surrogate, data: Dataset, samples: Tensor, pairs: bool = True) -> Recognised:
    """Which of these samples the model, or any member of it, has seen."""
    whole, units = torch.zeros(2, len(samples), dtype=torch.bool)
    for each in with_members(model):  # a key depends on the scaling, and each member has its own
        if (seen := each.seen) is None:
            continue
        first = signatures(each, unit_of(each), data, samples)
        slack = first.slack(seen.precision[0])
        known = matches(seen.units, first.sums, slack)
        if len(seen.keys):
            known |= torch.isin(_version_1_keys(each, data, samples), seen.keys)
        units |= known
        if len(_roles(each)) == 1:
            whole |= known
        elif pairs and (asked := known | seen.is_partial).any():
            second = signatures(each, "u", data, samples[asked])
            slack = slack[asked] + second.slack(seen.precision[1])
            whole[asked] |= matches(seen.pairs, first.sums[asked] + second.sums, slack)
    return Recognised(whole, units | whole)


def _version_1_keys(model: Surrogate, data: Dataset, samples: Tensor) -> Tensor:
    """A 48-bit digest of each sample's task, the same for a float32 copy of the data."""
    name, offset = unit_of(model), torch.zeros(1, dtype=torch.float64)
    if model.scaling is not None:
        shift, scale = getattr(model.scaling, name).table[:2].cpu()
        offset = shift.where(shift.abs() > LARGE_OFFSET * scale, 0)
    keys = []
    for chunk in inputs_only(data).chunks(samples):
        rows = (chunk.columns(name) - offset).float() + 0.0  # adding zero turns -0.0 into 0.0
        digests = (hashlib.sha256(row.tobytes()).digest() for row in rows.numpy().astype("<f4"))
        keys += [int.from_bytes(digest[:6], "little") for digest in digests]
    return torch.tensor(keys, dtype=torch.float64)


def refuse_seen(model: Surrogate, data: Dataset, samples: Tensor) -> None:
    if recognise(model, data, samples, pairs=False).units.any():
        units = "tasks" if unit_of(model) == "alpha" else "inputs"
        raise ValueError(
            f"some of these {units} were used to train or validate the model, which would make "
            f"the bands too narrow; calibrate on new {units}"
        )
