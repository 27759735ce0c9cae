"""The paper's separable sum in Fourier space; docs/fields.md describes it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...ops import spectral_layers
from .. import hyperparameters
from ..surrogate import Surrogate
from . import features
from .grid import Grid

BRANCH_WIDTH = 32
# On the trunk's first weights. With 1, all multipliers start nearly flat, and learning stalls.
TRUNK_GAIN = 2.0
# Without gradients, the layers run on this many values at a time.
PIECE_VALUES = 1 << 21


class SpectralMNO(Surrogate):
    """Residual layers on a grid, each a Fourier multiplier and a gated block at every node.

    `fit(data, "spectral")` finds all these arguments from the data.

    Args:
        nodes: an increasing vector of physical positions for each axis of x.
        axes: the one to three axes of x along which the input fields lie; by default all.
        periodic: the period of each of those axes that has one, which its nodes divide evenly.
        columns, weights: (fields, nodes, K). A field's value at a node is the weighted sum of
            these columns of [alpha, u]. By default u holds one field after another, and the
            weights are 1. The branch reads all other columns.
        width, depth: the numbers of channels and of layers.
        ranks: the numbers of branch and trunk functions in a multiplier.
        symmetries: in evaluation mode, the output is also computed on these mirror images of the
            fields, and averaged. (2, -1) swaps the grid's two axes and reverses the new second.
    """

    columns: Tensor
    weights: Tensor | None
    scalars: Tensor
    modes: Tensor
    places: Tensor
    moments: Tensor
    centres: Tensor
    sources: Tensor
    images: Tensor

    def __init__(
        self,
        alpha_dim: int | None,
        u_dim: int | None,
        x_dim: int,
        *,
        nodes: Sequence[Any],
        axes: Sequence[int] | None = None,
        periodic: Mapping[int, float] | None = None,
        columns: Tensor | None = None,
        weights: Tensor | None = None,
        width: int = 8,
        depth: int = 16,
        ranks: Sequence[int] = (2, 32),
        symmetries: Sequence[Sequence[int]] | None = None,
        channels: int | None = None,
        clip: float | None = None,
    ) -> None:
        super().__init__(alpha_dim, u_dim, x_dim, channels, clip)
        if len(nodes) != x_dim:
            raise ValueError(f"nodes must hold a vector for each of the {x_dim} axes of x")
        if not isinstance(ranks, Sequence) or len(ranks) != 2:
            raise ValueError(f"ranks must be two integers, for branch and trunk, got {ranks!r}")
        self.periodic = hyperparameters.periods(periodic, x_dim)
        self.grid = grid = Grid(nodes, range(x_dim) if axes is None else axes, self.periodic)
        self.width = width = hyperparameters.count("width", width)
        self.depth = depth = hyperparameters.count("depth", depth)
        self.ranks = p, r = tuple(hyperparameters.count("each rank", each) for each in ranks)
        columns = self._checked_columns(columns, weights)
        is_scalar = torch.ones((alpha_dim or 0) + (u_dim or 0), dtype=torch.bool)
        is_scalar[columns.flatten()] = False
        fixed = {
            "columns": columns,
            "weights": None if weights is None else weights.float(),
            "scalars": is_scalar.nonzero()[:, 0],
            "modes": features.mode_features(grid),
            "places": features.node_features(grid),
            "moments": features.frame_features(grid),
        }
        for name, values in fixed.items():
            self.register_buffer(name, values, persistent=False)
        self.register_buffer("centres", torch.zeros(columns.shape[:2]))

        self.register_buffer("sources", torch.arange(grid.size))
        self.set_symmetries(symmetries)
        fields, inner = len(columns), BRANCH_WIDTH
        self.branch = _network(len(self.scalars) + fields + self.moments.shape[1], inner, 1.0)
        self.trunk = _network(self.modes.shape[1], r, TRUNK_GAIN)
        self.lift = nn.Linear(fields + self.places.shape[-1], width)
        # For each layer, from the branch to its p functions and to the shifts of the block.
        self.controls = _uniform((depth, p + 2 * width, inner), inner**-0.5)
        self.offsets = _uniform((depth * (p + 2 * width),), inner**-0.5)
        self.theta = _uniform((depth, p, r, 2 * width), r**-0.5)
        self.up = _uniform((depth, 2 * width, 2 * width), (2 * width) ** -0.5)
        self.down = _uniform((depth, width, width), width**-0.5)
        self.head = nn.Linear(width, channels or 1)
        with torch.no_grad():
            self.offsets.view(depth, -1)[:, :p] = torch.eye(p)[0]
            self.lift.weight[:, :fields].uniform_(-(fields**-0.5), fields**-0.5)
            if len(grid.periods) == len(grid.axes):  # most such operators are the same everywhere
                self.lift.weight[:, fields:] = 0

    @property
    def nodes(self) -> list[Tensor]:
        return self.grid.nodes()

    @property
    def axes(self) -> tuple[int, ...]:
        return self.grid.axes

    def set_symmetries(self, symmetries: Sequence[Sequence[int]] | None) -> None:
        self.symmetries = tuple(map(tuple, symmetries or ())) or None
        images = [torch.arange(self.grid.size), *map(self.grid.turned, self.symmetries or ())]
        both = torch.stack([torch.stack(images), torch.stack(images).argsort(1)])
        self.register_buffer("images", both.to(self.sources.device), persistent=False)

    def _checked_columns(self, columns: Tensor | None, weights: Tensor | None) -> Tensor:
        m, q, size = self.alpha_dim or 0, self.u_dim or 0, self.grid.size
        if columns is None:
            if not q or q % size:
                raise ValueError(f"u must hold whole fields of {size} nodes, but u_dim is {q}")
            columns = torch.arange(m, m + q).view(-1, size, 1)
        fits = columns.ndim == 3 and columns.shape[1] == size and columns.numel()
        if not (
            fits and columns.dtype == torch.long and 0 <= columns.min() <= columns.max() < m + q
        ):
            raise ValueError(f"columns must be integers below {m + q}, shaped (fields, {size}, K)")
        if weights is not None and weights.shape != columns.shape:
            raise ValueError("weights must be shaped like columns")
        return columns

    def compute(self, alpha: Tensor | None, u: Tensor | None, x: Tensor) -> Tensor:
        rows = torch.cat([each for each in (alpha, u) if each is not None], 1)
        fields = self._gathered(rows) + self.centres
        known = torch.cat([rows[:, self.scalars], fields.mean(2)], 1)
        # Theta, summed over the trunk's functions of the wave number.
        multipliers = self.trunk(self.modes).expand(self.depth * self.ranks[0], -1, -1)
        multipliers = torch.bmm(multipliers, self.theta.flatten(0, 1))
        multipliers = multipliers.view(self.depth, -1, *self.grid.modes, 2, self.width)

        def frames(samples: Tensor, numbers: Tensor) -> Tensor:
            step = max(1, PIECE_VALUES // (self.grid.size * self.width))
            if not torch.compiler.is_compiling() and len(samples) > step:
                return torch.cat([*map(frames, samples.split(step), numbers.split(step))])
            conditions = torch.cat([known[samples], self.moments[numbers]], 1)
            if self.training:
                return self._layers(fields[samples], conditions, multipliers)
            images = [
                self._layers(fields[samples][:, :, there], conditions, multipliers)[:, back]
                for there, back in zip(
                    *(each.unbind() for each in self.images.unbind()), strict=True
                )
            ]
            return torch.stack(images).mean(0)[:, self.sources]

        affine = None if self.scaling is None else self.scaling.x
        return self.grid.sample(frames, rows.shape[0], x, affine)

    @torch.no_grad()
    def follow_scaling(self) -> None:
        """The scaling centres each sensor by itself, and may scale it so too. That stamps the
        chance moments of the training samples on every field, which this undoes, once. Only a mean
        that dwarfs the variation stays out."""
        assert self.scaling is not None
        sizes = (self.scaling.alpha, self.alpha_dim), (self.scaling.u, self.u_dim)
        scales = torch.cat([a.scale.expand(n) for a, n in sizes if a and n])[self.columns]
        if ((gains := scales / scales.amax((1, 2), keepdim=True)) < 1).any():
            gains = (gains / gains.square().mean((1, 2), keepdim=True).sqrt()).to(self.centres)
            self.weights = gains if self.weights is None else self.weights * gains
        means = torch.cat([(a.shift / a.scale).expand(n) for a, n in sizes if a and n])
        means = self._gathered(means[None])[0]
        means = means - means.mean(1, keepdim=True)
        self.centres.copy_(means * (means.square().mean(1, keepdim=True) < 1))

    def follow_points(self, is_new: bool) -> None:
        """A node that training never sees, as in a hole, may hold anything. Let the nearest seen
        one stand in for it, so that it does not spoil the values between its neighbours."""
        if self.points is not None:
            own = torch.arange(self.grid.size, device=self.sources.device)
            trained = (self.sources == own) & (not is_new)
            self.sources.copy_(self.grid.nearest_trained(self.points, trained))

    def _gathered(self, rows: Tensor) -> Tensor:
        """(B, fields, nodes)"""
        values = rows[:, self.columns]
        return (values if self.weights is None else values * self.weights).sum(3)

    def _layers(self, fields: Tensor, conditions: Tensor, multipliers: Tensor) -> Tensor:
        grid = self.grid
        fields = fields.mT.unflatten(1, grid.shape)
        if is_padded := grid.padded != grid.shape:
            added = [whole - own for whole, own in zip(grid.padded, grid.shape, strict=True)]
            fields = F.pad(fields, [0, 0, *(n for cells in added[::-1] for n in (0, cells))])
        h = self.lift(torch.cat([fields, self.places.expand(*fields.shape[:-1], -1)], -1))
        controls = F.linear(self.branch(conditions), self.controls.flatten(0, 1), self.offsets)
        sizes = [self.ranks[0], 2 * self.width]
        tasks, shifts = controls.unflatten(1, (self.depth, -1)).split(sizes, 2)
        y = self.head(spectral_layers(h, tasks, multipliers, shifts, self.up, self.down))
        return (y[(slice(None), *map(slice, grid.shape))] if is_padded else y).flatten(1, -2)


def _network(inputs: int, width: int, gain: float) -> nn.Module:
    first, second = nn.Linear(inputs, width), nn.Linear(width, width)
    with torch.no_grad():
        first.weight.mul_(gain), second.weight.mul_(gain)
    return nn.Sequential(first, nn.SiLU(), second, nn.SiLU())


def _uniform(shape: tuple[int, ...], bound: float) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def spectral_part(model: nn.Module) -> SpectralMNO | None:
    """The spectral model that `model` is or holds. A few points then cost as much as a frame."""
    return next((each for each in model.modules() if isinstance(each, SpectralMNO)), None)
