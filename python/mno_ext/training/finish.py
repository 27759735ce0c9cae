"""What follows the last step: the final weights, the statistics and the bands."""

import statistics
import sys
import time
import warnings
from dataclasses import replace

from torch import Tensor

from mno_ext.data import Dataset, Split
from mno_ext.data.subsets import random_part
from mno_ext.models import OperatorModel, Surrogate, TaskStatistics, measure_tasks
from mno_ext.models.datasets import output_chunks
from mno_ext.models.records import Accuracy
from mno_ext.models.statistics import HELD_OUT_TASKS
from mno_ext.training.calibration import set_bands
from mno_ext.training.loop import Trainer
from mno_ext.training.options import Options
from mno_ext.training.skill import FitWarning

# Samples that are predicted to learn how long calibration takes, and its cost over theirs.
TIMED_SAMPLES, CALIBRATION_FACTOR = 32, 10.0
MOST_GROWTH = 2.0  # of the error on old tasks, beyond which adapting warns
BAND_MARGIN = 1.5  # on the old tasks' error, which only a few of them measured


def record_accuracy(trainer: Trainer, is_squared: bool) -> float:
    """Set the model's accuracy, and return its loss on the old tasks that it has kept, if any."""
    model, rehearsal = trainer.model, trainer.rehearsal
    old = model.accuracy if rehearsal else None
    losses = [old.least, old.largest + rehearsal.drift()] if old and rehearsal else []
    kept = max(losses, default=0.0)
    if old and (growth := (kept / old.largest) ** 0.5) > MOST_GROWTH:
        warnings.warn(
            f"the error on the model's old tasks has grown about {growth:.2g} times; train for "
            "longer, or on the old and the new data together",
            FitWarning,
            stacklevel=5,
        )
    if is_squared:
        loss = min(each.validation_loss for each in trainer.records if each.eligible)
        losses.append(max(loss, sys.float_info.min))
    model.accuracy = Accuracy(min(losses), max(losses)) if losses else None
    return kept


def finish(
    model: Surrogate,
    data: Dataset,
    split: Split,
    held: Tensor | None,
    options: Options,
    old_loss: float,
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
        bands = set_bands(model, data, options.coverage, held, constant=old_loss > 0)
        assert model.scaling is not None  # the old tasks have no labels left to calibrate on
        normal = statistics.NormalDist(sigma=BAND_MARGIN * old_loss**0.5 or sys.float_info.min)
        floor = normal.inv_cdf((1 + options.coverage) / 2) * model.scaling.y.scale.cpu()
        model.bands = replace(bands, half_width=bands.half_width.maximum(floor))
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
