"""Exact walls and an exact start: python examples/exact_boundary.py

A rod cools from the profile u, while one end is held at 300 K and the other at a parameter.
"""

import argparse

import torch

import mno_ext as mno

T, X = torch.linspace(0, 1, 8).double(), torch.linspace(0, 1, 16).double()
K = torch.pi * torch.arange(1, 4).double()
SCHEMA = mno.Schema(
    alpha=["diffusivity", "wall [K]"],
    u=mno.Quantity("start [K]", sensors={"x": X.tolist()}),
    x=["t", "x"],
    y="T [K]",
)


def solved(runs: int) -> mno.Dataset:
    alpha = torch.tensor([0.01, 320]) + torch.rand(runs, 2).double() * torch.tensor([0.04, 30])
    waves = 10 * torch.randn(runs, 1, 3) * torch.exp(-alpha[:, :1, None] * T[:, None] * K**2)
    y = 300 + (alpha[:, 1:, None] - 300) * X + waves @ torch.sin(K[:, None] * X)
    x = torch.cartesian_prod(T, X)
    return mno.Dataset(alpha=alpha, u=y[:, 0], x=x, y=y.flatten(1), schema=SCHEMA)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    train, test = solved(200), solved(20)
    exact = ["T(x=0) = 300", "T(x=1) = wall", "T(t=0) = start"]
    model = mno.fit(train, "separable", steps=100, exact=exact, device=device, progress=False)
    for name, each in (("Without the conditions", model.members[0]), ("With them", model)):
        errors = (mno.predict(each, test) - test.y).abs().view(-1, len(T), len(X))
        edge = max(errors[:, 0].max(), errors[:, :, [0, -1]].max())
        print(f"{name}: {errors.mean():.2g} K on average, up to {edge:.2g} K at the ends or start")


if __name__ == "__main__":
    main()
