"""The network classes of Def. 2.2 and 2.4, and the complexity counts of Section 3."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..models import MLP, MNO, ConvBranch, DeepONetC, OperatorModel
from ..ops import reference
from ._parts import is_warped, network_rows, networks, peaks
from .convert import BumpLayer
from .generalization import Architecture, Family
from .relu import ReluNetwork


@dataclass(frozen=True)
class NetworkClass:
    """F_NN(d_1, d_2, L, p, K, kappa, R) of Def. 2.2, with its arguments in that order.

    `depth` counts affine layers, the last included. Each output is its own scalar network, so
    `nonzeros` counts all the hidden layers and one row of the last.
    """

    inputs: int
    outputs: int
    depth: int
    width: int
    nonzeros: int
    weight: float
    output: float = math.inf

    def includes(self, other: "NetworkClass") -> bool:
        """Whether `other` has the same inputs and outputs, and is within each bound."""
        same = (self.inputs, self.outputs) == (other.inputs, other.outputs)
        bounds = [field.name for field in fields(self)[2:]]
        return same and all(getattr(other, name) <= getattr(self, name) for name in bounds)


def _affine_layers(network: nn.Module) -> list[tuple[Tensor, Tensor]]:
    if isinstance(network, BumpLayer):
        network = network.corner
    if not isinstance(network, MLP | ConvBranch | ReluNetwork):
        raise ValueError(
            "only a model's built-in networks and a ReluNetwork have the sizes of Def. 2.2, "
            f"got {type(network).__name__}"
        )
    return [
        (layer.get_parameter("weight"), layer.get_parameter("bias")) for layer in network.layers
    ]


class _Layer(NamedTuple):
    """The sizes of one affine layer of Eq. 1."""

    units: int
    nonzeros: int
    weight: float


def _dense_layer(weight: Tensor, bias: Tensor) -> _Layer:
    entries = torch.cat([weight.flatten(), bias])
    return _Layer(len(bias), int(entries.count_nonzero()), entries.abs().max().item())


def _convolution_layers(branch: ConvBranch) -> Iterator[_Layer]:
    """Each convolution, with the averaging before it, as the sparse matrix that it stands for."""
    grid, axes = branch.grid, len(branch.grid)
    convolve: Any = (F.conv1d, F.conv2d, F.conv3d)[axes - 1]
    for layer, window in zip(branch.convolutions, [(1,) * axes, *branch.windows], strict=True):
        weight, bias = (layer.get_parameter(name).cpu().double() for name in ("weight", "bias"))
        cells = torch.ones((), dtype=torch.float64)  # how many values each average takes
        for size, step in zip(grid, window, strict=True):
            cells = cells[..., None] * (size - torch.arange(0, size, step)).clamp(max=step)
        grid, taps = tuple(cells.shape), weight.flatten(2).flatten(0, 1)
        shifts = torch.eye(taps.shape[1], dtype=torch.float64).view(-1, 1, *weight.shape[2:])
        read = convolve(cells[None], shifts, padding=1).flatten(1)  # by each tap at each place
        nonzeros = taps.count_nonzero(dim=0).double() @ read.sum(dim=1)
        shared = taps.abs().amax(dim=0) / read.where(read > 0, math.inf).amin(dim=1)
        yield _Layer(
            units=len(bias) * cells.numel(),
            nonzeros=int(nonzeros) + int(bias.count_nonzero()) * cells.numel(),
            weight=torch.cat([shared, bias.abs()]).max().item(),
        )


def _is_relu(network: nn.Module) -> bool:
    """Whether it has the form of Eq. 1. An affine one has, whatever the model's activation."""
    affine = isinstance(network, MLP) and len(network.layers) == 1
    return affine or isinstance(network, BumpLayer) or network.activation == "relu"


def _departures(model: OperatorModel) -> list[str]:
    """The ways in which the model's own networks are not ReLU networks of the plain inputs."""
    smooth = {network.activation for network in networks(model).values() if not _is_relu(network)}
    found = [f"activation={name!r}" for name in sorted(map(str, smooth))]
    if model.fourier_features:
        found.append(f"fourier_features={model.fourier_features}")
    if model.periodic:
        found.append("a periodic axis")
    return found + [
        f"a warped {name}" for name in ("alpha", "u", "x", "y") if is_warped(model, name)
    ]


@torch.no_grad()
def measure_network(
    network: nn.Module, rows: Tensor | None = None, *, strict: bool = True
) -> NetworkClass:
    """The least sizes of Def. 2.2 that hold `network`.

    R is its largest output on `rows` (R, d_1), and infinite without them. A convolution counts as
    its full matrix, so a weight counts once for each place where it is applied. A network with
    another activation than ReLU is in no such class, and is refused unless `strict` is false.
    """
    dense = _affine_layers(network)
    if strict and not _is_relu(network):
        raise ValueError(
            f"Def. 2.2 holds only ReLU networks, and this one has activation={network.activation!r}"
            "; pass strict=False for its sizes alone"
        )
    inputs, layers = dense[0][0].shape[1], [_dense_layer(*layer) for layer in dense]
    if isinstance(network, ConvBranch):
        inputs, layers = math.prod(network.grid), [*_convolution_layers(network), *layers]
    hidden, (weight, bias) = layers[:-1], dense[-1]
    last_row = int((weight.count_nonzero(dim=1) + (bias != 0)).max())
    if rows is not None:
        rows = torch.as_tensor(rows, dtype=weight.dtype, device=weight.device)
    return NetworkClass(
        inputs=inputs,
        outputs=len(network.offsets) if isinstance(network, BumpLayer) else len(bias),
        depth=len(layers),
        width=max((layer.units for layer in hidden), default=0),
        nonzeros=sum(layer.nonzeros for layer in hidden) + last_row,
        weight=torch.tensor([layer.weight for layer in layers], dtype=torch.float64).max().item(),
        output=math.inf if rows is None else peaks(network, rows).max().item(),
    )


@dataclass(frozen=True)
class ClippedClass:
    """Cl_a(I, F_1, F_2, F_3, P, H, N) of Def. 2.4: a is `clip` and I is `theta`.

    `networks` maps "l", "b" and "tau" to F_3, F_2 and F_1, whose `outputs` are P, H and N.
    """

    clip: float
    theta: float
    networks: dict[str, NetworkClass]

    def includes(self, other: "ClippedClass") -> bool:
        return (
            other.clip == self.clip
            and other.theta <= self.theta
            and other.networks.keys() == self.networks.keys()
            and all(self.networks[name].includes(found) for name, found in other.networks.items())
        )

    @property
    def architecture(self) -> Architecture:
        """These sizes, for `log_metric_entropy` and `generalization_bound`."""
        return Architecture(
            tuple(
                Family(math.log(f.outputs), f.depth, f.nonzeros, math.log(max(f.weight, 1)))
                for f in self.networks.values()
            )
        )


@torch.no_grad()
def measure(
    model: OperatorModel,
    alpha: Tensor | None = None,
    u: Tensor | None = None,
    x: Tensor | None = None,
    *,
    strict: bool = True,
) -> ClippedClass:
    """The class of Def. 2.4 with the sizes of `model`. Each R is measured on the given inputs.

    Weights and outputs are those of the stored networks, which work in standardized units.

    Raises:
        ValueError: if the model is in no such class, as one with the defaults of `fit` is not.
            With `strict=False` its sizes are returned, but the paper says nothing about them.
    """
    parts, given = networks(model), any(values is not None for values in (alpha, u, x))
    rows = network_rows(model, alpha, u, x, standardized=False) if given else {}
    classes = {name: measure_network(n, rows.get(name), strict=False) for name, n in parts.items()}
    departures = _departures(model) + ["no clip"] * (model.clip is None)
    if strict and departures:
        raise ValueError(
            f"the model is in no class of Def. 2.4, because it has {', '.join(departures)}. Such a "
            "class needs activation='relu', fourier_features=0, a clip, and no periodic axis or "
            "warp; pass strict=False for the model's sizes alone"
        )
    return ClippedClass(
        clip=math.inf if model.clip is None else model.clip,
        theta=1.0 if model.theta is None else model.theta.abs().max().item(),
        networks=classes,
    )


@dataclass(frozen=True)
class Complexity:
    """A model's size, as the paper counts it and as it is stored."""

    bound: int
    """The paper's bound on C(NN), if `relu`. It counts shared hidden layers once per output."""
    symmetric_bound: int
    """The bound under Def. 3.9. It differs only for the concatenated form (Remark 3.22)."""
    stored: int
    """The non-zero parameters, with shared layers counted once."""
    source: str
    relu: bool
    """Whether every network is a ReLU network of its inputs, as the paper's proofs assume."""


def complexity(model: OperatorModel) -> Complexity:
    """2 (||Theta||_0 + P K_3 + H K_2 + N K_1), in the form that the paper gives for this model.

    A fixed theta counts its ones, except in MNO, where Remark 3.18 drops the term.
    """
    classes = measure(model, strict=False).networks
    if model.theta is not None:
        theta = int(model.theta.count_nonzero())
    else:
        theta = 0 if isinstance(model, MNO) else model.factors[2]
    bound = 2 * (theta + sum(f.outputs * f.nonzeros for f in classes.values()))
    source, frozen_biases = "Remark 3.18" if isinstance(model, MNO) else "Lemma 3.16", 0
    if isinstance(model, DeepONetC):
        source, frozen_biases = "Lemma 3.21", classes["b"].outputs * classes["b"].width
    return Complexity(
        bound=bound,
        symmetric_bound=bound + 2 * frozen_biases,
        stored=sum(int(parameter.count_nonzero()) for parameter in model.parameters()),
        source=source,
        relu=not _departures(model),
    )


@torch.no_grad()
def freeze(
    model: OperatorModel, x: Tensor, *, alpha: Tensor | None = None, u: Tensor | None = None
) -> ReluNetwork:
    """The model at one point x (d,), as one ReLU network of the inputs that are not given.

    Given u (q,), it is Phi of Def. 3.6 and Eq. 12. Given alpha (m,), it is Psi of Eq. 13. A
    DeepONetC with neither gives Eq. 4 on the concatenated inputs. It is in float64,
    and in physical units.
    """
    model = copy.deepcopy(model).to("cpu", torch.float64).eval()
    sizes = {"alpha": model.alpha_dim, "u": model.u_dim}
    x = torch.as_tensor(x, dtype=torch.float64, device="cpu")
    given = {
        part: None if values is None else torch.as_tensor(values, dtype=x.dtype, device="cpu")
        for part, values in (("alpha", alpha), ("u", u))
    }
    free = [name for name, size in sizes.items() if size and given[name] is None]
    concatenated = isinstance(model, DeepONetC)
    if not free or (len(free) == 2 and not concatenated):
        raise ValueError("give alpha or u, and leave the other free (Remark 3.7)")
    if any(v is not None and (v.ndim != 1 or not v.isfinite().all()) for v in (*given.values(), x)):
        raise ValueError("alpha, u and x must each be one finite vector")
    for part in free:
        if is_warped(model, part):
            raise ValueError(f"the model warps {part} by asinh, so it is no ReLU network of {part}")
    if is_warped(model, "y"):
        raise ValueError(
            'the model\'s y is warped, so it is no ReLU network; fit it with output_scale="linear"'
        )
    name = "l" if free == ["alpha"] and not concatenated else "b"
    branch = networks(model)[name]
    if not isinstance(branch, MLP) or not _is_relu(branch):
        raise ValueError(f"the branch {name} must be affine, or an MLP with activation='relu'")

    # The branch reads an affine function of the free inputs, which joins its first layer.
    free_sizes = [sizes[part] or 0 for part in free]
    probes = torch.eye(sum(free_sizes) + 1, dtype=torch.float64)[:, :-1]  # unit vectors, then 0
    inputs = {part: None if v is None else v.expand(len(probes), -1) for part, v in given.items()}
    inputs.update(zip(free, probes.split(free_sizes, dim=1), strict=True))
    rows = network_rows(model, inputs["alpha"], inputs["u"], x, standardized=False)
    layers = _affine_layers(branch)
    slope, origin = rows[name][:-1] - rows[name][-1], rows[name][-1]
    layers[0] = layers[0][0] @ slope.T, layers[0][0] @ origin + layers[0][1]

    # The output is linear in the branch's features, and that map joins its last layer.
    features = {part: probes.new_ones(1, 1) for part in ("l", "b")}
    features.update({part: network(rows[part][:1]) for part, network in networks(model).items()})
    features[name] = torch.eye(len(layers[-1][1]), dtype=torch.float64)
    theta = model.theta if model.theta is None or model.theta.ndim != 2 else model.theta[None]
    readout = reference.sample_stage(
        [features["l"][None]],
        [features["b"][None]],
        features["tau"].view(model.factors[2], -1),
        theta,
        None if model.pattern is None else model.pattern.plan,
        model.activation,
    )
    readout = readout.flatten(0, 2).T
    weight, bias = readout @ layers[-1][0], readout @ layers[-1][1]
    if model.scaling is not None:
        weight, bias = weight * model.scaling.y.scale[:, None], model.scaling.y.restore(bias)
    if model.clip is None:
        return ReluNetwork([*layers[:-1], (weight, bias)])
    a, minus = torch.full_like(bias, model.clip), -torch.ones_like(bias).diag()
    return ReluNetwork([*layers[:-1], (weight, bias + a), (minus, 2 * a), (minus, a)])
