"""Training from a large HDF5 file: peak resident memory, and speed beside training in memory."""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from timing import print_row

import mno_ext as mno
from mno_ext.data import write_arrays
from mno_ext.training import fit_with_history

INPUTS, SENSORS, TIMES = 50, 128, 64


def write_family(path: Path, tasks: int, seed: int) -> None:
    """Saturated heat flow from four waves, with the tasks in order of their diffusivity."""
    rng = np.random.default_rng(seed)
    alpha = np.sort(rng.uniform(0.005, 0.05, (tasks, 1)), axis=0).astype(np.float32)
    t, x = (np.linspace(0, 1, count, dtype=np.float32) for count in (TIMES, SENSORS))
    k = np.pi * np.arange(1, 5, dtype=np.float32)[:, None]
    waves = np.sin(k * x)
    with write_arrays(path) as writer:
        writer.put("alpha", alpha)
        writer.put("x", np.stack(np.meshgrid(t, x, indexing="ij"), -1).reshape(-1, 2))
        writer.declare("u", (tasks, INPUTS, SENSORS), np.float32)
        writer.declare("y", (tasks, INPUTS, TIMES * SENSORS), np.float32)
        for diffusivity in alpha:
            amplitudes = rng.uniform(-1, 1, (INPUTS, len(k))).astype(np.float32)
            modes = np.exp(-diffusivity * k**2 * t)[..., None] * waves[:, None]
            writer.append("u", amplitudes @ waves)
            writer.append("y", np.tanh(amplitudes @ modes.reshape(len(k), -1)))


def train(path: Path, test: Path, steps: int, in_memory: bool) -> tuple[str, ...]:
    data = mno.load_data(path, in_memory=in_memory)
    start, start_cpu = time.perf_counter(), time.process_time()
    model, history = fit_with_history(data, "separable", steps=steps, progress=False)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - start_cpu
    first, last = history.records[0], history.records[-1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (
        f"{peak / (1e9 if sys.platform == 'darwin' else 1e9 / 1024):.2f}",
        f"{(last.step - first.step) / (last.seconds - first.seconds):.1f}",
        f"{seconds:.0f}",
        f"{cpu_seconds:.0f}",
        f"{mno.evaluate(model, mno.load_data(test)).relative_l2['mean']:.2%}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4.0, help="in memory, needs 2.5 times")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--folder", help="for the temporary file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        path, test = Path(folder, "train.h5"), Path(folder, "test.h5")
        write_family(path, round(arguments.gigabytes * 1e9 / (4 * INPUTS * TIMES * SENSORS)), 0)
        write_family(test, 20, seed=1)
        print(f"A file of {path.stat().st_size / 1e9:.2f} GB")
        print_row(
            "Data", "Peak GB", "Steps a second", "Seconds", "CPU seconds", "Error", header=True
        )
        for name, in_memory in (("On disk", False), ("In memory", True)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                print_row(
                    name, *fresh.submit(train, path, test, arguments.steps, in_memory).result()
                )


if __name__ == "__main__":
    main()
