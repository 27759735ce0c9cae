"""First derivatives from the kernels; every other kind from the reference.

No function here defines `jvp`: nested `jacfwd` through one that does returns zero without an
error. `stages.use_kernels` sends forward mode to the reference before it gets here.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import choice, native, reference

Gradients = tuple[Tensor | None, ...]
_ACTIVATIONS = list(reference.ACTIVATIONS)


class Settings(NamedTuple):
    activation: str
    precision: str
    clip: float = 0.0

    def codes(self) -> tuple[int, int]:
        return _ACTIVATIONS.index(self.activation), choice.PRECISIONS.index(self.precision)


def _must_stay_differentiable(gradient: Tensor) -> bool:
    return torch.is_grad_enabled() or choice.transform_active(gradient)


def _pull_back(
    function: Callable[..., Tensor], inputs: Sequence[Any], wanted: Sequence[bool], gradient: Tensor
) -> Gradients:
    """The wanted gradients of `function(*inputs)`, in a form that can be differentiated again."""

    def of_wanted(*varied: Tensor) -> Tensor:
        fresh = iter(varied)
        return function(*[next(fresh) if w else t for t, w in zip(inputs, wanted, strict=True)])

    primals = [t for t, w in zip(inputs, wanted, strict=True) if w]
    found = iter(torch.func.vjp(of_wanted, *primals)[1](gradient))
    return tuple(next(found) if w else None for w in wanted)


def _only(wanted: Sequence[bool], gradients: Sequence[Tensor | None]) -> Gradients:
    return tuple(g if w else None for g, w in zip(gradients, wanted, strict=True))


class SampleStage(torch.autograd.Function):
    """apply(settings, len(alpha_branch), plan, head, theta, *alpha_branch, *u_branch)"""

    @staticmethod
    def _arguments(split: int, tensors: Sequence[Any]) -> tuple[Any, ...]:
        plan, head, theta, *branches = tensors
        return branches[:split], branches[split:], head, theta, plan

    @staticmethod
    def forward(ctx: Any, settings: Settings, split: int, *tensors: Tensor) -> Tensor:
        call = (*SampleStage._arguments(split, tensors), *settings.codes())
        coefficients, *kept = native.run(native.samples, tensors, *call)
        ctx.settings, ctx.split = settings, split
        ctx.save_for_backward(*kept, *tensors)
        return coefficients

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:  # type: ignore[override]
        settings, split, wanted = ctx.settings, ctx.split, ctx.needs_input_grad[2:]
        saved = ctx.saved_tensors
        kept, tensors = saved[:3], saved[3:]
        if _must_stay_differentiable(gradient):

            def composed(*inputs: Tensor) -> Tensor:
                arguments = (*SampleStage._arguments(split, inputs), settings.activation)
                return reference.sample_stage(*arguments)

            return None, None, *_pull_back(composed, tensors, wanted, gradient)
        call = (*SampleStage._arguments(split, tensors), *settings.codes())
        call = [gradient, *kept], wanted[3], wanted[3 + split], *call
        found = native.run(native.samples_backward, (gradient, *saved), *call)
        return None, None, *_only(wanted, [None, *found])


class PointStage(torch.autograd.Function):
    """apply(settings, grad mode, frequencies, table, mask, target, x, coefficients, *layers)"""

    @staticmethod
    def _call(settings: Settings, tensors: Sequence[Any]) -> tuple[Any, ...]:
        frequencies, table, mask, _, x, coefficients, *layers = tensors
        activation, precision = settings.codes()
        options = activation, settings.clip, precision
        return x, coefficients, layers, frequencies, table, mask, *options

    @staticmethod
    def forward(ctx: Any, settings: Settings, grad_mode: bool, *tensors: Tensor) -> Tensor:
        call, target = PointStage._call(settings, tensors), tensors[3]
        if target is None:
            result, found = native.run(native.points, tensors, *call), []
        else:
            # The loss's gradients are found now, while each tile is still on the chip.
            wanted = [grad_mode and w for w in ctx.needs_input_grad[2:]]
            call = target, any(wanted), wanted[4], wanted[3], *call
            result, *found = native.run(native.points_loss, tensors, *call)
        ctx.settings, ctx.count = settings, len(tensors)
        ctx.save_for_backward(*tensors, *found)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:  # type: ignore[override]
        settings, wanted, saved = ctx.settings, ctx.needs_input_grad[2:], ctx.saved_tensors
        tensors, found = saved[: ctx.count], saved[ctx.count :]
        if _must_stay_differentiable(gradient):

            def composed(*inputs: Tensor) -> Tensor:
                frequencies, table, mask, target, x, coefficients, *layers = inputs
                return reference.point_stage(
                    *(x, coefficients, layers, frequencies, table, target, mask),
                    *(settings.activation, settings.clip),
                )

            return None, None, *_pull_back(composed, tensors, wanted, gradient)
        if found:
            # One launch, and not in place, so that retain_graph works.
            scaled = iter(torch._foreach_mul([g for g in found if g.numel()], gradient))
            found = [next(scaled) if g.numel() else None for g in found]
        else:
            call = gradient, wanted[4], *PointStage._call(settings, tensors)
            found = [None, *native.run(native.points_backward, (gradient, *tensors), *call)]
        return None, None, *_only(wanted, [None, None, None, *found])


class SpectralLayers(torch.autograd.Function):
    """apply(grad mode, precision, h, tasks, multipliers, shifts, up, down)

    The precision is None for a library that runs the whole stack in one call.
    """

    @staticmethod
    def forward(
        ctx: Any, grad_mode: bool, precision: int | None, h: Tensor, *weights: Tensor
    ) -> Tensor:
        keep = grad_mode and any(ctx.needs_input_grad)
        if precision is None:
            result, *kept = native.spectral(h, weights, keep)
        else:
            result, *kept = native.spectral_by_layer(h, weights, keep, precision)
        ctx.precision = precision
        ctx.save_for_backward(h, *weights, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:  # type: ignore[override]
        wanted, saved = ctx.needs_input_grad[2:], ctx.saved_tensors
        tensors, kept = saved[:6], saved[6:]
        if _must_stay_differentiable(gradient):
            return None, None, *_pull_back(reference.spectral_layers, tensors, wanted, gradient)
        if ctx.precision is None:
            found = native.spectral_backward(gradient, tensors[1:], *kept)
        else:
            found = native.spectral_by_layer_backward(gradient, tensors[1:], kept, ctx.precision)
        return None, None, *_only(wanted, found)
