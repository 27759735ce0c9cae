"""Sobol indices of a model's channels: the share of their variance that each input explains."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from mno_ext.analysis.cautions import PredictionWarning
from mno_ext.analysis.design.factors import Ranges, Space
from mno_ext.analysis.design.runs import Runs
from mno_ext.analysis.reading import Data
from mno_ext.data.dataset import CHUNK_VALUES
from mno_ext.models import Surrogate
from mno_ext.models.datasets import output_chunks

SAMPLES, FEWEST_SAMPLES, CONFIDENCE = 16_384, 128, 0.95
# The samples form at least this many independent Sobol sequences, whose scatter gives the
# intervals. A bootstrap would take the points for random, and overstate it several times.
REPEATS = 8
# One sequence has at most so many samples, points and outputs in all: 32 MB, which SciPy copies.
_LONGEST, POINTS, _VALUES = 2048, 256, 1 << 22
_ROUNDING = 1e-12  # a channel that varies by this share of its size is constant
_MOST_UNSUPPORTED = 0.05


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """Indices (channels, factors), with 95% intervals (channels, factors, 2) for their sampling
    error. They are the model's, so its own error comes on top. A constant channel has NaN."""

    channels: list[str]
    factors: list[str]
    first_order: Tensor  # the share of the variance that a factor explains alone
    total: Tensor  # the same with all its interactions
    first_order_interval: Tensor
    total_interval: Tensor
    drawn: list[str]  # how each factor was varied, in words
    unsupported: float  # the share of the samples that lay outside what the model has seen
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON: each channel has its `first_order` and `total` by factor."""

        def by_factor(values: Tensor) -> dict[str, Any]:
            plain = [None if each.isnan().any() else each.tolist() for each in values]
            return dict(zip(self.factors, plain, strict=True))

        kinds = "first_order", "total", "first_order_interval", "total_interval"
        return {
            "channels": {
                name: {kind: by_factor(getattr(self, kind)[channel]) for kind in kinds}
                for channel, name in enumerate(self.channels)
            },
            "factors": dict(zip(self.factors, self.drawn, strict=True)),
            "confidence": CONFIDENCE,
            "unsupported": self.unsupported,
            "notes": self.notes,
        }


def sensitivity(
    model: Surrogate,
    data: Data | None = None,
    *,
    ranges: Ranges | None = None,
    independent: bool = False,
    samples: int = SAMPLES,
    seed: int = 0,
) -> Sensitivity:
    """First-order and total Sobol indices of each channel, over the inputs of the training runs.

    The index of a field is the mean of its points' indices, weighted by their variance. A label or
    an input function is one factor, and so are inputs that varied together in the runs.

    Args:
        data: Runs whose inputs and points are used in place of the training runs'.
        ranges: By name, `(low, high)` to vary a number over, or a number or label to hold it at.
        independent: Vary every input on its own, even if the runs did not.
        samples: The model is called on about `samples * (factors + 2)` inputs.
    """
    found = indices(Space.of(Runs.of(model, data), ranges, independent), samples, seed)
    if found.unsupported > _MOST_UNSUPPORTED:
        warnings.warn(found.notes[-1], PredictionWarning, stacklevel=2)
    return found


def indices(space: Space, samples: int, seed: int = 0) -> Sensitivity:
    if not isinstance(samples, int) or samples < FEWEST_SAMPLES:
        raise ValueError(f"samples must be an integer from {FEWEST_SAMPLES}, got {samples!r}")
    runs, count, random = space.runs, len(space.factors), np.random.default_rng(seed)
    channels = runs.model.schema.columns("y")
    each = (count + 2) * len(channels)
    length = 1 << int(math.log2(max(8, min(_LONGEST, samples // REPEATS, _VALUES // each))))
    points = max(1, min(POINTS, _VALUES // (each * length)))
    sums, unsupported, order = [], [], random.permutation(len(runs.points))
    for number in range(samples // length):
        # Each sequence has its own random points, so the intervals cover that choice too.
        x = runs.points[np.sort(np.roll(order, -number * points)[:points])]
        a, b = np.hsplit(stats.qmc.Sobol(2 * count, seed=random).random(length), 2)
        mixed = [np.where(np.arange(count) == factor, b, a) for factor in range(count)]
        sums.append(_variances(outputs(space, np.vstack([a, b, *mixed]), x), length))
        unsupported.append(runs.unsupported(space.rows(a[:32])).mean())

    parts, whole = (np.stack(each) for each in zip(*sums, strict=True))  # (R, 2, C, F), (R, C, 1)
    with np.errstate(invalid="ignore", divide="ignore"):
        estimate = parts.mean(0) / whole.mean(0)
        scatter = (parts - estimate * whole[:, None]).std(0, ddof=1) / whole.mean(0)
    half = stats.t.ppf(0.5 + CONFIDENCE / 2, len(sums) - 1) * scatter / len(sums) ** 0.5
    values = torch.from_numpy(estimate).clamp(0, 1)
    edges = torch.from_numpy(np.stack([estimate - half, estimate + half], -1)).clamp(0, 1)
    names, drawn = [f.name for f in space.factors], [f.drawn for f in space.factors]
    share = float(np.mean(unsupported))
    notes = _notes(space, share)
    return Sensitivity(
        channels, names, values[0], values[1], edges[0], edges[1], drawn, share, notes
    )


def outputs(space: Space, unit: np.ndarray, x: Tensor) -> np.ndarray:
    """(n, J, C)"""
    runs, step, pieces = space.runs, max(1, CHUNK_VALUES // len(space.base)), []
    for start in range(0, len(unit), step):
        data = runs.dataset(space.rows(unit[start : start + step]), x)
        pieces += [y for _, _, y in output_chunks(runs.model, data, torch.arange(len(data)))]
    return torch.cat(pieces).numpy()


def _variances(y: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The first-order and total variances (2, C, F) and the whole (C, 1), summed over points."""
    _, points, channels = y.shape
    split = y.reshape(-1, length, points * channels).transpose(0, 2, 1)
    variance = split[:2].var((0, 2))
    variance *= variance > (_ROUNDING * split[0, :, 0]) ** 2
    if len(variance) == 1:  # SciPy fails on one output with one factor
        split = split.repeat(2, 1)
    given = {"f_A": split[0], "f_B": split[1], "f_AB": split[2:]}
    found = stats.sobol_indices(func=given, n=length)
    shares = np.reshape([found.first_order, found.total_order], (2, split.shape[1], -1))
    parts = (shares[:, : len(variance)] * variance[:, None]).reshape(2, points, channels, -1)
    return parts.sum(1), variance.reshape(points, channels, 1).sum(0)


def _notes(space: Space, unsupported: float) -> list[str]:
    notes = [
        f"{', '.join(part.name for part in factor.parts)} vary together in the runs, so they are "
        "one factor; their separate effects cannot be told from such runs."
        for factor in space.factors
        if len(factor.parts) > 1
    ]
    notes += [f"Held constant: {', '.join(space.held)}."] * bool(space.held)
    if unsupported > _MOST_UNSUPPORTED:
        notes.append(
            f"{unsupported:.0%} of the inputs that were tried lie outside what the model has seen, "
            "so the indices may be far off."
        )
    return notes
