"""`model.support`: one region for each dataset that the model was trained on."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...schema import INPUTS, Schema
from ..records import check_shapes
from ..scaling import Scaling
from .cloud import Cloud
from .domain import Domain
from .findings import PAIRING, Finding, first_of
from .inputs import PAIRED, Input
from .ranges import from_affine

# These bound the file, however often a model is adapted. All regions share the last three.
MAX_REGIONS, KEPT_SAMPLES, KEPT_VALUES, KEPT_POINTS = 16, 512, 1 << 18, 2048
# Inputs are kept for this many samples of each region, however long they are.
FEWEST_KEPT = 4
# By what share of a scaling's ranges fresh values are allowed to pass them.
RANGE_SHARE = {"alpha": 0.2, "u": 0.2, "x": 0.1}


@dataclass(frozen=True, eq=False)
class Kept:
    """Some training samples' alpha and u, side by side, and some points. Both are shuffled."""

    offset: Tensor  # (m + q,), which float32 could not hold
    inputs: Tensor  # (n, m + q) float32, less the offset and over the scale
    scale: Tensor  # (m + q,)
    m: int
    points: Tensor  # (J, d)

    @classmethod
    def of(cls, inputs: Tensor, m: int, points: Tensor) -> "Kept":
        offset = torch.zeros_like(inputs[0]).clamp(inputs.amin(0), inputs.amax(0))
        scale = (inputs - offset).abs().amax(0).clamp(min=torch.finfo(torch.float64).tiny)
        return cls(offset, ((inputs - offset) / scale).float(), scale, m, points).thinned(1)

    def thinned(self, sharers: int) -> "Kept":
        count = max(FEWEST_KEPT, min(KEPT_SAMPLES, KEPT_VALUES // len(self.offset)) // sharers)
        inputs, points = self.inputs[:count].clone(), self.points[: KEPT_POINTS // sharers].clone()
        return replace(self, inputs=inputs, points=points)

    def rows(self, rows: Tensor | slice) -> Tensor:
        return self.inputs[rows] * self.scale + self.offset

    def split(self, rows: Tensor) -> tuple[Tensor | None, Tensor | None]:
        alpha, u = (part if part.shape[1] else None for part in rows.tensor_split([self.m], 1))
        return alpha, u


@dataclass(frozen=True, eq=False)
class Region:
    """The support that one dataset gives."""

    x: Domain
    alpha: Input | None = None
    u: Input | None = None
    pairs: Cloud | None = None  # of the leading coordinates of alpha and u, side by side
    kept: Kept | None = None
    samples: int = 0

    def check(self, sizes: Mapping[str, int | None]) -> None:
        m, q, d = (sizes[role] or 0 for role in (*INPUTS, "x"))
        self.x.check(d)
        for part, columns in ((self.alpha, m), (self.u, q)):
            if (part is None) != (columns == 0):
                raise ValueError("the support does not have the model's inputs")
            if part is not None:
                part.check(columns)
        if self.pairs is not None:
            clouds = [part.cloud for part in (self.alpha, self.u) if part and part.cloud]
            self.pairs.check(sum(min(PAIRED, cloud.rows.shape[1]) for cloud in clouds))
        if (kept := self.kept) is not None:
            check_shapes(kept, offset=(m + q,), scale=(m + q,), points=(None, d))
            check_shapes(kept, torch.float32, inputs=(None, m + q))
            if kept.m != m or min(self.samples, len(kept.inputs), len(kept.points)) < 1:
                raise ValueError("the support's examples do not fit the model")

    def judge_inputs(self, alpha: Tensor | None, u: Tensor | None, schema: Schema) -> list[Finding]:
        found, places = [], []
        for role, values in zip(INPUTS, (alpha, u), strict=True):
            if values is not None and getattr(self, role) is not None:
                own, place = getattr(self, role).judge(role, values.double(), schema)
                found += own
                places.append(place)
        if self.pairs is not None:
            excess = self.pairs.excess(paired := torch.cat(places, 1), paired)
            text = "a pair {:.3g} times as far from the training pairs as is supported"
            found.append(Finding(INPUTS, PAIRING, excess > 1, lambda row: text.format(excess[row])))
        return first_of(found)


@dataclass(frozen=True, eq=False)
class Support:
    """The labelled data that a model was trained on. A sample must lie in one of the regions."""

    regions: tuple[Region, ...]

    @classmethod
    def of_ranges(cls, scaling: Scaling, sizes: Mapping[str, int | None]) -> "Support":
        """All that is known of a model that has a scaling, but no record of its own."""
        ranges = {
            role: from_affine(getattr(scaling, role), size, share, has_fields=role != "x")
            for role, share in RANGE_SHARE.items()
            if (size := sizes[role]) is not None
        }
        alpha, u = (Input(ranges[role]) if role in ranges else None for role in INPUTS)
        return cls((Region(Domain(ranges["x"]), alpha, u),))

    def check(self, sizes: Mapping[str, int | None]) -> None:
        if not self.regions:
            raise ValueError("the support has no region")
        for region in self.regions:
            region.check(sizes)

    def judge(
        self,
        alpha: Tensor | None,
        u: Tensor | None,
        x: Tensor,
        mask: Tensor | None,
        schema: Schema,
        periodic: Collection[int] = (),
    ) -> list[Finding]:
        """What is new in B samples, each by the region in which it has the fewest findings."""
        count = len(next(rows for rows in (alpha, u) if rows is not None))
        x = x.double().reshape(-1, *x.shape[-2:])
        counted = torch.ones((), dtype=torch.bool).expand(count, x.shape[1])
        judged = [
            region.judge_inputs(alpha, u, schema)
            + first_of(
                region.x.judge(x, counted if mask is None else mask, schema.titles("x"), periodic)
            )
            for region in self.regions
        ]
        if len(judged) == 1:
            return judged[0]
        tallies = [sum((each.rows for each in found), torch.zeros(count)) for found in judged]
        best = torch.stack(tallies).argmin(0)
        return [
            Finding(each.roles, each.kind, rows, functools.partial(_in_set, each.example, index))
            for index, found in enumerate(judged)
            for each in found
            if (rows := each.rows & (best == index)).any()
        ]

    def joined(self, new: "Support", schema: Schema) -> "Support":
        """Both supports. Of too many regions, the old one that the others cover best is dropped."""
        regions = [*self.regions, *new.regions]
        while len(regions) > MAX_REGIONS:
            del regions[min(range(len(regions) - 1), key=lambda i: _loss(regions, i, schema))]
        sharers = sum(region.kept is not None for region in regions)
        return Support(tuple(replace(r, kept=r.kept and r.kept.thinned(sharers)) for r in regions))

    def examples(
        self, count: int, generator: torch.Generator | None = None
    ) -> tuple[Tensor | None, Tensor | None, Tensor] | None:
        """alpha (count, m) and u (count, q) of real training samples, and training points (J, d).

        All are physical and float64. Samples repeat only if `count` is more than are kept. A larger
        dataset gives more of them, by the root of its size. None if the record has only ranges.
        """
        sets = [(each.kept, each.samples) for each in self.regions if each.kept is not None]
        if not sets:
            return None
        sizes = torch.tensor([len(kept.inputs) for kept, _ in sets])
        weights = torch.tensor([samples**0.5 for _, samples in sets]) / sizes
        weights = weights.repeat_interleave(sizes)
        chosen = weights.multinomial(count, count > len(weights), generator=generator)
        rows = torch.cat([kept.rows(slice(None)) for kept, _ in sets])[chosen]
        return *sets[0][0].split(rows), torch.cat([kept.points for kept, _ in sets]).unique(dim=0)


def _in_set(example: Callable[[int], str], index: int, row: int) -> str:
    return f"{example(row)}, in training set {index + 1}"


def _loss(regions: list[Region], index: int, schema: Schema) -> float:
    """About how many training samples only this region supports."""
    if (kept := regions[index].kept) is None:
        return torch.inf
    others = Support((*regions[:index], *regions[index + 1 :]))
    found = others.judge(*kept.split(kept.rows(slice(None))), kept.points, None, schema)
    return regions[index].samples * max((float(f.rows.double().mean()) for f in found), default=0)
