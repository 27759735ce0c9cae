"""One run of `fit` whose loss, and whose validation, are residuals."""

import copy
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from mno_ext.data import Dataset, Samples, split_data
from mno_ext.data.subsets import inputs_only, random_part
from mno_ext.models import MODELS, Affine, Exact, OperatorModel, Surrogate
from mno_ext.models.configuration import summarize
from mno_ext.models.datasets import align
from mno_ext.models.exact.model import inside
from mno_ext.models.mean import kernels_in
from mno_ext.models.records import Accuracy
from mno_ext.training import defaults, exact, knowledge, seen, start
from mno_ext.training.auto.job import Job
from mno_ext.training.checkpoint import describe_data
from mno_ext.training.constraints import Constraints
from mno_ext.training.history import History
from mno_ext.training.loop import Trainer
from mno_ext.training.physics import OWN_POINTS, SHARED_POINTS
from mno_ext.training.skill import MARGIN, FitWarning
from mno_ext.training.soap import Soap
from mno_ext.training.structure import _span
from mno_ext.training.support.setting import supports
from mno_ext.training.unlabelled.sketch import Polynomials, Sketch
from mno_ext.training.unlabelled.terms import Term, fixed_batches, some_points, terms_of

_BAR = "Training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
# The samples and points of a sketch, and of validation if the samples share points and if not.
SKETCHED, VALIDATED = (24, 256), {True: (128, 1024), False: (32, 64)}
LEARNING_RATE, BASES_EVERY = 0.01, 10
# A residual above this share of a constant's is not met.
UNMET = 0.2
FINISHING_SHARE, FINISHING_SECONDS = 0.05, 0.5


class Draws:
    """Random batches, one for each term."""

    def __init__(self, terms: Sequence[Term], samples: list[Tensor], seed: int, device: Any):
        self.terms, self.samples, self.device = terms, samples, device
        self.rng = np.random.default_rng([seed, 2])

    def draw(self) -> list[Samples]:
        batches = []
        for term, samples in zip(self.terms, self.samples, strict=True):
            counts = SHARED_POINTS if term.data.shared_points else OWN_POINTS
            places, points = (
                torch.from_numpy(self.rng.choice(total, min(total, count), replace=False))
                for total, count in zip((len(samples), term.data.points), counts, strict=True)
            )
            batches.append(term.batch(term.data, samples[places], points, self.device))
        return batches

    def state_dict(self) -> dict[str, Any]:
        return self.rng.bit_generator.state  # type: ignore[return-value]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state


class Residuals(nn.Module):
    """The `Objective` of such a run: the mean squares of the residuals, each over its unit."""

    loss = physics = rehearsal = None

    def __init__(self, model: Surrogate, terms: Sequence[Term], units: list[float]) -> None:
        super().__init__()
        self.model, self.terms, self.units = model, terms, units

    def forward(self, batches: Sequence[Samples]) -> tuple[Tensor, Tensor]:
        found = [
            (term.weight, residual)
            for term, batch in zip(self.terms, batches, strict=True)
            for residual in term.residuals(self.model, batch)
        ]
        pairs = zip(found, self.units, strict=True)
        squares = [weight * (r.double() / unit).square().mean() for (weight, r), unit in pairs]
        loss = torch.stack(squares).sum().to(self.model._like().dtype)
        return loss, loss.detach()


class ResidualTrainer(Trainer):
    def __init__(self, objective: Any, held_out: list[Samples], *arguments: Any) -> None:
        self.residuals, self.held_out = objective, held_out
        super().__init__(objective, *arguments)

    def validation_loss(self) -> float:
        self.model.eval()
        with torch.enable_grad():  # a residual may differentiate by itself
            return self.processes.mean(float(self.residuals(self.held_out)[1]))[0]

    def _validate(self, batch: Any) -> str:
        return super()._validate(batch).replace("validation", "held-out residual")


def _check(job: Job, model: str | Surrogate) -> None:
    options = job.options
    if options.coverage is not None:
        raise ValueError(
            "bands need solved runs, since a residual is no error in y; fit without coverage, and "
            "then call calibrate on some solved runs"
        )
    for name in ("loss", "density", "bounds"):
        if getattr(options, name) is not None:
            raise ValueError(f"{name} needs solved runs")
    if {*np.atleast_1d(options.output_scale)} - {"auto", "linear"}:
        raise ValueError("without solved runs, y is learned on a linear scale")
    if model not in ("auto", *MODELS) if isinstance(model, str) else kernels_in(model):
        raise ValueError("that model needs solved runs; leave it out, or name 'separable'")
    if not isinstance(model, str) and model.scaling is not None and not options.forget:
        raise ValueError(
            "a fitted model would lose its old tasks to an equation alone; put them in the data, "
            "and pass forget=True"
        )


def _sketch(job: Job, model: str | Surrogate, terms: list[Term], samples: Tensor) -> Sketch:
    data, given = job.data, job.options.architecture
    if isinstance(model, str):
        count = data.schema.size("y")
        channels = given.get("channels", data.channels or (count if count > 1 else None))
        periodic = given.get("periodic")
    else:
        channels, periodic = model.channels, inside(model).periodic
    points = torch.cat([some_points(term.data) for term in terms])

    def wrap(raw: Surrogate) -> Surrogate:
        if isinstance(model, Exact):
            return Exact(raw, model.conditions, model.transform, model.reach, model.sensors)
        return exact.wrap(raw, terms[0].data, job.options)

    polynomials = Polynomials(data, channels, random_part(points, 4096), periodic or {})
    batches = fixed_batches(terms, data, random_part(samples, SKETCHED[0]), SKETCHED[1])
    return Sketch(polynomials, wrap, terms, batches)


def _new_model(job: Job, name: str, sketch: Sketch, domain: Dataset) -> OperatorModel:
    alpha, u, x, _, _ = sketch.batches[0]
    x = random_part(domain.x, 4096) if domain.shared_points else x
    y = sketch.outputs(x).detach()
    rough = Dataset(
        alpha=alpha,
        u=u,
        x=x,
        y=y if sketch.raw.channels else y[..., 0],
        schema=replace(job.data.schema, samples={}),
    )
    given, size = job.options.architecture, defaults.SMALL
    if (
        name == "separable"
        and not given.keys() & {"depth", "u_shape", "u_branch"}
        and sketch.is_affine()
    ):
        rows = inputs_only(domain).take(random_part(torch.arange(len(domain)), 512)).columns("u")
        if (rank := _span(rows).shape[1]) < min(defaults.MAX_AFFINE_RANK, len(rows) - 1):
            given = {"ranks": (16, rank + 1, size.ranks[2]), "depth": (2, 0, 3)} | given
    return defaults.new_model(name, rough, torch.arange(len(rough)), given, size, False, False)


def _scale(model: Surrogate, sketch: Sketch, domain: Dataset, others: list[Dataset]) -> None:
    """The inputs as usual, and y from the sketch."""
    learners = knowledge.learners(model)
    kept = {each: copy.deepcopy(each.scaling.y) for each in learners if each.scaling is not None}
    blank = copy.copy(domain)
    blank.y = torch.zeros(()).expand(*domain.sample_shape, domain.points, model.channels or 1)
    knowledge.take_from_data(model, blank, torch.arange(len(domain)), others)
    is_raw = isinstance(model, Exact) and model.parsed.has_transform
    for each in learners:
        assert each.scaling is not None
        y = sketch.outputs(raw=is_raw and each is not model).detach().flatten(0, 1)
        spread = y.std(0).maximum(1e-6 * y.abs().amax(0))
        found = Affine(y.mean(0), spread.where(spread > 0, 1), *y.aminmax(dim=0))
        each.scaling.y = kept.get(each, found)


def train_on_residuals(job: Job, model: str | Surrogate) -> tuple[Surrogate, History]:
    _check(job, model)
    options, processes, checkpoints, budget = (
        job.options,
        job.processes,
        job.checkpoints,
        job.budget,
    )
    job.data = data = job.data if isinstance(model, str) else align(model, job.data)
    terms = sorted(
        terms_of(data, options.equations), key=lambda t: (t.physics is None, -t.data.points)
    )
    domain, split = terms[0].data, split_data(data, options.seed)
    text = f"the residual of {split.description}, which is not an error in y"
    split = replace(split, description=text)
    sketch = _sketch(job, model, terms, split.train)
    sketch.check()

    torch.default_generator.manual_seed(options.seed)
    if is_ours := isinstance(model, str):
        member = _new_model(job, "separable" if model == "auto" else model, sketch, domain)
        model = exact.wrap(member, domain, options)
    assert not isinstance(model, str)
    others = [data, *(term.data for term in terms[1:])]
    _scale(model, sketch, domain, others)
    model.to(job.device).zero_grad()
    rate = options.learning_rate or LEARNING_RATE
    settings = {
        "model": type(inside(model)).__name__,
        "architecture": summarize(model.config),
        "validation": "residual",
        "seconds": budget.seconds,
        "steps": budget.steps,
        "seed": int(options.seed),
        "learning_rate": float(rate),
        "physics": [each.description() for each in options.equations],
        "processes": processes.size,
    }
    if checkpoints.path is not None or processes.size > 1:
        checkpoints.identify(describe_data(data), settings, 1)

    held = [("u" if split.held_out == "inputs" else "alpha", (data, split.validation))]
    drawn = [split.train if t.physics is None else seen.outside(model, t.data, held) for t in terms]
    count, points = VALIDATED[domain.shared_points]
    given = terms, data, random_part(split.validation, count), points
    # A constant y has a loss of 1, as the mean has with labels.
    sizes = [r.detach().square().mean() for r in sketch.of_mean(fixed_batches(*given))]
    unit = float(
        (torch.stack(sizes) / sketch.units**2).sum().sqrt().nan_to_num(1, 1).clamp(min=1e-3)
    )
    units = processes.lead(lambda: (unit * sketch.units).tolist())

    named = processes.lead(lambda: start.find_subspaces(model, domain, drawn[0], others))
    if is_ours:
        named |= start.damp_fast_features(model)
    if saved := checkpoints.saved:  # other threads or processors would find others
        named, units = (
            saved["subspaces"],
            [1 / each if each else np.inf for each in saved["weights"]],
        )
    checkpoints.header |= {"subspaces": named, "weights": [1 / each for each in units]}
    subspaces: dict[Tensor, Tensor] = {
        model.get_parameter(name): basis.to(job.device).contiguous()
        for name, basis in named.items()
    }
    if is_ours:
        start.start_inside_subspaces(subspaces)
    parameters = [each for each in model.parameters() if each.requires_grad]
    draws = Draws(terms, drawn, options.seed + (processes.rank << 32), job.device)
    trainer = ResidualTrainer(
        Residuals(model, terms, units),
        fixed_batches(*given, job.device),
        Soap(parameters, subspaces=subspaces, bases_every=BASES_EVERY),
        *(Constraints(model), draws, draws, budget, processes, options.callback, lambda _: 0.0),
    )
    if saved:
        trainer.load_state_dict(saved)
    learners = knowledge.learners(model)
    for each in learners:
        each.support = each.bands = each.statistics = each.accuracy = None
        sources = [
            (data, data.counted_samples()),
            *((t.data, s) for t, s in zip(terms, drawn, strict=True)),
        ]
        seen.remember(each, sources, new_tasks=split.held_out != "inputs")
    for each, support in zip(
        learners, supports(learners, domain, torch.arange(len(domain))), strict=True
    ):
        each.support = support
    if speaks := options.progress and processes.rank == 0:
        print(f"There are no solved runs. Validating on {text}.", file=sys.stderr)
    done = min(1.0, trainer.at.share)
    with tqdm(total=1.0, initial=done, bar_format=_BAR, mininterval=0.5, disable=not speaks) as bar:
        reserve = min(FINISHING_SECONDS, FINISHING_SHARE * (budget.seconds or 0))
        trainer.run(rate, reserve, checkpoints, bar)
    processes.align(trainer.optimiser.parameters)

    loss = max(min(each.validation_loss for each in trainer.records), sys.float_info.min)
    model.accuracy = Accuracy(loss, loss, of_residual=True)
    if loss > UNMET**2:
        warnings.warn(
            f"the held-out residual is still {loss**0.5:.0%} of that of a constant y; train for "
            "longer, and check that the equation and its conditions can all hold",
            FitWarning,
            stacklevel=4,
        )
    settings |= {
        "parameters": sum(each.numel() for each in parameters),
        "device": str(job.device),
        "threads": torch.get_num_threads(),
    }
    return model, History(settings, split, trainer.records, loss < MARGIN**2)
