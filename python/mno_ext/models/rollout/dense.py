"""The step of a system whose state is a few numbers."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import hyperparameters
from ..surrogate import Surrogate


class Dense(Surrogate):
    """A fixed linear map of u, plus a gated network for what that leaves.

    Its answer is the same at every point. The gates form products, such as that of a stiffness
    and a displacement, which a plain network only approximates where it has data.

    Args:
        degree: With 1 or 2, the answer is a polynomial of that degree in alpha, which a few dozen
            tasks can determine. With 0, alpha is read like u.
    """

    linear: Tensor  # (1 + inputs, terms x C), with the constant first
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
        degree: int = 0,
        channels: int | None = None,
    ) -> None:
        super().__init__(alpha_dim, u_dim, x_dim, channels)
        self.width = hyperparameters.count("width", width)
        self.depth = hyperparameters.count("depth", depth)
        self.degree, self.tasks = degree, (alpha_dim or 0) * bool(degree)
        inputs, terms = (
            (alpha_dim or 0) + (u_dim or 0) - self.tasks,
            math.comb(self.tasks + degree, degree),
        )
        self.register_buffer("linear", torch.zeros(1 + inputs, terms * (channels or 1)))
        self.register_buffer("gain", torch.ones(channels or 1))
        self.lift, self.head = nn.Linear(inputs, width), nn.Linear(width, self.linear.shape[1])
        self.up = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(depth))
        self.down = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(depth))
        nn.init.zeros_(self.head.weight), nn.init.zeros_(self.head.bias)

    def terms(self, rows: Tensor) -> Tensor:
        """(B, terms): those of the polynomial in the first columns of [alpha, u]."""
        terms = F.pad(rows[:, : self.tasks], (1, 0), value=1.0)
        if self.degree < 2:
            return terms
        return torch.cat([terms[:, k : k + 1] * terms[:, k:] for k in range(self.tasks + 1)], 1)

    def of_rows(self, rows: Tensor) -> Tensor:
        """(B, C) for [alpha, u]."""
        own = rows[:, self.tasks :] if self.tasks else rows
        h = F.linear(own, self.lift.weight, self.lift.bias)
        for up, down in zip(self.up, self.down, strict=True):
            p, q = F.linear(h, up.weight, up.bias).chunk(2, 1)
            h = torch.addmm(h, F.silu(p) * q, down.weight.T)
        rest, linear = (
            F.linear(h, self.head.weight, self.head.bias),
            torch.addmm(self.linear[0], own, self.linear[1:]),
        )
        if not self.tasks:
            return torch.addcmul(linear, rest, self.gain)
        parts = (each.unflatten(1, (-1, len(self.gain))) for each in (linear, rest))
        return (torch.addcmul(*parts, self.gain) * self.terms(rows)[..., None]).sum(1)

    def compute(self, alpha: Tensor | None, u: Tensor | None, x: Tensor) -> Tensor:
        rows = torch.cat([each for each in (alpha, u) if each is not None], 1)
        return self.of_rows(rows)[:, None].expand(-1, x.shape[1], -1)
