"""The paper's two messages, and tasks against inputs. Prints the tables of docs/studies.md."""

import argparse
import time
import warnings
from typing import Any

import numpy as np
import torch

import mno_ext as mno
from mno_ext.analysis import Evaluation, PredictionWarning, Study, study
from mno_ext.analysis.evaluation import percent
from mno_ext.analysis.studies import mean_interval, ratio_interval
from mno_ext.analysis.studies.results import markdown_table
from mno_ext.problems import FAMILIES, sample
from mno_ext.training import fit_with_history

# In the first the tasks differ in five coefficients; in the second each has its own kernel.
STUDIED = ("reaction-advection", "integral")
# About equally many parameters. MNO spends them on P x H outputs, the separable form on theta.
SIZES: dict[str, dict[str, Any]] = {
    "separable": {"ranks": (8, 32, 32), "width": 32},
    "mno": {"ranks": (4, 32), "width": 34},
    "deeponet": {"ranks": (64,), "width": 46},
}
# So few tasks that `fit` validates on inputs, and trains on every task.
TASKS, INPUTS, TEST_INPUTS = 6, 32, 64

Rows = list[list[str]]


def alone(data: mno.Dataset, inputs: slice) -> mno.Dataset:
    """Some inputs of a one-task set, without the alpha that a separate model has no use for."""
    assert data.u is not None and data.y is not None
    return mno.Dataset(u=data.u[0, inputs], x=data.x, y=data.y[0, inputs], u_shape=data.u_shape)


def sharing(family: str, repeats: int, steps: int) -> Rows:
    """One model for all tasks against a model for one task, on new inputs of that task."""
    total = TASKS * INPUTS
    results: dict[str, list[Evaluation]] = {}
    for seed in range(repeats):
        # Under one seed, the two sets have the same first task, and its first inputs too.
        several = sample(FAMILIES[family], n_alpha=TASKS, n_u=INPUTS, seed=seed)
        one = sample(FAMILIES[family], n_alpha=1, n_u=total + TEST_INPUTS, seed=seed)
        assert torch.equal(several.block(0, INPUTS).y, one.block(0, INPUTS).y)
        with_task = mno.Dataset(**one.block(total, len(one))._asdict())
        without_task = alone(one, slice(total, None))
        arms = {
            f"shared, {TASKS} tasks x {INPUTS} inputs": (several, with_task),
            f"separate, {INPUTS} inputs": (alone(one, slice(INPUTS)), without_task),
            f"separate, {total} inputs": (alone(one, slice(total)), without_task),
        }
        for name, (data, test) in arms.items():
            model, history = fit_with_history(
                data, steps=steps, seed=seed, progress=False, **SIZES["separable"]
            )
            assert history.split.held_out == "inputs"
            results.setdefault(name, []).append(mno.evaluate(model, test))
    errors = {name: [each.rmse**2 for each in found] for name, found in results.items()}
    shared = next(iter(errors.values()))
    return [
        [
            name,
            percent(float(np.mean([each.errors.mean() for each in found]))),
            f"{mean_interval(errors[name]):.2g}",
            "" if errors[name] is shared else f"{ratio_interval(errors[name], shared):.2f}",
        ]
        for name, found in results.items()
    ]


def architectures(studies: dict[str, Study]) -> Rows:
    """Each model in the base setting, on the same training and test sets."""
    rows = []
    for model, found in studies.items():
        base = found.rows()[-1]
        ratio = ratio_interval(found.errors(), studies["deeponet"].errors())
        figures = f"{base['parameters']:,}", percent(base["relative_l2"]), f"{found.estimate():.2g}"
        rows.append([f"`{model}`", *figures, "" if model == "deeponet" else f"{ratio:.2f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--steps", type=int, default=700)
    budget = vars(parser.parse_args())
    warnings.simplefilter("ignore", PredictionWarning)
    torch.set_num_threads(1)
    shared = [["Family", "Model", "Relative L2", "Squared error", "Ratio to shared"]]
    rivals = [
        ["Family", "Model", "Parameters", "Relative L2", "Squared error", "Ratio to DeepONet"]
    ]
    answers = [["Family", "Doubling the tasks", "Doubling the inputs", "Answer"]]
    for family in STUDIED:
        label, studies = f"`{family}`", {}
        for model, sizes in SIZES.items():
            sweep = {"n_alpha": [16], "n_u": [8]} if model == "separable" else {}
            studies[model] = study(
                family, sweep, n_alpha=32, n_u=16, model=model, **budget, **sizes
            )
        advice = studies["separable"].advice
        answers.append([label, f"{advice.tasks:.2f}", f"{advice.inputs:.2f}", advice.choice])
        rivals += [[label, *row] for row in architectures(studies)]
        shared += [[label, *row] for row in sharing(family, **budget)]
    print(*map(markdown_table, (shared, rivals, answers)), sep="\n\n")
    print(f"\n{time.process_time():.0f} processor seconds")


if __name__ == "__main__":
    main()
