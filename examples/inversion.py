"""Recover a diffusivity and a decay rate from 12 readings: python examples/inversion.py

The family is y_t = a0 y_xx - a1 y on [0, 1], from two sine modes whose amplitudes are u.
"""

import argparse

import torch
from torch import Tensor

import mno_ext as mno

WAVENUMBERS = torch.pi * torch.tensor([1.0, 2.0])
LOW, HIGH = torch.tensor([0.02, 0.2]), torch.tensor([0.08, 1.0])


def solve(alpha: Tensor, u: Tensor, points: Tensor) -> Tensor:
    """alpha (A, 2), u (A, I, 2) and points (J, 2) as (t, x) give y (A, I, J)."""
    rates = alpha[:, :1] * WAVENUMBERS**2 + alpha[:, 1:]
    modes = torch.exp(-rates[:, None] * points[:, :1]) * torch.sin(WAVENUMBERS * points[:, 1:])
    return u @ modes.mT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    alpha, u, x = LOW + (HIGH - LOW) * torch.rand(100, 2), torch.rand(100, 8, 2), torch.rand(256, 2)
    data = mno.Dataset(alpha=alpha, u=u, x=x, y=solve(alpha, u, x))
    small = {"ranks": (6, 4, 16), "width": 32, "depth": 2}
    model = mno.fit(data, steps=400, device=device, progress=False, **small)

    truth, u, sensors = torch.tensor([0.05, 0.7]), torch.rand(3, 2), torch.rand(4, 2)
    observed = solve(truth[None], u[None], sensors)[0] + 0.01 * torch.randn(3, 4)
    found = mno.invert(model, u, sensors, observed, noise=0.01)
    for index, name in enumerate(("diffusivity", "decay rate")):
        print(
            f"{name}: {found.alpha[index]:.3f}, between {found.low[index]:.3f} and "
            f"{found.high[index]:.3f} at 90%; the truth is {truth[index]:.3f}"
        )


if __name__ == "__main__":
    main()
