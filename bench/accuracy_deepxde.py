"""DeepXDE's MIONet for bench/accuracy.py. Arguments: SECONDS THREADS OUT TRAIN TEST...

It gets what helps our own models and that DeepXDE can express: scaled data, Fourier features,
GELU, batches of samples and of points, and a rate that decays to zero with the clock.
"""

import os
import sys
import time
from typing import Any

import numpy as np
import torch

os.environ["DDE_BACKEND"] = "pytorch"
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # as `fit` does by default, it runs on the CPU
import deepxde as dde

WIDTH, DEPTH, HARMONICS = 128, 3, 8
BATCH = (256, 512)  # samples and points
LEARNING_RATE, WARM_UP_STEPS = 3e-3, 100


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
    def __init__(self, start: float, seconds: float) -> None:
        super().__init__()
        self.start, self.seconds = start, seconds

    def rate(self, step: int) -> float:
        left = 1 - (time.perf_counter() - self.start) / self.seconds
        return max(0.0, left) * min(1.0, (step + 1) / WARM_UP_STEPS)

    def on_epoch_end(self) -> None:
        self.model.stop_training = self.rate(0) == 0


def read(path: str) -> list[np.ndarray]:
    """alpha, u, x and y, with one sample a row."""
    with np.load(path) as file:
        alpha, u, x, y = (file[name].astype(np.float32) for name in ("alpha", "u", "x", "y"))
    return [alpha.repeat(u.shape[1], 0), u.reshape(-1, u.shape[2]), x, y.reshape(-1, len(x))]


def main() -> None:
    seconds, threads, out, train, *tests = sys.argv[1:]
    torch.set_num_threads(int(threads))
    dde.config.set_random_seed(0)
    torch.optim.Adam([torch.zeros(1)])  # its slow first import is start-up, not training
    alpha, u, x, y = read(train)
    clock = Clock(time.perf_counter(), float(seconds))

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

    y -= mean
    y /= std
    rows = inputs(alpha, u, x)
    sizes = [[values.shape[1], *[WIDTH] * (DEPTH + 1)] for values in rows]
    network = dde.nn.MIONetCartesianProd(*sizes, "gelu", "Glorot normal")
    model = dde.Model(Data(rows, y, inputs(alpha[:2], u[:2], x), y[:2]), network)
    model.compile("adam", lr=LEARNING_RATE, decay=("lambda", clock.rate))
    batch = tuple(map(min, BATCH, y.shape))
    model.train(iterations=10**9, batch_size=batch, display_every=10**9, callbacks=[clock])

    errors = []
    for path in tests:
        *arguments, truth = read(path)
        difference = model.predict(inputs(*arguments)) * std + mean - truth
        errors.append(np.mean(np.linalg.norm(difference, axis=1) / np.linalg.norm(truth, axis=1)))
    np.save(out, errors)


if __name__ == "__main__":
    main()
