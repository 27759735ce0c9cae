"""From alpha and u to the few columns that a kernel compares."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mno_ext.data import Samples
from mno_ext.models import Scaling, warp
from mno_ext.schema import INPUTS, Schema
from mno_ext.training.inputs import pieces

MOST_COMPONENTS = 128  # of a field
MOST_NUMBERS = 64  # in one piece; more are treated like a field
LOG_RATIO = 1.5  # a number of one sign that spans this starts from its logarithm
_NEGLIGIBLE = 1e-5  # a component's spread, relative to the first one's


@dataclass(frozen=True)
class Group:
    """The features of one quantity."""

    kind: Literal["number", "label", "field"]
    columns: slice
    straight: float = 0.0  # the bend that undoes the logarithm of a number that has one
    spreads: Tensor | None = None  # of a field's components


class Features(NamedTuple):
    """The arguments of `models.kernel.model.features`, and what its columns are."""

    reading: Tensor
    axes: Tensor
    groups: list[Group]


def principal_components(rows: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The spreads (r,) and the axes (r, columns) of centred rows; approximate if they are many."""
    if min(rows.shape) > 2 * most:
        generator = torch.Generator().manual_seed(0)
        span = rows @ torch.randn(rows.shape[1], most + 8, dtype=rows.dtype, generator=generator)
        span = rows @ (rows.T @ torch.linalg.qr(span).Q)
        reduced = torch.linalg.qr(span).Q.T @ rows
    else:
        reduced = rows
    if reduced.shape[1] > reduced.shape[0]:  # LAPACK is several times faster on a tall matrix
        axes, spreads, _ = torch.linalg.svd(reduced.T, full_matrices=False)
        axes = axes.T
    else:
        _, spreads, axes = torch.linalg.svd(reduced, full_matrices=False)
    return spreads[:most] / math.sqrt(len(rows)), axes[:most]


def standardized_inputs(scaling: Scaling, rows: Samples) -> Tensor:
    roles = [role for role in INPUTS if getattr(rows, role) is not None]
    return torch.cat([getattr(scaling, r).standardize(rows.columns(r).double()) for r in roles], 1)


def _quantities(schema: Schema, rows: Samples) -> Iterator[tuple[str, str, slice]]:
    """The role, the kind and the columns of each."""
    for role in (role for role in INPUTS if getattr(rows, role) is not None):
        labels = [span for quantity, span in schema.spans(role) if quantity.labels]
        for span, is_field in pieces(schema, role, rows.columns(role)):
            size = span.stop - span.start
            if span in labels:
                yield role, "label", span
            elif (is_field and size > 1) or size > MOST_NUMBERS:
                yield role, "field", span
            else:
                yield from ((role, "number", slice(i, i + 1)) for i in range(span.start, span.stop))


def choose_features(schema: Schema, scaling: Scaling, rows: Samples) -> Features:
    inputs = standardized_inputs(scaling, rows)
    reading = torch.zeros(3, inputs.shape[1], dtype=torch.float64)
    origin, knee, centre = reading
    blocks, groups = [], list[Group]()
    for role, kind, own in _quantities(schema, rows):
        start = rows.alpha.shape[1] if role == "u" and rows.alpha is not None else 0
        span, affine = slice(start + own.start, start + own.stop), getattr(scaling, role)
        values, straight, spreads = inputs[:, span], 0.0, None
        if not (values.amax(0) - values.amin(0) > 1e-6).any():
            continue
        if kind == "number":
            low, high = rows.columns(role)[:, own].double().aminmax()
            near, far = sorted((abs(float(low)), abs(float(high))))
            if low.sign() == high.sign() and far > LOG_RATIO * near:
                straight = math.copysign(min(4.0, math.log(far / near) / 2), low)
                if affine.knee is None or not affine.knee[own]:  # else the scaling has taken it
                    origin[span] = -affine.shift[own] / affine.scale[own]
                    knee[span] = near / 100 / affine.scale[own]
            low, high = warp(values - origin[span], knee[span]).aminmax()
            centre[span], block = (low + high) / 2, (2 / (high - low)).view(1, 1)
        elif kind == "label":
            low, high = values.aminmax(dim=0)
            centre[span], block = low, (1 / (high - low).where(high > low, math.inf)).diag()
        else:
            centre[span] = values.mean(0)
            most = max(1, min(MOST_COMPONENTS, 2 * len(values) // 3))
            spreads, axes = principal_components(values - centre[span], most)
            kept = spreads > _NEGLIGIBLE * spreads[0]
            spreads, block = spreads[kept], axes[kept].T / (2 * spreads.norm())
        first = groups[-1].columns.stop if groups else 0
        groups.append(Group(kind, slice(first, first + block.shape[1]), straight, spreads))  # type: ignore[arg-type]
        blocks.append(torch.nn.functional.pad(block, (0, 0, span.start, len(centre) - span.stop)))
    if not groups:
        raise ValueError("a kernel needs at least two different tasks or inputs")
    return Features(reading, torch.cat(blocks, 1), groups)
