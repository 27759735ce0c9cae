"""The model in which each function of alpha has its own DeepONet."""

from torch import Tensor

from .operator_model import OperatorModel
from .pattern import diagonal


class MNO(OperatorModel):
    """Clip(sum_pk l_p(alpha) b_pk(u) tau_pk(x)) of Def. 2.3; ranks=(P, H)."""

    default_ranks = (16, 32)
    rank_counts = (2,)

    def _factors(self) -> tuple[int, int, int]:
        p, h = self.ranks[0] if self.alpha_dim else 1, self.ranks[1] if self.u_dim else 1
        return p, p * h if self.u_dim else 1, p * h

    def _fixed_pattern(self) -> Tensor:
        return diagonal(self.factors)
