"""Fit the size of a sample's output as a function of its inputs."""

import torch
from torch import Tensor

from mno_ext.models import Affine, Radial, Scaling
from mno_ext.models.scaling import products
from mno_ext.schema import Schema
from mno_ext.training.decades import SIZES_SPAN, spans_decades
from mno_ext.training.inputs import MAX_SCALARS, pieces

# The knee of u's size, relative to the small sizes. Over four decades, the networks then read
# sizes that differ by a factor of 3.
KNEE = 0.01
# A power of u's size this close to a whole number is that number.
WHOLE_POWER = 0.2
# An input counts if it explains this much of the variance of log size, and this share of it.
LEAST_VARIANCE, LEAST_SHARE = 0.2, 0.25
# Distinct rows for each direction of an input that is used, and the least variance of one.
ROWS_PER_DIRECTION, FAINT = 6, 1e-4


def radial(schema: Schema, affine: Affine, u: Tensor) -> Radial | None:
    """`affine`, but radial in the pieces of the examples `u` (S, q) whose size spans decades."""
    parts, u = pieces(schema, "u", u), u.double()
    weights = torch.zeros_like(affine.shift)
    for part, is_function in parts:
        peaks = u[:, part].abs().amax(0)
        inverse = (1 / (peaks.max() if is_function else peaks)).nan_to_num(posinf=0)
        if spans_decades(sizes := (u[:, part] * inverse).norm(dim=1), SIZES_SPAN):
            weights[part] = inverse / (KNEE * sizes[sizes > 0].quantile(0.05))
    if not (chosen := weights > 0).any():
        return None
    knee = None if affine.knee is None else affine.knee * ~chosen
    found = Radial(affine.shift, affine.scale, affine.low, affine.high, knee, weights)
    unit = weights.where(chosen, 1)
    warped = found.warped(u) * unit  # so that no square overflows
    spread = warped.std(0, correction=0)
    for part, is_function in parts:
        if is_function:
            spread[part] = spread[part].square().mean().sqrt()
    found.shift.copy_((warped.mean(0) / unit).where(chosen, affine.shift))
    found.scale.copy_((spread / unit).where(chosen & (spread > 0), affine.scale))
    return found


def _slopes(rows: Tensor, values: Tensor) -> Tensor:
    """Least squares in the leading directions of `rows`; zeros if they explain little."""
    count, rows, values = len(rows.unique(dim=0)), rows - rows.mean(0), values - values.mean()
    left, sizes, right = torch.linalg.svd(rows, full_matrices=False)
    rank = min(int((sizes**2 > FAINT * sizes[0] ** 2).sum()), count // ROWS_PER_DIRECTION + 1)
    slopes = (values @ left[:, :rank] / sizes[:rank]) @ right[:rank]
    before = values.square().mean()
    after = (values - rows @ slopes).square().mean() * count / max(1, count - rank - 1)
    return slopes * (before - after >= max(LEAST_VARIANCE, LEAST_SHARE * float(before)))


def fit_growth(
    scaling: Scaling, alpha: Tensor | None, u: Tensor | None, sizes: Tensor, linear_in_u: bool
) -> Tensor:
    """`OutputScale.growth`, from some samples' inputs and the sizes (S, C) that are not zero.

    If y is `linear_in_u`, it may only grow in proportion to u, which keeps it so.
    """
    empty = sizes[:, :0]
    tasks = empty if scaling.alpha is None or alpha is None else scaling.alpha.standardize(alpha)
    inputs = empty if scaling.u is None or u is None else scaling.u.standardize(u)
    divisor = sizes.new_zeros(len(sizes), 1)
    if isinstance(scaling.u, Radial):
        divisor = scaling.u.divisor(inputs).log()
    pairs = products(tasks) if tasks.shape[1] <= MAX_SCALARS else empty
    # The first is about the logarithm of u's own size, of which y is a power.
    groups = [divisor + divisor.log1p(), tasks, inputs * (not linear_in_u), pairs]
    features, columns = torch.cat([divisor, tasks, inputs, pairs], 1), []
    for size in sizes.T:
        logs = size[kept := size > 0].log()
        slopes = _fit_groups([each[kept] for each in groups], logs)
        level = (logs - features[kept] @ slopes).mean().nan_to_num()
        columns.append(torch.cat([level[None], slopes]))
    growth = torch.stack(columns, 1)
    plain = len(growth) - pairs.shape[1]
    return growth if growth[plain:].any() else growth[:plain]


def _fit_groups(groups: list[Tensor], logs: Tensor) -> Tensor:
    """Each group in turn explains what the others leave."""
    slopes = [each.new_zeros(each.shape[1]) for each in groups]
    for index in 2 * [*range(len(groups))]:
        if groups[index].any():
            slopes[index].zero_()
            rest = logs - torch.cat(groups, 1) @ torch.cat(slopes)
            slopes[index] = _slopes(groups[index], rest)
    whole = slopes[0].round()
    slopes[0] = whole.where((whole - slopes[0]).abs() < WHOLE_POWER, slopes[0])
    return torch.cat(slopes)
