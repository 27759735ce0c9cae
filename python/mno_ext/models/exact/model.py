"""A model whose output meets its conditions exactly, whatever its member predicts."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from .. import calls, forward_mode
from ..records import fingerprint
from ..scaling import OutputScale
from ..surrogate import Surrogate
from ..wrapper import Wrapper
from .conditions import Conditions, Face, Transform
from .fields import Sensors

# From points (1 or B, J, d) and the orders of a derivative to its values (B, J, C).
Field = Callable[[Tensor, list[int]], Tensor]
# A transform sets the output where the member moves it by less than this share of its range.
_PINNED = 1e-7


class Exact(Wrapper):
    """Its one member's output, transformed and then corrected on the faces, in physical units.

    What the member misses on a face is added to the points along that axis, with a weight that is
    1 on the face and 0 on any parallel one. Doing so for one axis after another keeps the corners
    exact too. So the member is an ordinary model of y, and the correction is as small as its error.

    Args:
        conditions: like "y(x=0) = 1" for a face, or "y = (1 - x**2) * raw" for a transform.
        transform: `transform(alpha, u, x, raw)` gives the output, in place of such a formula.
        reach: for each face, the distance over which its weight fades. By default it does not.
        sensors: where the input functions in the conditions are given. By default they are found
            from the member's schema and points.
    """

    def __init__(
        self,
        members: Surrogate | Iterable[Surrogate],
        conditions: str | Sequence[str] = (),
        transform: Transform | None = None,
        reach: Sequence[float] | None = None,
        sensors: dict[str, Sensors] | None = None,
    ) -> None:
        super().__init__([members] if isinstance(members, Surrogate) else members)
        if len(self.members) != 1:
            raise ValueError(f"Exact takes one model, got {len(self.members)}")
        member = self.members[0]
        self.conditions = [conditions] if isinstance(conditions, str) else list(conditions)
        self.transform, self.clip = transform, member.clip
        self.schema = member.schema
        self.parsed = Conditions(
            self.conditions, transform, self.schema, member.points, member.periodic, sensors
        )
        self.sensors = self.parsed.sensors
        self.reach = None if reach is None else list(map(float, reach))
        if self.reach and (len(self.reach) != len(self.parsed.faces) or not min(self.reach) > 0):
            raise ValueError(f"reach needs {len(self.parsed.faces)} positive numbers, one a face")

    def take_records(self) -> None:
        """Take over what a member that was fitted to y knows, with its errors and its bands."""
        member = self.members[0]
        self._inherit([member])
        self.accuracy, self.seen, theirs = member.accuracy, member.seen, fingerprint(member)
        for name in ("statistics", "bands"):
            if (record := getattr(member, name)) is not None and record.weights == theirs:
                record = replace(record, weights=fingerprint(self))
            setattr(self, name, record)

    def compute(self, alpha: Tensor | None, u: Tensor | None, x: Tensor) -> Tensor:
        y = self.corrected(lambda points, _: self.uncorrected(alpha, u, points), alpha, u, x)
        scale = None if self.scaling is None else self.scaling.y
        signed = scale.signed(y) if isinstance(scale, OutputScale) and not self.training else y
        # The sum leaves the member's rounding on a face. This removes it, and keeps the slopes.
        is_set, values = self.parsed.on_faces(alpha, u, x.detach(), self._spans(), y)
        return torch.where(is_set, y - y.detach() + values.detach(), signed)

    def uncorrected(self, alpha: Tensor | None, u: Tensor | None, x: Tensor) -> Tensor:
        raw = torch.atleast_3d(self.members[0](alpha, u, x))
        return self.parsed.transformed(alpha, u, x, raw, bool(self.channels))

    def corrected(
        self, field: Field, alpha: Any, u: Any, x: Tensor, orders: list[int] | None = None
    ) -> Tensor:
        """`field` with its corrections, which are made on the scale on which y is learned."""
        scale = getattr(self.scaling, "y", None)
        if scale is None or scale.knee is None or not self.parsed.faces:
            scale = None
        amplitude = None if scale is None else self._amplitude(alpha, u, standardized=False)

        def scaled(y: Tensor) -> Tensor:
            return y if scale is None else scale.standardize(y, amplitude)

        def along(axes: list[int], x: Tensor, orders: list[int]) -> Tensor:
            if not axes:
                return scaled(field(x, orders))
            axis, *rest = axes
            faces = [face for face in self.parsed.faces if face.axis == axis]
            feet = [face.project(x[:, :1] if self.x_dim == 1 else x) for face in faces]
            sizes = [each.shape[1] for each in feet]
            level = [0 if each == axis else order for each, order in enumerate(orders)]
            if orders[axis]:
                y = along(rest, x, orders)
                found = list(along(rest, torch.cat(feet, 1), level).split(sizes, 1))
            else:
                y, *found = along(rest, torch.cat([x, *feet], 1), level).split(
                    [x.shape[1], *sizes], 1
                )
            for face, foot, there in zip(faces, feet, found, strict=True):
                missed = scaled(self.parsed.values(face, alpha, u, foot, level)) - there
                y = y + self._weights(face, x, orders[axis]) * missed
            return y

        axes = sorted({face.axis for face in self.parsed.faces})
        y = along(axes, x, orders or [0] * self.x_dim)
        return y if scale is None else scale.restore(y, amplitude)

    def _weights(self, face: Face, x: Tensor, order: int) -> Tensor:
        """(1 or B, J, C): Lagrange's polynomial times a bell, or a derivative of that."""
        faces, distance = self.parsed.faces, x[..., face.axis] - x.new_full((), face.position)
        fading = self.reach[faces.index(face)] ** -2 if self.reach else 0.0
        weights = []
        for channel in range(self.channels or 1):
            factor = Polynomial([float(channel in face.channels)])
            for other in faces:
                if other is not face and other.axis == face.axis and channel in other.channels:
                    factor = factor * Polynomial([1, 1 / (face.position - other.position)])
            for _ in range(order):
                factor = factor.deriv() + factor * Polynomial([0, -2 * fading])
            *lower, highest = factor.coef.tolist()
            weight = torch.full_like(distance, highest)
            for coefficient in reversed(lower):
                weight = weight * distance + coefficient
            weights.append(weight)
        if period := self._period(face):  # the bell repeats as the member does
            distance = period / math.pi * (math.pi / period * distance).sin()
        bell = (-fading * distance * distance).exp()[..., None] if fading else 1.0
        return torch.stack(weights, -1) * bell

    def _period(self, face: Face) -> float | None:
        return (self.members[0].periodic or {}).get(face.axis) if self.reach else None

    def derivative(
        self,
        alpha: Tensor | None,
        u: Tensor | None,
        x: Tensor,
        order: Sequence[int] | int,
        mask: Tensor | None = None,
    ) -> Tensor:
        """By the product rule from the member's derivatives, for a step with a residual."""
        orders, like = forward_mode.check_orders(order, self.x_dim), self._like()
        leading = self._check_call(alpha, u, x, like.device)
        is_plain = self._is_output_affine() and self.clip is None and not self.parsed.has_transform
        is_plain = is_plain and not any(map(self._period, self.parsed.faces))
        are_rows = all(each is None or list(each.shape[:-1]) == leading for each in (alpha, u))
        if not (is_plain and are_rows and len(leading) == 1 and mask is None and any(orders)):
            return super().derivative(alpha, u, x, order, mask)
        dtype = calls.output_dtype(like, alpha, u, x)
        alpha, u = (None if each is None else each.double() for each in (alpha, u))

        def field(points: Tensor, orders: list[int]) -> Tensor:
            return torch.atleast_3d(self.members[0].derivative(alpha, u, points, orders))

        y = self.corrected(field, alpha, u, (x if x.ndim == 3 else x[None]).double(), orders)
        return (y if self.channels else y[..., 0]).to(dtype)

    def _spans(self) -> Tensor | None:
        if self.scaling is None:
            return None
        return (self.scaling.x.high - self.scaling.x.low).expand(self.x_dim)

    @torch.no_grad()
    def is_known(self, alpha: Tensor | None, u: Tensor | None, x: Tensor) -> Tensor:
        """(B, J, C) booleans for physical rows: the outputs that the conditions alone decide."""
        device = self._like().device
        alpha, u = (None if t is None else t.to(device, torch.float64) for t in (alpha, u))
        x = (x if x.ndim == 3 else x[None]).to(device, torch.float64)
        count = next(len(each) for each in (alpha, u) if each is not None)
        zeros = x.new_zeros(count, x.shape[1], self.channels or 1)
        is_set = self.parsed.on_faces(alpha, u, x, self._spans(), zeros)[0]
        if not self.parsed.has_transform or self.scaling is None:
            return is_set
        raw, y = self.members[0].scaling.y, self.scaling.y
        low, high = (
            self.parsed.transformed(alpha, u, x, zeros + end, bool(self.channels))
            for end in (raw.low, raw.high)
        )
        return is_set | ((high - low).abs() <= _PINNED * (y.high - y.low))


def inside(model: Surrogate) -> Surrogate:
    """The member of an `Exact`, or any other model itself."""
    return model.members[0] if isinstance(model, Exact) else model
