"""The size of a spectral model and its recipe, from the data and the budget."""

from typing import Any

from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.batches import BatchShape
from mno_ext.models import SpectralMNO, Surrogate
from mno_ext.models.spectral.model import K
from mno_ext.training.budget import Budget
from mno_ext.training.defaults import Recipe
from mno_ext.training.grids import find_grid

# Validation computes about this many nodes, but no fewer samples than that.
VALIDATED_NODES, VALIDATED_SAMPLES = 1 << 15, 16


def new_model(
    data: Dataset, train: Tensor, given: dict[str, Any], budget: Budget, cores: int
) -> SpectralMNO:
    layout = find_grid(data, train, given.get("periodic"))
    if layout is None:
        raise ValueError("no grid")
    chosen = {"width": K("W", 24), "hidden": K("HID", K("W", 24)), "depth": K("L", 6), "ranks": (K("P", 3), K("R", 32)), "channels": data.channels}
    return SpectralMNO(data.alpha_dim, data.u_dim, data.x_dim, **chosen | layout | given)


def choose_recipe(
    model: SpectralMNO, data: Dataset, train: Tensor, budget: Budget, cores: int
) -> Recipe:
    points = data.points // model.grid.frames
    batch = BatchShape(K("B", 8), 1, points)
    return Recipe(batch, BatchShape(64, 1, points), K("LR", 0.02), K("WD", 0.01), (K("B1", 0.9), K("B2", 0.9)), K("BE", 10))


def stacked_parameters(model: Surrogate) -> list[Tensor]:
    """Those whose first axis counts layers. Each layer does better with the optimiser's own bases."""
    parts = [each for each in model.modules() if isinstance(each, SpectralMNO)]
    return [weights for each in parts for weights in (each.up, each.down)]


def validation_samples(model: SpectralMNO) -> int:
    return max(VALIDATED_SAMPLES, VALIDATED_NODES // model.grid.size)
