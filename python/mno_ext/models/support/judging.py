"""Judge samples by the support of a model, whatever records it has."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ..morphed import Morphed, on_reference
from ..rollout import Rollout
from ..rollout.watching import judge_rollout
from ..surrogate import Surrogate
from ..wrapper import Wrapper, with_members
from .findings import Finding
from .record import Support

if TYPE_CHECKING:
    from ...data import Samples


def support_of(model: Surrogate) -> Support | None:
    """The model's record, or else the ranges of its scaling."""
    if model.support is None and model.scaling is not None:
        return Support.of_ranges(model.scaling, model._sizes())
    return model.support


class Judge:
    """A wrapper is supported where all its members are."""

    def __init__(self, model: Surrogate) -> None:
        self.model, model = model, model.member if isinstance(model, Morphed) else model
        parts = [each for each in with_members(model) if not isinstance(each, Wrapper)]
        known = [(each, found) for each in parts if (found := support_of(each))]
        if not known and (own := support_of(model)):
            known = [(model, own)]
        self.schema = model.schema
        self.supports = [(found, [*(each.periodic or ())]) for each, found in known]

    def __call__(self, chunk: "Samples") -> list[Finding]:
        if isinstance(self.model, Rollout):
            return self._of_rollout(self.model, chunk)
        chunk = on_reference(self.model, chunk)[1]
        return [
            finding
            for support, periodic in self.supports
            for finding in support.judge(*chunk[:3], chunk.mask, self.schema, periodic)
        ]

    def _of_rollout(self, model: Rollout, chunk: "Samples") -> list[Finding]:
        """Any time is supported, and u is judged by what the steps read of it."""
        found, axes = [], [model.timing.axis, *(model.space[k] for k in model.places.periodic)]
        for support, _ in self.supports:
            regions = [replace(each, u=None, pairs=None) for each in support.regions]
            found += Support(tuple(regions)).judge(*chunk[:3], chunk.mask, self.schema, axes)
        return found + judge_rollout(model, chunk)
