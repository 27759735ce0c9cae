"""DeepXDE's MIONet, for bench/accuracy.py.

It gets what helps our own models and that DeepXDE can express: scaled data, Fourier features,
GELU, batches of samples and of points, a rate that decays to zero with the clock, and our
optimiser. Each setting gets the whole time, and the tasks that `fit` holds out choose among them.
The result is the test errors of the best; stderr also gets those of the best for each optimiser.
"""

import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from timing import now

import mno_ext as mno
from mno_ext.data import split_data
from mno_ext.training.soap import Soap

os.environ["DDE_BACKEND"] = "pytorch"
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # as `fit` does by default, it runs on the CPU
import deepxde as dde

Arrays = list[np.ndarray]  # alpha, u, x and y, with one sample a row
Predictor = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class Setting(NamedTuple):
    optimiser: str
    width: int
    rate: float


# The rates and the batch did best on the validation tasks of `conservation`, in 10 seconds at
# width 128. A wider network gets a lower rate, as it does in `fit`.
SETTINGS = [
    Setting("adam", 128, 0.01),
    Setting("soap", 64, 0.02),
    Setting("soap", 128, 0.02),
    Setting("soap", 192, 0.014),
]
BATCH = (256, 512)  # samples and points
DEPTH, HARMONICS, WARM_UP_STEPS, SOAP_WEIGHT_DECAY = 3, 8, 100, 0.01


class TorchSoap(torch.optim.Optimizer):
    """The optimiser of `fit`, behind the interface that DeepXDE takes."""

    def __init__(self, parameters: Iterable[torch.Tensor], rate: float) -> None:
        super().__init__(parameters, {"lr": rate})
        self.soap = Soap(self.param_groups[0]["params"], weight_decay=SOAP_WEIGHT_DECAY)

    def step(self, closure: Callable[[], object]) -> None:
        closure()
        self.soap.step(self.param_groups[0]["lr"])


class Data(dde.data.QuadrupleCartesianProd):
    def train_next_batch(self, batch_size: Any = None) -> Any:
        """The same batch as DeepXDE's, which first copies every point of the chosen samples."""
        if batch_size is None:
            return self.test()  # only for the printed loss, so it need not take the whole set
        rows = self.branch_sampler.get_next(batch_size[0])
        points = self.trunk_sampler.get_next(batch_size[1])
        alpha, u, x = self.train_x
        y = np.take(self.train_y, rows[:, None] * len(x) + np.sort(points))
        return (alpha[rows], u[rows], x[np.sort(points)]), y


class Clock(dde.callbacks.Callback):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.start, self.seconds = now(), seconds

    def rate(self, step: int) -> float:
        left = 1 - (now() - self.start) / self.seconds
        return max(0.0, left) * min(1.0, (step + 1) / WARM_UP_STEPS)

    def on_epoch_end(self) -> None:
        self.model.stop_training = self.rate(0) == 0


def read(path: Path) -> Arrays:
    with np.load(path) as file:
        alpha, u, x, y = (file[name].astype(np.float32) for name in ("alpha", "u", "x", "y"))
    return [alpha.repeat(u.shape[1], 0), u.reshape(-1, u.shape[2]), x, y.reshape(-1, len(x))]


def read_split(path: Path) -> list[Arrays]:
    """The training and validation samples that `fit` takes from this file."""
    split = split_data(mno.load_data(path))
    alpha, u, x, y = read(path)
    return [[alpha[i], u[i], x, y[i]] for i in (split.train.numpy(), split.validation.numpy())]


def train(setting: Setting, data: Arrays, seconds: float) -> Predictor:
    dde.config.set_random_seed(0)
    clock = Clock(seconds)
    alpha, u, x, y = data
    # Scalar parameters are scaled one by one, and sampled functions as a whole.
    scales = [
        (v.mean(0), v.std(0) if v.shape[1] <= 8 else np.sqrt(v.var(0).mean())) for v in (alpha, u)
    ]
    low, high, mean, std = x.min(0), x.max(0), y[::16].mean(), y[::16].std()

    def inputs(alpha: np.ndarray, u: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, ...]:
        z = 2 * (x - low) / (high - low) - 1
        angles = np.concatenate([np.pi * j * z for j in range(1, HARMONICS + 1)], 1)
        branches = [(v - shift) / size for v, (shift, size) in zip((alpha, u), scales, strict=True)]
        return *branches, np.concatenate([z, np.sin(angles), np.cos(angles)], 1)

    y = y - mean
    y /= std
    rows = inputs(alpha, u, x)
    sizes = [[values.shape[1], *[setting.width] * (DEPTH + 1)] for values in rows]
    network = dde.nn.MIONetCartesianProd(*sizes, "gelu", "Glorot normal")
    model = dde.Model(Data(rows, y, inputs(alpha[:2], u[:2], x), y[:2]), network)
    is_ours = setting.optimiser == "soap"
    optimiser = TorchSoap(network.parameters(), setting.rate) if is_ours else setting.optimiser
    model.compile(optimiser, lr=setting.rate, decay=("lambda", clock.rate))
    batch = tuple(map(min, BATCH, y.shape))
    model.train(iterations=10**9, batch_size=batch, display_every=10**9, callbacks=[clock])
    return lambda *arguments: model.predict(inputs(*arguments)) * std + mean


def error(predict: Predictor, data: Arrays) -> float:
    """The mean relative L2 error, or infinity after a run that diverged."""
    *arguments, truth = data
    errors = np.linalg.norm(predict(*arguments) - truth, axis=1) / np.linalg.norm(truth, axis=1)
    return float(np.nan_to_num(errors.mean(), nan=np.inf))


def errors(files: list[Path], seconds: float) -> list[float]:
    """Train on the first file, and return the error on each of the others."""
    path, *tests = files
    torch.set_flush_denormal(True)  # as our kernels do
    torch.optim.Adam([torch.zeros(1)])  # its slow first import is start-up, not training
    data, held_out = read_split(path)
    models, validation = {}, {}
    for setting in SETTINGS:
        models[setting] = train(setting, data, seconds)
        validation[setting] = error(models[setting], held_out)
        print(f"{setting}: {validation[setting]:.3%} on validation", file=sys.stderr)

    best: dict[str, list[float]] = {}  # the test errors of each optimiser, the better one first
    for setting in sorted(SETTINGS, key=validation.__getitem__):
        if setting.optimiser not in best:
            found = best[setting.optimiser] = [error(models[setting], read(t)) for t in tests]
            print(f"Chose {setting}:", *(f"{each:.3%}" for each in found), file=sys.stderr)
    return next(iter(best.values()))
