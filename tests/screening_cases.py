"""Seeded kinds of honest data, and ways to spoil a run."""

import numpy as np

X = np.linspace(0, 1, 32)
WAVES = np.pi * np.arange(1, 4)
SINES = np.sin(WAVES[:, None] * X)


def heat(rng, n, amplitude=1.0):
    alpha, c = rng.uniform(0.01, 0.05, (n, 1)), rng.normal(size=(n, 3)) * amplitude
    return {"alpha": alpha, "u": c @ SINES, "x": X, "y": (c * np.exp(-alpha * WAVES**2)) @ SINES}


def of_alpha(function, columns=2, low=0.0, high=1.0):
    """`function` takes each parameter as a column (n, 1)."""

    def make(rng, n):
        alpha = rng.uniform(low, high, (n, columns))
        return {"alpha": alpha, "x": X, "y": function(*alpha.T[..., None]) + 0 * X}

    return make


def of_u(function):
    def make(rng, n):
        u = rng.normal(size=(n, 6)) @ np.cos(np.arange(6)[:, None] * np.pi * X) / 3**0.5
        return {"u": u, "x": X, "y": function(u)}

    return make


def on_grid(function, low=0.0):
    def make(rng, n):
        side = np.linspace(low, 1, 2 * round(n**0.5 / 2) + 1)
        a, b = (each.reshape(-1, 1) for each in np.meshgrid(side, side, indexing="ij"))
        return {"alpha": np.c_[a, b], "x": X, "y": function(a, b) + 0 * X}

    return make


def sweep(function):
    def make(rng, n):
        a = np.linspace(0, 1, n)[:, None]
        return {"alpha": a, "x": X, "y": function(a) + 0 * X}

    return make


def bump(a):
    return 1.2 + np.sin(4 * X + 3 * a)


def grouped(rng, n, shared=False, gain=lambda alpha: 1):
    tasks = max(6, n // 8)
    alpha, c = rng.uniform(0.1, 1, (tasks, 2)), rng.normal(size=(1 if shared else tasks, 8, 3))
    decay = np.exp(-0.02 * alpha[:, None, :1] * WAVES**2 - alpha[:, None, 1:])
    return {"alpha": alpha, "u": c @ SINES, "x": X, "y": gain(alpha[:, None]) * c * decay @ SINES}


def zero_inputs(rng, n):
    return heat(rng, n, rng.random((n, 1)) > 0.15)


def labelled(rng, n):
    label, a = np.arange(n) % 3, rng.random((n, 1))
    gain = np.array([1, 1e4, 0])[label, None]
    return {"alpha": np.c_[a, np.eye(3)[label]], "x": X, "y": gain * bump(a)}


def rare_label(rng, n):
    label, a = np.arange(n)[:, None] == 5, rng.random((n, 1))
    return {"alpha": np.c_[a, label, ~label], "x": X, "y": (1 + 500 * label) * bump(a)}


def channels(rng, n):
    data = heat(rng, n)
    return data | {"y": np.stack([1e5 + 300 * data["y"], 1e-3 * data["y"], 0 * data["y"]], -1)}


def space_time(rng, n):
    data, t = of_u(lambda u: u)(rng, n), np.linspace(0, 1, 9)[:, None]
    y = (1 - np.exp(-3 * t)) * (data["u"] * SINES[0].round(12))[:, None]
    return data | {
        "x": np.stack(np.broadcast_arrays(t, X), -1).reshape(-1, 2),
        "y": y.reshape(n, -1),
    }


def ragged(rng, n, fewest=4):
    x, alpha = rng.random((n, 32, 1)), rng.uniform(1, 2, (n, 2))
    mask = np.arange(32) < rng.integers(fewest, 33, (n, 1))
    y = np.where(mask, alpha[:, :1] * (1.2 + np.sin(4 * x[..., 0] * alpha[:, 1:])), np.nan)
    return {"alpha": alpha, "x": x, "y": y, "mask": mask}


def log_parameter(rng, n):
    alpha = np.c_[10 ** rng.uniform(-4, 0, n), rng.uniform(1, 2, n)]
    return {"alpha": alpha, "x": X, "y": np.sin(np.pi * X * alpha[:, 1:]) / alpha[:, :1]}


def one_number(function, columns=3):
    def make(rng, n):
        alpha = rng.random((n, columns))
        return {"alpha": alpha, "x": X[:1], "y": function(*alpha.T[..., None])}

    return make


def whole_numbers(rng, n):
    data = heat(rng, n, 700)
    return data | {"y": data["y"].round()}


def noisy(rng, n):
    data = heat(rng, n)
    return data | {"y": data["y"] + 0.05 * rng.standard_t(3, data["y"].shape)}


def doping(rng, n):
    alpha = np.c_[10.0 ** rng.integers(15, 21, n), rng.choice([1.2, 850, 999], n), rng.random(n)]
    return {"alpha": alpha, "x": X, "y": alpha[:, :1] * np.exp(-5 * X * alpha[:, 2:])}


# In these, any run can be told from a spoilt one.
PLAIN = {
    "heat": heat,
    "parameters": of_alpha(lambda a, b, c, d: (1 + a * b) * bump(c) + d * X, 4),
    "kelvin": of_alpha(lambda a, b: 300 + 20 * a * bump(b)),
    "grouped": grouped,
    "shared inputs": lambda rng, n: grouped(rng, n, shared=True),
    "channels": channels,
    "space and time": space_time,
    "decades between runs": of_alpha(lambda a, b: 10 ** (-4 * a) * bump(b)),
    "decades within runs": of_alpha(lambda a, b: (1 + b) * 10 ** (-X * (4 + 8 * a))),
    "log-uniform parameter": log_parameter,
    "log-uniform amplitudes": lambda rng, n: heat(rng, n, 10 ** rng.uniform(-4, 0, (n, 1))),
    "log-normal amplitudes": lambda rng, n: heat(rng, n, rng.lognormal(0, 2, (n, 1))),
    "ragged": ragged,
}
HONEST = PLAIN | {
    "Cauchy amplitudes": lambda rng, n: heat(rng, n, rng.standard_cauchy((n, 1))),
    "log-normal field": of_u(lambda u: np.exp(2 * u)),
    "antiderivative": of_u(lambda u: u.cumsum(1)),
    "resonance": of_alpha(lambda a, b, c: bump(c) / (a + 0.3 * b - 0.6), 3),
    "product of seven": of_alpha(lambda *a: np.prod(a[1:], 0) / a[0] * SINES[0], 7, 0.01),
    "difference": of_alpha(lambda a, b: (a - b) * SINES[0]),
    "difference on a grid": on_grid(lambda a, b: (a - b) * SINES[0]),
    "zero on a grid": on_grid(lambda a, b: a * bump(b), low=-1),
    "shock": of_alpha(lambda a, b: (1 + b) * (0.1 + 0.8 * a > X)),
    "shock that mostly leaves": of_alpha(lambda a, b: (1 + b + X) * (0.5 + a + 2 * b > X)),
    "front": of_alpha(lambda a, b: np.tanh((X - a) * 100 * (1 + b)).astype("f4")),
    "narrow pulse": of_alpha(lambda a, b: np.exp(-(((X - a) * 30) ** 2) * (1 + b)).astype("f4")),
    "zero inputs": zero_inputs,
    "threshold": of_alpha(lambda a, b: np.maximum(a - 0.2, 0) * bump(b)),
    "threshold in five": of_alpha(lambda *a: np.maximum(sum(a) - 1.8, 0) * bump(a[0]), 5),
    "threshold in tasks": lambda rng, n: grouped(rng, n, gain=lambda a: (a[..., :1] - 0.3).clip(0)),
    "threshold in u": of_u(lambda u: (abs(u).max(1, keepdims=True) - 1.5).clip(0) * SINES[0]),
    "threshold at the end": sweep(lambda a: np.maximum(0.8 - a, 0) * bump(a)),
    "switch": of_alpha(lambda a, b: (a > 0.3) * bump(b)),
    "dead zone": of_alpha(lambda a, b: (a - a.clip(-0.2, 0.2)) * bump(b), low=-1),
    "ignition": of_alpha(lambda a, b: (1 + 300 * (a + b > 1.3)) * bump(b)),
    "rectified": of_u(lambda u: np.maximum(u - 1, 0)),
    "saturated": of_u(lambda u: u.clip(-2, 2)),
    "plateau": of_alpha(lambda a, b: np.minimum(1, (0.2 + a * b * 2) * X + 0.1 * b)),
    "single points": lambda rng, n: ragged(rng, n, fewest=1),
    "labels": labelled,
    "rare label": rare_label,
    "one number": one_number(lambda a, b, c: np.sin(5 * a) + b * c),
    "one number or zero": one_number(lambda a, b, c: np.maximum(a + b - 0.6, 0) * (1 + c)),
    "whole numbers": whole_numbers,
    "noise with tails": noisy,
    "round parameters": doping,
}


def _set(value, part=slice(None)):
    def spoil(run):
        run[part] = value

    return spoil


def _scale(factor):
    def spoil(run):
        run *= factor

    return spoil


def _stop(run):
    run[np.isfinite(run).sum() // 2 :] = 0


# The array, and what happens to a run's values in its first channel.
FAULTS = {
    "one -9999": ("y", _set(-9999, 2)),
    "part 1e20": ("y", _set(1e20, slice(1, 4))),
    "all 9.97e36": ("y", _set(9.97e36)),
    "an unknown mark": ("y", _set(-7.7e9, 2)),
    "times 1000": ("y", _scale(1e3)),
    "over 1000": ("y", _scale(1e-3)),
    "zero": ("y", _set(0)),
    "constant": ("y", _set(0.5)),
    "stopped": ("y", _stop),
    "-9999 in alpha": ("alpha", _set(-9999, 0)),
    "1e20 in u": ("u", _set(1e20, 5)),
    "u times 1000": ("u", _scale(1e3)),
}


def spoilt(arrays, fault, rng, count):
    """The arrays with `count` rows spoilt, and the samples that have those rows."""
    role, spoil = FAULTS[fault]
    values = arrays[role].astype(float)
    shape = arrays["y"].shape[: 2 if arrays.get("u", X).ndim == 3 else 1]
    leading = values.shape[: 1 if role == "alpha" else len(shape)]
    rows = values.reshape(-1, *values.shape[len(leading) :])
    chosen = np.zeros(len(rows), bool)
    chosen[rng.choice(len(rows), max(1, count * len(rows) // np.prod(shape)), replace=False)] = True
    for row in np.flatnonzero(chosen):
        spoil(rows[row] if rows.ndim == 2 else rows[row, :, 0])
    chosen = chosen.reshape(*leading, *[1] * (len(shape) - len(leading)))
    return arrays | {role: values}, np.flatnonzero(np.broadcast_to(chosen, shape)).tolist()
