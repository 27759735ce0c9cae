"""Records in time, for bench/rollouts.py."""

from itertools import islice

import numpy as np
import torch

import mno_ext as mno
from mno_ext.problems import FAMILIES, Functions
from mno_ext.problems.families import vorticity

SOLVER_STEP, WAVES = 0.025, 24


def oscillator(
    count: int,
    seconds: float,
    seed: int,
    *,
    channels: int = 2,
    rate: int = 10,
    noise: float = 0.0,
    is_one_system: bool = False,
) -> mno.Dataset:
    """x'' + 2 zeta omega x' + omega^2 x + k3 x^3 = force from rest, by Runge and Kutta.

    The force is a sum of waves of 0.2 to 3 radians a second, with a variance of 1.
    """
    rng = np.random.default_rng(seed)
    alpha = rng.uniform([0.15, 1, 0], [0.4, 2, 1], (count, 3))
    zeta, omega, k3 = np.array([0.2, 1.5, 0.6]) if is_one_system else alpha.T
    halves = np.arange(2 * round(seconds / SOLVER_STEP) + 1) * SOLVER_STEP / 2
    force = np.zeros((count, len(halves)))
    for _ in range(WAVES):
        speed, phase = rng.uniform([0.2, 0], [3, 2 * np.pi], (count, 2)).T[..., None]
        force += rng.normal(0, (2 / WAVES) ** 0.5, (count, 1)) * np.sin(speed * halves + phase)

    def slope(state: np.ndarray, half: int) -> np.ndarray:
        x, v = state
        return np.stack([v, force[:, half] - 2 * zeta * omega * v - omega**2 * x - k3 * x**3])

    states = [np.zeros((2, count))]
    for half in range(0, len(halves) - 1, 2):
        a = slope(state := states[-1], half)
        b = slope(state + SOLVER_STEP / 2 * a, half + 1)
        c = slope(state + SOLVER_STEP / 2 * b, half + 1)
        d = slope(state + SOLVER_STEP * c, half + 2)
        states.append(state + SOLVER_STEP / 6 * (a + 2 * b + 2 * c + d))
    every = round(1 / rate / SOLVER_STEP)
    y, times = np.array(states).transpose(2, 0, 1)[:, ::every, :channels], halves[:: 2 * every]
    schema = mno.Schema(
        alpha=[] if is_one_system else ["zeta", "omega", "k3"],
        u=mno.Quantity("force", sensors={"t": times}),
        x="t",
        y=["x", "v"][:channels],
    )
    y = y + noise * y.std((0, 1)) * rng.normal(size=y.shape)
    u = force[:, :: 2 * every]
    return mno.Dataset(alpha=None if is_one_system else alpha, u=u, x=times, y=y, schema=schema)


def turbulence(count: int, duration: float, seed: int, interval: float = 0.5) -> mno.Dataset:
    """The family `vorticity`, with a frame after each interval, and one input for each task."""
    family, rng = FAMILIES["vorticity"], np.random.default_rng(seed)
    alpha, points = family.alpha.draw(rng, count), family.grid.flatten(0, 1)
    start = Functions(family.u, family.u.parameters(rng, count))
    later = vorticity.frames(
        alpha, start, points, steps=round(interval / 0.08 + 0.5), interval=interval
    )
    frames = [start(points), *islice(later, round(duration / interval))]
    nodes = family.grid[:, 0, 0]
    x = torch.cartesian_prod(interval * torch.arange(len(frames)).double(), nodes, nodes)
    u = mno.Quantity("w0", sensors={"x": nodes, "y": nodes})
    schema = mno.Schema(alpha=["nu", "drag"], u=u, x=["t", "x", "y"], y="w")
    return mno.Dataset(
        alpha=alpha, u=frames[0].float(), x=x, y=torch.cat(frames, 1).float(), schema=schema
    )
