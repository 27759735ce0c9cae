"""A dataset with only some of its times."""

import copy

import numpy as np
import torch

from mno_ext.data.dataset import Dataset
from mno_ext.data.formats.arrays import Array
from mno_ext.data.records.signals import time_spans
from mno_ext.data.stored import OnDisk


def between(data: Dataset, axis: int, spans: np.ndarray) -> Dataset:
    """With the points masked that lie outside each sample's span of time, (1 or S, 2)."""
    ends, view = torch.from_numpy(spans).expand(len(data), 2), copy.copy(data)
    numbers = np.arange(len(data)).reshape(data.sample_shape)

    def fetch(index: tuple[slice, ...]) -> np.ndarray:
        samples = torch.from_numpy(numbers[index[: numbers.ndim]].copy())
        flat = samples.flatten()
        times = (data.x if data.shared_points else data.read("x", flat))[..., axis]
        mask = (times > ends[flat, :1]) & (times <= ends[flat, 1:])
        mask = mask if data.mask is None else mask & data.read("mask", flat)
        return mask.unflatten(0, samples.shape).numpy()[..., index[-1]]

    array = Array((*data.sample_shape, data.points), np.dtype(bool), fetch)
    view.mask = (
        OnDisk("mask", array, torch.bool) if data.on_disk else torch.from_numpy(array.read())
    )
    return view


def tails(data: Dataset, axis: int, share: float) -> tuple[Dataset, Dataset]:
    """All but the last `share` of each record, and that share."""
    first, last = np.nan_to_num(time_spans(data, axis), posinf=0, neginf=0).T
    cut, far = last - share * (last - first), np.full(len(data), np.inf)
    return between(data, axis, np.stack([-far, cut], 1)), between(
        data, axis, np.stack([cut, far], 1)
    )
