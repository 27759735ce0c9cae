"""Small models with every feature switched on, and a family that trains in a second."""

import functools
import math

import torch

import mno_ext as mno
from mno_ext.cli import main
from mno_ext.models import MODELS, Affine, Scaling
from oracle import lively

NAMES = [*MODELS, "sparse"]


def build(name="separable", scaled=True, knee=None, **options):
    """alpha (3,), u (5,) and x (2,), with a scaling far from the identity."""
    torch.manual_seed(0)
    kind = MODELS.get(name, mno.SeparableMNO)
    options = {"width": 16, "depth": 2, "fourier_features": 2} | options
    model = kind(3, 5, 2, (3, 4, 6)[: kind.rank_counts[-1]], **options)
    if "trunk" not in options:
        lively(model)
    if scaled:
        channels = model.channels or 1
        model.scaling = Scaling(
            alpha=Affine(torch.randn(3), 2.0, -2, 2),
            u=Affine(0.5, 1.5, -4, 4),
            x=Affine([0.3, -0.2], [1.7, 0.6], -1, 1, knee),
            y=Affine(torch.linspace(0.1, 0.2, channels), torch.linspace(3, 2, channels), -9, 9),
        )
    return model.pruned(0.4) if name == "sparse" else model


def waves(tasks, seed, inputs=6, points=32):
    """a0 sets a decay, and a1 and a2 act only through their sum."""
    generator = torch.Generator().manual_seed(seed)
    alpha = 1 + torch.rand(tasks, 3, generator=generator, dtype=torch.float64)
    u = 0.5 + torch.rand(tasks, inputs, 2, generator=generator, dtype=torch.float64)
    x = torch.linspace(0, 1, points, dtype=torch.float64)
    a0, a1, a2 = alpha.T[..., None, None]
    y = u[..., :1] * torch.exp(-a0 * x) + u[..., 1:] * (a1 + a2) / 3 * torch.sin(math.pi * x) ** 2
    return mno.Dataset(alpha=alpha, u=u, x=x[:, None], y=y)


@functools.cache
def trained():
    """Shared between tests, so copy it before changing it."""
    data = waves(150, seed=0)
    small = {"ranks": (6, 6, 8), "width": 24, "depth": 2, "fourier_features": 1}
    return mno.fit(data, steps=300, progress=False, **small)


def run(*arguments):
    return main(list(map(str, arguments)))
