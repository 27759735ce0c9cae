"""Where the kernels are faster than plain torch, so that "auto" takes them."""

from collections.abc import Sequence

from torch import Tensor


def samples_faster(
    alpha_branch: Sequence[Tensor],
    u_branch: Sequence[Tensor],
    head: Tensor,
    plan: Tensor | None,
    precision: str,
) -> bool:
    return True


def points_faster(
    x: Tensor, coefficients: Tensor, layers: Sequence[Tensor], precision: str
) -> bool:
    return x.shape[1] >= 4
