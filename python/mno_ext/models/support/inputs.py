"""The support of alpha or of u."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...schema import Schema, title
from ..records import check_shapes
from .cloud import Cloud
from .features import SUMMARIES, Features
from .findings import COMBINATION, LABEL, SHAPE, Finding
from .ranges import Ranges

# A message names at most this many numbers of a new combination.
NAMED = 4
# The leading coordinates of each input in which their pairing is judged.
PAIRED = 8


@dataclass(frozen=True, eq=False)
class Input:
    """With `ranges` alone, they are those of the columns; otherwise of the features' summary."""

    ranges: Ranges
    features: Features | None = None
    cloud: Cloud | None = None
    bounded: Tensor | None = None  # booleans: the summary's columns that clearly have no tails

    def check(self, columns: int) -> None:
        if self.features is None or self.cloud is None:
            return self.ranges.check(columns)
        self.features.check(columns)
        self.cloud.check(len(self.features))
        self.ranges.check(len(self.features.numbers) + 3 * len(self.features.functions))
        check_shapes(self, torch.bool, bounded=(len(self.ranges.ends),))

    def judge(self, role: str, values: Tensor, schema: Schema) -> tuple[list[Finding], Tensor]:
        """What is new in `values` (B, q), and `leading` for them."""
        counted = torch.ones(len(values), 1, dtype=torch.bool)
        if self.features is None or self.cloud is None:
            found = self.ranges.judge(role, values[:, None], counted, _Names(schema, role).column)
            return list(found), values[:, :0]
        names = _Names(schema, role, self.features)
        summary = self.features.summary(values)
        features, snapped = self.features(values, summary)
        return [
            *_unused_labels(names, self.ranges.beyond(summary), values),
            *self.ranges.judge(role, summary[:, None], counted, names.summary),
            *_far_rows(names, self.cloud, features, snapped, summary),
        ], self.leading(snapped)

    def leading(self, snapped: Tensor) -> Tensor:
        assert self.cloud is not None
        return self.cloud.place(snapped)[:, :PAIRED]


class _Names:
    """The user's words for an input's columns and features."""

    def __init__(self, schema: Schema, role: str, features: Features | None = None) -> None:
        self.schema, self.role = schema, role
        self.numbers = [] if features is None else features.numbers[:, 0].long().tolist()
        self.spans = [] if features is None else features.spans()

    def column(self, column: int) -> str:
        return self.schema.titles(self.role)[column]

    def function(self, index: int) -> str:
        own = self.spans[index]
        for quantity, span in self.schema.spans(self.role):
            if span.start <= own.start < span.stop:
                part = "" if span == own else f"[{own.start - span.start}:{own.stop - span.start}]"
                return title(quantity.name or self.role, quantity.unit) + part
        return self.role

    def summary(self, column: int) -> str:
        if column < len(self.numbers):
            return self.column(self.numbers[column])
        index, which = divmod(column - len(self.numbers), len(SUMMARIES))
        return f"{SUMMARIES[which]} of {self.function(index)}"


def _unused_labels(names: _Names, beyond: Tensor, values: Tensor) -> Iterator[Finding]:
    new = torch.zeros_like(values, dtype=torch.bool)
    new[:, names.numbers] = beyond[:, : len(names.numbers)]
    for quantity, span in names.schema.spans(names.role):
        if quantity.labels:
            chosen = new[:, span] & (values[:, span] == 1)
            texts = [f"{quantity} = {label}" for label in quantity.labels]

            def example(row: int, chosen: Tensor = chosen, texts: list[str] = texts) -> str:
                return texts[int(chosen[row].nonzero()[0])]

            yield Finding((names.role,), LABEL, chosen.any(1), example)


def _far_rows(
    names: _Names, cloud: Cloud, features: Tensor, snapped: Tensor, summary: Tensor
) -> Iterator[Finding]:
    excess, count = cloud.excess(features, snapped), len(names.numbers)

    def example(row: int) -> str:
        shares = cloud.culprits(features[row, None], snapped[row, None])
        blamed = (shares[:count] >= shares.sum() / (4 * NAMED)) * shares[:count]
        places = blamed.topk(min(NAMED, count, max(int(blamed.count_nonzero()), 2))).indices
        parts = [f"{names.summary(at)} = {summary[row, at]:.6g}" for at in sorted(places.tolist())]
        if shares[count:].sum() >= shares.sum() / 4:
            listed = [names.function(index) for index in range(len(names.spans))]
            functions = " or ".join(listed) if len(listed) <= NAMED else names.role
            parts = [f"values of {functions}", *(parts if blamed.any() else [])]
        return (
            f"{', '.join(parts)}, {float(excess[row]):.3g} times as far from the training samples "
            "as is supported"
        )

    yield Finding((names.role,), SHAPE if names.spans else COMBINATION, excess > 1, example)
