"""Every fused operation in plain torch.

This is the oracle of the tests, the source of higher derivatives, and the path for any dtype,
device or size that has no kernel. `stages.py` and `spectral.py` document the arguments.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .sparse import planned_indices

# In the order of `Activation` in csrc/calls.h.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "tanh": torch.tanh,
}
# Non-zeros gathered at a time, which bounds the temporaries at this many per sample.
SPARSE_CHUNK = 4096


def hidden(rows: Tensor, layers: Sequence[Tensor], activation: str) -> Tensor:
    """Apply the activated layers [weight, bias, weight, bias, ...]."""
    for i in range(0, len(layers), 2):
        rows = ACTIVATIONS[activation](functional.linear(rows, layers[i], layers[i + 1]))
    return rows


def fourier(x: Tensor, frequencies: Tensor | None) -> Tensor:
    """x beside the sine and cosine of 2 pi f.x, for each row f of `frequencies`."""
    if frequencies is None:
        return x
    # Not a matrix product, which autocast would round to a few bits of phase.
    phase = 2 * math.pi * (x.unsqueeze(-2) * frequencies).sum(-1)
    return torch.cat([x, phase.sin(), phase.cos()], dim=-1)


def features(branch: Sequence[Tensor], activation: str) -> Tensor:
    if len(branch) == 1:
        return branch[0]
    return functional.linear(hidden(branch[0], branch[1:-2], activation), branch[-2], branch[-1])


def _sparse_sum(left: Tensor, right: Tensor, values: Tensor | None, plan: Tensor, n: int) -> Tensor:
    indices = planned_indices(plan, (left.shape[-1], right.shape[-1], n))
    left = left.movedim(-1, 0).unsqueeze(3)  # (P, G, T, 1)
    right = right.movedim(-1, 0).unsqueeze(2)  # (H, G, 1, I)
    total = left.new_zeros(n, *left.shape[1:3], right.shape[3])
    for start in range(0, max(indices.shape[1], 1), SPARSE_CHUNK):
        chunk = indices[:, start : start + SPARSE_CHUNK]
        weighted = left.index_select(0, chunk[0])
        if values is not None:
            weighted = weighted * values[start : start + SPARSE_CHUNK, None, None, None]
        total = total.index_add(0, chunk[2], weighted * right.index_select(0, chunk[1]))
    return total.movedim(0, -1)


def sample_stage(
    alpha_branch: Sequence[Tensor],
    u_branch: Sequence[Tensor],
    head: Tensor,
    theta: Tensor | None,
    plan: Tensor | None,
    activation: str,
) -> Tensor:
    left = features(alpha_branch, activation).to(head.dtype)
    right = features(u_branch, activation).to(head.dtype)
    if plan is None:
        assert theta is not None
        per_task = (left @ theta.flatten(1)).unflatten(-1, theta.shape[1:])  # (G, T, H, N)
        contracted = right.unsqueeze(1) @ per_task
    else:
        contracted = _sparse_sum(left, right, theta, plan, head.shape[0])
    return (contracted @ head).to(head.dtype)


def finish(
    raw: Tensor,
    table: Tensor | None,
    target: Tensor | None,
    mask: Tensor | None,
    clip: float,
) -> Tensor:
    """From raw values (G, T, J, C) to the output, or to the loss if there is a target."""
    y = raw
    if table is not None:
        y = (y * table[1] + table[0]).clamp(table[2], table[3])
    elif clip != math.inf:
        y = y.clamp(-clip, clip)  # Clip_a of Section 2.4
    if target is not None:
        y = y - target
    if mask is not None:
        y = torch.where(mask.unsqueeze(-1), y, 0)
    return y if target is None else y.square().mean()


def point_stage(
    x: Tensor,
    coefficients: Tensor,
    layers: Sequence[Tensor],
    frequencies: Tensor | None,
    table: Tensor | None,
    target: Tensor | None,
    mask: Tensor | None,
    activation: str,
    clip: float,
) -> Tensor:
    basis = hidden(fourier(x, frequencies), layers, activation)  # (G, J, W)
    rows = coefficients.flatten(1, 2)  # (G, T C, W + 1)
    raw = rows[..., :-1] @ basis.mT + rows[..., -1:]
    raw = raw.unflatten(1, coefficients.shape[1:3]).mT
    return finish(raw, table, target, mask, clip)


def hermitian(multipliers: Tensor, length: int) -> Tensor:
    """Multipliers (L, P, *modes, 2, C) as (L, P, C, *modes, 2), without the part that `irfftn`
    ignores on a CPU. cuFFT's result is undefined with it. `length` is the grid's last."""
    parts = multipliers.movedim(-1, 2)
    axes = tuple(range(3, parts.ndim - 2))
    opposite = parts.flip(axes).roll([1] * len(axes), axes) if axes else parts
    mirrored = torch.stack([opposite[..., 0], -opposite[..., 1]], -1)
    waves = torch.arange(parts.shape[-2], device=parts.device)[:, None]
    return torch.where((waves == 0) | (2 * waves == length), (parts + mirrored) / 2, parts)


def spectral_layers(
    h: Tensor, tasks: Tensor, multipliers: Tensor, shifts: Tensor, up: Tensor, down: Tensor
) -> Tensor:
    samples, grid, axes = h.shape[0], h.shape[1:-1], tuple(range(2, h.ndim))
    multipliers = multipliers.movedim(-1, 2) if h.is_cpu else hermitian(multipliers, grid[-1])
    h = h.movedim(-1, 1).flatten(2)
    layers = zip(tasks.unbind(1), multipliers, shifts.unbind(1), up, down, strict=True)
    for weights, parts, shift, first, second in layers:
        # Autocast may round the products, but neither the transforms nor the residual.
        m = (weights @ parts.flatten(1)).to(h.dtype).unflatten(1, parts.shape[1:])
        if h.numel() == 0:  # which the transforms refuse
            g = h * m.sum()
        else:
            modes = torch.view_as_complex(m) * torch.fft.rfftn(h.unflatten(2, grid), dim=axes)
            g = torch.fft.irfftn(modes, grid, axes).flatten(2)
        both = torch.cat([h, g], 1)
        p, q = torch.baddbmm(shift[..., None], first.expand(samples, -1, -1), both).chunk(2, 1)
        h = h + second.expand(samples, -1, -1) @ (p.tanh() * q)
    return h.unflatten(2, grid).movedim(1, -1).contiguous()
