"""Each sample's output as a vector that can be averaged with others, wherever its points lie.

A vector holds the standardized deviation from the training mean, so zero decodes to that mean.
Both are on the scale that the model learns y on.
"""

import heapq
import itertools

import torch
from torch import Tensor

from mno_ext.data import Dataset, Samples
from mno_ext.models import Scaling
from mno_ext.models.datasets import physical_outputs, warped_outputs

# A sample is interpolated from at most this many of its points, with at most this many terms.
FIT_POINTS, TERMS = 512, 256
# Samples on which the smoothing is chosen, and points from which a scattered mean is fitted.
_TUNING_SAMPLES, _MEAN_POINTS = 12, 1 << 14
_ROUNDING = 1e-6  # of float32 sums, relative to the trace, which bounds the largest eigenvalue
_BASIS_POINTS = 1 << 12  # points at a time, so that the basis stays in cache


class Series:
    """Penalised least squares in Chebyshev polynomials of x, one sample at a time."""

    def __init__(self, data: Dataset, scaling: Scaling, points: int) -> None:
        self.standardize = scaling.x.standardize
        self.low = self.standardize(scaling.x.low)
        self.span = self.standardize(scaling.x.high) - self.low
        self.degrees = _lowest_degrees(self.span > 0, min(TERMS, 4 * points))  # (M, d)
        self.points = min(points, FIT_POINTS)
        self.order = torch.rand(data.points, generator=torch.Generator().manual_seed(0))
        self.roughness = 1 + self.degrees.float().norm(dim=1)
        self.penalty = 1e-3 * self.roughness**2

    def basis(self, x: Tensor) -> Tensor:
        """(..., J, d) -> (..., M, J), in float32."""
        place = (self.standardize(x.double()) - self.low) / self.span
        angles = (2 * place - 1).nan_to_num().clamp(-1, 1).acos().float()
        product = torch.ones(())
        for axis, degrees in enumerate(self.degrees.T):
            table = torch.arange(int(degrees.max()) + 1)[:, None] * angles[..., None, :, axis]
            product = table.cos_().index_select(-2, degrees).mul_(product)
        return product

    def observed(self, chunk: Samples, values: Tensor, points: int) -> tuple[Tensor, Tensor]:
        """The basis (B, M, P) and `values` (B, P, C) at some points; zero where masked."""
        mask = torch.ones(values.shape[:2], dtype=torch.bool) if chunk.mask is None else chunk.mask
        picked = (self.order + mask).topk(points).indices
        rows = torch.arange(len(values))[:, None]
        basis = self.basis(chunk.x.expand(len(values), -1, -1)[rows, picked])
        counts = mask[rows, picked]
        values = values[rows, picked].masked_fill(~counts[..., None], 0)
        return basis.mul_(counts[:, None]), values.float()

    def tune(self, basis: Tensor, values: Tensor) -> None:
        """Choose the penalty that best predicts a fifth of the points from the others."""
        held = torch.arange(self.points) % 5 == 0
        known = basis[..., ~held]
        gram, moments = known @ known.mT, known @ values[:, ~held]

        def error(penalty: Tensor) -> float:
            predicted = basis[..., held].mT @ _solve(gram, moments, penalty)
            return float((predicted - values[:, held]).square().sum())

        choices = itertools.product((1e-7, 1e-5, 1e-3, 1e-1), (2, 4, 6))
        self.penalty = min((size * self.roughness**power for size, power in choices), key=error)

    def fit(self, basis: Tensor, values: Tensor) -> Tensor:
        """What `observed` returns -> coefficients (B, M, C)."""
        return _solve(basis @ basis.mT, basis @ values, self.penalty)

    def evaluate(self, coefficients: Tensor, x: Tensor) -> Tensor:
        """(B, M, C) -> (B, J, C)."""
        pieces = x.split(max(1, _BASIS_POINTS // (len(x) if x.ndim == 3 else 1)), dim=-2)
        return torch.cat([coefficients.mT @ self.basis(piece) for piece in pieces], -1).mT


def _solve(gram: Tensor, moments: Tensor, penalty: Tensor) -> Tensor:
    """(gram + penalty)^-1 moments, with enough more on the diagonal to outweigh rounding."""
    gram = gram.clone()
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    diagonal += penalty + _ROUNDING * diagonal.sum(-1, keepdim=True)
    factor = torch.linalg.cholesky(gram.mT)  # the transpose is in LAPACK's order
    halfway = torch.linalg.solve_triangular(factor, moments, upper=False)
    return torch.linalg.solve_triangular(factor.mT, halfway, upper=True)


def _lowest_degrees(varies: Tensor, count: int) -> Tensor:
    """Up to `count` tuples of degrees with the smallest norm, zero on axes that do not vary."""
    origin = (0,) * len(varies)
    queue, seen, found = [(0, origin)], {origin}, list[tuple[int, ...]]()
    while queue and len(found) < count:
        _, degrees = heapq.heappop(queue)
        found.append(degrees)
        for axis in varies.nonzero()[:, 0].tolist():
            higher = (*degrees[:axis], degrees[axis] + 1, *degrees[axis + 1 :])
            if higher not in seen:
                seen.add(higher)
                heapq.heappush(queue, (sum(k * k for k in higher), higher))
    return torch.tensor(found)


def typical_points(data: Dataset, samples: Tensor) -> int:
    """The median number of points that count in these samples."""
    return int(data.point_counts()[samples].median())


class Fields:
    """Outputs on shared points: a vector is the values, with masked ones interpolated."""

    def __init__(self, data: Dataset, train: Tensor, scaling: Scaling) -> None:
        self.data, self.shift, self.scale = data, scaling.y.shift, scaling.y.scale
        self.series: Series | None = None
        self.note, self.scaling = "", scaling
        if self._fit_mean(train, scaling):
            self.series = Series(data, scaling, typical_points(data, train))
            self.series.tune(*self.observed(data.take(train[:_TUNING_SAMPLES]), self.series.points))
            self.note = (
                "Samples differ in their points, so the mean and the nearest neighbour interpolate "
                f"with {len(self.series.degrees)} polynomials, from up to {self.series.points} "
                "points of a sample. That limits them on sharp fields."
            )

    def _fit_mean(self, train: Tensor, scaling: Scaling) -> bool:
        """Fit the mean, and say whether samples differ in their points."""
        total = torch.zeros(self.data.points, len(self.scale), dtype=torch.float64)
        counts = torch.zeros(self.data.points, 1)
        for chunk in self.data.chunks(train):
            y = self._outputs(chunk)
            if chunk.mask is None:
                total, counts = total + y.sum(0), counts + len(y)
            else:
                total += y.masked_fill(~chunk.mask[..., None], 0).sum(0)
                counts += chunk.mask.sum(0)[:, None]
        self.mean = torch.where(counts > 0, total / counts, self.shift)
        return bool(((counts > 0) & (counts < len(train))).any())

    def _outputs(self, chunk: Samples) -> Tensor:
        assert chunk.y is not None
        return warped_outputs(self.scaling, chunk, chunk.y)

    def _deviations(self, chunk: Samples) -> Tensor:
        return (self._outputs(chunk) - self.mean).div_(self.scale).float()

    def observed(self, chunk: Samples, points: int) -> tuple[Tensor, Tensor]:
        """`Series.observed` for the chunk's deviations."""
        assert self.series is not None
        return self.series.observed(chunk, self._deviations(chunk), points)

    def encode(self, samples: Tensor) -> Tensor:
        """(S,) sample numbers -> (S, F) vectors."""
        chunks = self.data.chunks(samples, at_most=len(samples) if self.series is None else 4)
        return torch.cat([self._encode(chunk).flatten(1) for chunk in chunks])

    def _encode(self, chunk: Samples) -> Tensor:
        values = self._deviations(chunk)
        if chunk.mask is None:
            return values
        if self.series is None:
            return values.masked_fill_(~chunk.mask[..., None], 0)
        coefficients = self.series.fit(*self.series.observed(chunk, values, self.series.points))
        filled = self.series.evaluate(coefficients, chunk.x)
        return torch.where(chunk.mask[..., None], values, filled)

    def decode(self, vectors: Tensor, chunk: Samples) -> Tensor:
        """(B, F) -> (B, J, C) at the chunk's points, in physical units."""
        warped = (vectors.unflatten(1, (-1, len(self.scale))) * self.scale).add_(self.mean)
        return physical_outputs(self.scaling, chunk, warped)


class ScatteredFields(Fields):
    """Outputs on each sample's own points: a vector is the coefficients of a series."""

    series: Series

    def _fit_mean(self, train: Tensor, scaling: Scaling) -> bool:
        points = typical_points(self.data, train)
        series, each = Series(self.data, scaling, points), min(points, 32)
        gram, moments = torch.zeros(()), torch.zeros(())
        for chunk in self.data.chunks(train[: _MEAN_POINTS // each], at_most=64):
            basis, y = series.observed(
                chunk, (self._outputs(chunk) - self.shift) / self.scale, each
            )
            pooled = basis.transpose(0, 1).flatten(1)
            gram, moments = gram + pooled @ pooled.T, moments + pooled @ y.flatten(0, 1)
        self.mean = _solve(gram, moments, 0.1 * series.roughness**2)
        return True

    def observed(self, chunk: Samples, points: int) -> tuple[Tensor, Tensor]:
        standardized = (self._outputs(chunk) - self.shift) / self.scale
        basis, values = self.series.observed(chunk, standardized, points)
        return basis, values - (self.mean.T @ basis).mT

    def _encode(self, chunk: Samples) -> Tensor:
        return self.series.fit(*self.observed(chunk, self.series.points))

    def decode(self, vectors: Tensor, chunk: Samples) -> Tensor:
        coefficients = vectors.view(-1, *self.mean.shape) + self.mean
        warped = self.series.evaluate(coefficients, chunk.x) * self.scale + self.shift
        return physical_outputs(self.scaling, chunk, warped)
