"""The outputs of all runs on one mesh, whatever points each run came with."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from scipy.spatial import KDTree
from torch import Tensor

from mno_ext.data import Dataset, Samples
from mno_ext.data.subsets import random_part
from mno_ext.models import Affine
from mno_ext.models.kernel.mesh import Stencil, even_metric, stencil_size

FIELD_POINTS = 8  # with fewer points of its own, a run is no field
# Nodes in a stencil between unlike meshes, by the number of axes. Such a transfer loses more than a
# larger stencil could save.
TRANSFER_SIZES = (6, 12, 20)
DENSITY = 1.5  # of the common mesh, relative to the largest run
ROUNDING = 1e-5  # of a run's largest value; a copy that was printed with six digits is within it


class Runs(NamedTuple):
    nodes: Tensor  # (J, d), standardized
    y: Tensor  # (n, J, C), physical
    stencil: int
    moved: Tensor | None = None  # (n, J, d): each run's own nodes


def obstacle(data: Dataset) -> str | None:
    """Why a kernel cannot be fitted to this data, if it cannot."""
    if data.shared_points and data.mask is None:
        return None
    rows = data.take(
        random_part(data.counted_samples(), max(2, min(64, (1 << 22) // data.sample_values)))
    )
    counts = _counted(rows).sum(1)
    if int(counts.median()) >= FIELD_POINTS or _is_shared(rows):
        return None
    return (
        f"a run has only {int(counts.median())} points of its own, and a kernel needs "
        f"{FIELD_POINTS} to make a field of them, or else the same points in every run"
    )


def without_copies(data: Dataset, samples: Tensor) -> Tensor:
    """The samples, less those that repeat another's inputs and outputs up to rounding.

    A copy would pass for proof that there is no noise. A repeat with other outputs shows the noise.
    """
    ids = torch.stack([data.task_ids()[samples], data.input_ids()[samples]], 1)
    _, runs, counts = ids.unique(dim=0, return_inverse=True, return_counts=True)
    if not (is_repeated := counts[runs] > 1).any():
        return samples
    repeated, runs = samples[is_repeated], runs[is_repeated]
    rows = data.take(repeated)
    assert rows.y is not None
    parts = [torch.atleast_3d(rows.y), *[rows.x] * (rows.x.ndim == 3)]
    values = torch.cat(parts, 2).double().where(_counted(rows)[..., None], 0)
    values = values / values.abs().amax((0, 1)).clamp(min=1e-300)
    weights = torch.rand(values.shape[1:], generator=torch.Generator().manual_seed(0))
    order = (values * weights).sum((1, 2)).argsort(stable=True)
    order = order[runs[order].argsort(stable=True)]  # so that copies are neighbours
    values = values[order]
    is_same = values.diff(dim=0).abs().amax(1) <= ROUNDING * values[1:].abs().amax(1)
    copies = order[1:][is_same.all(1) & (runs[order].diff() == 0)]
    return samples[~torch.isin(samples, repeated[copies])]


def transfer_size(axes: int) -> int:
    return TRANSFER_SIZES[min(axes, len(TRANSFER_SIZES)) - 1]


def _counted(rows: Samples) -> Tensor:
    assert rows.y is not None
    return torch.ones(rows.y.shape[:2], dtype=torch.bool) if rows.mask is None else rows.mask


def _is_shared(rows: Samples) -> bool:
    mask = _counted(rows)
    is_still = rows.x.ndim == 2 or bool((rows.x[:, mask[0]] == rows.x[:1, mask[0]]).all())
    return is_still and bool((mask == mask[0]).all())


def on_one_mesh(
    rows: Samples, affine: Affine, most_nodes: int, follows: Callable[[Tensor], bool]
) -> Runs:
    """`most_nodes` bounds a mesh that has to be made, and not one that the runs share.

    `follows` says whether points (n, J, d) are those of one mesh that moves with the inputs.
    """
    assert rows.y is not None
    y, mask = torch.atleast_3d(rows.y).double(), _counted(rows)
    x = affine.standardize(rows.x.double())
    size = stencil_size(axes := x.shape[-1])
    if _is_shared(rows):
        return Runs((x if x.ndim == 2 else x[0])[mask[0]], y if mask.all() else y[:, mask[0]], size)
    transfer = transfer_size(axes)
    if x.ndim == 2 and (used := mask.any(0)).sum() <= most_nodes:
        nodes, y, mask = x[used], y[:, used], mask[:, used]
        metric = even_metric(nodes)
        for run in (~mask.all(1)).nonzero()[:, 0]:
            known, missing = mask[run], ~mask[run]
            y[run, missing] = transferred(
                nodes[known] * metric, y[run, known], nodes[missing] * metric, transfer
            )
        return Runs(nodes, y, size)
    x = x.expand(len(y), -1, -1)
    if (mask == mask[0]).all() and follows(moved := x[:, mask[0]]):
        return Runs(moved.mean(0), y[:, mask[0]], transfer, moved)
    largest = int(mask.sum(1).argmax())
    metric = even_metric(x[largest, mask[largest]])
    nodes = _common_nodes(
        x * metric, mask, min(most_nodes, round(DENSITY * int(mask[largest].sum())))
    )
    runs = zip(x, y, mask, strict=True)
    y = torch.stack(
        [transferred(at[own] * metric, values[own], nodes, transfer) for at, values, own in runs]
    )
    return Runs(nodes / metric, y, transfer)


def _common_nodes(x: Tensor, mask: Tensor, count: int) -> Tensor:
    """Points of the runs, spread evenly but as dense as theirs are in each place."""
    pool = x[mask]
    order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(0))
    pool = pool[order[: 8 * count]].unique(dim=0)
    generator = torch.Generator().manual_seed(0)
    while len(pool) > count:  # thin out the closer pairs
        pool = pool[torch.randperm(len(pool), generator=generator)]
        other = torch.from_numpy(KDTree(pool.numpy()).query(pool.numpy(), 2)[1][:, 1])
        own = torch.arange(len(pool))
        dropped = own[(other[other] == own) & (other < own)]
        dropped = dropped if len(dropped) else own[-1:]  # ties can hide every pair
        pool = pool[~torch.isin(own, dropped[: len(pool) - count])]
    return pool


def transferred(x: Tensor, y: Tensor, nodes: Tensor, size: int) -> Tensor:
    """A run's values at other points. In holes and beyond its rim they level off."""
    stencil = Stencil.of(x[None], nodes[None], size)
    # Large weights mean extrapolation, which gives way to a mean of the nearest values.
    excess = (stencil.weights.abs().sum(-1, keepdim=True) / 4).clamp(min=1)
    near = (x[stencil.nodes] - nodes[:, None]).square().sum(-1).clamp(min=1e-30) ** -2
    weights = (near / near.sum(-1, keepdim=True)).lerp(stencil.weights, 1 / excess)
    return Stencil(stencil.nodes, weights)(y[None])[0]
