"""The average of several models."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .exact.model import inside
from .kernel.model import KernelMNO
from .records import fingerprint
from .scaling import OutputScale
from .surrogate import Surrogate
from .wrapper import Wrapper


class Mean(Wrapper):
    """The mean of its members' outputs. They may be fitted, or new for `fit` to train together.

    `shares` has a row for each member, with its weight in each channel. A channel that the first
    member keeps to one sign then keeps it in the mean too.
    """

    def __init__(
        self,
        members: Iterable[Surrogate],
        clip: float | None = None,
        shares: Sequence[Sequence[float]] | None = None,
    ) -> None:
        super().__init__(members, clip)
        self.shares = None if shares is None else [list(map(float, row)) for row in shares]
        if self.shares is not None:
            table, shape = self._table(), (len(self.members), self.channels or 1)
            if table.shape != shape or table.min() < 0 or (table.sum(0) - 1).abs().max() > 1e-6:
                raise ValueError(f"shares must have the shape {shape}, and add up to 1 by channel")
        if type(self).compute is Mean.compute:  # a subclass may do other than average
            periods = [set((member.periodic or {}).items()) for member in self.members]
            self.periodic = dict(set.intersection(*periods)) or None
            self._bound_error()

    def compute(self, alpha: Tensor | None, u: Tensor | None, x: Tensor) -> Tensor:
        outputs = torch.stack([member(alpha, u, x) for member in self.members])
        if self.shares is None:
            return outputs.mean(0)
        outputs = outputs if self.channels else outputs[..., None]
        y = (outputs * self._table().to(outputs)[:, None, None]).sum(0)
        scale = getattr(self.members[0].scaling, "y", None)
        return scale.signed(y) if isinstance(scale, OutputScale) and not self.training else y

    @property
    def config(self) -> dict[str, Any]:
        return {k: v for k, v in super().config.items() if k != "shares" or v is not None}

    def _table(self) -> Tensor:
        equal = [[1 / len(self.members)] * (self.channels or 1)] * len(self.members)
        return torch.tensor(self.shares or equal, dtype=torch.float64, device="cpu")

    def _bound_error(self) -> None:
        """The RMS error of a mean is at most the mean of its members', so inversion can use it."""
        members = self.members
        if self.statistics is None or not all(
            each.statistics and each.statistics.weights == fingerprint(each) for each in members
        ):
            return
        assert self.scaling is not None and self.scaling.alpha is not None
        if any(each.scaling.output_kinds() != self.scaling.output_kinds() for each in members):
            return  # their errors have different units
        centre = (self.statistics.low + self.statistics.high).to(self.scaling.alpha.table) / 2
        units = [each.scaling.alpha.unit(centre).cpu() for each in members]
        offsets = [m.statistics.offsets * u / units[0] for m, u in zip(members, units, strict=True)]
        self.statistics = replace(
            self.statistics,
            error=torch.stack([each.statistics.error for each in members])
            .mul(self._table())
            .sum(0),
            offsets=torch.cat(offsets)[:: len(members)],  # they may all stem from the same tasks
            length=max(each.statistics.length for each in members),
            new_tasks=all(each.statistics.new_tasks for each in members),
            weights=fingerprint(self),
        )


def kernels_in(model: Surrogate) -> list[KernelMNO]:
    """`model` if it is a kernel, or else the kernels that it is a `Mean` of, inside any `Exact`."""
    model = inside(model)
    parts = model.members if type(model) is Mean else [model]
    return [each for each in parts if isinstance(each, KernelMNO)]
