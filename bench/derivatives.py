"""`model.derivative` against forward mode through the trunk alone, in plain torch."""

import argparse
from collections.abc import Callable

import torch
from timing import compare, print_row
from torch import Tensor

import mno_ext as mno
from mno_ext.ops import reference


def by_jvp(model: mno.SeparableMNO, alpha: Tensor, u: Tensor, x: Tensor, order: int) -> Tensor:
    """Along the second axis. Each network runs once, and the trunk's last layer is folded in."""
    *hidden, last = model.trunk.layers
    per_task = (model.alpha_branch(alpha) @ model.theta.flatten(1)).view(-1, *model.theta.shape[1:])
    coefficients = model.u_branch(u) @ per_task @ last.weight
    direction = x.new_tensor([0, 1]).repeat(len(x), 1)

    def basis(points: Tensor) -> Tensor:
        rows = reference.fourier(points, model.frequencies)
        for layer in hidden:
            rows = torch.nn.functional.gelu(layer(rows))
        return rows

    def slope(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda points: torch.func.jvp(function, (points,), (direction,))[1]

    for _ in range(order):
        basis = slope(basis)
    return coefficients @ basis(x).T


def measure(functions: int, points: int, order: int, rounds: int) -> None:
    """Each task has 8 inputs, as in a batch of `fit`."""
    model = mno.SeparableMNO(16, 64, 2, (16, 64, 128), width=128, depth=3, fourier_features=4)
    alpha, u = torch.randn(functions // 8, 1, 16), torch.randn(functions // 8, 8, 64)
    x = torch.rand(points, 2)
    forms = {
        "jvp": lambda: by_jvp(model, alpha, u, x, order),
        "mno-ext": lambda: model.derivative(alpha, u, x, order=(0, order)),
    }
    theirs, ours = (form() for form in forms.values())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * theirs.abs().max().item())
    steps = {name: lambda f=form: f().square().mean().backward() for name, form in forms.items()}
    theirs, ours = compare(steps, rounds).values()
    print_row(functions, points, order, theirs, ours, f"{theirs.median / ours.median:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(f"A derivative, its mean square and the backward pass; {torch.get_num_threads()} threads")
    print_row("Functions", "Points", "Order", "jvp, ms", "mno-ext, ms", "Ratio", header=True)
    for functions, order in ((16, 2), (256, 1), (256, 2)):
        measure(functions, arguments.points, order, arguments.rounds)


if __name__ == "__main__":
    main()
