"""A stack of spectral layers, sent to the kernels or to plain torch."""

import torch
from torch import Tensor

from . import choice, reference, stages
from .autograd import SpectralLayers


def _layers(backend: str, *tensors: Tensor) -> Tensor:
    if tensors[0].is_cpu and stages._use_kernels(backend, tensors, [], lambda: True):
        return SpectralLayers.apply(torch.is_grad_enabled(), *tensors)
    return reference.spectral_layers(*tensors)


def spectral_layers(
    h: Tensor, tasks: Tensor, multipliers: Tensor, shifts: Tensor, up: Tensor, down: Tensor
) -> Tensor:
    """The field h (B, *grid, C) after L residual layers.

    Args:
        tasks: (B, L, P), the weights of each sample's multiplier.
        multipliers: (L, P, *modes, 2, C), real and imaginary parts at the modes of `rfftn`.
        shifts: (B, L, 2 H).
        up: (L, 2 H, 2 C).
        down: (L, C, H).
    """
    stages._prepare_dynamo()
    return _layers(choice.chosen_backend(), h, tasks, multipliers, shifts, up, down)
