"""The kernels as torch operators: these functions allocate, and the bindings in csrc check.

The operators have no autograd formula on purpose. With `torch.library.register_autograd`,
`torch.func.jvp` returns zero without an error; `autograd.py` wraps them instead.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from . import choice, crossover, libraries

Launch = Callable[..., None]
_FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # behind each operator


def _launch(name: str, like: Tensor, precision: int, *arguments: Any) -> None:
    libraries.launch(name, like, precision, *map(_dense, arguments))


def _no_launch(name: str, like: Tensor, precision: int, *arguments: Any) -> None:
    """One meta tensor among real ones also comes here, and the outputs would stay unwritten."""
    for argument in arguments:
        for each in argument if isinstance(argument, list) else [argument]:
            if isinstance(each, Tensor) and each.device != like.device:
                raise ValueError(f"mno_ext: {name} got tensors on {like.device} and {each.device}")


def _dense(argument: Any) -> Any:
    if isinstance(argument, list):
        return [tensor.contiguous() for tensor in argument]
    return argument.contiguous() if isinstance(argument, Tensor) else argument


def _operator(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Register a function of (launch, *arguments). With a launch that does nothing, the same
    function gives the shapes that torch.compile needs."""

    def register(function: Callable[..., Any]) -> Any:
        name = function.__name__
        torch.library.define(f"mno_ext::{name}", schema)
        torch.library.impl(f"mno_ext::{name}", ("cpu", "cuda"), lambda *a: function(_launch, *a))
        torch.library.register_fake(f"mno_ext::{name}", lambda *a: function(_no_launch, *a))
        operator = getattr(torch.ops.mno_ext, name).default
        _FUNCTIONS[operator] = function
        return operator

    return register


def run(operator: Any, tensors: Iterable[Tensor | None], *arguments: Any) -> Any:
    """`operator(*arguments)` inside an autograd function. `tensors` are all those in the arguments.

    For ordinary ones this skips torch's dispatcher, which is a tenth of a step's fixed cost.
    """
    if torch.compiler.is_compiling() or choice.mode_active():
        return operator(*arguments)
    for each in tensors:
        if each is not None and not choice.is_ordinary(each):
            return operator(*arguments)
    return _FUNCTIONS[operator](_launch, *arguments)


def _like(tensor: Tensor | None, other: Tensor) -> Tensor:
    """Room for the gradient of `tensor`. Operators cannot return None, so absent means empty."""
    if tensor is None:
        return other.new_empty(0)
    return torch.empty_like(tensor) if tensor.is_contiguous() else tensor.new_empty(tensor.shape)


def _feature_major(branch: list[Tensor]) -> Tensor:
    """Room for a branch's features (rank, rows), already filled if the caller computed them."""
    rows = branch[0]
    features = rows.new_empty(branch[-1].shape[-1], rows.shape[0] * rows.shape[1])
    return features.copy_(rows.flatten(0, 1).T) if len(branch) == 1 else features


_SAMPLES = (
    "Tensor[] alpha_branch, Tensor[] u_branch, Tensor head, Tensor? theta, Tensor? plan, "
    "int activation, int precision"
)
_POINTS = (
    "Tensor x, Tensor coefficients, Tensor[] layers, Tensor? frequencies, Tensor? table, "
    "Tensor? mask, int activation, float clip, int precision"
)


@_operator(f"({_SAMPLES}) -> Tensor[]")
def samples(launch: Launch, *call: Any) -> list[Tensor]:
    """[coefficients, l, b, contracted]; the last three are kept for the backward pass."""
    alpha_branch, u_branch, head, *_, precision = call
    (groups, tasks), inputs = alpha_branch[0].shape[:2], u_branch[0].shape[1]
    outputs = [
        head.new_empty(groups, tasks, inputs, head.shape[1]),
        _feature_major(alpha_branch),
        _feature_major(u_branch),
        head.new_empty(groups * tasks * inputs * head.shape[0]),
    ]
    launch("samples", head, precision, *call[:-1], outputs)
    return outputs


@_operator(f"(Tensor[] kept, bool want_alpha, bool want_u, {_SAMPLES}) -> Tensor[]")
def samples_backward(
    launch: Launch, kept: list[Tensor], want_alpha: bool, want_u: bool, *call: Any
) -> list[Tensor]:
    """Gradients of [head, theta, *alpha_branch, *u_branch].

    `kept` is the result of `samples`, with the coefficients replaced by their gradient.
    """
    alpha_branch, u_branch, head, theta, *_, precision = call
    branches = [
        [_like(branch[0] if want or len(branch) == 1 else None, head)]
        + [_like(tensor, head) for tensor in branch[1:]]
        for branch, want in ((alpha_branch, want_alpha), (u_branch, want_u))
    ]
    shared = [_like(head, head), _like(theta, head)]
    launch("samples_backward", head, precision, *call[:-1], kept, *shared, *branches)
    for gradients in branches:
        if len(gradients) == 1:  # the kernels write feature gradients feature-major
            groups, rows, rank = gradients[0].shape
            gradients[0] = gradients[0].view(rank, groups, rows).permute(1, 2, 0).contiguous()
    return shared + branches[0] + branches[1]


@_operator(f"({_POINTS}) -> Tensor")
def points(launch: Launch, *call: Any) -> Tensor:
    x, coefficients, *_, precision = call
    y = x.new_empty(*coefficients.shape[:2], x.shape[1], coefficients.shape[2])
    launch("points", x, precision, *call[:-1], y, None, None, None, None, [])
    return y


def _point_gradients(want_x: bool, call: tuple[Any, ...]) -> list[Tensor]:
    x, coefficients, layers = call[:3]
    return [_like(tensor, x) for tensor in (x if want_x else None, coefficients, *layers)]


@_operator(f"(Tensor gradient, bool want_x, {_POINTS}) -> Tensor[]")
def points_backward(launch: Launch, gradient: Tensor, want_x: bool, *call: Any) -> list[Tensor]:
    """Gradients of [x, coefficients, *layers]. The trunk is recomputed, tile by tile."""
    gradients = _point_gradients(want_x, call)
    launch("points", call[0], call[-1], *call[:-1], None, gradient, None, None, None, gradients)
    return gradients


@_operator(f"(Tensor target, bool want_any, bool want_x, bool want_target, {_POINTS}) -> Tensor[]")
def points_loss(
    launch: Launch, target: Tensor, want_any: bool, want_x: bool, want_target: bool, *call: Any
) -> list[Tensor]:
    """The loss and, if any is wanted, its gradients for [target, x, coefficients, *layers]."""
    x = call[0]
    loss, of_target = x.new_empty(()), _like(target if want_target else None, x)
    gradients = _point_gradients(want_x, call) if want_any else []
    launch("points", x, call[-1], *call[:-1], None, None, target, loss, of_target, gradients)
    return [loss, of_target, *gradients] if want_any else [loss]


@_operator("(Tensor h, Tensor[] weights, bool keep) -> Tensor[]")
def spectral(launch: Launch, h: Tensor, weights: list[Tensor], keep: bool) -> list[Tensor]:
    """[result, kept] of a whole stack on a CPU. `weights` are the other tensors of
    `spectral_layers`, and csrc/cpu/spectral.h describes what is kept for the backward pass."""
    multipliers, (layers, channels, hidden) = weights[1], weights[4].shape
    points, modes = math.prod(h.shape[1:-1]), math.prod(multipliers.shape[2:-2])
    size = (points * (channels + hidden) + 7) // 8 * 16 + modes * ((channels + 15) // 16 * 32)
    result, kept = _like(h, h), h.new_empty((layers, h.shape[0], size) if keep else 0)
    launch("spectral", h, 0, h, weights, kept, result, [])
    return [result, kept]


@_operator("(Tensor gradient, Tensor[] weights, Tensor kept) -> Tensor[]")
def spectral_backward(
    launch: Launch, gradient: Tensor, weights: list[Tensor], kept: Tensor
) -> list[Tensor]:
    """Gradients of [h, *weights]."""
    gradients = [_like(tensor, gradient) for tensor in (gradient, *weights)]
    launch("spectral", gradient, 0, gradient, weights, kept, gradients[0], gradients[1:])
    return gradients


class _Channels:
    """The layout of a GPU's spectral layers: fields (B, C, points) and modes (B, C modes, 2)."""

    def __init__(self, h: Tensor) -> None:
        self.grid, self.axes = h.shape[1:-1], tuple(range(2, h.ndim))
        self.modes = h.shape[-1], *self.grid[:-1], self.grid[-1] // 2 + 1
        self.sizes = math.prod(self.grid), self.grid[-1]

    def first(self, h: Tensor) -> Tensor:
        return h.flatten(1, -2).mT.clone(memory_format=torch.contiguous_format)

    def last(self, field: Tensor) -> Tensor:
        return field.mT.unflatten(1, self.grid).contiguous()

    def hermitian(self, multipliers: Tensor) -> Tensor:
        """`reference.hermitian` in few launches. Only the ends of the last axis change."""
        parts = multipliers.movedim(-1, 2).clone(memory_format=torch.contiguous_format)
        length, axes = self.grid[-1], tuple(range(3, parts.ndim - 2))
        ends = parts[..., :: length if length % 2 else length // 2, :]
        if not axes:
            ends[..., 1].zero_()
            return parts
        opposite = ends.flip(axes).roll([1] * len(axes), axes)
        opposite[..., 1].neg_()
        ends.lerp_(opposite, 0.5)
        return parts

    def weights(self, weights: list[Tensor]) -> list[Tensor]:
        """Each with the layers along its first axis."""
        tasks, multipliers, shifts, up, down = weights
        multipliers = self.hermitian(multipliers).flatten(2, -2)
        moved = tasks.transpose(0, 1), multipliers, shifts.transpose(0, 1), up, down
        return [tensor.contiguous() for tensor in moved]

    def transform(self, field: Tensor) -> Tensor:
        modes = torch.fft.rfftn(field.unflatten(2, self.grid), dim=self.axes)
        return torch.view_as_real(modes.flatten(1).contiguous())

    def invert(self, modes: Tensor) -> Tensor:
        """Without dividing by the number of points, which the multiplier's kernel does."""
        modes = torch.view_as_complex(modes).unflatten(1, self.modes)
        return torch.fft.irfftn(modes, self.grid, self.axes, "forward").flatten(2).contiguous()


@_operator("(Tensor h, Tensor[] weights, bool keep, int precision) -> Tensor[]")
def spectral_by_layer(
    launch: Launch, h: Tensor, weights: list[Tensor], keep: bool, precision: int
) -> list[Tensor]:
    """The result on a GPU, with torch's transforms between the kernels. With `keep`, each layer's
    modes, h and g follow it."""
    layout, kept = _Channels(h), []
    h = layout.first(h)
    for tasks, multipliers, *block in zip(*layout.weights(weights), strict=True):
        modes = layout.transform(h)
        product, result = _like(modes, h), _like(h, h)
        call = tasks, multipliers, modes, *layout.sizes
        launch("multiply_modes", h, precision, *call, product, [])
        g = layout.invert(product)
        launch("gated_block", h, precision, [h, g, *block], [], [result])
        kept += [modes, h, g] if keep else []
        h = result
    return [layout.last(h), *kept]


@_operator("(Tensor gradient, Tensor[] weights, Tensor[] kept, int precision) -> Tensor[]")
def spectral_by_layer_backward(
    launch: Launch, gradient: Tensor, weights: list[Tensor], kept: list[Tensor], precision: int
) -> list[Tensor]:
    """Gradients of [h, *weights]."""
    layout = _Channels(gradient)
    weights, upstream = layout.weights(weights), [layout.first(gradient)]
    found = [_like(tensor, gradient) for tensor in weights]
    for layer in reversed(range(len(kept) // 3)):
        tasks, multipliers, *block = (tensor[layer] for tensor in weights)
        own, (modes, h, g) = [tensor[layer] for tensor in found], kept[3 * layer : 3 * layer + 3]
        of_h, of_g, product = _like(h, h), _like(h, h), _like(modes, h)
        launch("gated_block", h, precision, [h, g, *block], upstream, [of_h, of_g, *own[2:]])
        call = tasks, multipliers, layout.transform(of_g), *layout.sizes
        launch("multiply_modes", h, precision, *call, product, [modes, *own[:2]])
        upstream = [of_h, layout.invert(product)]
    # The multipliers' gradient is Hermitian already.
    of_multipliers = found[1].unflatten(2, layout.modes).movedim(2, -1)
    moved = found[0].transpose(0, 1), of_multipliers, found[2].transpose(0, 1), *found[3:]
    return [layout.last(upstream[0] + upstream[1]), *(tensor.contiguous() for tensor in moved)]


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b for an optimiser's small matrices, without autograd.

    On a CPU this takes the contraction's kernel, which on some processors is several times as fast
    as torch's BLAS. It reads float32 operands of two to four axes, and transposed views in place.
    """
    if min(a.ndim, b.ndim) < 2 or not crossover.matmul_faster(a, b):
        return a @ b
    if not all(t.is_cpu and t.dtype == torch.float32 and t.numel() and t.ndim <= 4 for t in (a, b)):
        return a @ b
    axes = max(a.ndim, b.ndim)
    a, b = (t.resolve_neg()[(None,) * (4 - t.ndim)] for t in (a, b))
    a, b = (t if t.mT.is_contiguous() else t.contiguous() for t in (a, b))
    c = a.new_empty(*map(max, a.shape[:2], b.shape[:2]), a.shape[2], b.shape[3])
    libraries.library(a.device).matmul((a, 0, 0, torch.get_num_threads()), a, b, c)
    return c.view(c.shape[-axes:])
