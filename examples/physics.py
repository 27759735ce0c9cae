"""What an equation gains when labels are few: python examples/physics.py

The family is y_t = a0 y_xx - a1 y, periodic in x on [0, 2), from two waves of amplitudes u.
"""

import argparse

import torch
from torch import Tensor

import mno_ext as mno

K = torch.pi * torch.tensor([1.0, 2.0])


def draw(tasks: int, inputs: int, points: int) -> tuple[Tensor, Tensor, Tensor]:
    alpha = (1 + 3 * torch.rand(tasks, 2)) * torch.tensor([0.02, 0.4])
    return alpha, 2 * torch.rand(tasks, inputs, 2) - 1, torch.rand(points, 2) * torch.tensor([1, 2])


def solved(alpha: Tensor, u: Tensor, x: Tensor) -> mno.Dataset:
    rates = alpha[:, :1] * K**2 + alpha[:, 1:]
    y = u @ (torch.exp(-rates[:, None] * x[:, :1]) * torch.sin(K * x[:, 1:])).mT
    return mno.Dataset(alpha=alpha, u=u, x=x, y=y)


def equation(model: mno.SeparableMNO, alpha: Tensor, u: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The initial condition is a residual too: without it, y = 0 would do."""
    y_t = model.derivative(alpha, u, x, order=(1, 0))
    y_xx = model.derivative(alpha, u, x, order=(0, 2))
    at_start = model(alpha, u, x * x.new_tensor([0, 1])) - u @ torch.sin(K.to(x) * x[:, 1:]).T
    return y_t - alpha[:, :1] * y_xx + alpha[:, 1:] * model(alpha, u, x), at_start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    labelled, test = solved(*draw(10, 4, 40)), solved(*draw(40, 5, 300))
    alpha, u, x = draw(500, 1, 2000)  # no solver runs for these
    physics = mno.Physics(equation, mno.Dataset(alpha=alpha, u=u, x=x))
    small = {"ranks": (4, 4, 16), "width": 32, "depth": 2, "periodic": {1: 2.0}}
    for name, given in (("Labels alone", None), ("With the equation", physics)):
        model = mno.fit(labelled, steps=300, physics=given, device=device, progress=False, **small)
        error = (model.cpu()(test.alpha[:, None], test.u, test.x) - test.y).norm() / test.y.norm()
        print(f"{name}: {error:.1%} error on new tasks")


if __name__ == "__main__":
    main()
