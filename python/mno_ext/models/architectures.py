"""The four architectures. `OperatorModel` documents the arguments that they share.

The network of an absent alpha or u is the constant one, so its rank is one whatever `ranks` says.
"""

import torch
from torch import Tensor

from .base import OperatorModel


class SeparableMNO(OperatorModel):
    """Clip(sum_pkl theta_pkl l_p(alpha) b_k(u) tau_l(x)) of Eq. 2 and Def. 2.4; ranks=(P, H, N)."""

    default_ranks = (16, 64, 128)
    rank_counts = (3,)

    def _factors(self) -> tuple[int, int, int]:
        p, h, n = self.ranks
        return p if self.alpha_dim else 1, h if self.u_dim else 1, n

    def _start_tasks(self, bias: Tensor) -> None:
        bias[0] = 2.0


class MNO(OperatorModel):
    """Clip(sum_pk l_p(alpha) b_pk(u) tau_pk(x)) of Def. 2.3; ranks=(P, H)."""

    default_ranks = (16, 32)
    rank_counts = (2,)

    def _factors(self) -> tuple[int, int, int]:
        p, h = self.ranks[0] if self.alpha_dim else 1, self.ranks[1] if self.u_dim else 1
        return p, p * h if self.u_dim else 1, p * h

    def _fixed_pattern(self) -> Tensor:
        return _diagonal(self.factors)


class DeepONetC(OperatorModel):
    """Clip(sum_k b_k(alpha, u) tau_k(x)) of Eq. 17 with ranks=(H,), or with ranks=(H, N),
    Clip(sum_kl theta_kl b_k(alpha, u) tau_l(x)) of Eq. 18. The one branch is `u_branch`."""

    default_ranks = (128,)
    rank_counts = (1, 2)

    def _factors(self) -> tuple[int, int, int]:
        return 1, self.ranks[0], self.ranks[-1]

    def _fixed_pattern(self) -> Tensor | None:
        return _diagonal(self.factors) if len(self.ranks) == 1 else None

    def _theta_shape(self) -> tuple[int, ...]:
        return self.factors[1:]

    def _branch_inputs(self) -> tuple[None, int]:
        return None, (self.alpha_dim or 0) + (self.u_dim or 0)

    def _branch_rows(self, alpha: Tensor | None, u: Tensor | None) -> tuple[None, Tensor | None]:
        if alpha is None or u is None:
            return None, u if alpha is None else alpha
        leading = [b if a == 1 else a for a, b in zip(alpha.shape[:-1], u.shape[:-1], strict=True)]
        return None, torch.cat([alpha.expand(*leading, -1), u.expand(*leading, -1)], dim=-1)


class MIONet(OperatorModel):
    """Clip(sum_k l_k(alpha) b_k(u) tau_k(x)), a baseline; ranks=(H,)."""

    default_ranks = (128,)
    rank_counts = (1,)

    def _factors(self) -> tuple[int, int, int]:
        (h,) = self.ranks
        return h if self.alpha_dim else 1, h if self.u_dim else 1, h

    def _fixed_pattern(self) -> Tensor:
        return _diagonal(self.factors)


def _diagonal(factors: tuple[int, int, int]) -> Tensor:
    """Each trunk function meets one function of u, and each run of N / P meets one of alpha."""
    p, h, n = factors
    terms = torch.empty(3, n, dtype=torch.int64)
    if terms.is_meta:  # as when loading; arithmetic there would import Dynamo, which is slow
        return terms
    index = torch.arange(n)
    return torch.stack([index // (n // p), index % h, index], out=terms)


MODELS: dict[str, type[OperatorModel]] = {
    "separable": SeparableMNO,
    "mno": MNO,
    "deeponet": DeepONetC,
    "mionet": MIONet,
}
