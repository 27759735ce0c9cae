"""The steps from a model's arguments to the operands of the two stages in `ops`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from ..ops import choice, reference
from ..ops.broadcast import Pairing, reshaped
from . import calls
from .encodings import Periodicity
from .networks import fusable_weights
from .pattern import Pattern
from .scaling import Affine
from .surrogate import Surrogate


class Factorized(Surrogate):
    """The parts that these steps read, which `OperatorModel` builds."""

    factors: tuple[int, int, int]  # the sizes (P, H, N) as the stages see them
    activation: str
    alpha_branch: nn.Module | None
    u_branch: nn.Module | None
    trunk: Any
    theta: nn.Parameter | None
    pattern: Pattern | None
    frequencies: Tensor | None
    periodicity: Periodicity | None

    def _branch_rows(
        self, alpha: Tensor | None, u: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        return alpha, u

    def _like(self) -> Tensor:
        return self.theta if self.theta is not None else next(self.parameters())


class Trunk(NamedTuple):
    """The operands of the point stage, and the last layer (N, C (W + 1)) that is folded in."""

    x: Tensor
    layers: list[Tensor]
    frequencies: Tensor | None
    head: Tensor


def standardize(affine: Affine | None, values: Tensor | None) -> Tensor | None:
    return values if affine is None or values is None else affine.standardize(values)


def group_points(
    x: Tensor, mask: Tensor | None, leading: list[int], affine: Affine | None
) -> tuple[Pairing, Tensor, Tensor | None]:
    """Group the samples that share points: x becomes (G, J, d), and the mask (G, T, J)."""
    pairing = Pairing(x.shape[:-2] if x.ndim > 2 else [1] * len(leading), leading)
    points = x.shape[-2]
    x = pairing.arrange(x, pairing.groups, points, x.shape[-1]) if x.ndim > 2 else x[None]
    if mask is not None:
        mask = calls.expand_mask(mask, [*leading, points], x.device)
        mask = pairing.arrange(mask, pairing.groups, pairing.right, points)
        padding = 0 if affine is None else affine.low  # in place of what may be NaN
        x = torch.where(mask.any(1).unsqueeze(-1), x, padding)
    return pairing, x, mask


def _coordinates(model: Factorized, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    periodicity = model.periodicity
    if periodicity is None:
        return x.to(dtype), model.frequencies
    x = periodicity.fold(x, None if model.scaling is None else model.scaling.x)
    return x.to(dtype), periodicity.harmonics(model.frequencies, dtype)


def trunk_features(model: Factorized, x: Tensor, dtype: torch.dtype) -> Tensor:
    """What the trunk reads at standardized points."""
    features = reference.fourier(*_coordinates(model, x, dtype))
    return features if model.periodicity is None else model.periodicity.hide(features)


def trunk(model: Factorized, x: Tensor, dtype: torch.dtype) -> Trunk:
    """The trunk at standardized points (G, J, d). One that cannot be fused is run here."""
    rank, channels = model.factors[2], model.channels or 1
    weights = fusable_weights(model.trunk, model.activation)
    if weights is None:
        tau = call("trunk", model.trunk, trunk_features(model, x, dtype), rank * channels)
        return Trunk(tau, [], None, identity_head(model, tau))
    if model.periodicity is not None:
        weights[0] = model.periodicity.hide(weights[0])
    x, frequencies = _coordinates(model, x, dtype)
    head = torch.cat([weights[-2], weights[-1].unsqueeze(1)], dim=1)
    return Trunk(x, weights[:-2], frequencies, reshaped(head, rank, channels * head.shape[1]))


def identity_head(model: Factorized, like: Tensor) -> Tensor:
    """The head of a trunk that is not fused, and so has applied its last layer itself."""
    size = model.factors[2] * (model.channels or 1)
    return torch.eye(size, size + 1, dtype=like.dtype, device=like.device).view(
        model.factors[2], -1
    )


def branch(
    model: Factorized, name: str, rows: Tensor | None, rank: int, head: Tensor
) -> list[Tensor]:
    """The sample stage's operand for standardized rows (G, R, dim)."""
    if rows is None:
        return [head.new_ones(1, 1, 1)]
    rows, network = rows.to(head.dtype), getattr(model, name)
    weights = fusable_weights(network, model.activation)
    return [call(name, network, rows, rank)] if weights is None else [rows, *weights]


def contract(model: Factorized, left: list[Tensor], right: list[Tensor], head: Tensor) -> Tensor:
    """The sample stage with the model's theta."""
    theta: Tensor | None = model.theta
    if theta is not None and theta.ndim == 2:
        theta = theta[None]
    plan = None if model.pattern is None else model.pattern.plan
    return ops.sample_stage(left, right, head, theta, plan, model.activation)


def coefficients(
    model: Factorized, alpha: Tensor | None, u: Tensor | None, head: Tensor, groups: Pairing
) -> Tensor:
    """The vectors (G, T, C, W + 1) that the samples apply to the trunk's last hidden layer."""
    alpha, u = model._branch_rows(alpha, u)
    axes = [list(rows.shape[:-1]) for rows in (alpha, u) if rows is not None]
    ones = [1] * len(axes[0])
    pairing = Pairing(ones if alpha is None else axes[0], ones if u is None else axes[-1])
    if alpha is not None:
        alpha = pairing.arrange(alpha, pairing.groups, pairing.left, alpha.shape[-1])
    if u is not None:
        u = pairing.arrange(u, pairing.groups, pairing.right, u.shape[-1])
    left = branch(model, "alpha_branch", alpha, model.factors[0], head)
    right = branch(model, "u_branch", u, model.factors[1], head)
    size, channels = head.shape[1], model.channels or 1
    found = contract(model, left, right, head)
    if not pairing.keeps(groups):
        found = pairing.restore(found, size).expand(*groups.shape, -1)
    return groups.arrange(found, groups.groups, groups.right, channels, size // channels)


def call(name: str, network: nn.Module, rows: Tensor, rank: int) -> Tensor:
    """Run a module that the kernels cannot fuse on rows (G, R, dim)."""
    if not rows.is_cpu:
        choice.note_plain_torch(name, "the kernels fuse only plain MLPs with hidden layers")
    flat = rows.flatten(0, 1)
    features = network(flat)
    if features.shape != (flat.shape[0], rank):
        raise ValueError(
            f"{name} must map {tuple(flat.shape)} to {(flat.shape[0], rank)}, "
            f"but returned {tuple(features.shape)}"
        )
    return features.to(rows.dtype).unflatten(0, rows.shape[:2])
