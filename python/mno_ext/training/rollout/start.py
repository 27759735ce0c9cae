"""Where a record's first state comes from: a constant, or a part of its inputs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mno_ext.models.rollout.model import padded
from mno_ext.training.inputs import MAX_SCALARS

EXACT = 1e-5  # of a channel's spread, beside rounding
# An input is a start if it is this much nearer to the first frame than the frames' mean is.
NEARER = 0.7
MOST_BLOCKS, LOOKED_VALUES = 256, 1 << 18

Gather = tuple[Tensor, Tensor]  # columns and weights, (places, K)


def start_slack(frames: Tensor) -> Tensor:
    """(C,) for some records (S, T, P, C): rounding, or twice the noise of the measurements.

    Differences of any high order give the same estimate of noise, and of nothing else.
    """
    frames = frames[:, : max(8, LOOKED_VALUES // frames[:, 0].numel())].double()
    frames = frames - frames.nanmean((0, 1))
    sizes = [
        (frames.diff(n, dim=1).square().nanmean((0, 1, 2)) / math.comb(2 * n, n)).sqrt()
        for n in (0, 4, 6)
    ]
    is_noise = (sizes[1] < 1.25 * sizes[2]) & (sizes[2] < 0.3 * sizes[0])
    return EXACT * sizes[0] + 2 * sizes[2].where(is_noise, 0)


def find_start(
    fixed: Tensor, first: Tensor, slack: Tensor, candidates: Sequence[Gather], alpha_dim: int
) -> tuple[dict[str, Any], bool]:
    """The entries of a `Start`, and whether it is exact.

    Args:
        fixed, first: The records' inputs (S, n) and first frames (S, P, C).
        slack: For each channel, the distance at which a start still counts as exact.
        candidates: The inputs that may be a field on the places. With few places, any input may.
    """
    (places, channels), mean = first.shape[1:], first.mean(0)
    most = max([1, *(each.shape[1] for each, _ in candidates)])
    columns = torch.full((places, channels, most), fixed.shape[1])
    weights, offset, is_exact = torch.zeros(places, channels, most).double(), mean.clone(), True
    groups = [slice(None)] if places > MAX_SCALARS else [slice(k, k + 1) for k in range(places)]
    for channel, group in ((c, g) for c in range(channels) for g in groups):
        target = first[:, group, channel]
        tolerance = slack[channel] + 2e-7 * target.abs().max()
        spread, best, error = _distance(target, mean[group, channel]), None, torch.inf
        for own, shares in candidates if places > MAX_SCALARS else _nearest(fixed, target):
            if (found := _distance(target, (fixed[:, own] * shares).sum(2))) < error:
                best, error = (own, shares), found
        if spread <= tolerance and places <= MAX_SCALARS:
            # A value that never varies cannot show which input is which channel's start.
            value = mean[group, channel]
            inputs = ((fixed[:, alpha_dim:] - value).abs().amax(0) <= tolerance).sum()
            rivals = ((first[:, group] - value).abs().amax((0, 1)) <= tolerance).sum()
            best = None if inputs > 1 or rivals > 1 else best
        if best is not None and (
            error < NEARER * spread or (error <= tolerance and best[0].min() >= alpha_dim)
        ):
            (
                columns[group, channel, : best[0].shape[1]],
                weights[group, channel, : best[0].shape[1]],
            ) = best
            offset[group, channel], spread = 0, error
        is_exact &= bool(spread <= tolerance)
    is_kept = torch.ones(padded(fixed).shape[1], dtype=torch.bool).index_fill_(
        0, columns.flatten(), False
    )
    is_kept[:alpha_dim] = True
    entries = {
        "columns": columns.flatten(0, 1),
        "weights": weights.flatten(0, 1),
        "offset": offset.flatten(),
    }
    return entries | {"kept": is_kept[:-1].nonzero()[:, 0]}, is_exact


def _nearest(fixed: Tensor, target: Tensor) -> list[Gather]:
    """Of equally near columns the last, which is in u if any is."""
    if not fixed.shape[1]:
        return []
    column = fixed.shape[1] - 1 - (fixed - target).abs().mean(0).flip(0).argmin()
    return [(column.view(1, 1), torch.ones(1, 1).double())]


def _distance(one: Tensor, other: Tensor) -> float:
    gaps = (one - other).abs()
    return float((gaps / gaps.max().clamp(min=1e-300)).square().mean().sqrt() * gaps.max())


def blocks(spans: Sequence[slice], size: int) -> Iterator[Gather]:
    """Each run of `size` columns in a quantity, and each set of so many that are evenly apart."""
    for span in spans:
        columns = torch.arange(span.start, span.stop)
        if len(columns) % size == 0 and len(columns) <= MOST_BLOCKS * size:
            ways = [
                *columns.view(-1, size),
                *(columns.view(size, -1).T if 1 < size < len(columns) else ()),
            ]
            yield from ((each[:, None], torch.ones(size, 1).double()) for each in ways)
