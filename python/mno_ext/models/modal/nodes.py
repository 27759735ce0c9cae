"""The points at which a modal model holds its modes, and the way from them to any points."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernel.mesh import Stencil, is_plain, nearest, stencil_size
from ..scaling import Float64Buffers
from ..spectral.grid import AT_NODE


class Nodes(Float64Buffers):
    """`factors` and the `shape` of `order` are those of `find_factors`."""

    points: Tensor  # (J, d), standardized
    metric: Tensor  # (d,), from `even_metric`
    order: Tensor

    def __init__(self, axes: int, shape: Sequence[int], factors: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.factors = factors
        self.register_buffer("order", torch.empty(list(shape), dtype=torch.long))
        self.register_buffer("points", torch.empty(self.order.numel(), axes, dtype=torch.float64))
        self.register_buffer("metric", torch.empty(axes, dtype=torch.float64))
        self._last: tuple[Tensor, Stencil] | None = None

    def forward(self, x: Tensor) -> Stencil:
        """For points (1 or B, P, d). Loops call a model at the same ones again and again."""
        if not is_plain(x):
            return self._between(x)
        last, mode = self._last, torch.is_inference_mode_enabled()
        if last is None or last[0].is_inference() > mode or not x.equal(last[0]):
            last = self._last = x.clone(), self.stencil_at(x)
        return last[1]

    def stencil_at(self, x: Tensor) -> Stencil:
        """For plain points. Those that are all nodes need no neighbours."""
        if (index := self.numbers(x)) is None:
            return self._between(x)
        return Stencil(index[..., None], torch.ones_like(x[..., :1]))

    def numbers(self, x: Tensor) -> Tensor | None:
        """(1 or B, P): the node at each point, if each is at one."""
        if x.shape[0] == 1 and x[0].equal(self.points):
            return torch.arange(x.shape[1], device=x.device)[None]
        index = nearest(self.points[None], x.contiguous(), 1)[..., 0]
        return index if ((self.points[index] - x).abs() <= AT_NODE).all() else None

    def _between(self, x: Tensor) -> Stencil:
        nodes, x = self.points[None] * self.metric, x * self.metric
        if len(self.factors) == 1:
            return Stencil.of(nodes, x, stencil_size(len(self.metric)))
        return Stencil.of_product(nodes, x, self.factors, self.order)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._last = None
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._last = None
