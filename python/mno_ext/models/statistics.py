"""Measures the training tasks and a model's error on held-out ones, for inversion."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .datasets import align
from .records import TaskStatistics, fingerprint
from .response import Response, frozen
from .scaling import Affine
from .spectral import spectral_part
from .surrogate import Surrogate

if TYPE_CHECKING:
    from ..data import Dataset, Samples, Split

# These bound the time and the size of the result, whatever the size of the data.
PRIOR_TASKS, MAX_RANK = 512, 64
HELD_OUT_TASKS, INPUTS, POINTS = 32, 4, 192
CORRELATED_POINTS = 1024
# For a spectral model: the frames of a sample, the nodes computed in all, and the fewest tasks.
FRAMES, NODES, FEWEST_TASKS = 3, 1 << 18, 4
# A direction in which tasks vary less than this, relative to the largest, is rounding.
_NEGLIGIBLE = 1e-4
# The newest data measures the error on older samples too, unless this share of them lie outside it.
_UNCOVERED = 0.02
# Standardized distances: the edges of the bins of a correlogram, and the lengths that are tried.
_DISTANCES = torch.logspace(-3, 1, 33, dtype=torch.float64)


def principal_axes(tasks: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of `tasks` (T, m), and orthogonal rows (r, m) that factor their covariance."""
    mean = tasks.mean(0)
    centred = (tasks - mean) / max(1, len(tasks) - 1) ** 0.5
    wide = centred.shape[1] > len(centred)
    variances, vectors = torch.linalg.eigh(centred @ centred.T if wide else centred.T @ centred)
    kept = (variances > _NEGLIGIBLE**2 * variances[-1]).nonzero()[:, 0].flip(0)[:MAX_RANK]
    axes = vectors[:, kept].T
    return mean, axes @ centred if wide else axes * variances[kept, None].sqrt()


def correlated_counts(x: Tensor, mask: Tensor, length: float) -> Tensor:
    """(I, J): how many of an experiment's readings share each reading's model error.

    These are the row sums of the errors' correlation matrix. Multiplying each variance by its sum
    gives a diagonal covariance that is no smaller than the true one, in any direction.
    """
    counts = torch.ones(mask.shape, dtype=torch.float64)
    for row, points, counted in zip(counts, x.expand(len(mask), -1, -1), mask, strict=True):
        if counted.any():
            points = points[counted]
            some = points[_some(len(points), CORRELATED_POINTS)]
            near = [_correlation(torch.cdist(p, some), length).mean(1) for p in points.split(2048)]
            row[counted] = (len(points) * torch.cat(near)).clamp(min=1)
    return counts


def _correlation(distance: Tensor, length: Tensor | float) -> Tensor:
    return (-0.5 * (distance / length).square()).clamp(min=-50).exp()


def _some(count: int, at_most: int) -> Tensor:
    """A fixed random choice; a stride could alias with a grid."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:at_most]


def _by_task(ids: Tensor, samples: Tensor, at_most: int) -> list[Tensor]:
    tasks, order = ids[samples].sort(stable=True)
    sizes = tasks.unique_consecutive(return_counts=True)[1]
    ends, chosen = sizes.cumsum(0), _some(len(sizes), at_most)
    spans = zip(ends[chosen].tolist(), sizes[chosen].tolist(), strict=True)
    return [samples[order[end - size : end]] for end, size in spans]


def _alphas(data: "Dataset", groups: list[Tensor]) -> Tensor:
    chunks = data.chunks(torch.stack([group[0] for group in groups]).sort().values)
    return torch.cat([chunk.columns("alpha") for chunk in chunks]).double()


def _readings(
    rows: "Samples", others: tuple[int, ...], turn: int
) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    """u, x, y (I, J, C) and the mask at no more than POINTS points, those that count first.

    Along the axes `others` they take few values, and other ones at each `turn`.
    """
    assert rows.y is not None
    y = torch.atleast_3d(rows.y)
    mask = torch.ones(y.shape[:2], dtype=torch.bool) if rows.mask is None else rows.mask
    kept = _some(mask.shape[1], mask.shape[1])
    if others and rows.x.ndim == 2:
        frame = rows.x[kept][:, others].nan_to_num().unique(dim=0, return_inverse=True)[1]
        counted = frame[mask[:, kept].any(0)]
        kept = kept[torch.isin(frame, counted.roll(-turn * FRAMES)[:FRAMES])]
    kept = kept[mask[:, kept].sum(0).argsort(descending=True, stable=True)[:POINTS]]
    u = None if rows.u is None else rows.u.double()
    return u, rows.x[..., kept, :].double(), y[:, kept].double(), mask[:, kept]


def _length(fields: list[tuple[Tensor, Tensor]]) -> float:
    """Fit a Gaussian correlogram to errors (J, C) of unit variance at points (J, d)."""
    sums, counts = torch.zeros(2, len(_DISTANCES), dtype=torch.float64)
    for x, error in fields:
        first, second = torch.triu_indices(len(x), len(x), 1)
        bins = torch.bucketize(torch.pdist(x), _DISTANCES[:-1])
        sums.index_add_(0, bins, (error[first] * error[second]).mean(1))
        counts += bins.bincount(minlength=len(counts))
    curves = _correlation(_DISTANCES, _DISTANCES[:, None])
    return float(_DISTANCES[(counts * curves**2 - 2 * sums * curves).sum(1).argmin()])


def _earlier(model: Surrogate, affine: Affine) -> tuple[Tensor, TaskStatistics | None]:
    """Tasks (T, m) from all that an adapted model supports, and its old statistics if they
    describe samples that the newest data does not."""
    support, old = model.support, model.statistics
    tasks = torch.zeros(0, model.alpha_dim or 0, dtype=torch.float64)
    if support is None or len(support.regions) < 2:
        return tasks, None
    generator, is_covered = torch.Generator().manual_seed(0), False
    if examples := support.examples(PRIOR_TASKS, generator):
        alpha, u, _ = examples
        tasks = tasks if alpha is None else alpha
        found = support.regions[-1].judge_inputs(alpha, u, model.schema)
        is_covered = sum(int(each.rows.sum()) for each in found) <= _UNCOVERED * PRIOR_TASKS
    if old is not None and any(region.kept is None for region in support.regions):
        draws = torch.randn(PRIOR_TASKS, len(old.basis), generator=generator).double()
        drawn = affine.restore(old.mean + draws @ old.basis).clamp(old.low, old.high)
        return torch.cat([tasks, drawn]), old
    return tasks, None if is_covered else old


def _with_older(new: TaskStatistics, old: TaskStatistics) -> TaskStatistics:
    """The old tasks have no labels any more, so the larger of the two errors stands for both."""
    return replace(
        new,
        low=new.low.minimum(old.low),
        high=new.high.maximum(old.high),
        remainder=new.remainder.maximum(old.remainder),
        error=new.error.maximum(old.error),
        offsets=max(new.offsets, old.offsets, key=lambda each: float(each.square().mean())),
        length=max(new.length, old.length),
    )


@torch.no_grad()
def measure_tasks(model: Surrogate, data: "Dataset", split: "Split") -> TaskStatistics | None:
    """The value for `model.statistics`; None if the model was trained on fewer than two tasks.

    It spans all that `model.support` holds, which for an adapted model is more than `data`.
    """
    if model.alpha_dim is None or not len(split.validation):
        return None
    data = align(model, data)
    spectral = spectral_part(model)  # its kernels need float32, and rough slopes will do here
    given, ids = model, data.task_ids()
    model = frozen(
        model,
        torch.float32 if spectral in (model, getattr(model, "step", model)) else torch.float64,
    )
    assert model.scaling is not None and model.scaling.alpha is not None
    affine = model.scaling.alpha
    earlier, old = _earlier(given, affine)
    trained = torch.cat([earlier, _alphas(data, _by_task(ids, split.train, PRIOR_TASKS))])
    mean, basis = principal_axes(affine.standardize(trained))
    if not len(basis):
        return None
    axes = basis / basis.norm(dim=1, keepdim=True)

    # Inversion searches the prior's span, so a task's part outside it counts as model error.
    remainders, trials = [], []
    tasks, inputs, others = HELD_OUT_TASKS, INPUTS, () if spectral is None else spectral.grid.others
    if spectral is not None:
        runs = NODES // (spectral.grid.size * min(FRAMES, spectral.grid.frames) * (1 + len(basis)))
        tasks, inputs = min(tasks, max(FEWEST_TASKS, runs)), min(inputs, max(1, runs // tasks))
    for turn, samples in enumerate(_by_task(ids, split.validation, tasks)):
        rows = data.take(samples := samples[_some(len(samples), inputs)].sort().values)
        alpha = affine.standardize(rows.columns("alpha")[0].double())
        inside = mean + (alpha - mean) @ axes.T @ axes
        remainders.append(alpha - inside)
        u, x, y, mask = _readings(rows, others, turn)
        response = Response(model, u, x, mask)
        predicted, slopes = response.linearized(inside[None], basis)
        if (known := split.out_of_fold) is not None:  # the model has seen these, so add its error
            unseen = _readings(rows._replace(y=known.y[known.rows(samples)]), others, turn)[2]
            y = y - unseen + response(alpha[None])[0]
        y = torch.where(mask[..., None], y, predicted[0])
        unit = response.unit(inside, y.abs().maximum(predicted[0].abs()))
        trials.append((response.x, mask, (y - predicted[0]) / unit, slopes[0] / unit))

    squares = [errors.square().sum((0, 1)) / mask.sum() for _, mask, errors, _ in trials]
    error = torch.stack(squares).mean(0).sqrt().clamp(min=1e-7)  # float32 can do no better
    length = _length([(x[0, mask[0]], e[0, mask[0]] / error) for x, mask, e, _ in trials])
    offsets = []
    for x, mask, errors, slopes in trials:  # the first step of inverting exact readings
        weight = mask[..., None] / (error * correlated_counts(x, mask, length).sqrt()[..., None])
        jacobian = (slopes * weight).flatten(1)
        precision = jacobian @ jacobian.T + torch.eye(len(basis))
        offsets.append(torch.linalg.solve(precision, jacobian @ (errors * weight).flatten()))
    new = TaskStatistics(
        mean=mean,
        basis=basis,
        remainder=torch.stack(remainders).square().mean(0).sqrt(),
        low=trained.amin(0),
        high=trained.amax(0),
        error=error * model.scaling.y.scale,
        offsets=torch.stack(offsets) @ basis,
        length=length,
        new_tasks=split.held_out != "inputs",
        weights=fingerprint(given),
    )
    return new if old is None else _with_older(new, old)
