"""Fit a model's scaling to the training samples."""

import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.models import Affine, Scaling

# Up to this many columns are scalar parameters, unless the data gives their grid.
MAX_SCALARS = 8
# The scale of an output that never varies, relative to its value: the network's noise is then
# invisible in physical units.
CONSTANT_OUTPUT_SCALE = 1e-6


class _Moments:
    """Range, mean and standard deviation of each column, gathered piece by piece.

    Values are brought to [-1, 1] before squaring, so no magnitude overflows or underflows.
    """

    def __init__(self) -> None:
        self.counts: list[int] = []
        self.pieces: list[Tensor] = []
        self.eps = 0.0

    def add(self, values: Tensor) -> None:
        self.eps = torch.finfo(values.dtype).eps
        columns = values.T.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
        low, high = columns.amin(1), columns.amax(1)
        centre, radius = _centre_and_radius(low, high)
        columns.sub_(centre[:, None]).div_(radius[:, None])
        mean = columns.mean(1)
        std = columns.sub_(mean[:, None]).square_().mean(1).sqrt()
        self.counts.append(len(values))
        self.pieces.append(torch.stack([low, high, centre + radius * mean, radius * std]))

    def result(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """(mean, std, low, high), with a std of zero where a column varies by rounding only."""
        lows, highs, means, stds = torch.stack(self.pieces, dim=1)
        low, high = lows.amin(0), highs.amax(0)
        centre, radius = _centre_and_radius(low, high)
        weights = torch.tensor(self.counts, dtype=torch.float64) / sum(self.counts)
        means = (means - centre) / radius
        mean = weights @ means
        std = (weights @ ((stds / radius) ** 2 + (means - mean) ** 2)).sqrt()
        varies = high - low > 2 * self.eps * centre.abs()
        return centre + radius * mean, radius * std * varies, low, high


def _centre_and_radius(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    centre = low / 2 + high / 2
    return centre, _first_positive(high / 2 - low / 2, centre.abs(), torch.ones_like(low))


def _first_positive(*choices: Tensor) -> Tensor:
    first, *rest = choices
    return torch.where(first > 0, first, _first_positive(*rest)) if rest else first


def _is_function(rows: Tensor, mean: Tensor, std: Tensor) -> bool:
    """Whether the columns look like one sampled function: many, and neighbours move together."""
    if len(std) <= MAX_SCALARS or (std > 0).sum() < 2:
        return False
    scores = ((rows - mean) / std)[:, std > 0]
    return bool(torch.cosine_similarity(scores[:, 1:], scores[:, :-1], dim=0).median() > 0.3)


def _input_affine(moments: _Moments, rows: Tensor, has_grid: bool) -> Affine:
    mean, std, low, high = moments.result()
    if std.any() and (has_grid or _is_function(rows, mean, std)):
        # One scale for all sensors: some hardly vary, and their noise must not be blown up.
        std = (std.max() * (std / std.max()).square().mean().sqrt()).repeat(len(std))
    return Affine(mean, _first_positive(std, mean.abs(), torch.ones_like(std)), low, high)


def _output_affine(moments: _Moments) -> Affine:
    mean, std, low, high = moments.result()
    smallest = std[std > 0].min() if std.any() else std.new_ones(())
    constant = CONSTANT_OUTPUT_SCALE * _first_positive(mean.abs(), smallest)
    return Affine(mean, _first_positive(std, constant), low, high)


def fit_scaling(data: Dataset, samples: Tensor) -> Scaling:
    """Centre and scale alpha, u and each channel of y, and map each axis of x to [-1, 1]."""
    moments = {name: _Moments() for name in data.arrays() if name != "mask"}
    for chunk in data.chunks(samples):
        for name, moment in moments.items():
            moment.add(chunk.columns(name))

    spread_out = list(data.chunks(samples[:: max(1, len(samples) // 128)]))
    inputs = {
        name: _input_affine(
            moments[name], torch.cat([chunk.columns(name) for chunk in spread_out]), bool(grid)
        )
        for name, grid in (("alpha", data.alpha_shape), ("u", data.u_shape))
        if name in moments
    }
    _, std, low, high = moments["x"].result()
    x = _centre_and_radius(low, torch.where(std > 0, high, low))
    return Scaling(
        alpha=inputs.get("alpha"),
        u=inputs.get("u"),
        x=Affine(*x, low, high),
        y=_output_affine(moments["y"]),
    )
