"""The feed-forward network of Def. 2.2, and a convolutional one for inputs on a grid."""

import math
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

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
    """Convolutions, with `grid` halved between them until it is small, then `layers` as in an MLP.

    Halving by averages generalises better than by strides. `dropout` acts on the features of the
    last convolution, in training mode; `fit` sets it while it runs. A row holds `fields` functions
    on the grid, one after another, which are the channels of the first convolution.
    """

    # The channels after the first convolution, the second, and the others.
    CHANNELS = (8, 16, 32)
    SMALL_AXIS = 4

    def __init__(
        self,
        grid: tuple[int, ...],
        outputs: int,
        width: int,
        depth: int,
        activation: str,
        fields: int = 1,
    ) -> None:
        super().__init__()
        self.grid, self.activation, self.dropout, self.fields = grid, activation, 0.0, fields
        kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(grid) - 1]
        self.windows: list[tuple[int, ...]] = []
        while max(grid) > self.SMALL_AXIS:
            self.windows.append(tuple(2 if size > self.SMALL_AXIS else 1 for size in grid))
            grid = tuple(-(-n // s) for n, s in zip(grid, self.windows[-1], strict=True))
        channels = [fields, *(self.CHANNELS[min(i, 2)] for i in range(len(self.windows) + 1))]
        self.convolutions = nn.ModuleList(kind(a, b, 3, padding=1) for a, b in pairwise(channels))
        sizes = [channels[-1] * math.prod(grid), *[width] * depth, outputs]
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(sizes))

    def forward(self, rows: Tensor) -> Tensor:
        activate = ACTIVATIONS[self.activation]
        pool: Any = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[len(self.grid) - 1]
        fields = rows.reshape(-1, self.fields, *self.grid).movedim(1, -1)
        fields = fields.reshape(-1).view(fields.shape).movedim(-1, 1)  # channels last is faster
        first, *others = self.convolutions
        fields = activate(first(fields))
        for convolution, window in zip(others, self.windows, strict=True):
            fields = activate(convolution(pool(fields, window, ceil_mode=True)))
        features = F.dropout(fields.flatten(1), self.dropout, self.training)
        *hidden, last = self.layers
        for layer in hidden:
            features = activate(layer(features))
        return last(features).unflatten(0, rows.shape[:-1])


def _hooked(module: nn.Module) -> bool:
    return bool(
        (module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)
        or (module._backward_hooks or module._backward_pre_hooks)
    )


def _all_hooked() -> bool:
    every = nn.modules.module
    return bool(
        (every._global_forward_hooks or every._global_forward_pre_hooks)
        or (every._global_backward_hooks or every._global_backward_pre_hooks)
    )


def fusable_weights(network: nn.Module, activation: str) -> list[Tensor] | None:
    """[weight, bias, ...] if those tensors say all that `network` does, and otherwise None.

    The kernels never call the modules, so a hook or a replaced layer would be skipped.
    """
    if type(network) is not MLP or network.activation != activation:
        return None
    if _hooked(network) or _all_hooked():
        return None
    weights: list[Tensor] = []
    for layer in network.layers:
        if type(layer) is not nn.Linear or _hooked(layer):
            return None
        for name in ("weight", "bias"):  # as attributes, they take ten times as long to find
            tensor = layer._parameters.get(name)
            if tensor is None and (tensor := getattr(layer, name)) is None:
                return None
            weights.append(tensor)
    return weights if len(weights) > 2 else None
