"""Small datasets whose inputs lie on the output's grid, with known operators."""

import numpy as np

import mno_ext as mno


def rough(count, shape, seed=0, decay=1.0):
    """Periodic random fields (count, *shape) in which every mode varies."""
    axes = tuple(range(1, len(shape) + 1))
    k = np.stack(np.meshgrid(*[np.fft.fftfreq(n, 1 / n) for n in shape], indexing="ij"))
    noise = np.fft.fftn(np.random.default_rng(seed).normal(size=(count, *shape)), axes=axes)
    fields = np.fft.ifftn(noise / (2 + np.linalg.norm(k, axis=0)) ** decay, axes=axes).real
    return fields / fields.std()


def points(*axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))


def diffused(u, amount):
    """Periodic diffusion of (count, n) for a time `amount` (count, 1)."""
    k = np.fft.rfftfreq(u.shape[-1], 1 / u.shape[-1])
    return np.fft.irfft(np.fft.rfft(u) * np.exp(-amount * k**2), u.shape[-1])


def heat(count=400, n=64, seed=0, times=None, **changes):
    """A rough state that diffuses at the rate alpha, for a unit of time or for `times`."""
    u = rough(count, (n,), seed)
    alpha = np.random.default_rng(seed + 1).uniform(0.004, 0.008, (count // 4, 1)).repeat(4, 0)
    if times is None:
        x, y = points(np.arange(n) / n), diffused(u, alpha)
    else:
        x = points(times, np.arange(n) / n)
        y = np.concatenate([diffused(u, alpha * t) for t in times], 1)
    return mno.Dataset(**{"alpha": alpha, "u": u, "x": x, "y": y, "u_shape": (n,)} | changes)


def error(model, data):
    y = data.y.double().flatten(1)
    return float(((mno.predict(model, data).flatten(1) - y).norm(dim=1) / y.norm(dim=1)).mean())
