"""The paper's separable model, with a learned theta."""

from torch import Tensor

from .operator_model import OperatorModel


class SeparableMNO(OperatorModel):
    """Clip(sum_pkl theta_pkl l_p(alpha) b_k(u) tau_l(x)) of Eq. 2 and Def. 2.4; ranks=(P, H, N)."""

    default_ranks = (16, 64, 128)
    rank_counts = (3,)

    def _factors(self) -> tuple[int, int, int]:
        p, h, n = self.ranks
        return p if self.alpha_dim else 1, h if self.u_dim else 1, n

    def _start_tasks(self, bias: Tensor) -> None:
        bias[0] = 2.0
