"""The hierarchical sampling of Def. 2.5, and its swapped form of Remark 3.5."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..data import Dataset, write_arrays
from ..schema import Quantity
from ._numbers import positive, whole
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

    def describe(self, named: Sequence[Quantity]) -> Sequence[Quantity]:
        """Its quantities: a function at its sensors, or a box's separate numbers."""
        if self.sensors is None:
            return named or ([Quantity(shape=self.width, is_field=False)] if self.width else [])
        (quantity,) = named or [Quantity()]
        names = quantity.axes or [f"x[{axis}]" for axis in range(self.sensors.shape[-1])]
        sensors = dict(zip(names, self.sensors.movedim(-1, 0).numpy(), strict=True))
        return [replace(quantity, shape=self.sensors.shape[:-1], sensors=sensors, axes=())]

    def draw(self, count: int, dtype: torch.dtype) -> tuple[Draws, Tensor]:
        """The draws, and what the sensors read of them: (count, width)."""
        record = torch.empty(count, self.width, dtype=dtype)
        if self.distribution is None:
            return None, record
        draws = self.distribution.draw(self.rng, count)
        if isinstance(draws, Functions):
            assert self.sensors is not None
            return draws, record.copy_(draws(self.sensors.flatten(0, -2)))
        return draws, record.copy_(draws)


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
    sampler = _Sampler(problem, n_alpha, n_u, seed, out_of_distribution, n_x, points, swap, dtype)
    _check_size(sampler.pairs, sampler.values)
    arrays: dict[str, Tensor] = {}
    filled = dict.fromkeys(sampler.shapes, 0)
    for name, rows in sampler.blocks(noise, progress):
        if name not in arrays:
            _check_size(sampler.pairs, sampler.values)  # with y's channels, once they are known
            arrays[name] = torch.empty(sampler.shapes[name], dtype=dtype)
        arrays[name].view(-1)[filled[name] : filled[name] + rows.numel()] = rows.flatten()
        filled[name] += rows.numel()
    return Dataset(**arrays, **sampler.grids, schema=sampler.schema)


def write_samples(
    problem: Problem,
    path: str | os.PathLike[str],
    *,
    n_alpha: int,
    n_u: int,
    seed: int = 0,
    out_of_distribution: bool = False,
    overwrite: bool = False,
    progress: Callable[[int], object] | None = None,
) -> dict[str, tuple[int, ...]]:
    """Write what `sample` gives on the problem's grid, a batch at a time. Returns the shapes."""
    sampler = _Sampler(problem, n_alpha, n_u, seed, out_of_distribution)
    _check_size(sampler.pairs, 0)  # the writer limits the values
    declared = set()
    with write_arrays(path, overwrite) as writer:
        for name, grid in sampler.grids.items():
            writer.put(name, grid)
        writer.put("schema", sampler.schema.to_bytes())
        for name, rows in sampler.blocks(0.0, progress):
            if name not in declared:
                writer.declare(name, sampler.shapes[name], np.float32)
                declared.add(name)
            writer.append(name, rows)
    return sampler.shapes


class _Sampler:
    """A checked request. `shapes` are those of the grouped layout; y's follows the first batch."""

    def __init__(
        self,
        problem: Problem,
        n_alpha: int,
        n_u: int,
        seed: int,
        out_of_distribution: bool,
        n_x: int | Sequence[int] | None = None,
        points: str | None = None,
        swap: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        if not isinstance(problem, Problem):
            raise ValueError(f"problem must be a Problem, such as FAMILIES[name]; got {problem!r}")
        n_alpha, n_u = whole("n_alpha", n_alpha), whole("n_u", n_u)
        if dtype not in (torch.float32, torch.float64):
            raise ValueError(f"dtype must be torch.float32 or torch.float64; got {dtype!r}")
        if out_of_distribution and problem.ood_alpha is None:
            raise ValueError("this problem has no out-of-distribution set: give it an ood_alpha")
        for name, distribution, count in (("alpha", problem.alpha, n_alpha), ("u", problem.u, n_u)):
            if distribution is None and count != 1:
                raise ValueError(f"this problem has no {name}, so n_{name} must be 1; got {count}")
        self.problem, self.swap, self.dtype = problem, swap, dtype
        self.grid, self.n_points = _choose_points(problem, n_x, points)

        # One stream for each level, so that changing n_x or the noise leaves the functions alone.
        # The flag is in the key, or an out-of-distribution set would repeat its seed's inputs.
        key = (bool(out_of_distribution),)
        root = np.random.SeedSequence(whole("seed", seed, 0), spawn_key=key)
        alpha_rng, u_rng, self.x_rng, self.noise_rng = map(np.random.default_rng, root.spawn(4))
        tasks = problem.ood_alpha if out_of_distribution else problem.alpha
        alpha = _Argument(tasks, problem.alpha_sensors, alpha_rng)
        u = _Argument(problem.u, problem.u_sensors, u_rng)
        self.outer, self.inner = (u, alpha) if swap else (alpha, u)
        self.n_outer, self.n_inner = (n_u, n_alpha) if swap else (n_alpha, n_u)

        self.pairs = n_alpha * n_u
        leading = (self.pairs, 1) if swap else (n_alpha, n_u)
        shapes = {
            "alpha": (leading[0], alpha.width),
            "u": (*leading, u.width),
            "x": (*(leading if self.grid is None else ()), self.n_points, problem.domain.dim),
            "y": (*leading, self.n_points),
        }
        self.shapes = {name: shape for name, shape in shapes.items() if shape[-1]}
        grids = {"u_shape": u.grid_shape, "alpha_shape": alpha.grid_shape}
        self.grids = {name: grid for name, grid in grids.items() if grid}
        self.schema = problem.schema
        for role, argument in (("alpha", alpha), ("u", u)):
            self.schema = self.schema.having(role, argument.describe(problem.schema[role]))

    @property
    def values(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def blocks(
        self, noise: float, progress: Callable[[int], object] | None
    ) -> Iterator[tuple[str, Tensor]]:
        """An array's name and its next rows, with the sample axes flattened."""
        noise = positive("noise", noise, or_zero=True)
        problem, grid, n_points, start = self.problem, self.grid, self.n_points, 0
        if grid is not None:
            yield "x", grid.to(self.dtype)
        for count, arguments, records in self._hierarchy():
            yield from ((name, rows) for name, rows in records.items() if rows.numel())
            where = grid
            if where is None:  # random points are solved for as stored, after rounding
                where = problem.domain.draw(self.x_rng, count * n_points).to(self.dtype)
                yield "x", (where := where.view(count, n_points, -1))
            result = problem.operator(*arguments, where.to(torch.float64, copy=True))
            values = _as_output(result, count, n_points)
            if start == 0:
                self.shapes["y"] += tuple(values.shape[2:])
            if values.shape[1:] != self.shapes["y"][2:]:
                raise ValueError(
                    f"the operator returned {tuple(values.shape[1:])} per pair "
                    f"after {self.shapes['y'][2:]} in an earlier batch"
                )
            if noise:
                draws = self.noise_rng.standard_normal(values.shape)
                values = values + noise * torch.from_numpy(draws)
            _check_finite(values := values.to(self.dtype), start)
            yield "y", values
            start += count
            if progress is not None:
                progress(count)

    def _hierarchy(self) -> Iterator[tuple[int, tuple[Draws, Draws], dict[str, Tensor]]]:
        """A batch of pairs at a time: their number, (alpha, u), and the new rows of those two."""
        per_pair = self.n_points + self.outer.width + self.inner.width
        batch = max(1, min(_BATCH_PAIRS, _BATCH_VALUES // per_pair))
        step = max(1, batch // self.n_inner)
        for start in range(0, self.n_outer, step):
            parents, outer = self.outer.draw(min(step, self.n_outer - start), self.dtype)
            indices = torch.arange(len(outer)).repeat_interleave(self.n_inner).split(batch)
            for number, index in enumerate(indices):
                first = None if parents is None else parents[index]
                second, inner = self.inner.draw(len(index), self.dtype)
                if self.swap:
                    yield len(index), (second, first), {"alpha": inner, "u": outer[index]}
                else:
                    tasks = outer[:0] if number else outer
                    yield len(index), (first, second), {"alpha": tasks, "u": inner}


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
