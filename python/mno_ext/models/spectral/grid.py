"""The grid on which a spectral model works, and the way from its nodes to any points."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.autograd import forward_ad

from ..scaling import Affine, Float64Buffers

STENCIL = 6  # nodes along each axis, whose polynomial gives the values between them
# A bounded axis gets at least this many more cells, or this share, between its two ends.
PADDING, PADDED_SHARE = 3, 0.08
# A point is at a node within this standardized distance, which is a few steps of float32.
AT_NODE = 4e-7
# The values that one piece of an interpolation gathers.
GATHERED_VALUES = 1 << 23

# From the numbers of some samples and of a frame for each (R,), or from None for every frame of
# every sample, to the values (R, nodes of a frame, C).
Frames = Callable[[Tensor | None, Tensor | None], Tensor]


class Grid(Float64Buffers):
    """Nodes along each axis of x. Those along `axes` make a frame; the others number the frames."""

    table: Tensor  # (most nodes, d), physical; a shorter axis repeats its last node

    def __init__(
        self, nodes: Sequence[Any], axes: Sequence[int], periodic: dict[int, float] | None
    ) -> None:
        super().__init__()
        vectors = [torch.as_tensor(each, dtype=torch.float64) for each in nodes]
        for vector in vectors:
            is_vector = vector.ndim == 1 and len(vector) and vector.isfinite().all()
            if not (is_vector and (vector.diff() > 0).all()):
                raise ValueError("nodes must hold one finite, increasing vector for each axis of x")
        if not 1 <= len(set(axes)) == len(axes) <= 3 or set(axes) - set(range(len(vectors))):
            raise ValueError(f"axes must be one to three different axes of x, got {axes!r}")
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
        self.size = math.prod(self.shape)
        self.frames = math.prod(self.counts[axis] for axis in self.others)
        rows = torch.arange(max(self.counts))
        table = torch.stack([vector[rows.clamp(max=len(vector) - 1)] for vector in vectors], 1)
        self.register_buffer("table", table, persistent=False)

    def nodes(self) -> list[Tensor]:
        return [self.table[:count, axis].cpu().clone() for axis, count in enumerate(self.counts)]

    def sample(self, frames: Frames, samples: int, x: Tensor, affine: Affine | None) -> Tensor:
        """(B, J, C) at standardized points (1 or B, J, d).

        Where the points can be read, only the frames that they need are computed.
        """
        table = (self.table if affine is None else affine.standardize(self.table)).to(x.dtype)
        is_plain = _is_plain(x) and bool(samples and x.numel())
        widths = [min(STENCIL, count) for count in self.counts]
        nearest = {}
        for axis, count in enumerate(self.counts) if is_plain else ():
            nodes, at = table[:count, axis], x[..., axis].contiguous()
            index = torch.bucketize(at, (nodes[1:] + nodes[:-1]) / 2)
            if (at - nodes[index]).abs().max() <= AT_NODE:
                nearest[axis], widths[axis] = index[..., None], 1

        def stencil(axes: Sequence[int], part: slice) -> tuple[Tensor, Tensor | None]:
            """The row-major numbers (1 or B, J, K) of each point's nodes, and their weights."""
            numbers = torch.zeros_like(x[:, part, :1], dtype=torch.long)
            weights = None
            for axis in axes:
                count = self.counts[axis]
                if axis in nearest:
                    numbers = numbers * count + nearest[axis][:, part]
                    continue
                own = _lagrange(table[:count, axis], x[:, part, axis], axis in self.periods)
                weights = torch.ones_like(numbers, dtype=x.dtype) if weights is None else weights
                numbers = (numbers[..., None] * count + own[0][..., None, :]).flatten(2)
                weights = (weights[..., None] * own[1][..., None, :]).flatten(2)
            return numbers, weights

        starts, values = self._needed(frames, samples, stencil, is_plain)

        def piece(part: slice) -> Tensor:
            numbers, weights = stencil(self.others + self.axes, part)
            numbers = numbers.expand(samples, -1, -1)
            frame = torch.div(numbers, self.size, rounding_mode="floor")
            places = starts.gather(1, frame.flatten(1)).view_as(numbers) + numbers
            found = values.index_select(0, places.flatten()).unflatten(0, places.shape)
            return found[:, :, 0] if weights is None else (found * weights[..., None]).sum(2)

        if torch.compiler.is_compiling():
            return piece(slice(None))
        step = max(1, GATHERED_VALUES // max(1, samples * math.prod(widths) * values.shape[1]))
        pieces = [piece(slice(at, at + step)) for at in range(0, max(1, x.shape[1]), step)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)

    def _needed(
        self, frames: Frames, samples: int, stencil: Callable[..., Any], is_plain: bool
    ) -> tuple[Tensor, Tensor]:
        """What takes a node's number to its row (B, frames), and the rows of values."""
        device = self.table.device
        if self.frames == 1 or not is_plain:
            first = torch.arange(samples, device=device)[:, None] * (self.frames * self.size)
            return first.expand(-1, self.frames), frames(None, None).flatten(0, 1)
        used = stencil(self.others, slice(None))[0].flatten(1)
        is_needed = used.new_zeros(len(used), self.frames).scatter_(1, used, 1).expand(samples, -1)
        rows = is_needed.flatten().cumsum(0).view(samples, -1) - 1
        starts = (rows - torch.arange(self.frames, device=device)) * self.size
        return starts, frames(*is_needed.nonzero().unbind(1)).flatten(0, 1)


def _padded(count: int) -> int:
    """An even length with small factors, which the transforms are fastest on."""
    import os
    least = count + max(int(os.environ.get("PAD", PADDING)), round(PADDED_SHARE * count))
    return 2 * next_fast_len(-(-least // 2), real=True)


def _check_period(axis: int, nodes: Tensor, period: float, axes: Sequence[int]) -> None:
    if axis not in axes:
        raise ValueError(f"periodic names axis {axis}, but the inputs lie along {list(axes)}")
    even = nodes[0] + period * torch.arange(len(nodes), dtype=torch.float64) / len(nodes)
    if len(nodes) < 2 or (nodes - even).abs().max() > 0.01 * period / len(nodes):
        raise ValueError(f"the nodes of axis {axis} must divide its period {period:g} evenly")


def _is_plain(x: Tensor) -> bool:
    """Whether the values of `x` may decide what is computed: nothing traces or differentiates it."""
    if torch.compiler.is_compiling() or torch._C._functorch.is_functorch_wrapped_tensor(x):
        return False
    return not x.requires_grad and forward_ad.unpack_dual(x).tangent is None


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
        numbers = (first.long()[..., None] + offsets) % count
    else:  # a polynomial runs wild further than one cell outside
        at = at.clamp(2 * nodes[0] - nodes[1], 2 * nodes[-1] - nodes[-2])
        first = (_rank(nodes, at.detach()) - width // 2).clamp(0, count - width)
        numbers = first[..., None] + offsets
        places = nodes[numbers]
    weights = torch.ones_like(numbers, dtype=at.dtype)
    for turn in range(1, width):
        other = places[..., (offsets + turn) % width]
        weights = weights * (at[..., None] - other) / (places - other)
    return numbers, weights


def _rank(nodes: Tensor, at: Tensor) -> Tensor:
    """How many nodes lie at or before each place."""
    if torch.compiler.is_exporting():  # ONNX has no search
        return (nodes <= at[..., None]).sum(-1)
    return torch.bucketize(at.contiguous(), nodes.contiguous(), right=True)
