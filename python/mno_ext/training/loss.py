"""A user's loss, on outputs in physical units."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from mno_ext.data import Samples
from mno_ext.models import Affine, Surrogate

Loss = Callable[[Tensor, Tensor], Tensor]

# A loss gets float64 if a channel's mean is this many times its spread, or if its spread is so far
# from 1 that a few powers of it would leave the range of float32.
LARGE_OFFSET, EXTREME_SCALE = 1e3, 1e6


class RelativeLoss:
    """`loss` over its value for predicting the mean of y. Its batches hold y in `units`."""

    def __init__(self, loss: Loss, model: Surrogate) -> None:
        assert model.scaling is not None
        self.loss, self.model, self.y = loss, model, model.scaling.y
        shift, scale = self.y.shift, self.y.scale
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
        pair = [self.y.restore(standardized.expand(batch.y.shape)), self.units.restore(batch.y)]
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


@torch.no_grad()
def _mean(loss: Callable[[Samples], Tensor], batches: Iterable[Samples]) -> float:
    """Over the samples of all batches."""
    found = [(float(loss(batch)), len(batch.y)) for batch in batches if batch.y is not None]
    return sum(value * count for value, count in found) / sum(count for _, count in found)
