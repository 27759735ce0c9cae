"""What the five PDE families share: the domain, the grids and the random functions."""

import numpy as np
import torch
from torch import Tensor

from ...schema import Quantity, Schema
from ..box import Box
from ..functions import FunctionDistribution, GaussianField, Rescaled, Sines
from ..problem import Distribution, Operator
from .family import Family

LENGTH = 2.0  # the period in x
DURATION = 2.0
CELLS = 128
INTERVALS = 63  # between the 64 output times

LINE = Box(0, LENGTH)
CENTRES = LINE.grid(CELLS, centres=True)
EDGES = LINE.grid(CELLS + 1)
TIMES = Box(0, DURATION).grid(INTERVALS + 1)

# How far parameters stray from their nominal values, in and out of distribution.
SPREAD, OOD_SPREAD = 0.1, 0.2
# A profile always spans [0, 1], so it has no range to widen: out of distribution it is rougher.
PROFILE_SCALE, OOD_PROFILE_SCALE = 1.0, 0.5


class _EqualEnds(FunctionDistribution):
    """A Gaussian process on [0, 2], less the straight line that makes its two ends equal."""

    dim = 1

    def __init__(self, length_scale: float) -> None:
        self.field = GaussianField(LINE, length_scale=length_scale)

    def parameters(self, rng: np.random.Generator, count: int) -> Tensor:
        functions = self.field.draw(rng, count)
        slope = functions(LINE.grid(2)).diff() / LENGTH
        return torch.cat([slope, functions.parameters], 1)

    def evaluate(self, parameters: Tensor, points: Tensor) -> Tensor:
        return self.field.evaluate(parameters[:, 1:], points) - parameters[:, :1] * points[..., 0]


class Profile(Rescaled):
    """A random coefficient with equal ends that spans `[0, high]` over `sensors`."""

    def __init__(self, sensors: Tensor, *, length_scale: float, high: float = 1.0) -> None:
        super().__init__(_EqualEnds(length_scale), on=sensors, high=high)

    def evaluate(self, parameters: Tensor, points: Tensor) -> Tensor:
        # The true minimum lies between two sensors, a little below zero; a diffusivity may not.
        return super().evaluate(parameters, points).clamp(min=0)


def _grids(cells: int) -> tuple[Tensor, Tensor]:
    centres = LINE.grid(cells, centres=True)
    return centres, torch.cartesian_prod(TIMES[:, 0], centres[:, 0]).view(len(TIMES), cells, 2)


def pde_family(
    operator: Operator,
    *,
    description: str,
    alpha: Distribution,
    ood_alpha: Distribution,
    alpha_sensors: Tensor | None = None,
    along: str = "x",
) -> Family:
    """A problem on `(t, x)` in [0, 2]^2 whose input is an initial condition of two sines.

    Parameters are called a1, a2 and so on. A coefficient is called a, and varies `along` t or x.
    """
    numbers = [f"a{number + 1}" for number in range(alpha.dim)]
    task = numbers if alpha_sensors is None else Quantity("a", axes=[along])
    return Family(
        operator=operator,
        description=description,
        domain=Box([0, 0], [DURATION, LENGTH]),
        grid=_grids(CELLS)[1],
        grids=_grids,
        alpha=alpha,
        ood_alpha=ood_alpha,
        alpha_sensors=alpha_sensors,
        u=Rescaled(Sines(terms=2, max_frequency=4, period=LENGTH), on=CENTRES),
        u_sensors=CENTRES,
        schema=Schema(alpha=task, u=Quantity("u", axes=["x"]), x=["t", "x"]),
    )
