"""Give a model its support, in `fit` or after a user's own loop."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.split import ENOUGH
from mno_ext.data.subsets import inputs_only
from mno_ext.models import Support, Surrogate
from mno_ext.models.datasets import align
from mno_ext.models.morphed import unwrapped
from mno_ext.models.spectral import spectral_part
from mno_ext.models.support.judging import support_of
from mno_ext.models.wrapper import with_members
from mno_ext.schema import INPUTS
from mno_ext.training import seen
from mno_ext.training.support.regions import measure_support


def set_support(
    model: Surrogate, data: Dataset, samples: Tensor | None = None, *, add: bool = False
) -> Support:
    """Record that your own loop trained `model` on `data`, or on its numbered `samples`.

    This sets `model.support`, which it returns, and `model.seen`, also for a wrapper's members.
    With `add`, they keep what they held. Call it after setting any `model.scaling`.
    """
    model, data = unwrapped(model, align(model, data))
    counted = data.counted_samples()
    samples = counted if samples is None else counted[torch.isin(counted, torch.as_tensor(samples))]
    if not len(samples):
        raise ValueError(f"samples must be numbers below {len(data)}, of samples that have points")
    models, new_tasks = with_members(model), len(data.task_ids()[samples].unique()) >= ENOUGH
    for each in models:
        each.support, each.seen = (support_of(each), each.seen) if add else (None, None)
        seen.remember(each, [(data, samples)], new_tasks)
    for each, support in zip(models, supports(models, data, samples), strict=True):
        each.support = support
    assert model.support is not None
    return model.support


def supports(models: Sequence[Surrogate], data: Dataset, samples: Tensor) -> list[Support]:
    """What each model's support becomes once it is trained on these samples."""
    measured: dict[tuple[int, ...], Support] = {}
    found = []
    for model in models:
        if (periodic := tuple(model.periodic or ())) not in measured:
            measured[periodic] = measure_support(data, samples, periodic, model.support)
        new = _within_grid(measured[periodic], model)
        found.append(new if model.support is None else model.support.joined(new, data.schema))
    return found


def _within_grid(support: Support, model: Surrogate) -> Support:
    """A spectral model knows nothing further out than the cells around its nodes."""
    if (spectral := spectral_part(model)) is None:
        return support
    support = copy.deepcopy(support)
    for axis, nodes in enumerate(spectral.nodes):
        for region in support.regions if len(nodes) > 1 else ():
            ends, reach = region.x.ranges.ends[axis], 0.51 * nodes.diff()
            ends[0] = ends[0].maximum(nodes[0] - reach[0]).minimum(ends[1])
            ends[3] = ends[3].minimum(nodes[-1] + reach[-1]).maximum(ends[2])
    return support


def labelled_samples(data: Dataset, train: Tensor, held_out: Tensor) -> Tensor:
    """Those that give support. Held-out ones do, unless training never had their label."""
    view, kept = inputs_only(data), torch.ones(len(held_out), dtype=torch.bool)
    for role in INPUTS:
        spans = [span for quantity, span in data.schema.spans(role) if quantity.labels]
        if columns := [column for span in spans for column in range(span.start, span.stop)]:
            used = torch.zeros(len(columns), dtype=torch.bool)
            for chunk in view.chunks(train):
                used |= chunk.columns(role)[:, columns].any(0)
            rows = (chunk.columns(role)[:, columns][:, ~used] for chunk in view.chunks(held_out))
            kept &= ~torch.cat([each.any(1) for each in rows])
    return torch.cat([train, held_out[kept]]).unique()
