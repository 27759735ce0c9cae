"""Which network `auto` trains. The separable and the spectral one both start, and one goes on."""

import copy
import math

import torch
from torch import Tensor

from mno_ext.data import Dataset, Split
from mno_ext.data.subsets import bounded_part, inputs_only, random_part
from mno_ext.models import Surrogate
from mno_ext.training.budget import Budget
from mno_ext.training.checkpoint import Checkpoints
from mno_ext.training.grids import find_grid
from mno_ext.training.history import History
from mno_ext.training.options import Options
from mno_ext.training.processes import Processes
from mno_ext.training.run import Run
from mno_ext.training.structure import affine_rank

# These two are for inputs that are rough, and for those that are not. The share of the budget that
# each network gets to start with:
SHARE = {True: 0.03, False: 0.07}
# The spectral one gains more from the rest, so it goes on with up to this many times the error.
ALLOWANCE = {True: 3.0, False: 1.5}
# The limits of a start. Less tells nothing, and no checkpoint is written during it.
SECONDS, STEPS, MOST_SHARE = (1.2, 60.0), (50, 2000), 0.125
# Inputs are rough if this many patterns leave more than this share of their variation.
PATTERNS, LEFT, ROUGH_SAMPLES = 24, 0.01, 128


def run_network(
    data: Dataset,
    model: str | Surrogate,
    options: Options,
    budget: Budget,
    device: torch.device,
    processes: Processes,
    checkpoints: Checkpoints,
    split: Split | None = None,
) -> tuple[Surrogate, History]:
    """Train `model`, or for "auto" the network that suits the data."""

    def start(name: str | Surrogate) -> Run:
        given = copy.copy(budget), device, processes, copy.copy(checkpoints), split
        return Run(data, name, options, *given)

    if model != "auto":
        return start(model).complete()
    if saved := checkpoints.saved:
        is_spectral = saved["settings"]["model"] == "SpectralMNO"
        return start("spectral" if is_spectral else "separable").complete()
    train = data.counted_samples() if split is None else split.train
    reason, is_rough = processes.lead(lambda: _look(data, train, options))
    if reason:
        return start("separable").complete(f"Chose the separable network: {reason}.")
    whole, (least, most) = budget.seconds or budget.steps or 0, SECONDS if budget.seconds else STEPS
    length = min(most, max(least, SHARE[is_rough] * whole))
    if length > MOST_SHARE * whole:
        name, kind = ("spectral", "rough") if is_rough else ("separable", "simple")
        note = f"Chose the {name} network for {kind} inputs, with no time to try the other."
        return start(name).complete(note)

    runs = {name: start(name) for name in ("separable", "spectral")}
    outputs = runs["separable"].choose_outputs()
    errors = {name: math.sqrt(run.lead_in(length, outputs)) for name, run in runs.items()}
    wins = errors["spectral"] < ALLOWANCE[is_rough] * errors["separable"]
    best, other = ("spectral", "separable") if wins else ("separable", "spectral")
    del runs[other]
    note = (
        f"Chose the {best} network: after {length:.0f} {'s' if budget.seconds else 'steps'} it "
        f"left {100 * errors[best]:.3g}% of the variation of y, and the {other} one "
        f"{100 * errors[other]:.3g}%"
    )
    note += "; it gains more from a longer run." if errors[best] > errors[other] else "."
    return runs[best].complete(note)


def _look(data: Dataset, train: Tensor, options: Options) -> tuple[str | None, bool]:
    """Why only the separable network suits the data, if so, and whether its fields are rough."""
    if options.equations:
        return "an equation needs its smooth derivatives", False
    if (layout := find_grid(data, train)) is None:
        return "no input lies on the grid of x", False
    if _is_rough(data, train, layout["columns"]):
        return None, True
    return None if affine_rank(data, train) is None else "y is linear in a simple u", False


def _is_rough(data: Dataset, train: Tensor, columns: Tensor) -> bool:
    """Whether the fields in these columns of [alpha, u] vary in many ways."""
    view = inputs_only(data)
    rows = view.take(random_part(bounded_part(view, train), ROUGH_SAMPLES))
    fields = torch.cat([each for each in rows[:2] if each is not None], 1)[:, columns[..., 0]]
    fields = fields.double() - fields.double().mean(0)
    fields = (fields / fields.abs().amax((0, 2), keepdim=True).clamp(min=1e-300)).flatten(1)
    variances = torch.linalg.eigvalsh(fields @ fields.T).flip(0)
    return bool(variances[min(PATTERNS, len(fields) // 2) :].sum() > LEFT**2 * variances.sum())
