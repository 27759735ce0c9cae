"""The share of points that 90% bands cover on new tasks, over random calibration sets."""

import argparse

import torch
from timing import print_row

import mno_ext as mno
from mno_ext import problems
from mno_ext.training import calibrate

TASKS, INPUTS = 200, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model file trained on the family")
    parser.add_argument("--family", choices=problems.FAMILIES, default="klein-gordon")
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1234, help="not that of the training data")
    arguments = parser.parse_args()
    model = mno.load(arguments.model)
    data = problems.generate(arguments.family, tasks=TASKS, inputs=INPUTS, seed=arguments.seed)
    errors, samples = (mno.predict(model, data) - data.y).abs(), torch.arange(len(data))
    torch.manual_seed(arguments.seed)
    print_row("Calibration tasks", "Mean coverage", "Least", "Most", header=True)
    for count in (19, 29, 60):
        shares = []
        for _ in range(arguments.splits):
            order = torch.randperm(TASKS)
            chosen = samples.view(TASKS, -1)[order[:count]].flatten()
            bands = calibrate(model, data, 0.9, chosen, constant=True)
            shares.append(float((errors[order[count:]] <= bands.half_width).float().mean()))
        summary = sum(shares) / len(shares), min(shares), max(shares)
        print_row(count, *(f"{share:.1%}" for share in summary))


if __name__ == "__main__":
    main()
