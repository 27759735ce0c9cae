"""The checks on a model's arguments: shapes, dtypes and devices, never values."""

from collections.abc import Sequence

import torch
from torch import Tensor


def check_tensor(name: str, tensor: object, device: torch.device) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the model is on {device}")
    if tensor.is_complex():
        raise TypeError(f"{name} is complex; split it into real and imaginary parts")
    return tensor


def check_input(name: str, tensor: Tensor | None, size: int | None, device: torch.device) -> None:
    if size is None:
        if tensor is not None:
            raise ValueError(f"this model has no {name} ({name}_dim=None), so pass None for it")
    elif (shape := check_tensor(name, tensor, device).shape)[-1:] != (size,):
        raise ValueError(f"{name} must have shape (..., {size}), got {tuple(shape)}")


def _broadcast(left: Sequence[int], right: Sequence[int], names: str) -> list[int]:
    if any(a != b and a != 1 and b != 1 for a, b in zip(left, right, strict=True)):
        raise ValueError(
            f"the leading axes of {names} do not broadcast: {tuple(left)} and {tuple(right)}"
        )
    return [b if a == 1 else a for a, b in zip(left, right, strict=True)]


def leading_shape(alpha: Tensor | None, u: Tensor | None, x: Tensor) -> list[int]:
    """The output's leading axes. Axes are never added silently: that can pair the wrong ones."""
    given = [tensor for tensor in (alpha, u) if tensor is not None]
    if given[0].ndim != given[-1].ndim:
        raise ValueError(
            f"alpha {tuple(given[0].shape)} and u {tuple(given[-1].shape)} must have the same "
            "number of axes. Use alpha[:, None] with u (A, I, q) for I inputs per task, or "
            "alpha[:, None] with u[None] for every task against every input"
        )
    shape = _broadcast(given[0].shape[:-1], given[-1].shape[:-1], "alpha and u")
    if x.ndim == 2:
        return shape
    if x.ndim != len(shape) + 2:
        raise ValueError(
            f"x must have shape (J, d) for shared points, or all {len(shape)} leading axes "
            f"{tuple(shape)} before (J, d), with 1 where points are shared; got {tuple(x.shape)}"
        )
    return _broadcast(shape, x.shape[:-2], "the samples and x")


def check_target(target: Tensor, shape: Sequence[int], device: torch.device) -> None:
    if check_tensor("target", target, device).shape != tuple(shape):
        raise ValueError(
            f"target must have the output's shape {tuple(shape)}, got {tuple(target.shape)}"
        )


def output_dtype(like: Tensor, *arguments: Tensor | None) -> torch.dtype:
    """float64 if any argument is, since float32 cannot hold every float64 output."""
    is_wide = any(each is not None and each.dtype == torch.float64 for each in arguments)
    return torch.float64 if is_wide else like.dtype


def check_computed(model: object, y: object, shape: tuple[int, int, int]) -> Tensor:
    """What `compute` returned, as (B, J, C)."""
    if isinstance(y, Tensor) and (full := y[..., None] if y.ndim == 2 else y).shape == shape:
        return full
    found = tuple(y.shape) if isinstance(y, Tensor) else type(y).__name__
    raise ValueError(
        f"{type(model).__name__}.compute must return (samples, points, channels) = {shape}, "
        f"but returned {found}"
    )


def expand_mask(mask: Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
    """`mask` with the full shape (..., J)."""
    if check_tensor("mask", mask, device).dtype != torch.bool:
        raise TypeError(f"mask must be boolean, got {mask.dtype}")
    if (
        mask.ndim not in (1, len(shape))
        or mask.shape[-1] != shape[-1]
        or any(a != b and a != 1 for a, b in zip(mask.shape[:-1], shape, strict=False))
    ):
        raise ValueError(f"mask must have shape {tuple(shape)}, got {tuple(mask.shape)}")
    return mask.expand(shape)
