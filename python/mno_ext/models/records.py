"""What a model carries about its data and its errors, beside its weights.

A record is not in the state dict. Its tensors are float64 and stay on the CPU.
"""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor, nn


def fingerprint(model: nn.Module) -> str:
    """A digest of the state dict, the same on any device and after `.double()`."""
    digest = hashlib.sha256()
    for _, tensor in sorted(model.state_dict().items()):
        digest.update(tensor.detach().cpu().float().numpy().astype("<f4").tobytes())
    return digest.hexdigest()


def _check_shapes(record: object, **shapes: tuple[int | None, ...]) -> None:
    for name, shape in shapes.items():
        tensor = getattr(record, name)
        if (
            not isinstance(tensor, Tensor)
            or (tensor.dtype, tensor.ndim) != (torch.float64, len(shape))
            or any(want not in (None, got) for want, got in zip(shape, tensor.shape, strict=True))
        ):
            wanted = str(shape).replace("None", "any")
            raise ValueError(f"{name} of {type(record).__name__} must be float64 of shape {wanted}")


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

    def check(self, m: int | None, channels: int) -> None:
        _check_shapes(self, mean=(m,), remainder=(m,), low=(m,), high=(m,), error=(channels,))
        _check_shapes(self, basis=(None, m), offsets=(None, m))
        if m is None or not (self.length > 0 and len(self.basis) and len(self.offsets)):
            raise ValueError("TaskStatistics needs an alpha, a basis, offsets and a length")


@dataclass(frozen=True, eq=False)
class Seen:
    """Digests of the tasks that helped to choose the weights, or of the inputs with no alpha."""

    keys: Tensor  # (n,)

    def check(self, m: int | None, channels: int) -> None:
        _check_shapes(self, keys=(None,))


@dataclass(frozen=True, eq=False)
class Bands:
    """Conformal bands: the prediction plus or minus `half_width`, on the scale of learning."""

    half_width: Tensor  # (C,), of `scaling.y.warped`, which is physical on a linear scale
    coverage: float
    count: int  # of the tasks, or inputs, that calibrated them
    weights: str  # the fingerprint of the model that was calibrated

    def check(self, m: int | None, channels: int) -> None:
        _check_shapes(self, half_width=(channels,))
        if not 0 < self.coverage < 1 or (self.half_width < 0).any():
            raise ValueError("Bands need a coverage between 0 and 1, and no negative width")
