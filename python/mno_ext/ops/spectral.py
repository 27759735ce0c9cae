"""A stack of spectral layers, sent to the kernels or to plain torch."""

import torch
from torch import Tensor
from torch.nn import functional


def spectral_layers(
    h: Tensor, tasks: Tensor, multipliers: Tensor, shifts: Tensor, up: Tensor, down: Tensor
) -> Tensor:
    """The field h (B, *grid, C) after L residual layers.

    Args:
        tasks: (B, L, P), the weights of each sample's multiplier.
        multipliers: (L, P, *modes, 2, C), real and imaginary parts at the modes of `rfftn`.
        shifts: (B, L, 2 H).
        up: (L, 2 H, 2 C).
        down: (L, C, H).
    """
    grid, axes = h.shape[1:-1], tuple(range(2, h.ndim))
    h = h.movedim(-1, 1).flatten(2)
    layers = zip(tasks.unbind(1), multipliers, shifts.unbind(1), up, down, strict=True)
    for weights, parts, shift, first, second in layers:
        m = torch.view_as_complex(torch.tensordot(weights, parts.movedim(-1, 1), 1).contiguous())
        g = torch.fft.irfftn(m * torch.fft.rfftn(h.unflatten(2, grid), dim=axes), grid, axes)
        both = torch.cat([h, g.flatten(2)], 1)
        p, q = torch.baddbmm(shift[..., None], first.expand(len(h), -1, -1), both).chunk(2, 1)
        h = torch.baddbmm(h, second.expand(len(h), -1, -1), functional.silu(p) * q)
    return h.unflatten(2, grid).movedim(1, -1)
