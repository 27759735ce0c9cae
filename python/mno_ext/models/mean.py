"""The average of several models."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from .records import fingerprint
from .surrogate import Surrogate
from .wrapper import Wrapper


class Mean(Wrapper):
    """The mean of its members' outputs. They may be fitted, or new for `fit` to train together."""

    def __init__(self, members: Iterable[Surrogate], clip: float | None = None) -> None:
        super().__init__(members, clip)
        if type(self).compute is Mean.compute:  # a subclass may do other than average
            periods = [set((member.periodic or {}).items()) for member in self.members]
            self.periodic = dict(set.intersection(*periods)) or None
            self._bound_error()

    def compute(self, alpha: Tensor | None, u: Tensor | None, x: Tensor) -> Tensor:
        return torch.stack([member(alpha, u, x) for member in self.members]).mean(0)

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
            error=torch.stack([each.statistics.error for each in members]).mean(0),
            offsets=torch.cat(offsets)[:: len(members)],  # they may all stem from the same tasks
            length=max(each.statistics.length for each in members),
            new_tasks=all(each.statistics.new_tasks for each in members),
            weights=fingerprint(self),
        )
