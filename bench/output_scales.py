"""Errors on outputs that span decades, on a linear scale and on the one that `fit` chooses."""

import argparse
import sys
import warnings
from pathlib import Path

import mno_ext as mno

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import decade_cases as cases

PROBLEMS = {
    "Positive, over four decades": cases.positive,
    "The same, with zeros at the boundary": cases.with_boundary,
    "One negative number, over four decades": cases.scalar,
    "The heat equation, with amplitudes over four decades": cases.amplitudes,
    "`sin(a x) / k`, with `k` over four decades": cases.inverse,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    warnings.simplefilter("ignore")  # a linear scale may do no better than the mean
    print("| Output | Linear | Chosen | Its error |\n|---|---|---|---|")
    for name, case in PROBLEMS.items():
        train, test = mno.Dataset(**case(400, 0)), mno.Dataset(**case(200, 1))
        models = [
            mno.fit(train, "separable", steps=steps, output_scale=s, progress=False)
            for s in ("linear", "auto")
        ]
        linear, chosen = (100 * mno.evaluate(each, test).relative_l2["mean"] for each in models)
        print(
            f"| {name} | {linear:.0f}% | `{models[1].scaling.output_kinds()[0]}` | {chosen:.2g}% |"
        )


if __name__ == "__main__":
    main()
