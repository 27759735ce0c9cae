"""A quick guess at how well a kernel would do on data that is too large to just try it."""

import math
from functools import partial

import torch

from mno_ext.data import Dataset, Split
from mno_ext.data.subsets import random_part
from mno_ext.models.kernel.model import features
from mno_ext.training.folds import units_of
from mno_ext.training.kernel.building import follows, likeliest_scale, quick_errors
from mno_ext.training.kernel.features import choose_features, standardized_inputs
from mno_ext.training.kernel.outputs import Channel, possible_scales
from mno_ext.training.kernel.runs import on_one_mesh, without_copies
from mno_ext.training.scaling import fit_scaling

SAMPLES, FEWEST_SAMPLES, VALUES = 256, 64, 1 << 21
POINTS, CHANNELS = 96, 8


def forecast(data: Dataset, split: Split, runs: int) -> float:
    """The error with so many runs, relative to the variation of y, from the trend over fewer."""
    count = max(FEWEST_SAMPLES, min(SAMPLES, VALUES // data.sample_values))
    samples = without_copies(data, random_part(split.train, count))
    rows, scaling = data.take(samples), fit_scaling(data, samples)
    reading, axes, groups = choose_features(data.schema, scaling, rows)
    z = features(standardized_inputs(scaling, rows), reading, axes)
    blocks = units_of(data, split)[samples]
    y = on_one_mesh(rows, scaling.x, POINTS, partial(follows, z, groups, blocks)).y
    y = y[:, random_part(torch.arange(y.shape[1]), POINTS)]
    parts = []
    for index in random_part(torch.arange(y.shape[2]), CHANNELS):
        scale = likeliest_scale(own := y[..., index], possible_scales(own, "auto", ""))
        parts.append(Channel.of(own, scale, POINTS).coefficients)
    values = torch.cat(parts, 1)
    variation = float((values - values.mean(0)).norm(dim=1).mean()) or 1.0
    half = random_part(torch.arange(len(z)), len(z) // 2)
    errors = [
        float(quick_errors(z[each], values[each], groups, blocks[each]).norm(dim=1).mean()) + 1e-30
        for each in (half, slice(None))
    ]
    slope = min(3.0, max(0.0, math.log2(errors[0] / errors[1])))
    return errors[1] / variation * min(1.0, len(z) / runs) ** slope
