"""Refuse conditions that contradict the data or each other, before any training."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.run_names import run_names
from mno_ext.data.subsets import bounded_part, random_part
from mno_ext.models.exact.conditions import Condition, Conditions, Face

# Data may differ from a condition by this share of the channel's standard deviation.
TOLERANCE = 0.01
# A face may lie outside the points by this share of the length of its axis.
FARTHEST = 0.5
# With no point on a face, those within this share of the axis must approach its value: be within
# so many standard deviations of it, or differ by less than this share of what farther ones do.
NEAR, APART, NEARER = 0.05, 0.25, 0.8
SAMPLES, POINTS = 64, 4096

Rows = tuple[Any, Any, Tensor, Tensor, Tensor]


def rows_of(data: Dataset, samples: Tensor, points: int, device: Any = "cpu") -> Rows:
    """In float64, at some points: alpha, u, x (1 or B, J, d), y (B, J, C) and which count."""
    alpha, u, x, y, mask = data.take(samples)
    kept = random_part(torch.arange(data.points), points)
    x = (x if x.ndim == 3 else x[None])[:, kept].nan_to_num(0, 0, 0)
    y = torch.zeros(len(samples), len(kept), 1) if y is None else torch.atleast_3d(y)[:, kept]
    counted = torch.ones(y.shape[:2], dtype=torch.bool) if mask is None else mask[:, kept]
    alpha, u = (None if t is None else t.to(device, torch.float64) for t in (alpha, u))
    return alpha, u, x.to(device, torch.float64), y.to(device, torch.float64), counted.to(device)


def transform_parts(
    conditions: Conditions, alpha: Any, u: Any, x: Tensor, y: Tensor, has_channels: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The transform as offset + factor * raw, both like `y`, and in which channels that holds."""
    zero, one, two = (
        conditions.transformed(alpha, u, x, torch.full_like(y, raw), has_channels)
        for raw in (0.0, 1.0, 2.0)
    )
    bend, slope = (
        each.nan_to_num().abs().amax((0, 1)) for each in (two - 2 * one + zero, one - zero)
    )
    return zero, one - zero, bend <= 1e-3 * slope


@torch.no_grad()
def check_conditions(conditions: Conditions, data: Dataset, unlabelled: Sequence[Dataset]) -> None:
    conditions, samples = copy.deepcopy(conditions).cpu(), data.counted_samples()
    rows = rows_of(data, random_part(samples, SAMPLES), POINTS)
    others = [
        rows_of(each, random_part(torch.arange(len(each)), SAMPLES), POINTS) for each in unlabelled
    ]
    points = torch.cat(
        [x.expand(len(y), -1, -1)[counted] for _, _, x, y, counted in (rows, *others)]
    )
    low, high = points.aminmax(dim=0)
    spans, spread = high - low, rows[3][rows[4]].std(0).expand(conditions.count)
    values = [conditions.values(face, *rows[:3]) for face in conditions.faces]
    for face, found in zip(conditions.faces, values, strict=True):
        text, axis = next(iter(face.channels.values())).text, face.axis
        if not abs(face.position - (low + high)[axis] / 2) < (0.5 + FARTHEST) * spans[axis]:
            raise ValueError(
                f"the condition {text!r} is far from the data, whose "
                f"{data.schema.titles('x')[axis]} runs from {low[axis]:g} to {high[axis]:g}"
            )
        if not found[rows[4]].isfinite().all():
            raise ValueError(f"the condition {text!r} is not finite for some samples")
        spread = spread.maximum(found[rows[4]].std(0))
    for first, second in itertools.combinations(conditions.faces, 2):
        if first.axis != second.axis:
            _check_corner(conditions, first, second, rows, spread)
    if data.y is None:
        return
    for some in bounded_part(data, samples).split(max(1, (1 << 20) // data.sample_values)):
        _check_labels(conditions, data, some, spans, spread)
    for face, found in zip(conditions.faces, values, strict=True):
        _check_approach(face, found, rows, spans, spread)


def _allowed(condition: Condition | None, spread: Tensor, values: Tensor) -> Tensor:
    given = None if condition is None else condition.tolerance
    return (TOLERANCE * spread if given is None else given) + 1e-6 * values.abs() + 1e-12


def _check_corner(
    conditions: Conditions, first: Face, second: Face, rows: Rows, spread: Tensor
) -> None:
    alpha, u, x, _, counted = rows
    x = first.project(second.project(x))
    ours, theirs = (conditions.values(face, alpha, u, x)[counted] for face in (first, second))
    for channel in first.channels.keys() & second.channels.keys():
        one, other = first.channels[channel], second.channels[channel]
        gaps = (ours - theirs)[:, channel].abs()
        if all((gaps > _allowed(c, spread[channel], ours[:, channel])).any() for c in (one, other)):
            raise ValueError(
                f"the conditions {one.text!r} and {other.text!r} differ by {gaps.max():.3g} where "
                "they meet. If the solution jumps there, end one with 'within' and a larger number"
            )


def _check_labels(
    conditions: Conditions, data: Dataset, samples: Tensor, spans: Tensor, spread: Tensor
) -> None:
    alpha, u, x, y, counted = rows_of(data, samples, data.points)
    claims: list[tuple[Condition | None, int, Tensor, Tensor]] = []
    for face in conditions.faces:
        values, holds = conditions.values(face, alpha, u, x), face.holds(x, spans)
        claims += [(each, c, values[..., c], holds) for c, each in face.channels.items()]
    if conditions.has_transform:
        offset, factor, _ = transform_parts(conditions, alpha, u, x, y, bool(data.channels))
        if not (offset + factor)[counted].isfinite().all():
            raise ValueError("the transform is not finite at some points of the data")
        pinned = factor.abs() <= 1e-6 * factor[counted].abs().amax(0)
        for c in range(y.shape[2]):
            claims.append((conditions.transforms.get(c), c, offset[..., c], pinned[..., c]))
    for condition, channel, values, holds in claims:
        gaps = (y[..., channel] - values).abs()
        gaps = gaps.where(
            holds & counted & (gaps > _allowed(condition, spread[channel], values)), 0
        )
        if gaps.any():
            row, point = divmod(int(gaps.argmax()), gaps.shape[1])
            at = ", ".join(f"{each:g}" for each in x[row % len(x), point].tolist())
            what = "the transform" if condition is None else repr(condition.text)
            run = run_names(data.schema, data.sample_shape, [int(samples[row])])
            raise ValueError(
                f"the data contradicts {what}: {run} has {data.schema.titles('y')[channel]} = "
                f"{y[row, point, channel]:g} at the point ({at}), not {values[row, point]:g}"
                + ". If that is noise, end the condition with 'within' and its size"
                * bool(condition)
            )


def _among_least(distances: Tensor) -> float:
    return float(random_part(distances, 1 << 16).quantile(0.02))


def _check_approach(face: Face, values: Tensor, rows: Rows, spans: Tensor, spread: Tensor) -> None:
    _, _, x, y, counted = rows
    distances = (x[..., face.axis] - face.position).abs().expand(counted.shape)[counted]
    nearest = _among_least(distances)
    near, far = distances <= nearest, distances > 2 * nearest
    if (face.holds(x, spans) & counted).any() or nearest > NEAR * spans[face.axis] or not far.any():
        return
    far &= distances <= max(6 * nearest, _among_least(distances[far]))
    here, there = ((y - values)[counted][each].square().mean(0).sqrt() for each in (near, far))
    for channel, condition in face.channels.items():
        least = max(APART * spread[channel], NEARER * there[channel], condition.tolerance or 0)
        if here[channel] > least:
            raise ValueError(
                f"the data contradicts {condition.text!r}: the points nearest to that face differ "
                f"from it by {here[channel]:.3g}, and do not approach it. If they miss a thin "
                "layer, end the condition with 'within' and a larger number"
            )
