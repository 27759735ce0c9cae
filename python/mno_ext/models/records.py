"""What a model carries about its data and its errors, beside its weights.

A record is not in the state dict. Its tensors stay on the CPU, and keep their dtype.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

# The number of columns of alpha, u, x and y.
Sizes = Mapping[str, int | None]
CUES = 11  # that `models.widths` finds


def fingerprint(model: nn.Module) -> str:
    """A digest of the state dict, the same on any device and after `.double()`."""
    digest = hashlib.sha256()
    for _, tensor in sorted(model.state_dict().items()):
        digest.update(tensor.detach().cpu().float().numpy().astype("<f4").tobytes())
    return digest.hexdigest()


def check_shapes(
    record: object, dtype: torch.dtype = torch.float64, /, **shapes: tuple[int | None, ...]
) -> None:
    for name, shape in shapes.items():
        tensor = getattr(record, name)
        if (
            not isinstance(tensor, Tensor)
            or (tensor.dtype, tensor.ndim) != (dtype, len(shape))
            or any(want not in (None, got) for want, got in zip(shape, tensor.shape, strict=True))
        ):
            wanted = f"{dtype} of shape {shape}".replace("None", "any").removeprefix("torch.")
            raise ValueError(f"{name} of {type(record).__name__} must be {wanted}")


@dataclass(frozen=True, eq=False)
class TaskStatistics:
    """The training tasks and the error on held-out ones, which inversion needs.

    `low` and `high` are physical, and `error` is that of `scaling.y.warped`, which is physical on
    a linear scale. The rest is in the units that the networks see.
    """

    mean: Tensor  # (m,)
    basis: Tensor  # (r, m); the tasks' covariance is basis.T @ basis
    remainder: Tensor  # (m,), the RMS of what held-out tasks have outside that basis
    low: Tensor  # (m,)
    high: Tensor  # (m,)
    error: Tensor  # (C,), the model's RMS error
    offsets: Tensor  # (T, m), the change of alpha that each held-out task's error looks like
    length: float  # the distance over which errors at two points are correlated
    new_tasks: bool  # False if the errors are those of training tasks on held-out inputs
    weights: str  # the fingerprint of the model whose errors these are

    def check(self, sizes: Sizes) -> None:
        m, channels = sizes["alpha"], sizes["y"]
        check_shapes(self, mean=(m,), remainder=(m,), low=(m,), high=(m,), error=(channels,))
        check_shapes(self, basis=(None, m), offsets=(None, m))
        if m is None or not (self.length > 0 and len(self.basis) and len(self.offsets)):
            raise ValueError("TaskStatistics needs an alpha, a basis, offsets and a length")


def _no_keys() -> Tensor:
    return torch.zeros(0, 3, dtype=torch.int32)


@dataclass(frozen=True, eq=False)
class Seen:
    """The tasks and samples that helped to choose the weights, by their `training.signatures`."""

    keys: Tensor = field(default_factory=lambda: torch.zeros(0).double())  # (n,), from version 1
    units: Tensor = field(default_factory=_no_keys)  # (n, 3): tasks, or inputs with no alpha
    pairs: Tensor = field(default_factory=_no_keys)  # (n, 3): samples, if they have alpha and u
    # The relative rounding of the units, and of the inputs of the pairs.
    precision: list[float] = field(default_factory=lambda: [0.0, 0.0])
    new_tasks: bool = True  # False if the model was only ever meant for these few tasks
    is_partial: bool = False  # whether there were too many to keep them all

    def check(self, sizes: Sizes) -> None:
        check_shapes(self, keys=(None,))
        check_shapes(self, torch.int32, units=(None, 3), pairs=(None, 3))
        if len(self.precision) != 2 or not min(self.precision) >= 0:
            raise ValueError("Seen needs two precisions, and none negative")


@dataclass(frozen=True, eq=False)
class Accuracy:
    """The losses, in scaled units, on the datasets that the model was fitted to and has kept."""

    least: float  # which adapting has to hold
    largest: float  # which bands have to cover
    # True after training with no solved runs. The losses are then no errors in y, but the mean
    # square of the residuals on held-out tasks, over that for a constant y.
    of_residual: bool | None = None

    def check(self, sizes: Sizes) -> None:
        if not 0 < self.least <= self.largest < float("inf"):
            raise ValueError("Accuracy needs two positive losses, the least one first")


@dataclass(frozen=True, eq=False)
class Widths:
    """How a band's width follows the input and the position; `models.widths` reads it."""

    inputs: Tensor  # (n, m + q) float32: standardized training samples
    points: Tensor  # (P, d), physical
    profile: Tensor  # (P, C): the logarithm of the usual error near each point
    mean: Tensor  # (S, C): the mean output at the first S points, standardized
    cues: Tensor  # (3, F, C): each cue's floor, the logarithm of its usual size, and its power
    scale: Tensor  # (C,): the half-width where every cue has its usual size

    def check(self, sizes: Sizes) -> None:
        channels, inputs = sizes["y"], (sizes["alpha"] or 0) + (sizes["u"] or 0)
        check_shapes(self, torch.float32, inputs=(None, inputs))
        check_shapes(self, points=(None, sizes["x"]), mean=(None, channels), scale=(channels,))
        check_shapes(self, profile=(len(self.points), channels), cues=(3, CUES, channels))
        if not (len(self.inputs) and 0 < len(self.mean) <= len(self.points)):
            raise ValueError("the widths of bands need training inputs and points")


@dataclass(frozen=True, eq=False)
class Bands:
    """The prediction plus or minus `half_width`, on the scale of learning.

    With `widths`, each prediction has a width of its own instead, for the same coverage.
    """

    half_width: Tensor  # (C,), of `scaling.y.warped`, which is physical on a linear scale
    coverage: float
    count: int  # of the tasks, or inputs, that calibrated them
    weights: str  # the fingerprint of the model that was calibrated
    widths: Widths | None = None

    def check(self, sizes: Sizes) -> None:
        if self.widths is not None:
            self.widths.check(sizes)
        check_shapes(self, half_width=(sizes["y"],))
        if not 0 < self.coverage < 1 or (self.half_width < 0).any():
            raise ValueError("Bands need a coverage between 0 and 1, and no negative width")
