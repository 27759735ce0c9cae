"""Which network `auto` trains. A spectral one and another both start, and one goes on."""

import copy
import math
from functools import partial

import torch
from torch import Tensor

from mno_ext.data import Dataset, Split
from mno_ext.data.stream import needs_streaming
from mno_ext.data.subsets import bounded_part, random_part
from mno_ext.models import OperatorModel, Surrogate
from mno_ext.training.budget import Budget
from mno_ext.training.checkpoint import Checkpoints
from mno_ext.training.defaults import FEW_SAMPLES
from mno_ext.training.grids import find_grid
from mno_ext.training.history import History
from mno_ext.training.modal import layout
from mno_ext.training.options import Options
from mno_ext.training.output_choice import Choice
from mno_ext.training.processes import Processes
from mno_ext.training.run import Run
from mno_ext.training.scaling import has_affine_branch
from mno_ext.training.structure import affine_rank

# The first steps say little, so a start has this many, and this share of the budget, if it can.
TELLING_STEPS, TELLING_SHARE = 200, 0.03
# The largest share for a start: if the inputs are rough, where there is little doubt, and if not.
MOST_SHARE = {True: 0.03, False: 0.1}
# The limits of a start. Less is not worth making, and no checkpoint is written during it.
SECONDS, STEPS, AFFORDABLE = (1.2, 60.0), (50, 2000), 0.125
# The spectral network starts more slowly. After the telling steps, it wins with up to this many
# times the other's error; later with less.
ALLOWANCE = 2.5
# Inputs are rough if this many patterns leave more than this share of their variation. Outputs
# that are not rough by the second pair suit the separable network, unless there is time to check.
ROUGH_INPUTS, ROUGH_OUTPUTS, AMPLE = (24, 0.01), (32, 0.008), 100
# A modal network needs inputs and outputs of which so many patterns leave at most this share, and
# one task or this many. Its modes must be found in a small part of the time, and be interpolated.
MODAL_INPUTS, MODAL_OUTPUTS, MODAL_TASKS = (32, 0.01), (128, 0.005), 64
MODAL_VALUES, MODAL_VALUES_A_SECOND, MODAL_AXES = 1 << 16, 1 << 24, 4
CHOSE, TRYING = "Chose", "Trying"
LOOKED_SAMPLES, LOOKED_POINTS = 256, 2048


def run_network(
    data: Dataset,
    model: str | Surrogate,
    options: Options,
    budget: Budget,
    device: torch.device,
    processes: Processes,
    checkpoints: Checkpoints,
    split: Split | None = None,
    verb: str = CHOSE,
) -> tuple[Surrogate, History]:
    """Train `model`, or for "auto" the network that suits the data, which `verb` announces."""

    def start(name: str | Surrogate, survey: layout.Survey | None = None) -> Run:
        given = copy.copy(budget), device, processes, copy.copy(checkpoints), split, survey
        return Run(data, name, options, *given)

    if model != "auto":
        return start(model).complete()
    if saved := checkpoints.saved:
        names = {"SpectralMNO": "spectral", "ModalMNO": "modal"}
        return start(names.get(saved["settings"]["model"], "separable")).complete()
    train = data.counted_samples() if split is None else split.train
    whole, (least, most) = budget.seconds or budget.steps or 0, SECONDS if budget.seconds else STEPS
    reason, is_rough = processes.lead(lambda: _look(data, train, options, whole >= AMPLE * least))
    has_time = least <= AFFORDABLE * whole
    if is_rough and not has_time:
        note = f"{verb} the spectral network for rough inputs, with no time to try the other."
        return start("spectral").complete(note)
    name, run = "separable", start("separable")
    outputs = run.choose_outputs()
    if not is_rough and (survey := processes.lead(partial(_modal_survey, run, outputs))):
        name, run = "modal", start("modal", survey)
        reason = reason and "a few patterns make up the inputs and the outputs of many runs"
    if reason:
        return run.complete(f"{verb} the {name} network: {reason}.", outputs)
    if not has_time:
        note = f"{verb} the {name} network for simple inputs, with no time to try the other."
        return run.complete(note, outputs)

    shortest, longest = (
        min(most, max(least, s * whole)) for s in (TELLING_SHARE, MOST_SHARE[is_rough])
    )

    def progress(steps: int, seconds: float) -> float:
        spent = seconds if budget.seconds else steps
        return max(spent / longest, min(spent / shortest, steps / TELLING_STEPS))

    runs = {name: run, "spectral": start("spectral")}
    del run
    starts = {key: each.lead_in(progress, outputs) for key, each in runs.items()}
    errors = {key: math.sqrt(loss) for key, (loss, _) in starts.items()}
    allowance = 1 + (ALLOWANCE - 1) * min(1.0, TELLING_STEPS / starts["spectral"][1])
    wins = errors["spectral"] < allowance * errors[name]
    best, other = ("spectral", name) if wins else (name, "spectral")
    del runs[other]
    note = (
        f"{verb} the {best} network: after {starts[best][1]} steps it left "
        f"{100 * errors[best]:.3g}% of the variation of y, and the {other} one "
        f"{100 * errors[other]:.3g}% after {starts[other][1]}"
    )
    note += "; it gains more from a longer run." if errors[best] > errors[other] else "."
    return runs[best].complete(note)


def _modal_survey(run: Run, outputs: Choice) -> layout.Survey | None:
    """If a modal network should take the place of this separable one."""
    data, train, options, model = run.data, run.split.train, run.options, run.model
    if options.equations or options.loss or not isinstance(model, OperatorModel):
        return None
    tasks, values = len(data.task_ids()[train].unique()), data.points * (data.channels or 1)
    kinds = outputs.scaling.output_kinds() if outputs.scaling else ["linear"]
    is_scaled = set(kinds) != {"linear"}
    is_structured = model.u_shape or model.alpha_shape or (has_affine_branch(model) and tasks == 1)
    is_few = len(train) < FEW_SAMPLES or 1 < tasks < MODAL_TASKS
    is_large = values > MODAL_VALUES or data.x_dim > MODAL_AXES or needs_streaming(data, train)
    is_large |= len(train) * values > MODAL_VALUES_A_SECOND * layout.worth(run.budget, 1)
    if is_scaled or is_structured or is_few or is_large or layout.obstacle(data):
        return None
    found = layout.survey(data, train)
    modes = min(MODAL_OUTPUTS[0], values // 2)  # enough modes would make up noise too
    is_rough = (found.inputs[MODAL_INPUTS[0] :] > MODAL_INPUTS[1]).any()
    return None if is_rough or (found.outputs[modes:] > MODAL_OUTPUTS[1]).any() else found


def _look(
    data: Dataset, train: Tensor, options: Options, has_time: bool
) -> tuple[str | None, bool]:
    """Why no spectral network is tried, if so, and whether the input fields are rough."""
    if options.equations:
        return "an equation needs its smooth derivatives", False
    if (layout := find_grid(data, train, periodic={})) is None:
        return "no input lies on the grid of x", False
    points, inputs, outputs = random_part(torch.arange(data.points), LOOKED_POINTS), [], []
    columns = layout["columns"][
        :, random_part(torch.arange(layout["columns"].shape[1]), LOOKED_POINTS), 0
    ]
    for chunk in data.chunks(random_part(bounded_part(data, train), LOOKED_SAMPLES)):
        assert chunk.y is not None
        inputs.append(torch.cat([each for each in chunk[:2] if each is not None], 1)[:, columns])
        outputs.append(torch.atleast_3d(chunk.y)[:, points].mT)
    if _is_rough(torch.cat(inputs), *ROUGH_INPUTS):
        return None, True
    if affine_rank(data, train) is not None:
        return "y is linear in a simple u", False
    if has_time or data.mask is not None or _is_rough(torch.cat(outputs), *ROUGH_OUTPUTS):
        return None, False
    return "a few patterns make up the inputs and the outputs", False


def _is_rough(fields: Tensor, patterns: int, share: float) -> bool:
    """Whether so many patterns leave more than this share of fields (samples, channels, points)."""
    fields = fields.double() - fields.double().mean(0)
    fields = (fields / fields.abs().amax((0, 2), keepdim=True).clamp(min=1e-300)).flatten(1)
    variances = torch.linalg.eigvalsh(fields @ fields.T).flip(0)
    return bool(variances[min(patterns, len(fields) // 2) :].sum() > share**2 * variances.sum())
