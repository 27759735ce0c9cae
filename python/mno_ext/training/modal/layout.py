"""A new modal model for some data: whether it suits, its shifts, its sizes and its recipe."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.batches import BatchShape
from mno_ext.data.subsets import random_part
from mno_ext.models import ModalMNO
from mno_ext.models.kernel.mesh import find_factors
from mno_ext.models.modal.ring import Ring
from mno_ext.training.budget import Budget
from mno_ext.training.defaults import MAX_AFFINE_RANK, Recipe
from mno_ext.training.grids import find_grid
from mno_ext.training.structure import MAX_SUBSPACE_INPUTS, affine_rank

STEP_SECONDS = 0.012  # what a step is worth, in a budget of steps
# The width that suits half a minute of one core. It grows with this power of the budget.
WIDTH, GROWTH, WIDTHS, LANES = 160, 0.2, (64, 256), 16
# Modes are kept until they leave this share of the variation of y, in half a minute.
REMAINDER = 2e-4
# The look at the data reads so many samples, and keeps about so many values of each.
LOOKED_SAMPLES, LOOKED_VALUES = 512, 1024
# Samples are shifted if the outputs of neighbours then differ by less than this share.
CLOSER = 0.9
_ALL = 1 << 30  # of a sample's coefficients
RECIPE = Recipe(BatchShape(1, 512, _ALL), BatchShape(1, 1024, _ALL), 0.01, weight_decay=0.01)
AFFINE_RECIPE = replace(RECIPE, batch=BatchShape(64, 16, _ALL), weight_decay=0.03)
AFFINE_WIDTH, AFFINE_DEPTH = 0.4, 4


class Survey(NamedTuple):
    ring: Ring | None
    affine: int  # the rank of u if y is affine in it, and otherwise 0
    # The shares of the variation of the inputs, and of y, that 0, 1, 2... patterns leave.
    inputs: Tensor
    outputs: Tensor


def obstacle(data: Dataset) -> str | None:
    """Why no modal model can be made for this data, if so."""
    if not data.shared_points or data.mask is not None:
        return "needs all samples at the same points, with no mask"
    if len(data.x.unique(dim=0)) < data.points:
        return "needs distinct points, and x repeats some"
    if (widest := max(data.alpha_dim or 0, data.u_dim or 0)) > MAX_SUBSPACE_INPUTS:
        return f"reads inputs of at most {MAX_SUBSPACE_INPUTS:,} values, got {widest:,}"
    return None


def worth(budget: Budget, cores: int) -> float:
    """The budget, in seconds of one core."""
    return budget.seconds * cores if budget.seconds else STEP_SECONDS * (budget.steps or 0)


def new_model(
    data: Dataset,
    train: Tensor,
    given: dict[str, Any],
    seconds: float,
    found: Survey | None,
    may_be_affine: bool,
) -> ModalMNO:
    """With the `given` arguments in place of the defaults. `basis.prepare` completes it."""
    if reason := obstacle(data):
        raise ValueError(f"the modal model {reason}; train another, like 'separable'")
    if "layout" in given:
        raise TypeError("fit finds the layout of a modal model from the data")
    ring, affine, _, remainders = found or survey(data, train)
    affine *= may_be_affine
    width = min(WIDTHS[1], max(WIDTHS[0], LANES * round(WIDTH * (seconds / 30) ** GROWTH / LANES)))
    needed = int((remainders > REMAINDER * (30 / seconds) ** 0.5).sum())
    sizes: dict[str, Any] = {"width": width, "channels": data.channels}
    sizes["modes"] = min(width, LANES * (needed // LANES + 1))
    if affine:
        sizes |= {"width": LANES * round(AFFINE_WIDTH * width / LANES), "depth": AFFINE_DEPTH}
    mesh, order = find_factors(data.x.double())
    layout = {"nodes": list(order.shape), "mesh": mesh, "affine": affine, "ring": None}
    if ring is not None:
        counts = {"fields": len(ring.columns), "others": len(ring.others), "slots": ring.outputs}
        layout["ring"] = {"shape": list(ring.shape), "leading": ring.leading, **counts}
    model = ModalMNO(data.alpha_dim, data.u_dim, data.x_dim, **sizes | given, layout=layout)
    model.nodes.order.copy_(order)
    if model.ring is not None and ring is not None:
        model.ring.load_state_dict(ring.state_dict())
    return model


def choose_recipe(model: ModalMNO) -> Recipe:
    return RECIPE if model.axes is None else AFFINE_RECIPE


def survey(data: Dataset, train: Tensor) -> Survey:
    samples = random_part(train, LOOKED_SAMPLES)
    chunks = (each[:2] for each in data.chunks(samples))
    roles = [torch.cat(role).double() for role in zip(*chunks, strict=True) if role[0] is not None]
    rank = affine_rank(data, train) if data.alpha is not None else None
    rank = rank if rank is not None and rank < MAX_AFFINE_RANK else 0
    ring, frames = None if rank else _ring(data, train, torch.cat(roles, 1)), [_plain(roles)]
    count = max(64, LOOKED_VALUES // (data.channels or 1))
    points, outputs, shifted, shifts = random_part(torch.arange(data.points), count), [], [], None
    if ring is not None:
        rows, shifts = ring(torch.cat(roles, 1))
        frames.append(_plain([rows[:, : len(ring.others)], *_fields(ring, rows)]))
    for chunk in data.chunks(samples):
        assert chunk.y is not None
        y = torch.atleast_3d(chunk.y)
        outputs.append(y[:, points])
        if ring is not None and shifts is not None:
            y, shifts = ring.shifted(y, shifts[: len(y)]), shifts[len(y) :]
            shifted.append(y[:, random_part(torch.arange(y.shape[1]), count)])
    y = torch.cat(outputs).double()
    size = (y - y.mean((0, 1))).abs().amax((0, 1)).clamp(min=1e-300)
    size = size * ((y - y.mean((0, 1))) / size).square().mean((0, 1)).sqrt().clamp(min=1e-3)
    y = ((y - y.mean(0)) / size).flatten(1)
    whole = y.square().sum()
    if ring is not None:
        other = torch.cat(shifted).double()
        other = ((other - other.mean(0)) / size).flatten(1)
        if _neighbours_differ(frames[1], other) < CLOSER * _neighbours_differ(frames[0], y):
            y = other
        else:
            ring = None
    return Survey(
        ring, rank, _remainders(frames[0], frames[0].square().sum()), _remainders(y, whole)
    )


def _remainders(rows: Tensor, whole: Tensor) -> Tensor:
    gram = rows @ rows.T if len(rows) < rows.shape[1] else rows.T @ rows
    variances = torch.linalg.eigvalsh(gram).clamp(min=0)
    return (variances.cumsum(0) / whole.clamp(min=1e-300)).sqrt().flip(0)


def _fields(ring: Ring, rows: Tensor) -> tuple[Tensor, ...]:
    """The shifted values of each field."""
    values = rows[:, len(ring.others) : -2 * len(ring.shape)]
    return values.split(ring.leading * ring.size, 1)


def _plain(parts: list[Tensor]) -> Tensor:
    """Side by side, with all columns of a part alike, and each part of about the same variance."""
    parts = [each - each.mean(0) for each in parts if each.shape[1]]
    parts = [each / each.abs().amax(0).clamp(min=1e-300) for each in parts]
    return torch.cat([each / each.norm().clamp(min=1e-300) for each in parts], 1)


def _neighbours_differ(inputs: Tensor, y: Tensor) -> float:
    nearest = torch.cdist(inputs, inputs).fill_diagonal_(math.inf).argmin(1)
    return float((y[nearest] - y).square().mean(1).sqrt().mean())


def _ring(data: Dataset, train: Tensor, rows: Tensor) -> Ring | None:
    """If u has a field at the nodes of a periodic grid. `rows` are examples of [alpha, u]."""
    layout = None if data.u is None else find_grid(data, train)
    if layout is None or not layout["periodic"] or layout["weights"] is not None:
        return None
    nodes, axes, periods = layout["nodes"], layout["axes"], layout["periodic"]
    around, counts = sorted(periods), [len(each) for each in nodes]
    shape, size = [counts[axis] for axis in around], math.prod(counts[axis] for axis in around)
    columns = layout["columns"].view(-1, *(counts[axis] for axis in axes))
    columns = columns.movedim([1 + axes.index(axis) for axis in around], [*range(-len(around), 0)])
    columns = columns.reshape(len(columns), -1, size)
    leads = [
        bool(each.min() >= (data.alpha_dim or 0)) and len(each[0].unique()) == size
        for each in columns
    ]
    if not any(leads) or columns.numel() > 2 * MAX_SUBSPACE_INPUTS:
        return None
    leading, columns = columns.shape[1], columns.roll(-leads.index(True), 0).flatten(0, 1)

    slots = torch.zeros(data.points, dtype=torch.long)
    for axis in [*(each for each in range(data.x_dim) if each not in around), *around]:
        own = nodes[axis]
        own = torch.cat([own, own[:1] + periods[axis]]) if axis in periods else own
        place = torch.bucketize(data.x[:, axis].double().contiguous(), (own[1:] + own[:-1]) / 2)
        slots = slots * counts[axis] + place % counts[axis]
    # A sensor that repeats the first at the end of the period would not move with its field.
    others = torch.arange(rows.shape[1])
    others, some = others[~torch.isin(others, columns)], rows[:32].T
    apart = torch.cdist(some[others], some[columns.flatten()], p=math.inf).amin(1)
    others = others[~(apart < 1e-4 * some[others].std(1))]

    ring = Ring(data.points, shape, len(columns), leading, len(others), math.prod(counts))
    ring.columns, ring.others, ring.slots = columns, others, slots
    ring.table[0], ring.table[1] = 1 / rows[:, columns].std().clamp(min=1e-300), 0
    return ring
