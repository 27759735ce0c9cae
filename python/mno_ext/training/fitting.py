"""`fit`: from a dataset to a trained model (Def. 2.6)."""

import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from mno_ext.analysis.prediction import check_compatible
from mno_ext.data import Dataset, split_data
from mno_ext.data.batches import Batches, BatchShape
from mno_ext.models import MLP, MODELS, ConvBranch, OperatorModel
from mno_ext.training import defaults
from mno_ext.training.constraints import Bounds, Constraints
from mno_ext.training.history import History
from mno_ext.training.loop import Budget, optimise
from mno_ext.training.scaling import fit_scaling
from mno_ext.training.soap import Soap
from mno_ext.training.structure import input_subspaces


def fit(
    data: Dataset,
    model: str | OperatorModel = "separable",
    *,
    seconds: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    learning_rate: float | None = None,
    bounds: Bounds | None = None,
    density: float | None = None,
    progress: bool = True,
    **architecture: Any,
) -> OperatorModel:
    """Train a model on `data`, and return it with the weights that did best on validation.

    Args:
        data: Samples in physical units. The model takes and returns the same units.
        model: "separable", "mno", "deeponet" or "mionet", or a model to train in place. One that
            already has a scaling keeps it.
        seconds: The time for the whole call; 60 if `steps` is not given either.
        steps: The number of steps. On the CPU, the same seed and threads give the same bits.
        seed: Decides the split, the first weights and the batches.
        device: Where the model and the data are kept; by default where the model is.
        learning_rate: The peak rate, in place of the default.
        bounds: A `theory.Bounds` that the model stays inside; an output bound holds on `data`.
        density: Prune theta gradually to this share, and return a new model that is stored sparse.
        progress: Whether to show the split and a progress bar on stderr.
        architecture: Arguments for a named model's class, such as `clip`, `width` or `ranks`.

    Raises:
        DivergenceError: If the loss blows up.
    """
    return fit_with_history(
        data,
        model,
        seconds=seconds,
        steps=steps,
        seed=seed,
        device=device,
        learning_rate=learning_rate,
        bounds=bounds,
        density=density,
        progress=progress,
        **architecture,
    )[0]


def fit_with_history(
    data: Dataset,
    model: str | OperatorModel = "separable",
    *,
    seconds: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    learning_rate: float | None = None,
    bounds: Bounds | None = None,
    density: float | None = None,
    progress: bool = True,
    **architecture: Any,
) -> tuple[OperatorModel, History]:
    """Like `fit`, but also return the settings, the split and the loss curves."""
    budget = Budget(defaults.SECONDS if seconds is None and steps is None else seconds, steps)
    _check_arguments(data, model, architecture, seed, learning_rate, density)
    if device is None:
        device = "cpu" if isinstance(model, str) else next(model.parameters()).device
    device = torch.device(device)
    split = split_data(data, seed)
    size = defaults.choose_size(split.train, budget, device)

    # First weights, and dropout in a user's branch, draw from the global generators.
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        is_ours = isinstance(model, str)
        if isinstance(model, str):
            convolutions = bounds is None  # the paper's bounds are for feed-forward networks
            model = defaults.new_model(model, data, split.train, architecture, size, convolutions)
        recipe = defaults.choose_recipe(model, data, split.train, size)
        if learning_rate is not None:
            recipe = replace(recipe, learning_rate=learning_rate)
        constraints = Constraints(model, bounds, density)
        is_new = model.scaling is None
        if is_new:
            model.scaling = fit_scaling(data, split.train)
        model.to(device).zero_grad()

        train = _batches(model, data, split.train, recipe.batch, seed)
        stride = math.ceil(len(split.validation) / defaults.VALIDATION_SAMPLES)
        validation = _batches(
            model, data, split.validation[::stride], recipe.validation_batch, seed
        )
        subspaces = input_subspaces(model, train.alpha, train.u)
        if is_ours:
            _start_inside_subspaces(subspaces)
        if is_new and model.clip is not None:
            _start_inside_clip(model, train)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimiser = Soap(
            trained, subspaces=subspaces, betas=recipe.betas, weight_decay=recipe.weight_decay
        )

        if progress:
            print(f"Validating on {split.description}.", file=sys.stderr)
        bar_format = "Training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        bar = tqdm(total=1.0, bar_format=bar_format, mininterval=0.5, disable=not progress)
        with bar, _dropout(model, defaults.CONVOLUTION_DROPOUT):
            records = optimise(
                model,
                optimiser,
                train,
                validation,
                budget=budget,
                learning_rate=recipe.learning_rate,
                constraints=constraints,
                bar=bar,
            )

    if bounds is not None and bounds.output is not None:  # so far it held on each step's batch
        for chunk in data.chunks(data.counted_samples()):
            bounds.project(model, chunk.alpha, chunk.u, chunk.columns("x"))
    if density is not None:
        model = model.pruned(density)

    settings = {
        "model": type(model).__name__,
        "architecture": model.config,
        "parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
        "seconds": budget.seconds,
        "steps": budget.steps,
        "seed": seed,
        "device": str(device),
        "threads": torch.get_num_threads(),
        "batch": asdict(train.shape),
        "learning_rate": recipe.learning_rate,
        "weight_decay": recipe.weight_decay,
        "betas": recipe.betas,
        "bounds": None if bounds is None else repr(bounds),
        "density": density,
    }
    return model, History(settings, split, records)


def _check_arguments(
    data: Dataset,
    model: str | OperatorModel,
    architecture: dict[str, Any],
    seed: int,
    learning_rate: float | None,
    density: float | None,
) -> None:
    if not isinstance(data, Dataset):
        raise TypeError(f"data must be a Dataset, as from load_data; got {type(data).__name__}")
    if data.y is None:
        raise ValueError("array y is missing; training needs it")
    if not 0 <= seed < 1 << 63:
        raise ValueError(f"seed must be from 0 to 2**63 - 1, got {seed}")
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise ValueError(f"learning_rate must be positive and finite, got {learning_rate}")
    if density is not None and not 0 < density <= 1:
        raise ValueError(f"density must lie in (0, 1], got {density}")
    if not isinstance(model, OperatorModel):
        if model not in MODELS:
            raise ValueError(f"model must be one of {', '.join(MODELS)} or a model, got {model!r}")
    elif architecture:
        raise ValueError(f"{', '.join(architecture)}: give this to the model's class, not to fit")
    else:
        check_compatible(model, data)


def _batches(
    model: OperatorModel, data: Dataset, samples: Tensor, shape: BatchShape, seed: int
) -> Batches:
    like = next(model.parameters())

    def standardize(name: str, values: Tensor) -> Tensor:
        affine = getattr(model.scaling, name)  # applied in place: this pass is most of the set-up
        values = values.to(like.device, torch.float64, copy=True)
        return values.sub_(affine.shift).div_(affine.scale)

    return Batches(
        data, samples, shape, standardize, seed=seed, device=like.device, dtype=like.dtype
    )


@contextmanager
def _dropout(model: OperatorModel, share: float) -> Iterator[None]:
    """Dropout in the convolutional branches that have none, for the length of the block."""
    branches = [m for m in model.modules() if isinstance(m, ConvBranch) and not m.dropout]
    for branch in branches:
        branch.dropout = share
    try:
        yield
    finally:
        for branch in branches:
            branch.dropout = 0.0


@torch.no_grad()
def _start_inside_subspaces(subspaces: dict[Tensor, Tensor]) -> None:
    """Make each first layer blind to the directions in which no training input varies."""
    for weight, basis in subspaces.items():
        unit = basis / basis.norm(dim=0)
        weight.copy_(weight @ unit @ unit.T)


@torch.no_grad()
def _start_inside_clip(model: OperatorModel, train: Batches) -> None:
    """Shrink the output towards the mean of y, since a clipped output has no gradient."""
    assert model.scaling is not None and model.clip is not None
    y = model.scaling.y
    largest = torch.maximum(y.low.abs(), y.high.abs())
    room = (model.clip - y.shift.abs()) / y.scale
    varies = y.high > y.low
    if (y.shift.abs() > model.clip).any():
        raise ValueError(
            f"clip {model.clip:g} would cut off most of y, whose mean size is "
            f"{y.shift.abs().max():g}; it is a bound on |y| in physical units"
        )
    if (largest > model.clip + 0.01 * y.scale).any():
        message = f"|y| reaches {largest.max():g}, which a clip of {model.clip:g} cuts off"
        warnings.warn(message, stacklevel=4)
    networks = (model.trunk, model.u_branch, model.alpha_branch)
    last_layers = [network.layers[-1] for network in networks if isinstance(network, MLP)]
    if not (varies.any() and last_layers):
        return
    alpha, u, x, _, _ = next(train.sweep())
    model.eval()
    for _ in range(40):
        if model(alpha, u, x, standardized=True).abs().max() <= room[varies].min() / 2:
            break
        for parameter in last_layers[0].parameters():  # the output is linear in these
            parameter.mul_(0.5)
