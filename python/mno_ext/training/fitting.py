"""`fit`: from a dataset to a trained model (Def. 2.6)."""

import math
import sys
import warnings
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from mno_ext.analysis.prediction import check_compatible
from mno_ext.data import Dataset, split_data
from mno_ext.data.batches import Batches, BatchShape
from mno_ext.models import MLP, MODELS, OperatorModel
from mno_ext.training import defaults
from mno_ext.training.history import History
from mno_ext.training.loop import Budget, optimise
from mno_ext.training.scaling import fit_scaling
from mno_ext.training.soap import Soap


def fit(
    data: Dataset,
    model: str | OperatorModel = "separable",
    *,
    seconds: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    learning_rate: float | None = None,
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
    progress: bool = True,
    **architecture: Any,
) -> tuple[OperatorModel, History]:
    """Like `fit`, but also return the settings, the split and the loss curves."""
    budget = Budget(defaults.SECONDS if seconds is None and steps is None else seconds, steps)
    _check_arguments(data, model, architecture, seed, learning_rate)
    if device is None:
        device = "cpu" if isinstance(model, str) else next(model.parameters()).device
    device = torch.device(device)
    split = split_data(data, seed)
    recipe = defaults.choose_recipe(data, split.train)
    if learning_rate is not None:
        recipe = replace(recipe, learning_rate=learning_rate)

    # First weights, and dropout in a user's branch, draw from the global generators.
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        if isinstance(model, str):
            model = defaults.new_model(model, data, split.train, architecture)
        is_new = model.scaling is None
        if is_new:
            model.scaling = fit_scaling(data, split.train)
        model.to(device).zero_grad()

        train = _batches(model, data, split.train, recipe.batch, seed)
        stride = math.ceil(len(split.validation) / defaults.VALIDATION_SAMPLES)
        validation = _batches(
            model, data, split.validation[::stride], recipe.validation_batch, seed
        )
        if is_new and model.clip is not None:
            _start_inside_clip(model, train)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimiser = Soap(trained, betas=recipe.betas, weight_decay=recipe.weight_decay)

        if progress:
            print(f"Validating on {split.description}.", file=sys.stderr)
        bar_format = "Training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        with tqdm(total=1.0, bar_format=bar_format, mininterval=0.5, disable=not progress) as bar:
            records = optimise(
                model,
                optimiser,
                train,
                validation,
                budget=budget,
                learning_rate=recipe.learning_rate,
                bar=bar,
            )

    settings = {
        "model": type(model).__name__,
        "architecture": model.config,
        "parameters": sum(parameter.numel() for parameter in trained),
        "seconds": budget.seconds,
        "steps": budget.steps,
        "seed": seed,
        "device": str(device),
        "threads": torch.get_num_threads(),
        "batch": asdict(train.shape),
        "learning_rate": recipe.learning_rate,
        "weight_decay": recipe.weight_decay,
        "betas": recipe.betas,
    }
    return model, History(settings, split, records)


def _check_arguments(
    data: Dataset,
    model: str | OperatorModel,
    architecture: dict[str, Any],
    seed: int,
    learning_rate: float | None,
) -> None:
    if not isinstance(data, Dataset):
        raise TypeError(f"data must be a Dataset, as from load_data; got {type(data).__name__}")
    if data.y is None:
        raise ValueError("array y is missing; training needs it")
    if not 0 <= seed < 1 << 63:
        raise ValueError(f"seed must be from 0 to 2**63 - 1, got {seed}")
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise ValueError(f"learning_rate must be positive and finite, got {learning_rate}")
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

    # Given float64, the model clips in float64: slower, but right on a huge offset or magnitude.
    dtype = like.dtype if _clip_survives(model, like.dtype) else torch.float64
    return Batches(data, samples, shape, standardize, seed=seed, device=like.device, dtype=dtype)


def _clip_survives(model: OperatorModel, dtype: torch.dtype) -> bool:
    """Whether the clip's bounds in standardized units can be computed in `dtype`."""
    if model.clip is None or model.scaling is None:
        return True
    shift, scale = model.scaling.y.shift, model.scaling.y.scale
    bounds = shift.new_tensor([[-model.clip], [model.clip]])
    rounded = (bounds.to(dtype) - shift.to(dtype)) / scale.to(dtype)
    return torch.allclose(rounded.double(), (bounds - shift) / scale, rtol=1e-4, atol=1e-4)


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
