"""A Multiple Neural Operator inside your own training loop: python examples/own_loop.py

The family is the heat equation y_t = alpha y_xx on [0, 1], with zero ends and y(0, x) = u(x).
The model sees u at 32 sensors, and each sample is observed at its own scattered points (t, x).
"""

import argparse

import torch
from torch import Tensor

import mno_ext as mno

STEPS = 600
WAVENUMBERS = torch.pi * torch.arange(1, 4)
SENSORS = torch.linspace(0, 1, 32)


def draw(tasks: int, inputs: int, points: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """alpha (A, 1, 1), u (A, I, 32), x (A, I, J, 2) and the exact y (A, I, J)."""
    alpha = torch.empty(tasks, 1, 1).uniform_(0.01, 0.1)
    amplitudes = torch.randn(tasks, inputs, 1, 3) / torch.arange(1, 4)
    x = torch.rand(tasks, inputs, points, 2)
    u = (amplitudes * torch.sin(WAVENUMBERS * SENSORS[:, None])).sum(-1)
    decay = torch.exp(-alpha[..., None] * WAVENUMBERS**2 * x[..., :1])
    y = (amplitudes * decay * torch.sin(WAVENUMBERS * x[..., 1:])).sum(-1)
    # In your own loop, scaling is yours too: the networks want inputs of order one.
    return (alpha - 0.055) / 0.045, u, x, y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    model = mno.SeparableMNO(1, 32, 2, ranks=(4, 16, 32), width=32, depth=2, fourier_features=2)
    model.to(device)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=STEPS)
    for step in range(1, STEPS + 1):
        alpha, u, x, y = (each.to(device) for each in draw(tasks=16, inputs=4, points=32))
        loss = model(alpha, u, x, target=y)  # mse_loss(model(alpha, u, x), y), fused
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.2e}")

    alpha, u, x, y = (each.to(device) for each in draw(tasks=50, inputs=8, points=256))
    with torch.no_grad():
        error = (model(alpha, u, x) - y).norm() / y.norm()
    print(f"relative L2 error on new tasks and inputs: {error:.1%}")
    assert error < 0.1


if __name__ == "__main__":
    main()
