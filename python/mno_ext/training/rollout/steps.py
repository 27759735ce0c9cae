"""A new step for a rollout, and the recipe with which it is trained."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mno_ext.data import Dataset
from mno_ext.models import Surrogate
from mno_ext.models.rollout import Dense, Rollout
from mno_ext.models.rollout.model import step_points
from mno_ext.models.spectral import spectral_part
from mno_ext.training import defaults, spectral
from mno_ext.training.budget import Budget
from mno_ext.training.rollout.blueprint import Blueprint
from mno_ext.training.rollout.windows import Windows

PAIR_VALUES, MOST_PAIRS, FEWEST_PAIRS = 1 << 20, 8192, 16
RIDGE = 1e-5
LEAST_GAIN = 1e-3
STEP_SECONDS, AMPLE_SECONDS = 0.004, 50  # what a step is worth, and the time for a larger network


class Recipe(NamedTuple):
    batch: int  # single steps
    learning_rate: float
    weight_decay: float
    bases_every: int


def some_pairs(windows: Windows, most: int = MOST_PAIRS) -> tuple[Tensor, Tensor]:
    """The columns of some steps, and what the step should give for them."""
    count = max(FEWEST_PAIRS, min(most, PAIR_VALUES // len(windows.stepper.scales)))
    return windows.sample(count).pairs(windows.stepper)


def as_dataset(
    model: Rollout, rows: Tensor, changes: Tensor, on_grid: bool, tasks: int = 0
) -> Dataset:
    points = step_points(model.places, not on_grid)
    alpha = rows[:, :tasks] if tasks else None
    return Dataset(
        alpha=alpha, u=rows[:, tasks:], x=points, y=changes.unflatten(1, (len(points), -1))
    )


def new_step(
    blueprint: Blueprint,
    model: Rollout,
    windows: Windows,
    kind: str | Callable[..., Surrogate],
    given: dict[str, Any],
    budget: Budget,
    cores: int,
) -> Surrogate:
    """`kind` is a model's name, or makes a model from its four sizes."""
    rows, changes = some_pairs(windows, FEWEST_PAIRS if blueprint.on_grid else MOST_PAIRS)
    if kind == "auto" and not blueprint.on_grid:
        seconds = cores * budget.seconds if budget.seconds else STEP_SECONDS * (budget.steps or 0)
        width = 16 * min(
            8, 2 + changes.shape[1] // 6 + rows.shape[1] // 48 + (seconds > AMPLE_SECONDS)
        )
        step = Dense(
            None,
            rows.shape[1],
            1,
            channels=changes.shape[1],
            **{"width": width, "depth": 2 + (seconds > AMPLE_SECONDS / 4)} | given,
        )
        _start_linear(step, rows, changes)
        return step
    if blueprint.on_grid:
        pairs, layout = as_dataset(model, rows, changes, True), blueprint.grid_layout(model.history)
        return spectral.new_model(pairs, torch.arange(len(rows)), given | layout, budget, cores)
    tasks = sum(part.size for part, is_alpha in blueprint.fixed_parts if is_alpha)
    pairs = as_dataset(model, rows, changes, False, tasks)
    if isinstance(kind, str):
        return defaults.new_model(kind, pairs, torch.arange(len(rows)), given, affine=False)
    own = kind(pairs.alpha_dim, pairs.u_dim, 1, channels=pairs.channels, **given)
    sizes = pairs.alpha_dim, pairs.u_dim, pairs.channels
    if not isinstance(own, Surrogate) or (own.alpha_dim, own.u_dim, own.channels) != sizes:
        raise TypeError(
            "step must make a Surrogate with the alpha_dim, u_dim and channels that it is given"
        )
    return own


def _start_linear(step: Dense, rows: Tensor, changes: Tensor) -> None:
    """By least squares, so that the network only has to learn what is not linear."""
    rows, changes = nn.functional.pad(rows, (1, 0), value=1.0).double(), changes.double()
    gram = rows.T @ rows + RIDGE * len(rows) * torch.eye(rows.shape[1])
    step.linear.copy_(linear := torch.linalg.solve(gram, rows.T @ changes))
    step.gain.copy_((changes - rows @ linear).square().mean(0).sqrt().clamp(min=LEAST_GAIN))


def choose_recipe(model: Rollout, cores: int) -> Recipe:
    if (part := spectral_part(model)) is not None:
        points = step_points(model.places, False)
        one = Dataset(u=torch.zeros(1, 1), x=points)
        own = spectral.choose_recipe(part, one, torch.arange(1), cores)
        return Recipe(own.batch.tasks, own.learning_rate, own.weight_decay, own.bases_every)
    return Recipe(384, 0.01, 0.003, 20)
