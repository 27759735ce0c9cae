"""What the four models share: branches, coefficients, trunk, clip."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from .. import ops
from ..ops import reference
from . import calls, contracted, derivatives, hyperparameters, pipeline
from .configuration import read_config
from .encodings import Periodicity, harmonics
from .networks import MLP, ConvBranch
from .one_sample import memory
from .pattern import Pattern
from .surrogate import Surrogate
from .unfused import Unfused

NETWORKS = ("alpha_branch", "u_branch", "trunk")

Model = TypeVar("Model", bound="OperatorModel")


class OperatorModel(pipeline.Factorized):
    """Clip(sum_pkl theta_pkl l_p(alpha) b_k(u) tau_l(x)), for some shape or pattern of theta.

    The network of an absent alpha or u is the constant one, so its rank is always one.

    Args:
        alpha_dim, u_dim: the length m of a task and q of an input function, or None if absent.
        x_dim: the number d of coordinates of a point.
        ranks: the numbers of basis functions; each model says what its entries mean.
        width, depth, activation: the hidden layers of each network. The activation is "relu",
            "gelu", "silu" or "tanh". Three widths or depths are for alpha, u and x in turn, and
            among three depths a branch's may be 0, which makes it affine.
        fourier_features: k gives the trunk sin and cos of pi j x_i, for j = 1..k, beside x.
        clip: the paper's bound a on the output, in physical units.
        channels: C, for outputs of shape (..., J, C).
        alpha_shape, u_shape: the grid that the input was flattened from, in row-major order. It
            makes that branch convolutional.
        periodic: the period, in physical units, of each axis of x along which the model repeats
            exactly, like {1: 2.0}. That axis's Fourier features are harmonics of its period.
        theta: initial values, as a dense or a sparse COO tensor. A sparse one stays sparse.
        alpha_branch, u_branch, trunk: your own modules from rows (R, dim) to features (R, rank).
    """

    default_ranks: ClassVar[tuple[int, ...]]
    rank_counts: ClassVar[tuple[int, ...]]  # how many entries `ranks` may have

    def __init__(
        self,
        alpha_dim: int | None,
        u_dim: int | None,
        x_dim: int,
        ranks: Sequence[int] | int | None = None,
        width: int | Sequence[int] = 128,
        depth: int | Sequence[int] = 3,
        activation: str = "gelu",
        fourier_features: int = 0,
        clip: float | None = None,
        channels: int | None = None,
        *,
        alpha_shape: Sequence[int] | None = None,
        u_shape: Sequence[int] | None = None,
        periodic: Mapping[int, float] | None = None,
        theta: Tensor | None = None,
        alpha_branch: nn.Module | None = None,
        u_branch: nn.Module | None = None,
        trunk: nn.Module | None = None,
    ) -> None:
        super().__init__(alpha_dim, u_dim, x_dim, channels, clip)
        if activation not in reference.ACTIVATIONS:
            raise ValueError(
                f"activation must be one of {tuple(reference.ACTIVATIONS)}, got {activation!r}"
            )
        self.width = hyperparameters.per_network("width", width, least=(1, 1, 1))
        self.depth = hyperparameters.per_network("depth", depth, least=(0, 0, 1))
        self.alpha_shape, self.u_shape = (
            hyperparameters.grid("alpha_shape", alpha_shape),
            hyperparameters.grid("u_shape", u_shape),
        )
        self.periodic = hyperparameters.periods(periodic, self.x_dim)
        self.activation = activation
        self.fourier_features = hyperparameters.count("fourier_features", fourier_features, least=0)
        ranks = self.default_ranks if ranks is None else ranks
        entries = ranks if isinstance(ranks, Sequence) else [ranks]
        self.ranks = tuple(hyperparameters.count("each rank", rank) for rank in entries)
        if len(self.ranks) not in self.rank_counts:
            raise ValueError(
                f"{type(self).__name__} takes ranks like {self.default_ranks}, got {ranks!r}"
            )

        self.factors = self._factors()
        alpha_inputs, u_inputs = self._branch_inputs()
        x_inputs = self.x_dim * (1 + 2 * self.fourier_features) + 2 * len(self.periodic or ())
        self.alpha_branch = self._network("alpha", alpha_branch, alpha_inputs, self.factors[0])
        self.u_branch = self._network("u", u_branch, u_inputs, self.factors[1])
        self.trunk = self._network("x", trunk, x_inputs, self.factors[2] * (self.channels or 1))
        self.register_buffer("frequencies", harmonics(self.fourier_features, self.x_dim))
        self._set_periodicity()
        self._set_theta(theta)
        grids = {"alpha": self.alpha_shape, "u": self.u_shape}  # DeepONet-C's spans both inputs
        grids = {k: g for k, g in grids.items() if g and math.prod(g) == self.schema.size(k)}
        self.schema = hyperparameters.with_grids(self.schema, **grids)
        self._initialize(own_alpha=alpha_branch is not None, own_trunk=trunk is not None)

    def __init_subclass__(cls, **options: Any) -> None:
        """The fast routes would skip a subclass's own `compute` or `forward`, so it loses them."""
        super().__init_subclass__(**options)
        if cls.compute is not OperatorModel.compute or cls.forward is not OperatorModel.forward:
            for name in ("forward", "derivative", "response", "exportable"):
                if getattr(cls, name) is getattr(OperatorModel, name):
                    setattr(cls, name, getattr(Surrogate, name))

    # What tells the four models apart.

    def _factors(self) -> tuple[int, int, int]:
        raise NotImplementedError

    def _fixed_pattern(self) -> Tensor | None:
        """The indices (3, nnz) at which theta is one, for a model that does not learn it."""
        return None

    def _theta_shape(self) -> tuple[int, ...]:
        return self.factors

    def _branch_inputs(self) -> tuple[int | None, int | None]:
        return self.alpha_dim, self.u_dim

    def _start_tasks(self, bias: Tensor) -> None:
        """Offset l, so that the model begins as a working network for a single operator."""
        bias.fill_(1.0)

    # Construction.

    def _network(self, name: str, own: nn.Module | None, inputs: int | None, outputs: int) -> Any:
        index = ("alpha", "u", "x").index(name)
        grid = (self.alpha_shape, self.u_shape, None)[index]
        size = getattr(self, f"{name}_dim")  # DeepONet-C's branch reads more than that
        if grid is not None and (not inputs or inputs != size or inputs % math.prod(grid)):
            raise ValueError(
                f"{name}_shape {grid} has {math.prod(grid)} values, but the {name}_branch of this "
                f"{type(self).__name__} reads {inputs or 'none'}"
            )
        if inputs is None:
            if own is not None:
                raise ValueError(f"this {type(self).__name__} has no {name}_branch to replace")
            return None
        if own is not None:
            return own
        width, depth = (n if isinstance(n, int) else n[index] for n in (self.width, self.depth))
        if grid is not None:
            return ConvBranch(
                grid, outputs, width, depth, self.activation, inputs // math.prod(grid)
            )
        return MLP(inputs, outputs, width, depth, self.activation)

    def _set_periodicity(self) -> None:
        self.periodicity = Periodicity(self.periodic, self.x_dim) if self.periodic else None

    def _set_theta(self, theta: Tensor | None) -> None:
        fixed, shape = self._fixed_pattern(), self._theta_shape()
        self.pattern = None
        if fixed is not None:
            if theta is not None:
                raise ValueError(f"this {type(self).__name__} has no theta")
            self.register_parameter("theta", None)
            self.pattern = Pattern(fixed, self.factors, stored=False)
            return
        if theta is None:
            bound = math.sqrt(3 / self.factors[1])
            theta = torch.empty(shape).uniform_(-bound, bound)
        elif theta.shape != shape:
            raise ValueError(f"theta must have shape {shape}, got {tuple(theta.shape)}")
        elif theta.is_sparse:
            # Not coalesce(): it would merge an index that is out of range into another.
            indices, theta = theta._indices(), theta._values()
            indices = nn.functional.pad(indices, (0, 0, 3 - len(shape), 0))
            self.pattern = Pattern(indices, self.factors, stored=True)
        self.theta = nn.Parameter(theta.detach().to(torch.get_default_dtype(), copy=True))

    @torch.no_grad()
    def _initialize(self, *, own_alpha: bool, own_trunk: bool) -> None:
        if isinstance(self.alpha_branch, MLP | ConvBranch) and not own_alpha:
            self._start_tasks(self.alpha_branch.layers[-1].get_parameter("bias"))
        if not own_trunk:
            # The clip has no gradient outside its interval, so outputs must start well inside.
            clip = self.clip or math.inf
            for parameter in self.trunk.layers[-1].parameters():
                parameter *= min(min(1.0, clip) / math.sqrt(self.factors[2]), clip / 8)

    def _make_sparse(self, indices: Tensor) -> None:
        """Make room for the values of a theta that was pruned to these indices."""
        if self.theta is not None:
            self.theta = nn.Parameter(self.theta.new_empty(indices.shape[-1:]))
            self.pattern = Pattern(indices.to(self.theta.device), self.factors, stored=True)

    def _write_unstored(self, weights: Mapping[str, Tensor]) -> None:
        """After construction on the meta device, make the buffers that `weights` will not fill."""
        if self.pattern is not None:
            stored = self.theta is not None
            indices = weights["pattern.indices"] if stored else self._fixed_pattern()
            assert indices is not None
            self.pattern = Pattern(indices, self.factors, stored=stored)
        self._set_periodicity()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        # No state dict holds these buffers, and to_empty() leaves them unwritten.
        fresh: dict[str, nn.Module] = {}
        if (fixed := self._fixed_pattern()) is not None:
            fresh["pattern"] = Pattern(fixed, self.factors, stored=False)
        if self.periodic:
            fresh["periodicity"] = Periodicity(self.periodic, self.x_dim)
        for name, module in fresh.items():
            for old, new in zip(getattr(self, name).buffers(), module.buffers(), strict=True):
                old.copy_(new)
        super()._load_from_state_dict(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "scaling" and value is not None and value.x.knee is not None:
            for axis in self.periodic or ():
                if value.x.knee.expand(self.x_dim)[axis] > 0:
                    raise ValueError(f"axis {axis} of x is periodic, so it cannot be warped")
        super().__setattr__(name, value)

    @property
    def config(self) -> dict[str, Any]:
        """The constructor's arguments that fix the architecture."""
        return self._arguments(type(self))

    def _arguments(self, kind: type) -> dict[str, Any]:
        unset = [name for name in ("alpha_shape", "u_shape", "periodic") if not getattr(self, name)]
        return read_config(self, kind, skipped=("theta", *NETWORKS, *unset))

    def extra_repr(self) -> str:
        return ", ".join(f"{k}={value!r}" for k, value in self._arguments(OperatorModel).items())

    @torch.no_grad()
    def pruned(self: Model, density: float) -> Model:
        """A new model that keeps the largest `density` of theta's P H N entries, stored sparse."""
        if self.theta is None:
            raise ValueError(f"this {type(self).__name__} has no theta to prune")
        if not 0 < density <= 1:
            raise ValueError(f"density must lie in (0, 1], got {density!r}")
        values = self.theta.flatten()
        count = min(len(values), max(1, round(density * math.prod(self.factors))))
        kept = values.abs().topk(count, sorted=False).indices.sort().values
        if self.pattern is None:
            indices = torch.stack(torch.unravel_index(kept, self.factors))
        else:
            indices = self.pattern.indices[:, kept]
        theta = nn.Parameter(values[kept], self.theta.requires_grad)
        model = copy.deepcopy(self, {id(self.theta): theta})
        model.pattern = Pattern(indices, self.factors, stored=True)
        model.bands = None
        return model

    # The fast routes.

    def compute(self, alpha: Tensor | None, u: Tensor | None, x: Tensor) -> Tensor:
        """The sum before the clip, for a subclass to build on; `forward` fuses more than this."""
        pairing, x, _ = pipeline.group_points(x, None, calls.leading_shape(alpha, u, x), None)
        x, layers, frequencies, head = pipeline.trunk(self, x, self._like().dtype)
        coefficients = pipeline.coefficients(self, alpha, u, head, pairing)
        raw = ops.point_stage(
            x, coefficients, layers, activation=self.activation, frequencies=frequencies
        )
        return pairing.restore(raw, x.shape[1], self.channels or 1)

    def forward(
        self,
        alpha: Tensor | None,
        u: Tensor | None,
        x: Tensor,
        target: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        standardized: bool = False,
    ) -> Tensor:
        if target is None and mask is None and not standardized:
            found = memory.predict(self, alpha, u, x)
            if found is not None:
                return found
        like = self._like()
        leading = self._check_call(alpha, u, x, like.device, standardized)
        points, channels = x.shape[-2], self.channels or 1
        trailing = [points] if self.channels is None else [points, channels]
        # float32 cannot hold every float64 output, so those are scaled and clipped outside it.
        given = [tensor for tensor in (alpha, u, x, target) if tensor is not None]
        if target is not None:
            calls.check_target(target, leading + trailing, like.device)
        wide = like.dtype != torch.float64 and any(t.dtype == torch.float64 for t in given)

        scaling = None if standardized else self.scaling
        pairing, x, mask = pipeline.group_points(
            x, mask, leading, None if scaling is None else scaling.x
        )
        if scaling is not None:
            alpha = pipeline.standardize(scaling.alpha, alpha)
            u = pipeline.standardize(scaling.u, u)
            x = scaling.x.standardize(x)
        if target is not None:
            target = pairing.arrange(target, pairing.groups, pairing.right, points, channels)

        x, layers, frequencies, head = pipeline.trunk(self, x, like.dtype)
        coefficients = pipeline.coefficients(self, alpha, u, head, pairing)
        clip = math.inf if self.clip is None else self.clip
        table, is_curved = None, False
        if self.scaling is not None and (self.clip is not None or not standardized):
            is_curved = not self._is_output_affine()  # the kernels' last step is affine
            if not is_curved:
                table = self.scaling.y.output_table(clip, standardized).expand(4, channels)
        if wide or is_curved:
            y = ops.point_stage(
                x, coefficients, layers, activation=self.activation, frequencies=frequencies
            ).double()
            if is_curved:
                amplitude = self._amplitude(alpha, u, standardized=True)
                if amplitude is not None:
                    amplitude = amplitude.expand(*leading, 1, channels)
                    amplitude = pairing.arrange(amplitude, *y.shape[:2], 1, channels)
                y, clip = self._finished(y, amplitude, standardized), math.inf
            y = reference.finish(y, table, target, mask, clip)
            y = y if wide else y.to(like.dtype)
        else:
            y = ops.point_stage(
                *(x, coefficients, layers),
                activation=self.activation,
                frequencies=frequencies,
                table=None if table is None else table.to(like.dtype),
                target=None if target is None else target.to(like.dtype),
                mask=mask,
                clip=clip if table is None else math.inf,
            )
        if target is None:
            return pairing.restore(y, *trailing)
        return y if mask is None else y * (mask.numel() / mask.sum().clamp(min=1).to(y.dtype))

    def derivative(
        self,
        alpha: Tensor | None,
        u: Tensor | None,
        x: Tensor,
        order: Sequence[int] | int,
        mask: Tensor | None = None,
    ) -> Tensor:
        if not self._is_output_affine():  # the chain rule needs every lower derivative too
            return Surrogate.derivative(self, alpha, u, x, order, mask)
        return derivatives.derivative(self, alpha, u, x, order, mask)

    def response(self, u: Tensor | None, x: Tensor) -> Callable[[Tensor], Tensor]:
        return contracted.response(self, u, x)

    def exportable(self) -> Surrogate:
        return Unfused(self)

    def trunk_features(self, x: Tensor) -> Tensor:
        """What the trunk reads at standardized points (..., d)."""
        return pipeline.trunk_features(self, x, self._like().dtype)
