"""A model's networks under the paper's names, and what each of them reads."""

import torch
from torch import Tensor, nn

from ..models import Affine, DeepONetC, OperatorModel

ROWS_PER_PASS = 4096  # keeps the hidden layers in cache


def networks(model: OperatorModel) -> dict[str, nn.Module]:
    """Those of "l", "b" and "tau" that the model has."""
    if not isinstance(model, OperatorModel):
        raise ValueError(
            f"model must be one of the four models, got {type(model).__name__}; for the result of "
            "construct, pass net.to_model(), or give net.b.network(0) to measure_network"
        )
    named = {"l": model.alpha_branch, "b": model.u_branch, "tau": model.trunk}
    return {name: network for name, network in named.items() if network is not None}


def is_warped(model: OperatorModel, name: str) -> bool:
    """Whether the model's scaling of "alpha", "u", "x" or "y" is not affine."""
    affine = getattr(model.scaling, name, None)
    return affine is not None and (affine.knee is not None or type(affine) is not Affine)


def network_rows(
    model: OperatorModel,
    alpha: Tensor | None,
    u: Tensor | None,
    x: Tensor | None,
    standardized: bool,
) -> dict[str, Tensor]:
    """The rows (R, dim) that each network reads when the model is given these inputs."""
    like = next(model.parameters())

    def prepare(name: str, values: Tensor | None, size: int | None) -> Tensor | None:
        if size is None:
            return None
        values = None if values is None else torch.as_tensor(values, device=like.device)
        if values is None or values.shape[-1:] != (size,):
            found = None if values is None else tuple(values.shape)
            raise ValueError(f"{name} must have shape (..., {size}), got {found}")
        affine = None if standardized else getattr(model.scaling, name, None)
        return values if affine is None else affine.standardize(values)

    alpha, u = prepare("alpha", alpha, model.alpha_dim), prepare("u", u, model.u_dim)
    if (
        isinstance(model, DeepONetC)
        and alpha is not None
        and u is not None
        and alpha.ndim != u.ndim
    ):
        raise ValueError(
            f"alpha {tuple(alpha.shape)} and u {tuple(u.shape)} must have the same number of axes; "
            "for one task per group of inputs, pass alpha[:, None]"
        )
    for_l, for_b = model._branch_rows(alpha, u)
    points = prepare("x", x, model.x_dim)
    assert points is not None
    points = points.reshape(-1, model.x_dim)
    points = points[points.isfinite().all(dim=1)]  # padding may hold NaN
    named = {"l": for_l, "b": for_b, "tau": model.trunk_features(points)}
    return {k: t.reshape(-1, t.shape[-1]).to(like.dtype) for k, t in named.items() if t is not None}


@torch.no_grad()
def peaks(network: nn.Module, rows: Tensor) -> Tensor:
    """The largest size (outputs,) of each output over `rows`, without dropout."""
    if not len(rows):
        raise ValueError("a network's outputs cannot be measured on no inputs")
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        parts = [network(part).abs().amax(dim=0) for part in rows.split(ROWS_PER_PASS)]
    finally:
        for module, mode in modes.items():
            module.training = mode
    return torch.stack(parts).amax(dim=0)
