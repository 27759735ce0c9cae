"""Recover alpha from sparse, noisy readings of one or more experiments."""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mno_ext.analysis.inversion.limits import as_tensor, check_noise, given_limits
from mno_ext.analysis.inversion.prior import Prior, choose_prior
from mno_ext.analysis.inversion.search import STEP_LENGTHS, Mode, Search
from mno_ext.analysis.prediction import Predictor
from mno_ext.data import Dataset
from mno_ext.data.alignment import Alignment
from mno_ext.models import OperatorModel, Rollout, Surrogate, TaskStatistics
from mno_ext.models.datasets import align
from mno_ext.models.hyperparameters import count
from mno_ext.models.precision import check_precision
from mno_ext.models.records import fingerprint
from mno_ext.models.response import Response, frozen
from mno_ext.models.statistics import HELD_OUT_TASKS, correlated_counts
from mno_ext.models.support.findings import RANGE
from mno_ext.models.support.judging import Judge
from mno_ext.schema import Schema

STARTS = 8
# The most float64 values in one array of the search, which keeps it under about 2 GB in all.
MAX_VALUES = 1 << 26
# A direction is unidentified if the readings leave this share of its prior deviation, or more.
UNIDENTIFIED = 0.5
# A chi-squared, or a pull beyond a bound, is reported from this many standard deviations.
SIGNIFICANT = 4.0


class InversionWarning(UserWarning):
    """The readings do not fit the model or its bounds, or the intervals leave something out."""


@dataclass(frozen=True, eq=False)
class Inversion:
    """What the readings say about alpha. Tensors are float64, on the CPU, in physical units."""

    alpha: Tensor  # (m,), the most probable task
    low: Tensor  # (m,); each value lies between `low` and `high` with probability `coverage`
    high: Tensor  # (m,)
    std: Tensor  # (m,), the standard deviation around `alpha`
    coverage: float
    unidentified: Tensor  # (k, m), changes of alpha, one prior deviation each, that are hardly seen
    alternatives: Tensor  # (n, m), other tasks that fit about as well; the intervals span them
    fitted: Tensor  # the model's readings for `alpha`, shaped like the observed ones
    misfit: float  # the RMS residual over that expected of noise and model error; about 1
    names: list[str]  # of the m values
    units: list[str | None]
    unsupported: bool = False  # whether the model has seen no task like `alpha`

    def to_dict(self) -> dict[str, Any]:
        shown = {name: value for name, value in vars(self).items() if name != "fitted"}
        return {k: v.tolist() if isinstance(v, Tensor) else v for k, v in shown.items()}


@torch.no_grad()
def invert(
    model: Surrogate,
    u: Any,
    x: Any,
    observed: Any,
    noise: Any,
    *,
    mask: Any = None,
    prior: Any = None,
    bounds: Any = None,
    coverage: float = 0.9,
    starts: int = STARTS,
    seed: int = 0,
    fixed: Mapping[str, Any] | None = None,
) -> Inversion:
    """Find the task alpha that I experiments share, with intervals.

    Args:
        u: The inputs (I, q), or None if the model has none.
        x: The points of the readings, (J, d) or (I, J, d).
        observed: The readings, (I, J) or (I, J, C).
        noise: Their standard deviation: one number, one per channel, or one per reading. The
            channels' may be given by name.
        mask: Boolean (I, J), the readings that exist.
        prior: Example tasks (T, m), or a tuple (mean, spread), where the spread is standard
            deviations or a covariance (m, m). By default, the training tasks.
        bounds: (low, high), each one number, (m,) or numbers by name; equal ones fix a value. One
            that is left out is that of the training tasks.
        coverage: The probability of each interval.
        starts, seed: The number of starting points, and what decides them.
        fixed: Values that are known, by name. A quantity with labels must be among them.
    """
    if model.alpha_dim is None:
        raise ValueError("this model has no alpha to recover")
    if not 0 < coverage < 1:
        raise ValueError(f"coverage must lie between 0 and 1, like 0.9; got {coverage!r}")
    starts, seed = count("starts", starts), count("seed", seed, least=0)
    observed = as_tensor("observed", observed)
    typed = {k: torch.as_tensor(v) for k, v in (("u", u), ("x", x)) if _is_single(v)}
    check_precision(model.scaling, model.schema, **typed)
    u, x, y, mask = _experiments(model, u, x, observed, mask)
    variance = check_noise(noise, observed.shape, model.schema).view(y.shape).square()
    limits = given_limits(bounds, fixed, model.schema)
    copy = frozen(model)
    assert copy.scaling is not None and copy.scaling.alpha is not None
    affine = copy.scaling.alpha
    belief = choose_prior(model, affine, prior, limits)
    _check_size(model, y.numel(), starts, len(belief.basis))

    response, errors = Response(copy, u, x, mask, model._like().device), _model_errors(model)
    y, shared = y.where(mask[..., None], 0), torch.zeros(())
    if errors is not None:
        counts = correlated_counts(response.x, mask, errors.length)[..., None]
        shared = (errors.error / response.y.scale) ** 2 * counts
    # Off a linear scale the model's error follows its output, which a first search has to find.
    unit = response.y.unit(y, _own_amplitude(copy, y, variance, mask))
    for _ in range(1 if copy._is_output_affine() else 2):
        total = variance + shared * unit**2
        if not (total[mask] > 0).all():
            raise ValueError("noise must be positive, since this model's own error is not known")
        search = Search(response, belief, y, torch.where(mask[..., None], total.rsqrt(), 0))
        modes = search.modes(starts, seed)
        best = search.alpha(modes[0].w)
        unit = response.unit(best, response(best[None])[0])

    centres = torch.stack([search.alpha(mode.w) for mode in modes]).clamp(belief.low, belief.high)
    covariances, reaches = zip(*(_reach(search, m, errors, coverage) for m in modes), strict=True)
    spread, reach = _variance(covariances[0], belief).sqrt(), torch.stack(reaches)
    # The training range is no certainty about a new task, so only given bounds cut the intervals,
    # and they also span where the readings would take alpha without that range.
    pulls = torch.stack([mode.pull for mode in modes]) @ belief.basis
    pulled = centres + limits.isnan().any(0) * pulls
    lowest, highest = centres.minimum(pulled) - reach, centres.maximum(pulled) + reach
    edges = torch.stack([lowest.amin(0), highest.amax(0)])
    tasks, edges = affine.restore(centres), affine.restore(edges)
    cuts = limits.where(~limits.isnan(), limits.new_tensor([[-math.inf], [math.inf]]))
    tasks, edges = tasks.clamp(*cuts), edges.clamp(*cuts)
    shares, directions = torch.linalg.eigh(covariances[0])
    unseen = directions[:, shares >= UNIDENTIFIED**2].T.flip(0) @ belief.basis
    readings = int(mask.sum()) * y.shape[-1]
    _warn_of_misfit(modes[0], belief, centres[0], spread, readings, model.schema.titles("alpha"))
    experiments = Dataset(
        alpha=tasks[:1].expand(len(y), -1), u=u, x=x, mask=mask, schema=_timed(model, u)
    )
    fitted, unsupported = _fitted(model, experiments), _is_unsupported(model, experiments)
    return Inversion(
        alpha=tasks[0],
        low=edges[0],
        high=edges[1],
        std=spread * affine.unit(tasks[0]),
        coverage=coverage,
        unidentified=unseen * affine.unit(tasks[0]),
        alternatives=tasks[1:],
        fitted=fitted.view(observed.shape),
        misfit=math.sqrt(modes[0].chi_squared / readings),
        names=model.schema.columns("alpha"),
        units=model.schema.units("alpha"),
        unsupported=unsupported,
    )


def invert_tasks(
    model: Surrogate, data: Dataset, noise: Any, **options: Any
) -> Iterator[Inversion]:
    """`invert` for each task of `data` in turn, with its y as the readings.

    The data's alpha, if it has one, only tells which samples belong together. A list of `noise`
    follows the data's channels.
    """
    if data.y is None:
        raise ValueError("array y is missing; it holds the readings")
    wanted = model.schema  # the shape of a mesh is read together with its parameters
    wanted = wanted if wanted.domain else wanted.having("alpha", data.schema.alpha)
    if isinstance(noise, list) and len(noise) == data.channels == model.channels:
        noise = [noise[c] for c in Alignment(data.schema, wanted, roles=["y"]).channels]
    if isinstance(model, Rollout):
        data, timed = model.retimed(data)
        wanted = wanted.having("u", timed.u)
    data = data.aligned_to(wanted)
    samples, ids = data.counted_samples(), data.task_ids()
    if data.layout == "grouped":
        ids = torch.arange(len(data)) // data.sample_shape[1]
    if len(unread := ids[~torch.isin(ids, ids[samples])]):  # skipping it would shift the others
        raise ValueError(f"the mask leaves no reading of task {int(unread[0])}; remove that task")
    for task in ids.unique():
        rows = data.take(samples[ids[samples] == task])
        assert rows.y is not None
        observed = torch.atleast_3d(rows.y)
        observed = observed if model.channels else observed.squeeze(2)
        yield invert(model, rows.u, rows.x, observed, noise, mask=rows.mask, **options)


def _timed(model: Surrogate, u: Tensor | None) -> Schema | None:
    """As in a call of a rollout, its signals are on its own clock."""
    if not isinstance(model, Rollout) or u is None:
        return None
    return Schema(u=model.schema_for(model.record_length(u.shape[1])).u, x=model.schema.x)


def _is_single(values: Any) -> bool:
    return str(getattr(values, "dtype", "")).endswith("float32")


def _experiments(
    model: Surrogate, u: Any, x: Any, observed: Tensor, mask: Any
) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    """u, x, the readings (I, J, C) and their mask, checked as a dataset is."""
    axes = observed.ndim - bool(model.channels)
    if axes not in (1, 2) or not observed.numel():
        wanted = f"(I, J, {model.channels})" if model.channels else "(I, J)"
        raise ValueError(f"observed must have shape {wanted}, got {tuple(observed.shape)}")
    u = None if u is None else torch.atleast_2d(as_tensor("u", u))
    x, y = as_tensor("x", x), observed if axes == 2 else observed[None]
    x = x[:, None] if x.ndim == 1 else x
    if u is not None and (u.ndim != 2 or len(u) != len(y)):
        raise ValueError(
            f"u must have one row for each of the {len(y)} experiments in observed "
            f"{tuple(observed.shape)}, got {tuple(u.shape)}"
        )
    mask = torch.ones(y.shape[:2], dtype=torch.bool) if mask is None else torch.as_tensor(mask)
    mask = mask.cpu().expand(len(y), -1) if mask.ndim == 1 else mask.cpu()
    try:
        data = Dataset(
            alpha=y.new_zeros(len(y), model.alpha_dim or 0),
            u=u,
            x=x,
            y=y,
            mask=mask,
            schema=_timed(model, u),
        )
        align(model, data)
    except ValueError as error:
        raise ValueError(f"{error} (y is the observed array)") from None
    if not mask.any():
        raise ValueError("the mask leaves no reading")
    return u, x, torch.atleast_3d(y), mask.bool().expand(y.shape[:2])


def _own_amplitude(model: Surrogate, y: Tensor, variance: Tensor, mask: Tensor) -> Tensor | None:
    """(I, 1, C): the size of each experiment's readings, in the channels that have an amplitude."""
    if model.scaling is None or (growth := getattr(model.scaling.y, "growth", None)) is None:
        return None
    squares = ((y**2 + variance) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
    return squares.sqrt().where(squares > 0, growth[0].exp()).where(growth.any(0), 1)[:, None]


def _check_size(model: Surrogate, readings: int, starts: int, rank: int) -> None:
    features = model.factors[model.alpha_branch is None] if isinstance(model, OperatorModel) else 1
    size = max(features, rank + HELD_OUT_TASKS, starts * max(rank + 1, len(STEP_LENGTHS) + 1))
    if readings * size > MAX_VALUES:
        raise ValueError(
            f"{readings} readings pass the limit of {MAX_VALUES // size} for this model and "
            f"{starts} starts; use fewer readings or fewer starts"
        )


def _model_errors(model: Surrogate) -> TaskStatistics | None:
    """The statistics, if they describe these weights."""
    statistics = model.statistics
    if statistics is None or statistics.weights != fingerprint(model):
        why = "was never measured" if statistics is None else "was measured for other weights"
        _warn(f"the model's own error {why}, so the intervals leave it out and may be too narrow")
        return None
    if not statistics.new_tasks:
        _warn("the model had too few tasks to test it on new ones; the intervals may be too narrow")
    return statistics


def _variance(covariance: Tensor, prior: Prior) -> Tensor:
    return (covariance @ prior.basis * prior.basis).sum(0) + prior.remainder**2


def _reach(
    search: Search, mode: Mode, errors: TaskStatistics | None, coverage: float
) -> tuple[Tensor, Tensor]:
    """A mode's covariance with the model's error, and the half-width (m,) of its intervals."""
    from scipy.special import ndtri, stdtrit  # slow to load

    level, drift, widening = (1 + coverage) / 2, torch.zeros_like(mode.covariance), 1.0
    if errors is not None:  # measured on a few tasks, so it takes Student's quantile
        drift = search.drift(mode, errors.offsets)
        widening = float(stdtrit(len(errors.offsets), level) / ndtri(level)) ** 2
    variance = _variance(mode.covariance + widening * drift, search.prior)
    return mode.covariance + drift, float(ndtri(level)) * variance.sqrt()


def _fitted(model: Surrogate, experiments: Dataset) -> Tensor:
    """`predict`, warning only of ranges: the estimate of alpha and a measured u are both noisy."""
    predictor = Predictor(model, experiments)
    y = predictor.values(predictor.everything())
    predictor.cautions.warn(model.clip, only=[("u", RANGE), ("x", RANGE)])
    return y


def _is_unsupported(model: Surrogate, experiments: Dataset) -> bool:
    """Whether the support marks the estimate; it then warns."""
    for finding in Judge(model)(align(model, experiments).take(experiments.counted_samples())):
        if "alpha" in finding.roles and finding.rows.any():
            _warn(
                f"the estimate is unsupported: {' and '.join(finding.roles)} {finding.kind}, with "
                f"{finding.example(int(finding.rows.nonzero()[0]))}. The model's error is not "
                "known there, so do not trust alpha or its intervals"
            )
            return True
    return False


def _warn_of_misfit(
    mode: Mode, prior: Prior, alpha: Tensor, spread: Tensor, readings: int, titles: list[str]
) -> None:
    free = alpha + mode.pull @ prior.basis
    beyond = (free - free.clamp(prior.low, prior.high)).abs() > SIGNIFICANT * spread + 1e-6
    if beyond.any():
        _warn(
            f"the readings pull {titles[int(beyond.nonzero()[0])]} well beyond its bound; "
            "the task may lie outside the bounds, which are by default the training range"
        )
    # The cube root of a chi-squared is nearly normal (Wilson and Hilferty).
    width = 2 / (9 * readings)
    if (mode.chi_squared / readings) ** (1 / 3) > 1 - width + SIGNIFICANT * math.sqrt(width):
        _warn(
            f"the best fit misses the readings by {math.sqrt(mode.chi_squared / readings):.3g} "
            "times what the noise and the model's error explain, so do not trust alpha or its "
            "intervals; check the noise, the units and the bounds"
        )


def _warn(message: str) -> None:
    warnings.warn(message, InversionWarning, stacklevel=5)
