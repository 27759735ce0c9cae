"""Conditions such as `T(x=0) = 300`, read from their text and evaluated in physical units."""

import ast
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...schema import Schema
from . import formulas
from .fields import Sensors, Spline, find_sensors
from .formulas import Columns, Formula

# From alpha (B, m), u (B, q), x (1 or B, J, d) and a raw output to the output.
Transform = Callable[[Any, Any, Tensor, Tensor], Tensor]

_FORM = re.compile(r"([^()=]+)(?:\(([^()=]+)=([^=]+)\)\s*)?=([^=]+?)(?:\swithin\s([^=]+))?")
_SLOPE = re.compile(r"[^(=]*['/]")
_INPUTS = ("alpha", "u", "x")
# A point is on a face if it misses it by no more than float32's rounding of its position, and than
# this share of the axis. The position itself in float32 may miss it by the next share, and any
# point by the last, as cos(pi / 2) misses 0.
_ROUNDING, _NEAR, _SINGLE, _DOUBLE = 2.0**-23, 1e-6, 1e-4, 1e-15


@dataclass
class Condition:
    text: str
    value: Formula
    tolerance: float | None  # by how much data may differ


@dataclass
class Face:
    """The points at which one coordinate has one value, with the condition of each channel."""

    axis: int
    position: float
    channels: dict[int, Condition] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.single = float(torch.tensor(self.position, dtype=torch.float32, device="cpu"))

    def project(self, x: Tensor) -> Tensor:
        return torch.where(
            torch.arange(x.shape[-1], device=x.device) == self.axis, self.position, x
        )

    def holds(self, x: Tensor, spans: Tensor | None) -> Tensor:
        """(..., J) booleans. `spans` (d,) are the lengths of the axes."""
        gap = (x[..., self.axis] - x.new_full((), self.position)).abs()
        is_near = gap <= _ROUNDING * abs(self.position)
        if spans is None:
            return is_near
        share = gap / spans[self.axis].clamp(min=1e-300)
        is_single = x[..., self.axis] == self.single
        return (is_near & (share <= _NEAR)) | (is_single & (share <= _SINGLE)) | (share <= _DOUBLE)


class Conditions(nn.Module):
    """All the conditions of a model. Every tensor is physical and float64, and y is (B, J, C)."""

    def __init__(
        self,
        texts: Sequence[str],
        function: Transform | None,
        schema: Schema,
        points: Tensor | None = None,
        periodic: Mapping[int, float] | None = None,
        sensors: Mapping[str, Sensors] | None = None,
    ) -> None:
        super().__init__()
        self.function, self.count = function, schema.size("y")
        self.faces: list[Face] = []
        self.transforms: dict[int, Condition] = {}
        self.sensors = dict(sensors or {})
        for text in texts:
            try:
                self._read(text, schema, points)
            except (ValueError, RecursionError, OverflowError) as error:
                raise ValueError(f"in the condition {text[:200]!r}: {error}") from None
        if function is not None and self.transforms:
            raise ValueError("give the transform as a function or as formulas, not as both")
        self.splines = nn.ModuleList(Spline(each, periodic or {}) for each in self.sensors.values())

    def _read(self, text: str, schema: Schema, points: Tensor | None) -> None:
        if len(text) > formulas.LONGEST or not (match := _FORM.fullmatch(text)):
            raise ValueError("write it like 'y(x=0) = 1', or as a transform like 'y = x * raw'")
        if _SLOPE.match(text):
            raise ValueError("only a value can be exact; give a derivative as a Physics residual")
        parts: list[Any] = [each and formulas.parse(each) for each in match.groups()]
        output, axis, position, value, tolerance = parts
        channels, target = formulas.find_columns(output, schema, "y"), self.transforms
        face = None
        if axis is not None:
            along = formulas.read(axis, schema, "x")
            if not isinstance(along, Columns):
                raise ValueError(f"{ast.unparse(axis)} is not a coordinate")
            place = along.start, _number(position, "the position of a face")
            face = next((f for f in self.faces if (f.axis, f.position) == place), None)
            if face is None:
                self.faces.append(face := Face(*place))
            target = face.channels
        formula = formulas.read(value, schema, _INPUTS, has_raw=face is None)
        if isinstance(formula, float) and not math.isfinite(formula):
            raise ValueError("its value is not finite")
        if face is None and not any(each.role == "raw" for each in formulas.names_in(formula)):
            raise ValueError("say where it holds, like y(x=0), or use raw in a transform")
        tolerance = tolerance and _number(tolerance, "a tolerance")
        if (tolerance or 0) < 0:
            raise ValueError("a tolerance cannot be negative")
        for index, channel in enumerate(outputs := range(channels.start, channels.stop)):
            if channel in target:
                raise ValueError(f"{target[channel].text!r} already sets that output there")
            own = formulas.for_channel(formula, index, len(outputs))
            target[channel] = Condition(text, own, tolerance)
            for each in formulas.names_in(own):
                if each.stop > each.start + 1 and each.text not in self.sensors:
                    normal = None if face is None else face.axis
                    self.sensors[each.text] = find_sensors(each, schema, points, normal)

    @property
    def has_transform(self) -> bool:
        return self.function is not None or bool(self.transforms)

    def _evaluate(
        self, condition: Condition, alpha: Any, u: Any, x: Tensor, raw: Tensor | None = None
    ) -> Tensor:
        """(B, J)"""

        def look_up(name: Columns) -> Any:
            if name.role in ("raw", "x"):
                return raw if name.role == "raw" else x[..., name.start]
            values = (alpha if name.role == "alpha" else u)[:, name.start : name.stop]
            if values.shape[1] == 1:
                return values
            return self.splines[list(self.sensors).index(name.text)](values, x)

        rows = (u if alpha is None else alpha).shape[0]
        return formulas.evaluate(condition.value, look_up, x).expand(rows, x.shape[1])

    def _derivative(
        self, condition: Condition, alpha: Any, u: Any, x: Tensor, axes: list[int]
    ) -> Tensor:
        """(B, J), along each of `axes` in turn. Forward mode takes many times as long."""
        if not axes:
            return self._evaluate(condition, alpha, u, x)
        x = x.expand((u if alpha is None else alpha).shape[0], -1, -1)
        names = formulas.names_in(condition.value)
        if not any(each.role == "x" or each.stop > each.start + 1 for each in names):
            return torch.zeros_like(x[..., 0])
        if torch.is_inference_mode_enabled():  # in which torch 2.10 gives a gradient of zero
            with torch.inference_mode(False):
                alpha, u = (each if each is None else each.clone() for each in (alpha, u))
                return self._derivative(condition, alpha, u, x.clone(), axes)
        gradient = torch.func.grad(
            lambda p: self._derivative(condition, alpha, u, p, axes[1:]).sum()
        )
        return gradient(x)[..., axes[0]]

    def values(
        self, face: Face, alpha: Any, u: Any, x: Tensor, orders: Sequence[int] = ()
    ) -> Tensor:
        """At the face's points that are nearest to x, or their derivative of these orders along it;
        zero in a channel that it leaves free."""
        x, axes = face.project(x), [axis for axis, order in enumerate(orders) for _ in range(order)]
        found = {c: self._derivative(each, alpha, u, x, axes) for c, each in face.channels.items()}
        zeros = torch.zeros_like(next(iter(found.values())))
        return torch.stack([found.get(channel, zeros) for channel in range(self.count)], -1)

    def transformed(self, alpha: Any, u: Any, x: Tensor, raw: Tensor, has_channels: bool) -> Tensor:
        if self.function is not None:
            given = raw if has_channels else raw[..., 0]
            y = self.function(alpha, u, x, given)
            if not isinstance(y, Tensor) or y.shape != given.shape:
                found = tuple(y.shape) if isinstance(y, Tensor) else type(y).__name__
                raise ValueError(
                    f"the transform must return the shape {tuple(given.shape)} of its last "
                    f"argument, got {found}; x has the shape {tuple(x.shape)}"
                )
            return y if has_channels else y[..., None]
        channels = list(raw.unbind(-1))
        for channel, each in self.transforms.items():
            channels[channel] = self._evaluate(each, alpha, u, x, channels[channel])
        return torch.stack(channels, -1) if self.transforms else raw

    def on_faces(
        self, alpha: Any, u: Any, x: Tensor, spans: Tensor | None, y: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Where a face sets the output, and `y` with those values."""
        is_set = torch.zeros_like(y, dtype=torch.bool)
        for face in self.faces:
            holds = face.holds(x, spans)
            never = torch.zeros_like(holds)
            here = torch.stack(
                [holds if c in face.channels else never for c in range(self.count)], -1
            )
            is_set, y = is_set | here, torch.where(here, self.values(face, alpha, u, x), y)
        return is_set, y


def _number(node: ast.expr, what: str) -> float:
    try:
        number = formulas.read(node, Schema(), ())
    except ValueError:
        number = math.nan
    if not (isinstance(number, float) and math.isfinite(number)):
        raise ValueError(f"{what} must be a number, got {ast.unparse(node)}")
    return number
