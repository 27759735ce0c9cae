"""Reading a solver's time levels at arbitrary points `(t, x)`, by local polynomials.

Letters: B pairs, T time levels, N nodes in x, J query points.
"""

import scipy  # its slow subpackages load at their first use
import torch
from torch import Tensor

from ._spacetime import DURATION, LENGTH, LINE

# Nodes in a stencil. Both are of higher order than the time steps, so they add little error.
_TIME_STENCIL = 6
_SPACE_STENCIL = 8
# Points read at a time. Each takes 6 x 8 weights and as many indices, so a piece takes 6 MB.
_PIECE_POINTS = 8192


def read_periodic(frames: Tensor, points: Tensor) -> Tensor:
    """As `read`, for frames at the centres of N equal cells."""
    cells = frames.shape[-1]
    index = torch.arange(-_SPACE_STENCIL // 2, cells + _SPACE_STENCIL // 2)
    nodes = LINE.grid(cells, centres=True)[index % cells, 0] + LENGTH * (index // cells)
    return read(frames, nodes, points, columns=index % cells)


def read(frames: Tensor, nodes: Tensor, points: Tensor, columns: Tensor | None = None) -> Tensor:
    """Interpolate `frames` `(B, T, N)` to `points` `(J, 2)` or `(B, J, 2)`, giving `(B, J)`.

    The time levels are evenly spaced. `nodes` are increasing positions, and `columns` says where
    in a frame each one's value is, if not in order.
    """
    if not ((points[..., 0] >= 0) & (points[..., 0] <= DURATION)).all():
        raise ValueError(f"the solution is known only for times in [0, {DURATION:g}]")
    batch, levels, width = frames.shape
    times = torch.arange(levels, dtype=torch.float64) / (levels - 1) * DURATION
    shared = points.ndim == 2
    # Shared points make one sparse matrix that serves every pair. Otherwise all the frames are
    # one long column, in which each point has the offset of its own pair.
    table = (frames.flatten(1).T.contiguous() if shared else frames.reshape(-1, 1)).numpy()
    flat = points.reshape(-1, 2)
    pieces = []
    for start in range(0, len(flat), _PIECE_POINTS):
        t, x = flat[start : start + _PIECE_POINTS].T
        level, t_weight = _lagrange(times, t, _TIME_STENCIL)
        node, x_weight = _lagrange(nodes, x % LENGTH, _SPACE_STENCIL)
        if not shared:
            level += (torch.arange(start, start + len(t)) // points.shape[1] * levels)[:, None]
        index = level[:, :, None] * width + (node if columns is None else columns[node])[:, None]
        weight = t_weight[:, :, None] * x_weight[:, None]
        row_starts = torch.arange(len(t) + 1) * (_TIME_STENCIL * _SPACE_STENCIL)
        matrix = scipy.sparse.csr_array(
            (weight.flatten().numpy(), index.flatten().numpy(), row_starts.numpy()),
            shape=(len(t), len(table)),
        )
        matrix.eliminate_zeros()  # a point that lies on a node keeps one weight
        pieces.append(torch.from_numpy(matrix @ table))
    values = torch.cat(pieces)
    return values.T if shared else values.view(batch, -1)


def _lagrange(nodes: Tensor, at: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The indices and weights, each `(J, size)`, of the polynomial through the nearest nodes."""
    first = (torch.searchsorted(nodes, at.contiguous()) - size // 2).clamp(0, len(nodes) - size)
    index = first[:, None] + torch.arange(size)
    windows = nodes.unfold(0, size, 1)
    gaps = windows[:, :, None] - windows[:, None] + torch.eye(size, dtype=nodes.dtype)
    distance = at[:, None] - nodes[index]
    weight = distance.prod(1, keepdim=True) / (distance * gaps.prod(2)[first])
    return index, torch.where(distance == 0, 1.0, weight)
