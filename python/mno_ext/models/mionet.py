"""MIONet, whose three networks share one rank."""

from torch import Tensor

from .operator_model import OperatorModel
from .pattern import diagonal


class MIONet(OperatorModel):
    """Clip(sum_k l_k(alpha) b_k(u) tau_k(x)), a baseline; ranks=(H,)."""

    default_ranks = (128,)
    rank_counts = (1,)

    def _factors(self) -> tuple[int, int, int]:
        (h,) = self.ranks
        return h if self.alpha_dim else 1, h if self.u_dim else 1, h

    def _fixed_pattern(self) -> Tensor:
        return diagonal(self.factors)
