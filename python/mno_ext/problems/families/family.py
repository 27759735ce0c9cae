"""A built-in problem, with the sizes of its benchmark and its grids at any resolution."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from .._numbers import whole
from ..problem import Problem

MAX_RESOLUTION = 4096


@dataclass(frozen=True, eq=False, kw_only=True)
class Family(Problem):
    """`grids(n)` gives the sensors of `u` and the output grid for n sensors along each axis.

    `train` and `test` are the benchmark's numbers of tasks and of inputs for each task.
    """

    grids: Callable[[int], tuple[Tensor, Tensor]]
    train: tuple[int, int] = (200, 50)
    test: tuple[int, int] = (80, 50)

    def at_resolution(self, resolution: int | None) -> "Family":
        """The same draws and solutions, recorded at `resolution` points along each axis of `u`."""
        if resolution is None:
            return self
        if whole("resolution", resolution, 2) > MAX_RESOLUTION:
            raise ValueError(f"resolution={resolution} is over the limit of {MAX_RESOLUTION:,}")
        sensors, grid = self.grids(int(resolution))
        return replace(self, u_sensors=sensors, grid=grid)

    def counts(self, tasks: int | None, inputs: int | None) -> tuple[int, int]:
        """`n_alpha` and `n_u` for a request, in which None stands for the training set's number.

        Without `alpha` there is only one task, which gets all the samples that were asked for.
        """
        default = self.train if self.alpha is not None or tasks is inputs is None else (1, 1)
        tasks = whole("tasks", default[0] if tasks is None else tasks)
        inputs = whole("inputs", default[1] if inputs is None else inputs)
        return (1, tasks * inputs) if self.alpha is None else (tasks, inputs)
