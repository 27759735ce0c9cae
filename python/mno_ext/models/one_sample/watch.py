"""Tells whether a model is still exactly as it was."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ...ops import libraries

# The attributes of every module that have no bearing on what a call to it does.
_UNREAD = frozenset(vars(nn.Module())) - {
    *("_parameters", "_buffers", "_modules"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
}
CPU = torch.device("cpu")


def kernels() -> Any:
    """The module with the objects of csrc/cpu/one_sample_bindings.cpp. Give them detached tensors,
    which keep their memory alive whatever happens to the model's."""
    return libraries.library(CPU)


def context() -> tuple[Any, ...]:
    return torch.empty(0, dtype=torch.float32, device=CPU), 0, 0, torch.get_num_threads()


def tensors_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    held = (chain(each._parameters.values(), each._buffers.values()) for each in modules)
    return [tensor for tensor in chain.from_iterable(held) if tensor is not None]


class Watch:
    """Notices any change to the attributes of `modules`, and to the values of their tensors.

    A module that is used in two places must be listed twice, and so must its `unkept` tensors.
    It compares the bytes, since a write through `.data`, NumPy or a kernel leaves no other trace.
    The values of the tensors in `unkept` may change, because nothing is kept that depends on them.
    """

    def __init__(self, modules: list[nn.Module], unkept: Iterable[Tensor]) -> None:
        self._modules, self._types = modules, list(map(type, modules))
        self._containers: list[Any] = []
        self._contents: list[Any] = []
        seen: set[int] = set()
        for module in modules:
            self._add(vars(module), seen)
        # A tensor that is tied to a second place may be kept there.
        compared = Counter(map(id, tensors_of(modules))) - Counter(map(id, unkept))
        self.tensors = sorted(tensors_of(modules), key=lambda tensor: id(tensor) not in compared)
        count = sum(id(tensor) in compared for tensor in self.tensors)
        self._holds = kernels().Watch(context(), self.tensors, count).holds

    def _add(self, container: Any, seen: set[int]) -> None:
        seen.add(id(container))
        is_dict = isinstance(container, dict)
        items = list(dict.items(container) if is_dict else enumerate(container))
        self._containers.append(container)
        self._contents += chain.from_iterable(items) if is_dict else (item for _, item in items)
        self._contents.append(container)
        for key, value in items:
            if isinstance(value, dict | list) and key not in _UNREAD and id(value) not in seen:
                self._add(value, seen)

    def holds(self) -> bool:
        same = self._holds(self._containers, self._contents, self.tensors)
        return same and list(map(type, self._modules)) == self._types
