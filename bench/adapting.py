"""A trained model adapted to tasks beyond its range, beside other ways to use the same samples.

The error on the old tasks is in parentheses.
"""

import argparse
import warnings

from timing import print_row

import mno_ext as mno
from mno_ext import problems
from mno_ext.analysis import PredictionWarning

INPUTS, TEST_INPUTS = 10, 10
OLD_TASKS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model file trained on the family")
    parser.add_argument("--family", choices=problems.FAMILIES, default="klein-gordon")
    parser.add_argument("--tasks", type=int, nargs="+", default=[1, 3, 20])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1234)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", PredictionWarning)
    options = {"steps": arguments.steps, "progress": False}
    old = problems.generate(arguments.family, tasks=OLD_TASKS, inputs=INPUTS, seed=arguments.seed)
    print_row("New tasks", "As saved", "From scratch", "With forget", "Adapted", header=True)
    for tasks in arguments.tasks:
        sizes = {"tasks": tasks, "inputs": INPUTS + TEST_INPUTS, "seed": arguments.seed}
        data = problems.generate(arguments.family, **sizes, out_of_distribution=True)
        few, test = (
            mno.Dataset(alpha=data.alpha, u=data.u[:, part], x=data.x, y=data.y[:, part])
            for part in (slice(INPUTS), slice(INPUTS, None))
        )
        models = (
            mno.load(arguments.model),
            mno.fit(few, "separable", **options),
            mno.fit(few, mno.load(arguments.model), forget=True, **options),
            mno.fit(few, mno.load(arguments.model), **options),
        )
        errors = [[mno.evaluate(m, d).relative_l2["mean"] for d in (test, old)] for m in models]
        print_row(tasks, *(f"{new:.2%} ({kept:.2%})" for new, kept in errors))


if __name__ == "__main__":
    main()
