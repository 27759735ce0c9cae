"""What a trained rollout records about its data: scaling, support and the states that it knows."""

import copy
from dataclasses import replace

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from mno_ext.data import Dataset, Split
from mno_ext.data.records.signals import time_spans
from mno_ext.data.records.views import between
from mno_ext.data.subsets import random_part
from mno_ext.models import Affine, OutputScale, Scaling, measure_tasks
from mno_ext.models.rollout import Dense, Rollout
from mno_ext.models.rollout.watching import leading_state, remainders, summaries
from mno_ext.training import knowledge, seen
from mno_ext.training.rollout.held import Held
from mno_ext.training.rollout.windows import Coded, Windows
from mno_ext.training.scaling import check_scaling, fit_scaling
from mno_ext.training.support.regions import measure_support

# Steps that give the ranges, and those that the model keeps.
WATCHED_VALUES, WATCHED_ROWS, KEPT_VALUES, KEPT_ROWS = 1 << 22, 1 << 16, 1 << 17, 2048
MARGIN = 0.25  # of a range, by which a rollout may pass it
REACH = 3.0  # how much farther from the kept states it may be than any that was seen
RECORD_REACH, FOLDS = 1.5, 8  # the same, for the distance from the states of other records
LEAST_REACH, LEAST_REMAINDER = 0.5, 0.01  # in standard deviations
# The values of whole records that give the scaling and the support.
LOOKED_VALUES = 1 << 21
# Inversion's statistics come from about so many steps in all, and from no more of one record.
DENSE_STEPS, GRID_STEPS, OTHER_STEPS, LONGEST = 3200, 32, 600, 150


def describe(model: Rollout, data: Dataset, split: Split, forgets: bool) -> None:
    """Give the model what any fitted one has. The scaling of u is none, as it has no fixed
    length."""
    samples = torch.cat([split.train, split.validation]).unique()
    some = random_part(samples, max(64, LOOKED_VALUES // data.sample_values))
    if model.scaling is None:
        fitted = fit_scaling(data, some, warps_u=False)
        u = fitted.u and Affine(0, 1, fitted.u.low.min(), fitted.u.high.max())
        fitted = Scaling(alpha=fitted.alpha, u=u, x=fitted.x, y=fitted.y)
        check_scaling(model, fitted, data, some)
        fitted.y = _on_scale_of_state(model, fitted.y)
        model.scaling, model.schema = (
            fitted.to(model._like().device),
            replace(data.schema, samples={}),
        )
        model.points = knowledge._shared_points(data)
    view = copy.copy(data)
    if data.u is not None and data.u_dim != model.u_dim:  # as when it is adapted
        view.u, view.schema = (
            model.with_training_length(data.u),
            data.schema.having("u", model.schema.u),
        )
    support = measure_support(
        view, random_part(samples, max(256, LOOKED_VALUES // data.sample_values))
    )
    model.support = (
        support if model.support is None or forgets else model.support.joined(support, model.schema)
    )
    seen.remember(model, [(data, samples)], new_tasks=split.held_out != "inputs")


def _on_scale_of_state(model: Rollout, linear: Affine) -> Affine:
    """So that the band of a logarithmic channel is a factor."""
    if (state := model.state).knee is None:
        return linear
    shift, scale, knee = (
        each.cpu().view(-1, model.channels or 1).mean(0)
        for each in (state.shift, state.scale, state.knee)
    )
    sign = ((linear.low >= 0).double() - (linear.high <= 0).double()) * (knee > 0)
    return OutputScale(shift, scale, linear.low, linear.high, knee, sign)


@torch.no_grad()
def record_states(model: Rollout, held: Held, coded: Coded, forgets: bool) -> None:
    """Set the ranges that `judge_rollout` checks, from training and validation."""
    windows = Windows(model, coded, coded.known)
    trained, stepper, length = model.trained, windows.stepper, windows.coded.known.shape[1]
    count = max(256, min(WATCHED_ROWS, WATCHED_VALUES // len(stepper.scales)))
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(windows.starts))[:count])
    first = windows.starts[windows.starts % length == 0][: count // 4]  # often the most extreme
    starts = torch.cat([windows.starts[order], first])
    rows = torch.cat(
        [windows.at(each, 1).pairs(stepper)[0] for each in starts.split(max(16, count // 8))]
    )
    low, high = summaries(rows, trained.spans).aminmax(dim=0)
    margin = MARGIN * (high - low) + 1e-5
    ends = torch.stack([low - margin, high + margin]).to(rows.device)
    kept = rows[: max(8, min(KEPT_ROWS, KEPT_VALUES // rows.shape[1]))].double()
    apart = _apart(model, kept, starts[: len(kept)], length)
    left = remainders(model, held.fixed.to(rows.device), held.signals.to(rows.device))
    remainder = max(LEAST_REMAINDER, 2 * float(left.max()))
    if len(trained.rows) and not forgets:
        ends = torch.stack([ends[0].minimum(trained.ends[0]), ends[1].maximum(trained.ends[1])])
        kept = torch.cat([kept, trained.rows])[
            torch.randperm(len(kept) + len(trained.rows))[: 2 * len(kept)]
        ]
        rows, remainder = torch.cat([rows, trained.rows]), max(remainder, trained.remainder)
    trained.ends, trained.rows, trained.remainder = ends, kept, remainder
    if (near := leading_state(model, kept)) is not None and (
        states := leading_state(model, rows)
    ) is not None:
        farthest = float(KDTree(near.numpy()).query(states.numpy())[0].max())
        trained.reach = max(LEAST_REACH, REACH * farthest, RECORD_REACH * apart)


def _apart(model: Rollout, rows: Tensor, starts: Tensor, length: int) -> float:
    """How far a state may be from those of other records, or of other stretches of a few.

    Where all steps are kept, only this tells how far those of a new record will be.
    """
    if (states := leading_state(model, rows)) is None:
        return 0.0
    records = starts // length
    is_few = len(records.unique()) < FOLDS
    folds = starts % length * FOLDS // length if is_few else records % FOLDS
    found = (
        KDTree(states[folds != k].numpy()).query(states[folds == k].numpy())[0].max()
        for k in folds.unique()
        if (folds != k).any()
    )
    return float(max(found, default=0.0))


def record_statistics(model: Rollout, data: Dataset, split: Split, on_grid: bool) -> None:
    """Those for inversion, from the beginnings of a few held-out records."""
    timing = model.timing
    total = GRID_STEPS if on_grid else DENSE_STEPS if type(model.step) is Dense else OTHER_STEPS
    steps = min(
        LONGEST,
        total // 4,
        (time_spans(data, timing.axis)[:, 1].max() - timing.origin) / timing.interval,
    )
    some = random_part(split.validation, max(2, int(total / max(1, steps))))
    view = between(
        data, timing.axis, np.array([[-np.inf, timing.origin + (steps + 0.01) * timing.interval]])
    )
    model.statistics = (
        measure_tasks(model, view, replace(split, validation=some)) or model.statistics
    )
