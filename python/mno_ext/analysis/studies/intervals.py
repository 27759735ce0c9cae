"""95% intervals for products of powers of mean errors, from repeats that are paired."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Interval(NamedTuple):
    """An estimate and its 95% interval."""

    value: float
    low: float
    high: float

    def exp(self) -> "Interval":
        return Interval(*(math.exp(min(entry, 700)) for entry in self))

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def log_contrast(errors: ArrayLike, weights: ArrayLike, overlap: float = 0.0) -> Interval:
    """sum_k weights[k] log(mean errors[k]), for `errors` of shape (K, repeats).

    Student's t on the linearised statistic, so what a repeat's errors have in common cancels.
    Repeats that resample one dataset are correlated; `overlap`, the ratio of test to training
    samples, widens the interval by Nadeau and Bengio's correction.
    """
    from scipy.special import stdtrit  # slow to load

    values = np.maximum(np.asarray(errors, dtype=float), np.finfo(float).tiny)
    repeats, means, weights = values.shape[1], values.mean(1), np.asarray(weights, dtype=float)
    if repeats < 2:
        raise ValueError(f"an interval needs at least 2 repeats, got {repeats}")
    spread = (weights @ (values / means[:, None])).std(ddof=1)
    radius = float(stdtrit(repeats - 1, 0.975) * spread) * math.sqrt(1 / repeats + overlap)
    centre = float(weights @ np.log(means))
    return Interval(centre, centre - radius, centre + radius)


def mean_interval(errors: ArrayLike, overlap: float = 0.0) -> Interval:
    """The mean of one error per repeat."""
    return log_contrast(np.array([errors]), [1], overlap).exp()


def ratio_interval(errors: ArrayLike, reference: ArrayLike, overlap: float = 0.0) -> Interval:
    """The ratio of two mean errors, whose repeats used the same seeds."""
    return log_contrast(np.array([errors, reference]), [1, -1], overlap).exp()
