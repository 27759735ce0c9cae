"""The fast route for inversion: theta contracted with b(u) and tau(x) once."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import ops
from . import pipeline
from .pipeline import Factorized


def response(model: Factorized, u: Tensor | None, x: Tensor) -> Callable[[Tensor], Tensor]:
    """`Surrogate.response`, of which a call costs only l(alpha).

    DeepONet-C has no l. There a call costs its one branch, and only the trunk is saved.
    """
    count, channels, (p, h, _) = len(x if u is None else u), model.channels or 1, model.factors
    x, layers, frequencies, head = pipeline.trunk(model, x, torch.float64)
    with ops.backend("reference"):
        if model.alpha_branch is None:
            left, right = head.new_ones(1, 1, 1), torch.eye(h).to(head)[None]
            weights = pipeline.contract(model, [left], [right], head)[0]
        else:
            inputs = pipeline.branch(model, "u_branch", None if u is None else u[None], h, head)
            weights = pipeline.contract(model, [torch.eye(p).to(head)[None]], inputs, head)
            weights = weights[0].transpose(0, 1)
        weights = weights.expand(count, -1, -1).unflatten(-1, (channels, -1))
        raw = ops.point_stage(
            *(x, weights.reshape(len(x), -1, *weights.shape[2:]), layers),
            activation=model.activation,
            frequencies=frequencies,
        )
    basis = raw.reshape(count, weights.shape[1], -1)  # (I, K, J C)

    def outputs(alpha: Tensor) -> Tensor:
        rows, network = alpha[None], model.alpha_branch
        if network is None:
            _, joined = model._branch_rows(rows, None if u is None else u[:, None])
            assert joined is not None and model.u_branch is not None
            rows, network = joined, model.u_branch
        raw = pipeline.call("the branch", network, rows, basis.shape[1]) @ basis
        return raw.transpose(0, 1).unflatten(-1, (-1, channels))

    return outputs
