"""The rank-one operators behind Theorem 3.8 and Lemma 3.10, and a stand-in for their functional.

The paper cites its hard functional and does not construct it. `StandInFunctional` is an
illustration of why such functionals are hard. It proves no lower bound.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ._ranges import one_of, positive
from .cubes import Cube
from .spaces import Functions, Operator

Functional = Callable[[Functions], Tensor]
"""Takes a batch of B functions to B numbers."""

MAX_LEVELS = 5  # the next level would hold 2^32 signs


class StandInFunctional:
    """An illustration: a C^1 functional that hides 2^d signs at a height polynomial in 1/d.

    Level k reads d = 2^k of the cube's coordinates. It splits their unit cube into 2^d cells, and
    puts in each a bump prod_j sin^2(2 pi y_j) of height `heights[k]`, with a random sign. Anything
    that approximates it to better than that height must know all the signs of that level.

    It is `lipschitz`-Lipschitz in the sup norm on all continuous functions, and at most `bound`.
    """

    def __init__(self, cube: Cube, *, lipschitz: float = 1.0, seed: int = 0) -> None:
        positive(lipschitz=lipschitz)
        self.cube, self.lipschitz = cube, lipschitz
        levels = min(MAX_LEVELS, (cube.terms + 1).bit_length() - 1)
        self.blocks = [slice(2**k - 1, 2 ** (k + 1) - 1) for k in range(levels)]
        generator = torch.Generator().manual_seed(seed)
        self.signs = [
            2 * torch.randint(2, (2**2**k,), generator=generator) - 1 for k in range(levels)
        ]
        # |e_j^*(f)| <= sqrt(2) c_r sup|f| by Cauchy-Schwarz, and sin^2(2 pi y) has slope 2 pi.
        slopes = 2 * math.pi * math.sqrt(2) / (cube.basis_height * cube.sides)
        self.heights = [lipschitz / (levels * slopes[block].sum().item()) for block in self.blocks]

    @property
    def bound(self) -> float:
        return sum(self.heights)

    def __call__(self, functions: Functions) -> Tensor:
        y = self.cube.coordinates(functions)
        total = y.new_zeros(len(y))
        for block, signs, height in zip(self.blocks, self.signs, self.heights, strict=True):
            half = (2 * y[:, block]).floor().long() % 2
            cell = (half << torch.arange(half.shape[1])).sum(dim=1)
            total += height * signs[cell] * torch.sin(2 * math.pi * y[:, block]).square().prod(1)
        return total


def rank_one_lift(
    F: Functional, phi: Callable[[Tensor], Tensor], *, factor: str = "alpha"
) -> Operator:
    """G[alpha][u](x) = F(alpha) phi(x), as in Theorem 3.8, or F(u) phi(x) with factor="u".

    phi takes points (J, d) to values (J,). Where phi is 1, G gives F back (Eq. 37).
    """
    one_of(("alpha", "u"), factor=factor)

    def G(alpha: Functions, u: Functions, x: Tensor) -> Tensor:
        return torch.outer(F(alpha if factor == "alpha" else u), phi(x))

    return G


def symmetric_lift(
    alpha_cube: Cube,
    u_cube: Cube,
    phi: Callable[[Tensor], Tensor],
    functional: Callable[[Cube], Functional] = StandInFunctional,
) -> Operator:
    """Lemma 3.10 and Cor. 3.14: the lift of `functional(cube)` on the cube with the smaller eta.

    With the default functional it is an illustration.
    """
    if alpha_cube.eta <= u_cube.eta:
        return rank_one_lift(functional(alpha_cube), phi, factor="alpha")
    return rank_one_lift(functional(u_cube), phi, factor="u")
