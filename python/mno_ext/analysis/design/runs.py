"""The inputs of the runs behind a model, cut into the quantities that a user would vary."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from mno_ext.analysis.reading import Data, read_for
from mno_ext.data import Dataset, Samples
from mno_ext.models import Support, Surrogate
from mno_ext.models.datasets import align
from mno_ext.models.morphed import Morphed, unwrapped
from mno_ext.models.support.judging import Judge
from mno_ext.schema import INPUTS, Schema
from mno_ext.training.support.columns import is_constant
from mno_ext.training.support.inputs import find_pieces
from mno_ext.training.support.regions import measure_support

DIGITS = 6  # of a number's range; the support keeps its examples in float32


@dataclass(frozen=True, eq=False)
class Part:
    """A number, a label or a function, and its columns among those of alpha and u side by side."""

    name: str
    role: str
    kind: Literal["number", "label", "function"]
    columns: np.ndarray
    labels: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Runs:
    """Some or all of the runs, in physical units."""

    model: Surrogate
    rows: np.ndarray  # (n, m + q)
    ends: np.ndarray  # (2, m + q): the range of each number, over all the runs
    points: Tensor  # (J, d)
    parts: list[Part]
    count: int  # of all the runs

    @classmethod
    def of(cls, model: Surrogate, data: Data | None = None) -> "Runs":
        """Those of `data`, or else those that the model remembers."""
        support, points = model.support, model.points
        if data is not None:
            data = unwrapped(model, align(model, read_for(model, data)))[1]
            support = measure_support(data, data.counted_samples())
            points = data.x.double() if data.shared_points and data.mask is None else None
        regions = [] if support is None else support.regions
        kept = [each.kept for each in regions if each.kept is not None]
        if support is None or not kept:
            raise ValueError(
                "this model does not remember its training inputs; give it a dataset of runs, or "
                "record them with mno.set_support(model, data)"
            )
        rows = torch.cat([each.rows(slice(None)) for each in kept])
        parts = list(_parts(model.schema, rows))
        ends, values = _ends(support, rows, model.alpha_dim or 0), rows.numpy()
        for column in (part.columns[0] for part in parts if part.kind == "number"):
            values[:, column] = rounded(values[:, column], *ends[:, column])
        points = torch.cat([each.points for each in kept]) if points is None else points
        model = model.member if isinstance(model, Morphed) else model  # as the points are its own
        return cls(model, values, ends, points, parts, sum(each.samples for each in regions))

    def varies(self, part: Part) -> bool:
        if part.kind == "number":
            return not is_constant(self.ends[:, part.columns[0]])
        return bool(np.ptp(self.rows[:, part.columns], axis=0).any())

    def inputs(self, rows: np.ndarray) -> tuple[Tensor | None, Tensor | None]:
        """alpha and u."""
        both = torch.from_numpy(rows).tensor_split([self.model.alpha_dim or 0], 1)
        alpha, u = (each if each.shape[1] else None for each in both)
        return alpha, u

    def dataset(self, rows: np.ndarray, x: Tensor, y: Tensor | None = None) -> Dataset:
        alpha, u = self.inputs(rows)
        return Dataset(alpha=alpha, u=u, x=x, y=y, schema=self.model.schema)

    def unsupported(self, rows: np.ndarray) -> np.ndarray:
        """Which of these inputs lie outside what the model has seen."""
        findings = Judge(self.model)(Samples(*self.inputs(rows), self.points[:1], None, None))
        marks = [each.rows.numpy() for each in findings if "x" not in each.roles]
        return np.any([np.zeros(len(rows), bool), *marks], 0)


def rounded(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Values from `low` to `high`, without the digits that say nothing at that width."""
    if low == high:
        return np.full_like(values, low)
    digits = DIGITS + max(0, math.floor(math.log10(max(-low, high) / (high - low))))
    return np.array([float(f"{value:.{digits}g}") for value in values]).clip(low, high)


def _parts(schema: Schema, rows: Tensor) -> Iterator[Part]:
    start = 0
    for role in INPUTS:
        if not (size := schema.size(role)):
            continue
        columns, names = np.arange(start, start := start + size), schema.columns(role)
        pieces = find_pieces(schema, role, rows[:, columns])
        for quantity, span in schema.spans(role):
            name = quantity.name or role
            if quantity.labels:
                yield Part(name, role, "label", columns[span], tuple(quantity.labels))
            elif role == "u" and quantity.size > 1 and quantity.is_field is not False:
                yield Part(name, role, "function", columns[span])
            else:
                for piece, is_field in pieces:
                    own = range(max(span.start, piece.start), min(span.stop, piece.stop))
                    if is_field and own:
                        some = f"[{own.start - span.start}:{own.stop - span.start}]"
                        some *= len(own) < quantity.size
                        yield Part(name + some, role, "function", columns[own])
                    else:
                        yield from (Part(names[at], role, "number", columns[[at]]) for at in own)


def _ends(support: Support, rows: Tensor, m: int) -> np.ndarray:
    """The examples may miss the ends of a range, which the support has exactly."""
    exact = torch.tensor([[math.inf], [-math.inf]], dtype=torch.float64).repeat(1, rows.shape[1])
    for region in support.regions:
        for start, part in ((0, region.alpha), (m, region.u)):
            if part is not None:
                ends, columns = part.ranges.ends, torch.arange(len(part.ranges.ends))
                columns = columns if part.features is None else part.features.numbers[:, 0].long()
                at = start + columns
                exact[0, at] = exact[0, at].minimum(ends[: len(at), 1])
                exact[1, at] = exact[1, at].maximum(ends[: len(at), 2])
    return torch.where(exact.isfinite(), exact, torch.stack(rows.aminmax(dim=0))).numpy()
