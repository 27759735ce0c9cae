"""The nearest neighbour, tuned by cross-validation.

Inputs are *factors*: a dict from "alpha", "u" or "x" to (n, columns) in float64. Tuning weighs the
distances within each factor against each other.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Factors = dict[str, Tensor]
Fold = tuple[Tensor, Tensor]  # the rows to fit, and the rows to predict

FOLDS = 5
_ENOUGH_HELD_OUT = 120  # further folds are skipped once this many rows were predicted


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
