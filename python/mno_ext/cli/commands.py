"""One function a command. Its docstring is the command's help."""

import json
import math
import warnings
from argparse import Namespace
from pathlib import Path

from tqdm import tqdm

from mno_ext import analysis, load, ops, problems, save
from mno_ext.cli.outputs import HISTORY_FILE, MODEL_FILE, error_table, prepare_outputs
from mno_ext.data import load_data, save_data
from mno_ext.data.files import save_arrays
from mno_ext.models import OperatorModel, self_check
from mno_ext.training import History, fit_with_history

# The table after training looks at about this many values of y at most, to stay quick.
_REPORT_VALUES = 1 << 22


def info(arguments: Namespace) -> int:
    """Show the back ends, instruction set and threads in use."""
    facts = ops.describe()
    for name, value in facts.items():
        print(f"{name:<{max(map(len, facts))}}  {value}")
    if not arguments.check:
        return 0
    results = self_check()
    print()
    for result in results:
        print(
            f"{'ok' if result.passed else 'FAILED':<8}{result.backend:<16}{result.model:<24}"
            f"error {result.error:.1e}, tolerance {result.tolerance:.0e}"
        )
    return 0 if all(result.passed for result in results) else 1


def generate(arguments: Namespace) -> None:
    """Solve a benchmark family and write a data file."""
    prepare_outputs(arguments.out, overwrite=arguments.overwrite)
    with tqdm(desc="Solving", total=arguments.tasks * arguments.inputs, delay=1) as bar:
        data = problems.generate(
            arguments.family,
            tasks=arguments.tasks,
            inputs=arguments.inputs,
            seed=arguments.seed,
            out_of_distribution=arguments.out_of_distribution,
            progress=bar.update,
        )
    save_data(data, arguments.out, arguments.overwrite)
    print(f"Wrote {arguments.out}: {data}")


def train(arguments: Namespace) -> None:
    """Fit a model to a data file."""
    data = load_data(arguments.data)
    folder = arguments.out
    prepare_outputs(folder / MODEL_FILE, folder / HISTORY_FILE, overwrite=arguments.overwrite)
    model, history = fit_with_history(
        data,
        arguments.model,
        seconds=arguments.seconds,
        steps=arguments.steps,
        seed=arguments.seed,
        device=arguments.device,
        learning_rate=arguments.learning_rate,
        progress=not arguments.quiet,
        clip=arguments.clip,
    )
    save_run(model, history, folder, arguments.overwrite)

    samples = history.split.validation
    stride = math.ceil(len(samples) * data.points / _REPORT_VALUES)
    print(f"\nOn {history.split.description}:")
    with warnings.catch_warnings():  # held-out samples may well lie beyond the others
        warnings.simplefilter("ignore", analysis.PredictionWarning)
        print(error_table(analysis.evaluate(model, data, samples[::stride])))


def save_run(model: OperatorModel, history: History, folder: Path, overwrite: bool) -> None:
    save(model, folder / MODEL_FILE, overwrite=overwrite)
    history.save(folder / HISTORY_FILE, overwrite)
    last = history.records[-1]
    print(f"Trained {last.step} steps in {last.seconds:.1f} s; step {history.best.step} was best.")
    print(f"Wrote {folder / MODEL_FILE} and {folder / HISTORY_FILE}")


def evaluate(arguments: Namespace) -> None:
    """Measure a model's error on a data file."""
    evaluation = analysis.evaluate(_load_model(arguments), load_data(arguments.data))
    if arguments.json:
        print(json.dumps(evaluation.to_dict(), indent=2, allow_nan=False))
    else:
        print(error_table(evaluation))


def predict(arguments: Namespace) -> None:
    """Write a model's predictions for a data file."""
    model, data = _load_model(arguments), load_data(arguments.data)
    prepare_outputs(arguments.out, overwrite=arguments.overwrite)
    y = analysis.predict(model, data)
    save_arrays({"y": y.numpy()}, arguments.out, arguments.overwrite)
    print(f"Wrote {arguments.out}: y={tuple(y.shape)}")


def _load_model(arguments: Namespace) -> OperatorModel:
    path = arguments.model
    return load(path / MODEL_FILE if path.is_dir() else path).to(arguments.device)
