"""The benchmark's stacks of spectral layers, and the same stack in each form of plain PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mno_ext.ops import spectral_layers

# A loss, and the tensors that it gives gradients to.
Form = tuple[Callable[[], Tensor], list[Tensor]]


@dataclass(frozen=True)
class SpectralWorkload:
    samples: int
    grid: tuple[int, ...]
    channels: int
    layers: int
    rank: int

    def tensors(self, device: str) -> list[Tensor]:
        """The arguments of `spectral_layers`, with as many hidden units as channels."""
        torch.manual_seed(0)
        calls, c = (self.samples, self.layers), self.channels
        modes = *self.grid[:-1], self.grid[-1] // 2 + 1
        found = [
            torch.randn(self.samples, *self.grid, c),
            torch.randn(*calls, self.rank),
            torch.randn(self.layers, self.rank, *modes, 2, c) * 0.4,
            torch.randn(*calls, 2 * c),
            torch.randn(self.layers, 2 * c, 2 * c) * 0.5 / c**0.5,
            torch.randn(self.layers, c, c) * 0.3 / c**0.5,
        ]
        return [tensor.to(device) for tensor in found]

    def operations(self) -> float:
        """The multiplies and adds of one step: the products, and four real transforms a layer."""
        points = math.prod(self.grid)
        per_channel = 30 * self.channels + 4 * 2.5 * math.log2(points)
        return self.samples * self.layers * points * self.channels * per_channel


def _multiply(modes: Tensor, tasks: Tensor, parts: Tensor) -> Tensor:
    """On real and imaginary parts, since torch.compile generates no code for complex numbers."""
    m = sum(tasks[:, p].view(-1, *[1] * parts[p].ndim) * parts[p] for p in range(len(parts)))
    (a, b), (c, d) = modes.unbind(-1), m.unbind(-1)
    return torch.stack([a * c - b * d, a * d + b * c], -1)


def _block_first(h: Tensor, g: Tensor, shift: Tensor, up: Tensor, down: Tensor) -> Tensor:
    shape, h = h.shape, h.flatten(2)
    both = torch.cat([h, g.flatten(2)], 1)
    p, q = torch.baddbmm(shift[..., None], up.expand(len(h), -1, -1), both).chunk(2, 1)
    return torch.baddbmm(h, down.expand(len(h), -1, -1), p.tanh() * q).view(shape)


def _block_last(h: Tensor, g: Tensor, shift: Tensor, up: Tensor, down: Tensor) -> Tensor:
    p, q = (torch.cat([h, g], -1).flatten(1, -2) @ up.T + shift[:, None]).chunk(2, -1)
    return h + ((p.tanh() * q) @ down.T).view(h.shape)


def _plain(tensors: list[Tensor], first: bool, compiled: bool) -> Form:
    """Each form holds its tensors in the layout that suits it, and so pays for no transpose."""
    h, tasks, multipliers, *rest = tensors
    grid, axes = h.shape[1:-1], tuple(range(1 + first, h.ndim - 1 + first))
    moved = (h.movedim(-1, 1), multipliers.movedim(-1, 2)) if first else (h, multipliers.mT)
    leaves = [t.contiguous().detach().requires_grad_() for t in (moved[0], tasks, moved[1], *rest)]
    prepare = partial(torch.compile, dynamic=False) if compiled else lambda function: function
    multiply, block = prepare(_multiply), prepare(_block_first if first else _block_last)

    def loss() -> Tensor:
        h, tasks, multipliers, shifts, up, down = leaves
        for weights, parts, *own in zip(
            tasks.unbind(1), multipliers, shifts.unbind(1), up, down, strict=True
        ):
            modes = torch.fft.rfftn(h, dim=axes)
            if compiled:
                modes = torch.view_as_complex(multiply(torch.view_as_real(modes), weights, parts))
            else:
                modes = modes * torch.view_as_complex(torch.tensordot(weights, parts, 1).float())
            h = block(h, torch.fft.irfftn(modes, grid, axes), *own).float()
        return h.square().mean()

    return loss, leaves


def forms(workload: SpectralWorkload, device: str) -> tuple[Form, dict[str, Form]]:
    """Ours, and PyTorch's by name."""
    tensors = workload.tensors(device)
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    rivals = {
        f"channels {layout}, {mode}": _plain(tensors, layout == "first", mode == "compiled")
        for layout in ("first", "last")
        for mode in ("eager", "compiled")
    }
    return (lambda: spectral_layers(*leaves).square().mean(), leaves), rivals


SPECTRAL_WORKLOADS = {
    "spectral-line": SpectralWorkload(32, (128,), 16, layers=8, rank=3),
    "spectral-thin": SpectralWorkload(4, (32, 32), 8, layers=16, rank=1),
    "spectral-square": SpectralWorkload(4, (36, 36), 16, layers=8, rank=1),
    "spectral-wide": SpectralWorkload(8, (32, 32), 32, layers=6, rank=3),
}
