"""Fit a `Cloud`, with limits from rows that it is not fitted to."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mno_ext.data.split import ENOUGH
from mno_ext.models.support.cloud import Cloud
from mno_ext.models.support.ranges import UNBOUNDED
from mno_ext.training.support.tails import exponential_limit, independent

MAX_AXES, MAX_ROWS, ROW_AXES, FOLDS = 64, 512, 16, 32
# The standard deviation that is granted in every direction. With the usual limits, a function may
# then leave the training span by about 4% of its variation, as interpolation or rounding makes it.
FLOOR = 0.0125
# The share of fresh rows that each of the two limits is set to mark.
RISK = 5e-4
# The limits leave this much room beyond every training row, and `reach` is this long at least.
HEADROOM, LEAST_REACH = 1.15, 0.3


def fit_cloud(features: Tensor, snapped: Tensor, groups: np.ndarray) -> Cloud:
    """Rows (n, k) in a random order. Those of a group are left out together."""
    mean, count = features.mean(0), len(features)
    centred = features - mean
    is_wide = centred.shape[1] > count
    gram = centred @ centred.T if is_wide else centred.T @ centred
    squares, vectors = (each.flip(-1) for each in torch.linalg.eigh(gram))
    rank = int((squares > 1e-3 * count * FLOOR**2).sum())
    variances, vectors = squares[:rank] / count, vectors[:, :rank]
    axes = (vectors / squares[:rank].sqrt()).T @ centred if is_wide else vectors.T
    floor = max([FLOOR**2, *variances[MAX_AXES:].tolist()])
    cloud = Cloud(
        *(mean, axes[:MAX_AXES].float().contiguous(), variances[:MAX_AXES].clone(), floor, 1.0),
        *(torch.zeros(0, min(rank, ROW_AXES)), UNBOUNDED),
    )
    own = cloud.distance(features)
    if groups.max() + 1 < ENOUGH:  # too few to stand for others: only their span is supported
        return replace(cloud, limit=2 * max(math.sqrt(count), 2))

    # Leaving rows out of a ridge regression has a closed form in their leverages.
    scores = centred @ axes.T / (count * (variances + floor)).sqrt()
    scores = torch.cat([scores, scores.new_full((count, 1), count**-0.5)], 1)
    folds, distances = torch.from_numpy(groups % FOLDS), own.square()
    for fold in folds.unique():
        leverage = scores[folds == fold] @ scores[folds == fold].T
        rest = torch.eye(len(leverage), dtype=leverage.dtype) - leverage
        gain = torch.linalg.solve(rest, leverage @ leverage).diagonal()
        distances[folds == fold] += count * gain.clamp(min=0)

    places, same = cloud.place(snapped).float(), torch.from_numpy(groups)
    rows = places[:MAX_ROWS].clone()
    separations = torch.cdist(places, rows).masked_fill_(same[:, None] == same[:MAX_ROWS], math.inf)
    separations = separations.amin(1).double().nan_to_num(posinf=0)
    limit, reach = (
        float(exponential_limit(independent(each.numpy(), groups), RISK))
        for each in (distances.sqrt(), separations)
    )
    cloud = replace(cloud, limit=max(limit, 2), rows=rows, reach=max(reach, LEAST_REACH))
    return including(cloud, features, snapped)


def including(cloud: Cloud, features: Tensor, snapped: Tensor) -> Cloud:
    """With limits that are wide enough for these training rows."""
    limit = max(cloud.limit, HEADROOM * float(cloud.distance(features).max()))
    reach = max(cloud.reach, HEADROOM * float(cloud.separation(snapped).max()))
    return replace(cloud, limit=limit, reach=reach)
