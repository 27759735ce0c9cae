"""The losses other than the fused one: a user's, and one that weighs samples alike."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from mno_ext.data import Samples
from mno_ext.models import Affine, Surrogate
from mno_ext.models.spectral import spectral_part

Loss = Callable[[Tensor, Tensor], Tensor]

# A loss gets float64 if a channel's mean is this many times its spread, or if its spread is so far
# from 1 that a few powers of it would leave the range of float32.
LARGE_OFFSET, EXTREME_SCALE = 1e3, 1e6
# A sample counts as at least this large, relative to its amplitude.
LEAST_SIZE = 0.1
# In standardized units. With zero this far away, all samples have about the same size.
FAR_ZERO = 1e3
# A sample counts as having at least this share of the typical mean square.
LEAST_SHARE = 0.1


class RelativeLoss:
    """`loss` over its value for predicting the mean of y. Its batches hold y in `units`."""

    def __init__(self, loss: Loss, model: Surrogate) -> None:
        assert model.scaling is not None
        self.loss, self.model, self.y = loss, model, model.scaling.y
        self.scaling = model.scaling
        is_linear = (
            self.y.shift.new_tensor([k == "linear" for k in self.scaling.output_kinds()]) > 0
        )
        peak = self.y.low.abs().maximum(self.y.high.abs())
        shift, scale = self.y.shift * is_linear, self.y.scale.where(is_linear, peak)
        is_offset = shift.abs() > LARGE_OFFSET * scale
        is_wide = (is_offset | (scale > EXTREME_SCALE) | (scale < 1 / EXTREME_SCALE)).any()
        self.dtype = torch.float64 if is_wide else model._like().dtype
        # Standardizing would round zeros and small values away. A power of two keeps them.
        self.units = Affine(shift * is_offset, scale.log2().round().exp2(), self.y.low, self.y.high)
        self.training_unit = self.validation_unit = 1.0

    def calibrate(self, train: Iterable[Samples], validation: Iterable[Samples]) -> None:
        """Each kind of batch gets its own unit, since a loss may grow with the batch."""
        self.training_unit, self.validation_unit = self._unit(train), self._unit(validation)

    def __call__(self, batch: Samples) -> Tensor:
        loss = self._of_model(batch) / self.training_unit
        return loss.to(self.model._like().dtype)

    def on_validation(self, batches: Iterable[Samples]) -> float:
        return _mean(self._of_model, batches) / self.validation_unit

    def _unit(self, batches: Iterable[Samples]) -> float:
        unit = _mean(lambda batch: self._value(self.y.shift.new_zeros(()), batch), batches)
        if not 0 <= unit < math.inf:
            raise ValueError(
                f"the loss is {unit:.3g} for predicting the mean of y, but must be finite and not "
                "negative; note that both of its arguments are zero at masked points"
            )
        return unit or 1.0  # y is constant

    def _of_model(self, batch: Samples) -> Tensor:
        alpha, u, x, _, mask = batch
        return self._value(self.model(alpha, u, x, mask=mask, standardized=True), batch)

    def _value(self, standardized: Tensor, batch: Samples) -> Tensor:
        assert batch.y is not None
        amplitude = self.scaling.amplitude(batch.alpha, batch.u, standardized=True)
        if amplitude is not None and not self.model.channels:
            amplitude = amplitude[..., 0]
        standardized = standardized.expand(batch.y.shape)
        pair = [self.y.restore(standardized, amplitude), self.units.restore(batch.y)]
        if (mask := batch.mask) is not None:
            pair = [each.where(mask[..., None] if each.ndim > 3 else mask, 0) for each in pair]
        predicted, target = (each.flatten(0, 1).to(self.dtype) for each in pair)
        value = self.loss(predicted, target)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = (
                f"shape {tuple(value.shape)}" if torch.is_tensor(value) else type(value).__name__
            )
            raise ValueError(f"loss must return a tensor with one number, got {found}")
        if predicted.requires_grad and not value.requires_grad:
            raise ValueError("loss must be computed from its first argument, not detached")
        return value.reshape(())


class EvenLoss:
    """The mean squared error, but relative to each sample's own size in a channel that has an
    amplitude. That evens out what the amplitude does not foresee."""

    units = None  # its batches hold the standardized y

    def __init__(self, model: Surrogate) -> None:
        assert model.scaling is not None
        y, like = model.scaling.y, model._like()
        kinds = model.scaling.output_kinds()
        self.model, self.is_relative = model, like.new_tensor([k == "amplitude" for k in kinds]) > 0
        self.zero, self.least = (-y.shift / y.scale).to(like), (LEAST_SIZE / y.scale).to(like) ** 2
        self.has_relative = "amplitude" in kinds
        self.training_unit = 1.0

    def calibrate(self, train: Iterable[Samples], validation: Iterable[Samples]) -> None:
        """It has no units."""

    def __call__(self, batch: Samples) -> Tensor:
        return self._mean_square(*self._sums(batch))

    def on_validation(self, batches: Iterable[Samples]) -> float:
        return _mean(lambda batch: self._squares(*self._sums(batch)).mean(), batches)

    def _sums(self, batch: Samples) -> tuple[Tensor, Tensor, Tensor | int]:
        """Over each sample's points: the squared errors, the squared sizes, and their number.

        Here and below, each call of torch is a launch on a GPU, so they are kept few.
        """
        alpha, u, x, y, mask = batch
        assert y is not None
        found = self.model(alpha, u, x, mask=mask, standardized=True)  # it and y are 0 where masked
        found, y = (each if self.model.channels else each[..., None] for each in (found, y))
        errors = mse_loss(found, y, reduction="none").sum(-2)
        sizes = mse_loss(y, self.zero.expand_as(y), reduction="none")
        if mask is None:
            return errors, sizes.sum(-2), y.shape[-2]
        return errors, (sizes * mask[..., None]).sum(-2), mask.sum(-1, True, dtype=y.dtype)

    def _squares(self, errors: Tensor, sizes: Tensor, counts: Tensor | int) -> Tensor:
        """For each sample and channel."""
        counts = counts if isinstance(counts, int) else counts.clamp(min=1)
        if not self.has_relative:
            return errors / counts
        return errors / (sizes + self.least * counts).where(self.is_relative, counts)

    def _mean_square(self, errors: Tensor, sizes: Tensor, counts: Tensor | int) -> Tensor:
        squares = self._squares(errors, sizes, counts)
        if isinstance(counts, int):
            return squares.mean()
        return (squares.mean(-1, True) * counts).sum() / counts.sum().clamp(min=1)


class FieldLoss(EvenLoss):
    """Its steps lower the mean of the samples' relative errors, which are not squared. The few
    hardest samples then do not drown the others. The record still holds the squares."""

    def __init__(self, model: Surrogate) -> None:
        super().__init__(model)
        assert model.scaling is not None
        is_linear = self.zero.new_tensor([k != "log" for k in model.scaling.output_kinds()]) > 0
        self.zero = self.zero.clamp(-FAR_ZERO, FAR_ZERO).where(is_linear, FAR_ZERO)
        self.typical = 1 + self.zero.square()

    def terms(self, batch: Samples) -> tuple[Tensor, Tensor]:
        """The loss to minimise, and the one for the record."""
        errors, sizes, counts = self._sums(batch)
        least = LEAST_SHARE * (counts if isinstance(counts, int) else counts.clamp(min=1))
        squares = (errors / (sizes / self.typical + least)).mean(-1)
        with torch.no_grad():
            recorded = self._mean_square(errors, sizes, counts)
        return (squares + 1e-14).sqrt().mean(), recorded


def choose_loss(
    loss: Loss | None, model: Surrogate, is_alone: bool = False
) -> RelativeLoss | EvenLoss | None:
    """None for the fused mean squared error. A loss `is_alone` if no other term joins it."""
    assert model.scaling is not None
    if loss is not None:
        return RelativeLoss(loss, model)
    if is_alone and spectral_part(model) is not None:
        return FieldLoss(model)
    return EvenLoss(model) if "amplitude" in model.scaling.output_kinds() else None


@torch.no_grad()
def _mean(loss: Callable[[Samples], Tensor], batches: Iterable[Samples]) -> float:
    """Over the samples of all batches."""
    found = [(float(loss(batch)), len(batch.y)) for batch in batches if batch.y is not None]
    return sum(value * count for value, count in found) / sum(count for _, count in found)
