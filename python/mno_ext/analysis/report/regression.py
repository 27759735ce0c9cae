"""Nearest neighbour and product-kernel ridge regression, tuned by cross-validation.

Inputs are *factors*: a dict from "alpha", "u" or "x" to (n, columns) in float64. Both methods work
on the distances within each factor.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

Factors = dict[str, Tensor]
Fold = tuple[Tensor, Tensor]  # the rows to fit, and the rows to predict

FOLDS = 5
_ENOUGH_HELD_OUT = 120  # further folds are skipped once this many rows were predicted
_TRIALS = 70  # kernels tried at most
# From rough to smooth. A Matern kernel is exp(-r) times a polynomial in r.
_SHAPES = {"Matérn 1/2": (0, 0), "Matérn 3/2": (1, 0), "Matérn 5/2": (1, 1 / 3), "Gaussian": None}


def make_folds(groups: Sequence[Tensor], generator: torch.Generator) -> list[Fold]:
    """Folds whose two sides share no id in any of `groups`, each (n,). There may be none."""
    numbers = []
    for ids in groups:
        distinct, index = ids.unique(return_inverse=True)
        numbers.append(torch.randperm(len(distinct), generator=generator)[index] % FOLDS)
    assigned, folds = torch.stack(numbers), list[Fold]()
    for fold in range(FOLDS):
        fitted, held = (assigned != fold).all(0), (assigned == fold).all(0)
        if fitted.any() and held.any() and sum(len(h) for _, h in folds) < _ENOUGH_HELD_OUT:
            folds.append((fitted.nonzero()[:, 0], held.nonzero()[:, 0]))
    return folds


def select(factors: Factors, rows: Tensor | slice) -> Factors:
    return {name: values[rows] for name, values in factors.items()}


def _distances(first: Factors, second: Factors) -> list[Tensor]:
    return [torch.cdist(first[name], second[name]) for name in first]


def _fold_distances(factors: Factors, rows: Tensor, columns: Tensor) -> list[Tensor]:
    return _distances(select(factors, rows), select(factors, columns))


def _error(predicted: Tensor, values: Tensor) -> float:
    return float((predicted - values).norm(dim=1).sum())


@dataclass(frozen=True)
class Neighbour:
    """The row with the least weighted sum of squared distances."""

    weights: dict[str, float]

    @classmethod
    def tuned(cls, factors: Factors, values: Tensor, folds: list[Fold]) -> "Neighbour":
        distances = [_fold_distances(factors, held, fitted) for fitted, held in folds]

        def error(method: Neighbour) -> float:
            return sum(
                _error(values[fitted[method._nearest(apart)]], values[held])
                for (fitted, held), apart in zip(folds, distances, strict=True)
            )

        powers = itertools.product((0, -1, 1, -2, 2, -3, 3, -5, 5), repeat=len(factors) - 1)
        choices = (dict(zip(factors, [*(4.0**p for p in ps), 1.0], strict=True)) for ps in powers)
        return min(map(cls, choices), key=error)

    def _nearest(self, distances: list[Tensor]) -> Tensor:
        total = torch.zeros_like(distances[0])
        for apart, weight in zip(distances, self.weights.values(), strict=True):
            total.addcmul_(apart, apart, value=weight)
        return total.min(1).indices

    def rows(self, known: Factors, queries: Factors) -> Tensor:
        """The nearest known row for each query."""
        pieces = torch.arange(len(next(iter(queries.values())))).split(64)
        return torch.cat([self._nearest(_distances(select(queries, p), known)) for p in pieces])

    def __str__(self) -> str:
        if len(self.weights) == 1:
            return f"distance in {next(iter(self.weights))}"
        return "weights " + ", ".join(f"{name} {w:.3g}" for name, w in self.weights.items())


@dataclass(frozen=True)
class KernelRidge:
    """Ridge regression with the kernel prod_f k(|f - f'| / length_f) over the factors f."""

    lengths: dict[str, float]
    shape: str
    ridge: float

    @classmethod
    def tuned(cls, factors: Factors, values: Tensor, folds: list[Fold]) -> "KernelRidge":
        """A pattern search over log2 of each length, the shape and log10 of the ridge."""
        inner = [_fold_distances(factors, fitted, fitted) for fitted, _ in folds]
        outer = [_fold_distances(factors, held, fitted) for fitted, held in folds]

        def method(point: tuple[int, ...]) -> KernelRidge:
            *lengths, shape, ridge = point
            named = {name: 2.0**power for name, power in zip(factors, lengths, strict=True)}
            return cls(named, list(_SHAPES)[shape], 10.0**ridge)

        @functools.cache
        def error(point: tuple[int, ...]) -> float:
            trial, total = method(point), 0.0
            for (fitted, held), within, across in zip(folds, inner, outer, strict=True):
                solved = trial._solve(trial._kernel(within), values[fitted])
                total += _error(trial._kernel(across) @ solved, values[held])
            return total

        best = (*[1] * len(factors), 2, -4)
        for step in (2, 1):
            previous = None
            while best != previous and error.cache_info().currsize < _TRIALS:
                previous = best
                for move in _moves(len(factors), step):
                    while _allowed(moved := tuple(map(sum, zip(best, move, strict=True)))):
                        if not error(moved) < 0.995 * error(best):
                            break
                        best = moved
        return method(best)

    def _kernel(self, distances: list[Tensor]) -> Tensor:
        terms = _SHAPES[self.shape]
        exponent, polynomial = torch.zeros_like(distances[0]), torch.ones(())
        for apart, length in zip(distances, self.lengths.values(), strict=True):
            if terms is None:
                exponent.addcmul_(apart, apart, value=-1 / length**2)
            else:
                exponent.sub_(apart, alpha=1 / length)
                factor = (apart * (terms[1] / length**2)).add_(terms[0] / length)
                polynomial = factor.mul_(apart).add_(1).mul_(polynomial)
        return exponent.clamp_(min=-100).exp_().mul_(polynomial)  # subnormals would be slow

    def _solve(self, kernel: Tensor, right: Tensor) -> Tensor:
        kernel.diagonal().add_(self.ridge)
        factor, failed = torch.linalg.cholesky_ex(kernel.T)  # the transpose is in LAPACK's order
        if failed and self.ridge < 1:  # rounding made the kernel indefinite
            return replace(self, ridge=10 * self.ridge)._solve(kernel, right)
        halfway = torch.linalg.solve_triangular(factor, right, upper=False)
        return torch.linalg.solve_triangular(factor.T, halfway, upper=True)

    def matrix(self, rows: Factors, columns: Factors) -> Tensor:
        """The kernel between two sets of inputs."""
        pieces = torch.arange(len(next(iter(rows.values())))).split(64)  # stays in cache
        return torch.cat([self._kernel(_distances(select(rows, p), columns)) for p in pieces])

    def weights(self, known: Factors, queries: Factors) -> Tensor:
        """(queries, known): the share of each known row's value in each prediction."""
        return self._solve(self.matrix(known, known), self.matrix(known, queries)).T

    def __str__(self) -> str:
        lengths = ", ".join(f"{name} {length:.3g}" for name, length in self.lengths.items())
        return f"{self.shape}, lengths {lengths}, ridge {self.ridge:g}"


def _moves(factors: int, step: int) -> Iterator[tuple[int, ...]]:
    singles = [[step * (i == j) for j in range(factors)] for i in range(factors)]
    moves = [(*lengths, 0, 0) for lengths in (*singles, [step] * factors)]
    for move in (*moves, (*[0] * factors, 0, step), (*[0] * factors, 1, 0)):
        yield move
        yield tuple(-entry for entry in move)


def _allowed(point: tuple[int, ...]) -> bool:
    *lengths, shape, ridge = point
    return all(-8 <= p <= 12 for p in lengths) and 0 <= shape < len(_SHAPES) and -9 <= ridge <= 2
