"""What is believed about a kernel's settings before the data is seen."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mno_ext.models.kernel.covariance import BLENDS, PER_COLUMN, PER_FACTOR, Settings
from mno_ext.training.kernel.features import Group

LIMIT = 4.0  # of each free number, in standard deviations
# The noise's variance, relative to the process's: the usual one and the least.
USUAL_NOISE, LEAST_NOISE = math.log(1e-5), math.log(1e-12)
# So many leading components of a field have a length and a weight in blends, or a warp.
OWN_LENGTHS, OWN_WARPS = 16, 2
BLEND_SPREAD = 0.5


@dataclass(frozen=True)
class Prior:
    """Settings are `mean + design @ free`. `free` is standard normal, and ends with the blends."""

    factors: Tensor  # (F, D + 2)
    mean: Tensor
    design: Tensor
    blended: list[int]  # the columns that take part in blends

    @classmethod
    def of(cls, groups: list[Group], is_product: bool = False, blends: int = 0) -> "Prior":
        """With a factor for each group and each blend, or one for all."""
        columns, count = groups[-1].columns.stop, len(groups) + blends if is_product else 1
        size = PER_COLUMN * columns + PER_FACTOR * count + 1
        factors = torch.zeros(count, columns + BLENDS, dtype=torch.float64)
        mean, directions = torch.zeros(size, dtype=torch.float64), []
        place = Settings(*(at.flatten() for at in Settings.of(torch.arange(size), columns)))

        def vary(where: Any, by: Any) -> None:
            directions.append(torch.zeros_like(mean))
            directions[-1][where] = by

        mean[place.sharpness] = 0.0 if is_product else -0.5 * math.log(len(groups))
        mean[place.slope], mean[place.focus] = -2.0, -3.0
        vary(place.sharpness, 1.0)
        vary(place.slope, 1.0)
        blended: list[int] = []
        for index, group in enumerate(groups):
            span, own = group.columns, range(columns)[group.columns]
            factors[index % count, span] = 1
            blended += own[:OWN_LENGTHS]
            vary(place.sharpness[span], 1.0 if is_product else 2.0)
            vary(place.slope[span], 2.0)
            for column in own[: {"number": 1, "label": 0, "field": OWN_WARPS}[group.kind]]:
                # Halfway between a logarithm and a straight line, with both within reach.
                mean[place.bend[column]], mean[place.focus[column]] = group.straight / 2, -1.0
                usual = 0.7 if group.kind == "number" else 0.35
                vary(place.bend[column], math.hypot(usual, 0.6 * group.straight))
                vary(place.focus[column], 1.0)
                vary(place.centre[column], 0.8)
            if group.spreads is not None and len(own) > 1:
                for entries in (place.sharpness[span], place.slope[span]):
                    vary(entries, 0.4 * (group.spreads / group.spreads[0]).log())  # toward white
                    for entry in entries[:OWN_LENGTHS]:
                        vary(entry, 0.5)
        mean[place.share] = -0.5 * math.log(count) if is_product else 20.0
        mean[place.smooth], mean[place.noise] = 2.0, USUAL_NOISE
        shapes = [(place.rough, 4.0, 2.0), (place.ratio, 1.0, 0.5), (place.smooth, 3.0, 1.5)]
        for entries, together, apart in shapes + [(place.share, 1.5, 2.5)] * is_product:
            vary(entries, together)
            for entry in entries if is_product else ():
                vary(entry, apart)
        vary(place.noise, (USUAL_NOISE - LEAST_NOISE) / LIMIT)
        for index, row in enumerate(place.blends.view(BLENDS, -1)[:blends]):
            factors[(len(groups) + index) % count, columns + index] = 1
            for entry in row[blended]:
                vary(entry, BLEND_SPREAD)
        return cls(factors, mean, torch.stack(directions, 1), blended)

    def usual(self) -> Tensor:
        return torch.zeros(self.design.shape[1], dtype=torch.float64)

    def settings(self, free: Tensor) -> Tensor:
        return self.mean + self.design @ free
