"""Test error of each model on the PDE families at equal time; docs/accuracy.md has the method."""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

import mno_ext as mno
from mno_ext.analysis import PredictionWarning
from mno_ext.models import MODELS
from mno_ext.problems import PDE_FAMILIES, generate

PEER = "deepxde"
TRAIN_SEED, TEST_SEED, OUT_OF_DISTRIBUTION_SEED = 0, 1, 2


def data_files(family: str, options: argparse.Namespace, folder: Path) -> list[Path]:
    """The training, test and out-of-distribution files, made unless `folder` has them."""
    paths = []
    for seed in (TRAIN_SEED, TEST_SEED, OUT_OF_DISTRIBUTION_SEED):
        tasks = options.tasks if seed == TRAIN_SEED else options.test_tasks
        path = folder / f"{family}_{tasks}x{options.inputs}_seed{seed}.npz"
        if not path.exists():
            wider = seed == OUT_OF_DISTRIBUTION_SEED
            size = {"tasks": tasks, "inputs": options.inputs}
            mno.save_data(generate(family, **size, seed=seed, out_of_distribution=wider), path)
        paths.append(path)
    return paths


def own_errors(model: str, files: list[Path], seconds: float) -> list[float]:
    fitted = mno.fit(mno.load_data(files[0]), model, seconds=seconds, progress=False)
    return [mno.evaluate(fitted, mno.load_data(file)).relative_l2["mean"] for file in files[1:]]


def peer_errors(files: list[Path], seconds: float) -> list[float]:
    """Importing DeepXDE changes torch's global defaults, so it gets a process of its own."""
    script = Path(__file__).with_name("accuracy_deepxde.py")
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "errors.npy")
        arguments = [sys.executable, script, seconds, torch.get_num_threads(), out, *files]
        subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.DEVNULL)
        return list(np.load(out))


def table(rows: dict[str, dict[str, list[float]]], models: list[str], column: int) -> str:
    lines = [["Family", *models], ["---"] * (len(models) + 1)]
    for family, errors in rows.items():
        lines.append([f"`{family}`", *(f"{100 * errors[model][column]:.3g}" for model in models)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=PDE_FAMILIES, default=list(PDE_FAMILIES))
    parser.add_argument("--models", nargs="+", choices=[*MODELS, PEER], help="default: all")
    parser.add_argument("--seconds", type=float, default=300, help="for each fit")
    parser.add_argument("--tasks", type=int, default=200)
    parser.add_argument("--test-tasks", type=int, default=80)
    parser.add_argument("--inputs", type=int, default=50, help="for each task")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the data between runs")
    options = parser.parse_args()
    has_peer = importlib.util.find_spec(PEER) is not None
    if not has_peer and options.models is None:
        print("DeepXDE is left out; `pip install deepxde` adds it.", file=sys.stderr)
    options.models = options.models or [*MODELS, *[PEER] * has_peer]
    if PEER in options.models and not has_peer:
        parser.error("DeepXDE is not installed; run `pip install deepxde`")
    return options


def main() -> None:
    options = parse_options()
    warnings.simplefilter("ignore", PredictionWarning)  # one test set extrapolates on purpose
    rows: dict[str, dict[str, list[float]]] = {}
    for family in options.families:
        rows[family] = {}
        with tempfile.TemporaryDirectory() as scratch:
            folder = options.cache or Path(scratch)
            folder.mkdir(parents=True, exist_ok=True)
            files = data_files(family, options, folder)
            for model in options.models:
                inside, outside = rows[family][model] = (
                    peer_errors(files, options.seconds)
                    if model == PEER
                    else own_errors(model, files, options.seconds)
                )
                print(f"{family}, {model}: {inside:.3%}, {outside:.3%} outside", flush=True)
    setting = f"{options.seconds:g} s a fit, {torch.get_num_threads()} thread(s)"
    for column, where in enumerate(("in", "out of")):
        print(f"\nMean relative L2 error in %, {where} distribution ({setting})\n")
        print(table(rows, options.models, column))


if __name__ == "__main__":
    main()
