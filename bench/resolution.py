"""A spectral model's test error at other resolutions than it was trained on.

python bench/resolution.py --steps 1000
"""

import argparse
import warnings

from timing import print_row

import mno_ext as mno
from mno_ext.problems import FAMILIES, generate

RESOLUTIONS = {"rough-burgers": (64, 128, 256), "vorticity": (16, 32, 48), "darcy": (15, 29, 85)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps
    warnings.simplefilter("ignore", mno.analysis.PredictionWarning)
    print_row("Family", "Coarser", "As in training", "Finer", header=True)
    for name, resolutions in RESOLUTIONS.items():
        model = mno.fit(generate(name, seed=0), "spectral", steps=steps, progress=False)
        tasks, inputs = FAMILIES[name].test
        cells = []
        for size in resolutions:
            test = generate(name, tasks=tasks, inputs=inputs, seed=1, resolution=size)
            try:
                cells.append(f"{100 * mno.evaluate(model, test).relative_l2['mean']:.3g} at {size}")
            except ValueError as error:
                cells.append(f"At {size}: {error}")
        print_row(f"`{name}`", *cells)


if __name__ == "__main__":
    main()
