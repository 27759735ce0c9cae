"""The search for a kernel's most probable settings."""

import math
import time
from typing import NamedTuple

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from mno_ext.models.kernel.covariance import (
    BLENDS,
    Profile,
    Settings,
    cholesky,
    squared_distances,
    warped,
)
from mno_ext.training.kernel.prior import LIMIT, Prior

SKETCH = 48  # more columns of y are seen through this many random projections
_STEP = 1e-6  # of the differences that give the slopes of warps


class Solved(NamedTuple):
    """A process on n runs with an unknown constant mean."""

    factor: Tensor  # (n, n): Cholesky's
    precision: Tensor  # the inverse of the covariance, on what is orthogonal to constants
    log_determinant: Tensor  # of the covariance, on the same space

    @classmethod
    def of(cls, matrix: Tensor, noise: Tensor) -> "Solved":
        factor = cholesky(matrix, noise)
        inverse = torch.cholesky_inverse(factor)
        sums = inverse.sum(0)
        total = sums.sum()
        volume = 2 * factor.diagonal().log().sum() + total.log()
        return cls(factor, inverse.addr_(sums, sums / total, alpha=-1), volume)

    def weights(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Theta (n, N) and the mean (N,). Solving loses far fewer digits than `precision` would."""
        both = torch.cholesky_solve(torch.cat([y, torch.ones_like(y[:, :1])], 1), self.factor)
        mean = both[:, :-1].sum(0) / both[:, -1].sum()
        return both[:, :-1] - both[:, -1:] * mean, mean


def misfit(z: Tensor, y: Tensor, vector: Tensor, factors: Tensor) -> tuple[float, Tensor]:
    """Minus the logarithm of the likelihood of y (n, N), up to a constant, and its gradient.

    The mean is integrated out and the variance is the best one. Autograd takes three times as long.
    """
    at, count = Settings.of(vector, z.shape[1]), len(z)
    warps = torch.stack([at.bend, at.focus, at.centre])[:, None]
    nudges = _STEP * torch.eye(4, dtype=z.dtype)[1:, :, None, None]
    w, *moved = warped(z, *(warps + nudges))
    sharpness, slope, share = at.sharpness.exp(), at.slope.exp(), at.share.sigmoid()
    near, linear = at.places(w), w * slope
    squares = squared_distances(near, near, factors)
    profile = Profile.of(squares, at)
    fall = profile.mixed(at).sub_(1)
    terms = (share * fall).add_(1)
    product, trend = terms.prod(0), (linear @ linear.T).add_(1)
    solved = Solved.of(product * trend, at.noise)
    theta = solved.precision @ y
    energy = (theta * y).sum().clamp(min=1e-300)
    value = ((count - 1) * energy.log() + solved.log_determinant) / 2
    by_gram = torch.addmm(
        solved.precision, theta, theta.T, beta=0.5, alpha=(1 - count) / 2 / float(energy)
    )

    by_trend = by_gram * product
    by_linear = 2 * by_trend @ linear
    by_term = by_trend.mul_(trend) / terms.clamp_(min=1e-100)
    rough, smooth = at.rough.sigmoid(), at.smooth.sigmoid()
    by_decay = by_term * profile.decay
    # Through the Matern function, and then through both, by the squared distance.
    by_matern = (profile.reach * -smooth).add_(2 * smooth - 3).mul_(by_decay)
    by_matern *= share * rough * (2 * at.ratio).exp() / 6
    by_square = torch.addcmul(by_matern, by_term * profile.gauss, share * (rough - 1) / 2)
    pulls = by_square.sum(2, keepdim=True) * near - by_square @ near
    by_near, by_blend = (4 * (pulls * factors[:, None]).sum(0)).tensor_split([-BLENDS], 1)
    by_w = by_near * sharpness + by_linear * slope + by_blend @ at.blends

    def total(first: Tensor, second: Tensor) -> Tensor:
        return (first * second).sum((1, 2), keepdim=True)

    parts = (
        (by_near * w * sharpness).sum(0),
        (by_linear * linear).sum(0),
        ((torch.stack(moved) - w) * by_w).sum(1) / _STEP,
        by_blend.T @ w,
        total(by_term, fall) * share * (1 - share),
        total(by_term, profile.matern - profile.gauss) * share * rough * (1 - rough),
        2 * total(by_matern, squares),
        total(by_decay, profile.reach.square()) * share * rough * smooth * (1 - smooth) / 3,
        by_gram.trace() * at.noise.exp(),
    )
    return float(value), torch.cat([part.flatten() for part in parts])


def tune(
    z: Tensor, y: Tensor, prior: Prior, start: Tensor, evaluations: int, deadline: float
) -> Tensor:
    """The free numbers of the most probable settings, as far as the search got."""
    y = y - y.mean(0)
    if not y.any() or len(y) < 3:
        return start
    if y.shape[1] > SKETCH:
        generator = torch.Generator().manual_seed(0)
        y = y @ torch.randn(y.shape[1], SKETCH, dtype=y.dtype, generator=generator)
    y = y / y.norm()

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        free = torch.from_numpy(values)
        value, slopes = misfit(z, y, prior.settings(free), prior.factors)
        value, gradient = value + values @ values / 2, (slopes @ prior.design + free).numpy()
        is_finite = math.isfinite(value) and np.isfinite(gradient).all()
        return (value, gradient) if is_finite else (1e10, np.zeros_like(values))

    def check(_: np.ndarray) -> None:
        if time.perf_counter() > deadline:
            raise StopIteration

    with torch.inference_mode():
        found = scipy.optimize.minimize(
            objective,
            start.numpy(),
            jac=True,
            method="L-BFGS-B",
            bounds=scipy.optimize.Bounds(-LIMIT, LIMIT),
            callback=check,
            options={"maxfun": evaluations, "maxcor": 20, "ftol": 1e-4, "maxls": 8},
        )
    return torch.from_numpy(found.x)
