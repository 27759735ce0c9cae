"""Literal ReLU networks (Eq. 1): the clip, and the bumps that the construction is made of."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ._ranges import non_negative


class ReluNetwork(nn.Module):
    """Eq. 1, from given (weight, bias) pairs: affine `layers` with a ReLU between each two."""

    activation = "relu"

    def __init__(self, layers: Sequence[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for weight, bias in layers:
            layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")  # draws no numbers
            layer.weight = nn.Parameter(weight.detach().clone(), requires_grad=False)
            layer.bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
            self.layers.append(layer)

    def forward(self, z: Tensor) -> Tensor:
        """Inputs (..., d_1) to outputs (..., d_2), in the network's own dtype."""
        *hidden, last = self.layers
        z = torch.as_tensor(z, dtype=last.get_parameter("weight").dtype)
        for layer in hidden:
            z = layer(z).relu()
        return last(z)


class _Circuit:
    """Writes a network layer by layer.

    A signal is an affine function of the newest layer, held as a row: its weights, then its bias.
    """

    def __init__(self, inputs: int) -> None:
        self._layers: list[Tensor] = []
        self.inputs = self._start_layer(inputs)

    def _start_layer(self, width: int) -> Tensor:
        basis = torch.eye(width + 1, dtype=torch.float64)
        self.one = basis[-1:]
        return basis[:-1]

    def relu(self, *groups: Tensor) -> tuple[Tensor, ...]:
        """Add one hidden layer. Older signals expire, so pass on any that is still needed."""
        self._layers.append(torch.cat(groups))
        return self._start_layer(len(self._layers[-1])).split([len(group) for group in groups])

    def finish(self, outputs: Tensor) -> ReluNetwork:
        return ReluNetwork([(rows[:, :-1], rows[:, -1]) for rows in [*self._layers, outputs]])


def clip_network(a: float) -> ReluNetwork:
    """Clip_a of Section 2.4, as a - relu(2a - relu(f + a)): width 1 and six non-zeros."""
    non_negative(a=a)
    circuit = _Circuit(1)
    (above,) = circuit.relu(circuit.inputs + a * circuit.one)
    (below,) = circuit.relu(2 * a * circuit.one - above)
    return circuit.finish(a * circuit.one - below)


def multiply(a: Tensor, b: Tensor, levels: int) -> Tensor:
    """The network's product of a and b in [0, 1], in closed form.

    It is 2 [f((a+b)/2) - f(a/2) - f(b/2)], where f(x) = x - sum_{s<=levels} tent^s(x) / 4^s is
    the linear interpolant of x^2 on 2^levels cells. It errs by at most 4^-levels.
    """

    def excess(x: Tensor) -> Tensor:  # f(x) - x^2
        within_cell = (x * 2.0**levels).frac()
        return within_cell * (1 - within_cell) / 4.0**levels

    return a * b + 2 * (excess((a + b) / 2) - excess(a / 2) - excess(b / 2))


def product_bump_network(centre: Tensor, spacing: Tensor, levels: int) -> ReluNetwork:
    """prod_j psi(3 (z_j - centre_j) / spacing_j), multiplied from left to right by `multiply`.

    psi(a) is written relu(1 - relu(a-1) - relu(-a-1)), which is exactly zero far from the centre.
    """
    circuit = _Circuit(len(centre))
    a = 3 * (circuit.inputs - centre[:, None] * circuit.one) / spacing[:, None]
    right, left = circuit.relu(a - circuit.one, -a - circuit.one)
    (factors,) = circuit.relu(circuit.one - right - left)
    product, waiting = factors[:1], factors[1:]
    while len(waiting):
        factor, waiting = waiting[:1], waiting[1:]
        tents = torch.cat([product + factor, product, factor]) / 2
        product = torch.zeros_like(product)  # each partial sum is >= 0, so a ReLU carries it
        for level in range(1, levels + 1):
            whole, upper, product, waiting = circuit.relu(
                tents, tents - circuit.one / 2, product, waiting
            )
            tents = 2 * whole - 4 * upper
            product = product - 2 * (tents[0] - tents[1] - tents[2]) / 4.0**level
    return circuit.finish(product)


def simplex_bump_network(centre: Tensor, spacing: Tensor) -> ReluNetwork:
    """relu(1 - max_j relu(t_j) - max_j relu(-t_j)) with t = (z - centre) / spacing, exactly."""
    circuit = _Circuit(len(centre))
    t = (circuit.inputs - centre[:, None] * circuit.one) / spacing[:, None]
    right, left = circuit.relu(t, -t)
    while len(right) > 1:  # a round of max(a, b) = a + relu(b - a)
        pairs, kept = len(right) // 2, (len(right) + 1) // 2
        right, right_gain, left, left_gain = circuit.relu(
            right[:kept], right[kept:] - right[:pairs], left[:kept], left[kept:] - left[:pairs]
        )
        right = torch.cat([right[:pairs] + right_gain, right[pairs:]])
        left = torch.cat([left[:pairs] + left_gain, left[pairs:]])
    (hat,) = circuit.relu(circuit.one - right - left)
    return circuit.finish(hat)
