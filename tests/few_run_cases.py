"""Small smooth problems, on which a kernel is at home."""

import torch

import mno_ext as mno

X = torch.linspace(0, 1, 21, dtype=torch.float64)[:, None]


def tasks(count, seed=0, columns=2):
    generator = torch.Generator().manual_seed(seed)
    return 1 + torch.rand(count, columns, generator=generator, dtype=torch.float64)


def wave(alpha, x):
    """(n, J) for alpha (n, 2) and x (J, 1) or (n, J, 1)."""
    return alpha[:, :1] * torch.sin(2 * alpha[:, 1:2] * x[..., 0]) + x[..., 0]


def waves(count, seed=0, x=X):
    alpha = tasks(count, seed)
    return mno.Dataset(alpha=alpha, x=x, y=wave(alpha, x))


def kernel(data, steps=20, model="kernel", **options):
    return mno.fit(data, model, steps=steps, progress=False, **options)


def error(model, data):
    found, y = mno.predict(model, data).nan_to_num(), data.y.double().nan_to_num()
    return float((found - y).norm() / y.norm())
