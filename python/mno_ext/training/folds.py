"""Folds for cross-validation, which keep whole tasks or inputs together as a split does."""

import torch
from torch import Tensor

from mno_ext.data import Dataset, Split, split_data

FOLDS = 5


def units_of(data: Dataset, split: Split) -> Tensor:
    """(S,) integers, equal for the samples that are held out together."""
    return data.input_ids() if split.held_out == "inputs" else data.task_ids()


def make_folds(data: Dataset, seed: int) -> list[Split]:
    """Up to `FOLDS`, with no validation sample in two. The first holds that of `split_data`."""
    base, samples = split_data(data, seed), data.counted_samples()
    generator = torch.Generator().manual_seed(seed)

    def dealt(ids: Tensor) -> Tensor:
        distinct, index = ids[samples].unique(return_inverse=True)
        rank = torch.rand(len(distinct), generator=generator)
        rank -= torch.isin(distinct, ids[base.validation]).float()
        place = rank.argsort(stable=True).argsort()
        return (place * min(FOLDS, len(distinct)) // len(distinct))[index]

    units, inputs = units_of(data, base), data.input_ids()[samples]
    numbers, others = dealt(units), dealt(data.input_ids())
    name, folds = base.held_out.partition(" ")[0], []
    for fold in range(int(numbers.max()) + 1):
        train, validation = numbers != fold, numbers == fold
        if base.held_out == "tasks and inputs":
            train &= others != fold
            validation &= ~torch.isin(inputs, inputs[train])
        if train.any() and validation.any():
            count, total = (len(units[each].unique()) for each in (samples[validation], samples))
            text = f"{count} held-out {name} of {total}"
            text += ", on held-out inputs" * (base.held_out == "tasks and inputs")
            folds.append(Split(samples[train], samples[validation], base.held_out, text))
    return folds or [base]
