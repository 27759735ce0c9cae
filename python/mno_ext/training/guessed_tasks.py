"""Examples and an accuracy for a fitted model that has neither, as in a file of version 1."""

from dataclasses import replace

import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.subsets import inputs_only
from mno_ext.models import MLP, Support, Surrogate
from mno_ext.models.records import Accuracy
from mno_ext.models.support.judging import support_of
from mno_ext.models.support.record import KEPT_POINTS, KEPT_SAMPLES, Kept


def guess_records(model: Surrogate, data: Dataset, train: Tensor) -> None:
    """Call it before the new `data` widens the ranges of the scaling."""
    support, scaling, prior = support_of(model), model.scaling, model.statistics
    if support is None or scaling is None or any(each.kept for each in support.regions):
        return
    generator = torch.Generator().manual_seed(0)
    parts = [_tasks(model, generator)] if model.alpha_dim else []
    if model.u_dim:  # the new inputs are the only real ones at hand
        parts.append(u := _spanned(model, "u", generator))
        picks = train[torch.randint(len(train), (len(u) // 2,), generator=generator)]
        u[::2] = inputs_only(data).take(picks).columns("u")
    if (x := model.points) is None:
        low, high = scaling.x.low.cpu(), scaling.x.high.cpu()
        x = low + (high - low) * torch.rand(KEPT_POINTS, model.x_dim, generator=generator)
    x = x.cpu()[torch.randperm(len(x), generator=generator)].double()
    kept = Kept.of(torch.cat(parts, 1), model.alpha_dim or 0, x)
    count = len(model.seen.keys) if model.seen else 0
    first = replace(support.regions[0], kept=kept, samples=count or KEPT_SAMPLES)
    model.support = Support((first, *support.regions[1:]))
    if prior is not None and model.accuracy is None:
        loss = float((prior.error / scaling.y.scale.cpu()).square().mean())
        model.accuracy = Accuracy(loss, loss) if loss > 0 else None


def _tasks(model: Surrogate, generator: torch.Generator) -> Tensor:
    if (prior := model.statistics) is None:
        return _spanned(model, "alpha", generator)
    # Uniform draws of variance one, which reach the corners of a box as normal ones do not.
    draws = (torch.rand(KEPT_SAMPLES, len(prior.basis), generator=generator).double() - 0.5) * 4.5
    return _physical(model, "alpha", prior.mean + draws @ prior.basis)


def _spanned(model: Surrogate, role: str, generator: torch.Generator) -> Tensor:
    """Random rows in the span of a branch's first layer, which is that of its training rows."""
    branch, size = getattr(model, f"{role}_branch", None), getattr(model, f"{role}_dim")
    rows = torch.randn(KEPT_SAMPLES, size, generator=generator).double()
    if isinstance(branch, MLP):
        weight = branch.get_parameter("layers.0.weight").detach().cpu().double()
        rows = rows @ weight.T @ weight if weight.shape[1] == size else rows
    return _physical(model, role, rows / rows.std().clamp(min=1e-30))


def _physical(model: Surrogate, role: str, rows: Tensor) -> Tensor:
    affine = getattr(model.scaling, role)
    return affine.restore(rows.to(affine.table)).clamp(affine.low, affine.high).cpu()
