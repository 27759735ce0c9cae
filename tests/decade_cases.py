"""Outputs that span decades, each as the arrays of a dataset."""

import numpy as np

from named_cases import EVEN, heat, modes


def positive(count, seed):
    alpha = np.random.default_rng(seed).uniform(0, 1, (count, 2))
    y = 10 ** (-4 * alpha[:, :1]) * (1.2 + np.sin(4 * EVEN + 3 * alpha[:, 1:]))
    return {"alpha": alpha, "x": EVEN, "y": y}


def with_boundary(count, seed):
    """Zero at one end, and rounding of the wrong sign at the other."""
    arrays = positive(count, seed)
    return arrays | {"y": arrays["y"] * (np.sin(np.pi * EVEN) - 1e-15 * EVEN)}


def amplitudes(count, seed, inputs=10):
    """The heat equation, from states of both signs whose sizes span four decades."""
    rng, tasks = np.random.default_rng(seed), 5 * count // (2 * inputs)
    alpha = rng.uniform(0.1, 1, (tasks, 2)).repeat(inputs, 0)
    c = rng.uniform(-1, 1, (len(alpha), 4)) * 10 ** rng.uniform(-4, 0, (len(alpha), 1))
    return {"alpha": alpha, "u": modes(c, EVEN), "x": EVEN, "y": heat(alpha, c, EVEN)}


def linear_amplitudes(count, seed):
    """Enough inputs for each task that `fit` sees y to be linear in them."""
    return amplitudes(2 * count, seed, inputs=40)


def inverse(count, seed):
    rng = np.random.default_rng(seed)
    alpha = np.c_[10 ** rng.uniform(-4, 0, count), rng.uniform(1, 2, count)]
    return {"alpha": alpha, "x": EVEN, "y": np.sin(np.pi * EVEN * alpha[:, 1:]) / alpha[:, :1]}


def scalar(count, seed):
    alpha = np.random.default_rng(seed).uniform(0, 1, (count, 3))
    y = -np.exp(8 * alpha[:, :1] * alpha[:, 1:2] + 3 * np.sin(3 * alpha[:, 2:]))
    return {"alpha": alpha, "x": [0.0], "y": y}


def reactor(count, seed):
    """A temperature, and a concentration that falls by decades along the tube."""
    alpha = np.random.default_rng(seed).uniform(0, 1, (count, 2))
    left = np.exp(-(3 + 8 * alpha[:, :1]) * EVEN * (1 + alpha[:, 1:] * EVEN / 2))
    return {"alpha": alpha, "x": EVEN, "y": np.stack([350 - 20 * left, 800 * left], -1)}


def nulls(count, seed):
    """Positive and over many decades, but only because it touches zero at moving points."""
    alpha = np.random.default_rng(seed).uniform(0, 1, (count, 2))
    y = np.sin(5 * EVEN + 3 * alpha[:, 1:]) ** 4 * (1 + alpha[:, :1]) + 1e-9
    return {"alpha": alpha, "x": EVEN, "y": y}


def mixed(count, seed):
    """One channel of each kind: log, amplitude and linear."""
    rng = np.random.default_rng(seed)
    alpha = rng.uniform(0, 1, (count, 2))
    u = rng.uniform(-1, 1, (count, 2)) * 10 ** rng.uniform(-4, 0, (count, 1))
    level = 10 ** (-4 * alpha[:, :1]) * np.exp(-(1 + alpha[:, 1:]) * EVEN)
    wave = (u[:, :1] * np.cos(2 * EVEN) + u[:, 1:] * np.sin(2 * EVEN)) * (1 + alpha[:, 1:])
    y = np.stack([level, wave, alpha[:, :1] - EVEN * alpha[:, 1:]], -1)
    return {"alpha": alpha, "u": u, "x": EVEN, "y": y}
