"""What the training samples say about the problem, found before any training."""

import itertools
import math

import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.subsets import random_part
from mno_ext.models import MLP, OperatorModel, choose_knees, warp

# Far above Nyquist's 2, because the trunk forms harmonics of its features. At 5, the error
# between the points of a smooth test field was 20 times that on them.
POINTS_PER_PERIOD = 7.5
# How many samples, and points of them at a time, show whether a coordinate spans decades.
KNEE_SAMPLES, KNEE_POINTS = 32, 8192
# A direction with less of the inputs' largest variance than this holds only rounding errors.
NULL_VARIANCE = 1e-9
# Finding the directions costs the square of an input's length for each sample.
MAX_SUBSPACE_INPUTS = 1024
# A step changes a first layer's outputs as if its inputs had at most this variance in all,
# so that the rate suits 4 parameters and 1,000 sensors alike.
INPUT_VARIANCE = 4.0
# The test for linearity: how much it reads, and the misfit that it allows, relative to y's spread.
LINEAR_TASKS, LINEAR_INPUTS, LINEAR_POINTS = 32, 256, 512
LINEAR_MISFIT = 1e-3
SPARE_INPUTS = 8
# The test for smoothness: how much it reads, and the most terms of its polynomials.
SMOOTH_SAMPLES, SMOOTH_POINTS, MAX_TERMS = 16, 1024, 56


def coordinate_knees(data: Dataset, train: Tensor) -> Tensor:
    """(d,): the knee of each axis of x on which the points span many decades, and otherwise 0."""
    chunks = data.chunks(random_part(train, KNEE_SAMPLES))
    knees = choose_knees(torch.cat([random_part(c.columns("x"), KNEE_POINTS) for c in chunks]))
    if data.schema.domain:  # on a reference shape, an edge at zero is only nearly there
        knees[data.schema.domain["columns"]] = 0
    return knees


def resolved_harmonics(data: Dataset, train: Tensor) -> list[int]:
    """For each axis of x, the largest j for which the training points resolve sin(pi j x).

    Faster features would fit the points just as well, but swing freely between them.
    """
    points = next(data.chunks(train, at_most=256)).columns("x").double()
    points = warp(points, coordinate_knees(data, train))
    intervals = [  # the axis's length over its widest gap
        float((axis[-1] - axis[0]) / axis.diff().max()) if len(axis) > 1 else 1.0
        for axis in map(torch.unique, points.T)
    ]
    # Scattered points are dense along each axis, but no denser in space than a grid of as many.
    # Samples with their own points fill in each other's gaps, up to a point.
    cells = float(min(len(points), data.points * (1 if data.shared_points else 16)))
    for done, axis in enumerate(sorted(range(data.x_dim), key=intervals.__getitem__)):
        intervals[axis] = min(intervals[axis], cells ** (1 / (data.x_dim - done)))
        cells /= intervals[axis]
    return [int(count / POINTS_PER_PERIOD + 1e-3) for count in intervals]


def is_smooth(data: Dataset, train: Tensor, degree: int, misfit: float) -> bool:
    """Whether a polynomial in x leaves at most this share of y's variation in 9 samples of 10."""
    if data.y is None:
        return False
    knees, misfits = coordinate_knees(data, train), []
    for chunk in data.chunks(random_part(train, SMOOTH_SAMPLES)):
        assert chunk.y is not None
        for row, y in enumerate(torch.atleast_3d(chunk.y)):
            counted = torch.arange(len(y)) if chunk.mask is None else chunk.mask[row].nonzero()
            kept = random_part(counted.flatten(), SMOOTH_POINTS)
            x = (chunk.x if chunk.x.ndim == 2 else chunk.x[row])[kept]
            basis, y = _polynomials(warp(x.double(), knees), degree), _centred(y[kept])
            rest = y - basis @ torch.linalg.lstsq(basis, y, driver="gelsd").solution
            misfits.append(rest.norm(dim=0) / y.norm(dim=0))
    return not (torch.stack(misfits).nanquantile(0.9, 0) > misfit).any()


def _polynomials(x: Tensor, degree: int) -> Tensor:
    """(J, terms): Chebyshev's up to this total degree, or as many as have two points each."""
    axes, most = x.shape[1], max(1, min(MAX_TERMS, len(x) // 2))
    degree = max(k for k in range(degree + 1) if math.comb(k + axes, k) <= most)
    terms = itertools.combinations_with_replacement(range(axes + 1), degree)
    orders = torch.tensor([[term.count(axis) for axis in range(axes)] for term in terms])
    return (_centred(x).acos()[:, None] * orders).cos().prod(-1)


def principal_directions(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The mean squares (r,) and the directions (columns, r) that are not null."""
    moments = sum(piece.double().T @ piece.double() for piece in rows.split(4096))
    values, vectors = torch.linalg.eigh(moments / len(rows))
    kept = values > NULL_VARIANCE * values[-1]
    return values[kept], vectors[:, kept]


def input_subspaces(
    model: OperatorModel, alpha: Tensor | None, u: Tensor | None
) -> dict[Tensor, Tensor]:
    """For each branch's first weight, orthogonal columns that span its standardized inputs.

    Outside that span the gradient is rounding error, which Adam would scale up to full steps.
    The weights would drift there, and amplify any noise in a later input.
    """
    found: dict[Tensor, Tensor] = {}
    branches = (model.alpha_branch, model.u_branch)
    for branch, rows in zip(branches, model._branch_rows(alpha, u), strict=True):
        if type(branch) is not MLP or rows is None or rows.shape[1] > MAX_SUBSPACE_INPUTS:
            continue
        weight = getattr(branch.layers[0], "weight", None)
        values, vectors = principal_directions(rows)
        if weight is not None and len(values) and weight.shape[1] == len(vectors):
            gain = min(1.0, INPUT_VARIANCE / float(values.sum())) ** 0.5
            found[weight] = (gain * vectors).to(weight.dtype)
    return found


def _centred(rows: Tensor) -> Tensor:
    """In float64, less the mean, and with each column at most 1 in size."""
    rows = rows.double() - rows.double().mean(0)
    return rows / rows.abs().amax(0).clamp(min=1e-300)


def _span(rows: Tensor) -> Tensor:
    """Orthonormal columns (rows, r) for the functions that are linear in the centred rows."""
    return principal_directions(_centred(rows).T)[1]


def affine_rank(data: Dataset, train: Tensor) -> int | None:
    """The dimension of the inputs' span if, in each of some tasks, y is an affine function of u.

    None if it is not, or if a task has too few inputs to tell.
    """
    if data.u is None or not data.shared_points or data.mask is not None:
        return None
    tasks = data.task_ids()[train]
    distinct = tasks.unique()
    stride = -(-data.points // LINEAR_POINTS)
    inputs = []
    for task in distinct[:: -(-len(distinct) // LINEAR_TASKS)]:
        samples = train[tasks == task]
        pieces = [
            (chunk.columns("u"), chunk.y[:, ::stride].flatten(1).clone())
            for chunk in data.chunks(samples[:: -(-len(samples) // LINEAR_INPUTS)])
            if chunk.y is not None
        ]
        u, y = map(torch.cat, zip(*pieces, strict=True))
        span = _span(u)
        if len(u.unique(dim=0)) <= 2 * span.shape[1] + SPARE_INPUTS:
            return None
        y = y.double() - y.double().mean(0)
        y = y.view(len(y), -1, data.channels or 1)
        y = (y / y.abs().amax((0, 1)).clamp(min=1e-300)).flatten(1)
        if not (y - span @ (span.T @ y)).norm() < LINEAR_MISFIT * y.norm():
            return None
        inputs.append(u)
    rows = torch.cat(inputs)
    return _span(rows[:: -(-len(rows) // (2 * LINEAR_INPUTS))]).shape[1]
