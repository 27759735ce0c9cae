"""Where the kernels are faster than plain torch, so that "auto" takes them.

The CPU's limits come from bench/sweep.py against MKL on an Intel processor, the strongest rival.
The GPU's are cautious estimates from counts of operations and launches, not measurements.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# Every tile streams each layer's weights and their gradient, which must stay in the L2 cache on a
# CPU, and be few enough for a single block on a GPU. Past this many in a layer, BLAS blocks better.
MAX_LAYER = 200_000
# A dense theta past this size no longer stays in a CPU's L2 cache either.
CPU_MAX_THETA = 300_000
# A last trunk layer this large, as with many channels, is most of the stage, and one plain product.
CPU_MAX_HEAD = 10**6
# A tile never mixes samples that have their own points, so a few points cannot pay for streaming
# the weights. They must number at least the width over this, and fill half a vector.
WIDTH_PER_POINT, MIN_POINTS = 7, 8
# Up to this many multiply-adds, plain torch on a GPU is bound by its launches. Past it, cuBLAS
# wins unless fusing saves much memory traffic, which needs a narrow head on narrow layers.
GPU_LAUNCH_BOUND = 10**9
GPU_NARROW_HEAD, GPU_NARROW_LAYER = 4, 128
# With fewer multiply-adds, checking a lone product's operands costs more than its kernel saves.
MIN_MATMUL = 5 * 10**6
# The CPU's transform takes time in proportion to the prime factors of a grid's lengths.
CPU_MAX_PRIME = 250


def _has_large_prime(length: int) -> bool:
    for factor in range(2, CPU_MAX_PRIME + 1):
        while length % factor == 0:
            length //= factor
        if length <= CPU_MAX_PRIME:
            return False
    return True


def spectral_faster(h: Tensor, down: Tensor) -> bool:
    """The tensors are those of `spectral_layers`."""
    if not h.is_cpu:
        return True
    narrow = 4 * down.shape[1] * down.shape[2] <= MAX_LAYER
    return narrow and not any(n > CPU_MAX_PRIME and _has_large_prime(int(n)) for n in h.shape[1:-1])


def matmul_faster(a: Tensor, b: Tensor) -> bool:
    return max(a.numel() * b.shape[-1], b.numel() * a.shape[-2]) >= MIN_MATMUL


def samples_faster(
    alpha_branch: Sequence[Tensor],
    u_branch: Sequence[Tensor],
    head: Tensor,
    theta: Tensor | None,
    sparse: bool,
) -> bool:
    """The tensors are those of `sample_stage`."""
    layers = [[weight.numel() for weight in branch[1::2]] for branch in (alpha_branch, u_branch)]
    if max(0, 0, *layers[0], *layers[1]) > MAX_LAYER:
        return False
    if sparse and theta is not None:  # torch's gather stores a value for each non-zero and sample
        return True
    if head.is_cpu and head.numel() > CPU_MAX_HEAD:
        return False
    if theta is None:  # a fixed pattern
        return True
    if theta.is_cpu:
        return theta.numel() <= CPU_MAX_THETA
    groups, tasks, inputs = *alpha_branch[0].shape[:2], u_branch[0].shape[1]
    per_task = sum(layers[0]) + theta.numel() + inputs * theta.shape[1] * theta.shape[2]
    return groups * (tasks * per_task + inputs * sum(layers[1])) <= GPU_LAUNCH_BOUND


def points_faster(x: Tensor, coefficients: Tensor, layers: Sequence[Tensor]) -> bool:
    groups, points = x.shape[:2]
    _, samples, channels, size = coefficients.shape
    weights = [weight.numel() for weight in layers[::2]]
    if max(weights) > MAX_LAYER and (torch.is_grad_enabled() or not x.is_cpu):
        return False
    enough_points = points >= max(MIN_POINTS, (size - 1) / WIDTH_PER_POINT)
    if x.is_cpu:
        return groups == 1 or enough_points
    rows = samples * channels
    if enough_points and rows <= GPU_NARROW_HEAD and size - 1 <= GPU_NARROW_LAYER:
        return True
    # A block's tile has at least 16 points, however few of them are real.
    return groups * max(points, 16) * (sum(weights) + rows * size) <= GPU_LAUNCH_BOUND
