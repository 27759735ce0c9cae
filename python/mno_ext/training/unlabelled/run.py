"""One run of `fit` whose loss, and whose validation, are residuals."""

import sys
import warnings
from dataclasses import replace

import torch
from torch import Tensor

from mno_ext.data import split_data
from mno_ext.data.subsets import random_part
from mno_ext.models import Surrogate
from mno_ext.models.configuration import summarize
from mno_ext.models.datasets import align
from mno_ext.models.exact.model import inside
from mno_ext.models.records import Accuracy
from mno_ext.training import seen, start
from mno_ext.training.auto.job import Job
from mno_ext.training.checkpoint import describe_data
from mno_ext.training.constraints import Constraints
from mno_ext.training.history import History
from mno_ext.training.skill import MARGIN, FitWarning
from mno_ext.training.soap import Soap
from mno_ext.training.unlabelled import setting
from mno_ext.training.unlabelled.objective import Draws, Residuals, ResidualTrainer
from mno_ext.training.unlabelled.sketch import Sketch
from mno_ext.training.unlabelled.terms import (
    Term,
    equation_terms,
    fixed_batches,
)

# The samples and points of validation, if the samples share their points and if not.
VALIDATED = {True: (128, 1024), False: (32, 64)}
LEARNING_RATE, BASES_EVERY = 0.01, 10
# A residual above this share of a constant's is not met, nor is one that goes with an error above
# this share of the variation of y.
UNMET, INACCURATE = 0.2, 0.1


def train_on_residuals(job: Job, model: str | Surrogate) -> tuple[Surrogate, History]:
    options, processes, budget = job.options, job.processes, job.budget
    job.data = data = job.data if isinstance(model, str) else align(model, job.data)
    terms = equation_terms(data, options.equations) + [Term(data)] * (data.y is not None)
    split = split_data(data, options.seed)
    text = f"the residual of {split.description}, which is not an error in y"
    split, domain = replace(split, description=text), terms[0].data
    sketch = setting.make_sketch(job, model, terms, data, split.train)
    sketch.check(has_labels=data.y is not None)

    torch.default_generator.manual_seed(options.seed)
    is_ours = isinstance(model, str)
    if isinstance(model, str):
        model = setting.new_model(job, "separable" if model == "auto" else model, sketch, domain)
    setting.scale(model, sketch, domain, [data, *(term.data for term in terms[1:])])
    model.to(job.device).zero_grad()
    rate = float(options.learning_rate or LEARNING_RATE)
    settings = {
        "model": type(inside(model)).__name__,
        "architecture": summarize(model.config),
        "validation": "residual",
        "seconds": budget.seconds,
        "steps": budget.steps,
        "seed": int(options.seed),
        "learning_rate": rate,
        "physics": [each.description() for each in options.equations],
        "processes": processes.size,
    }
    if job.checkpoints.path is not None or processes.size > 1:
        job.checkpoints.identify(describe_data(data), settings, 1)

    held = [("u" if split.held_out == "inputs" else "alpha", (data, split.validation))]
    drawn = [split.train if t.physics is None else seen.outside(model, t.data, held) for t in terms]
    sources = [(term.data, samples) for term, samples in zip(terms, drawn, strict=True)]
    setting.remember(model, [*sources, (data, data.counted_samples())], split.held_out != "inputs")
    draws = Draws(terms, drawn, options.seed + (processes.rank << 32), job.device)
    trainer = _trainer(job, model, is_ours, sketch, draws, split.validation)
    if speaks := options.progress and processes.rank == 0:
        reason = "There are no solved runs" if data.y is None else "The labels are a condition"
        print(f"{reason}. Validating on {text}.", file=sys.stderr)
    trainer.run(rate, 0.0, job.checkpoints, speaks)
    processes.align(trainer.optimiser.parameters)

    loss = max(min(each.validation_loss for each in trainer.records), sys.float_info.min)
    model.accuracy = Accuracy(loss, loss, of_residual=True)
    if (error := sketch.error_of(model)) > INACCURATE or loss > UNMET**2:
        warnings.warn(
            f"the held-out residual is still {loss**0.5:.1%} of that of a constant y"
            + f", and y may be off by {error:.0%} of its variation" * (error > INACCURATE)
            + "; train for longer, and check that the equation and its conditions can all hold",
            FitWarning,
            stacklevel=5,
        )
    settings |= {
        "parameters": sum(each.numel() for each in trainer.optimiser.parameters),
        "device": str(job.device),
        "threads": torch.get_num_threads(),
    }
    return model, History(settings, split, trainer.records, loss < MARGIN**2)


def _trainer(
    job: Job, model: Surrogate, is_ours: bool, sketch: Sketch, draws: Draws, validation: Tensor
) -> ResidualTrainer:
    terms, processes, saved = draws.terms, job.processes, job.checkpoints.saved
    domain, *others = (term.data for term in terms)
    count, points = VALIDATED[domain.shared_points]
    held_out = fixed_batches(terms, job.data, random_part(validation, count), points, job.device)
    if saved:  # other threads or processors would find others
        named, factors = saved["subspaces"], saved["factors"]
    else:
        factors = processes.lead(lambda: sketch.factors(held_out))
        named = processes.lead(
            lambda: start.find_subspaces(model, domain, draws.samples[0], others)
        )
        named |= start.damp_fast_features(model) if is_ours else {}
    job.checkpoints.header |= {"subspaces": named, "factors": factors}
    subspaces: dict[Tensor, Tensor] = {
        model.get_parameter(name): basis.to(job.device).contiguous()
        for name, basis in named.items()
    }
    if is_ours:
        start.start_inside_subspaces(subspaces)
    parameters = [each for each in model.parameters() if each.requires_grad]
    trainer = ResidualTrainer(
        Residuals(model, terms, factors),
        held_out,
        Soap(parameters, subspaces=subspaces, bases_every=BASES_EVERY),
        *(Constraints(model), draws, draws, job.budget, processes, job.options.callback),
        lambda _: 0.0,
    )
    if saved:
        trainer.load_state_dict(saved)
    return trainer
