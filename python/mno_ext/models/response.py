"""A model as a function of alpha alone, for fixed inputs and points."""

import copy

import torch
from torch import Tensor

from .. import ops
from . import pipeline
from .base import OperatorModel
from .scaling import Affine, Scaling

# Of a finite difference, in prior standard deviations. In float64 it leaves six good digits.
STEP = 1e-6


def frozen(model: OperatorModel) -> OperatorModel:
    """A float64 copy on the CPU, in evaluation mode and with a scaling, for `Response`."""
    model = copy.deepcopy(model).cpu().double().eval().requires_grad_(False)
    if model.scaling is None:
        unit = Affine(0, 1, 0, 0)
        model.scaling = Scaling(alpha=unit, u=unit, x=unit, y=unit)
    return model


class Response:
    """Contracts theta with b(u) and tau(x) once, so that a call costs only l(alpha).

    DeepONet-C has no l. There a call costs its one branch, and only the trunk is saved.

    Args:
        model: from `frozen`.
        u, x, mask: I experiments in physical units, as (I, q), (J, d) or (I, J, d), and (I, J).
    """

    def __init__(self, model: OperatorModel, u: Tensor | None, x: Tensor, mask: Tensor) -> None:
        assert model.scaling is not None
        self.model, self.y = model, model.scaling.y
        self.u = pipeline.standardize(model.scaling.u, u)
        count, (p, h, _) = len(mask), model.factors
        pairing, x, _ = pipeline.group_points(x, mask, [count], model.scaling.x)
        self.x = model.scaling.x.standardize(x)  # (1 or I, J, d)
        x, layers, frequencies, head = pipeline.trunk(model, self.x, torch.float64)
        with ops.backend("reference"):
            if model.alpha_branch is None:
                left, right = head.new_ones(1, 1, 1), torch.eye(h).to(head)[None]
                weights = pipeline.contract(model, [left], [right], head)[0]
            else:
                rows = None if self.u is None else self.u[None]
                inputs = pipeline.branch(model, "u_branch", rows, h, head)
                weights = pipeline.contract(model, [torch.eye(p).to(head)[None]], inputs, head)
                weights = weights[0].transpose(0, 1)
            weights = weights.expand(count, -1, -1).unflatten(-1, (model.channels or 1, -1))
            raw = ops.point_stage(
                *(x, weights.reshape(pairing.groups, -1, *weights.shape[2:]), layers),
                activation=model.activation,
                frequencies=frequencies,
            )
        self.basis = raw.reshape(count, weights.shape[1], -1)  # (I, K, J C)

    def __call__(self, alpha: Tensor) -> Tensor:
        """Physical outputs (S, I, J, C) for standardized tasks (S, m)."""
        model = self.model
        rows, network = alpha[None], model.alpha_branch
        if network is None:
            _, joined = model._branch_rows(rows, None if self.u is None else self.u[:, None])
            assert joined is not None and model.u_branch is not None
            rows, network = joined, model.u_branch
        raw = pipeline.call("the branch", network, rows, self.basis.shape[1]) @ self.basis
        y = self.y.restore(raw.transpose(0, 1).unflatten(-1, (-1, model.channels or 1)))
        return y if model.clip is None else y.clamp(-model.clip, model.clip)

    def linearized(self, alpha: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and their slopes (S, r, I, J, C) along `directions` (r, m)."""
        steps = torch.cat([torch.zeros_like(directions[:1]), STEP * directions])
        y = self((alpha[:, None] + steps).flatten(0, 1)).unflatten(0, (len(alpha), -1))
        return y[:, 0], (y[:, 1:] - y[:, :1]) / STEP
