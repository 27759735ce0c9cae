"""What a spectral model's networks are told of a wave number, a node and a frame."""

import math

import torch
from torch import Tensor

from .grid import Grid

HARMONICS = 2  # of each axis, among the features of a node


def _product(vectors: list[Tensor]) -> Tensor:
    return torch.stack(torch.meshgrid(*vectors, indexing="ij"), -1)


def _wave_numbers(grid: Grid) -> Tensor:
    """(*modes, axes): the cycles per padded axis of each mode of `rfftn`."""
    *whole, last = grid.padded
    vectors = [torch.fft.fftfreq(n, 1 / n) for n in whole] + [torch.fft.rfftfreq(last, 1 / last)]
    return _product(vectors).round()


def mode_features(grid: Grid) -> Tensor:
    """(modes, F). They hold differences between neighbours, derivatives and their inverses."""
    k = _wave_numbers(grid).flatten(0, -2)
    angles, r = 2 * math.pi * k / torch.tensor(grid.padded), k.norm(dim=1, keepdim=True)
    radial = [r.log1p() / 2, 1 / (1 + r), 2 / (1 + r * r), (r == 0).float()]
    return torch.cat(
        [
            angles / 1.5,
            angles.sin(),
            angles.cos(),
            k / (1 + r),
            2 * k / (r * r).clamp(min=1),
            *radial,
        ],
        1,
    )


def node_features(grid: Grid) -> Tensor:
    """(*padded, F): the position, and on a bounded axis the nearness of its ends."""
    columns = []
    for place, (axis, size) in enumerate(zip(grid.axes, grid.padded, strict=True)):
        count, index = grid.counts[axis], torch.arange(size).float()
        if axis in grid.periods:
            angles = 2 * math.pi * index[:, None] / count * torch.arange(1, HARMONICS + 1)
            own = torch.cat([angles.sin(), angles.cos()], 1)
        else:
            inside, nodes = index < count, grid.table[:count, axis]
            share = ((nodes - nodes[0]) / (nodes[-1] - nodes[0] or 1)).float()
            share = share[index.long().clamp(max=count - 1)]
            ends = torch.stack([index, count - 1 - index], 1).abs()
            waves = [2 * share - 1, (math.pi * share).sin(), (math.pi * share).cos()]
            own = torch.cat([torch.stack(waves, 1), ends == 0, (-ends / 2).exp()], 1)
            own = torch.cat([own * inside[:, None], ~inside[:, None]], 1)
        shape = [size if each == place else 1 for each in range(len(grid.axes))]
        columns.append(own.view(*shape, -1).expand(*grid.padded, -1))
    return torch.cat(columns, -1)


def frame_features(grid: Grid) -> Tensor:
    """(frames, F): each further coordinate, with its first steps drawn out, as a start needs."""
    columns = [torch.zeros(grid.frames, 0)]
    ranks = _product([torch.arange(grid.counts[axis]) for axis in grid.others] or [torch.zeros(1)])
    for axis, rank in zip(grid.others, ranks.flatten(0, -2).T, strict=False):
        count = grid.counts[axis]
        nodes = grid.table[:count, axis]
        share = ((nodes - nodes[0]) / (nodes[-1] - nodes[0] or 1)).float()[rank]
        drawn_out = rank.log1p() / math.log(count + 1)
        columns.append(torch.stack([share, share.sqrt(), drawn_out], 1) * 4 - 2)
    return torch.cat(columns, 1)
