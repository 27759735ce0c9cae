"""Which network `auto` trains: the separable or the spectral one, by a short trial of each."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from mno_ext.data import Dataset, Split
from mno_ext.data.subsets import bounded_part, inputs_only, random_part
from mno_ext.training.budget import Budget
from mno_ext.training.grids import find_grid
from mno_ext.training.structure import affine_rank

# Each trial takes this share of the budget, if that is at least so many seconds or steps.
TRIAL_SHARE, LEAST_SECONDS, LEAST_STEPS = 0.025, 0.6, 30
MOST_SHARE = 0.08  # to which a short budget's trials may grow
# A trial reads at most this many values, and validates on a tenth as many.
TRIAL_VALUES, FEWEST_SAMPLES = 1 << 22, 32
# The spectral model gains more from a longer run. It wins a trial with up to this many times the
# other's error: if the inputs are rough, and if they are not.
ALLOWANCE = {True: 3.0, False: 2.0}
# Inputs are rough if this many patterns leave more than this share of their variation.
PATTERNS, LEFT, ROUGH_SAMPLES = 24, 0.01, 128

# Trains the named model on a split within a budget, and gives its validation loss.
Trial = Callable[[str, Split, Budget], float]


@dataclass(frozen=True)
class Network:
    name: str
    notes: list[str] = field(default_factory=list)
    steps: int = 0  # those that the trials took


def choose_network(data: Dataset, split: Split, budget: Budget, trial: Trial) -> Network:
    layout = find_grid(data, split.train)
    if layout is None:
        return Network("separable", ["Chose the separable network: no input is on the grid of x."])
    is_rough = _is_rough(data, split.train, layout["columns"])
    if not is_rough and affine_rank(data, split.train) is not None:
        return Network("separable", ["Chose the separable network: y is linear in a simple u."])
    if (part := _trial_budget(budget)) is None:
        name, kind = ("spectral", "rough") if is_rough else ("separable", "simple")
        return Network(name, [f"Chose the {name} network for {kind} inputs, with no time to try."])
    count = max(FEWEST_SAMPLES, TRIAL_VALUES // data.sample_values)
    small = replace(
        split,
        train=random_part(split.train, count),
        validation=random_part(split.validation, max(8, count // 10)),
    )
    errors = {
        name: math.sqrt(trial(name, small, Budget(*part))) for name in ("separable", "spectral")
    }
    wins = errors["spectral"] < ALLOWANCE[is_rough] * errors["separable"]
    best, other = ("spectral", "separable") if wins else ("separable", "spectral")
    length = f"{part[0]:.2g} s" if part[0] else f"{part[1]} steps"
    note = (
        f"Chose the {best} network: in trials of {length} it left {100 * errors[best]:.3g}% of "
        f"the variation of y, and the {other} one {100 * errors[other]:.3g}%"
    )
    note += "; it gains more from a longer run." if errors[best] > errors[other] else "."
    return Network(best, [note], 2 * (part[1] or 0))


def _trial_budget(budget: Budget) -> tuple[float | None, int | None] | None:
    """The seconds or the steps of one trial; None if the budget cannot pay for it."""
    whole = budget.seconds or budget.steps or 0
    length = max(TRIAL_SHARE * whole, LEAST_STEPS if budget.seconds is None else LEAST_SECONDS)
    if length > MOST_SHARE * whole:
        return None
    return (None, int(length)) if budget.seconds is None else (length, None)


def _is_rough(data: Dataset, train: Tensor, columns: Tensor) -> bool:
    """Whether the fields in these columns of [alpha, u] vary in many ways."""
    view = inputs_only(data)
    rows = view.take(random_part(bounded_part(view, train), ROUGH_SAMPLES))
    fields = torch.cat([each for each in rows[:2] if each is not None], 1)[:, columns[..., 0]]
    fields = fields.double() - fields.double().mean(0)
    fields = (fields / fields.abs().amax((0, 2), keepdim=True).clamp(min=1e-300)).flatten(1)
    variances = torch.linalg.eigvalsh(fields @ fields.T).flip(0)
    return bool(variances[min(PATTERNS, len(fields) // 2) :].sum() > LEFT**2 * variances.sum())
