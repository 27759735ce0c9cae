"""How each kind of model predicts one sample at points that it may have met before."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ...ops import reference
from .. import pipeline
from ..architectures import MODELS
from ..encodings import Periodicity
from ..kernel.mesh import Stencil
from ..kernel.model import LARGEST_LOG, Bank, Branches, KernelMNO
from ..kernel.trunk import MeshTrunk
from ..mean import Mean
from ..modal import model as modal
from ..modal.nodes import Nodes
from ..modal.ring import TILT, Ring
from ..networks import MLP
from ..operator_model import OperatorModel
from ..pattern import Pattern
from ..scaling import Affine, OutputScale, Radial, Scaling
from ..surrogate import Surrogate
from .memory import PARTS, ROUTES, Route
from .watch import context, kernels, tensors_of


def _detached(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach() for tensor in tensors]


def _has_empty(model: Surrogate) -> bool:
    return not all(tensor.numel() for tensor in tensors_of(model.modules()))


def _code(activation: str) -> int:
    return list(reference.ACTIVATIONS).index(activation)


def _rows(stencil: Stencil) -> list[Tensor]:
    return [each[0].contiguous() for each in (stencil.nodes, stencil.weights)]


def _standardized(model: Surrogate, x: Tensor) -> Tensor:
    return x if model.scaling is None else model.scaling.x.standardize(x)


def _columns(affine: Affine | None, size: int) -> Tensor:
    """The shift, scale and knee (3, size)."""
    table = torch.zeros(3, size, dtype=torch.float64)
    table[1] = 1
    if affine is not None and size:
        table[:2], table[2] = affine.table[:2], 0 if affine.knee is None else affine.knee
    return table


def _limits(model: Surrogate, signed_like: Surrogate | None) -> tuple[list[float], float]:
    """The signs that the channels keep, and the clip."""
    scale, channels = signed_like and getattr(signed_like.scaling, "y", None), model.channels or 1
    signs = [0.0] * channels
    if isinstance(scale, OutputScale) and not model.training:
        signs = scale.sign.expand(channels).tolist()
    return signs, math.inf if model.clip is None else model.clip


def _units(model: Surrogate) -> Any:
    """What `Surrogate._computed` does around `compute`, or None for an unusual scaling."""
    alpha, u, y = (getattr(model.scaling, role, None) for role in ("alpha", "u", "y"))
    if isinstance(alpha, Radial | OutputScale) or isinstance(u, OutputScale) or type(y) is Radial:
        return None
    m, q, channels = model.alpha_dim or 0, model.u_dim or 0, model.channels or 1
    growth = getattr(y, "growth", None)
    if growth is not None and ((m and alpha is None) or (q and u is None)):
        return None
    return kernels().units(
        m,
        torch.cat([_columns(alpha, m), _columns(u, q)], 1).tolist(),
        _columns(y, channels).tolist(),
        [0.0] * m + u.weights.expand(q).tolist() if isinstance(u, Radial) else [],
        [] if growth is None else growth.expand(-1, channels).flatten().tolist(),
        *_limits(model, model),
    )


def _layers(network: nn.Module | None, activation: str) -> list[Tensor] | None:
    if network is None:
        return []
    if type(network) is not MLP or network.activation != activation:
        return None
    return _pairs(network.layers)


def _pairs(layers: Any) -> list[Tensor] | None:
    if any(type(layer) is not nn.Linear or layer.bias is None for layer in layers):
        return None
    return [tensor for layer in layers for tensor in (layer.weight, layer.bias)]


def _separable(model: OperatorModel) -> Route | None:
    """It keeps the trunk's last hidden layer, and reads all later weights in place."""
    activation, channels, units = model.activation, model.channels or 1, _units(model)
    networks = model.alpha_branch, model.u_branch, model.trunk
    left, right, trunk = (_layers(network, activation) for network in networks)
    if left is None or right is None or trunk is None or len(trunk) < 4 or units is None:
        return None
    theta: list[Tensor] = [] if model.theta is None else [model.theta]
    if _has_empty(model) or any(t.dtype != torch.float32 for t in (*left, *right, *trunk, *theta)):
        return None
    values, indices = next(iter(_detached(theta)), None), getattr(model.pattern, "indices", None)
    branches = kernels().network_branches(
        *(context(), _detached(left), _detached(right), _detached(trunk[-2:])),
        values[None] if values is not None and values.ndim == 2 else values,
        *(indices, channels, _code(activation)),
    )

    def at(points: Tensor, is_frozen: bool) -> Any:
        x, layers, waves, _ = pipeline.trunk(model, _standardized(model, points), torch.float32)
        operands = x, _detached(layers), None if waves is None else waves.detach()
        return kernels().network_at(context(), branches, units, *operands)

    unread = [] if model.pattern is None else [model.pattern.plan]
    return Route(at, [*left, *right, *trunk[-2:], *theta, *unread])


def _kernel(model: KernelMNO) -> Route | None:
    """It keeps the runs' warped features and the points' stencils."""
    if model.layout is None or model.trunk.is_moving or (units := _units(model)) is None:
        return None
    own, trunk = model.branches, model.trunk
    if _has_empty(model) or any(
        t.dtype == torch.float32 for t in tensors_of([*own.modules(), trunk])
    ):
        return None
    terms, thetas = [], []
    for bank in own.banks:
        for index, ends in enumerate(bank.terms):
            thetas.append(getattr(bank, f"theta_{index}"))
            terms.append((bank.settings[index], bank.factors, thetas[-1].detach(), *ends))
    tensors = _detached([own.reading, own.axes, own.centres, own.mean])
    branches = kernels().kernel_branches(context(), *tensors, terms)

    def at(points: Tensor, is_frozen: bool) -> Any:
        stencil = trunk.stencil_at(_standardized(model, points).double())
        table = trunk.table
        if is_frozen:
            table = stencil(table.flatten(1)[None])[0].unflatten(1, table.shape[1:])
            stencil = Stencil(
                torch.arange(len(table)).view(1, -1, 1), table.new_ones(1, len(table), 1)
            )
        tensors = [*_detached([table, trunk.offsets]), *_rows(stencil)]
        return kernels().kernel_at(context(), branches, units, *tensors, LARGEST_LOG)

    return Route(at, [own.runs, own.reading, own.axes, own.mean, *thetas, trunk.table])


def _modal(model: modal.ModalMNO) -> Route | None:
    """It keeps the points' stencils. Which rows of the table they read depends on u's shift."""
    weights, ring, units = _pairs(model.layers), model.ring, _units(model)
    if not weights or units is None:
        return None
    if any(t.dtype != torch.float32 for t in (*weights, model.centre, model.head, model.table)):
        return None
    parts = None
    if ring is not None:
        buffers = _detached([ring.columns, ring.others, ring.slots, ring.table])
        parts = ring.shape, ring.leading, TILT, *buffers
    network = model.centre.detach(), _detached(weights), _code(modal.ACTIVATION)
    axes = None if model.axes is None else model.axes.detach()
    head = model.head.detach().view(len(model.head), -1, model.head.shape[-1])
    operands = units, parts, *network, axes, head, model.table.detach()

    def at(points: Tensor, is_frozen: bool) -> Any:
        stencil = model.nodes.stencil_at(_standardized(model, points).double())
        return kernels().modal_at(context(), *operands, *_rows(stencil), is_frozen)

    return Route(at, [*weights, model.centre, model.head, model.table, model.spreads])


def _mean(model: Mean) -> Route | None:
    routes = []
    for member in model.members:
        if type(member) not in ROUTES or (route := ROUTES[type(member)](member)) is None:
            return None
        routes.append(route)
    shares = model._table().tolist()
    limits = _limits(model, None if model.shares is None else model.members[0])

    def at(points: Tensor, is_frozen: bool) -> Any:
        members = [route.at(points.double(), is_frozen) for route in routes]
        return kernels().mean_of(members, shares, *limits)

    return Route(at, [tensor for route in routes for tensor in route.unkept])


ROUTES.update(dict.fromkeys(MODELS.values(), _separable))
ROUTES.update({KernelMNO: _kernel, modal.ModalMNO: _modal, Mean: _mean})
PARTS.update([nn.Linear, nn.ModuleList, MLP, Pattern, Periodicity, Branches, Bank, MeshTrunk])
PARTS.update([Nodes, Ring, Scaling, Affine, Radial, OutputScale])
