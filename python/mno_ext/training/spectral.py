"""The size of a spectral model and its recipe, from the data and the budget."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.batches import BatchShape
from mno_ext.models import SpectralMNO, Surrogate
from mno_ext.training.budget import Budget
from mno_ext.training.defaults import Recipe
from mno_ext.training.grids import MAX_FIELDS, MIN_NODES, find_grid

# A batch has about this many nodes on one core, in at most so many frames.
BATCH_NODES, MOST_FRAMES = 4096, 32
STEP_SECONDS = 0.025  # what a step is worth, in a budget of steps
# Depth times width that suits a minute of one core and a batch of the usual size. It grows with
# this power of the budget. Thin and deep beats wide and shallow at equal cost.
UNITS, GROWTH = 192, 0.35
LEAST_DEPTH, MOST_DEPTH = 4, 32
# Widths fill whole vectors, and the widest fits the shared memory of any GPU.
LANES, MOST_WIDTH = 8, 32
# Validation computes about this many nodes, but no fewer samples than that.
VALIDATED_NODES, VALIDATED_SAMPLES = 1 << 15, 16
# Each mirror image that is kept costs a pass in every prediction, so it must gain this share.
TRIED_SYMMETRIES, KEPT_SYMMETRIES, SYMMETRY_GAIN = 7, 3, 0.015


def new_model(
    data: Dataset, train: Tensor, given: dict[str, Any], budget: Budget, cores: int
) -> SpectralMNO:
    """With the `given` arguments in place of the defaults."""
    layout = {} if "nodes" in given else find_grid(data, train, given.get("periodic"))
    if layout is None:
        raise ValueError(
            "the spectral model needs an input on the grid of the output: shared points x that "
            f"form a grid, and at most {MAX_FIELDS} fields in u or alpha that lie along one to "
            f"three of its axes, each with at least {MIN_NODES} points. Give u its shape or its "
            "sensors, or train another model"
        )
    sizes = data.alpha_dim, data.u_dim, data.x_dim
    arguments: dict[str, Any] = {"channels": data.channels, **layout}
    arguments |= {name: value for name, value in given.items() if name not in layout}
    outline = SpectralMNO(*sizes, **{**arguments, "depth": 1})
    return SpectralMNO(*sizes, **_size(outline, budget, cores) | arguments)


def _size(outline: SpectralMNO, budget: Budget, cores: int) -> dict[str, Any]:
    grid = outline.grid
    seconds = budget.seconds * cores if budget.seconds else STEP_SECONDS * (budget.steps or 0)
    units = UNITS * (seconds / 60 * min(1.0, BATCH_NODES / math.prod(grid.padded))) ** GROWTH
    # Channels must also carry the fields, and on a bounded grid the way to its ends.
    needed = 3 * max(len(outline.columns), outline.channels or 1)
    needed += LANES * (len(grid.periods) < len(grid.axes))
    width = min(MOST_WIDTH, LANES * math.ceil(max(needed, units / MOST_DEPTH) / LANES))
    depth = round(units / width * (LANES / width) ** 0.5)  # a layer's cost outgrows its width
    has_tasks = len(outline.scalars) or grid.frames > 1
    return {
        "width": width,
        "depth": min(MOST_DEPTH, max(LEAST_DEPTH, depth)),
        "ranks": (2 if has_tasks and len(grid.axes) == 1 else 1, 32),
    }


def choose_recipe(model: SpectralMNO, data: Dataset, train: Tensor, cores: int) -> Recipe:
    points, nodes = data.points // model.grid.frames, math.prod(model.grid.padded)
    frames = max(2, min(MOST_FRAMES, round(BATCH_NODES / nodes)))
    frames = cores * math.ceil(frames / cores**0.5)  # each thread takes whole frames
    return Recipe(
        BatchShape(frames, 1, points),
        BatchShape(max(1, VALIDATED_NODES // nodes // 4), 1, points),
        learning_rate=0.018 * (LANES / model.width) ** 0.15,
        weight_decay=0.01,
        bases_every=10,
        noise_decay=0.3,
    )


def find_symmetries(model: SpectralMNO, validation_loss: Callable[[], float]) -> None:
    """Average over the mirror images that lower the loss. A false symmetry raises it."""
    kept: list[tuple[int, ...]] = []
    best = validation_loss()
    for symmetry in model.grid.symmetries()[:TRIED_SYMMETRIES]:
        if len(kept) < KEPT_SYMMETRIES:
            model.set_symmetries([*kept, symmetry])
            if (loss := validation_loss()) < (1 - SYMMETRY_GAIN) * best:
                kept, best = [*kept, symmetry], loss
    model.set_symmetries(kept)


def validations_for_symmetries(model: SpectralMNO) -> int:
    """About how many validations `find_symmetries` costs."""
    return 1 + 2 * min(TRIED_SYMMETRIES, len(model.grid.symmetries()))


def stacked_parameters(model: Surrogate) -> list[Tensor]:
    """Those whose first axis counts layers. Each layer does better with bases of its own."""
    parts = [each for each in model.modules() if isinstance(each, SpectralMNO)]
    return [weights for each in parts for weights in (each.up, each.down)]


def validation_samples(model: SpectralMNO) -> int:
    return max(VALIDATED_SAMPLES, VALIDATED_NODES // model.grid.size)
