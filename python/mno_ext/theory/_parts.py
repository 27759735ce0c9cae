"""A model's networks under the paper's names, and what each of them reads."""

import torch
from torch import Tensor, nn

from ..models import OperatorModel
from ..ops.reference import fourier

ROWS_PER_PASS = 4096  # keeps the hidden layers in cache


def networks(model: OperatorModel) -> dict[str, nn.Module]:
    """Those of "l", "b" and "tau" that the model has."""
    named = {"l": model.alpha_branch, "b": model.u_branch, "tau": model.trunk}
    return {name: network for name, network in named.items() if network is not None}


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
        if values is None or values.shape[-1:] != (size,):
            found = None if values is None else tuple(values.shape)
            raise ValueError(f"{name} must have shape (..., {size}), got {found}")
        values = values.to(like.device)
        affine = None if standardized else getattr(model.scaling, name, None)
        return (values if affine is None else affine.standardize(values)).to(like.dtype)

    for_l, for_b = model._branch_rows(
        prepare("alpha", alpha, model.alpha_dim), prepare("u", u, model.u_dim)
    )
    points = prepare("x", x, model.x_dim)
    assert points is not None
    points = points.reshape(-1, model.x_dim)
    points = points[points.isfinite().all(dim=1)]  # padding may hold NaN
    named = {"l": for_l, "b": for_b, "tau": fourier(points, model.frequencies)}
    return {name: t.reshape(-1, t.shape[-1]) for name, t in named.items() if t is not None}


@torch.no_grad()
def peaks(network: nn.Module, rows: Tensor) -> Tensor:
    """The largest size (outputs,) of each output over `rows`."""
    if not len(rows):
        raise ValueError("a network's outputs cannot be measured on no inputs")
    parts = [network(part).abs().amax(dim=0) for part in rows.split(ROWS_PER_PASS)]
    return torch.stack(parts).amax(dim=0)
