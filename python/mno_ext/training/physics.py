"""A user's equation as a loss, on unlabelled samples and its own collocation points."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.models import Surrogate
from mno_ext.training.checkpoint import describe_data
from mno_ext.training.processes import Processes

# Samples and points in a step. The trunk is differentiated once for each distinct point.
SHARED_POINTS, OWN_POINTS = (64, 128), (32, 16)
# The weights of each input of a layer are shaken by this share of their size, so many times, to
# measure a sensitivity.
SHAKE, SHAKES = 1e-3, 4
# On a logarithmic scale of y, no residual counts as a larger standardized error than this.
LARGEST_ON_LOG = 0.3


@dataclass(frozen=True)
class Physics:
    """An equation that the model should satisfy, for `fit(physics=...)`.

    Args:
        residual: Called as `residual(model, alpha, u, x)` in physical units, with alpha (B, m),
            u (B, q) and x (J, d) or (B, J, d). It returns a tensor that should be zero, or a
            tuple of them for equations with different units.
        data: The tasks, inputs and collocation points to draw from; it needs no `y`.
        weight: Relative to the data loss, once the residual is expressed as an error in `y`.
    """

    residual: Callable[..., Tensor | Sequence[Tensor]]
    data: Dataset
    weight: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.data, Dataset):
            raise TypeError(f"data must be a Dataset, got {type(self.data).__name__}")
        if self.data.mask is not None:
            raise ValueError("collocation points take no mask; give only the points that count")
        if not 0 < self.weight < math.inf:
            raise ValueError(f"weight must be positive and finite, got {self.weight}")

    def description(self) -> dict[str, Any]:
        """What a resumed run must share with its checkpoint."""
        name = getattr(self.residual, "__name__", type(self.residual).__name__)
        return {"residual": name, "weight": float(self.weight), "data": describe_data(self.data)}


def draw(rng: np.random.Generator, data: Dataset, samples: Tensor) -> tuple[Tensor, Tensor]:
    """Some of these samples, and some of their points, for one step."""
    counts = SHARED_POINTS if data.shared_points else OWN_POINTS
    places, points = (
        torch.from_numpy(rng.choice(total, min(total, count), replace=False))
        for total, count in zip((len(samples), data.points), counts, strict=True)
    )
    return samples[places], points


class PhysicsLoss:
    """The weighted mean squares of residuals, in the units of the data loss.

    Shaking the weights changes both a residual and the standardized output. Dividing by the ratio
    of those changes removes the residual's units, and the size of its derivatives.
    """

    def __init__(
        self, model: Surrogate, terms: Sequence[tuple[Physics, Tensor]], seed: int
    ) -> None:
        """Each term comes with the samples of its data that may be drawn."""
        self.model, self.terms, self.rng = model, terms, np.random.default_rng([seed, 1])
        self.sensitivities: list[list[float]] = []  # for each term, of each of its residuals

    def __call__(self) -> Tensor:
        losses = [
            term.weight * (residual / sensitivity).square().mean()
            for (term, samples), sensitivities in zip(self.terms, self.sensitivities, strict=True)
            for residual, sensitivity in zip(
                self._residuals(term, self._draw(term.data, samples)), sensitivities, strict=True
            )
        ]
        return torch.stack([loss.to(self.model._like().dtype) for loss in losses]).sum()

    def balance(self, processes: Processes) -> None:
        """Measure the sensitivities at the present weights."""
        self.model.eval()
        self.sensitivities = [processes.mean(*self._sensitivities(*term)) for term in self.terms]
        self.model.train()

    def _sensitivities(self, term: Physics, samples: Tensor) -> list[float]:
        assert self.model.scaling is not None
        batch, scaling = self._draw(term.data, samples), self.model.scaling
        with torch.no_grad():
            y = torch.atleast_3d(self.model(*batch))
        scale = scaling.y.unit(y, scaling.amplitude(batch[0], batch[1]))
        scale = scale if self.model.channels else scale[..., 0]

        def values() -> list[Tensor]:
            found = [self.model(*batch) / scale, *self._residuals(term, batch)]
            return [each.detach().double() for each in found]

        parameters = [p.detach() for p in self.model.parameters() if p.requires_grad]
        kept, before = [parameter.clone() for parameter in parameters], values()
        changes = torch.zeros(len(before), dtype=torch.float64)
        for _ in range(SHAKES):
            try:
                for parameter in parameters:
                    noise = torch.from_numpy(self.rng.standard_normal(tuple(parameter.shape)))
                    size = parameter.square().mean(0 if parameter.ndim == 2 else None).sqrt()
                    parameter += SHAKE * size * noise.to(parameter)
                pairs = zip(values(), before, strict=True)
                changes += torch.stack([(new - old).square().mean() for new, old in pairs]).cpu()
            finally:
                torch._foreach_copy_(parameters, kept)
        ratios = (changes[1:] / changes[0]).sqrt()
        if not self.sensitivities and not (ratios.isfinite() & (ratios > 0)).all():
            raise ValueError(
                "a residual is not finite, or does not depend on the model at its first weights, "
                "like a penalty that is still zero or a condition that is already exact; so it "
                "cannot be weighed against the data"
            )
        if scaling.y.knee is not None:  # a shake says little about a logarithm that is far off
            sizes = torch.stack([each.square().mean().sqrt() for each in before[1:]]).cpu()
            ratios = ratios.maximum(sizes / LARGEST_ON_LOG)
        return torch.where(ratios > 0, ratios, math.inf).tolist()

    def _draw(self, data: Dataset, samples: Tensor) -> tuple[Tensor | None, ...]:
        drawn, points = draw(self.rng, data, samples)
        alpha, u, x, _, _ = data.take(drawn)
        device = self.model._like().device
        return tuple(None if t is None else t.to(device) for t in (alpha, u, x[..., points, :]))

    def _residuals(self, term: Physics, batch: tuple[Tensor | None, ...]) -> Sequence[Tensor]:
        found = term.residual(self.model, *batch)
        residuals: Any = found if isinstance(found, tuple | list) else [found]
        if not residuals or not all(torch.is_tensor(r) and r.requires_grad for r in residuals):
            raise ValueError("a residual must be a tensor computed from the model, not detached")
        return residuals

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self.rng.bit_generator.state, "sensitivities": self.sensitivities}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["generator"]
        self.sensitivities = state["sensitivities"]
