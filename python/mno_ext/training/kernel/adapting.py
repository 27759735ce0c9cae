"""A fitted kernel learns new runs by being fitted again, to those and to the ones that it holds."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from mno_ext.data import Dataset, Samples, Split
from mno_ext.data.subsets import random_part
from mno_ext.models import KernelMNO
from mno_ext.training.kernel.building import Built, build
from mno_ext.training.kernel.effort import affordable_runs
from mno_ext.training.kernel.features import standardized_inputs
from mno_ext.training.kernel.runs import transfer_size, transferred
from mno_ext.training.old_tasks import COMPARED, FAR_WORSE, OVERLAP, try_on
from mno_ext.training.skill import FitWarning

SAME = 1e-5  # standardized inputs this close are those of one run
FAR = 0.75  # a node with no point of a run within so many of its own spacings is not covered
LEAST_LOSS = 1e-5  # a smaller loss is no measure of what would contradict a model


def contradicts(model: KernelMNO, data: Dataset) -> bool:
    """Whether most runs that the model supports have far other outputs. If so, it warns."""
    samples = random_part(data.counted_samples(), COMPARED)
    _, is_known, _, smooth = try_on(model, data, samples)  # noise contradicts nothing
    limit = FAR_WORSE * max(LEAST_LOSS, model.accuracy.largest if model.accuracy else 0)
    if is_known.sum() < OVERLAP * len(samples) or not smooth[is_known].median() > limit:
        return False
    warnings.warn(
        "the new data gives other outputs for tasks that the model knows, so the model learns the "
        "new data alone, and no longer supports its other old tasks",
        FitWarning,
        stacklevel=2,
    )
    return True


def _old_rows(model: KernelMNO, new: Samples, most: int) -> Samples:
    """The model's runs with its own outputs, less those that the new runs repeat."""
    assert model.scaling is not None
    runs = model.runs[random_part(torch.arange(len(model.runs)), most)]
    held = Samples(*model.split_inputs(runs), new.x, None, None)
    old, given = (standardized_inputs(model.scaling, each) for each in (held, new))
    alpha, u = model.split_inputs(runs[torch.cdist(old, given, p=torch.inf).amin(1) > SAME])
    x = model.mesh(alpha, u)
    with torch.no_grad():
        return Samples(alpha, u, x, model(alpha, u, x), None)


def _completed(model: KernelMNO, new: Samples) -> Samples:
    """The new runs, with the model's points that lie beyond or between their own after those.

    There a run gets the model's outputs, plus its interpolated difference from them.
    Values that were guessed from the run alone would spoil what the model knows.
    """
    assert model.scaling is not None and new.y is not None
    count, points = new.y.shape[:2]
    mask = torch.ones(count, points, dtype=torch.bool) if new.mask is None else new.mask
    nodes, x = model.mesh(new.alpha, new.u), new.x.double()
    if x.shape[-2:] == nodes.shape[-2:] and mask.all() and bool((x == nodes).all()):
        return new
    x, nodes = (each.expand(count, -1, -1) for each in (x, nodes))
    y, added = torch.atleast_3d(new.y).double(), []
    for run, own in enumerate(mask):
        both, sizes = torch.cat([x[run, own], nodes[run]]), [int(own.sum())]
        known, asked = (model.scaling.x.standardize(both) * model.trunk.metric).tensor_split(sizes)
        spacing = KDTree(asked.numpy()).query(asked.numpy(), [2])[0][:, 0]
        is_far = torch.from_numpy(KDTree(known.numpy()).query(asked.numpy())[0] > FAR * spacing)
        far, values = nodes[run, is_far], y[run, :0]
        if len(far):
            inputs = (each if each is None else each[run : run + 1].double() for each in new[:2])
            with torch.no_grad():
                found = torch.atleast_3d(model(*inputs, torch.cat([x[run, own], far])[None]))
            there, here = found[0].tensor_split(sizes)
            size = transfer_size(model.x_dim)
            values = here + transferred(known, y[run, own] - there, asked[is_far], size)
        added.append((far, values, is_far[is_far]))
    more_x, more_y, more = (pad_sequence(list(each), True) for each in zip(*added, strict=True))
    if not more.any():
        return new
    x, y = torch.cat([x, more_x], 1), torch.cat([y, more_y], 1)
    y = y.view(*y.shape[:2], *new.y.shape[2:])
    return new._replace(x=x, y=y, mask=torch.cat([mask, more], 1))


def _joined(new: Samples, old: Samples, data: Dataset) -> Dataset:
    assert new.y is not None and old.y is not None
    inputs = {
        name: torch.cat([new.columns(name).double(), old.columns(name)])
        for name in ("alpha", "u")
        if getattr(new, name) is not None
    }
    count = max(new.y.shape[1], old.y.shape[1])
    is_shared = new.x.ndim == 2 and new.x.shape == old.x.shape and new.x.double().equal(old.x)

    def padded(values: Tensor) -> Tensor:
        return pad(values, (0, 0) * (values.ndim - 2) + (0, count - values.shape[1]))

    x, y, masks = [], [], []
    for rows, values in ((new, new.y), (old, old.y)):
        x.append(padded(rows.x.double().expand(len(values), -1, -1)))
        y.append(padded(values.double()))
        masks.append(
            padded(torch.ones(values.shape[:2]).bool() if rows.mask is None else rows.mask)
        )
    mask = torch.cat(masks)
    return Dataset(
        **inputs,
        x=new.x if is_shared else torch.cat(x),
        y=torch.cat(y),
        mask=None if mask.all() and y[0].ndim == 2 and is_shared else mask,
        schema=replace(data.schema, samples={}),
    )


def build_with_old_runs(
    model: KernelMNO,
    data: Dataset,
    folds: Sequence[Split],
    seconds: float,
    deadline: float,
    wanted: Sequence[str],
) -> Built:
    """`build`, for a `model` on the CPU. Only new runs are scored."""
    most = max(len(model.runs), affordable_runs(seconds, data.sample_values, data.channels or 1))
    samples = random_part(data.counted_samples(), most)
    new = data.take(samples)
    both = _joined(_completed(model, new), _old_rows(model, new, most), data)
    old, numbers = torch.arange(len(samples), len(both)), torch.arange(len(samples))
    splits = [
        replace(
            fold,
            train=torch.cat([numbers[torch.isin(samples, fold.train)], old]),
            validation=numbers[torch.isin(samples, fold.validation)],
        )
        for fold in folds
    ]
    may_move = model.trunk.is_moving or not data.shared_points  # two meshes are no motion
    built = build(both, splits, seconds, deadline, wanted, most=len(both), may_move=may_move)
    if model.points is not None and built.model.points is None:
        built.model.points = data.x.double() if data.shared_points else model.points
    return built._replace(
        samples=samples, scored=samples[built.scored], y=built.y[:, : data.points]
    )
