"""`model.derivative` against autograd through points repeated for every function."""

import argparse

import torch
from timing import compare, print_row
from torch import Tensor

import mno_ext as mno
from mno_ext.ops import reference


def by_autograd(model: mno.SeparableMNO, alpha: Tensor, u: Tensor, x: Tensor, order: int) -> Tensor:
    """The usual way in plain torch, with each branch run once and the last layer folded in."""
    *hidden, last = model.trunk.layers
    per_task = (model.alpha_branch(alpha) @ model.theta.flatten(1)).view(-1, *model.theta.shape[1:])
    coefficients = model.u_branch(u)[:, None] @ per_task @ last.weight
    points = x.repeat(len(u), 1, 1).requires_grad_()
    rows = reference.fourier(points, model.frequencies)
    for layer in hidden:
        rows = torch.nn.functional.gelu(layer(rows))
    found = (rows @ coefficients.mT)[..., 0]
    for _ in range(order):
        found = torch.autograd.grad(found.sum(), points, create_graph=True)[0][..., 1]
    return found


def measure(functions: int, points: int, order: int, rounds: int) -> None:
    model = mno.SeparableMNO(16, 64, 2, (16, 64, 128), width=128, depth=3, fourier_features=4)
    alpha, u, x = torch.randn(functions, 16), torch.randn(functions, 64), torch.rand(points, 2)
    forms = {
        "autograd": lambda: by_autograd(model, alpha, u, x, order),
        "mno-ext": lambda: model.derivative(alpha, u, x, order=(0, order)),
    }
    torch.testing.assert_close(*(form() for form in forms.values()), rtol=1e-3, atol=1e-4)
    steps = {name: lambda f=form: f().square().mean().backward() for name, form in forms.items()}
    theirs, ours = compare(steps, rounds).values()
    print_row(functions, points, order, theirs, ours, f"{theirs.median / ours.median:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(f"A derivative, its mean square and the backward pass; {torch.get_num_threads()} threads")
    print_row("Functions", "Points", "Order", "Autograd, ms", "mno-ext, ms", "Ratio", header=True)
    for functions, order in ((16, 2), (256, 1), (256, 2)):
        measure(functions, arguments.points, order, arguments.rounds)


if __name__ == "__main__":
    main()
