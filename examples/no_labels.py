"""A model from an equation alone: python examples/no_labels.py

The family is -a y'' = u on [0, 1], with y = 0 at both ends; u holds the amplitudes of three waves.
"""

import argparse

import torch
from torch import Tensor

import mno_ext as mno


def waves(x: Tensor) -> Tensor:
    return torch.sin(torch.pi * torch.arange(1, 4, device=x.device) * x)


def equation(model: mno.Surrogate, alpha: Tensor, u: Tensor, x: Tensor) -> Tensor:
    return alpha * model.derivative(alpha, u, x, order=2) + u @ waves(x).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    x = torch.linspace(0, 1, 64)[:, None]
    free = mno.Dataset(alpha=1 + torch.rand(300, 1), u=torch.randn(300, 3), x=x)  # it has no y
    physics, exact = mno.Physics(equation, free), ["y(x=0) = 0", "y(x=1) = 0"]
    model = mno.fit(free, steps=100, physics=physics, exact=exact, device=device, progress=False)
    print(f"Held-out residual: {model.accuracy.least**0.5:.2%} of that of a constant")

    alpha, u = 1 + torch.rand(20, 1), torch.randn(20, 3)
    y = u / alpha @ (waves(x) / (torch.pi * torch.arange(1, 4)) ** 2).T
    error = mno.evaluate(model, mno.Dataset(alpha=alpha, u=u, x=x, y=y)).relative_l2["mean"]
    print(f"Error in y, from the closed form: {error:.2%}")


if __name__ == "__main__":
    main()
