"""Fit the widths of bands to held-out errors."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from mno_ext.data import Dataset, Samples
from mno_ext.data.split import OutOfFold
from mno_ext.data.subsets import inputs_only, random_part
from mno_ext.models import Surrogate, widths
from mno_ext.models.datasets import call, evaluating, held_out_chunks
from mno_ext.models.mean import kernels_in
from mno_ext.models.records import CUES, Widths

KEPT_SAMPLES, KEPT_VALUES, PROFILE_POINTS, FIXED_POINTS = 256, 1 << 18, 2048, 64
POINTS, VALUES = 512, 1 << 17  # of the errors that are used
PARTS = 10  # each part of the tasks is scored with widths from the others
FLOOR = 0.1  # under a cue or an error, relative to its mean, so that a zero is no outlier
READINGS = 24  # errors that a point of the profile averages, at the least
# The powers are drawn toward their usual values as firmly as this many tasks would draw them.
FIRMNESS = 0.7
# However the errors lie, a width grows with this power of the distance from the data.
LEAST_GROWTH = 0.25


class Errors(NamedTuple):
    """Sizes of errors at some points of some samples, in standardized units."""

    samples: Tensor  # (n,): the number of each one's sample
    x: Tensor  # (n, d)
    sizes: Tensor  # (n, C)
    cues: Tensor  # (n, F, C)


def _points_of(data: Dataset, samples: Tensor) -> Tensor:
    """A random choice of the points that count."""
    some = random_part(samples, max(1, min(64, (1 << 20) // data.sample_values)))
    points = torch.from_numpy(np.unique(data.take(some).columns("x").double().numpy(), axis=0))
    order = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))
    return points[order[:PROFILE_POINTS]]


def _outline(model: Surrogate, data: Dataset, samples: Tensor) -> Widths:
    """All that the cues need, except for the profile."""
    count = max(4, min(KEPT_SAMPLES, KEPT_VALUES // ((data.alpha_dim or 0) + (data.u_dim or 0))))
    kept = [each.kept for each in model.support.regions] if model.support else []
    count = min(count, sum(len(each.inputs) for each in kept if each) or count)
    found = model.support and model.support.examples(count, torch.Generator().manual_seed(0))
    alpha, u, *_ = found or inputs_only(data).take(random_part(samples, count))
    points = _points_of(data, samples)
    rows = Samples(alpha, u, points[:FIXED_POINTS], None, None)
    inputs = torch.cat(list(widths.standardized(model, rows).values()), 1).float()
    some = rows._replace(
        **{r: getattr(rows, r)[:64] for r in ("alpha", "u") if getattr(rows, r) is not None}
    )
    with evaluating(model):
        mean = widths.levels(model, some, call(model, some)).nan_to_num(0, 0, 0).mean(0)
    profile = mean.new_zeros(len(points), mean.shape[1])
    return Widths(inputs, points, profile, mean, mean.new_zeros(3, CUES, mean.shape[1]), mean[0])


def _gather(
    model: Surrogate, data: Dataset, samples: Tensor, known: OutOfFold | None, outline: Widths
) -> Errors:
    count = max(8, min(POINTS, VALUES // (len(samples) * (model.channels or 1))))
    generator, parts = torch.Generator().manual_seed(0), []
    for numbers, chunk, predicted in held_out_chunks(model, data, samples, known):
        assert chunk.y is not None
        if chunk.x.ndim == 2 and chunk.mask is None and data.points > POINTS:
            some = torch.randperm(data.points, generator=generator)[:POINTS]
            chunk, predicted = (
                chunk._replace(x=chunk.x[some], y=chunk.y[:, some]),
                predicted[:, some],
            )
        assert chunk.y is not None
        mask = (
            torch.ones(predicted.shape[:2], dtype=torch.bool) if chunk.mask is None else chunk.mask
        )
        points = (
            (torch.rand(mask.shape, generator=generator) + mask)
            .topk(min(count, data.points))
            .indices
        )
        sizes = (
            widths.levels(model, chunk, predicted) - widths.levels(model, chunk, chunk.y)
        ).abs()
        x, counted = chunk.x.double().expand(len(mask), -1, -1), mask.gather(1, points)
        x, sizes = (each.take_along_dim(points[..., None], 1) for each in (x, sizes))
        is_own = chunk.x.ndim == 3  # then the other points would cost as much again
        rows = chunk._replace(x=x, mask=counted) if is_own else chunk
        with evaluating(model):
            y = predicted if known is None and not is_own else call(model, rows)
        spread = (
            None if known is None or known.spread is None else known.spread[known.rows(numbers)]
        )
        cues = [each.expand_as(y) for each in widths.find_cues(model, outline, rows, y, spread)]
        cues = [each if is_own else each.take_along_dim(points[..., None], 1) for each in cues]
        found = numbers[:, None].expand_as(counted), x, sizes, torch.stack(cues, 2)
        parts.append([each[counted] for each in found])
    return Errors(*map(torch.cat, zip(*parts, strict=True)))


def _profile(cells: Tensor, near: Tensor, sizes: Tensor) -> Tensor:
    """(P, C): the mean of the `sizes` in the cells `near` each point, pulled toward that of all."""
    sums = sizes.new_zeros(len(near), sizes.shape[1]).index_add_(0, cells, sizes)
    counts = cells.bincount(minlength=len(near))[:, None]
    return (sums[near].sum(1) + 0.2 * sizes.mean(0)) / (counts[near].sum(1) + 0.2)


def _powers(logs: Tensor, targets: Tensor, weights: Tensor, usual: Tensor, least: Tensor) -> Tensor:
    """(F, C), by least squares with bounds. The weights of each task add up to one."""
    found = []
    for cues, target in zip(logs.unbind(2), targets.T, strict=True):
        both = torch.cat([cues, target[:, None]], 1)
        both = both - weights @ both / weights.sum()
        moments = (both.T * weights) @ both
        matrix = moments[:-1, :-1] + FIRMNESS * torch.eye(CUES)
        factor, right = (
            torch.linalg.cholesky(matrix),
            moments[:-1, -1] + FIRMNESS * usual - matrix @ least,
        )
        goal = torch.linalg.solve_triangular(factor, right[:, None], upper=False)[:, 0]
        found.append(
            least + torch.from_numpy(scipy.optimize.nnls(factor.T.numpy(), goal.numpy())[0])
        )
    return torch.stack(found, 1)


def fit_widths(
    model: Surrogate, data: Dataset, samples: Tensor, ids: Tensor, known: OutOfFold | None
) -> tuple[Widths, Errors, Tensor]:
    """The widths but for their scale, the errors, and those over widths (n, C) that their own task
    had no part in."""
    outline = _outline(model, data, samples)
    errors = _gather(model, data, samples, known, outline)
    tasks = ids[errors.samples].unique(return_inverse=True)[1]
    weights, parts = 1 / tasks.bincount()[tasks].double(), tasks % PARTS
    tiny = torch.finfo(torch.float64).tiny ** 0.25
    sizes = errors.sizes + tiny

    # The profile is of errors relative to their sample's, so that no one sample makes it.
    rows = errors.samples.unique(return_inverse=True)[1]
    means = sizes.new_zeros(int(rows.max()) + 1, sizes.shape[1]).index_add_(0, rows, sizes)
    relative = sizes / (means / rows.bincount()[:, None])[rows]
    points = outline.points
    cells = widths.nearest_points(model, points, errors.x)[:, 0]
    count = max(1, min(len(points), round(READINGS * len(points) / len(sizes))))
    near = widths.nearest_points(model, points, points, count)
    cues = errors.cues
    for part in parts.unique():
        own = parts == part
        cues[own, widths.PROFILE] = _profile(cells[~own], near, relative[~own])[cells[own]]

    floors = FLOOR * cues.median(0).values.maximum(0.01 * cues.mean(0)) + tiny
    floors[widths.PROFILE] = 1e-3
    logs = (cues + floors).log()
    logs -= (centres := logs.mean(0))
    targets = (sizes + FLOOR * sizes.median(0).values * cues[:, widths.PROFILE].clamp(max=1)).log()
    usual, least = torch.zeros(2, CUES, dtype=torch.float64)
    growth = widths.SPREAD if kernels_in(model) else widths.DISTANCE
    usual[widths.PROFILE], usual[growth], least[growth] = 1.0, 0.8, LEAST_GROWTH
    scores = torch.empty_like(sizes)
    for part in parts.unique():
        own = parts == part
        powers = _powers(logs[~own], targets[~own], weights[~own], usual, least)
        scores[own] = errors.sizes[own] / (logs[own] * powers).sum(1).exp()
    table = torch.stack([floors, centres, _powers(logs, targets, weights, usual, least)])
    return (
        replace(outline, profile=_profile(cells, near, relative).log(), cues=table),
        errors,
        scores,
    )
