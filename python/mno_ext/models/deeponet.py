"""DeepONet, with alpha and u joined in its one branch."""

import torch
from torch import Tensor

from .operator_model import OperatorModel
from .pattern import diagonal


class DeepONetC(OperatorModel):
    """Clip(sum_k b_k(alpha, u) tau_k(x)) of Eq. 17 with ranks=(H,), or with ranks=(H, N),
    Clip(sum_kl theta_kl b_k(alpha, u) tau_l(x)) of Eq. 18. The one branch is `u_branch`."""

    default_ranks = (128,)
    rank_counts = (1, 2)

    def _factors(self) -> tuple[int, int, int]:
        return 1, self.ranks[0], self.ranks[-1]

    def _fixed_pattern(self) -> Tensor | None:
        return diagonal(self.factors) if len(self.ranks) == 1 else None

    def _theta_shape(self) -> tuple[int, ...]:
        return self.factors[1:]

    def _branch_inputs(self) -> tuple[None, int]:
        return None, (self.alpha_dim or 0) + (self.u_dim or 0)

    def _branch_rows(self, alpha: Tensor | None, u: Tensor | None) -> tuple[None, Tensor | None]:
        if alpha is None or u is None:
            return None, u if alpha is None else alpha
        leading = [b if a == 1 else a for a, b in zip(alpha.shape[:-1], u.shape[:-1], strict=True)]
        return None, torch.cat([alpha.expand(*leading, -1), u.expand(*leading, -1)], dim=-1)
