"""The feed-forward network of Def. 2.2, and a convolutional one for inputs on a grid."""

import math
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from ..ops.reference import ACTIVATIONS


class MLP(nn.Module):
    """`depth` activated layers of `width` units, then a linear one."""

    def __init__(self, inputs: int, outputs: int, width: int, depth: int, activation: str) -> None:
        super().__init__()
        self.activation = activation
        sizes = [inputs, *[width] * depth, outputs]
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(sizes))

    def forward(self, rows: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            rows = ACTIVATIONS[self.activation](layer(rows))
        return last(rows)


class ConvBranch(nn.Module):
    """Convolutions that halve `grid` until it is small, then `layers` as in an MLP."""

    # The channels after the first convolution, and after the others.
    CHANNELS = (16, 32)
    SMALL_AXIS = 4

    def __init__(
        self, grid: tuple[int, ...], outputs: int, width: int, depth: int, activation: str
    ) -> None:
        super().__init__()
        self.grid, self.activation = grid, activation
        kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(grid) - 1]
        channels, deep = self.CHANNELS
        self.convolutions = nn.ModuleList([kind(1, channels, 3, padding=1)])
        while max(grid) > self.SMALL_AXIS:
            strides: Any = tuple(2 if size > self.SMALL_AXIS else 1 for size in grid)
            self.convolutions.append(kind(channels, deep, 3, strides, padding=1))
            channels, grid = deep, tuple(-(-n // s) for n, s in zip(grid, strides, strict=True))
        sizes = [channels * math.prod(grid), *[width] * depth, outputs]
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(sizes))

    def forward(self, rows: Tensor) -> Tensor:
        activate = ACTIVATIONS[self.activation]
        fields = rows.reshape(-1, 1, *self.grid)
        for convolution in self.convolutions:
            fields = activate(convolution(fields))
        features = fields.flatten(1)
        *hidden, last = self.layers
        for layer in hidden:
            features = activate(layer(features))
        return last(features).unflatten(0, rows.shape[:-1])


def _hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def fusable_weights(network: nn.Module, activation: str) -> list[Tensor] | None:
    """[weight, bias, ...] if those tensors say all that `network` does, and otherwise None.

    The kernels never call the modules, so a hook or a replaced layer would be skipped.
    """
    if type(network) is not MLP or network.activation != activation or _hooked(network):
        return None
    weights: list[Tensor] = []
    for layer in network.layers:
        if type(layer) is not nn.Linear or _hooked(layer) or (bias := layer.bias) is None:
            return None
        weights += [layer.weight, bias]
    return weights if len(weights) > 2 else None
