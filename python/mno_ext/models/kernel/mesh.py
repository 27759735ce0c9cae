"""Smooth interpolation of values at the nodes of any mesh, from the nodes nearest to each point.

Each point solves a small kriging problem. A node's nugget is zero at the node, which makes the
result exact there, and infinite where it leaves the stencil, which makes the result continuous.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.autograd import forward_ad

# Nodes in a stencil, by the number of axes; more axes get the last. Then the same for one axis of
# a product of so many factors.
SIZES, AXIS_SIZES = (10, 30, 56), (10, 8, 5, 4)
_LENGTH = 3.0  # of the kernel, in radii of the stencil
_NUGGET, _JITTER = 1e-5, 1e-13
# The jitter smooths a rough field even at a node. What it takes from the node's value is given back
# within this share of the distance to the next node, so also at coordinates that were rounded.
_CLOSE = 0.01
_VALUES = 1 << 20  # in the largest temporary of one piece


def stencil_size(axes: int, factors: int = 1) -> int:
    sizes, count = (AXIS_SIZES, factors) if axes == 1 else (SIZES, axes)
    return sizes[min(count, len(sizes)) - 1]


def find_factors(nodes: Tensor) -> tuple[list[list[int]], Tensor]:
    """Groups of axes whose product the nodes are, and the nodes' numbers with an axis for each.

    A grid has a group for each axis, and a mesh at several times has two.
    """

    def ids(axes: list[int]) -> Tensor:
        return torch.from_numpy(np.unique(nodes[:, axes], axis=0, return_inverse=True)[1].ravel())

    rest, factors = list(range(nodes.shape[1])), list[list[int]]()
    left = len(nodes) if int(ids(rest).max()) + 1 == len(nodes) else 0
    for axis in list(rest):
        others, size = [each for each in rest if each != axis], len(nodes[:, axis].unique())
        if others and left % size == 0 and (int(ids(others).max()) + 1) * size == left:
            rest, factors, left = others, [*factors, [axis]], left // size
    if not factors:
        return [rest], torch.arange(len(nodes))
    places = [ids(axes) for axes in (*factors, rest)]
    order = torch.empty([int(each.max()) + 1 for each in places], dtype=torch.long)
    order[tuple(places)] = torch.arange(len(nodes))
    return [*factors, rest], order


def is_plain(*tensors: Tensor) -> bool:
    """Whether these are ordinary values, which nothing traces or differentiates."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    return all(
        not each.requires_grad and forward_ad.unpack_dual(each).tangent is None for each in tensors
    )


def even_metric(nodes: Tensor) -> Tensor:
    """(d,) factors for the axes, after which a node's neighbours lie all around it."""
    points = nodes.numpy()
    metric, varies = np.ones(points.shape[1]), np.ptp(points, axis=0) > 0
    some = np.random.default_rng(0).permutation(len(points))[:256]
    count = min(stencil_size(len(metric)), len(points))
    for _ in range(6 if varies.sum() > 1 and len(points) > 2 * count else 0):
        scaled = points * metric
        near = KDTree(scaled).query(scaled[some], count)[1]
        reach = np.median(scaled[near].std(1), 0)
        if not reach.any() or reach[varies].min() > 0.75 * reach.max():
            break
        metric *= np.where(varies, reach / reach.max(), 1).clip(0.25)
    return torch.from_numpy(metric)


def nearest(nodes: Tensor, x: Tensor, count: int) -> Tensor:
    """(B, P, count), nearest first, for nodes (1 or B, J, d) and points (B, P, d)."""
    nodes, x = nodes.detach(), x.detach()
    if not is_plain(nodes, x):
        scores = (nodes * nodes).sum(-1)[:, None] - 2 * x @ nodes.mT
        return scores.topk(count, largest=False).indices
    pairs = zip(
        nodes.cpu().nan_to_num(0, 0, 0),
        x.cpu().nan_to_num(0, 0, 0).view(len(nodes), -1, x.shape[-1]),
        strict=True,
    )
    found = [KDTree(own.numpy()).query(at.clamp(-1e9, 1e9).numpy(), count)[1] for own, at in pairs]
    return torch.from_numpy(np.stack(found)).view(*x.shape[:2], count).to(x.device)


@dataclass  # torch 2.10 cannot compile a call of a NamedTuple
class Stencil:
    nodes: Tensor  # (B, P, k): their numbers
    weights: Tensor

    @classmethod
    def of(cls, nodes: Tensor, x: Tensor, size: int) -> "Stencil":
        """For nodes (1 or B, J, d) and points (1 or B, P, d)."""
        x = x.expand(len(nodes), -1, -1) if nodes.shape[0] > 1 else x
        is_whole, count = nodes.shape[1] <= size, min(size + 1, nodes.shape[1])
        if torch.compiler.is_compiling():
            return cls(*_weigh(nodes, x, nearest(nodes, x, count), is_whole))
        step = max(1, _VALUES // max(1, len(x) * count * count))
        if is_plain(nodes.detach(), x.detach()):
            index = nearest(nodes, x.contiguous(), count)
        else:
            pieces = x.split(max(1, 8 * _VALUES // max(1, len(x) * nodes.shape[1])), 1)
            index = torch.cat([nearest(nodes, piece, count) for piece in pieces], 1)
        pairs = zip(x.split(step, 1), index.split(step, 1), strict=True)
        parts = [_weigh(nodes, *pair, is_whole) for pair in pairs]
        return cls(*(torch.cat(each, 1) for each in zip(*parts, strict=True)))

    @classmethod
    def of_product(
        cls, nodes: Tensor, x: Tensor, factors: Sequence[Sequence[int]], order: Tensor
    ) -> "Stencil":
        """For the result of `find_factors`. Unlike spacings along the factors do no harm."""
        index, weights = torch.zeros_like(x[..., :1], dtype=torch.long), torch.ones_like(x[..., :1])
        for place, axes in enumerate(map(list, factors)):
            line = order.movedim(place, 0).reshape(order.shape[place], -1)[:, 0]
            size = stencil_size(len(axes), len(factors))
            own = cls.of(nodes[:, line][..., axes], x[..., axes], size)
            index = (index[..., None] * len(line) + own.nodes[..., None, :]).flatten(-2)
            weights = (weights[..., None] * own.weights[..., None, :]).flatten(-2)
        return cls(order.flatten()[index], weights)

    def __call__(self, values: Tensor) -> Tensor:
        """(B, J, N) at the nodes gives (B, P, N)."""
        pairs = zip(self.nodes.unbind(-1), self.weights.unbind(-1), strict=True)
        terms = (_rows(values, index) * weight[..., None] for index, weight in pairs)
        return sum(terms, next(terms))


def _rows(values: Tensor, index: Tensor) -> Tensor:
    """Rows (B, ...) of values (1 or B, J, N)."""
    if values.shape[0] == 1:
        return values[0][index]
    starts = torch.arange(values.shape[0], device=index.device) * values.shape[1]
    return values.flatten(0, 1)[index + starts.view(-1, *[1] * (index.ndim - 1))]


def _weigh(nodes: Tensor, x: Tensor, index: Tensor, is_whole: bool) -> tuple[Tensor, Tensor]:
    offsets = _rows(nodes, index) - x[:, :, None]
    squares = (offsets * offsets).sum(-1)
    if is_whole:  # no node ever leaves
        radius, nugget = 1 + squares.mean(-1, keepdim=True), torch.zeros_like(squares)
    else:  # the furthest only marks the stencil's edge
        radius = squares[..., -1:] + 1e-30
        offsets, squares, index = offsets[:, :, :-1], squares[..., :-1], index[..., :-1]
        nugget = _NUGGET * (squares / radius) ** 8 / ((1 - squares / radius) ** 2 + 1e-9)
    unit = 1 / (_LENGTH**2 * radius)
    offsets, squares = offsets * unit.sqrt()[..., None], squares * unit
    apart = (1 + squares[..., None] + squares[..., None, :]) - 2 * offsets @ offsets.mT
    identity = torch.eye(index.shape[-1], dtype=x.dtype, device=x.device)
    kernel = apart.rsqrt()
    gram = kernel + identity * (nugget[..., None] + _JITTER)
    right = torch.stack([(1 + squares).rsqrt(), kernel[..., 0], torch.ones_like(squares)], -1)
    own, constant = _solve(gram, right).split([2, 1], -1)
    own = own + constant * (1 - own.sum(-2, keepdim=True)) / constant.sum(-2, keepdim=True)
    weights, at_nearest = own.unbind(-1)
    if index.shape[-1] == 1:
        return index, weights
    ratio = (squares[..., :1] + 1e-30) / (squares[..., 1:2] + 1e-30)
    lost = (identity[0] - at_nearest) * (1 - ratio / _CLOSE**2).clamp(min=0)
    return index, weights + lost.detach()  # its own slope would spoil the derivatives


def _solve(matrix: Tensor, right: Tensor) -> Tensor:
    if not torch.compiler.is_exporting():
        # Second derivatives through `linalg.solve` are wrong in forward mode.
        factor = torch.linalg.cholesky_ex(matrix).L
        halfway = torch.linalg.solve_triangular(factor, right, upper=False)
        return torch.linalg.solve_triangular(factor.mT, halfway, upper=True)
    # ONNX has no solver. A positive definite matrix needs no pivoting.
    both = torch.cat([matrix, right], -1)
    for step, unit in enumerate(torch.eye(right.shape[-2], dtype=right.dtype)[..., None]):
        row = both[..., step : step + 1, 1:] / both[..., step : step + 1, :1]
        both = (both[..., 1:] - both[..., :1] * row) * (1 - unit) + unit * row
    return both
