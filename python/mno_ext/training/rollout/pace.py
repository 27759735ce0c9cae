"""How many frames one step spans, how large its changes are, and what the signals will do in it."""

from typing import Any

import torch
from torch import Tensor

from mno_ext.models.rollout.stepper import differences
from mno_ext.training.rollout.windows import Coded

LOOKED_VALUES, LOOKED_ROWS, FEWEST_ROWS = 1 << 19, 8192, 64
# A longer step must leave a record so many, change the state by no more than this share of its
# spread, and let the frames between be interpolated to within this, or to within their noise.
MOST_STRIDE, FEWEST_STEPS, INTERPOLATED, NOISE_MARGIN = 16, 24, 1e-4, 1.25
MOST_CHANGE = {False: 0.1, True: 0.25}  # without noise, and with it
MIDPOINT = torch.tensor([3, -25, 150, 150, -25, 3]) / 256


def _stretches(known: Tensor, offsets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Some records (n, 1) and their frames (n, L) that lie so apart, and are all known."""
    generator = torch.Generator().manual_seed(0)
    count = max(FEWEST_ROWS, min(LOOKED_ROWS, LOOKED_VALUES // max(1, width)))
    records = torch.randint(len(known), (8 * count, 1), generator=generator)
    room = max(1, known.shape[1] - int(offsets.max()))
    frames = torch.randint(room, (8 * count, 1), generator=generator) + offsets
    is_whole = (
        known[records, frames.clamp(max=known.shape[1] - 1)] & (frames < known.shape[1])
    ).all(1)
    return records[is_whole][:count], frames[is_whole][:count]


def choose_stride(states: Tensor, known: Tensor, signals: Tensor, samples: int) -> int:
    """Over a very short step the change drowns in noise and rounding, and rollouts take long."""

    def errors(stride: int) -> tuple[float, float]:
        """Of interpolation, and the change in a step."""
        offsets = torch.tensor([*range(0, 6 * stride, stride), 5 * stride // 2])
        records, frames = _stretches(known, offsets, states.shape[2])
        if len(records) < FEWEST_ROWS:
            return torch.inf, torch.inf
        own, inputs = (
            states[records, frames],
            signals[records, (frames * samples).clamp(max=signals.shape[1] - 1)],
        )
        missed, rough = (each[:, 6] - each[:, :6].mT @ MIDPOINT for each in (own, inputs))
        error, spread = (
            float(missed.square().mean().sqrt()),
            float(own[:, 0].std(0).square().mean().sqrt()),
        )
        if 0 < rough.shape[1] < len(rough) / 8 and error > INTERPOLATED * spread:
            rest = missed - rough @ (torch.linalg.pinv(rough) @ missed)
            error = (
                error if rest.square().mean() > 0.8 * error**2 else torch.inf
            )  # or it is no noise
        return error / (spread or 1), float((own[:, 3] - own[:, 2]).square().mean().sqrt()) / (
            spread or 1
        )

    stride, length = 1, int(known.sum(1).max())
    if length < 2 * FEWEST_STEPS:
        return 1
    noise = errors(2)[0]
    allowed = max(
        INTERPOLATED, NOISE_MARGIN * noise * (errors(4)[0] <= NOISE_MARGIN * noise < torch.inf)
    )
    while 2 * stride <= min(MOST_STRIDE, length / FEWEST_STEPS):
        error, change = errors(2 * stride)
        if not (error <= allowed and change <= MOST_CHANGE[allowed > INTERPOLATED]):
            break
        stride *= 2
    return stride


def measure_sizes(
    coded: Coded, first: int, samples: int, groups: tuple[Tensor, Tensor], floor: float
) -> dict[str, Any]:
    """Those of `Sizes`, from frame `first` on. Columns of the signals and of the state that are in
    one of their `groups` share theirs, and none of the state's is below `floor` of the largest."""

    def sizes(values: Tensor, known: Tensor, stride: int, group: Tensor, floor: float) -> Tensor:
        found = []
        for order in range(3):
            at = _stretches(known, stride * torch.arange(order, -1, -1), values.shape[2])
            squares = differences(values[at].double())[order].square().mean(0).nan_to_num(1.0)
            squares = (
                torch.zeros_like(squares).index_add_(0, group, squares)
                / group.bincount(minlength=len(group)).clamp(min=1)
            )[group]
            least = floor * squares.max().sqrt() if len(squares) else 0
            found.append(squares.sqrt().clamp(min=least).clamp(min=1e-4 if order else 1e-2))
        return torch.stack(found)

    state = sizes(coded.states[:, first:], coded.known[:, first:], coded.stride, groups[1], floor)
    inputs = sizes(coded.signals, recorded(coded, first, samples), 1, groups[0], floor)
    return {"state": state, "signals": inputs, "gain": state[1].clone()}


def recorded(coded: Coded, first: int, samples: int) -> Tensor:
    """(S, N): the samples of the signals up to each record's last frame."""
    frames = (coded.known[:, first:] * torch.arange(coded.known.shape[1] - first)).amax(
        1, keepdim=True
    )
    return torch.arange(coded.signals.shape[1]) <= frames * samples


def fit_forecast(signals: Tensor, known: Tensor, ahead: int) -> Tensor:
    """(F, 3, ahead): each signal's next samples from its `differences`, by least squares."""
    window = signals[_stretches(known, torch.arange(3 + ahead), signals.shape[2] * ahead)].double()
    past = torch.stack(differences(window[:, :3].flip(1)), 2).transpose(0, 1)
    rises = (window[:, 3:] - window[:, 2:3]).permute(2, 0, 1)
    gram = past.mT @ past
    gram = gram + torch.diag_embed(1e-6 * gram.diagonal(dim1=1, dim2=2) + 1e-12)
    return torch.linalg.solve(gram, past.mT @ rises) + torch.eye(3, 1)
