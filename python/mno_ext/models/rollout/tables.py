"""The fixed parts of a rollout, which `fit` measures. docs/model-file.md lists their entries."""

from typing import Any

import torch
from torch import Tensor

from ..scaling import Float64Buffers, _sinh, warp


class Tables(Float64Buffers):
    """Holds the entries that a subclass annotates, which are also its part of a model's config."""

    def __init__(self, **entries: Any) -> None:
        super().__init__()
        if entries.keys() != type(self).__annotations__.keys():
            raise ValueError(
                f"a {type(self).__name__} needs {', '.join(type(self).__annotations__)}"
            )
        for name, value in entries.items():
            if isinstance(value, Tensor):
                self.register_buffer(name, value, persistent=False)
            else:
                setattr(self, name, value)

    def entries(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in type(self).__annotations__}


class Code(Tables):
    """Physical columns as numbers near one: (warp(values) - shift) / scale, times a basis."""

    shift: Tensor
    scale: Tensor
    knee: Tensor | None
    basis: Tensor | None  # (columns, r), with orthogonal columns

    @property
    def size(self) -> int:
        return len(self.shift) if self.basis is None else self.basis.shape[1]

    def _scaled(self, values: Tensor) -> Tensor:
        return (warp(values, self.knee) - self.shift) / self.scale

    def _restored(self, codes: Tensor) -> Tensor:
        return codes if self.basis is None else codes @ (self.basis / self.basis.square().sum(0)).T

    def encode(self, values: Tensor) -> Tensor:
        return self._scaled(values) if self.basis is None else self._scaled(values) @ self.basis

    def decode(self, codes: Tensor) -> Tensor:
        values = self._restored(codes.double()) * self.scale + self.shift
        if self.knee is None:
            return values
        return torch.where(self.knee > 0, self.knee * _sinh(values.where(self.knee > 0, 0)), values)

    def remainder(self, values: Tensor) -> Tensor:
        """(...,): the root mean square of what the basis leaves out."""
        if self.basis is None:
            return values.new_zeros(values.shape[:-1])
        return (self._scaled(values) - self._restored(self.encode(values))).square().mean(-1).sqrt()


class Start(Tables):
    """The first state, as weighted sums of the inputs that hold for a whole record."""

    columns: Tensor  # (places x channels, K)
    weights: Tensor
    offset: Tensor
    kept: Tensor  # the inputs that the step reads

    def forward(self, fixed: Tensor) -> Tensor:
        return self.offset + (fixed[:, self.columns] * self.weights).sum(2)


class Timing(Tables):
    """State j is that at `origin + j interval`."""

    axis: int  # of x
    origin: float
    interval: float
    lead: int  # 1 if state 0 is no output, but only what the first step starts from
    samples: int  # of the signals in one step
    delay: int  # how many of those lie between the origin and the record's start
    held: list[int]  # the signals, as quantities of u, that keep each value until their next
    forecast: Tensor  # (signals, 3, samples): a step's from the differences before it


class Sizes(Tables):
    """What the step's columns are divided by, and its outputs multiplied by."""

    state: Tensor  # (3, D): the state, and its first and second differences
    signals: Tensor  # (3, F)
    gain: Tensor  # (D,)
    fading: Tensor  # booleans: the fixed inputs that only the first steps read


class Trained(Tables):
    """The steps that were trained on."""

    spans: list[
        list[Any]
    ]  # the start, stop, stride, role and title of some parts of a step's columns
    ends: Tensor  # (2, summaries): the least and the greatest that are supported
    rows: Tensor  # some steps' columns
    reach: float  # how far a state may be from the nearest of those
    remainder: float  # how much of an input the bases may leave out
    error: float  # of one step, relative to `Sizes.gain`
