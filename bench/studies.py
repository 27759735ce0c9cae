"""The paper's two messages, and tasks against inputs. Prints the tables of docs/studies.md."""

import argparse
import time
import warnings

import numpy as np
import torch

import mno_ext as mno
from mno_ext.analysis import PredictionWarning, study
from mno_ext.analysis.evaluation import percent
from mno_ext.analysis.studies import mean_interval, ratio_interval
from mno_ext.analysis.studies.results import markdown_table
from mno_ext.problems import FAMILIES, sample

# In the first the tasks differ by 10% in three coefficients; in the second each has its own kernel.
STUDIED = ("klein-gordon", "integral")
SMALL = {"ranks": (8, 32, 32), "width": 32}
# About equally many parameters. MNO spends them on P x H outputs, the separable form on theta.
RIVALS = {
    "separable": SMALL,
    "mno": {"ranks": (4, 32), "width": 34},
    "deeponet": {"ranks": (64,), "width": 42},
}
TASKS, INPUTS, TEST_INPUTS = 8, 32, 64


def part(data: mno.Dataset, inputs: slice) -> mno.Dataset:
    """Some inputs of a one-task set, without the alpha that a separate model has no use for."""
    return mno.Dataset(u=data.u[0, inputs], x=data.x, y=data.y[0, inputs], u_shape=data.u_shape)


def sharing(repeats: int, steps: int) -> str:
    """One model for all tasks against a model for one task, on new inputs of that task."""
    total = TASKS * INPUTS
    rows = [["Family", "Model", "Relative L2", "Squared error", "Ratio to shared"]]
    for family in STUDIED:
        results: dict[str, list] = {}
        for seed in range(repeats):
            # Under one seed, the two sets have the same first task, and its first inputs too.
            several = sample(FAMILIES[family], n_alpha=TASKS, n_u=INPUTS, seed=seed)
            one = sample(FAMILIES[family], n_alpha=1, n_u=total + TEST_INPUTS, seed=seed)
            assert torch.equal(several.alpha[0], one.alpha[0])
            test = part(one, slice(total, None))
            with_task = mno.Dataset(alpha=one.alpha, u=test.u[None], x=test.x, y=test.y[None])
            arms = {
                f"shared, {TASKS} tasks x {INPUTS} inputs": (several, with_task),
                f"separate, {INPUTS} inputs": (part(one, slice(INPUTS)), test),
                f"separate, {total} inputs": (part(one, slice(total)), test),
            }
            for name, (data, held) in arms.items():
                model, history = mno.training.fit_with_history(
                    data, steps=steps, seed=seed, progress=False, **SMALL
                )
                assert 0 in history.split.train or data is not several, "its task was held out"
                results.setdefault(name, []).append(mno.evaluate(model, held))
        errors = {name: [e.rmse**2 for e in found] for name, found in results.items()}
        shared = next(iter(errors.values()))
        for name, found in results.items():
            ratio = "" if errors[name] is shared else f"{ratio_interval(errors[name], shared):.2f}"
            relative = percent(np.mean([e.relative_l2["mean"] for e in found]))
            rows.append(
                [f"`{family}`", name, relative, f"{mean_interval(errors[name]):.2g}", ratio]
            )
    return markdown_table(rows)


def architectures(repeats: int, steps: int) -> str:
    """The two MNO forms and concatenated DeepONet, on the same training and test sets."""
    rows = [["Family", "Model", "Parameters", "Relative L2", "Squared error", "Ratio to DeepONet"]]
    for family in STUDIED:
        found = {
            model: study(family, {}, model=model, repeats=repeats, steps=steps, progress=False, **a)
            for model, a in RIVALS.items()
        }
        for model, result in found.items():
            (row,) = result.rows()
            ratio = ratio_interval(result.errors(), found["deeponet"].errors())
            rows.append(
                [
                    f"`{family}`",
                    f"`{model}`",
                    f"{row['parameters']:,}",
                    percent(row["relative_l2"]),
                    f"{result.estimate():.2g}",
                    "" if model == "deeponet" else f"{ratio:.2f}",
                ]
            )
    return markdown_table(rows)


def next_samples(repeats: int, steps: int) -> str:
    """What `mno study` advises."""
    rows = [["Family", "Doubling the tasks", "Doubling the inputs", "Answer"]]
    for family in STUDIED:
        sweep = {"n_alpha": [16, 32], "n_u": [8, 16]}
        advice = study(family, sweep, repeats=repeats, steps=steps, progress=False, **SMALL).advice
        rows.append([f"`{family}`", f"{advice.tasks:.2f}", f"{advice.inputs:.2f}", advice.choice])
    return markdown_table(rows)


def main() -> None:
    parts = {run.__name__: run for run in (sharing, architectures, next_samples)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--steps", type=int, default=800)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", PredictionWarning)
    torch.set_num_threads(1)
    for name in [arguments.only] if arguments.only else parts:
        start = time.process_time()
        table = parts[name](arguments.repeats, arguments.steps)
        print(f"<!-- {name}: {time.process_time() - start:.0f} s -->\n{table}\n", flush=True)


if __name__ == "__main__":
    main()
