"""Errors of held-out predictions, and the shares of an average that make them least."""

import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.training.kernel.outputs import relative_error

SHARES = 11  # that are tried, evenly from 0 to 1
GAIN = 0.96  # an average must have less than this share of its better member's error


class Scores:
    """Judges predictions (n, J, C) for some samples, by each channel's mean relative error."""

    def __init__(self, data: Dataset, samples: Tensor) -> None:
        rows = data.take(samples)
        assert rows.y is not None
        self.y, self.names = torch.atleast_3d(rows.y).double(), data.schema.titles("y")
        self.mask = None if rows.mask is None else rows.mask[..., None]
        self.y = self.y if self.mask is None else self.y.where(self.mask, 0)

    def __call__(self, predicted: Tensor) -> Tensor:
        pairs = zip(predicted.unbind(2), self.y.unbind(2), strict=True)
        return torch.stack([relative_error(*pair).mean() for pair in pairs])

    def of_mean(self) -> Tensor:
        """The errors of predicting the same for every sample."""
        if self.mask is None:
            return self(self.y.median(0).values.expand_as(self.y))
        return self(self.y.where(self.mask, torch.nan).nanmedian(0).values.where(self.mask, 0))

    def best_shares(self, first: Tensor, second: Tensor) -> Tensor:
        """(C,): those of `second`. It gets none or all, unless an average is clearly better."""
        shares = torch.linspace(0, 1, SHARES, dtype=torch.float64)
        errors = torch.stack([self(first.lerp(second, share)) for share in shares])
        errors[1:-1] /= GAIN
        return shares[errors.argmin(0)]

    def text(self, predicted: Tensor) -> str:
        errors = self(predicted)
        if len(errors) == 1 or len(errors) > 4:
            return f"{100 * errors.mean():.3g}%" + " on average" * (len(errors) > 1)
        pairs = zip(errors.tolist(), self.names, strict=True)
        return ", ".join(f"{100 * error:.3g}% in {name}" for error, name in pairs)
