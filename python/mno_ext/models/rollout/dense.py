"""The step of a system whose state is a few numbers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import hyperparameters
from ..surrogate import Surrogate


class Dense(Surrogate):
    """A fixed linear map of [alpha, u], plus a gated network for what that leaves.

    Its answer is the same at every point. The gates form products, such as that of a stiffness
    and a displacement, which a plain network only approximates where it has data.
    """

    linear: Tensor  # (1 + inputs, C), with the constant first
    gain: Tensor  # (C,): the size of what it leaves
    up: Any  # a ModuleList of linear layers, as is the next
    down: Any

    def __init__(
        self,
        alpha_dim: int | None,
        u_dim: int | None,
        x_dim: int,
        *,
        width: int = 32,
        depth: int = 3,
        channels: int | None = None,
    ) -> None:
        super().__init__(alpha_dim, u_dim, x_dim, channels)
        self.width = hyperparameters.count("width", width)
        self.depth = hyperparameters.count("depth", depth)
        inputs, outputs = (alpha_dim or 0) + (u_dim or 0), channels or 1
        self.register_buffer("linear", torch.zeros(1 + inputs, outputs))
        self.register_buffer("gain", torch.ones(outputs))
        self.lift, self.head = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.up = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(depth))
        self.down = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(depth))
        nn.init.zeros_(self.head.weight), nn.init.zeros_(self.head.bias)

    def of_rows(self, rows: Tensor) -> Tensor:
        """(B, C) for [alpha, u]."""
        h = F.linear(rows, self.lift.weight, self.lift.bias)
        for up, down in zip(self.up, self.down, strict=True):
            p, q = F.linear(h, up.weight, up.bias).chunk(2, 1)
            h = torch.addmm(h, F.silu(p) * q, down.weight.T)
        rest = F.linear(h, self.head.weight, self.head.bias)
        return torch.addcmul(torch.addmm(self.linear[0], rows, self.linear[1:]), rest, self.gain)

    def compute(self, alpha: Tensor | None, u: Tensor | None, x: Tensor) -> Tensor:
        rows = torch.cat([each for each in (alpha, u) if each is not None], 1)
        return self.of_rows(rows)[:, None].expand(-1, x.shape[1], -1)
