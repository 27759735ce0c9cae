"""What every model is and carries, whatever its architecture; docs/extending.md explains it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..schema import ROLES, Schema
from . import calls, forward_mode, hyperparameters
from .configuration import read_config
from .one_sample import memory
from .one_sample.snapshot import Snapshot
from .precision import check_precision
from .records import Accuracy, Bands, Seen, TaskStatistics
from .scaling import Float64Buffers, OutputScale, Scaling
from .support.record import Support

# Every subclass that this process has defined, by module and qualified name. The latest counts.
CLASSES: dict[tuple[str, str], type["Surrogate"]] = {}
# The general `response` asks the model for about this many points at a time.
RESPONSE_POINTS = 1 << 14


class Surrogate(nn.Module):
    """A model of G[alpha][u](x). A subclass supplies `compute`.

    Args:
        alpha_dim, u_dim: the length m of a task and q of an input function, or None if absent.
        x_dim: the number d of coordinates of a point.
        channels: C, for outputs of shape (..., J, C).
        clip: the paper's bound a on the output, in physical units.
    """

    # Whether `compute` takes and returns physical units in float64, instead of standardized ones.
    physical_units: ClassVar[bool] = False

    scaling: Scaling | None
    statistics: TaskStatistics | None = None
    bands: Bands | None = None
    accuracy: Accuracy | None = None
    seen: Seen | None = None
    support: Support | None = None
    points: Tensor | None = None  # (J, d), physical, float64 and on the CPU: those of training
    periodic: dict[int, float] | None = None  # the period of each axis along which it repeats

    def __init__(
        self,
        alpha_dim: int | None,
        u_dim: int | None,
        x_dim: int,
        channels: int | None = None,
        clip: float | None = None,
    ) -> None:
        super().__init__()
        if alpha_dim is None and u_dim is None:
            raise ValueError("alpha_dim and u_dim cannot both be None")
        self.alpha_dim = hyperparameters.optional_count("alpha_dim", alpha_dim)
        self.u_dim = hyperparameters.optional_count("u_dim", u_dim)
        self.x_dim = hyperparameters.count("x_dim", x_dim)
        self.channels = hyperparameters.optional_count("channels", channels)
        self.clip = hyperparameters.clip(clip)
        self.scaling = None
        self.schema = Schema.unnamed(**self._sizes())

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not cls.__module__.startswith("torch."):  # tracing makes proxies of the same name
            CLASSES[cls.__module__, cls.__qualname__] = cls

    def compute(self, alpha: Tensor | None, u: Tensor | None, x: Tensor) -> Tensor:
        """The architecture: (B, m), (B, q) and (1 or B, J, d) give (B, J, C), or (B, J).

        All are in standardized units and in the model's dtype. An output may depend on its own
        sample and its own point only.
        """
        raise NotImplementedError(f"{type(self).__name__} must define compute(alpha, u, x)")

    @property
    def config(self) -> dict[str, Any]:
        """The constructor's arguments, read from the attributes of the same names."""
        return read_config(self, type(self))

    @property
    def schema(self) -> Schema:
        """What the columns of alpha, u, x and y mean."""
        return self._schema

    @schema.setter
    def schema(self, schema: Schema) -> None:
        for role in ROLES:
            if schema.size(role) != (size := self._sizes()[role] or 0):
                raise ValueError(
                    f"the schema gives {role} {schema.size(role)} columns, but the model has {size}"
                )
        self._schema = schema

    def forward(
        self,
        alpha: Tensor | None,
        u: Tensor | None,
        x: Tensor,
        target: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        standardized: bool = False,
    ) -> Tensor:
        """G[alpha][u](x), of shape (..., J) or (..., J, C); with `target`, the mean squared error.

        Args:
            alpha, u: (..., m) and (..., q), with equally many axes; the leading ones broadcast.
            x: (J, d) for shared points, or (..., J, d) with all the leading axes.
            target: shaped like the output.
            mask: boolean (..., J), the points that count. The output is zero at the others.
            standardized: take and return the units of `scaling` instead of physical ones.
        """
        if target is None and mask is None and not standardized:
            found = memory.predict(self, alpha, u, x)
            if found is not None:
                return found
        like = self._like()
        leading = self._check_call(alpha, u, x, like.device, standardized)
        count, points = math.prod(leading), x.shape[-2]
        shape = [*leading, points, *([self.channels] if self.channels else [])]
        if target is not None:
            calls.check_target(target, shape, like.device)
        dtype = calls.output_dtype(like, alpha, u, x, target)

        alpha, u = (
            None if rows is None else rows.expand(*leading, -1).reshape(count, rows.shape[-1])
            for rows in (alpha, u)
        )
        is_shared = all(size == 1 for size in x.shape[:-2])
        x = x if is_shared else x.expand(*leading, -1, -1)
        x = x.reshape(1 if is_shared else count, points, self.x_dim)
        if mask is not None:
            mask = calls.expand_mask(mask, [*leading, points], like.device)
            mask = mask.reshape(count, points, 1)
            padding = 0 if standardized or self.scaling is None else self.scaling.x.low
            x = torch.where(mask.any(0) if is_shared else mask, x, padding)  # it may be NaN

        y = self._computed(alpha, u, x, standardized).to(dtype)
        if target is not None:
            y = y - target.reshape(y.shape).to(dtype)
        if mask is not None:
            y = torch.where(mask, y, 0)
        if target is None:
            return y.reshape(shape)
        loss = y.square().mean()
        return loss if mask is None else loss * (mask.numel() / mask.sum().clamp(min=1).to(dtype))

    def at(self, x: Any) -> Callable[[Any, Any], Any]:
        """The function from alpha and u to the outputs at the points x (J, d), for use in loops.

        It holds its own copies of x and of the model, in evaluation mode, so later changes to
        either do not reach it. It takes tensors or arrays, and is differentiable in alpha and u.
        """
        return Snapshot(self, x)

    # General routes, which an architecture may replace by faster ones.

    def derivative(
        self,
        alpha: Tensor | None,
        u: Tensor | None,
        x: Tensor,
        order: Sequence[int] | int,
        mask: Tensor | None = None,
    ) -> Tensor:
        """A derivative in x of each sample, in physical units and shaped like the output.

        `order` counts the derivatives along each axis: with x = (t, x), (0, 2) is the second in x
        and (1, 1) is the mixed one. The result can be trained through, and is zero where the
        output is masked or clipped.
        """
        orders, like = forward_mode.check_orders(order, self.x_dim), self._like()
        self._check_call(alpha, u, x, like.device)
        if torch.is_inference_mode_enabled():  # in which torch 2.10 gives tangents of zero
            with torch.inference_mode(False), torch.no_grad():
                alpha, u, mask = (t if t is None else t.clone() for t in (alpha, u, mask))
                return Surrogate.derivative(self, alpha, u, x.clone(), order, mask)
        affine = None if self.scaling is None else self.scaling.x
        slopes, steps = forward_mode.differentiate(
            lambda points: self.forward(alpha, u, points, mask=mask), x, orders, affine
        )
        slopes = slopes / (steps if self.channels else steps[..., 0])
        return slopes.to(calls.output_dtype(like, alpha, u, x))

    def response(self, u: Tensor | None, x: Tensor) -> Callable[[Tensor], Tensor]:
        """The model as a function from tasks (S, m) to outputs (S, 1 or I, J, C), for inversion.

        u (I, q) and x (1 or I, J, d) are fixed. All are standardized and float64, as is the model.
        """
        rows = None if u is None else u[None]
        step = max(1, RESPONSE_POINTS // (len(x if u is None else u) * x.shape[1]))

        def outputs(alpha: Tensor) -> Tensor:
            pieces = alpha[:, None].split(step)
            y = torch.cat([self(piece, rows, x[None], standardized=True) for piece in pieces])
            return y if self.channels else y[..., None]

        return outputs

    def exportable(self) -> "Surrogate":
        """An equal model that torch.export can trace. It is called on a copy, and may change it."""
        _make_exportable(self)
        return self

    # Shared steps.

    def _sizes(self) -> dict[str, int | None]:
        return {"alpha": self.alpha_dim, "u": self.u_dim, "x": self.x_dim, "y": self.channels or 1}

    def _like(self) -> Tensor:
        """A tensor with the model's dtype and device."""
        for parameter in self.parameters():
            return parameter
        modules = sorted(self.modules(), key=lambda module: isinstance(module, Float64Buffers))
        buffers = (buffer for module in modules for buffer in module.buffers(recurse=False))
        return next(filter(torch.is_floating_point, buffers), torch.empty(0))

    def _is_output_affine(self) -> bool:
        return self.scaling is None or not isinstance(self.scaling.y, OutputScale)

    def _compute_dtype(self) -> torch.dtype:
        return torch.float64 if self.physical_units else self._like().dtype

    def _check_call(
        self,
        alpha: Tensor | None,
        u: Tensor | None,
        x: Tensor,
        device: torch.device,
        standardized: bool = False,
    ) -> list[int]:
        """The output's leading axes, if the arguments suit the model."""
        calls.check_input("alpha", alpha, self.alpha_dim, device)
        calls.check_input("u", u, self.u_dim, device)
        calls.check_input("x", x, self.x_dim, device)
        check_precision(None if standardized else self.scaling, self._schema, alpha=alpha, u=u, x=x)
        return calls.leading_shape(alpha, u, x)

    def _computed(
        self, alpha: Tensor | None, u: Tensor | None, x: Tensor, standardized: bool
    ) -> Tensor:
        """`compute` as (B, J, C), clipped, from and to the caller's units."""
        scaling = self.scaling if self.physical_units == standardized else None
        dtype = self._compute_dtype()
        amplitude = self._amplitude(alpha, u, standardized)

        def converted(name: str, values: Tensor | None) -> Any:
            if values is not None and (affine := getattr(scaling, name, None)) is not None:
                values = affine.restore(values) if standardized else affine.standardize(values)
            return None if values is None else values.to(dtype)

        y = self.compute(converted("alpha", alpha), converted("u", u), converted("x", x))
        rows = next(each for each in (alpha, u) if each is not None)
        y = calls.check_computed(self, y, (rows.shape[0], x.shape[1], self.channels or 1))
        return self._finished(y, amplitude, standardized)

    def _amplitude(
        self, alpha: Tensor | None, u: Tensor | None, standardized: bool
    ) -> Tensor | None:
        return None if self.scaling is None else self.scaling.amplitude(alpha, u, standardized)

    def _finished(self, y: Tensor, amplitude: Tensor | None, standardized: bool) -> Tensor:
        """From the units of `compute` to the caller's, and clipped."""
        if self.scaling is not None and self.physical_units == standardized:
            affine = self.scaling.y
            y = affine.standardize(y, amplitude) if standardized else affine.restore(y, amplitude)
            # Not in training, where a value that is cut to zero would never recover.
            if isinstance(affine, OutputScale) and not (standardized or self.training):
                y = affine.signed(y)
        if self.clip is None:
            return y
        if self.scaling is None or not standardized:
            return y.clamp(-self.clip, self.clip)
        if isinstance(self.scaling.y, OutputScale):
            return self.scaling.y.clipped(y, self.clip, amplitude)
        low, high = self.scaling.y.output_table(self.clip, standardized)[2:]
        return y.clamp(low, high)


def _make_exportable(module: nn.Module) -> None:
    for name, child in list(module._modules.items()):  # named_children() would skip repeats
        if isinstance(child, Surrogate):
            setattr(module, name, child.exportable())
        elif child is not None:
            _make_exportable(child)
