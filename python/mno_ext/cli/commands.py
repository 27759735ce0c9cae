"""One function a command. Its docstring is the command's help."""

import json
import warnings
from argparse import Namespace
from pathlib import Path

from tqdm import tqdm

from mno_ext import analysis, load, ops, problems, save
from mno_ext.analysis.comparison import validate
from mno_ext.analysis.prediction import write_predictions
from mno_ext.analysis.studies.folder import FILES as STUDY_FILES
from mno_ext.cli.outputs import (
    HISTORY_FILE,
    MODEL_FILE,
    REPORT_FILE,
    RUN_FILES,
    error_table,
    prepare_outputs,
)
from mno_ext.data import Dataset, load_data
from mno_ext.models import OperatorModel, self_check
from mno_ext.problems.sampling import write_samples
from mno_ext.training import History, fit_with_history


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
        shapes = write_samples(
            problems.FAMILIES[arguments.family],
            arguments.out,
            n_alpha=arguments.tasks,
            n_u=arguments.inputs,
            seed=arguments.seed,
            out_of_distribution=arguments.out_of_distribution,
            overwrite=arguments.overwrite,
            progress=bar.update,
        )
    print(f"Wrote {arguments.out}: {', '.join(f'{k}={shape}' for k, shape in shapes.items())}")


def train(arguments: Namespace) -> None:
    """Fit a model to a data file."""
    data = load_data(arguments.data)
    folder = arguments.out
    prepare_outputs(*(folder / name for name in RUN_FILES), overwrite=arguments.overwrite)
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
        **({} if arguments.density is None else {"density": arguments.density}),
    )
    model.remember_grids(data.alpha_shape, data.u_shape)
    save_run(model, history, folder, arguments.overwrite)
    report = (
        None
        if arguments.no_report
        else report_run(model, data, history, folder, arguments.data.name)
    )
    evaluation = validate(model, data, history.split) if report is None else report.model
    print(f"\nOn {history.split.description}:\n{error_table(evaluation)}")
    if report is not None:
        print(f"\n{report.verdict}")


def save_run(model: OperatorModel, history: History, folder: Path, overwrite: bool) -> None:
    save(model, folder / MODEL_FILE, overwrite=overwrite)
    history.save(folder / HISTORY_FILE, overwrite)
    if overwrite:  # a page about the replaced model would mislead
        (folder / REPORT_FILE).unlink(missing_ok=True)
    last = history.records[-1]
    print(f"Trained {last.step} steps in {last.seconds:.1f} s; step {history.best.step} was best.")
    print(f"Wrote {folder / MODEL_FILE} and {folder / HISTORY_FILE}")


def report_run(
    model: OperatorModel, data: Dataset, history: History, folder: Path, name: str
) -> analysis.Comparison | None:
    """Write the page of a run that is already saved, so that a failure costs only the page."""
    try:
        title = f"Training report: {name}"
        comparison = analysis.write_report(model, data, history, folder / REPORT_FILE, title=title)
    except Exception as error:
        message = f"the model is saved, but its report failed: {type(error).__name__}: {error}"
        warnings.warn(message, stacklevel=1)
        return None
    print(f"Wrote {folder / REPORT_FILE}")
    return comparison


def evaluate(arguments: Namespace) -> None:
    """Measure a model's error on a data file."""
    evaluation = analysis.evaluate(_load_model(arguments), load_data(arguments.data))
    if arguments.json:
        print(json.dumps(evaluation.to_dict(), indent=2, allow_nan=False))
    else:
        print(error_table(evaluation))


def predict(arguments: Namespace) -> None:
    """Write a model's predictions for a data file."""
    if arguments.out.exists() and arguments.out.samefile(arguments.data):
        raise ValueError(
            f"{arguments.out} is the data, and would keep only y; choose another --out"
        )
    model, data = _load_model(arguments), load_data(arguments.data)
    prepare_outputs(arguments.out, overwrite=arguments.overwrite)
    shape = write_predictions(model, data, arguments.out, arguments.overwrite)
    print(f"Wrote {arguments.out}: y={shape}")


def study(arguments: Namespace) -> None:
    """Measure how the error changes with tasks, inputs, points, noise or model size."""
    source, folder = arguments.source, arguments.out
    if source not in problems.FAMILIES:
        if not Path(source).exists():
            raise ValueError(f"{source} is no file, nor one of {', '.join(problems.FAMILIES)}")
        source = load_data(source)
    sweep = dict(arguments.sweep or ())
    if len(sweep) < len(arguments.sweep or ()):
        raise ValueError("--sweep names a quantity twice; give its values in one list")
    result = analysis.study(
        source,
        sweep or None,
        n_alpha=arguments.tasks,
        n_u=arguments.inputs,
        n_x=arguments.points,
        noise=arguments.noise,
        width=arguments.width,
        model=arguments.model,
        repeats=arguments.repeats,
        steps=arguments.steps,
        seed=arguments.seed,
        out=folder,
        resume=arguments.resume,
        overwrite=arguments.overwrite,
        device=arguments.device,
        progress=not arguments.quiet,
    )
    print(f"{result}\n\nWrote {', '.join(STUDY_FILES)} in {folder}")


def _load_model(arguments: Namespace) -> OperatorModel:
    path = arguments.model
    return load(path / MODEL_FILE if path.is_dir() else path).to(arguments.device)
