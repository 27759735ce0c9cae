"""Systems in time whose solutions are known in closed form."""

import numpy as np

import mno_ext as mno


def forced(count, seconds=4.0, seed=0, *, dt=0.1, start=True, channels=2, t0=0.0, noise=0.0):
    """x'' + 0.6 x' + k x = force, for k in [1, 3]. With `start`, u also holds x and x' at first."""
    rng = np.random.default_rng(seed)
    k, first = rng.uniform(1, 3, (count, 1)), start * rng.uniform(-1, 1, (count, 2))
    speeds = rng.uniform(0.2, 3, (count, 8, 1))
    sizes = (rng.normal(size=(count, 8, 1)) + 1j * rng.normal(size=(count, 8, 1))) / 3
    t = dt * np.arange(round(seconds / dt) + 1)
    waves = sizes * np.exp(1j * speeds * t)
    steady = waves / (k[..., None] - speeds**2 + 0.6j * speeds)
    y = np.stack([steady.sum(1).real, (1j * speeds * steady).sum(1).real], -1)
    root, (x0, v0) = -0.3 + 1j * np.sqrt(k - 0.09), (first - y[:, 0]).T[..., None]
    free = (x0 + 1j * (root.real * x0 - v0) / root.imag) * np.exp(root * t)
    y = y + np.stack([free.real, (root * free).real], -1)
    y = y + noise * rng.normal(size=y.shape)
    force = mno.Quantity("force", sensors={"t": t + t0})
    schema = mno.Schema(alpha="k", u=["x0", "v0"] * start + [force], x="t", y=["x", "v"][:channels])
    u = np.concatenate([first] * start + [waves.sum(1).real], 1)
    return mno.Dataset(alpha=k, u=u, x=t + t0, y=y[..., :channels], schema=schema)


def drifting(count, frames=5, seed=0, *, modes=12, nodes=32, first=0, places=None, is_wave=False):
    """A periodic field that drifts at the speed alpha and diffuses; x is (place, time).

    A wave goes both ways instead, from rest, so that one frame is not its whole state.
    """
    rng = np.random.default_rng(seed)
    speed, k = rng.uniform(0.8, 1.2, (count, 1)), 2 * np.pi * np.arange(1, modes + 1)
    sizes = (rng.normal(size=(count, modes)) + 1j * rng.normal(size=(count, modes))) / k**0.5
    at = np.arange(nodes) / nodes if places is None else places
    t = 0.02 * np.arange(first, frames)
    turns = np.exp((-1j * speed[..., None] * k - 1e-3 * k**2) * t[:, None])
    basis = np.exp(1j * k[:, None] * at)
    y = ((turns.real if is_wave else turns) * sizes[:, None] @ basis).real
    x = np.stack(np.broadcast_arrays(at, t[:, None]), -1).reshape(-1, 2)
    schema = mno.Schema(alpha="c", u=mno.Quantity("w0", sensors={"s": at}), x=["s", "t"], y="w")
    u = (sizes @ basis).real
    return mno.Dataset(alpha=speed, u=u, x=x, y=y.reshape(count, -1), schema=schema)


def changed(data, **arrays):
    return mno.Dataset(**data.arrays() | {"schema": data.schema} | arrays)


def error(model, data):
    return mno.evaluate(model, data).relative_l2["mean"]


def fit(data, *model, steps=150, **options):
    return mno.fit(data, *model, **{"time": "t", "progress": False} | options, steps=steps)
