"""Adapt a saved model to a few tasks beyond its range: python examples/adapt.py"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import Tensor

import mno_ext as mno

SMALL = {"ranks": (6, 8, 16), "width": 32, "depth": 2}


def pendulums(alpha: Tensor, inputs: int) -> mno.Dataset:
    """y'' = -alpha sin(y), from the angle and the velocity u, by leapfrog steps."""
    u, t = 2 * torch.rand(len(alpha), inputs, 2) - 1, torch.linspace(0, 2, 65)
    angles, velocity = [u[..., 0]], u[..., 1] - t[1] / 2 * alpha * u[..., 0].sin()
    for _ in t[1:]:
        angles.append(angles[-1] + t[1] * velocity)
        velocity = velocity - t[1] * alpha * angles[-1].sin()
    return mno.Dataset(alpha=alpha, u=u, x=t, y=torch.stack(angles, -1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    new = torch.tensor([[9.0], [10.0]])
    few, test = pendulums(new, 10), pendulums(new, 100)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.safetensors"
        many = pendulums(2 + 4 * torch.rand(60, 1), 16)
        options = {"device": device, "progress": False}
        mno.save(mno.fit(many, steps=500, **options, **SMALL), path)
        models = {
            "As saved": mno.load(path),
            "From scratch": mno.fit(few, steps=200, **options, **SMALL),
            "Adapted": mno.fit(few, mno.load(path), steps=200, **options),
        }
    for name, model in models.items():
        error = (model.cpu()(test.alpha[:, None], test.u, test.x) - test.y).norm() / test.y.norm()
        print(f"{name}: {error:.1%} error on new inputs of the new tasks")


if __name__ == "__main__":
    main()
