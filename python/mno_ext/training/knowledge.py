"""What a model, and each member of it, takes from the data before the first step."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.models import Surrogate
from mno_ext.models.rebuilding import surrogates_in, tensors_under
from mno_ext.models.scaling import read_scaling
from mno_ext.models.support.judging import support_of
from mno_ext.models.wrapper import with_members
from mno_ext.training.scaling import scale_model


def learners(model: Surrogate) -> list[Surrogate]:
    """`model` and its members, less those that are fitted and frozen."""
    return [
        each
        for each in with_members(model)
        if each.scaling is None or any(p.requires_grad for p in each.parameters())
    ]


def take_from_data(
    model: Surrogate, data: Dataset, train: Tensor, unlabelled: Sequence[Dataset]
) -> None:
    """The schema, the shared points, and a scaling or wider training ranges."""
    schema = replace(data.schema, samples={})
    points = _shared_points(data)
    for each in learners(model):
        each.schema = schema
        each.support = support_of(each)  # a model with no record keeps its ranges, which now widen
        scale_model(each, data, train, unlabelled)
        if points is not None:
            each.points = points


def take_from_checkpoint(model: Surrogate, weights: dict[str, Tensor]) -> None:
    """The weights with their whole scaling, even if a new one would warp other columns."""
    for prefix, each in surrogates_in(model).items():
        each.scaling = read_scaling(tensors_under(prefix, weights), each._sizes())
    model.load_state_dict(weights)


def _shared_points(data: Dataset) -> Tensor | None:
    if not data.shared_points:
        return None
    used = torch.full((data.points,), data.mask is None)
    for _, mask in () if data.mask is None else data.row_blocks("mask"):
        used |= mask.any(0)
    return data.x[used].double()
