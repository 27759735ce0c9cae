"""From runs to a `KernelMNO`, with its predictions for runs that it has not seen."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mno_ext.data import Dataset, Samples, Split
from mno_ext.data.split import ENOUGH
from mno_ext.data.subsets import random_part
from mno_ext.models import Affine, KernelMNO, OutputScale, Scaling
from mno_ext.models.kernel.covariance import gram
from mno_ext.models.kernel.mesh import even_metric, find_factors
from mno_ext.models.kernel.model import features
from mno_ext.training.folds import units_of
from mno_ext.training.kernel import effort
from mno_ext.training.kernel.features import Group, choose_features, standardized_inputs
from mno_ext.training.kernel.members import Average, Fold, average, left_out
from mno_ext.training.kernel.outputs import Channel, Scale, possible_scales, relative_error, sign_of
from mno_ext.training.kernel.prior import Prior
from mno_ext.training.kernel.runs import Runs, obstacle, on_one_mesh, without_copies
from mno_ext.training.kernel.tuning import Solved, tune
from mno_ext.training.output_choice import KINDS, SIGNS
from mno_ext.training.scaling import fit_scaling

MOST_MODES, TRIAL_POINTS, FEWEST_NODES = 256, 512, 256
FEWEST_SCORED, SCORED_VALUES = 128, 1 << 20  # bound the runs of a fold that are predicted
# Another scale must have this share of the plain one's error, since a trial is noisy.
MARGIN = 0.97
# A mesh is followed if the inputs leave at most this share of its motion unexplained.
UNEXPLAINED_MOTION = 0.15


class Built(NamedTuple):
    model: KernelMNO
    samples: Tensor  # those that it holds, and their copies
    scored: Tensor  # the folds' validation samples, in order
    y: Tensor  # (scored, J, C): each predicted without itself, at the data's points
    spread: Tensor  # (scored, C): what `model.spread` would have been
    notes: list[str]  # on the scales of y


def fit_kernel(data: Dataset, samples: Tensor, seconds: float = 2.0) -> KernelMNO:
    """A bare model of these samples, with a scaling of its own and no records.

    `seconds` decides the effort by a model of costs, so that the result always repeats.
    """
    count = effort.affordable_runs(seconds, data.sample_values, data.channels or 1)
    train = random_part(samples.sort().values, count)
    has_tasks = len(data.task_ids()[train].unique()) >= ENOUGH or data.u is None
    # These runs were tuned on, so their errors can weigh the members but estimate nothing.
    split = Split(train, random_part(train, 64), "tasks" if has_tasks else "inputs", "")
    return build(data, [split], seconds, samples=train).model


def quick_errors(z: Tensor, y: Tensor, groups: list[Group], blocks: Tensor) -> Tensor:
    """The errors (n, N) of a plain kernel that is briefly tuned, without each row's block."""
    prior, rows = Prior.of(groups), torch.arange(len(z))
    some = random_part(rows, effort.TRIAL_ROWS)
    free = tune(z[some], y[some], prior, prior.usual(), effort.TRIAL_EVALUATIONS, math.inf)
    vector = prior.settings(free)
    solved = Solved.of(gram(z, z, vector, prior.factors), vector[-1])
    return left_out(solved.precision, solved.weights(y)[0], Fold(rows, rows, blocks))[0]


def _choose_scale(
    z: Tensor, y: Tensor, groups: list[Group], blocks: Tensor, scales: list[Scale]
) -> Scale:
    rows = random_part(torch.arange(len(z)), effort.TRIAL_ROWS)
    y = y[rows][:, random_part(torch.arange(y.shape[1]), TRIAL_POINTS)]

    def error(scale: Scale) -> float:
        if scale.is_sized and not y.any(1).all():
            return math.inf
        channel = Channel.of(y, scale, MOST_MODES)
        errors = quick_errors(z[rows], channel.coefficients, groups, blocks[rows])
        found = relative_error(channel.restore(channel.coefficients - errors), y).mean()
        return float(found) * (MARGIN if scale == Scale() else 1)

    return scales[0] if len(scales) == 1 else min(scales, key=error)


def _stacked(channels: Sequence[Channel], name: str) -> Tensor:
    parts = [getattr(channel, name) for channel in channels]
    width = max(2, *(part.shape[1] for part in parts))
    return torch.stack([pad(part, (0, width - part.shape[1])) for part in parts], 1)


def _rows_of(data: Dataset, splits: Sequence[Split], samples: Tensor) -> list[Fold]:
    folds = []
    for split in splits:
        train, scored = (torch.isin(samples, each) for each in (split.train, split.validation))
        blocks = units_of(data, split)[samples].unique(return_inverse=True)[1]
        if split.held_out == "tasks and inputs":  # a run is new only without both
            blocks = (blocks + 1).where(train, 0)
        some = random_part(
            scored.nonzero()[:, 0], max(FEWEST_SCORED, SCORED_VALUES // data.sample_values)
        )
        folds.append(Fold(train.nonzero()[:, 0], some, blocks))
    return folds


def build(
    data: Dataset,
    splits: Sequence[Split],
    seconds: float,
    deadline: float = math.inf,
    wanted: Sequence[str] | None = None,
    samples: Tensor | None = None,
    most: int | None = None,
    may_move: bool = True,
) -> Built:
    """On all samples, or on a random part of them if `seconds` allow no more."""
    if reason := obstacle(data):
        raise ValueError(reason)
    count = data.channels or 1
    most = most or effort.affordable_runs(seconds, data.sample_values, count)
    held = random_part(data.counted_samples() if samples is None else samples, most)
    samples = without_copies(data, held)
    rows = data.take(samples)
    scaling = fit_scaling(data, samples)
    reading, axes, groups = choose_features(data.schema, scaling, rows)
    z = features(standardized_inputs(scaling, rows), reading, axes)
    folds = _rows_of(data, splits, samples)
    blocks = units_of(data, splits[0])[samples].unique(return_inverse=True)[1]

    nodes = max(
        FEWEST_NODES, int(max(0.5, 0.25 * seconds) / effort.TRANSFER_SECONDS / len(samples))
    )
    runs = on_one_mesh(rows, scaling.x, nodes, lambda x: may_move and follows(z, groups, blocks, x))
    left = seconds - effort.VALUE_SECONDS * runs.y.numel()
    if not data.shared_points:
        asked = sum(len(fold.scored) for fold in folds) * data.points
        left -= effort.TRANSFER_SECONDS * (asked + runs.y[..., 0].numel() * (runs.moved is None))

    names, wanted = data.schema.titles("y"), wanted or ["auto"] * count
    scales = [possible_scales(*each) for each in zip(runs.y.unbind(2), wanted, names, strict=True)]
    trial = effort.TRIAL_EVALUATIONS * effort.evaluation_seconds(min(len(z), effort.TRIAL_ROWS))
    if (cost := trial * sum(len(each) for each in scales if len(each) > 1)) > max(0.4, left / 2):
        scales, cost = (
            [[likeliest_scale(y, each)] for y, each in zip(runs.y.unbind(2), scales, strict=True)],
            0,
        )
    channels = [
        Channel.of(y, _choose_scale(z, y, groups, blocks, each), MOST_MODES)
        for y, each in zip(runs.y.unbind(2), scales, strict=True)
    ]
    for moved in () if runs.moved is None else runs.moved.unbind(2):
        own = Channel.of(moved, Scale(), MOST_MODES)
        table = own.table * own.unit
        table[:, 0] += own.shift
        channels.append(own._replace(table=table))
    coefficients = _stacked(channels, "coefficients")

    rounds = len(folds) + (len(folds) > 1)
    parts = count + (runs.moved is not None)
    shape = len(groups), z.shape[1], coefficients.shape[2] - 1, parts
    plan = effort.choose_plan(left - cost, len(z), rounds, shape)
    edges = [0, len(channels)] if plan.is_pooled else [*range(parts), len(channels)]
    spans, clock = (
        list(map(slice, edges, edges[1:])),
        effort.Clock(deadline, rounds * (len(edges) - 1)),
    )
    averages = []
    for span in spans:
        own_modes = max(channel.table.shape[1] for channel in channels[span])
        averages.append(average(z, coefficients[:, span, :own_modes], groups, folds, plan, clock))

    signs = [sign_of(rows.columns("y")[:, channel]) for channel in range(count)]
    scaling.y = _output_scale(scaling.y, channels[:count], signs)
    model = _assembled(data, runs, channels, list(zip(spans, averages, strict=True)), z)
    model.scaling, model.schema = scaling, replace(data.schema, samples={})
    given = torch.cat([each.double() for each in rows[:2] if each is not None], 1)
    model.branches.runs, model.branches.reading, model.branches.axes = given, reading, axes
    for buffer in model.buffers():  # as they are once loaded, so that sums are rounded alike
        buffer.data = buffer.clone(memory_format=torch.contiguous_format)
    if data.shared_points:
        model.points = (data.x if rows.mask is None else data.x[rows.mask.any(0)]).double()

    scored, order = torch.cat([fold.scored for fold in folds]).sort()
    width = coefficients.shape[2]
    errors = torch.cat(
        [pad(each.errors, (0, width - each.errors.shape[2])) for each in averages], 1
    )
    held_out = coefficients[scored] - errors[order]
    variances = torch.cat([each.variances for each in averages], 1)[order]
    spread = (variances.sqrt() * held_out[..., 0].clamp(max=60).exp())[:, :count]
    notes = [
        f"Learning {name} {KINDS[channel.scale.kind]}{SIGNS[sign]}."
        for name, channel, sign in zip(names, channels, signs, strict=False)
        if channel.scale != Scale()
    ]
    y = _physical(model.eval(), held_out, rows, scored)
    return Built(model, held, samples[scored], y, spread, notes)


def likeliest_scale(y: Tensor, scales: list[Scale]) -> Scale:
    """Without a trial: another scale only for values that span decades."""
    low, high = y.abs().amax(1).aminmax()
    logs = [scale for scale in scales if scale.knee and (y.min() > 0 or y.max() < 0)]
    return (logs or scales[1:] or scales)[0] if high > 30 * low else scales[0]


def follows(z: Tensor, groups: list[Group], blocks: Tensor, moved: Tensor) -> bool:
    rows = random_part(torch.arange(len(z)), effort.TRIAL_ROWS)
    motion = moved[rows][:, random_part(torch.arange(moved.shape[1]), TRIAL_POINTS)].flatten(1)
    errors = quick_errors(z[rows], motion := motion - motion.mean(0), groups, blocks[rows])
    return bool(errors.norm() < UNEXPLAINED_MOTION * motion.norm())


def _output_scale(old: Affine, channels: Sequence[Channel], signs: list[int]) -> Affine:
    shift, unit, knee = zip(*((c.shift, c.unit, c.scale.knee) for c in channels), strict=True)
    if not (any(knee) or any(signs)):
        return Affine(shift, unit, old.low, old.high)
    return OutputScale(shift, unit, old.low, old.high, knee, torch.tensor(signs))


def _assembled(
    data: Dataset,
    runs: Runs,
    channels: Sequence[Channel],
    averages: Sequence[tuple[slice, Average]],
    z: Tensor,
) -> KernelMNO:
    table = _stacked(channels, "table")
    mesh, order = find_factors(runs.nodes)
    banks: dict[int, list[Any]] = {}  # kernels with as many factors have the same ones
    for span, found in averages:
        for term in found.terms:
            banks.setdefault(len(term.tuned.factors), []).append((span, term))
    places = [
        [
            factors,
            [[span.start, span.stop, t.tuned.modes.start, t.tuned.modes.stop] for span, t in terms],
        ]
        for factors, terms in banks.items()
    ]
    layout = {"runs": len(z), "features": z.shape[1], "modes": table.shape[2] - 1, "banks": places}
    layout |= {"nodes": list(order.shape), "mesh": mesh, "stencil": runs.stencil}
    layout["moving"] = runs.moved is not None
    model = KernelMNO(data.alpha_dim, data.u_dim, data.x_dim, data.channels, layout=layout)
    trunk, branches = model.trunk, model.branches
    trunk.nodes, trunk.order, trunk.table = runs.nodes.contiguous(), order, table
    trunk.metric = even_metric(runs.nodes)
    trunk.offsets = table.new_tensor([channel.offset for channel in channels[: data.channels or 1]])
    branches.centres, branches.mean = z, torch.zeros_like(table[0])
    for bank, terms in zip(branches.banks, banks.values(), strict=True):
        bank.settings = torch.stack([term.tuned.settings for _, term in terms])
        bank.factors = terms[0][1].tuned.factors.clone()
        if len(bank.factors) == 1:  # a kernel without blends has zeros for them
            bank.factors.fill_(1)
        bank.variances.zero_()
        for index, (span, term) in enumerate(terms):
            setattr(bank, f"theta_{index}", term.theta.flatten(1))
            bank.variances[index, span] = term.variances
            branches.mean[span, term.tuned.modes] += term.mean
    return model


def _physical(model: KernelMNO, coefficients: Tensor, rows: Samples, chosen: Tensor) -> Tensor:
    """(n, J, C) at the points of the `chosen` rows, and zero at masked ones."""
    scaling = model.scaling
    assert isinstance(scaling, Scaling)
    outputs = [torch.zeros(0, rows.x.shape[-2], model.channels or 1, dtype=torch.float64)]
    step = max(1, (1 << 14) // rows.x.shape[-2]) if rows.x.ndim == 3 else 64
    for own, numbers in (
        zip(coefficients.split(step), chosen.split(step), strict=True) if len(chosen) else ()
    ):
        x = rows.x[None] if rows.x.ndim == 2 else rows.x[numbers]
        x = scaling.x.standardize(x.double()).nan_to_num(0, 0, 0)
        y = model._finished(model.decode(own, x), None, standardized=False)
        outputs.append(y if rows.mask is None else y.where(rows.mask[numbers, :, None], 0))
    return torch.cat(outputs)
