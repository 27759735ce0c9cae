"""How the width of a band follows the input and the position, for any surrogate.

The width is a product of powers of *cues*: sizes that tend to go with the error, and that need only
calls of the model. Calibration fits the powers, none of which is negative.
"""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from ..data import Samples
from ..schema import INPUTS
from .datasets import CALL_POINTS, CALL_SAMPLES, call, evaluating, warped_outputs
from .mean import kernels_in
from .records import Widths
from .surrogate import Surrogate

PROFILE, DISTANCE, SPREAD = 0, 4, 5  # places among the cues
NEARBY = 4  # stored points for each axis of x, over which the output's steepness is seen
NEIGHBOURS = 2  # training inputs toward which, and away from which, an input is moved
REACH = 0.3  # of the way to each
_SAME = 1e-4  # a training input this close, per column, is the input itself
_LARGEST_LOG = 12.0  # of a factor


def standardized(model: Surrogate, rows: Samples) -> dict[str, Tensor]:
    """alpha and u, on the CPU."""
    affines = {
        role: getattr(model.scaling, role) for role in INPUTS if getattr(rows, role) is not None
    }
    return {r: a.standardize(rows.columns(r).to(a.table)).cpu() for r, a in affines.items()}


def levels(model: Surrogate, rows: Samples, y: Tensor) -> Tensor:
    """Physical outputs (B, J, C) in standardized units."""
    assert model.scaling is not None
    shift, scale = model.scaling.y.table[:2].cpu()
    return (warped_outputs(model.scaling, rows, y) - shift) / scale


def _steps(own: dict[str, Tensor], known: Tensor) -> tuple[list[dict[str, Tensor]], Tensor]:
    """From each input to its nearest other ones, and their distance. Roles are matched apart."""
    steps: list[dict[str, Tensor]] = [{} for _ in range(NEIGHBOURS)]
    total = torch.zeros((), dtype=torch.float64)
    parts = known.double().split([values.shape[1] for values in own.values()], 1)
    for (role, values), part in zip(own.items(), parts, strict=True):
        part = torch.from_numpy(np.unique(part.numpy(), axis=0))
        apart = torch.cdist(values, part) / values.shape[1] ** 0.5
        order = apart.where(apart > _SAME, torch.inf).argsort(dim=1, stable=True)
        for step, index in zip(steps, order.T[torch.arange(NEIGHBOURS) % len(part)], strict=True):
            step[role] = part[index] - values
            total = total + step[role].square().mean(1)
    return steps, total.sqrt()


def _changes(
    model: Surrogate,
    rows: Samples,
    centre: Tensor,
    own: dict[str, Tensor],
    steps: list[dict[str, Tensor]],
) -> tuple[Tensor, Tensor]:
    """The sizes of first and second differences along the steps, at each point."""
    slopes, bends = torch.zeros_like(centre), torch.zeros_like(centre)
    for step in steps:
        ends = []
        for reach in (REACH, -REACH):
            affines = {role: getattr(model.scaling, role) for role in own}
            inputs = {
                r: a.restore((own[r] + reach * step[r]).to(a.table)).cpu()
                for r, a in affines.items()
            }
            moved = rows._replace(**inputs)
            ends.append(levels(model, moved, call(model, moved)))
        slopes += (ends[0] - ends[1]).square()
        bends += (ends[0] + ends[1] - 2 * centre).square()
    return slopes.sqrt(), bends.sqrt()


def nearest_points(model: Surrogate, points: Tensor, x: Tensor, count: int = 1) -> Tensor:
    """(..., count): the numbers of the physical `points` that are nearest to each of x."""
    assert model.scaling is not None
    affine = model.scaling.x
    known, asked = (affine.standardize(each.to(affine.table)).cpu() for each in (points, x))
    found = KDTree(known.numpy()).query(asked.nan_to_num(0, 0, 0).numpy(), [*range(1, count + 1)])
    return torch.from_numpy(found[1]).clamp(max=len(points) - 1)


def _shape(model: Surrogate, points: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """How steep and how rough outputs (B, P, C) are around each of their points."""
    near = nearest_points(model, points, points, min(len(points), 1 + NEARBY * model.x_dim)).T

    def around(values: Tensor, count: int = len(near)) -> Tensor:
        return sum((values[:, index] for index in near[1:count]), values) / min(count, len(near))

    steep = (around(y * y) - around(y) ** 2).clamp(min=0)
    return steep.sqrt(), around((y - around(y, 1 + 2 * model.x_dim)).square()).sqrt()


def find_cues(
    model: Surrogate, widths: Widths, rows: Samples, y: Tensor, spread: Tensor | None = None
) -> list[Tensor]:
    """Each is (B, J, C) or broadcasts to it, for the model's outputs `y`."""
    own, points = standardized(model, rows), widths.points[: len(widths.mean)]
    steps, distance = _steps(own, widths.inputs)
    fixed = rows._replace(x=points, mask=None)  # so that no width depends on which points are asked
    with evaluating(model):
        centre = levels(model, fixed, call(model, fixed))
        sizes = [*_changes(model, fixed, centre, own, steps), centre - widths.mean]
        stored = rows._replace(x=widths.points, mask=None)
        steep, rough = _shape(model, widths.points, levels(model, stored, call(model, stored)))
        slopes, bends = _changes(model, rows, levels(model, rows, y), own, steps)
    if spread is None and (kernels := kernels_in(model)):
        spread = kernels[0].spread(rows.alpha, rows.u).cpu()
    spread = torch.ones_like(y[:, 0]) if spread is None else spread
    cells = nearest_points(model, widths.points, rows.x)
    profile, cells = widths.profile[cells[..., 0]].exp(), cells.view(-1, y.shape[1], 1)
    magnitude = warped_outputs(model.scaling, rows, y).abs()
    of_samples = [each.square().mean(1, keepdim=True).sqrt() for each in sizes]
    found = [
        profile,
        slopes,
        bends,
        magnitude,
        distance[:, None, None],
        spread[:, None],
        *of_samples,
        *(each.take_along_dim(cells, 1) for each in (steep, rough)),
    ]
    return [each.nan_to_num(0, 1e30) for each in found]


def factors(model: Surrogate, widths: Widths, rows: Samples, y: Tensor) -> Tensor:
    """(B, J, C): each prediction's width over the typical one."""
    step = (
        CALL_SAMPLES if rows.x.ndim == 2 else max(1, min(CALL_SAMPLES, CALL_POINTS // y.shape[1]))
    )
    found = []
    for start in range(0, len(y), step):
        part = slice(start, start + step)
        alpha, u, mask = (
            each if each is None else each[part] for each in (rows.alpha, rows.u, rows.mask)
        )
        alpha, u = (each if each is None else each.nan_to_num(0, 0, 0) for each in (alpha, u))
        piece = Samples(alpha, u, rows.x if rows.x.ndim == 2 else rows.x[part], None, mask)
        total = torch.zeros_like(y[part])
        cues = find_cues(model, widths, piece, y[part].nan_to_num(0))
        for cue, floor, usual, power in zip(cues, *widths.cues, strict=True):
            total += power * ((cue + floor).log() - usual)
        found.append(total.clamp(-_LARGEST_LOG, _LARGEST_LOG).exp())
    return torch.cat(found)
