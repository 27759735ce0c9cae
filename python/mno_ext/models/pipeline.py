"""The steps from a model's arguments to the operands of the two stages in `ops`."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from ..ops import reference
from ..ops.broadcast import Pairing, reshaped
from . import calls
from .networks import fusable_weights
from .scaling import Affine

if TYPE_CHECKING:
    from .base import OperatorModel


class Trunk(NamedTuple):
    """The operands of the point stage, and the last layer (N, C (W + 1)) that is folded in."""

    x: Tensor
    layers: list[Tensor]
    frequencies: Tensor | None
    head: Tensor


def check_call(
    model: "OperatorModel", alpha: Tensor | None, u: Tensor | None, x: Tensor, device: torch.device
) -> list[int]:
    """The output's leading axes, if the arguments suit the model."""
    calls.check_input("alpha", alpha, model.alpha_dim, device)
    calls.check_input("u", u, model.u_dim, device)
    calls.check_input("x", x, model.x_dim, device)
    return calls.leading_shape(alpha, u, x)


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


def _coordinates(
    model: "OperatorModel", x: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    periodicity = model.periodicity
    if periodicity is None:
        return x.to(dtype), model.frequencies
    x = periodicity.fold(x, None if model.scaling is None else model.scaling.x)
    return x.to(dtype), periodicity.harmonics(model.frequencies, dtype)


def trunk_features(model: "OperatorModel", x: Tensor, dtype: torch.dtype) -> Tensor:
    """What the trunk reads at standardized points."""
    features = reference.fourier(*_coordinates(model, x, dtype))
    return features if model.periodicity is None else model.periodicity.hide(features)


def trunk(model: "OperatorModel", x: Tensor, dtype: torch.dtype) -> Trunk:
    """The trunk at standardized points (G, J, d). One that cannot be fused is run here."""
    rank, channels = model.factors[2], model.channels or 1
    weights = fusable_weights(model.trunk, model.activation)
    if weights is None:
        size = rank * channels
        tau = call("trunk", model.trunk, trunk_features(model, x, dtype), size)
        identity = torch.eye(size, size + 1, dtype=dtype, device=x.device)
        return Trunk(tau, [], None, identity.view(rank, -1))
    if model.periodicity is not None:
        weights[0] = model.periodicity.hide(weights[0])
    x, frequencies = _coordinates(model, x, dtype)
    head = torch.cat([weights[-2], weights[-1].unsqueeze(1)], dim=1)
    return Trunk(x, weights[:-2], frequencies, reshaped(head, rank, channels * head.shape[1]))


def branch(
    model: "OperatorModel", name: str, rows: Tensor | None, rank: int, head: Tensor
) -> list[Tensor]:
    """The sample stage's operand for standardized rows (G, R, dim)."""
    if rows is None:
        return [head.new_ones(1, 1, 1)]
    rows, network = rows.to(head.dtype), getattr(model, name)
    weights = fusable_weights(network, model.activation)
    return [call(name, network, rows, rank)] if weights is None else [rows, *weights]


def contract(
    model: "OperatorModel", left: list[Tensor], right: list[Tensor], head: Tensor
) -> Tensor:
    """The sample stage with the model's theta."""
    theta: Tensor | None = model.theta
    if theta is not None and theta.ndim == 2:
        theta = theta[None]
    plan = None if model.pattern is None else model.pattern.plan
    return ops.sample_stage(left, right, head, theta, plan, model.activation)


def coefficients(
    model: "OperatorModel", alpha: Tensor | None, u: Tensor | None, head: Tensor, groups: Pairing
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
    flat = rows.flatten(0, 1)
    features = network(flat)
    if features.shape != (flat.shape[0], rank):
        raise ValueError(
            f"{name} must map {tuple(flat.shape)} to {(flat.shape[0], rank)}, "
            f"but returned {tuple(features.shape)}"
        )
    return features.to(rows.dtype).unflatten(0, rows.shape[:2])
