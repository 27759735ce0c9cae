"""`mno demo`: the whole job on a small benchmark set."""

import itertools
import os
import shlex
import warnings
from argparse import Namespace
from pathlib import Path

from torch import Tensor

from mno_ext import analysis, problems
from mno_ext._files import atomic_write
from mno_ext.analysis.evaluation import percent
from mno_ext.cli.outputs import RUN_FILES, error_table, prepare_outputs
from mno_ext.cli.training import report_run, save_run
from mno_ext.data import Dataset, save_data
from mno_ext.training import fit_with_history

_PICTURE_FILE = "prediction.png"
_TEST_FILE = "test.npz"
_FILES = (*RUN_FILES, _PICTURE_FILE, _TEST_FILE)
_TASKS, _TEST_TASKS, _INPUTS = 150, 10, 16
# The initial conditions span [0, 1], and by the maximum principle the solutions stay there.
_BOUND = 1.0


def demo(arguments: Namespace) -> None:
    """Generate data, train a model, and test it on unseen tasks."""
    folder = _unused_folder(arguments.out)
    prepare_outputs(*(folder / name for name in _FILES), overwrite=False)
    print(f"Solving a conservation law for {_TASKS} tasks x {_INPUTS} inputs...", flush=True)
    data = problems.generate("conservation", tasks=_TASKS, inputs=_INPUTS, seed=0)
    test = problems.generate("conservation", tasks=_TEST_TASKS, inputs=_INPUTS, seed=1)
    model, history = fit_with_history(
        data, seconds=arguments.seconds, clip=_BOUND, device=arguments.device
    )
    save_run(model, history, folder, overwrite=False)
    save_data(test, folder / _TEST_FILE)
    report_run(model, data, history, folder, "conservation demo")

    with warnings.catch_warnings():  # solutions touch the bound, so some outputs are clipped
        warnings.simplefilter("ignore", analysis.PredictionWarning)
        evaluation = analysis.evaluate(model, test)
        predicted = analysis.predict(model, test)
    print(f"\nOn {_TEST_TASKS} unseen tasks with unseen inputs:\n{error_table(evaluation)}")
    print(f"{evaluation.cautions.clipped} outputs were clipped to the known bound {_BOUND:g}.")
    _draw(test, predicted, evaluation.errors, folder / _PICTURE_FILE)
    print(f"\nPicture of truth, prediction and error: {folder / _PICTURE_FILE}")
    print("Next:", shlex.join(["mno", "evaluate", str(folder), str(folder / _TEST_FILE)]))


def _unused_folder(folder: Path) -> Path:
    """`folder`, or its first subfolder run-2, run-3, ... in which nothing would be replaced."""
    if not any(os.path.lexists(folder / name) for name in _FILES):
        return folder
    numbered = (folder / f"run-{number}" for number in itertools.count(2))
    return next(path for path in numbered if not os.path.lexists(path))


def _draw(test: Dataset, predicted: Tensor, errors: Tensor, path: Path) -> None:
    from mno_ext.analysis.report.plots import field_figure  # only this command pays for matplotlib

    assert test.y is not None
    ranking = errors.argsort()
    cases = {
        f"{name} case: {percent(float(errors[sample]))} error": (
            test.y.flatten(0, 1)[sample],
            predicted.flatten(0, 1)[sample],
        )
        for name, sample in (("Median", ranking[len(ranking) // 2]), ("Worst", ranking[-1]))
    }
    with atomic_write(path) as temporary:
        field_figure(test.x, cases, test.schema).savefig(temporary, format="png")
