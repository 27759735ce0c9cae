"""The grid on which a spectral model works, and the way from its nodes to any points."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.autograd import forward_ad

from ..scaling import Affine, Float64Buffers

STENCIL = 6  # nodes along each axis, whose polynomial gives the values between them
# Fewer are used where uneven gaps would magnify their errors more than this. Even ones give 3.
MOST_GAIN = 6.0
# A bounded axis gets at least this many more cells, or this share, between its two ends.
PADDING, PADDED_SHARE = 3, 0.08
UNEVEN = 0.01  # of a cell: how far a periodic node may be from its place, as when it was rounded
# A point is at a node within this standardized distance, which is a few steps of float32.
AT_NODE = 4e-7
# The values that one piece of an interpolation gathers.
GATHERED_VALUES = 1 << 23

# From the numbers of some samples and of a frame for each (R,), to the values (R, nodes, C).
Frames = Callable[[Tensor, Tensor], Tensor]


class _Given(threading.local):
    frames: tuple["Grid | None", Tensor | None] = None, None


_given = _Given()


class Grid(Float64Buffers):
    """Nodes along each axis of x. Those along `axes` make a frame; the others number the frames."""

    table: Tensor  # (most nodes, d), physical; a shorter axis repeats its last node
    first_frame: Tensor  # (nodes of a frame, d)
    corners: Tensor  # (frames, d): the first node of each

    def __init__(
        self, nodes: Sequence[Any], axes: Sequence[int], periodic: dict[int, float] | None
    ) -> None:
        super().__init__()
        vectors = [torch.as_tensor(each, dtype=torch.float64) for each in nodes]
        for vector in vectors:
            is_vector = vector.ndim == 1 and len(vector) and vector.isfinite().all()
            if not (is_vector and (vector.diff() > 0).all()):
                raise ValueError("nodes must hold one finite, increasing vector for each axis of x")
        if not (1 <= len(axes) <= 3 and list(axes) == sorted(set(axes))) or set(axes) - set(
            range(len(vectors))
        ):
            raise ValueError(f"axes must be one to three axes of x in rising order, got {axes!r}")
        self.axes, self.periods = tuple(axes), periodic or {}
        for axis, period in self.periods.items():
            _check_period(axis, vectors[axis], period, self.axes)
        self.others = tuple(axis for axis in range(len(vectors)) if axis not in self.axes)
        self.counts = [len(vector) for vector in vectors]
        self.shape = tuple(self.counts[axis] for axis in self.axes)
        self.padded = tuple(
            n if axis in self.periods else _padded(n)
            for axis, n in zip(self.axes, self.shape, strict=True)
        )
        self.modes = (*self.padded[:-1], self.padded[-1] // 2 + 1)
        self.size = math.prod(self.shape)
        self.frames = math.prod(self.counts[axis] for axis in self.others)
        rows = torch.arange(max(self.counts))
        table = torch.stack([vector[rows.clamp(max=len(vector) - 1)] for vector in vectors], 1)
        self.register_buffer("table", table, persistent=False)
        for name, along in (("first_frame", self.axes), ("corners", self.others)):
            kept = [v if axis in along else v[:1] for axis, v in enumerate(vectors)]
            points = torch.cartesian_prod(*kept).view(-1, len(vectors))
            self.register_buffer(name, points, persistent=False)

    def nodes(self) -> list[Tensor]:
        return [self.table[:count, axis].cpu().clone() for axis, count in enumerate(self.counts)]

    def symmetries(self) -> list[tuple[int, ...]]:
        """The ways to mirror and swap the axes of a frame. (2, -1) swaps two and reverses one."""
        count = len(self.axes)
        return [
            tuple(sign * (place + 1) for sign, place in zip(signs, order, strict=True))
            for signs in itertools.product((1, -1), repeat=count)
            for order in itertools.permutations(range(count))
            if tuple(self.shape[place] for place in order) == self.shape
        ][1:]

    def turned(self, symmetry: Sequence[int]) -> Tensor:
        """The node that each node of a frame is taken from."""
        if tuple(symmetry) not in self.symmetries():
            raise ValueError(f"a grid of {self.shape} has no symmetry {symmetry!r}")
        numbers = torch.arange(self.size).view(self.shape).permute([abs(n) - 1 for n in symmetry])
        return numbers.flip([place for place, n in enumerate(symmetry) if n < 0]).flatten()

    def nearest_trained(self, points: Tensor, trained: Tensor) -> Tensor:
        """For each node of a frame, the nearest that is `trained` or among the physical points."""
        from scipy.spatial import KDTree

        nodes = self.first_frame[:, self.axes].cpu()
        size = (nodes.amax(0) - nodes.amin(0)).clamp(min=1e-300)
        nodes, points = nodes / size, points[:, self.axes].unique(dim=0) / size
        trained = trained.cpu().clone()
        trained[KDTree(nodes).query(points)[1]] = True
        return trained.nonzero()[KDTree(nodes[trained]).query(nodes)[1], 0]

    @contextmanager
    def given(self, numbers: Tensor) -> Iterator[None]:
        """Inside the block, `sample` takes its points to be the `whole_frames` with these numbers.
        To find that out, it would have to wait for a GPU."""
        before, _given.frames = _given.frames, (self, numbers)
        try:
            yield
        finally:
            _given.frames = before

    def sample(self, frames: Frames, samples: int, x: Tensor, affine: Affine | None) -> Tensor:
        """(B, J, C) at standardized points (1 or B, J, d).

        Where the points can be read, only the frames that they need are computed.
        """
        is_plain, whole = _is_plain(x) and bool(samples and x.numel()), None
        if is_plain:
            grid, whole = _given.frames
            whole = whole if grid is self else self.whole_frames(x, affine)
        if whole is not None:
            owners = torch.arange(samples, device=x.device).repeat_interleave(whole.shape[1])
            return frames(owners, whole.expand(samples, -1).flatten()).reshape(
                samples, x.shape[1], -1
            )

        table = _standardized(self.table, affine, x)
        nearest: dict[int, Tensor] = {}  # for the axes along which no point lies between nodes
        for axis, count in enumerate(self.counts if is_plain else ()):
            index = _at_nodes(table[:count, axis], x[..., axis], axis in self.periods)
            if index is not None:
                nearest[axis] = index

        def stencil(axes: Sequence[int], part: slice) -> tuple[Tensor, Tensor]:
            """The row-major numbers (1 or B, J, K) of each point's nodes, and their weights."""
            weights = torch.ones_like(x[:, part, :1])
            numbers = torch.zeros_like(weights, dtype=torch.long)
            for axis in axes:
                count = self.counts[axis]
                if axis in nearest:
                    numbers = numbers * count + nearest[axis][:, part, None]
                    continue
                own = _lagrange(table[:count, axis], x[:, part, axis], axis in self.periods)
                numbers = (numbers[..., None] * count + own[0][..., None, :]).flatten(2)
                weights = (weights[..., None] * own[1][..., None, :]).flatten(2)
            return numbers, weights

        # `rows` (B, frames) says where among the computed frames each one is.
        rows = torch.arange(samples * self.frames, device=x.device)
        pairs: Sequence[Tensor] = (
            torch.div(rows, self.frames, rounding_mode="floor"),
            rows % self.frames,
        )
        if is_plain and self.frames > 1:
            used = stencil(self.others, slice(None))[0].flatten(1)
            needed = used.new_zeros(len(used), self.frames).scatter_(1, used, 1).expand(samples, -1)
            rows, pairs = needed.flatten().cumsum(0) - 1, needed.nonzero().unbind(1)
        rows, values = rows.view(samples, self.frames), frames(*pairs).flatten(0, 1)

        def piece(part: slice) -> Tensor:
            numbers, weights = stencil(self.others + self.axes, part)
            frame = torch.div(numbers, self.size, rounding_mode="floor").expand(samples, -1, -1)
            places = (
                rows.gather(1, frame.flatten(1)).view_as(frame) * self.size + numbers % self.size
            )
            found = values.index_select(0, places.flatten()).unflatten(0, places.shape)
            return (found * weights[..., None]).sum(2)

        if torch.compiler.is_compiling():
            return piece(slice(None))
        width = math.prod(min(STENCIL, n) for a, n in enumerate(self.counts) if a not in nearest)
        step = max(1, GATHERED_VALUES // max(1, samples * width * values.shape[1]))
        return torch.cat([piece(slice(at, at + step)) for at in range(0, x.shape[1] or 1, step)], 1)

    def whole_frames(self, x: Tensor, affine: Affine | None) -> Tensor | None:
        """The numbers (1 or B, K) of the frames, if x holds the nodes of K of them in order."""
        if x.shape[1] % self.size or x.numel() // self.size * self.frames > GATHERED_VALUES:
            return None
        x, nodes = x.unflatten(1, (-1, self.size)), _standardized(self.first_frame, affine, x)
        numbers = x.new_zeros(x.shape[:2], dtype=torch.long)
        if self.frames > 1:
            corners = _standardized(self.corners, affine, x)
            numbers = (x[:, :, :1] - corners).abs().sum(3).argmin(2)
            nodes = nodes + (corners - corners[0])[numbers, None]
        return numbers if (x - nodes).abs().max() <= AT_NODE else None


def _standardized(points: Tensor, affine: Affine | None, like: Tensor) -> Tensor:
    return (points if affine is None else affine.standardize(points)).to(like.dtype)


def _padded(count: int) -> int:
    """An even length with small factors, which the transforms are fastest on."""
    least = count + max(PADDING, round(PADDED_SHARE * count))
    return 2 * next_fast_len(-(-least // 2), real=True)


def divides_evenly(nodes: Tensor, period: float) -> bool:
    even = nodes[0] + period * torch.arange(len(nodes), dtype=torch.float64) / len(nodes)
    return len(nodes) > 1 and bool((nodes - even).abs().max() <= UNEVEN * period / len(nodes))


def _check_period(axis: int, nodes: Tensor, period: float, axes: Sequence[int]) -> None:
    if axis not in axes:
        raise ValueError(f"periodic names axis {axis}, but the inputs lie along {list(axes)}")
    if not divides_evenly(nodes, period):
        raise ValueError(f"the nodes of axis {axis} must divide its period {period:g} evenly")


def _is_plain(x: Tensor) -> bool:
    """Whether nothing traces or differentiates `x`, so its values may decide what is computed."""
    if torch.compiler.is_compiling() or torch._C._functorch.is_functorch_wrapped_tensor(x):
        return False
    return not x.requires_grad and forward_ad.unpack_dual(x).tangent is None


def _at_nodes(nodes: Tensor, at: Tensor, is_periodic: bool) -> Tensor | None:
    """The number of the node at each place, if every place has one."""
    count = len(nodes)
    if is_periodic:  # many grids repeat their first node at the end
        nodes = torch.cat([nodes, nodes[-1:] + (nodes[-1] - nodes[0]) / (count - 1)])
    index = torch.bucketize(at.contiguous(), (nodes[1:] + nodes[:-1]) / 2)
    return index % count if (at - nodes[index]).abs().max() <= AT_NODE else None


def _lagrange(nodes: Tensor, at: Tensor, is_periodic: bool) -> tuple[Tensor, Tensor]:
    """The numbers (..., K) of the nodes around each place, and their weights in a polynomial."""
    count = nodes.shape[0]
    width = min(STENCIL, count)
    offsets = torch.arange(width, device=at.device)
    if count == 1:
        return torch.zeros_like(at, dtype=torch.long)[..., None], (at * 0 + 1)[..., None]
    if is_periodic:
        at = (at - nodes[0]) * ((count - 1) / (nodes[-1] - nodes[0]))
        first = at.detach().floor() - (width // 2 - 1)
        at, places = at - first, offsets.to(at.dtype)
        return (first.long()[..., None] + offsets) % count, _weights(at, places, offsets >= 0)
    at = at.clamp(2 * nodes[0] - nodes[1], 2 * nodes[-1] - nodes[-2])
    cell = (_rank(nodes, at.detach()) - 1).clamp(0, count - 2)
    numbers, used = (each[cell] for each in _stencils(nodes, offsets))
    # Beyond the ends a polynomial runs wild, so a line takes over, for one cell.
    is_inside = ((nodes[0] - AT_NODE <= at) & (at <= nodes[-1] + AT_NODE))[..., None]
    used = used & (is_inside | (numbers == cell[..., None]) | (numbers == cell[..., None] + 1))
    return numbers, _weights(at, nodes[numbers], used)


def _stencils(nodes: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers (cells, K) of the nodes around each cell, and which of them are safe to use."""
    count = nodes.shape[0]
    cells, sizes = torch.arange(count - 1, device=nodes.device), offsets[1:, None] + 1
    firsts = (cells + 1 - sizes // 2).clamp(min=0).minimum(count - sizes)[..., None]
    numbers = firsts[-1] + offsets
    used = (firsts <= numbers) & (numbers < firsts + sizes[..., None])
    gains = _weights((nodes[1:] + nodes[:-1]) / 2, nodes[numbers], used).abs().sum(2)
    return numbers, used[((gains <= MOST_GAIN) * sizes).argmax(0), cells]


def _weights(at: Tensor, places: Tensor, used: Tensor) -> Tensor:
    """Those (..., K) of the polynomial through the `used` places."""
    width = places.shape[-1]
    offsets, weights = torch.arange(width, device=at.device), used.to(at.dtype)
    for turn in range(1, width):
        others = (offsets + turn) % width
        factors = (at[..., None] - places[..., others]) / (places - places[..., others])
        weights = weights * factors.where(used[..., others], 1)
    return weights


def _rank(nodes: Tensor, at: Tensor) -> Tensor:
    """How many nodes lie at or before each place."""
    if torch.compiler.is_exporting():  # ONNX has no search
        return (nodes <= at[..., None]).sum(-1)
    return torch.bucketize(at.contiguous(), nodes.contiguous(), right=True)
