"""Keeps a model inside the bounds I, kappa and R of Def. 2.2 and 2.4 while it trains."""

from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from ..models import MLP, ConvBranch, OperatorModel
from ._parts import network_rows, networks, peaks
from ._ranges import positive

OUTPUT_MARGIN = 1e-4  # relative; keeps a rescaled output inside under another order of summation
THETA_AXES = {"l": 0, "b": 1, "tau": 2}


@dataclass(frozen=True)
class Bounds:
    """Bounds on a model's stored numbers, which are in standardized units. None leaves one free.

    They limit sizes only. A class of Def. 2.4 also needs ReLU networks of the plain inputs and a
    clip, which `measure` checks.

    Args:
        theta: I, on each entry of a learned theta. A model without one has fixed ones.
        weight: kappa, on each weight and bias of l, b and tau.
        output: R, on each output of l, b and tau, at the inputs given to `project` or `contains`.
    """

    theta: float | None = None
    weight: float | None = None
    output: float | None = None

    def __post_init__(self) -> None:
        positive(**{name: value for name, value in asdict(self).items() if value is not None})

    @torch.no_grad()
    def project(
        self,
        model: OperatorModel,
        alpha: Tensor | None = None,
        u: Tensor | None = None,
        x: Tensor | None = None,
        *,
        standardized: bool = False,
    ) -> None:
        """Move `model` inside the bounds, in place.

        Weights and theta are clamped. An output that is too large at the inputs, which are given
        as to the model, is scaled down, and theta is scaled up to make up for it as far as its
        bound allows. Outputs only shrink, so a call on each batch in turn covers a whole data set.
        """
        rows = self._rows(model, alpha, u, x, standardized)
        parts = networks(model)
        if rows and not all(isinstance(network, MLP | ConvBranch) for network in parts.values()):
            raise ValueError("an output bound needs the model's own networks, not your modules")
        for name, network in parts.items():
            for parameter in network.parameters():
                _clamp(parameter, self.weight)
            if self.output is not None and isinstance(network, MLP | ConvBranch):
                excess = peaks(network, rows[name]) / self.output
                excess = excess.view(model.factors[THETA_AXES[name]], -1).amax(dim=1)
                _shrink(model, network, THETA_AXES[name], excess)
        if model.theta is not None:
            _clamp(model.theta, self.theta)

    @torch.no_grad()
    def contains(
        self,
        model: OperatorModel,
        alpha: Tensor | None = None,
        u: Tensor | None = None,
        x: Tensor | None = None,
        *,
        standardized: bool = False,
    ) -> bool:
        """Whether `model` keeps every bound, the one on outputs at the given inputs."""
        rows = self._rows(model, alpha, u, x, standardized)
        parts = networks(model)
        checks: list[tuple[Tensor | None, float | None]] = [(model.theta, self.theta)]
        checks += [(p, self.weight) for network in parts.values() for p in network.parameters()]
        checks += [(peaks(parts[name], inputs), self.output) for name, inputs in rows.items()]
        return all(
            values is None or bound is None or values.abs().max().item() <= bound
            for values, bound in checks
        )

    def _rows(
        self,
        model: OperatorModel,
        alpha: Tensor | None,
        u: Tensor | None,
        x: Tensor | None,
        standardized: bool,
    ) -> dict[str, Tensor]:
        if self.output is None:
            return {}
        if x is None:
            raise ValueError("an output bound holds at given inputs, so pass alpha, u and x")
        return network_rows(model, alpha, u, x, standardized)


def _clamp(values: Tensor, bound: float | None) -> None:
    if bound is None:
        return
    edge = torch.tensor(bound, dtype=values.dtype)
    if edge.item() > bound:  # float32 rounds 0.1 upward
        edge = edge.nextafter(torch.zeros_like(edge))
    values.clamp_(-edge.item(), edge.item())


def _shrink(model: OperatorModel, network: MLP | ConvBranch, axis: int, excess: Tensor) -> None:
    """Divide each basis function by its `excess` (rank,) above 1, and multiply theta to match."""
    factor = torch.where(excess > 1 - OUTPUT_MARGIN / 2, excess / (1 - OUTPUT_MARGIN), 1)
    for parameter in network.layers[-1].parameters():
        parameter.view(len(factor), -1).div_(factor[:, None])
    if model.theta is None:
        return
    if model.pattern is not None:
        model.theta.mul_(factor[model.pattern.indices[axis]])
    else:
        model.theta.view(model.factors).movedim(axis, -1).mul_(factor)
