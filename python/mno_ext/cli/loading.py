"""Open the model and the data that a command names."""

import importlib.util
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from mno_ext.analysis import read_for
from mno_ext.cli.outputs import MODEL_FILE
from mno_ext.cli.reading import read_options
from mno_ext.data import Dataset
from mno_ext.models import Surrogate, load


def load_model(arguments: Namespace, name: str = "model") -> Surrogate:
    """The model in the file or run's folder that this argument gives, after running `--code`."""
    for file in arguments.code:
        _run(file)
    path: Path = getattr(arguments, name)
    return load(path / MODEL_FILE if path.is_dir() else path)


def read_data(model: Surrogate, arguments: Namespace, outputs: bool) -> Dataset:
    values = dict(arguments.set)
    if len(values) < len(arguments.set):
        raise ValueError("--set names a quantity twice")
    options: dict[str, Any] = read_options(arguments) | {"grids": dict(arguments.grid)}
    bad_runs = getattr(arguments, "bad_runs", None)
    return read_for(model, arguments.data, values, outputs=outputs, bad_runs=bad_runs, **options)


def _run(path: Path) -> None:
    """As an import, so that a block under `if __name__ == "__main__"` is left out."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if path.suffix != ".py" or not path.is_file() or spec is None or spec.loader is None:
        raise ValueError(f"--code must name a .py file that exists, got {path}")
    module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # for the files beside it
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
