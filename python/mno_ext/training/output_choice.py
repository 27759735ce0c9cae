"""Choose the scale of each channel of y: from the data, and in doubt by a short trial."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mno_ext.data import Dataset, Split
from mno_ext.data.subsets import bounded_part, random_part
from mno_ext.models import Scaling, Surrogate, Wrapper
from mno_ext.models.datasets import output_chunks
from mno_ext.models.wrapper import with_members
from mno_ext.training.budget import Budget
from mno_ext.training.decades import Channel, find_channels, read_examples, relative_to_peak
from mno_ext.training.outputs import Scales, check_on_scale
from mno_ext.training.scaling import fit_scaling, has_affine_branch

# What each kind is called in a sentence.
KINDS = {
    "linear": "on a linear scale",
    "log": "on a logarithmic scale",
    "amplitude": "relative to each sample's amplitude",
}
SIGNS = {0: "", 1: ", never negative", -1: ", never positive"}
# Each of the two trials takes this share of the budget, within these numbers of steps. Shorter
# ones only show which scale starts faster.
TRIAL_SHARE, LEAST_STEPS, MOST_STEPS, LEAST_SECONDS = 0.125, 150, 300, 4.0
JUDGED_SAMPLES = 256
# A logarithm also keeps its sign and resolves small values, which the error of a whole sample
# hardly sees. It wins a trial with up to this many times the other's error.
LOG_ALLOWANCE = 2.0
# A logarithm is smooth if this many patterns leave less than this share of its spread. Nulls and
# a floor of noise leave 0.3.
PATTERNS, ROUGH = 8, 0.05
# An amplitude explains the sizes if it leaves them this spread in their logarithm, or less.
EXPLAINED = 0.75

# Trains a copy of the model with this scaling for so many steps. It gives None if that diverges,
# and raises TimeoutError after so many seconds.
Trial = Callable[[Scaling, int, float], Surrogate | None]


@dataclass(frozen=True)
class Choice:
    scaling: Scaling | None = None  # None if y is left as it is
    notes: list[str] = field(default_factory=list)  # a sentence for each channel that is not plain
    steps: int = 0  # those that the trials took


def wanted_kinds(given: str | Sequence[str], channels: int) -> list[str]:
    """The option `output_scale`, as one word for each channel."""
    kinds = (
        [given] * channels if isinstance(given, str) or not isinstance(given, Sequence) else given
    )
    if len(kinds) != channels or any(kind not in ("auto", *KINDS) for kind in kinds):
        raise ValueError(
            f"output_scale must be auto, {', '.join(KINDS)}, or a list with one of them for each "
            f"of the {channels} channels; got {given!r}"
        )
    return list(kinds)


def choose_outputs(
    model: Surrogate,
    data: Dataset,
    split: Split,
    unlabelled: Sequence[Dataset],
    wanted: list[str],
    budget: Budget,
    trial: Trial,
) -> Choice:
    names = data.schema.titles("y")
    if model.scaling is not None:
        _check_kept(model.scaling, wanted, names)
        check_on_scale(model, data)
        return Choice(copy.deepcopy(model.scaling).cpu())
    if set(wanted) == {"linear"}:
        return Choice()
    examples = read_examples(data, split.train)
    channels = find_channels(data, examples, always=bool(set(wanted) - {"auto", "linear"}))
    if channels is None:
        return Choice()
    linear_in_u = any(map(has_affine_branch, with_members(model)))
    linear = fit_scaling(data, split.train, unlabelled, warps_u=not linear_in_u)
    # A model that works in physical units may give any sign, which has no logarithm.
    may_log = not linear_in_u and (isinstance(model, Wrapper) or not model.physical_units)
    channels = [Channel() if k == "linear" else c for c, k in zip(channels, wanted, strict=True)]
    scales = Scales(linear, data, examples, channels, linear_in_u)
    kinds, rivals = _candidates(scales, wanted, may_log)

    steps, remarks = 0, [""] * len(kinds)
    if kinds != rivals and (length := _trial_steps(budget)):
        seconds = TRIAL_SHARE * (budget.seconds or math.inf)
        try:
            errors = [
                _errors(trial(scales.of(k), length, seconds), data, split) for k in (kinds, rivals)
            ]
        except TimeoutError:
            pass
        else:
            steps = 2 * length
            for index, (channel, *found) in enumerate(zip(channels, *errors, strict=True)):
                if kinds[index] != rivals[index]:
                    tried = dict(zip((kinds[index], rivals[index]), found, strict=True))
                    kinds[index], remarks[index] = _winner(channel, tried, length)
    scaling = scales.of(kinds)
    signs = getattr(scaling.y, "sign", torch.zeros(len(kinds))).int().tolist()
    notes = [
        f"Learning {name} {KINDS[kind]}{SIGNS[sign]}{remark}."
        for name, kind, sign, remark in zip(names, kinds, signs, remarks, strict=True)
        if kind != "linear" or sign or remark
    ]
    return Choice(scaling, notes, steps)


def _check_kept(scaling: Scaling, wanted: list[str], names: list[str]) -> None:
    for kind, given, name in zip(scaling.output_kinds(), wanted, names, strict=False):
        if given not in ("auto", kind):
            raise ValueError(
                f"output_scale cannot be {given}: a fitted model keeps its scale, and this one has "
                f"{name} {KINDS[kind]}"
            )


def _candidates(scales: Scales, wanted: list[str], may_log: bool) -> tuple[list[str], list[str]]:
    """For each channel the likelier kind, and its rival; the same one if there is no doubt."""
    kinds, plain, y = [], [], scales.linear.y
    for index, (channel, given) in enumerate(zip(scales.channels, wanted, strict=True)):
        plain.append("amplitude" if channel.sizes_span else "linear")
        if y.high[index] == y.low[index]:
            kinds.append("linear")
        elif given == "log" and not channel.sign:
            raise ValueError(
                f"{scales.data.schema.titles('y')[index]} has both signs, so output_scale cannot "
                "be log for it; try amplitude, or give one scale for each channel"
            )
        elif given != "auto":
            kinds.append(given)
        else:
            spans = channel.sign and (channel.values_span or channel.sizes_span)
            kinds.append("log" if spans and may_log else plain[index])
    rivals, warped = kinds.copy(), scales.warped(scales.of(kinds))
    for index, (channel, given) in enumerate(zip(scales.channels, wanted, strict=True)):
        values = warped[..., index]
        if given != "auto":
            continue
        if scales.data.u is not None and (scales.examples.sizes[:, index] == 0).any():
            kinds[index] = "linear"  # u can switch y off, and then sizes span decades by chance
        elif kinds[index] == "amplitude":
            sizes = values.square().nanmean(1).sqrt()
            if sizes[sizes > 0].log().std() > EXPLAINED:
                rivals[index] = "linear"
        elif kinds[index] == "log" and not channel.is_level:
            is_aligned = scales.data.shared_points and scales.data.mask is None
            if (channel.has_zeros and not channel.sizes_span) or (is_aligned and _is_rough(values)):
                kinds[index] = plain[index]
            elif not is_aligned:
                rivals[index] = plain[index]
    return kinds, rivals


def _is_rough(values: Tensor) -> bool:
    """Of samples (S, P) at the same points."""
    spreads = torch.linalg.svdvals(values - values.mean(0))
    return bool(spreads[PATTERNS:].norm() > ROUGH * spreads.norm())


def _trial_steps(budget: Budget) -> int:
    """0 if the budget is too short. A trial that overruns its seconds is given up."""
    if budget.seconds is not None:
        return LEAST_STEPS * (budget.seconds >= LEAST_SECONDS) * (1 + (budget.seconds >= 60))
    steps = min(MOST_STEPS, int(TRIAL_SHARE * (budget.steps or 0)))
    return steps if steps >= LEAST_STEPS else 0


def _errors(model: Surrogate | None, data: Dataset, split: Split) -> list[float]:
    """Each channel's mean relative error on validation, in physical units."""
    failed = [math.inf] * (data.channels or 1)
    if model is None:
        return failed
    samples, errors = random_part(bounded_part(data, split.validation), JUDGED_SAMPLES), []
    try:
        for _, chunk, predicted in output_chunks(model, data, samples):
            assert chunk.y is not None
            y = torch.atleast_3d(chunk.y).double()
            y = y if chunk.mask is None else y.where(chunk.mask[..., None], 0)
            both = relative_to_peak(torch.cat([predicted - y, y], 1))
            error, size = (each.norm(dim=1) for each in both.chunk(2, 1))
            errors.append((error / size).where(size > 0, torch.nan))
    except ValueError:  # a prediction is not finite
        return failed
    return torch.cat(errors).nanmean(0).nan_to_num(math.inf, math.inf).tolist()


def _winner(channel: Channel, errors: dict[str, float], steps: int) -> tuple[str, str]:
    """The kind, and a remark that says why."""
    allowance = {"log": 1.0 if channel.has_zeros else LOG_ALLOWANCE}
    best, other = sorted(errors, key=lambda kind: errors[kind] / allowance.get(kind, 1))
    return best, (
        f"; in trials of {steps} steps that had an error of {100 * errors[best]:.3g}%, "
        f"against {100 * errors[other]:.3g}% {KINDS[other]}"
    )
