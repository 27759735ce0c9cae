"""Errors from a few dozen runs: our defaults against a tuned Gaussian process from scikit-learn.

An error is the mean relative L2 error on new runs, against the truth without noise; with several
channels, the geometric mean of theirs. A ratio below 1 favours us. With --bands, "covered" is the
share of new values inside the 90% band, and the rank correlations are Spearman's, between the
band's width and the error: over all points, and over the RMS of each run.
"""

import argparse
import statistics
import time
import warnings
from pathlib import Path

import numpy as np
from few_runs_peer import cached_prediction
from few_runs_sets import HELD_OUT, STUDIES, TEST_RUNS, TUNING
from scipy.stats import spearmanr
from timing import print_row

import mno_ext as mno

GROUPS = {"tuning": TUNING, "held-out": HELD_OUT}


def error(predicted: np.ndarray, truth: np.ndarray) -> float:
    errors = np.linalg.norm(predicted - truth, axis=1) / np.linalg.norm(truth, axis=1)
    return statistics.geometric_mean(np.ma.masked_invalid(errors).mean(0))


def band_figures(band: np.ndarray, observed: np.ndarray) -> list[float]:
    """The coverage and the two rank correlations, over the runs whose band is finite."""
    finite = np.isfinite(band).all((0, 2, 3))
    (y, low, high), observed = band[:, finite], observed[finite]
    pairs = np.moveaxis(np.stack([high - low, abs(y - observed)]), 3, 0)  # (C, 2, S, J)
    by_point = [spearmanr(*pair.reshape(2, -1))[0] for pair in pairs]
    by_run = [spearmanr(*np.linalg.norm(pair, axis=2))[0] for pair in pairs]
    slack = 1e-9 * abs(observed).max((0, 1))  # where every run has the same value
    covered = (low - slack <= observed) & (observed <= high + slack)
    return [covered.mean(), np.mean(by_point), np.mean(by_run)]


def measure(train, test, truth, seed: int, arguments: argparse.Namespace) -> list[float]:
    """Our error, the peer's, our seconds, and then the figures of our bands and of the peer's."""
    options = {name: getattr(arguments, name) for name in ("model", "seconds", "coverage")}
    options = {name: value for name, value in options.items() if value is not None}
    peer = cached_prediction(train, test, arguments.cache)
    if arguments.peer_only:
        return [np.nan, error(peer[0], truth), 0]
    start = time.perf_counter()
    model = mno.fit(train, seed=seed, progress=False, **options)
    seconds = time.perf_counter() - start
    ours = mno.predict_band(model, test) if arguments.coverage else [mno.predict(model, test)]
    ours = np.stack([each.numpy().reshape(truth.shape) for each in ours])
    figures = [error(ours[0], truth), error(peer[0], truth), seconds]
    for band in (ours, peer) if arguments.coverage else ():
        figures += band_figures(band, test.y.numpy().reshape(truth.shape))
    return figures


def cases(arguments: argparse.Namespace):
    """Each set's name, with its training data, test data and truth for each seed."""
    seeds = range(arguments.seeds)
    for word in arguments.sets or ([] if arguments.files else GROUPS):
        for name in GROUPS.get(word, [word]):
            study = STUDIES[name]
            test = study.data(TEST_RUNS, 1000)
            yield name, [(study.data(study.runs, seed)[0], *test) for seed in seeds]
    for paths in arguments.files:
        train, test = map(mno.load_data, paths)
        test = test.aligned_to(train.schema)
        truth = np.atleast_3d(test.block(0, len(test)).y.double().numpy())
        yield paths[0].stem, [(train, test, truth) for _ in seeds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=[*GROUPS, *STUDIES], help="default: all")
    parser.add_argument(
        "--files", nargs=2, metavar=("TRAIN", "TEST"), type=Path, action="append", default=[]
    )
    parser.add_argument("--model", help="default: that of fit")
    parser.add_argument("--seconds", type=float, help="default: that of fit")
    parser.add_argument("--seeds", type=int, default=1, help="training sets of each kind")
    parser.add_argument("--bands", dest="coverage", action="store_const", const=0.9)
    parser.add_argument("--peer-only", action="store_true", help="only fill the cache")
    cache = Path.home() / ".cache" / "mno-ext" / "few-runs"
    parser.add_argument("--cache", type=Path, default=cache, help="of the peer's predictions")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")

    bands = ["Covered", "Rank, points", "Rank, runs"] if arguments.coverage else []
    headings = ["Set", "Runs", "Ours", "Process", "Ratio", "Seconds"]
    print_row(*headings, *(f"{each} (process)" for each in bands), header=True)
    ratios = []
    for name, repeats in cases(arguments):
        found = [measure(*each, seed, arguments) for seed, each in enumerate(repeats)]
        ours, theirs, seconds, *rest = np.mean(found, 0)
        ratios.append(ours / theirs)
        cells = [
            f"{100 * ours:.3g}%",
            f"{100 * theirs:.3g}%",
            f"{ratios[-1]:.2f}",
            f"{seconds:.1f}",
        ]
        cells += [f"{a:.2f} ({b:.2f})" for a, b in zip(rest[:3], rest[3:], strict=True)]
        print_row(name, len(repeats[0][0]), *cells)
    print(
        f"\nRatio: mean {np.mean(ratios):.2f}, geometric mean {np.exp(np.log(ratios).mean()):.2f}, "
        f"worst {max(ratios):.2f}"
    )


if __name__ == "__main__":
    main()
