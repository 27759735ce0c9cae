"""The feed-forward network of Def. 2.2, with hidden layers that its outputs share."""

from itertools import pairwise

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
