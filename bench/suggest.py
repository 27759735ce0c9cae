"""Do suggested runs reach an error sooner than a space-filling design does?

One study starts from a Latin hypercube and adds rounds of suggested runs. Its rival is a new
optimised Latin hypercube of each size, as if that size had been planned from the start. Errors are
geometric means over the seeds, and the runs that the rival needs are read off its fitted power law.
"""

import argparse
import warnings

import numpy as np
import torch
from few_runs import GROUPS, error
from few_runs_sets import STUDIES, TEST_RUNS
from scipy.stats import qmc
from timing import print_row

import mno_ext as mno
from mno_ext.training.kernel.building import fit_kernel

START, COUNT, ROUNDS = 20, 8, 4
RIVAL_SIZES = (36, START + COUNT * ROUNDS, 76)


def unit_of(study, table: dict) -> np.ndarray:
    columns = []
    for name, span in study.ranges.items():
        if isinstance(span, list):
            columns.append([(span.index(label) + 0.5) / len(span) for label in table[name]])
        else:
            scale = np.log if span[2:] else np.array
            columns.append((scale(table[name]) - scale(span[0])) / np.ptp(scale(span[:2])))
    return np.transpose(columns)


def errors(study, seed: int, seconds: float) -> list[float]:
    """After the last round, and then the rival's at each size."""
    test, truth = study.data(TEST_RUNS, 1000)

    def design(runs: int) -> np.ndarray:
        engine = qmc.LatinHypercube(len(study.ranges), optimization="random-cd", seed=seed)
        return engine.random(runs)

    def fitted(unit: np.ndarray) -> mno.Surrogate:
        """The kernel model without the cross-validation, which would only estimate its error."""
        data = study.at(unit, seed)[0]
        model = fit_kernel(data, torch.arange(len(data)), seconds)
        mno.set_support(model, data)
        return model

    unit = design(START)
    for number in range(ROUNDS):
        found = mno.suggest(fitted(unit), COUNT, seed=ROUNDS * seed + number)
        unit = np.vstack([unit, unit_of(study, found.table)])
    models = map(fitted, [unit, *map(design, RIVAL_SIZES)])
    return [error(mno.predict(m, test).numpy().reshape(truth.shape), truth) for m in models]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=[*GROUPS, *STUDIES], default=["held-out"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.7, help="of each fit")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    runs = RIVAL_SIZES[1]
    headings = f"{runs} runs, suggested", f"{runs} runs, space-filling", "Seeds won"
    print_row("Set", *headings, "Space-filling runs for our error", header=True)
    for name in (name for word in arguments.sets for name in GROUPS.get(word, [word])):
        if (study := STUDIES[name]).has_input:
            continue
        found = np.log([errors(study, seed, arguments.seconds) for seed in range(arguments.seeds)])
        ours, *theirs = found.mean(0)
        slope = np.polyfit(np.log(RIVAL_SIZES), theirs, 1)[0]
        needed = runs * np.exp((ours - theirs[1]) / slope) if slope < 0 else np.nan
        won = f"{(found[:, 0] < found[:, 2]).sum()} of {len(found)}"
        print_row(
            name, *(f"{100 * np.exp(e):.3g}%" for e in (ours, theirs[1])), won, f"{needed:.0f}"
        )


if __name__ == "__main__":
    main()
