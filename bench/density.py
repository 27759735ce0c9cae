"""Test error and step time against the density of theta, on one PDE family."""

import argparse
import statistics
import time

import torch

import mno_ext as mno
from mno_ext.models import OperatorModel
from mno_ext.problems import PDE_FAMILIES, generate

# A step's batch: tasks, inputs for each, and shared points.
TASKS, INPUTS, POINTS = 32, 8, 512


def step_milliseconds(models: list[OperatorModel], repeats: int = 30) -> list[float]:
    """The median time of forward, loss and backward for each model, taking them in turns."""
    like = models[0]
    alpha, u = (
        torch.randn(TASKS, 1, like.alpha_dim or 0),
        torch.randn(TASKS, INPUTS, like.u_dim or 0),
    )
    x, y = torch.rand(POINTS, like.x_dim), torch.randn(TASKS, INPUTS, POINTS)
    times: list[list[float]] = [[] for _ in models]
    for _ in range(repeats):
        for model, found in zip(models, times, strict=True):
            start = time.perf_counter()
            model(alpha, u, x, target=y, standardized=True).backward()
            found.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(found) for found in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=PDE_FAMILIES, default="conservation")
    parser.add_argument("--densities", nargs="+", type=float, default=[0.1, 0.03, 0.01, 0.003])
    parser.add_argument("--steps", type=int, default=2000, help="for each fit")
    parser.add_argument("--tasks", type=int, default=200)
    parser.add_argument("--test-tasks", type=int, default=80)
    parser.add_argument("--inputs", type=int, default=50, help="for each task")
    options = parser.parse_args()
    train = generate(options.family, tasks=options.tasks, inputs=options.inputs, seed=0)
    test = generate(options.family, tasks=options.test_tasks, inputs=options.inputs, seed=1)

    densities = [None, *options.densities]
    models = [mno.fit(train, steps=options.steps, density=d, progress=False) for d in densities]
    print(f"{options.family}, ranks {models[0].ranks}, {options.steps} steps\n")
    print("| Density | Entries of theta | Error, % | Step, ms |\n|---|---|---|---|")
    for density, model, step in zip(densities, models, step_milliseconds(models), strict=True):
        assert model.theta is not None
        error = 100 * mno.evaluate(model, test).relative_l2["mean"]
        print(f"| {density or 'dense'} | {model.theta.numel():,} | {error:.3g} | {step:.2f} |")


if __name__ == "__main__":
    main()
