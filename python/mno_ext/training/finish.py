"""What follows the last step: the final weights, the statistics and the bands."""

import time
import warnings
from dataclasses import replace

from torch import Tensor

from mno_ext.data import Dataset, Split
from mno_ext.data.subsets import random_part
from mno_ext.models import OperatorModel, Surrogate, TaskStatistics, measure_tasks
from mno_ext.models.datasets import output_chunks
from mno_ext.models.statistics import HELD_OUT_TASKS
from mno_ext.training.calibration import set_bands
from mno_ext.training.options import Options

# Samples that are predicted to learn how long calibration takes, and its cost over theirs.
TIMED_SAMPLES, CALIBRATION_FACTOR = 32, 2.5


def finish(
    model: Surrogate, data: Dataset, split: Split, held: Tensor | None, options: Options
) -> Surrogate:
    """`held` are the samples that were set aside for the bands."""
    bounds = options.bounds
    if bounds is not None and bounds.output is not None:  # so far it held on each step's batch
        assert isinstance(model, OperatorModel)
        for chunk in data.chunks(data.counted_samples()):
            bounds.project(model, chunk.alpha, chunk.u, chunk.columns("x"))
    if options.density is not None:
        assert isinstance(model, OperatorModel)
        model = model.pruned(options.density)
    model.statistics = _statistics(model, data, split) or model.statistics  # one task has none
    if held is not None and options.coverage is not None:
        set_bands(model, data, options.coverage, held)
    return model


def _statistics(model: Surrogate, data: Dataset, split: Split) -> TaskStatistics | None:
    try:
        return measure_tasks(model, data, split)
    except (RuntimeError, TypeError) as error:  # a user's module may not run as a float64 copy
        warnings.warn(f"the model has no statistics for inversion: {error}", stacklevel=1)
        return None


def seconds_to_finish(model: Surrogate, data: Dataset, split: Split, held: Tensor | None) -> float:
    """An estimate, from doing a little of the work."""
    start = time.perf_counter()
    _statistics(model, data, replace(split, validation=split.validation[:1]))
    tasks = min(HELD_OUT_TASKS, len(data.task_ids()[split.validation].unique()))
    seconds = (time.perf_counter() - start) * (2 + tasks) / 3  # a third of that was the one task
    if held is not None:
        start, some = time.perf_counter(), random_part(held, TIMED_SAMPLES)
        for _ in output_chunks(model, data, some):
            pass
        seconds += CALIBRATION_FACTOR * (time.perf_counter() - start) * len(held) / len(some)
    return seconds
