"""The kernel between runs, as a function of their features and of one vector of settings.

    k(z, z') = (1 + sum_i s_i^2 w_i w'_i) prod_f (1 - a_f + a_f m_f(r_f)),

where w is z after a warp of each column, and r_f is the distance over the columns of factor f, each
divided by its length. Two *blends*, which are weighted sums of columns, count as further columns:
outputs often follow a ratio of parameters, which is such a sum of their logarithms. m_f mixes a
Gaussian with Matern functions, so smoothness is a setting too.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Features span about [-1, 1]. They level off at these sizes before and after the warp, so that no
# input can overflow.
_FAR, _FAR_WARPED = 12.0, 30.0
_LEAST_BEND = 1e-3
_TINY = 1e-12  # under a root, which keeps its derivatives finite at a training run
BLENDS = 2
PER_COLUMN, PER_FACTOR = 5 + BLENDS, 4


class Settings(NamedTuple):
    """Views of vectors (..., 7 D + 4 F + 1). Positive numbers are logarithms, and shares logits."""

    sharpness: Tensor  # (..., 1, D): one over the length
    slope: Tensor  # s
    bend: Tensor  # of an exponential warp
    focus: Tensor  # of an asinh warp, which stretches the column around `centre`
    centre: Tensor
    blends: Tensor  # (..., 2, D)
    share: Tensor  # (..., F, 1, 1): a
    rough: Tensor  # the share of the Matern function
    ratio: Tensor  # of the Gaussian's length to the Matern function's
    smooth: Tensor  # the share of Matern 5/2, beside 3/2
    noise: Tensor  # (...,)

    @classmethod
    def of(cls, vector: Tensor, columns: int) -> "Settings":
        own = vector[..., : PER_COLUMN * columns].unflatten(-1, (PER_COLUMN, 1, columns))
        shapes = vector[..., PER_COLUMN * columns : -1].unflatten(-1, (PER_FACTOR, -1, 1, 1))
        views = [*own.unbind(-3)[:5], own[..., 5:, 0, :], *shapes.unbind(-4), vector[..., -1]]
        return cls(*views)

    def places(self, w: Tensor) -> Tensor:
        """(..., n, D + 2): the coordinates in which distances are measured."""
        return torch.cat([w * self.sharpness.exp(), w @ self.blends.mT], -1)


def warped(z: Tensor, bend: Tensor, focus: Tensor, centre: Tensor) -> Tensor:
    """Rising maps of the columns of (n, D) that keep -1 and 1, such as powers and logarithms."""
    bend = bend + (2 * (bend >= 0) - 1) * _LEAST_BEND
    up, down, focus = bend.exp(), (-bend).exp(), focus.exp()
    w = (2 * (bend * z.clamp(-_FAR, _FAR)).exp() - up - down) / (up - down)
    low, high = _asinh(focus * (-1 - centre)), _asinh(focus * (1 - centre))
    w = _asinh(focus * (w.clamp(-_FAR_WARPED, _FAR_WARPED) - centre))
    return (2 * w - low - high) / (high - low)


def _asinh(values: Tensor) -> Tensor:
    return (values + (values * values + 1).sqrt()).log()  # onnxruntime has no asinh in float64


def squared_distances(first: Tensor, second: Tensor, factors: Tensor) -> Tensor:
    """(..., F, A, B) for rows (..., A, D) and (..., B, D). `factors` (F, D) is 1 or 0."""
    own = first.unsqueeze(-3) * factors[:, None]
    sizes = (first * first @ factors.T).mT[..., None] + (second * second @ factors.T).mT[
        ..., None, :
    ]
    return sizes - 2 * own @ second.mT.unsqueeze(-3)


class Profile(NamedTuple):
    """The terms of m(r), each (..., F, A, B)."""

    gauss: Tensor
    matern: Tensor
    reach: Tensor  # the distance in lengths of the Matern function
    decay: Tensor  # exp(-reach)

    @classmethod
    def of(cls, squares: Tensor, settings: Settings) -> "Profile":
        squares = squares.clamp(max=400.0) + _TINY  # subnormal numbers would be slow
        reach = (squares.abs().sqrt() * settings.ratio.exp()).clamp(max=200.0)
        decay = (-reach).exp()
        matern = decay * (1 + reach * (1 + reach * (settings.smooth.sigmoid() / 3)))
        return cls((-0.5 * squares).exp(), matern, reach, decay)

    def mixed(self, settings: Settings) -> Tensor:
        return self.gauss + settings.rough.sigmoid() * (self.matern - self.gauss)


def kernel(first: Tensor, second: Tensor, vector: Tensor, factors: Tensor) -> Tensor:
    """(..., A, B) for features (A, D) and (B, D), and settings (..., P)."""
    at = Settings.of(vector, first.shape[-1])
    first, second = (warped(z, at.bend, at.focus, at.centre) for z in (first, second))
    squares = squared_distances(at.places(first), at.places(second), factors)
    terms = 1 + at.share.sigmoid() * (Profile.of(squares, at).mixed(at) - 1)
    product = 1 + (first * (2 * at.slope).exp()) @ second.mT
    for term in terms.unbind(-3):
        product = product * term
    return product


def own_variance(z: Tensor, vector: Tensor) -> Tensor:
    """(..., n): the diagonal of `kernel(z, z, ...)`."""
    at = Settings.of(vector, z.shape[-1])
    return 1 + (warped(z, at.bend, at.focus, at.centre) * at.slope.exp()).square().sum(-1)


def gram(first: Tensor, second: Tensor, vector: Tensor, factors: Tensor) -> Tensor:
    """`kernel` for one vector of settings, in pieces that stay in the cache."""
    step = max(32, (1 << 18) // (len(factors) * max(1, len(second))))
    return torch.cat([kernel(piece, second, vector, factors) for piece in first.split(step)])


def cholesky(matrix: Tensor, noise: Tensor) -> Tensor:
    """`matrix` gets the noise, or more if rounding has made it indefinite."""
    added = noise.exp()
    while True:
        matrix.diagonal().add_(added)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not (failed and added < 1):
            return factor
        added = 10 * added
