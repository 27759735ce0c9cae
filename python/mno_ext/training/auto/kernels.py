"""The stage that fits a kernel."""

import copy
import sys

import torch

from mno_ext.data import Dataset, Split
from mno_ext.data.subsets import random_part
from mno_ext.models import KernelMNO, hyperparameters
from mno_ext.models.records import fingerprint
from mno_ext.training import seen
from mno_ext.training.auto.job import Job, Trained
from mno_ext.training.kernel.adapting import build_with_old_runs, contradicts
from mno_ext.training.kernel.building import build
from mno_ext.training.output_choice import wanted_kinds
from mno_ext.training.scaling import check_scaling, fit_scaling, input_readings
from mno_ext.training.support.setting import supports

LEAST_SECONDS = 0.5  # of work, however few the steps
OVERRUN = 1.5  # on a slow machine, a kernel takes at most this many times its share


def kernel_stage(job: Job, folds: list[Split], share: float, given: KernelMNO | None) -> Trained:
    """With its support. A `given` model that is fitted hands on its runs."""
    data, options = job.data, job.options
    seconds = max(LEAST_SECONDS, share * job.worth)
    limits = seconds, job.deadline(min(0.85, OVERRUN * share))
    wanted = wanted_kinds(options.output_scale, data.channels or 1)
    clip = hyperparameters.clip(options.architecture.get("clip")) if given is None else given.clip

    def work() -> Trained:
        old = None if given is None or given.layout is None else copy.deepcopy(given).cpu()
        if old is None or options.forget or contradicts(old, data):
            old, built = None, build(data, folds, *limits, wanted)
        else:
            built = build_with_old_runs(old, data, folds, *limits, wanted)
        model, held = built.model, built.samples
        model.clip = clip
        check_scaling(model, fit_scaling(data, held), data, held)
        if old is not None:
            model.support, model.statistics = old.support, old.statistics
            model.accuracy = old.accuracy
            alpha, u = model.split_inputs(model.runs)
            runs = Dataset(alpha=alpha, u=u, x=torch.zeros(1, model.x_dim), schema=model.schema)
            seen.remember(
                model, [(runs, torch.arange(len(runs)))], bool(old.seen and old.seen.new_tasks)
            )
        seen.remember(model, [(data, held)], new_tasks=folds[0].held_out != "inputs")
        (model.support,) = supports([model], data, held)
        settings = {
            "architecture": {"runs": len(model.runs), "modes": model.branches.mean.shape[1] - 1},
            "inputs": input_readings(data, random_part(held, 512)) or None,
            "outputs": built.notes or None,
            "start": None if given is None or given.layout is None else fingerprint(given),
            "samples": len(held),
        }
        y = built.y if clip is None else built.y.clamp(-clip, clip)
        return Trained(model, built.scored, y, built.spread, settings, [])

    found = job.stage("kernel", lambda: job.processes.lead(work))
    if options.progress and job.processes.rank == 0:
        for sentence in (*(found.settings["inputs"] or ()), *(found.settings["outputs"] or ())):
            print(sentence, file=sys.stderr)
    return found
