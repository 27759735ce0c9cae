"""A model of runs whose shape changes, which has learned them all on one reference shape."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .. import _morph as morph
from ..schema import Schema
from .surrogate import Surrogate

if TYPE_CHECKING:
    from ..data import Dataset, Samples

_RECORDS = ("statistics", "bands", "accuracy", "seen", "support")
_CARRIED = ("schema", "_schema", "scaling", "clip", *_RECORDS)


class Morphed(Surrogate):
    """Takes physical points, maps them onto the reference shape, and asks `member` there.

    The map is that of `schema.domain`, a function of alpha. The schema, the scaling and the
    records are the member's own, so what they say of x is said of the reference shape.
    """

    physical_units = True
    member: Surrogate

    def __init__(self, member: Surrogate) -> None:
        if not is_morphable(member.schema):
            raise ValueError("the member's schema has no shape that changes")
        super().__init__(member.alpha_dim, member.u_dim, member.x_dim, member.channels)
        self.member, self.training = member, member.training
        self.domain = _tensors(member.schema)
        self._solve: morph.Solver = morph.solve

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _CARRIED:
            super().__setattr__(name, value)
        elif hasattr(self, "member"):
            setattr(self.member, name, value)

    def compute(self, alpha: Tensor | None, u: Tensor | None, x: Tensor) -> Tensor:
        assert alpha is not None
        return self.member(alpha, u, _mapped(self.domain, alpha, x, self._solve))

    def exportable(self) -> Surrogate:
        self._solve = morph.solve_by_products
        return super().exportable()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Morphed":
        """The map follows the model to its device, and keeps its digits."""
        self.domain = {name: each.to(fn(each).device) for name, each in self.domain.items()}
        return super()._apply(fn, recurse)


for _name in _CARRIED:
    setattr(Morphed, _name, property(lambda model, name=_name: getattr(model.member, name)))  # type: ignore[misc]


def is_morphable(schema: Schema) -> bool:
    return schema.domain is not None and len(schema.domain["columns"]) == len(schema.domain["axes"])


def _tensors(schema: Schema) -> dict[str, Tensor]:
    assert schema.domain is not None
    return {name: torch.tensor(schema.domain[name]) for name in (*morph.ARRAYS, "columns")}


def _mapped(
    domain: dict[str, Tensor], alpha: Tensor, x: Tensor, solve: morph.Solver = morph.solve
) -> Tensor:
    """(B, m) and (1 or B, J, d) give (B, J, d). A coordinate such as time stays as it is."""
    columns, x = domain["columns"], x.double()
    points = x.index_select(2, columns)
    moves = morph.to_reference(domain, alpha.double(), points, solve) - points
    return x + moves @ torch.eye(x.shape[2], dtype=x.dtype, device=x.device).index_select(
        0, columns
    )


def on_reference(model: Surrogate, rows: "Samples") -> tuple[Surrogate, "Samples"]:
    """The model that has the records, and samples with the points that it takes."""
    if not isinstance(model, Morphed) or rows.alpha is None:
        return model, rows
    domain = {name: each.cpu() for name, each in model.domain.items()}
    x = _mapped(domain, rows.alpha, rows.x[None] if rows.x.ndim == 2 else rows.x)
    return model.member, rows._replace(x=x)


def unwrapped(model: Surrogate, data: "Dataset") -> tuple[Surrogate, "Dataset"]:
    """Likewise for a dataset that is aligned to the model."""
    return (model.member, reference_data(data)) if isinstance(model, Morphed) else (model, data)


def reference_data(data: "Dataset") -> "Dataset":
    """The same samples with their points on the reference shape. Arrays on disk stay there."""
    from ..data.formats.arrays import Array
    from ..data.stored import OnDisk

    domain, result = _tensors(data.schema), copy.copy(data)
    shape = (*data.sample_shape, data.points, data.x_dim)
    numbers = np.arange(len(data)).reshape(data.sample_shape)

    def fetch(index: tuple[slice, ...]) -> np.ndarray:
        samples = torch.from_numpy(numbers[index[: numbers.ndim]].copy())
        alpha = data.read("alpha", data.rows_of("alpha", samples.flatten()))
        x = data.x[None] if data.shared_points else data.read("x", samples.flatten())
        step = morph.MAPPED_PAIRS // len(domain["landmarks"]) ** 2
        pairs = zip(alpha.split(step), x.expand(len(alpha), -1, -1).split(step), strict=True)
        mapped = torch.cat([_mapped(domain, *pair) for pair in pairs])
        return mapped.unflatten(0, samples.shape).numpy()[..., index[-2], index[-1]]

    array = Array(shape, np.dtype(float), fetch)
    result.x = OnDisk("x", array, torch.float64) if data.on_disk else torch.from_numpy(array.read())
    return result
