"""Whether reported errors and bands hold on new runs, over many draws of the training runs.

python bench/held_out.py --seeds 8 --steps 200
"""

import argparse
import warnings

import numpy as np
import torch
from few_runs_sets import TUNING
from scipy.stats import spearmanr
from timing import print_row

import mno_ext as mno
from mno_ext.training import fit_with_history

TEST_RUNS, TEST_SEED = 300, 1000


def relative_error(predicted: torch.Tensor, y: torch.Tensor) -> float:
    return float(((predicted - y).norm(dim=1) / y.norm(dim=1)).mean())


def measure(name: str, seed: int, options: argparse.Namespace) -> list[float]:
    """The reported error and the true one, the share covered, and two rank correlations."""
    study = TUNING[name]
    (data, _), (test, _) = study.data(study.runs, seed), study.data(TEST_RUNS, TEST_SEED + seed)
    model, history = fit_with_history(
        data, options.model, steps=options.steps, seed=seed, coverage=0.9, progress=False
    )
    known = history.out_of_fold
    reported = relative_error(known.y, torch.atleast_3d(data.take(known.samples).y))
    predicted, low, high, y = map(torch.atleast_3d, (*mno.predict_band(model, test), test.y))
    kept = high.isfinite().all(1).all(1)  # an unsupported run has no finite band
    errors, widths = (predicted - y).abs()[kept], (high - low)[kept]
    ranks = [
        np.mean([spearmanr(w.flatten(), e.flatten())[0] for w, e in zip(*pair, strict=True)])
        for pair in ((widths.unbind(2), errors.unbind(2)), (widths.mean(1).T, errors.mean(1).T))
    ]
    covered = float(((low <= y) & (y <= high))[kept].double().mean())
    return [reported, relative_error(predicted, y), covered, *ranks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=TUNING, default=list(TUNING))
    parser.add_argument("--model", choices=("kernel", "auto"), default="kernel")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    warnings.simplefilter("ignore", mno.analysis.PredictionWarning)
    titles = "Set", "Reported over true error", "Covered", "Rank, points", "Rank, runs"
    print_row(*titles, header=True)
    for name in options.sets:
        found = np.array([measure(name, seed, options) for seed in range(options.seeds)]).T
        ratios, covered = found[0] / found[1], 100 * found[2]
        print_row(
            name,
            f"{found[0].sum() / found[1].sum():.2f} ({ratios.min():.2f} to {ratios.max():.2f})",
            f"{covered.mean():.0f}% ({covered.min():.0f} to {covered.max():.0f})",
            *(f"{each.mean():.2f}" for each in found[3:]),
        )


if __name__ == "__main__":
    main()
