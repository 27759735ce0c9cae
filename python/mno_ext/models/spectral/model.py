"""The paper's separable sum in Fourier space; docs/fields.md describes it."""

import math
import os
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

K = lambda name, default: type(default)(os.environ.get(name, default))

BRANCH_WIDTH = 32
# Without gradients, the layers run on this many values at a time.
PIECE_VALUES = 1 << 21


class SpectralMNO(Surrogate):
    """Residual layers on a grid, each a Fourier multiplier and a gated block at every node.

    `fit(data, "spectral")` reads `nodes`, `axes`, `periodic`, `columns` and `weights` from the data.

    Args:
        nodes: an increasing vector of physical positions for each axis of x.
        axes: the one to three axes of x along which the input fields lie; by default all.
        periodic: the period of each of those axes that has one, which its nodes divide evenly.
        columns, weights: (fields, nodes, K). A field's value at a node is the weighted sum of
            these columns of [alpha, u]. By default u holds one field after another, and the
            weights are 1. The branch reads all other columns.
        width, depth: the numbers of channels and of layers.
        ranks: the numbers of branch and trunk functions in a multiplier.
    """

    columns: Tensor
    weights: Tensor | None
    scalars: Tensor
    modes: Tensor
    places: Tensor
    moments: Tensor
    waves: Tensor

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
        width: int = 24,
        depth: int = 6,
        ranks: Sequence[int] = (3, 32),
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
            "places": features.node_features(grid) * K("POS", 1.0),
            "moments": features.frame_features(grid),
            "waves": 2 * math.pi * features.wave_numbers(grid),
        }
        for name, values in fixed.items():
            self.register_buffer(name, values, persistent=False)

        fields, inner = len(columns), K("BW", BRANCH_WIDTH)
        self.drifts = K("DRIFT", 1) if self.periodic else 0
        self.branch = _network(len(self.scalars) + fields + self.moments.shape[1], inner)
        self.trunk = _network(self.modes.shape[1], r)
        self.hidden = hidden = K("HID", width)
        self.tasks = nn.Linear(inner, depth * p)
        self.shifts = _uniform((depth, 2 * hidden, inner + 1), inner**-0.5)
        self.drift = nn.Linear(inner, self.drifts * len(grid.axes)) if self.drifts else None
        self.lift = nn.Linear(fields * (1 + self.drifts), width)
        self.place = nn.Linear(self.places.shape[-1], width, bias=False)
        self.theta = _uniform((depth, p, r + 1, 2 * width), K("THETA", 1.0) / r**0.5)
        if K("SPLIT", 0):
            th = self.theta
            del self.theta
            self.theta = nn.ParameterList(each.detach().clone() for each in th)
        self.up = _matrices(depth, 2 * hidden, 2 * width, K("UP", 1.0) / (2 * width) ** 0.5)
        self.down = _matrices(depth, width, hidden, K("DOWN", 1.0) / hidden**0.5)
        self.head = nn.Linear(width, channels or 1)
        with torch.no_grad():
            self.tasks.bias.zero_().view(depth, p)[:, 0] = 1
            self.place.weight.mul_(K("PLACE", 0.0) if len(grid.periods) == len(grid.axes) else 1)
            if self.drift is not None:
                self.drift.weight.zero_(), self.drift.bias.zero_()

    @property
    def nodes(self) -> list[Tensor]:
        return self.grid.nodes()

    @property
    def axes(self) -> tuple[int, ...]:
        return self.grid.axes

    def _checked_columns(self, columns: Tensor | None, weights: Tensor | None) -> Tensor:
        m, q, size = self.alpha_dim or 0, self.u_dim or 0, self.grid.size
        if columns is None:
            if not q or q % size:
                raise ValueError(f"u must hold whole fields of {size} nodes, but u_dim is {q}")
            columns = torch.arange(m, m + q).view(-1, size, 1)
        fits = columns.ndim == 3 and columns.shape[1] == size and columns.numel()
        if not (fits and columns.dtype == torch.long and 0 <= columns.min() <= columns.max() < m + q):
            raise ValueError(f"columns must be integers below {m + q}, shaped (fields, {size}, K)")
        if weights is not None and weights.shape != columns.shape:
            raise ValueError("weights must be shaped like columns")
        return columns

    def compute(self, alpha: Tensor | None, u: Tensor | None, x: Tensor) -> Tensor:
        given = [each for each in (alpha, u) if each is not None]
        rows = torch.cat(given, 1) if len(given) > 1 else given[0]
        fields = self._fields(rows)
        known = torch.cat([rows[:, self.scalars], K("MEAN", 1.0) * fields.mean(2)], 1)
        multipliers = self._multipliers()
        up, down = torch.stack(list(self.up)), torch.stack(list(self.down)) * K("DS", 1.0)

        def run(fields: Tensor, known: Tensor) -> Tensor:
            return self._layers(fields, known, multipliers, up, down)

        def frames(samples: Tensor | None, numbers: Tensor | None) -> Tensor:
            count = self.grid.frames
            if samples is None or numbers is None:
                pairs = torch.arange(rows.shape[0] * count, device=rows.device)
                samples, numbers = torch.div(pairs, count, rounding_mode="floor"), pairs % count
            conditions = torch.cat([known[samples], self.moments[numbers]], 1)
            step = max(1, PIECE_VALUES // (self.grid.size * self.width))
            if torch.compiler.is_compiling() or len(samples) <= step:
                return run(fields[samples], conditions)
            pieces = zip(samples.split(step), conditions.split(step), strict=True)
            return torch.cat([run(fields[some], each) for some, each in pieces])

        affine = None if self.scaling is None else self.scaling.x
        return self.grid.sample(frames, rows.shape[0], x, affine)

    def _fields(self, rows: Tensor) -> Tensor:
        """(B, fields, nodes). The scaling centres each sensor by itself, which would stamp the
        chance mean of the training samples on every field; that is undone here."""

        def gathered(values: Tensor) -> Tensor:
            values = values[:, self.columns]
            return (values if self.weights is None else values * self.weights).sum(3)

        fields = gathered(rows)
        if self.scaling is None:
            return fields
        sizes = (self.scaling.alpha, self.alpha_dim), (self.scaling.u, self.u_dim)
        centres = torch.cat([(a.shift / a.scale).expand(n) for a, n in sizes if a and n])
        centres = gathered(centres[None])
        centres = centres - centres.mean(2, keepdim=True)
        # A fixed pattern that dwarfs the variation stays out.
        return fields + (centres * (centres.square().mean(2, keepdim=True) < 1)).to(fields.dtype)

    def _multipliers(self) -> Tensor:
        """(L, P, *modes, 2, C): theta, summed over the trunk's functions of the wave number."""
        tau = F.pad(self.trunk(self.modes), (0, 1), value=1.0)
        theta = (torch.stack(list(self.theta)) if K("SPLIT", 0) else self.theta).flatten(0, 1)
        summed = torch.bmm(tau.expand(theta.shape[0], -1, -1), theta)
        return summed.view(self.depth, -1, *self.waves.shape[:-1], 2, self.width)

    def _layers(
        self, fields: Tensor, known: Tensor, multipliers: Tensor, up: Tensor, down: Tensor
    ) -> Tensor:
        grid, code = self.grid, self.branch(known)
        fields = fields.unflatten(2, grid.shape)
        if grid.padded != grid.shape:
            pairs = list(zip(grid.padded, grid.shape, strict=True))
            fields = F.pad(fields, [n for whole, own in pairs[::-1] for n in (0, whole - own)])
        if self.drift is not None:
            fields = torch.cat([fields, self._drifted(fields, self.drift(code))], 1)
        h = self.lift(fields.movedim(1, -1)) + self.place(self.places)
        tasks = self.tasks(code).unflatten(1, (self.depth, -1))
        shifts = F.linear(F.pad(code, (0, 1), value=1.0), self.shifts.flatten(0, 1))
        shifts = shifts.unflatten(1, (self.depth, -1))
        y = self.head(spectral_layers(h, tasks, multipliers, shifts, up, down))
        return y[(slice(None), *map(slice, grid.shape))].flatten(1, -2)

    def _drifted(self, fields: Tensor, drifts: Tensor) -> Tensor:
        """Copies of the fields, moved by distances that the branch gives. A multiplier would need
        a high rank for that."""
        axes = tuple(range(-len(self.grid.axes), 0))
        phases = torch.tensordot(K("GAIN", 0.1) * drifts.unflatten(1, (self.drifts, -1)), self.waves.movedim(-1, 0), 1)
        turns = torch.complex(phases.cos(), phases.sin())
        spectra = torch.fft.rfftn(fields, dim=axes)[:, None] * turns[:, :, None]
        return torch.fft.irfftn(spectra, self.grid.padded, axes).flatten(1, 2)


def _network(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, width), nn.GELU())


def _matrices(count: int, rows: int, columns: int, bound: float) -> nn.ParameterList:
    """Apart from each other, so that the optimiser finds each one's own bases."""
    return nn.ParameterList(_uniform((rows, columns), bound) for _ in range(count))


def _uniform(shape: tuple[int, ...], bound: float) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def spectral_part(model: nn.Module) -> SpectralMNO | None:
    """The spectral model that `model` is or holds. A few points then cost as much as a frame."""
    return next((each for each in model.modules() if isinstance(each, SpectralMNO)), None)
