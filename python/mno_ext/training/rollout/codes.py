"""The units in which a step sees its inputs and the state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mno_ext.models import choose_knees, warp

# A field of more values is reduced to its leading patterns: until this share of its variation is
# left, or the rest is noise, but to no more than so many.
UNREDUCED, LEFT, MOST_PATTERNS = 16, 3e-4, 64
PATTERN_ROWS = 1024


class Part(NamedTuple):
    """Some columns that belong together."""

    title: str
    size: int
    is_field: bool


def moments(values: Tensor, is_field: bool) -> tuple[Tensor, Tensor]:
    """The shift and scale of each column of (n, columns). A field has one scale."""
    size = values.abs().amax(0).clamp(min=1e-300)
    size = size.max().expand_as(size) if is_field else size
    mean = (values / size).mean(0)
    variance = (values / size - (mean.mean() if is_field else mean)).square().mean(0)
    std = (variance.mean().expand_as(mean) if is_field else variance).sqrt()
    return mean * size, torch.where(std > 1e-7, std * size, size.where(size > 1e-300, 1))


def patterns(rows: Tensor) -> Tensor:
    """(columns, r) for centred rows, scaled so that the first coefficient has a variance of 1."""
    generator, count = torch.Generator().manual_seed(0), MOST_PATTERNS + 16
    rows = rows[torch.randperm(len(rows), generator=generator)[:PATTERN_ROWS]]
    sketch = torch.randn(len(rows), min(count, *rows.shape), generator=generator, dtype=rows.dtype)
    span = torch.linalg.qr(rows.T @ (rows @ torch.linalg.qr(rows.T @ sketch).Q)).Q
    _, values, turn = torch.linalg.svd(rows @ span, full_matrices=False)
    energy = rows.square().sum().clamp(min=1e-300)
    needed = 1 + int((1 - values.square().cumsum(0) / energy > LEFT**2).sum())
    if values[-1] > 0.6 * values[len(values) // 2] and len(values) > UNREDUCED:  # they end in noise
        needed = min(needed, max(1, int((values > 1.5 * values[len(values) // 2]).sum())))
    size = values[0] / len(rows) ** 0.5
    return (span @ turn.T)[:, : min(needed, MOST_PATTERNS)] / (size if size > 0 else 1)


def input_code(
    rows: Tensor, parts: Sequence[Part], reduces: bool, warps: bool
) -> tuple[dict[str, Any], list[Part]]:
    """The entries of a `Code` for examples (n, columns), and its own parts."""
    shifts = scales = knees = [rows[0, :0]]
    bases, coded = list[Tensor | int](), []
    for part, values in zip(parts, rows.split([each.size for each in parts], 1), strict=False):
        knee = choose_knees(values) if warps and not part.is_field else torch.zeros_like(values[0])
        shift, scale = moments(values := warp(values, knee), part.is_field)
        if reduces and part.is_field and part.size > UNREDUCED:
            bases.append(own := patterns((values - shift) / scale))
            coded.append(part._replace(size=own.shape[1]))
        else:
            shift = shift.mean().expand_as(shift) if part.is_field else shift
            bases.append(part.size)
            coded.append(part)
        shifts, scales, knees = [*shifts, shift], [*scales, scale], [*knees, knee]
    knee, basis = torch.cat(knees), None
    if any(isinstance(each, Tensor) for each in bases):
        basis = torch.block_diag(
            *(torch.eye(b).double() if isinstance(b, int) else b for b in bases)
        )
    return {
        "shift": torch.cat(shifts),
        "scale": torch.cat(scales),
        "knee": knee if knee.any() else None,
        "basis": basis,
    }, coded


def state_code(frames: Tensor, logarithmic: Sequence[bool], reduces: bool) -> dict[str, Any]:
    """For examples (n, P, C)."""
    least = (
        frames.abs()
        .where(frames != 0, torch.inf)
        .flatten(0, 1)
        .quantile(0.01, 0, interpolation="lower")
        if any(logarithmic)
        else 0
    )
    knee = (least * torch.tensor(logarithmic).double()).nan_to_num(0, 0, 0)
    values = warp(frames, knee)
    shift, scale = moments(values.flatten(0, 1), is_field=False)
    shift, scale, knee = (each.expand(frames.shape[1:]).flatten() for each in (shift, scale, knee))
    basis, values = None, values.flatten(1)
    if reduces and len(shift) > UNREDUCED and frames.shape[1] > 1:
        shift = values.mean(0)
        basis = patterns((values - shift) / scale)
    return {
        "shift": shift.clone(),
        "scale": scale.clone(),
        "knee": knee.clone() if knee.any() else None,
        "basis": basis,
    }
