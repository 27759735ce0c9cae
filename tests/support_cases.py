"""Kinds of data for the support. Each takes a generator and a number of runs, and gives arrays."""

import itertools

import numpy as np
import torch

import mno_ext as mno

LINE = np.linspace(0, 1, 48)
MODES = np.sin(np.pi * np.arange(1, 41)[:, None] * LINE)


def knowing(data, samples=None, **options):
    """A model whose weights are never used, with the support of `data`."""
    data = dataset(data)
    sizes = data.alpha_dim, data.u_dim, data.x_dim
    model = mno.SeparableMNO(*sizes, (1, 1, 1), 2, channels=data.channels, **options)
    model.schema = data.aligned_to(model.schema).schema if data.y is None else data.schema
    mno.set_support(model, data, samples)
    return model


def dataset(arrays):
    if isinstance(arrays, mno.Dataset):
        return arrays
    return mno.Dataset(**{"x": np.linspace(0, 1, 3)} | arrays)


def marked(model, **arrays):
    return float(mno.unsupported(model, dataset(arrays)).double().mean())


def parameters(draw, count):
    return lambda rng, n: {"alpha": draw(rng, (n, count))}


DRAWS = {
    "uniform": lambda rng, shape: rng.uniform(0.1, 2, shape),
    "normal": lambda rng, shape: rng.normal(5, 1, shape),
    "log-uniform": lambda rng, shape: 10 ** rng.uniform(-6, -2, shape),
    "log-normal": lambda rng, shape: rng.lognormal(0, 0.7, shape),
}


def smooth(rng, shape, modes=4, decay=0.0):
    return (rng.normal(size=(*shape, modes)) / np.arange(1, modes + 1) ** decay) @ MODES[:modes]


def grouped(rng, n):
    tasks = max(12, n // 10)
    return {"alpha": rng.uniform(1, 2, (tasks, 2)), "u": smooth(rng, (tasks, 10))}


def inputs_follow_tasks(rng, n):
    tasks = max(12, n // 10)
    u = smooth(rng, (tasks, 1), 12) + 0.05 * smooth(rng, (tasks, 10))
    return {"alpha": rng.uniform(1, 2, (tasks, 2)), "u": u}


def shared_inputs(rng, n):
    side = max(12, round(n**0.5))
    return {"alpha": rng.uniform(1, 2, (side, 3)), "u": smooth(rng, (1, side))}


def own_times(rng, n):
    t = np.linspace(0, 1, 20) * rng.lognormal(0, 0.3, (n, 1))
    return {"alpha": rng.random((n, 1)), "x": t[..., None]}


def own_wedges(rng, n):
    x = rng.random((n, 30, 2))
    x[..., 1] *= x[..., 0] * rng.uniform(0.5, 1, (n, 1))
    return {"alpha": rng.random((n, 1)), "x": x}


KINDS = {
    **{
        f"{count} {name}": parameters(draw, count)
        for (name, draw), count in itertools.product(DRAWS.items(), (1, 3, 10, 30))
    },
    "two clusters": lambda rng, n: {
        "alpha": rng.normal(size=(n, 2)) + 10 * rng.permutation(np.arange(n) % 2)[:, None]
    },
    "on a curve": lambda rng, n: {"alpha": rng.uniform(1, 3, (n, 1)) ** [1, 2]},
    "sweep and uniform": lambda rng, n: {
        "alpha": np.c_[np.array([1, 2, 5])[np.arange(n) % 3], rng.random((n, 2))]
    },
    "function as alpha": lambda rng, n: {"alpha": np.exp(0.5 * smooth(rng, (n,), 12, 1))},
    "4 modes": lambda rng, n: {"u": smooth(rng, (n,))},
    "40 modes": lambda rng, n: {"u": smooth(rng, (n,), 40, 2)},
    "noisy": lambda rng, n: {"u": smooth(rng, (n,)) + 0.05 * rng.normal(size=(n, 48))},
    "rough": lambda rng, n: {"u": rng.normal(size=(n, 600)).cumsum(1)},
    "white": lambda rng, n: {"u": rng.normal(size=(n, 256))},
    "pulses": lambda rng, n: {"u": np.exp(-(((LINE - rng.random((n, 1))) / 0.05) ** 2))},
    "narrow pulses": lambda rng, n: {"u": np.exp(-(((LINE - rng.random((n, 1))) / 0.02) ** 2))},
    "rain": lambda rng, n: {"u": (rng.random((n, 64)) < 0.03) * rng.exponential(5, (n, 64))},
    "steps": lambda rng, n: {"u": (rng.random((n, 1)) < LINE) * rng.normal(size=(n, 1))},
    "short white": lambda rng, n: {"u": rng.normal(size=(n, 64))},
    "mostly zero": lambda rng, n: {
        "alpha": np.c_[rng.random(n), (rng.permutation(n) < n / 8) * rng.exponential(1, n)]
    },
    "amplitudes": lambda rng, n: {"u": 10 ** rng.uniform(-3, 2, (n, 1)) * smooth(rng, (n,))},
    "rows": lambda rng, n: {"alpha": rng.uniform(1, 2, (n, 2)), "u": smooth(rng, (n,))},
    "grouped": grouped,
    "inputs follow tasks": inputs_follow_tasks,
    "shared inputs": shared_inputs,
    "own points": lambda rng, n: {"alpha": rng.random((n, 1)), "x": rng.random((n, 20, 2))},
    "own times": own_times,
    "own wedges": own_wedges,
}


def false_marks(kind, runs, seed, fresh=1000):
    """The share of fresh samples that a model marks."""
    rng = np.random.default_rng([seed, runs])
    return marked(knowing(KINDS[kind](rng, runs)), **KINDS[kind](rng, fresh))


def held_out_marks(data, folds=5):
    """That share for real data, whose inputs are held out a fifth at a time."""
    ids = data.task_ids() if data.u is None else data.input_ids()
    fold = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))[ids] % folds
    marks = [
        mno.unsupported(knowing(data, (fold != at).nonzero()[:, 0]), data).flatten()[fold == at]
        for at in range(folds)
    ]
    return float(torch.cat(marks).double().mean())
