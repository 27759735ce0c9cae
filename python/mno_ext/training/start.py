"""What a run needs before its first step: scaled batches, and weights that can learn."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mno_ext.data import Dataset, Samples
from mno_ext.data.batches import Batches, BatchShape
from mno_ext.data.stream import StreamedBatches, needs_streaming
from mno_ext.data.subsets import bounded_part, inputs_only
from mno_ext.models import MLP, Affine, ModalMNO, OperatorModel, Surrogate
from mno_ext.models.datasets import warped_outputs
from mno_ext.models.exact.model import inside
from mno_ext.models.spectral import spectral_part
from mno_ext.models.wrapper import with_members
from mno_ext.training import defaults
from mno_ext.training.grids import frames_of
from mno_ext.training.modal.basis import input_subspace
from mno_ext.training.spectral import validation_samples
from mno_ext.training.structure import MAX_SUBSPACE_INPUTS, input_subspaces

# With a residual in the loss, harmonic j is damped by this power of j.
HARMONIC_DAMPING = 3


def _standardize(affine: Affine, values: Tensor) -> Tensor:
    """`Affine.standardize`, but in place: this pass is most of the set-up."""
    values = values.to(affine.table.device, torch.float64, copy=True)
    return affine.warped(values).sub_(affine.shift).div_(affine.scale)


def _batches(
    model: Surrogate, data: Dataset, samples: Tensor, shape: BatchShape, seed: int, y: Affine | None
) -> Batches:
    """`y` takes the place of the model's scaling of the targets."""
    scaling = model.scaling
    assert scaling is not None
    units = y or Affine(*scaling.y.table).to(scaling.y.table.device)  # `targets` has warped them

    def targets(chunk: Samples) -> Tensor | None:
        assert chunk.y is not None
        if y or model._is_output_affine():
            return chunk.y
        return warped_outputs(scaling, chunk, chunk.y).view(chunk.y.shape)

    def standardize(name: str, values: Tensor) -> Tensor:
        return _standardize(units if name == "y" else getattr(scaling, name), values)

    like, spectral = model._like(), spectral_part(model)
    frames, numbers = None if spectral is None else frames_of(data, spectral.grid.others), None
    if spectral is model and frames is not None and frames.shape[1] == spectral.grid.size:
        x = standardize("x", data.x[frames.flatten()]).to(like.dtype)
        numbers = spectral.grid.whole_frames(x[None], scaling.x)
    return Batches(
        data,
        samples,
        shape,
        standardize,
        seed=seed,
        device=like.device,
        dtype=like.dtype,
        targets=targets,
        frames=frames,
        frame_numbers=None if numbers is None else numbers[0],
    )


def training_batches(
    model: Surrogate, data: Dataset, samples: Tensor, shape: BatchShape, seed: int, y: Affine | None
) -> Batches | StreamedBatches:
    def stage(data: Dataset, samples: Tensor, seed: int) -> Batches:
        return _batches(model, data, samples, shape, seed, y)

    if needs_streaming(data, samples):
        return StreamedBatches(data, samples, shape, stage, seed)
    return stage(data, samples, seed)


def validation_batches(
    model: Surrogate, data: Dataset, samples: Tensor, shape: BatchShape, seed: int, y: Affine | None
) -> Batches:
    spectral = spectral_part(model)
    most = defaults.VALIDATION_SAMPLES if spectral is None else validation_samples(spectral)
    stride = math.ceil(len(samples) / most)
    return _batches(model, data, bounded_part(data, samples[::stride]), shape, seed, y)


def find_subspaces(
    model: Surrogate, data: Dataset, train: Tensor, unlabelled: Sequence[Dataset]
) -> dict[str, Tensor]:
    """`input_subspaces` of the model or its members, on the CPU, by the name of each weight."""
    found: dict[Tensor, Tensor] = {}
    for each in with_members(model):
        if isinstance(each, OperatorModel):
            found |= _subspaces(each, data, train, unlabelled)
        elif isinstance(each, ModalMNO):
            sources = [(data, train), *((extra, torch.arange(len(extra))) for extra in unlabelled)]
            found[each.weights()[0]] = input_subspace(each, sources)
    return {
        name: found[weight].cpu() for name, weight in model.named_parameters() if weight in found
    }


def _subspaces(
    model: OperatorModel, data: Dataset, train: Tensor, unlabelled: Sequence[Dataset]
) -> dict[Tensor, Tensor]:
    sources = [(data, train), *((extra, torch.arange(len(extra))) for extra in unlabelled)]
    rows: dict[str, Tensor | None] = {}
    for name, other in (("alpha", "u"), ("u", "alpha")):
        size, pieces = getattr(model, f"{name}_dim"), []
        for source, samples in sources if size and size <= MAX_SUBSPACE_INPUTS else ():
            view = inputs_only(source)
            if (getattr(model, f"{other}_dim") or 0) > MAX_SUBSPACE_INPUTS:
                setattr(view, other, None)
            for chunk in view.chunks(bounded_part(view, samples)):
                values = _standardize(getattr(model.scaling, name), chunk.columns(name))
                pieces.append(values.to(model._like()))
        rows[name] = torch.cat(pieces) if pieces else None
    return input_subspaces(model, rows["alpha"], rows["u"])


@torch.no_grad()
def start_inside_subspaces(subspaces: dict[Tensor, Tensor]) -> None:
    """Make each first layer blind to the directions in which no training input varies."""
    for weight, basis in subspaces.items():
        unit = basis / basis.norm(dim=0)
        weight.copy_(weight @ unit @ unit.T)


@torch.no_grad()
def damp_fast_features(outer: Surrogate) -> dict[str, Tensor]:
    """Shrink the trunk's weights on harmonic j, and return the subspace that shrinks their steps.

    A second derivative multiplies that harmonic by j^2. Undamped, a residual would see only the
    fastest ripples, and leave the smooth part of the error alone.
    """
    model = inside(outer)
    assert isinstance(model, OperatorModel)
    frequencies = model.frequencies
    weight = f"{'' if model is outer else 'members.0.'}trunk.layers.0.weight"
    if frequencies is None or type(model.trunk) is not MLP:
        return {}
    if model.periodicity is not None:
        frequencies = model.periodicity.harmonics(frequencies, frequencies.dtype)
    damping = (2 * frequencies.norm(dim=1)).clamp(min=1) ** -HARMONIC_DAMPING
    gains = torch.cat([damping.new_ones(model.x_dim), damping, damping])
    outer.get_parameter(weight).mul_(gains)
    return {weight: gains.diag().cpu()}


@torch.no_grad()
def start_inside_clip(model: OperatorModel, train: Batches | StreamedBatches) -> None:
    """Shrink the output towards the mean of y, since a clipped output has no gradient."""
    assert model.scaling is not None and model.clip is not None
    y = model.scaling.y
    # The clip leaves most samples as much room as it leaves one of typical amplitude.
    typical = None if (growth := getattr(y, "growth", None)) is None else growth[0].exp()
    room = (y.warped(torch.full_like(y.shift, model.clip), typical) - y.shift.abs()) / y.scale
    varies = y.high > y.low
    networks = (model.trunk, model.u_branch, model.alpha_branch)
    last_layers = [network.layers[-1] for network in networks if isinstance(network, MLP)]
    if not (varies.any() and last_layers):
        return
    alpha, u, x, _, _ = next(train.sweep()) if isinstance(train, Batches) else train.draw()
    model.eval()
    for _ in range(40):
        if model(alpha, u, x, standardized=True).abs().max() <= room[varies].min() / 2:
            break
        for parameter in last_layers[0].parameters():  # the output is linear in these
            parameter.mul_(0.5)
