"""Test error of our models and their peers at equal time; docs/accuracy.md has the method.

python bench/accuracy.py --seconds 30 300 --models default --cache data
python bench/accuracy.py --families rough-burgers darcy vorticity --seconds 60
python bench/accuracy.py --data train.npz test.npz --seconds 60
"""

import argparse
import contextlib
import importlib.util
import multiprocessing
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from timing import print_row

import mno_ext as mno
from mno_ext.analysis import PredictionWarning
from mno_ext.models import MODELS
from mno_ext.problems import FAMILIES, PDE_FAMILIES, generate

DEFAULT = "default"  # whatever `fit` chooses
PEERS = {"deepxde": "deepxde", "fno": "neuralop", "fno-soap": "neuralop"}  # with their packages
TRAIN_SEED, TEST_SEED, OUT_OF_DISTRIBUTION_SEED = 0, 1, 2

Errors = dict[str, list[float]]  # for each model, on each test file


def data_files(name: str, options: argparse.Namespace, folder: Path) -> list[Path]:
    """The training, test and any out-of-distribution file, made unless `folder` has them."""
    family, paths = FAMILIES[name], []
    seeds = [TRAIN_SEED, TEST_SEED] + [OUT_OF_DISTRIBUTION_SEED] * (family.ood_alpha is not None)
    for seed in seeds:
        tasks, inputs = family.train if seed == TRAIN_SEED else family.test
        if family.alpha is not None:
            tasks = (options.tasks if seed == TRAIN_SEED else options.test_tasks) or tasks
        inputs = options.inputs or inputs
        path = folder / f"{name}_{tasks}x{inputs}_seed{seed}.npz"
        if not path.exists():
            wider = seed == OUT_OF_DISTRIBUTION_SEED
            data = generate(name, tasks=tasks, inputs=inputs, seed=seed, out_of_distribution=wider)
            mno.save_data(data, path)
        paths.append(path)
    return paths


def own_errors(model: str, files: list[Path], seconds: float) -> list[float]:
    warnings.simplefilter("ignore", PredictionWarning)  # one test set extrapolates on purpose
    choice = [] if model == DEFAULT else [model]
    fitted = mno.fit(mno.load_data(files[0]), *choice, seconds=seconds, progress=False)
    print(f"{model} is a {type(fitted).__name__}", file=sys.stderr)
    return [mno.evaluate(fitted, mno.load_data(file)).relative_l2["mean"] for file in files[1:]]


def errors(model: str, files: list[Path], seconds: float, threads: int) -> list[float]:
    """Train on the first file and test on the others. Importing a peer changes torch's defaults."""
    torch.set_num_threads(threads)
    with contextlib.redirect_stdout(sys.stderr):
        if model == "deepxde":
            return importlib.import_module("accuracy_deepxde").errors(files, seconds)
        if model in PEERS:
            optimiser = "soap" if model == "fno-soap" else "adamw"
            return importlib.import_module("accuracy_fno").errors(optimiser, files, seconds)
        return own_errors(model, files, seconds)


def compare(name: str, files: list[Path], seconds: float, options: argparse.Namespace) -> Errors:
    """Run the models in turn, each in a fresh process."""
    found = {}
    for model in options.models:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            job = process.submit(errors, model, files, seconds, torch.get_num_threads())
            found[model] = job.result()
        print(f"{name}, {model}:", ", ".join(f"{e:.3%}" for e in found[model]), flush=True)
    return found


def print_table(rows: dict[str, Errors], models: list[str], test: int) -> None:
    """The errors on one test file, and each peer's over that of the first of our models."""
    ours = next((model for model in models if model not in PEERS), None)
    peers = [model for model in models if model in PEERS and ours]
    print_row("Data", *models, *(f"{peer} / {ours}" for peer in peers), header=True)
    for name, found in rows.items():
        cells = [f"{100 * found[model][test]:.3g}" for model in models]
        ratios = [f"{found[peer][test] / found[ours][test]:.2f}x" for peer in peers]
        print_row(f"`{name}`", *cells, *ratios)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=[])
    parser.add_argument(
        "--data",
        nargs=2,
        metavar=("TRAIN", "TEST"),
        type=Path,
        action="append",
        default=[],
        help="data files; may be repeated. With neither these nor --families, the five smooth ones",
    )
    parser.add_argument(
        "--models",
        nargs="+",
        choices=[DEFAULT, *MODELS, *PEERS],
        help="default: `default`, with DeepXDE on the five smooth families, or else both FNOs",
    )
    parser.add_argument("--seconds", type=float, nargs="+", default=[300], help="for each fit")
    for count in ("--tasks", "--test-tasks", "--inputs"):
        parser.add_argument(count, type=int, help="default: the family's own")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the data between runs")
    options = parser.parse_args()
    if not options.data:
        options.families = options.families or list(PDE_FAMILIES)
    for pair in options.data:
        if not all(path.is_file() for path in pair):
            parser.error(f"--data needs two files that exist; got {pair[0]} and {pair[1]}")
    smooth = not options.data and set(options.families) <= set(PDE_FAMILIES)
    options.models = options.models or [DEFAULT, *(["deepxde"] if smooth else ["fno", "fno-soap"])]
    for model in options.models:
        if model in PEERS and importlib.util.find_spec(PEERS[model]) is None:
            parser.error(f'{model} is not installed; run `pip install ".[bench]"` or give --models')
    return options


def measure(seconds: float, options: argparse.Namespace) -> None:
    rows: dict[str, Errors] = {}
    for family in options.families:
        with tempfile.TemporaryDirectory() as scratch:
            folder = options.cache or Path(scratch)
            folder.mkdir(parents=True, exist_ok=True)
            rows[family] = compare(family, data_files(family, options, folder), seconds, options)
    for files in options.data:
        rows[str(files[1])] = compare(str(files[1]), files, seconds, options)
    setting = f"{seconds:g} s a fit, {torch.get_num_threads()} thread(s)"
    for test, where in enumerate(("in", "out of")):
        if tested := {name: row for name, row in rows.items() if row[options.models[0]][test:]}:
            print(f"\nMean relative L2 error in %, {where} distribution ({setting})\n")
            print_table(tested, options.models, test)


def main() -> None:
    options = parse_options()
    for seconds in options.seconds:
        measure(seconds, options)


if __name__ == "__main__":
    main()
