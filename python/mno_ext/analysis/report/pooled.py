"""Kernel ridge regression in alpha, u and x together, for samples that differ in their points.

Interpolating each sample alone misses what lies between its points. Here all samples fit one
function, sum_ij A_ij phi_i(alpha, u) psi_j(x), where phi are the leading eigenfunctions of the
input kernel and psi are polynomials, so they fill in each other's gaps.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from mno_ext.analysis.report.fields import Fields, Series
from mno_ext.analysis.report.regression import Factors, KernelRidge, select

POINTS, _MOST_SAMPLES, _FEWEST_SAMPLES = 128, 1000, 64  # points of each sample
_BASIS_VALUES = 3 << 23  # the polynomials at all of those points: 100 MB
_EIGENFUNCTIONS = 256
_SMOOTHNESS = 3  # a polynomial's prior variance falls as this power of its degree
# Lengths tuned on interpolated samples come out too long, since they smooth away that error.
_LONGEST = 4.0
_RIDGES = [10.0**-power for power in range(8)]
_STEPS = 5, 40  # of conjugate gradients for each ridge: more where they are cheap


def fit_pooled(
    fields: Fields, train: Tensor, held: Tensor, known: Factors, queries: Factors, like: KernelRidge
) -> tuple[Tensor, int, KernelRidge]:
    """Vectors for the `held` samples, the number of `train` samples used, and the kernel.

    The ridge falls until the error on `held` rises, much as a model keeps its best weights.
    """
    series = fields.series
    assert series is not None
    points = min(series.points, POINTS)
    each = points * len(series.degrees) * max(1, len(fields.scale) // 4)
    train = train[: max(_FEWEST_SAMPLES, min(_MOST_SAMPLES, _BASIS_VALUES // each))]
    known = select(known, slice(len(train)))
    lengths = {name: min(length, _LONGEST) for name, length in like.lengths.items()}
    kernel = KernelRidge(lengths, "Matérn 5/2", ridge=0.0)
    variances, phi = torch.linalg.eigh(kernel.matrix(known, known))
    kept = slice(-min(_EIGENFUNCTIONS, int((variances > 1e-13 * variances[-1]).sum())), None)
    variances, phi = variances[kept], phi[:, kept]
    held_phi = (kernel.matrix(queries, known) @ phi / variances).float()

    held_basis, held_values = _observed(fields, series, held, points)
    basis, values = _observed(fields, series, train, points)
    fits: list[tuple[float, float, Tensor]] = []
    for ridge, weights in _ridge_path(phi.float(), variances.float(), basis, values, series):
        coefficients = torch.einsum("si,icm->smc", held_phi, weights)
        misfit = (coefficients.mT @ held_basis - held_values).flatten(1).norm(dim=1).sum()
        fits.append((float(misfit.nan_to_num(torch.inf)), ridge, coefficients))
        if len(fits) > 3 and fits[-1][0] > fits[-2][0]:
            break
    _, ridge, coefficients = min(fits, key=lambda fit: fit[0])
    return fields.from_series(coefficients), len(train), KernelRidge(lengths, kernel.shape, ridge)


def _observed(
    fields: Fields, series: Series, samples: Tensor, points: int
) -> tuple[Tensor, Tensor]:
    """The polynomials (S, M, P) and the deviations (S, C, P) at some points of each sample."""
    basis = torch.empty(len(samples), len(series.degrees), points)
    values = torch.empty(len(samples), len(fields.scale), points)
    start = 0
    for chunk in fields.data.chunks(samples, at_most=16):
        some_basis, some_values = fields.observed(chunk, points)
        rows = slice(start, start := start + len(some_basis))
        basis[rows], values[rows] = some_basis, some_values.mT
    return basis, values


def _ridge_path(
    phi: Tensor, variances: Tensor, basis: Tensor, values: Tensor, series: Series
) -> Iterator[tuple[float, Tensor]]:
    """Each ridge, and its A as (eigenfunctions, C, M). Every solve starts from the one before."""
    # If all samples had the same points, the normal equations would be diagonal in this rotation.
    # That diagonal is the preconditioner.
    prior = series.roughness.double() ** (-_SMOOTHNESS / 2)
    some = basis[:256]
    gram = sum((part @ part.T for part in some), torch.zeros(())).double() / len(some)
    diagonal, rotation = torch.linalg.eigh(prior[:, None] * gram * prior)
    diagonal, rotation = diagonal.clamp(min=0).float(), (prior[:, None] * rotation).float()

    def moments(at_points: Tensor) -> Tensor:
        return torch.tensordot(phi.T, at_points @ basis.mT, 1) @ rotation

    def normal(weights: Tensor) -> Tensor:
        return moments(torch.tensordot(phi, weights @ rotation.T, 1) @ basis)

    right = moments(values)
    weights = torch.zeros_like(right)
    steps = min(_STEPS[1], _STEPS[0] * max(1, _BASIS_VALUES // (2 * basis.numel())))
    for ridge in _RIDGES:
        penalty = (ridge / variances)[:, None, None]
        weights = _descend(normal, penalty, diagonal + penalty, right, weights, steps)
        yield ridge, weights @ rotation.T


def _descend(
    normal: Callable[[Tensor], Tensor],
    penalty: Tensor,
    diagonal: Tensor,
    right: Tensor,
    weights: Tensor,
    steps: int,
) -> Tensor:
    """Preconditioned conjugate gradients for normal(weights) + penalty * weights = right."""
    residual = right - normal(weights) - penalty * weights
    direction = residual / diagonal
    size = (residual * direction).sum()
    for _ in range(steps):
        image = normal(direction) + penalty * direction
        if not (curvature := (direction * image).sum()) > 1e-30:
            break
        weights = weights + size / curvature * direction
        residual = residual - size / curvature * image
        previous, size = size, (residual.square() / diagonal).sum()
        direction = residual / diagonal + size / previous * direction
    return weights
