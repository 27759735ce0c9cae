"""The hierarchical sampling of Def. 2.5, and its swapped form of Remark 3.5."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..data import Dataset
from ._checks import positive, whole
from .box import Box
from .functions import Functions
from .problem import Distribution, Problem

MAX_SAMPLES = 10**6
MAX_VALUES = 10**9  # 4 GB in float32

# Pairs for one call of the operator: enough to hide Python's overhead, few enough that a
# solver's state stays in cache. Fewer are taken when each has very many points or sensors.
_BATCH_PAIRS = 128
_BATCH_VALUES = 2**21

Draws = Tensor | Functions | None


@dataclass(frozen=True)
class _Argument:
    """One of `alpha` and `u`: how it is drawn, and how it is recorded."""

    distribution: Distribution | None
    sensors: Tensor | None
    rng: np.random.Generator

    @property
    def width(self) -> int:
        if self.sensors is not None:
            return self.sensors.shape[:-1].numel()
        return 0 if self.distribution is None else self.distribution.dim

    @property
    def grid_shape(self) -> tuple[int, ...] | None:
        if self.sensors is None or self.sensors.ndim - 1 != self.sensors.shape[-1]:
            return None
        return tuple(self.sensors.shape[:-1])

    def draw(self, record: Tensor) -> Draws:
        """Draw once for each row of `record`, and fill it with what the sensors read."""
        if self.distribution is None:
            return None
        draws = self.distribution.draw(self.rng, len(record))
        if isinstance(draws, Functions):
            assert self.sensors is not None
            record.copy_(draws(self.sensors.flatten(0, -2)))
        else:
            record.copy_(draws)
        return draws


def sample(
    problem: Problem,
    *,
    n_alpha: int,
    n_u: int,
    n_x: int | Sequence[int] | None = None,
    points: Literal["random", "grid"] | None = None,
    noise: float = 0.0,
    seed: int = 0,
    swap: bool = False,
    out_of_distribution: bool = False,
    dtype: torch.dtype = torch.float32,
    progress: Callable[[int], object] | None = None,
) -> Dataset:
    """Draw `n_alpha` tasks, `n_u` fresh inputs for each, and `n_x` noisy outputs for each pair.

    `points="random"`, the default when `n_x` is a number, gives every pair its own uniform points.
    `points="grid"` shares the problem's grid, or a regular one with `n_x` points (a total, or a
    count per axis). `noise` is the standard deviation of Gaussian noise added to the outputs.

    With `swap=True`, `n_u` inputs are drawn first and `n_alpha` fresh tasks for each; every
    pair is then a task of its own, in the order drawn.

    `progress` is called with the number of pairs in each finished batch.
    """
    if not isinstance(problem, Problem):
        raise ValueError(f"problem must be a Problem, such as FAMILIES[name]; got {problem!r}")
    n_alpha, n_u = whole("n_alpha", n_alpha), whole("n_u", n_u)
    noise = positive("noise", noise, or_zero=True)
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float32 or torch.float64; got {dtype!r}")
    if out_of_distribution and problem.ood_alpha is None:
        raise ValueError("this problem has no out-of-distribution set: give it an ood_alpha")
    for name, distribution, count in (("alpha", problem.alpha, n_alpha), ("u", problem.u, n_u)):
        if distribution is None and count != 1:
            raise ValueError(f"this problem has no {name}, so n_{name} must be 1; got {count}")
    grid, n_points = _choose_points(problem, n_x, points)

    # One stream for each level, so that changing n_x or the noise leaves the functions alone. The
    # flag is in the key, or an out-of-distribution set would repeat its seed's training inputs.
    root = np.random.SeedSequence(whole("seed", seed, 0), spawn_key=(bool(out_of_distribution),))
    alpha_rng, u_rng, x_rng, noise_rng = map(np.random.default_rng, root.spawn(4))
    tasks = problem.ood_alpha if out_of_distribution else problem.alpha
    alpha = _Argument(tasks, problem.alpha_sensors, alpha_rng)
    u = _Argument(problem.u, problem.u_sensors, u_rng)

    pairs, dim = n_alpha * n_u, problem.domain.dim
    alpha_rows = pairs if swap else n_alpha
    stored = alpha_rows * alpha.width + pairs * u.width
    stored += n_points * dim * (pairs if grid is None else 1)
    _check_size(pairs, stored + pairs * n_points)
    batch = max(1, min(_BATCH_PAIRS, _BATCH_VALUES // (n_points + alpha.width + u.width)))

    outer, inner, n_outer, n_inner = (u, alpha, n_u, n_alpha) if swap else (alpha, u, n_alpha, n_u)
    outer_values = torch.empty(n_outer, outer.width, dtype=dtype)
    inner_values = torch.empty(pairs, inner.width, dtype=dtype)
    x = (
        torch.empty(pairs, n_points, dim, dtype=dtype)
        if grid is None
        else grid.to(dtype, copy=True)
    )
    y = torch.empty(0)
    for rows, first, second in _hierarchy(outer, inner, outer_values, inner_values, batch):
        count = rows.stop - rows.start
        if grid is None:
            x[rows] = problem.domain.draw(x_rng, count * n_points).view(count, n_points, dim)
        # Random points are solved for as stored, after rounding. The operator gets a copy.
        where = (x[rows] if grid is None else grid).to(torch.float64, copy=True)
        result = problem.operator(*((second, first) if swap else (first, second)), where)
        values = _as_output(result, count, n_points)
        if rows.start == 0:
            _check_size(pairs, stored + pairs * values[0].numel())
            y = torch.empty(pairs, *values.shape[1:], dtype=dtype)
        if values.shape[1:] != y.shape[1:]:
            raise ValueError(
                f"the operator returned {tuple(values.shape[1:])} per pair "
                f"after {tuple(y.shape[1:])} in an earlier batch"
            )
        if noise:
            values = values + noise * torch.from_numpy(noise_rng.standard_normal(values.shape))
        y[rows] = values
        _check_finite(y[rows], rows.start)
        if progress is not None:
            progress(count)

    alpha_values, u_values = outer_values, inner_values
    if swap:
        alpha_values, u_values = inner_values, outer_values.repeat_interleave(n_inner, 0)
    leading = (alpha_rows, pairs // alpha_rows)
    return Dataset(
        alpha=alpha_values if alpha.width else None,
        u=u_values.unflatten(0, leading) if u.width else None,
        x=x.unflatten(0, leading) if grid is None else x,
        y=y.unflatten(0, leading),
        alpha_shape=alpha.grid_shape,
        u_shape=u.grid_shape,
    )


def _hierarchy(
    outer: _Argument, inner: _Argument, outer_values: Tensor, inner_values: Tensor, batch: int
) -> Iterator[tuple[slice, Draws, Draws]]:
    """Yield up to `batch` pairs at a time: their rows, their outer and their inner draws."""
    n_inner = len(inner_values) // len(outer_values)
    start = 0
    for group in outer_values.split(max(1, batch // n_inner)):
        parents = outer.draw(group)
        for index in torch.arange(len(group)).repeat_interleave(n_inner).split(batch):
            rows = slice(start, start + len(index))
            yield rows, None if parents is None else parents[index], inner.draw(inner_values[rows])
            start = rows.stop


def _choose_points(
    problem: Problem, n_x: int | Sequence[int] | None, points: str | None
) -> tuple[Tensor | None, int]:
    """The shared points `(J, d)`, or None for random ones, and their number J."""
    if points not in (None, "random", "grid"):
        raise ValueError(f"points must be 'random' or 'grid'; got {points!r}")
    per_axis = isinstance(n_x, (tuple, list))
    if points == "random" or (points is None and n_x is not None and not per_axis):
        return None, whole("n_x, for random points,", n_x)
    if isinstance(n_x, (tuple, list)):
        grid = problem.domain.grid(*n_x)
    elif n_x is not None:
        grid = _square_grid(problem.domain, whole("n_x", n_x))
    elif problem.grid is not None:
        grid = problem.grid
    else:
        raise ValueError("this problem has no grid of its own: give n_x")
    return grid.flatten(0, -2), grid.shape[:-1].numel()


def _square_grid(domain: Box, total: int) -> Tensor:
    _check_size(1, total)
    side = round(math.pow(total, 1 / domain.dim))
    if side**domain.dim != total:
        raise ValueError(
            f"n_x={total} does not fill a grid with {domain.dim} equal sides: "
            f"use {side**domain.dim}, or give one count per axis"
        )
    return domain.grid(*[side] * domain.dim)


def _check_size(pairs: int, values: int) -> None:
    if pairs > MAX_SAMPLES:
        raise ValueError(
            f"{pairs:,} samples (tasks x inputs) are over the limit of {MAX_SAMPLES:,}; "
            "make several smaller sets with different seeds"
        )
    if values > MAX_VALUES:
        raise ValueError(
            f"the data would hold {values:,} numbers, over the limit of {MAX_VALUES:,}; "
            "ask for fewer tasks, inputs or points"
        )


def _as_output(result: object, count: int, n_points: int) -> Tensor:
    if not isinstance(result, (Tensor, np.ndarray)):
        raise ValueError(f"the operator must return a tensor or an array; got {type(result)}")
    values = result.detach().cpu() if isinstance(result, Tensor) else torch.tensor(result.copy())
    if values.ndim > 3 or values.shape[:2] != (count, n_points) or not values.numel():
        raise ValueError(
            f"the operator must return shape ({count}, {n_points}) or ({count}, {n_points}, C) "
            f"for {count} pairs and {n_points} points; got {tuple(values.shape)}"
        )
    if values.is_complex():
        raise ValueError("the operator returned complex values: make the parts two channels")
    return values


def _check_finite(values: Tensor, start: int) -> None:
    finite = values.flatten(1).isfinite().all(1)
    if not finite.all():
        pair = start + int(finite.int().argmin())
        raise ValueError(f"the operator's output for pair {pair} is not finite in {values.dtype}")
