"""One function a command. Its docstring is the command's help."""

import json
from argparse import Namespace
from pathlib import Path

from tqdm import tqdm

from mno_ext import analysis, ops, problems
from mno_ext.analysis.prediction_files import write_predictions
from mno_ext.analysis.prediction_meshes import write_meshes
from mno_ext.analysis.studies.folder import FILES as STUDY_FILES
from mno_ext.cli.loading import load_model, read_data
from mno_ext.cli.outputs import (
    error_table,
    prepare_outputs,
    printable,
    support_notes,
)
from mno_ext.data import load_data
from mno_ext.data.formats.mesh_writer import SUFFIXES as MESH_SUFFIXES
from mno_ext.data.screening import screened
from mno_ext.models import Surrogate, self_check
from mno_ext.problems.sampling import write_samples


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
    family = problems.FAMILIES[arguments.family].at_resolution(arguments.resolution)
    tasks, inputs = family.counts(arguments.tasks, arguments.inputs)
    with tqdm(desc="Solving", total=tasks * inputs, delay=1) as bar:
        shapes = write_samples(
            family,
            arguments.out,
            n_alpha=tasks,
            n_u=inputs,
            seed=arguments.seed,
            out_of_distribution=arguments.out_of_distribution,
            overwrite=arguments.overwrite,
            progress=bar.update,
        )
    _report_written(arguments.out, shapes)


def _report_written(path: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    print(f"Wrote {path}: {', '.join(f'{name}={shape}' for name, shape in shapes.items())}")


def evaluate(arguments: Namespace) -> None:
    """Measure a model's error on a data file, or on a solver's files."""
    model = load_model(arguments).to(arguments.device)
    data = read_data(model, arguments, outputs=True)
    if arguments.bad_runs == "drop":
        data = screened(data, "drop")
    # Samples that are given by number are not screened.
    samples = data.counted_samples() if arguments.bad_runs != "stop" else None
    evaluation = analysis.evaluate(model, data, samples=samples)
    if arguments.json:
        print(json.dumps(evaluation.to_dict(), indent=2, allow_nan=False))
    else:
        print(error_table(evaluation))


def predict(arguments: Namespace) -> None:
    """Write a model's predictions for files, a table of parameters, or values that are set."""
    if arguments.out.exists() and any(map(arguments.out.samefile, arguments.data)):
        raise ValueError(f"{arguments.out} is the data, which would be lost; choose another --out")
    if not (arguments.data or arguments.set):
        raise ValueError("give DATA, or the model's inputs as --set NAME=VALUE")
    model = load_model(arguments).to(arguments.device)
    prepare_outputs(arguments.out, overwrite=arguments.overwrite)
    if arguments.out.suffix.lower() in MESH_SUFFIXES:
        return _predict_meshes(model, arguments)
    data = read_data(model, arguments, outputs=False)
    shapes, cautions = write_predictions(model, data, arguments.out, arguments.overwrite)
    if arguments.out.suffix.lower() != ".csv":
        _report_written(arguments.out, shapes)
    else:
        (rows,) = next(iter(shapes.values()))
        print(f"Wrote {arguments.out}: {rows:,} rows of {printable(', '.join(shapes))}")
    for note in support_notes(cautions):
        print(note)


def _predict_meshes(model: Surrogate, arguments: Namespace) -> None:
    try:
        data = read_data(model, arguments, outputs=True)
    except ValueError:  # the truth is not there
        data = read_data(model, arguments, outputs=False)
    written, cautions = write_meshes(
        model, data, arguments.out, arguments.overwrite, arguments.data
    )
    first, *others = written
    paths = f"{len(written)} files, {first} to {others[-1]}" if others else first
    print(printable(f"Wrote {paths}: {', '.join(written[first])}"))
    for note in support_notes(cautions):
        print(note)


def study(arguments: Namespace) -> None:
    """Measure how the error changes with tasks, inputs, points, noise or model size."""
    source, folder = arguments.source, arguments.out
    if source not in problems.FAMILIES:
        if not Path(source).exists():
            raise ValueError(f"{source} is no file, nor one of {', '.join(problems.FAMILIES)}")
        source = load_data(source, bad_runs=arguments.bad_runs)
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
        bad_runs=arguments.bad_runs,
        out=folder,
        resume=arguments.resume,
        overwrite=arguments.overwrite,
        device=arguments.device,
        progress=not arguments.quiet,
    )
    print(f"{result}\n\nWrote {', '.join(STUDY_FILES)} in {folder}")
