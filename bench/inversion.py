"""Error, time and interval coverage of `invert` on new tasks from a family's solver.

mno generate klein-gordon --out train.npz
mno train train.npz --out run
python bench/inversion.py run/model.safetensors
"""

import argparse
import statistics
import time
import warnings

import torch
from timing import print_row

import mno_ext as mno
from mno_ext import problems
from mno_ext.analysis.inversion.posterior import invert

# Experiments, readings of each, and noise. In the last, the model's error is all there is.
SETTINGS = [(3, 20, 0.01), (3, 20, 0.001), (3, 1000, 0.0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a model file trained on the family")
    parser.add_argument("--family", choices=problems.FAMILIES, default="klein-gordon")
    parser.add_argument("--tasks", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1234, help="not that of the training data")
    arguments = parser.parse_args()
    model = mno.load(arguments.model)
    data = problems.generate(arguments.family, tasks=arguments.tasks, inputs=3, seed=arguments.seed)
    generator = torch.Generator().manual_seed(arguments.seed)

    def cells(values: torch.Tensor, form: str) -> str:
        """Each scalar parameter, or the mean over a function's sensors."""
        shown = values if len(values) <= 8 else values.mean()[None]
        return ", ".join(format(value, form) for value in shown.tolist())

    columns = "Mean error", "Half-width", "90% intervals cover", "Warned", "CPU seconds"
    print_row("Readings", "Noise", *columns, header=True)
    for inputs, readings, noise in SETTINGS:
        errors, widths, covered, seconds, warned = [], [], [], [], 0
        for alpha, u, y in zip(data.alpha, data.u[:, :inputs], data.y[:, :inputs], strict=True):
            where = torch.rand(y.shape, generator=generator).argsort()[:, :readings]
            observed = y.gather(1, where) + noise * torch.randn(where.shape, generator=generator)
            start = time.process_time()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                found = invert(model, u, data.x[where], observed, noise=noise)
            seconds.append(time.process_time() - start)
            warned += bool(caught)
            errors.append((found.alpha - alpha).abs())
            widths.append((found.high - found.low) / 2)
            covered.append(((found.low <= alpha) & (alpha <= found.high)).double())
        error, width, share = (torch.stack(each).mean(0) for each in (errors, widths, covered))
        print_row(
            *(f"{inputs} x {readings}", noise, cells(error, ".2g"), cells(width, ".2g")),
            *(cells(share, ".0%"), warned, f"{statistics.median(seconds):.2g}"),
        )


if __name__ == "__main__":
    main()
