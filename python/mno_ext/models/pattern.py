"""Where a sparse theta has its non-zeros."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.sparse import make_plan


class Pattern(nn.Module):
    """Indices (3, nnz) into a tensor of shape `ranks`, and the kernels' plan for them.

    A pattern that follows from the architecture is not `stored` in the state dict.
    """

    indices: Tensor
    plan: Tensor

    def __init__(self, indices: Tensor, ranks: Sequence[int], *, stored: bool) -> None:
        super().__init__()
        self.ranks = tuple(ranks)
        self.register_buffer("plan", make_plan(indices, ranks), persistent=False)
        self.register_buffer("indices", indices.clone().contiguous(), persistent=stored)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        indices = state_dict.get(prefix + "indices")
        if indices is not None and indices.shape == self.indices.shape:
            self.plan = make_plan(indices, self.ranks).to(self.plan.device)
        super()._load_from_state_dict(state_dict, prefix, *rest)


def diagonal(factors: tuple[int, int, int]) -> Tensor:
    """Each trunk function meets one function of u, and each run of N / P meets one of alpha."""
    p, h, n = factors
    terms = torch.empty(3, n, dtype=torch.int64)
    if terms.is_meta:  # as when loading; arithmetic there would import Dynamo, which is slow
        return terms
    index = torch.arange(n)
    return torch.stack([index // (n // p), index % h, index], out=terms)
