"""The result of a job whose model has seen its own validation samples."""

import sys
from dataclasses import replace

import torch
from torch import Tensor

from mno_ext.data import Dataset, Split
from mno_ext.data.split import OutOfFold
from mno_ext.data.subsets import random_part
from mno_ext.models import KernelMNO, Mean, OutputScale, Surrogate, measure_tasks
from mno_ext.models.datasets import held_out_chunks, warped_outputs
from mno_ext.models.records import Accuracy
from mno_ext.training.auto.job import Job, Trained
from mno_ext.training.calibration import set_bands
from mno_ext.training.folds import units_of
from mno_ext.training.history import History, Record
from mno_ext.training.scaling import fit_scaling
from mno_ext.training.skill import check_skill

TRAINING_SAMPLES = 16  # that show a kernel's loss on its own runs


def averaged(
    data: Dataset, kernel: Trained | None, networks: list[Trained], shares: Tensor
) -> Trained:
    """The kernel and the networks of some folds, which together get `shares` (C,)."""
    samples, order = torch.cat([each.samples for each in networks]).sort()
    y, members = torch.cat([each.y for each in networks])[order], [each.model for each in networks]
    table, spread = [(shares / len(networks)).tolist()] * len(networks), None
    if kernel is not None and (shares < 1).any():
        y = kernel.at(samples).lerp(y, shares)
        members, table = [kernel.model, *members], [(1 - shares).tolist(), *table]
        assert kernel.spread is not None
        spread = kernel.spread[torch.searchsorted(kernel.samples, samples)]
    if len(members) == 1:
        return networks[0]
    model = Mean(members, shares=table).eval()
    assert model.scaling is not None
    if isinstance(first := model.scaling.y, OutputScale):
        y = first.signed(y.to(first.table.device)).cpu()
        if len({tuple(each.scaling.output_kinds()) for each in model.members}) > 1:
            # A network on a linear scale may give zeros, which a logarithm would blow up.
            plain = fit_scaling(data, random_part(samples, 256)).y
            low, high, sign = first.low.cpu(), first.high.cpu(), first.sign.cpu()
            scale = OutputScale(plain.shift, plain.scale, low, high, None, sign)
            model.scaling.y = scale.to(first.table.device)
    return Trained(model, samples, y, spread, networks[0].settings, networks[0].records)


def _loss(model: Surrogate, data: Dataset, samples: Tensor, known: OutOfFold | None) -> float:
    """The mean squared error in standardized units, as the networks' validation has it."""
    assert model.scaling is not None
    losses = []
    for _, chunk, predicted in held_out_chunks(model, data, samples, known):
        assert chunk.y is not None
        ours, theirs = (warped_outputs(model.scaling, chunk, y) for y in (predicted, chunk.y))
        errors = (ours - theirs) / model.scaling.y.scale.cpu()
        errors = errors if chunk.mask is None else errors.where(chunk.mask[..., None], torch.nan)
        losses.append(errors.square().nanmean((1, 2)))
    return max(float(torch.cat(losses).mean()), sys.float_info.min)


def conclude(job: Job, result: Trained, folds: list[Split]) -> tuple[Surrogate, History]:
    """Give the model its records, from the held-out predictions of these folds."""
    data, model, options = job.data, result.model, job.options
    folds = [
        replace(f, validation=f.validation[torch.isin(f.validation, result.samples)]) for f in folds
    ]
    folds = [fold for fold in folds if len(fold.validation)]
    units, name = units_of(data, folds[0]), folds[0].held_out.partition(" ")[0]
    count, total = (len(units[each].unique()) for each in (result.samples, data.counted_samples()))
    part = "all" if count == total else f"{count} of"
    text = f"{part} {total} {name}, each predicted without itself"
    known = OutOfFold(result.samples, result.y, text, folds, result.spread)
    split = replace(folds[0], out_of_fold=known)
    whole = replace(split, train=data.counted_samples(), validation=known.samples)

    loss, old = _loss(model, data, known.samples, known), model.accuracy
    losses = [loss, old.least, old.largest] if old and result.settings["start"] else [loss]
    model.accuracy = Accuracy(min(losses), max(losses))
    model.statistics = measure_tasks(model, data, whole) or model.statistics
    if options.coverage is not None:
        set_bands(model, data, options.coverage, known.samples, known)
    step = result.records[-1].step if result.records else 0
    is_useful = check_skill(model, data, replace(split, validation=known.samples), step)

    records = result.records
    if isinstance(model, KernelMNO):
        own = _loss(model, data, random_part(known.samples, TRAINING_SAMPLES), None)
        records = [Record(0, job.budget.elapsed(), own, loss)]
    settings = (
        result.settings
        | job.identity
        | {
            "model": type(model).__name__,
            "choice": job.notes,
            "parameters": sum(each.numel() for each in model.state_dict().values()),
            "dtype": str(model._like().dtype).removeprefix("torch."),
            "dropped": data.dropped.tolist() or None,
            "processes": job.processes.size,
            "device": str(job.device),
            "elapsed": job.budget.elapsed(),
            "threads": torch.get_num_threads(),
        }
    )
    return model, History(settings, split, records, is_useful)
