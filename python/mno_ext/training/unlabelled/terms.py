"""The residuals that stand in for labels, and the samples on which they are computed."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mno_ext.data import Dataset, Samples
from mno_ext.data.subsets import random_part
from mno_ext.models import Surrogate
from mno_ext.schema import Schema
from mno_ext.training.options import Options
from mno_ext.training.physics import Physics

# Labels are boundary values if they lie within this share of an axis from the edge of the points.
EDGE = 0.02
SAMPLES = 64


@dataclass(frozen=True)
class Term:
    """An equation, or with none the labels of `data`."""

    data: Dataset
    physics: Physics | None = None

    @property
    def weight(self) -> float:
        return 1.0 if self.physics is None else self.physics.weight

    def residuals(self, model: Surrogate, batch: Samples) -> list[Tensor]:
        """Each as (B, values). One that is shaped like the output has a part for each channel."""
        alpha, u, x, y, mask = batch
        if self.physics is not None:
            found: Any = self.physics.residual(model, alpha, u, x)
        else:
            found = torch.atleast_3d(model(alpha, u, x, mask=mask)) - torch.atleast_3d(y)
            found = found if mask is None else found.where(mask[..., None], 0)
        found = found if isinstance(found, tuple | list) else [found]
        count = next(len(each) for each in (alpha, u) if each is not None)
        if not found or not all(torch.is_tensor(r) and r.shape[:1] == (count,) for r in found):
            raise ValueError(
                "without solved runs, each residual must be a tensor with a row for each sample"
            )
        parts = (r.unbind(2) if r.shape[2:] == (model.channels,) else [r] for r in found)
        return [part.reshape(count, -1) for each in parts for part in each]

    def batch(self, tasks: Dataset, samples: Tensor, points: Tensor, device: Any) -> Samples:
        """These samples of `tasks`, at these of the term's own points."""
        alpha, u, x, y, mask = tasks.take(samples)
        if tasks is not self.data:
            x, y, mask = self.data.take(samples % len(self.data)).x, None, None
        y, mask = (None if each is None else each[:, points] for each in (y, mask))
        arrays: Any = alpha, u, x[..., points, :], y, mask
        return Samples._make(each if each is None else each.to(device) for each in arrays)


def equation_terms(data: Dataset, equations: Sequence[Physics]) -> list[Term]:
    """The one whose points fill the domain comes first."""
    terms = [Term(each.data.aligned_to(data.schema), each) for each in equations]
    shares = _inner_shares([each.data for each in terms])
    terms.insert(0, terms.pop(shares.index(max(shares))))
    return terms


def fixed_batches(
    terms: Sequence[Term], tasks: Dataset, samples: Tensor, points: int, device: Any = "cpu"
) -> list[Samples]:
    """The same samples for every term."""
    return [
        term.batch(tasks, samples, random_part(torch.arange(term.data.points), points), device)
        for term in terms
    ]


def some_points(data: Dataset) -> Tensor:
    """(n, d) in float64."""
    return data.take(random_part(data.counted_samples(), SAMPLES)).columns("x").double()


def _inner_shares(datasets: Sequence[Dataset]) -> list[float]:
    """For each, the share of its points that are not at the edge of them all."""
    points = [some_points(each) for each in datasets]
    low, high = torch.cat(points).aminmax(dim=0)
    low, high = low + EDGE * (high - low), high - EDGE * (high - low)
    return [float(((low <= each) & (each <= high)).all(1).double().mean()) for each in points]


def are_boundary_values(data: Dataset, equations: Sequence[Physics]) -> bool:
    return not _inner_shares([data, *(each.data.aligned_to(data.schema) for each in equations)])[0]


def with_outputs(data: Dataset, model: str | Surrogate, options: Options) -> Dataset:
    """`data` with a schema that describes y, even if it has none."""
    if data.y is not None or data.schema.y:
        return data
    described, named = copy.copy(data), Schema(y=data.absent_outputs)
    if isinstance(model, str):
        own = Schema.unnamed(y=options.architecture.get("channels") or named.size("y") or 1)
    else:
        own = model.schema
    if named.y and named.size("y") != own.size("y"):
        raise ValueError(
            f"the schema names {named.size('y')} output(s), but the model has {own.size('y')}"
        )
    described.schema = replace(data.schema, y=(named if named.y else own).y)
    return described
