"""The model and its scaling, from a sketch of the solutions in place of labels."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.subsets import inputs_only, random_part
from mno_ext.models import Affine, Exact, Surrogate
from mno_ext.models.exact.model import inside
from mno_ext.training import defaults, exact, knowledge, seen
from mno_ext.training.auto.job import Job
from mno_ext.training.structure import _span
from mno_ext.training.support.setting import supports
from mno_ext.training.unlabelled.polynomials import Polynomials
from mno_ext.training.unlabelled.sketch import Sketch
from mno_ext.training.unlabelled.terms import Term, fixed_batches, some_points

SAMPLES, POINTS = 24, 256  # of a sketch
OWN_NETWORK = {"depth", "u_shape", "u_branch"}


def make_sketch(
    job: Job, model: str | Surrogate, terms: list[Term], data: Dataset, samples: Tensor
) -> Sketch:
    """Of some of these samples of `data`."""
    given = job.options.architecture
    if isinstance(model, str):
        count = data.schema.size("y")
        channels = given.get("channels", data.channels or (count if count > 1 else None))
        periodic = given.get("periodic")
    else:
        channels, periodic = model.channels, inside(model).periodic
    points = random_part(torch.cat([some_points(term.data) for term in terms]), 4096)
    raw = Polynomials(data, channels, points, periodic or {}).to(job.device)
    raw.schema = job.data.schema if isinstance(model, str) else model.schema
    if isinstance(model, Exact):
        held: Surrogate = Exact(raw, model.conditions, model.transform, model.reach, model.sensors)
    else:
        held = exact.wrap(raw, terms[0].data, job.options)
    batches = fixed_batches(terms, data, random_part(samples, SAMPLES), POINTS, job.device)
    return Sketch(raw, held.to(job.device), terms, batches)


def new_model(job: Job, name: str, sketch: Sketch, domain: Dataset) -> Surrogate:
    """What the defaults would choose for the sketch. What that misses of y stands as noise."""
    alpha, u, x, _, _ = (each if each is None else each.cpu() for each in sketch.batches[0])
    x = random_part(domain.x, 4096) if domain.shared_points else x
    y = sketch.outputs(x).detach()
    y = y + sketch.misfit * sketch.spread * torch.randn_like(y)
    y, schema = y if sketch.raw.channels else y[..., 0], replace(job.data.schema, samples={})
    rough = Dataset(alpha=alpha, u=u, x=x, y=y, schema=schema)
    given, size = job.options.architecture, defaults.SMALL
    if name == "separable" and not given.keys() & OWN_NETWORK and sketch.is_affine():
        rows = inputs_only(domain).take(random_part(torch.arange(len(domain)), 512)).columns("u")
        if (rank := _span(rows).shape[1]) < min(defaults.MAX_AFFINE_RANK, len(rows) - 1):
            given = {"ranks": (16, rank + 1, size.ranks[2]), "depth": (2, 0, 3)} | given
    model = defaults.new_model(name, rough, torch.arange(len(rough)), given, size, False, False)
    return exact.wrap(model, domain, job.options)


def scale(model: Surrogate, sketch: Sketch, domain: Dataset, others: list[Dataset]) -> None:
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


def remember(model: Surrogate, sources: list[seen.Source], new_tasks: bool) -> None:
    """The first source has the points of the domain. An earlier error or band no longer holds."""
    learners, (domain, _) = knowledge.learners(model), sources[0]
    for each in learners:
        each.support = each.bands = each.statistics = each.accuracy = None
        seen.remember(each, sources, new_tasks)
    found = supports(learners, domain, torch.arange(len(domain)))
    for each, support in zip(learners, found, strict=True):
        each.support = support
