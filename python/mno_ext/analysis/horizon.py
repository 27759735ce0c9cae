"""A rollout's error against the time since its start."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from mno_ext.data import Dataset, Samples
from mno_ext.data.records.signals import time_spans
from mno_ext.models import Rollout, Surrogate

SPANS = 10


class Horizon:
    """Sums the errors of the predictions that it watches, in equal spans of time."""

    def __init__(self, model: Surrogate, data: Dataset, samples: Tensor) -> None:
        self.model = model if isinstance(model, Rollout) else None
        if self.model is None:
            return
        timing, spans = self.model.timing, time_spans(data, self.model.timing.axis)[samples.numpy()]
        first, last = (
            (each - timing.origin) / timing.interval
            for each in (spans[:, 0].min(), spans[:, 1].max())
        )
        self.first, self.last = float(first), float(last)
        self.width = max(1, math.ceil((last - first) / SPANS - 1e-3))  # whole steps
        self.sums = torch.zeros(2, SPANS + 1, model.channels or 1, dtype=torch.float64)

    def watch(
        self, predictions: Iterable[tuple[Samples, Tensor]]
    ) -> Iterator[tuple[Samples, Tensor]]:
        for chunk, predicted in predictions:
            if self.model is not None and chunk.y is not None:
                y, steps = chunk.y.reshape(predicted.shape), self.model.steps_at(chunk.x)
                spans = (
                    ((steps - self.first - 0.01) / self.width).nan_to_num().clamp(0, SPANS).long()
                )
                scale = 1.0 if self.model.scaling is None else self.model.scaling.y.scale.cpu()
                squares = (torch.stack([predicted - y, y.double()]) / scale).square()
                squares = squares if chunk.mask is None else squares.where(chunk.mask[..., None], 0)
                self.sums.index_add_(1, spans.expand(y.shape[:2]).flatten(), squares.flatten(1, 2))
            yield chunk, predicted

    def result(self) -> list[dict[str, Any]] | None:
        """For each span: the time `until` which it lasts, and the worst channel's relative
        error."""
        if self.model is None:
            return None
        timing, ratios = self.model.timing, (self.sums[0] / self.sums[1]).sqrt()
        return [
            {
                "until": (min(self.last, self.first + (k + 1) * self.width) - timing.lead)
                * timing.interval,
                "relative_l2": float(row[row.isfinite()].max()),
            }
            for k, row in enumerate(ratios)
            if row.isfinite().any()
        ]
