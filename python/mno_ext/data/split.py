"""Choose the validation samples, so that no held-out task or input is seen in training."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from mno_ext.data.dataset import Dataset

# A tenth is held out, or a twentieth once that is enough to choose between weights.
SMALL_SHARE, LARGE_SHARE, ENOUGH_HELD_OUT = 0.05, 0.1, 10
# With fewer distinct tasks (or inputs) than this, each is needed for training, and the error on
# a held-out one would measure extrapolation.
ENOUGH = 8


@dataclass(frozen=True)
class OutOfFold:
    """Predictions for samples that a model was trained on, each made without that sample."""

    samples: Tensor  # (n,), rising
    y: Tensor  # (n, J, C), physical, in the model's order of channels, and zero where masked
    description: str
    folds: list["Split"]  # whose validation samples these are
    spread: Tensor | None = None  # (n, C): that of the model's kernel, also without the sample

    def rows(self, samples: Tensor) -> Tensor:
        return torch.searchsorted(self.samples, samples.contiguous())


@dataclass(frozen=True)
class Split:
    """Sample numbers for training and validation; `description` says what was held out and why.

    With `out_of_fold`, this is one fold, and the final model has seen its validation samples too.
    """

    train: Tensor
    validation: Tensor
    held_out: Literal["tasks", "inputs", "tasks and inputs"]
    description: str
    out_of_fold: OutOfFold | None = field(default=None, repr=False)
    tail: float | None = (
        None  # if both have all records: the share of each one's end that validates
    )


def split_data(data: Dataset, seed: int = 0) -> Split:
    """Hold out some of the tasks, and of the inputs if tasks share them or are too few.

    Tasks and inputs are told apart by value, so duplicates always fall on the same side.
    """
    generator = torch.Generator().manual_seed(seed)
    samples = data.counted_samples()
    tasks, inputs = data.task_ids()[samples], data.input_ids()[samples]
    task_count, input_count = len(tasks.unique()), len(inputs.unique())
    if task_count == input_count == 1:
        raise ValueError("training needs at least two different tasks or inputs, one to validate")

    if task_count < ENOUGH and input_count > task_count:
        held = torch.isin(inputs, _choose(inputs, _share(input_count), generator))
        why = "there is no alpha" if data.alpha is None else f"too few tasks: {task_count}"
        text = f"{_share(input_count)} held-out inputs of {input_count} ({why})"
        return Split(samples[~held], samples[held], "inputs", text)

    held = torch.isin(tasks, _choose(tasks, _share(task_count), generator))
    text = f"{_share(task_count)} held-out tasks of {task_count}"
    shared = held & torch.isin(inputs, inputs[~held])
    if data.u is None or not shared.any():
        return Split(samples[~held], samples[held], "tasks", text)

    hidden = torch.isin(inputs, _choose(inputs[shared], _share(input_count), generator))
    train, validation = ~held & ~hidden, held & (hidden | ~shared)
    if input_count < ENOUGH or train.sum() < len(samples) / 2:
        text += " (their inputs also occur in training: too few to hold out)"
        return Split(samples[~held], samples[held], "tasks", text)
    text += f", on {len(inputs[validation].unique())} held-out inputs (tasks share inputs)"
    return Split(samples[train], samples[validation], "tasks and inputs", text)


def _share(count: int) -> int:
    share = max(SMALL_SHARE * count, min(LARGE_SHARE * count, ENOUGH_HELD_OUT))
    return 1 if count < ENOUGH else max(2, round(share))


def _choose(ids: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Up to `count` distinct ids at random, avoiding any that covers much of the data."""
    distinct, sizes = ids.unique(return_counts=True)
    rank = torch.rand(len(distinct), generator=generator) + (sizes > len(ids) / 4)
    return distinct[rank.argsort(stable=True)[:count]]
