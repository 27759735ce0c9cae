"""Refuse a model that is too large to train, before the system kills the process for it."""

import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

Model = TypeVar("Model", bound=nn.Module)

# Measured: the weights, the best ones, the gradient, and the optimiser's state and work.
BYTES_PER_WEIGHT = 80
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_REMEDY = "lower its width or ranks, or if y has very many channels, give those as points"


def affordable(build: Callable[[], Model], device: torch.device) -> Model:
    """`build()`, which is stopped as soon as its weights are too many, before it fills them."""
    count, own = 0, threading.get_ident()

    def note(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        nonlocal count
        if parameter is not None and threading.get_ident() == own:
            count += parameter.numel()
            check_affordable(count, device, "the model")

    with nn.modules.module.register_module_parameter_registration_hook(note):
        try:
            return build()
        except RuntimeError as error:
            if "DefaultCPUAllocator" not in str(error):
                raise
            raise ValueError(f"the model does not fit into memory; {_REMEDY}") from None


def check_affordable(weights: int, device: torch.device, what: str) -> None:
    if (needed := BYTES_PER_WEIGHT * weights) > (memory := _memory(device)):
        raise ValueError(
            f"{what} has at least {weights:,} weights, and training them takes "
            f"{needed / 2**30:,.0f} GiB where there are {memory / 2**30:.0f}; {_REMEDY}"
        )


def _memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        limits.append(int(_CONTAINER_LIMIT.read_text()))
    return min(limits)
