"""The steps a second of a default fit, with its optimiser, batches and validations.

Each fit is planned for the default budget, and stopped once it has been timed for long enough.
"""

import argparse
import functools
import warnings

import torch
from timing import print_row

import mno_ext as mno
from mno_ext.training import FitWarning, fit_with_history

# The family, its tasks and inputs, and a model, which has its default size and batch.
CASES = [
    ("conservation", 150, 16, "modal"),
    ("conservation", 150, 16, "separable"),
    ("rough-burgers", 100, 4, "spectral"),
]


def measure(data: mno.Dataset, name: str, device: str, seconds: float) -> list[object]:
    times: list[float] = []

    def is_timed(_: mno.Surrogate, record: mno.training.Record) -> bool:
        times.append(record.seconds)
        return times[-1] - times[0] >= seconds

    _, history = fit_with_history(data, name, device=device, callback=is_timed, progress=False)
    first, last = history.records[0], history.records[-1]
    rate = (last.step - first.step) / (last.seconds - first.seconds)
    batch = " x ".join(map(str, history.settings["batch"].values()))
    return [f"{history.settings['parameters']:,}", batch, f"{rate:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=10, help="that each fit is timed for")
    options = parser.parse_args()
    warnings.simplefilter("ignore", FitWarning)  # a stopped fit is not a good one
    is_cpu = options.device == "cpu"
    place = f"{torch.get_num_threads()} threads" if is_cpu else torch.cuda.get_device_name()
    print(f"{place}, torch {torch.__version__}\n")
    print_row("Family", "Model", "Weights", "Batch", "Steps a second", header=True)
    generate = functools.cache(mno.problems.generate)
    for family, tasks, inputs, name in CASES:
        data = generate(family, tasks=tasks, inputs=inputs, seed=0)
        print_row(family, name, *measure(data, name, options.device, options.seconds))


if __name__ == "__main__":
    main()
