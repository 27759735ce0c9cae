"""The fast route for inversion: theta contracted with b(u) and tau(x) once."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import ops
from ..ops.reference import features
from . import pipeline
from .pipeline import Factorized


def response(model: Factorized, u: Tensor | None, x: Tensor) -> Callable[[Tensor], Tensor]:
    """`Surrogate.response`, of which a call costs only l(alpha).

    DeepONet-C has no l. There a call costs its one branch, and only the trunk is saved.
    """
    count, channels, h = len(x if u is None else u), model.channels or 1, model.factors[1]
    x, layers, frequencies, head = pipeline.trunk(model, x, torch.float64)
    with ops.backend("reference"):
        if model.alpha_branch is None:
            left, right = head.new_ones(1, 1, 1), torch.eye(h).to(head)[None]
            weights = pipeline.contract(model, [left], [right], head)[0]
        else:
            inputs = pipeline.branch(model, "u_branch", None if u is None else u[None], h, head)
            weights = _weights(model, inputs, head)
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


def _weights(model: Factorized, inputs: list[Tensor], head: Tensor) -> Tensor:
    """The coefficients (I, P, size) that each entry of l(alpha) multiplies."""
    ranks = model.factors
    if model.pattern is None:
        identity = torch.eye(ranks[0]).to(head)[None]
        return pipeline.contract(model, [identity], inputs, head)[0].transpose(0, 1)
    # The identity would take every non-zero through all P of its rows.
    indices = model.pattern.indices
    values = features(inputs, model.activation)[0][:, indices[1]]
    values = values if model.theta is None else values * model.theta
    matrices = (
        torch.sparse_coo_tensor(indices[::2], each, ranks[::2], check_invariants=False)
        for each in values
    )
    return torch.stack([matrix @ head for matrix in matrices])
