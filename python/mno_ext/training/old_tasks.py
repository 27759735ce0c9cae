"""Which of its old samples an adapted model rehearses: those that new data does not replace."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mno_ext.data import Dataset, Samples
from mno_ext.data.subsets import bounded_part, random_part
from mno_ext.models import Surrogate
from mno_ext.models.datasets import output_chunks, warped_outputs
from mno_ext.models.support.findings import Finding
from mno_ext.models.support.judging import Judge
from mno_ext.training.skill import FitWarning
from mno_ext.training.support.regions import measure_support

# The old tasks that are rehearsed, each with so many inputs and at so many points, unless that
# makes more values than this.
TASKS, INPUTS, POINTS, VALUES = 512, 8, 1024, 1 << 23
REACH = 0.3  # of the way to another example
UNKNOWN_LOSS = 1e-5  # a model that does not know its loss is taken to be accurate
COMPARED = 256  # new samples, and points of each
# Around a task, within the distance that holds this share of the old ones, so many new samples
# for each old one take over from them.
NEARBY, DENSE = 0.1, 0.3
STRAYS = 0.03  # less than this share of the old samples is left over by chance
# The new data contradicts the model if this share of it is known to the model, and the loss on
# most of that is so many times the model's own, and not noise.
OVERLAP, FAR_WORSE = 0.15, 100.0


class OldSamples(NamedTuple):
    data: Dataset  # with the model's own outputs
    share: float  # of the old tasks, which it stands for
    noise: float  # the part of the loss on the new samples that no model could remove


def least_loss(model: Surrogate) -> float:
    return UNKNOWN_LOSS if model.accuracy is None else model.accuracy.least


def old_samples(model: Surrogate, data: Dataset, train: Tensor) -> OldSamples | None:
    """Samples like those that `model` was trained on, or None if the new ones replace them."""
    generator = torch.Generator().manual_seed(0)
    if not (examples := model.support and model.support.examples(TASKS, generator)):
        return None
    real = Samples(*examples, None, None)
    rows = _varied(model, real, generator)
    known = ~_marked(rows, [each for each in Judge(model)(rows) if each.roles != ("x",)])
    some = random_part(bounded_part(data, train), COMPARED)
    new, is_known, losses, smooth = try_on(model, data, some)
    usual = UNKNOWN_LOSS if model.accuracy is None else model.accuracy.largest
    is_known &= _is_among(new, old := _places(model, real))
    is_off = is_known & (losses > FAR_WORSE * usual)
    enough = max(OVERLAP * len(some), int(is_known.sum()) / 2)
    if (is_off & (smooth > losses / 2)).sum() > enough:
        warnings.warn(
            "the new data gives other outputs for tasks that the model knows, so the model "
            "learns the new data alone, and no longer supports its other old tasks",
            FitWarning,
            stacklevel=2,
        )
        return None
    kept, noise = known.clone(), 0.0
    if is_off.sum() > enough:  # noisy samples take over from none
        noise = float((losses - smooth)[is_off].median())
    else:
        assert model.support is not None
        ratio = len(train) / sum(region.samples for region in model.support.regions)
        periodic = tuple(model.periodic or ())
        own = measure_support(data, train, periodic).judge(*rows[:3], None, data.schema, periodic)
        kept &= _is_thin(_places(model, rows), old, new, ratio) | _marked(rows, own)
    share = float(kept.sum() / known.sum().clamp(min=1))
    chosen = kept.nonzero()[: max(2, VALUES // (len(rows.x) * (model.channels or 1))), 0]
    if len(chosen) < 2 or share < STRAYS:
        return None
    alpha, u = (None if each is None else each[chosen] for each in rows[:2])
    chunks = output_chunks(model, Dataset(alpha=alpha, u=u, x=rows.x), torch.arange(len(chosen)))
    y = torch.cat([values for _, _, values in chunks])
    mask = torch.ones(y.shape[:2], dtype=torch.bool) if y.shape[1] == y.shape[2] else None
    y = y if model.channels else y[..., 0]
    return OldSamples(Dataset(alpha=alpha, u=u, x=rows.x, y=y, mask=mask), share, noise)


def _task_role(rows: Samples) -> str:
    return "u" if rows.alpha is None else "alpha"


def _places(model: Surrogate, rows: Samples) -> Tensor:
    """The tasks, or the inputs where there is no alpha, as the networks see them."""
    affine = getattr(model.scaling, role := _task_role(rows))
    return affine.standardize(rows.columns(role).to(affine.table)).cpu()


def _varied(model: Surrogate, real: Samples, generator: torch.Generator) -> Samples:
    """Each task moved toward or away from another, so that the gaps between them are held too."""
    role, places = _task_role(real), _places(model, real)
    affine = getattr(model.scaling, role)
    steps = REACH * (2 * torch.rand(len(places), 1, generator=generator).to(places) - 1)
    others = places[torch.randperm(len(places), generator=generator)]
    moved = affine.restore(places.lerp(others, steps).to(affine.table)).cpu()
    for quantity, span in model.schema.spans(role):
        if quantity.labels:
            moved[:, span] = real.columns(role)[:, span]
    x = real.x[torch.randperm(len(real.x), generator=generator)[:POINTS]]
    if real.alpha is None or (u := real.u) is None:
        return real._replace(x=x, **{role: moved})
    partners = torch.randint(len(u), (len(u), INPUTS), generator=generator)  # other tasks' inputs
    partners[:, 0] = torch.arange(len(u))
    partners = partners[:, : max(1, VALUES // u.numel())]
    alpha = moved.repeat_interleave(partners.shape[1], 0)
    return Samples(alpha, u[partners.flatten()], x, None, None)


def _marked(rows: Samples, findings: Sequence[Finding]) -> Tensor:
    none = torch.zeros(len(rows.columns(_task_role(rows))), dtype=torch.bool)
    return torch.stack([none, *(each.rows for each in findings)]).any(0)


def _is_among(new: Tensor, old: Tensor) -> Tensor:
    """Close to an old task, and not just supported: a model may be poor at the rim of that."""
    distinct = old.unique(dim=0)
    spacing = torch.cdist(distinct, distinct).kthvalue(min(2, len(distinct))).values.median()
    return torch.cdist(new, distinct).amin(1) <= 2 * spacing + 1e-4


def _is_thin(places: Tensor, old: Tensor, new: Tensor, ratio: float) -> Tensor:
    """Where new samples are few. `ratio` is their number over that of the old ones."""
    to_old = torch.cdist(places, old)
    radius = to_old.kthvalue(math.ceil(NEARBY * len(old)), keepdim=True).values + 1e-4
    old_share, new_share = (
        (distances <= radius).double().mean(1) for distances in (to_old, torch.cdist(places, new))
    )
    thin = ratio * new_share < DENSE * old_share
    return thin & (thin.double().mean() > NEARBY)


def try_on(model: Surrogate, data: Dataset, samples: Tensor) -> list[Tensor]:
    """Each sample's place, whether it is supported, its loss, and the part of that which
    neighbouring points share."""
    scaling = model.scaling
    assert scaling is not None
    judge, parts, generator = Judge(model), [], torch.Generator().manual_seed(0)
    for _, chunk, predicted in output_chunks(model, data, samples):
        assert chunk.y is not None
        ours, y = (warped_outputs(scaling, chunk, each) for each in (predicted, chunk.y))
        x = (chunk.x.double() / scaling.x.scale.cpu()).expand(len(y), -1, -1)
        losses = []
        for row, errors in enumerate((ours - y) / scaling.y.scale.cpu()):
            points = torch.randperm(len(errors), generator=generator)
            points = (points if chunk.mask is None else points[chunk.mask[row, points]])[:COMPARED]
            nearest = torch.cdist(x[row, points], x[row, points]).fill_diagonal_(math.inf).argmin(1)
            errors = errors[points]
            losses.append(torch.stack([errors.square().mean(), (errors * errors[nearest]).mean()]))
        parts.append((_places(model, chunk), ~_marked(chunk, judge(chunk)), *torch.stack(losses).T))
    return [torch.cat(each) for each in zip(*parts, strict=True)]
