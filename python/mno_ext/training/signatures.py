"""Three numbers for each task or input, which rounding moves by no more than a known amount.

A digest of rounded values would fail wherever a value lies near a step of the rounding, and a long
input always has such a value. These are sums of the standardized values with fixed weights instead.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.dataset import CHUNK_VALUES
from mno_ext.models import Affine, Surrogate
from mno_ext.models.scaling import Radial
from mno_ext.models.support.features import scrambled

SUMS = 3
# They are stored in steps of this many standard deviations, modulo 2^32 steps.
STEP, PERIOD = 2.0**-25, 1 << 32
# However coarsely a row was written, it is told from one that is this many deviations away.
LOOSEST = 1e-2
# Any value may be off by this share, as after other arithmetic, up to so many deviations.
JITTER, MOST_JITTER = 5e-12, 2e-7
# Rounding blurs a column whose mean is many deviations. Beyond this many it gets less weight than
# the others, down to this share.
BLURRED, LEAST_WEIGHT = 10.0, 1e-3
# So many values of a row show how it was written.
PROBED = 16
_SINGLE = 2.0**-24


class Signatures(NamedTuple):
    """For S samples. Each error is a bound on what rounding does to a sum."""

    sums: Tensor  # (S, 3)
    slope: Tensor  # (S,): the error for a relative rounding of 1
    precision: Tensor  # (S,): the relative rounding that the row shows
    error: Tensor  # (S,): the error from being written with six decimals, if it was

    def slack(self, precision: float) -> Tensor:
        """(S,): how far the sums may be from those of a copy that had this precision."""
        rounding = self.slope * self.precision.clamp(min=precision) + self.error
        return rounding.clamp(max=LOOSEST) + (self.slope * JITTER).clamp(max=MOST_JITTER)


def signatures(model: Surrogate, role: str, data: Dataset, samples: Tensor) -> Signatures:
    columns = getattr(data, f"{role}_dim")
    affine = getattr(model.scaling, role, None) or Affine(0, 1, 0, 0)
    start = 0 if role == "alpha" else SUMS * (model.alpha_dim or 0)
    weights = (2 * scrambled(start, SUMS * columns) - 1).view(columns, SUMS) / math.sqrt(columns)
    clarity = (BLURRED * affine.scale / affine.shift.abs()).clamp(max=1)
    clarity = clarity if affine.knee is None else clarity.where(affine.knee == 0, 1)
    weights = weights.to(clarity) * (clarity / clarity.max()).clamp(min=LEAST_WEIGHT)[:, None]
    probed = (scrambled(0, PROBED) * columns).long()

    def bound(errors: Tensor) -> Tensor:
        """Many roundings add up like random numbers."""
        spread = 2 * (errors.square() @ weights.square()).sqrt()
        return (
            (spread if columns > PROBED else spread.minimum(errors @ weights.abs())).amax(1).cpu()
        )

    # A row that many samples share is read once.
    distinct, places = data.rows_of(role, samples).unique(return_inverse=True)
    found, done = torch.empty(len(distinct), SUMS + 3, dtype=torch.float64), 0
    for rows in distinct.split(max(1, CHUNK_VALUES // columns)):
        values = data.read(role, rows).to(weights)
        precision, has_decimals = _precision(
            (values[:, probed] if columns > PROBED else values).cpu()
        )
        steps, own = 1 / affine.unit(values), found[done : (done := done + len(values))]
        standardized = affine.standardize(values)
        if isinstance(affine, Radial):
            steps = steps / torch.where(affine.weights > 0, affine.divisor(standardized), 1)
        own[:, :SUMS] = standardized @ weights
        own[:, SUMS], own[:, SUMS + 1] = bound(values.abs() * steps), precision
        own[:, SUMS + 2] = 5e-7 * bound(steps) * has_decimals if has_decimals.any() else 0
    found = found.nan_to_num(0, 1e9, -1e9)[places]
    return Signatures(found[:, :SUMS], *found[:, SUMS:].T)


def _precision(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's relative rounding, and whether it has six decimals at most."""

    def whole(scaled: Tensor, slack: float = 1e-14) -> Tensor:
        return ((scaled - scaled.round()).abs() <= slack * scaled.abs()).all(1)

    sizes = values.abs().clamp(min=1e-300)
    mantissas = sizes / 10 ** sizes.log10().floor()
    is_single = (values.float() == values).all(1)
    precision = _SINGLE * (is_single | whole(mantissas * 1e8)).double()
    precision[whole(mantissas * 1e6)] = 5e-7
    precision[whole(mantissas * 1e5) | (is_single & whole(mantissas * 1e5, 1.01 * _SINGLE))] = 5e-6
    return precision, whole(values * 1e6)


def stored(sums: Tensor) -> Tensor:
    """As int32, which wraps around."""
    return ((sums / STEP).round().remainder(PERIOD) - PERIOD // 2).int()


def matches(keys: Tensor, sums: Tensor, slack: Tensor) -> Tensor:
    """(S,): whether each row of `sums` is within its `slack` of one of the `stored` keys."""
    from scipy.spatial import KDTree

    if not len(keys):
        return torch.zeros(len(sums), dtype=torch.bool)
    tree = KDTree(keys.numpy() + float(PERIOD // 2), boxsize=PERIOD, balanced_tree=False)
    limits = slack.numpy() / STEP + 0.6
    distances, _ = tree.query(sums.numpy() / STEP, p=np.inf, distance_upper_bound=2 * limits.max())
    return torch.from_numpy(distances <= limits)
