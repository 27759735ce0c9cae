"""An input function between its sensors, for a condition such as y(t=0) = u."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ...schema import Schema, find_name
from ..scaling import Float64Buffers
from .formulas import Columns

# By axis of x, the positions of a grid's sensors. The values are in row-major order.
Sensors = dict[int, list[float]]
# Along one axis. The spline's table grows with the square of their number.
MOST_SENSORS = 4096


def find_sensors(
    field: Columns, schema: Schema, points: Tensor | None, face: int | None
) -> Sensors:
    """From the schema, or else the grid of the shared `points`, best without the axis `face`."""
    size, axes = field.stop - field.start, range(schema.size("x"))
    others = [axis for axis in axes if axis != face]
    if field.quantity is not None and field.quantity.sensors:
        lines = {name: at for name, at in field.quantity.sensors.items() if at.size > 1}
        sizes = [at.size for at in lines.values()]
        if math.prod(sizes) != size or any(at.size not in at.shape for at in lines.values()):
            raise ValueError(f"the sensors of {field.text} must form a grid")
        names = sorted(lines, key=lambda name: np.argmax(lines[name].shape))
        columns = schema.columns("x")
        if all(matches := [find_name(name, columns) for name in names]):
            others = [columns.index(str(name)) for name in matches]
        elif schema.is_named("x") or len(others) != len(names):
            raise ValueError(
                f"{field.text} has sensors along {', '.join(names)}, but the coordinates are "
                f"{', '.join(columns)}"
            )
        return {a: lines[name].ravel().tolist() for a, name in zip(others, names, strict=True)}
    if points is not None:  # each axis's values, in the order in which they first appear
        nodes = [list(dict.fromkeys(column.tolist())) for column in points.T]
        varied = [axis for axis in others if len(nodes[axis]) > 1]
        for count in range(len(varied), 0, -1):
            subsets = itertools.combinations(varied, count)
            fits = [each for each in subsets if math.prod(len(nodes[a]) for a in each) == size]
            if len(fits) == 1:
                return {axis: nodes[axis] for axis in fits[0]}
        if math.prod(map(len, nodes)) == size:
            return {axis: nodes[axis] for axis in axes if len(nodes[axis]) > 1}
    raise ValueError(
        f"the {size} values of {field.text} do not lie on the grid of x; give their sensors in "
        f"the schema, or name one value, like {field.role}[{field.start}]"
    )


class Spline(Float64Buffers):
    """The cubic spline through values on a grid, which a residual can differentiate twice."""

    def __init__(self, sensors: Mapping[int, Sequence[float]], periodic: Mapping[int, float]):
        from scipy.interpolate import CubicSpline

        super().__init__()
        self.axes, self.shape = list(sensors), [len(each) for each in sensors.values()]
        self.periods: dict[int, float] = {}
        if max(self.shape, default=0) > MOST_SENSORS:
            raise ValueError(
                f"an input in a condition may have {MOST_SENSORS:,} sensors along an axis, and "
                f"this one has {max(self.shape):,}; keep fewer of them"
            )
        for axis, positions in sensors.items():
            order = np.argsort(positions)
            nodes, values = np.array(positions, float)[order], np.eye(len(order))[order]
            if axis in periodic and nodes[-1] - nodes[0] < periodic[axis] * (1 - 1e-6):
                self.periods[axis] = periodic[axis]
                nodes, values = np.r_[nodes, nodes[0] + periodic[axis]], np.r_[values, values[:1]]
            ends = "periodic" if axis in self.periods else "not-a-knot"
            curvatures = CubicSpline(nodes, values, bc_type=ends)(nodes, 2)
            for name, array in (("nodes", nodes), ("table", np.r_[values, curvatures].T)):
                self.register_buffer(f"{name}{axis}", torch.tensor(array), persistent=False)

    def forward(self, values: Tensor, x: Tensor) -> Tensor:
        """(B, sensors) and (1 or B, J, d) give (B, J)."""
        terms = values.unflatten(1, self.shape)
        weights, places = torch.ones_like(x[..., :1]), torch.zeros_like(x[..., :1]).long()
        for axis in self.axes:
            nodes, at = self.get_buffer(f"nodes{axis}"), x[..., axis]
            terms = terms.movedim(1, -1) @ self.get_buffer(f"table{axis}")
            if period := self.periods.get(axis):
                at = at - period * ((at.detach() - nodes[0]) / period).floor()
            cell, count = (at[..., None] >= nodes[1:-1]).sum(-1), len(nodes)
            step = nodes[cell + 1] - nodes[cell]
            right = (at - nodes[cell]) / step
            shares = torch.stack([1 - right, right], -1)
            shares = torch.cat([shares, (shares**3 - shares) * (step * step / 6)[..., None]], -1)
            cells = torch.stack([cell, cell + 1, cell + count, cell + count + 1], -1)
            weights = (weights[..., None] * shares[..., None, :]).flatten(2)
            places = (2 * count * places[..., None] + cells[..., None, :]).flatten(2)
        found = terms.flatten(1).gather(1, places.flatten(1).expand(values.shape[0], -1))
        return (found.unflatten(1, (-1, weights.shape[2])) * weights).sum(2)
