"""What is known about alpha before any reading: a Gaussian within bounds."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mno_ext.analysis.inversion.limits import as_tensor, as_vector, check_limits
from mno_ext.models import Affine, Surrogate
from mno_ext.models.statistics import principal_axes

# A prior that is not of low rank has a covariance of m x m values.
MAX_FULL_RANK = 1024


class Prior(NamedTuple):
    """alpha = mean + w @ basis with w standard normal, in the units that the networks see."""

    mean: Tensor  # (m,)
    basis: Tensor  # (r, m)
    remainder: Tensor  # (m,), the spread of tasks that the basis leaves out
    low: Tensor  # (m,)
    high: Tensor  # (m,)


def _independent(spread: Tensor) -> Tensor:
    if len(spread) > MAX_FULL_RANK:
        raise ValueError(
            f"alpha has {len(spread)} values, too many to treat as independent (the limit is "
            f"{MAX_FULL_RANK}); give example tasks as the prior"
        )
    return spread.diag()[spread > 0]


def _given(prior: Any, affine: Affine, m: int) -> tuple[Tensor, Tensor]:
    """The mean and basis of a user's prior."""
    if not isinstance(prior, tuple):
        tasks = as_tensor("prior", prior)
        # Two rows are more likely a mean and a spread in a list.
        if tasks.ndim != 2 or tasks.shape[1] != m or len(tasks) < 3 or not tasks.isfinite().all():
            raise ValueError(
                f"prior must be finite example tasks (T, {m}) with T > 2, or a tuple "
                f"(mean, spread); got shape {tuple(tasks.shape)}"
            )
        return principal_axes(affine.standardize(tasks))
    if len(prior) != 2:
        raise ValueError("a prior given as a tuple must be (mean, spread)")
    mean, spread = as_vector("the prior's mean", prior[0], m), as_tensor("the spread", prior[1])
    if not (mean.isfinite().all() and spread.isfinite().all()):
        raise ValueError("the prior's mean and spread must be finite")
    unit = affine.unit(mean)
    if spread.shape != (m, m):
        if (spread < 0).any():
            raise ValueError("the prior's standard deviations cannot be negative")
        return affine.standardize(mean), _independent(as_vector("the spread", spread, m) / unit)
    covariance = spread / unit / unit[:, None]
    variances, vectors = torch.linalg.eigh(covariance)
    rounding = 1e-5 * variances[-1]
    if variances[0] < -rounding or (covariance - covariance.T).abs().max() > rounding:
        raise ValueError("the prior's covariance must be symmetric and positive semi-definite")
    kept = variances > 1e-12 * variances[-1]
    return affine.standardize(mean), (vectors[:, kept] * variances[kept].sqrt()).T


def choose_prior(model: Surrogate, affine: Affine, prior: Any, limits: Tensor) -> Prior:
    """The user's prior and bounds where given, and otherwise those of the training tasks."""
    m, statistics = model.alpha_dim, model.statistics
    assert m is not None
    remainder = torch.zeros(m, dtype=torch.float64)
    bounds = torch.stack([remainder - math.inf, remainder + math.inf])
    if (known := statistics or (None if model.scaling is None else affine)) is not None:
        bounds = torch.stack([known.low.expand(m), known.high.expand(m)])
    bounds = limits.where(~limits.isnan(), bounds)
    check_limits(bounds[0], bounds[1], model.schema)
    low, high = affine.standardize(bounds)
    if prior is not None:
        mean, basis = _given(prior, affine, m)
    elif statistics is not None:
        mean, basis, remainder = statistics.mean, statistics.basis, statistics.remainder
    elif (high - low).isfinite().all():  # the moments of a uniform distribution
        mean, basis = (low + high) / 2, _independent((high - low) / math.sqrt(12))
    else:
        raise ValueError(
            "this model holds nothing about its training tasks; give finite bounds or a prior"
        )

    fixed = low == high
    if fixed.any() and len(basis):  # condition the prior on the values that are known
        tolerance = 1e-6 * float(basis.abs().max())
        inverse = torch.linalg.pinv(basis[:, fixed], atol=tolerance)
        mean = mean + (low - mean)[fixed] @ inverse @ basis
        shares, vectors = torch.linalg.eigh(basis[:, fixed] @ inverse)
        basis = vectors[:, shares < 0.5].T @ basis
        mean, basis, remainder = mean.where(~fixed, low), basis * ~fixed, remainder * ~fixed
    if not basis.any():
        raise ValueError("the prior and the bounds leave alpha no freedom")
    return Prior(mean, basis, remainder, low, high)
