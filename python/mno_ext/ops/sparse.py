"""The plan of a sparse theta: its indices, validated and sorted once for the kernels.

A plan is one int32 vector, which `read_plan` in csrc/bindings.cpp reads:

    P, H, N                     the ranks
    indices (3, nnz)            p, k and l of each value
    then for each of the three axes:
        offsets (rank + 1)      where the entries of each index on this axis start
        entries (nnz, 3)        the other two indices and the position of the value

The contraction and its two gradients are each a sum that keeps one axis. With one ordering per
axis they only gather, so they need no atomics and give the same bits every time.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

HEADER = 3
WORDS_PER_VALUE = 12
MAX_PLAN = 2**31 - 1


def make_plan(indices: Tensor, ranks: Sequence[int]) -> Tensor:
    """Plan the non-zeros at `indices` (3, nnz) of a tensor of shape `ranks`."""
    if indices.ndim != 2 or indices.shape[0] != 3 or indices.dtype != torch.int64:
        raise ValueError(
            f"sparse indices must be int64 of shape (3, nnz), "
            f"got {indices.dtype} of shape {tuple(indices.shape)}"
        )
    size = 2 * HEADER + sum(ranks) + WORDS_PER_VALUE * indices.shape[1]
    if size > MAX_PLAN:
        raise ValueError(f"a sparse theta can have at most {MAX_PLAN // WORDS_PER_VALUE} non-zeros")
    if indices.is_meta:
        return indices.new_empty(size, dtype=torch.int32)
    parts = [indices.new_tensor(ranks), indices.flatten()]
    for axis, rank in enumerate(ranks):
        outside = ((indices[axis] < 0) | (indices[axis] >= rank)).nonzero()
        if len(outside):
            at = int(outside[0])
            raise ValueError(
                f"sparse index {tuple(indices[:, at].tolist())} (non-zero {at}) "
                f"is out of range for ranks {tuple(ranks)}"
            )
        kept, order = indices[axis].sort(stable=True)
        others = [indices[other, order] for other in range(3) if other != axis]
        parts.append(torch.searchsorted(kept, torch.arange(rank + 1, device=kept.device)))
        parts.append(torch.stack([*others, order], dim=1).flatten())
    return torch.cat(parts).to(torch.int32)


def planned_indices(plan: Tensor, ranks: Sequence[int]) -> Tensor:
    """The indices (3, nnz) that `plan` was made from."""
    count = (plan.shape[0] - 2 * HEADER - sum(ranks)) // WORDS_PER_VALUE
    return plan[HEADER : HEADER + 3 * count].view(3, count).long()
