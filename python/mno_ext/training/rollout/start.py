"""Where a record's first state comes from: a constant, or a part of its inputs."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mno_ext.models.rollout.model import padded
from mno_ext.training.inputs import MAX_SCALARS

EXACT = 1e-5  # of a channel's spread, beside rounding
# An input is a start if it is this much nearer to the first frame than the frames' mean is.
NEARER = 0.7
MOST_BLOCKS = 256

Gather = tuple[Tensor, Tensor]  # columns and weights, (places, K)


def find_start(
    fixed: Tensor, first: Tensor, scale: Tensor, candidates: Sequence[Gather], alpha_dim: int
) -> tuple[dict[str, Any], bool]:
    """The entries of a `Start`, and whether it is exact.

    Args:
        fixed, first, scale: The inputs (S, n), the first frames (S, P, C) and the spread (C,).
        candidates: The inputs that may be a field on the places. With few places, any input may.
    """
    (places, channels), mean = first.shape[1:], first.mean(0)
    most = max([1, *(each.shape[1] for each, _ in candidates)])
    columns = torch.full((places, channels, most), fixed.shape[1])
    weights, offset, is_exact = torch.zeros(places, channels, most).double(), mean.clone(), True
    groups = [slice(None)] if places > MAX_SCALARS else [slice(k, k + 1) for k in range(places)]
    for channel, group in ((c, g) for c in range(channels) for g in groups):
        target = first[:, group, channel]
        tolerance = EXACT * scale[channel] + 2e-7 * target.abs().max()
        spread, best, error = _distance(target, mean[group, channel]), None, torch.inf
        for own, shares in candidates if places > MAX_SCALARS else _nearest(fixed, target):
            if (found := _distance(target, (fixed[:, own] * shares).sum(2))) < error:
                best, error = (own, shares), found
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
