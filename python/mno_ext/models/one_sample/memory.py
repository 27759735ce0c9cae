"""Keeps what does not depend on alpha and u from one call of a model to the next.

A call that qualifies always takes this way, so its bits never depend on the calls before it.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops import choice
from .. import calls
from .watch import Watch, context, kernels, tensors_of

# What is kept takes about a kilobyte for each point of each of the latest sets of points.
MOST_POINTS, POINT_SETS = 1 << 13, 4
_requires_grad = operator.attrgetter("requires_grad")
_DTYPES = (torch.float32, torch.float64)


class Route(NamedTuple):
    """How one kind of model predicts, in physical units. It lasts until the model changes."""

    at: Callable[[Tensor, bool], Any]  # a native predictor, for points (1, J, d) and `freeze`
    unkept: list[Tensor]  # the model's tensors that it reads anew at each call, or never


# routes.py fills both. They hold exact types, since a subclass may compute anything.
ROUTES: dict[type, Callable[[Any], Route | None]] = {}
PARTS: set[type] = set()


class _Points(NamedTuple):
    signature: list[Any]  # the shapes and dtypes of the arguments, which passed the checks
    run: Callable[..., Tensor | None]  # None for arguments with other points


class _Kept(NamedTuple):
    owner: dict[str, Any]  # the model's attributes; a shallow copy of it has others
    watch: Watch
    route: Route
    points: list[_Points]


class Memory:
    """An attribute of the model, which is empty in a deep copy or a pickle."""

    kept: _Kept | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def freeze(model: nn.Module) -> None:
    """Promise that `model` will never change, so that more can be kept and nothing is compared."""
    vars(model)["_is_frozen"] = True


def predict(model: Any, alpha: Any, u: Any, x: Any) -> Tensor | None:
    """`model(alpha, u, x)`, or None unless that is one sample on a CPU, with no gradient."""
    if torch.compiler.is_compiling() or type(model) not in ROUTES:
        return None
    given = [u, x] if alpha is None else [alpha, x] if u is None else [alpha, u, x]
    signature: list[Any] = [alpha is None]
    size = 0
    for each in given:
        if not choice.is_ordinary(each) or (dtype := each.dtype) not in _DTYPES:
            return None
        signature += (shape := each.shape), dtype
        size += (count := each.numel())
    if size - count != (model.alpha_dim or 0) + (model.u_dim or 0) or len(shape) < 2:
        return None
    if not (0 < shape[-2] <= MOST_POINTS and count == shape[-2] * model.x_dim):
        return None
    if _is_observed(given) or (kept := _current(model, given)) is None:
        return None

    given = list(map(Tensor.contiguous, given))
    for points in kept.points:
        if points.signature == signature and (y := points.run(*given)) is not None:
            return y
    like = model._like()
    leading = model._check_call(alpha, u, x, like.device)
    shape = *leading, shape[-2], *([model.channels] if model.channels else [])
    output = like.new_empty(shape, dtype=calls.output_dtype(like, alpha, u, x))
    given[-1] = given[-1].detach().clone()
    with torch.no_grad():
        predictor = kept.route.at(given[-1].view(1, -1, model.x_dim), "_is_frozen" in vars(model))
    points = _Points(signature, kernels().Prediction(context(), predictor, given, output).run)
    kept.points[:] = [points, *kept.points[: POINT_SETS - 1]]
    return points.run(*given)


def _is_observed(given: list[Tensor]) -> bool:
    """Whether anything expects to see or to change the operations of this call."""
    every = nn.modules.module
    return bool(
        (choice.chosen_backend() != "auto" or choice.transform_active() or choice.mode_active())
        or (torch.overrides.has_torch_function(given) or torch.jit.is_tracing())
        or (torch.is_autocast_enabled("cpu"))
        or (every._global_forward_hooks or every._global_forward_pre_hooks)
    )


def _needs_gradient(tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(map(_requires_grad, tensors))


def _current(model: Any, given: list[Tensor]) -> _Kept | None:
    if _needs_gradient(given):
        return None
    attributes = vars(model)
    memory = attributes.get("_memory")
    kept = memory and memory.kept
    if kept and kept.owner is attributes and ("_is_frozen" in attributes or kept.watch.holds()):
        return None if _needs_gradient(kept.watch.tensors) else kept
    if kept:
        attributes["_memory"] = None
    if _needs_gradient(model.parameters()):
        return None
    modules = [module for _, module in model.named_modules(remove_duplicate=False)]
    if not all(_is_known(each, is_called=each is model) for each in modules):
        return None
    tensors = tensors_of(modules)
    if _needs_gradient(tensors) or not all(map(_is_readable, tensors)):
        return None
    with torch.no_grad():
        route = ROUTES[type(model)](model)
    if route is None:
        return None
    memory = attributes["_memory"] = Memory()
    memory.kept = _Kept(attributes, Watch(modules, route.unkept), route, [])
    return memory.kept


def _is_readable(tensor: Tensor) -> bool:
    is_plain = choice.is_ordinary(tensor) and tensor.layout == torch.strided
    return is_plain and tensor.is_contiguous() and tensor.itemsize in (4, 8)


def _is_known(module: nn.Module, is_called: bool) -> bool:
    """Whether it does what its class says. A route never calls it, so it would skip a hook."""
    kind = type(module)
    if kind not in ROUTES and kind not in PARTS:
        return False
    if not is_called and (module._forward_hooks or module._forward_pre_hooks):
        return False
    # A method may have been replaced, or a weight by a tensor that is not registered.
    own = [value for name, value in list(vars(module).items()) if name != "points"]
    return not any(callable(value) or isinstance(value, Tensor) for value in own)
