"""Writes a small constructed network out in full, as a model with a sparse theta."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..models import DeepONetC, SeparableMNO
from .budget import Plan
from .bumps import Bumps
from .spaces import Cover, tensor_grid

MAX_NETWORKS = 2**17  # per branch; a model runs every one of them on every input
MAX_NONZEROS = 2**22  # about 0.5 GB while the model sorts its indices
MAX_TRUNK_NETWORKS = 2**12  # a model multiplies by an N x N matrix after a trunk of this kind
EVALUATIONS_PER_PASS = 2**16  # rows x networks; bounds the hidden layers' memory


class BumpLayer(nn.Module):
    """All the bumps of a family, from rows (R, n) to features (R, size), by literal networks.

    The bumps are translates, so one network serves them all. It is the one at the first corner,
    which has the largest weights and the most non-zeros.
    """

    offsets: Tensor

    def __init__(self, family: Bumps) -> None:
        super().__init__()
        self.corner = family.network(0)
        self.register_buffer("offsets", _all_nodes(family) * family.spacing)

    def forward(self, rows: Tensor) -> Tensor:
        passes = rows.split(max(1, EVALUATIONS_PER_PASS // len(self.offsets)))
        shifted = (part.to(self.offsets.dtype)[:, None] - self.offsets for part in passes)
        return torch.cat([self.corner(z)[..., 0] for z in shifted])


def _all_nodes(family: Bumps) -> Tensor:
    return tensor_grid(torch.arange(family.nodes), family.inputs)


def _reachable(family: Bumps, covers: tuple[Cover, ...]) -> tuple[Tensor, Tensor]:
    """The numbers and centres of the bumps that a Lipschitz input can make non-zero."""
    centres, counts = family.centres(_all_nodes(family)), [cover.count for cover in covers]
    keep = torch.ones(len(centres), dtype=torch.bool)
    blocks = zip(covers, centres.split(counts, dim=1), family.spacing.split(counts), strict=True)
    for cover, values, spacing in blocks:
        distance = (cover.sensors[:, None] - cover.sensors).norm(dim=-1)
        allowed = cover.space.lipschitz * distance + 2 * family.reach * spacing
        keep &= ((values[:, :, None] - values[:, None]).abs() <= allowed).flatten(1).all(dim=1)
    return keep.nonzero()[:, 0], centres[keep]


def _rounding_error(plan: Plan, dtype: torch.dtype) -> float:
    """A bound on what a model in `dtype` adds to the error. Its bumps stay in float64.

    The output is an average of entries of theta, so each rounding is relative to the largest.
    There is one for each active term of the sums, and seven in a term's factors and products.
    A rounded input moves less weight between the bumps than 8 * nodes roundings do.
    """
    terms = plan.worst_calls * 2**plan.V.dim
    inputs = sum(8 * family.nodes * family.inputs for family in (*plan.branches, plan.trunk))
    return (terms + 7 + inputs) * torch.finfo(dtype).eps / 2 * _ceiling(plan)


def _ceiling(plan: Plan) -> float:
    """No output is larger: theta is within V.bound + eps, and the products add less than eps."""
    return plan.V.bound + 2 * plan.eps


def to_model(
    plan: Plan, theta_block: Callable[[Tensor, Tensor], Tensor]
) -> SeparableMNO | DeepONetC:
    """The model for `plan`, with theta from `theta_block(sensor values, points)`.

    Theta has torch's default dtype if the budget's allowance for rounding covers that, and
    otherwise float64. The clip never acts; it puts the model in a class of Def. 2.4.
    """
    limits = [(branch, MAX_NETWORKS) for branch in plan.branches]
    for family, limit in [*limits, (plan.trunk, MAX_TRUNK_NETWORKS)]:
        if family.size > limit:
            raise ValueError(
                f"eps={plan.eps:g} needs a family of {family.nodes}^{family.inputs} networks, and "
                f"a model can hold {limit}; construct with a larger eps, or call the network itself"
            )
    covers = plan.alpha_cover, plan.u_cover
    separable = plan.form == "separable"
    groups = [covers[:1], covers[1:]] if separable else [covers]
    numbers, centres = zip(*map(_reachable, plan.branches, groups), strict=True)
    nonzeros = math.prod(map(len, numbers)) * plan.trunk.size
    if nonzeros > MAX_NONZEROS:
        raise ValueError(
            f"eps={plan.eps:g} needs {nonzeros} entries of theta, and the limit is {MAX_NONZEROS}; "
            "construct with a larger eps, or call the network itself"
        )
    choices = torch.cartesian_prod(*(torch.arange(len(n)) for n in numbers)).view(-1, len(numbers))
    values = torch.cat([c[choice] for c, choice in zip(centres, choices.T, strict=True)], dim=1)
    entries = theta_block(values, plan.trunk.centres(_all_nodes(plan.trunk))).flatten()
    indices = torch.cartesian_prod(*numbers, torch.arange(plan.trunk.size)).T
    ranks = tuple(family.size for family in (*plan.branches, plan.trunk))
    model = (SeparableMNO if separable else DeepONetC)(
        plan.alpha_cover.count,
        plan.u_cover.count,
        plan.V.dim,
        ranks=ranks,
        activation="relu",
        clip=_ceiling(plan),
        theta=torch.sparse_coo_tensor(indices, entries, ranks, check_invariants=True),
        alpha_branch=BumpLayer(plan.branches[0]) if separable else None,
        u_branch=BumpLayer(plan.branches[-1]),
        trunk=BumpLayer(plan.trunk),
    )
    if _rounding_error(plan, torch.get_default_dtype()) > plan.budget["rounding"]:
        model.theta = nn.Parameter(entries)  # the constructor has rounded its own copy
    return model
