"""The map from a run's shape onto the reference shape, as a function of the run's parameters."""

from collections.abc import Mapping

import torch
from torch import Tensor

# Rounds the spline's kernel off at each landmark, so that the map has all its derivatives; and
# lets two landmarks fall together. Both are in units of the reference shape's size.
_SOFTENING, _RIDGE = 1e-5, 1e-9


def _kernel(a: Tensor, b: Tensor) -> Tensor:
    squares = (a * a).sum(-1)[..., None] + (b * b).sum(-1)[..., None, :] - 2 * a @ b.mT + _SOFTENING
    return squares * squares.log()


def spline(places: Tensor, landmarks: Tensor, points: Tensor) -> Tensor:
    """The thin-plate spline that takes `places` (B, K, d) to `landmarks` (K, d), at (B, J, d)."""
    centre = landmarks.mean(0)
    size = (landmarks - centre).abs().amax()
    origin = places.mean(1, keepdim=True)
    places, points = (places - origin) / size, (points - origin) / size
    (count, axes), batch = landmarks.shape, places.shape[0]

    def basis(at: Tensor) -> Tensor:
        return torch.cat([_kernel(at, places), torch.ones_like(at[..., :1]), at], -1)

    top = basis(places)
    bottom = torch.nn.functional.pad(top[..., count:].mT, (0, axes + 1))
    ridge = _RIDGE * torch.eye(count + axes + 1, dtype=top.dtype, device=top.device)
    targets = torch.nn.functional.pad(landmarks - centre, (0, 0, 0, axes + 1))
    weights = torch.linalg.solve(torch.cat([top, bottom], 1) + ridge, targets.expand(batch, -1, -1))
    return basis(points) @ weights + centre


def monomials(parameters: Tensor, factors: Tensor) -> Tensor:
    """(B, m) -> (B, T). A row of `factors` lists columns from 1 on, and 0 for none."""
    padded = torch.nn.functional.pad(parameters, (1, 0), value=1.0)
    first, second, third = (padded.index_select(1, column) for column in factors.unbind(1))
    return first * second * third


def outline(domain: Mapping[str, Tensor], alpha: Tensor) -> Tensor:
    """(B, Z): the numbers that describe each run's shape, the places of the landmarks first."""
    parameters = (alpha.index_select(1, domain["parameters"]) - domain["shift"]) / domain["scale"]
    explained = monomials(parameters, domain["factors"]) @ domain["coefficients"]
    if not len(domain["modes"]):
        return explained
    return explained + alpha.index_select(1, domain["scores"]) @ domain["modes"]


def to_reference(domain: Mapping[str, Tensor], alpha: Tensor, points: Tensor) -> Tensor:
    """Points (1 or B, J, d) of the runs with these alpha (B, m), on the reference shape."""
    landmarks = domain["landmarks"]
    places = outline(domain, alpha)[:, : landmarks.numel()].unflatten(1, landmarks.shape)
    return spline(places, landmarks, points)
