"""Bounded looks at data that may be larger than memory."""

import copy

import numpy as np
import torch
from torch import Tensor

from mno_ext.data.dataset import Dataset

# Values that scaling, validation and the like each look at, but at least this many samples.
SUBSET_VALUES, SUBSET_SAMPLES = 1 << 24, 8


def bounded_part(data: Dataset, samples: Tensor) -> Tensor:
    """`samples`, or if they are on disk and large, a fixed random part of them."""
    count = max(SUBSET_SAMPLES, SUBSET_VALUES // data.sample_values)
    return random_part(samples, count) if data.on_disk else samples


def random_part(samples: Tensor, count: int) -> Tensor:
    """At most `count`, in their order and always the same. A stride could alias with a grid."""
    if len(samples) <= count:
        return samples
    return samples[np.sort(np.random.default_rng(0).choice(len(samples), count, replace=False))]


def inputs_only(data: Dataset) -> Dataset:
    """A view for reading alpha and u without the far larger arrays of points."""
    view = copy.copy(data)
    view.x, view.y, view.mask = torch.zeros(1, data.x_dim), None, None
    return view
