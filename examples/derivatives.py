"""Check a surrogate against its equation: python examples/derivatives.py

The family is advection, y_t + alpha y_x = 0, periodic in x on [0, 2).
"""

import argparse

import torch

import mno_ext as mno


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    speed, amplitudes = 0.5 + torch.rand(60, 1), torch.randn(60, 8, 2)
    points = torch.rand(256, 2) * torch.tensor([0.5, 2.0])  # (t, x)
    phase = torch.pi * (points[:, 1] - speed[:, None] * points[:, 0])
    y = amplitudes[..., :1] * phase.sin() + amplitudes[..., 1:] * phase.cos()
    data = mno.Dataset(alpha=speed, u=amplitudes, x=points, y=y)
    small = {"ranks": (4, 4, 16), "width": 32, "depth": 2}
    model = mno.fit(data, steps=400, periodic={1: 2.0}, device=device, progress=False, **small)

    # One call gives every sample's derivative, here at points far outside the first period.
    alpha, u, x = 0.5 + torch.rand(20, 1), torch.randn(20, 2), points + torch.tensor([0, 10])
    alpha, u, x = alpha.to(device), u.to(device), x.to(device)
    y_t = model.derivative(alpha, u, x, order=(1, 0))
    y_x = model.derivative(alpha, u, x, order=(0, 1))
    residual = y_t + alpha * y_x
    print(f"The residual on new tasks is {residual.norm() / y_t.norm():.1%} of y_t.")
    residual.square().mean().backward()  # a loss like any other


if __name__ == "__main__":
    main()
