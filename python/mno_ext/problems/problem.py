"""A multiple operator map together with the measures and sensors of Def. 2.5."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..schema import Schema
from .box import Box
from .functions import FunctionDistribution

Distribution = Box | FunctionDistribution
Operator = Callable[[Any, Any, Tensor], Tensor | np.ndarray]


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem:
    """What to sample: an operator, and where its tasks, inputs and points come from.

    `operator(alpha, u, x)` maps B pairs to `(B, J)` or `(B, J, C)`. `x` is `(J, d)` when the pairs
    share their points and `(B, J, d)` when they do not. A `Box` arrives as a tensor `(B, m)`, a
    distribution of functions as `Functions`, and an absent argument as None. All are float64.

    Sensors, and the default output `grid`, are points `(n, d)` or a grid `(n_1, ..., n_d, d)`.
    Random points are uniform on `domain`. `ood_alpha` replaces `alpha` out of distribution.
    `schema` names the quantities; the sensors are added to it.
    """

    operator: Operator
    domain: Box
    alpha: Distribution | None = None
    u: Distribution | None = None
    alpha_sensors: Tensor | None = None
    u_sensors: Tensor | None = None
    grid: Tensor | None = None
    ood_alpha: Distribution | None = None
    description: str = ""
    schema: Schema = field(default_factory=Schema)

    def __post_init__(self) -> None:
        if not callable(self.operator):
            raise ValueError(f"operator must be callable; got {self.operator!r}")
        if not isinstance(self.domain, Box):
            raise ValueError(f"domain must be a Box; got {self.domain!r}")
        if self.alpha is None and self.u is None:
            raise ValueError("a problem needs a distribution for alpha, for u, or for both")
        self._check_argument("alpha", "alpha_sensors")
        self._check_argument("u", "u_sensors")
        if self.ood_alpha is not None:
            self._check_argument("ood_alpha", "alpha_sensors")
        if self.grid is not None:
            self._store_points("grid", self.domain.dim)

    def _check_argument(self, name: str, sensors: str) -> None:
        distribution = getattr(self, name)
        if isinstance(distribution, FunctionDistribution):
            if getattr(self, sensors) is None:
                raise ValueError(f"{name} is a function, so it needs {sensors}")
            self._store_points(sensors, distribution.dim)
        elif distribution is not None and not isinstance(distribution, Box):
            raise ValueError(
                f"{name} must be a Box, a FunctionDistribution or None; got {distribution!r}"
            )
        elif getattr(self, sensors) is not None:
            raise ValueError(f"{sensors} is given, but {name} is not a function")

    def _store_points(self, name: str, dim: int) -> None:
        points = torch.as_tensor(getattr(self, name), dtype=torch.float64)
        if points.ndim < 2 or points.shape[-1] != dim or not points.numel():
            raise ValueError(f"{name} must have shape (..., n, {dim}); got {tuple(points.shape)}")
        if not points.isfinite().all():
            raise ValueError(f"{name} holds a value that is not finite")
        object.__setattr__(self, name, points)
