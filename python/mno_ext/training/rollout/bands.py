"""Bands for a rollout. They are calibrated on errors divided by their `growth`."""

import torch
from torch import Tensor

from mno_ext.data import Dataset, Split
from mno_ext.data.records.views import tails
from mno_ext.data.subsets import random_part
from mno_ext.models import Bands, Rollout, Surrogate
from mno_ext.models.records import fingerprint
from mno_ext.training import calibration, seen
from mno_ext.training.options import Options

CALIBRATED_VALUES, FEWEST_RECORDS = 1 << 19, 30
TAIL_MARGIN = 2.0  # a record's end is more like its beginning than a new record is


def set_aside(
    data: Dataset, split: Split, options: Options, model: str | Surrogate
) -> tuple[Split, Tensor | None]:
    """Records for the bands, if there are enough to spare some."""
    if options.coverage is None:
        return split, None
    units = len((data.input_ids() if data.alpha is None else data.task_ids()).unique())
    if calibration.LARGEST_SHARE * units < calibration.tasks_needed(options.coverage):
        return split, None
    split, held = calibration.reserve(data, split, options.coverage, options.seed)
    if isinstance(model, Surrogate):
        seen.refuse_seen(model, data, held)
    return split, held


def calibrate(
    model: Rollout, data: Dataset, split: Split, held: Tensor | None, coverage: float
) -> None:
    """With no records set aside, the band covers that share of each validation record."""
    least = max(FEWEST_RECORDS, calibration.tasks_needed(coverage, parts=3))
    count = max(least, CALIBRATED_VALUES // data.sample_values)
    if held is not None:
        ids = data.input_ids() if data.alpha is None else data.task_ids()
        calibration.set_bands(model, data, coverage, calibration.spread_over(ids, held, count))
        return
    view = data if split.tail is None else tails(data, model.timing.axis, split.tail)[1]
    sizes, owners = calibration.error_sizes(model, view, random_part(split.validation, count))
    widths = [sizes[owners == each].quantile(coverage, 0) for each in owners.unique()]
    width = torch.stack(widths).amax(0) * (1.0 if split.tail is None else TAIL_MARGIN)
    model.bands = Bands(width, float(coverage), len(widths), fingerprint(model))
