"""The map from a run's shape onto the reference shape, as a function of the run's parameters."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

# Rounds the spline's kernel off at each landmark, so that the map has all its derivatives; and
# lets two landmarks fall together. Both are in units of the reference shape's size.
_SOFTENING, _RIDGE = 1e-5, 1e-9

# Pairs of a point and a landmark that are mapped at once.
MAPPED_PAIRS = 1 << 21
# Enough for a condition number of 1e10: the smallest eigenvalue of the product doubles in each.
_PRODUCTS = 72
# Those of a domain's arrays that the map needs.
ARRAYS: tuple[str, ...] = (
    "landmarks",
    "parameters",
    "shift",
    "scale",
    "factors",
    "coefficients",
    "scores",
    "modes",
)
ARRAYS += ("centres", "widths", "bumps")

Solver = Callable[[Tensor, Tensor], Tensor]


def solve(matrix: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.solve_ex(matrix, right)[0]


def solve_by_products(matrix: Tensor, right: Tensor) -> Tensor:
    """By the Newton-Schulz iteration, since ONNX has no linear solver."""
    inverse = matrix.mT / (matrix * matrix).sum((1, 2), keepdim=True)
    for _ in range(_PRODUCTS):
        inverse = inverse + inverse - inverse @ matrix @ inverse
    return inverse @ right


def _kernel(a: Tensor, b: Tensor) -> Tensor:
    squares = (a * a).sum(-1)[..., None] + (b * b).sum(-1)[..., None, :] - 2 * a @ b.mT + _SOFTENING
    return squares * squares.log()


def spline(places: Tensor, landmarks: Tensor, points: Tensor, solve: Solver = solve) -> Tensor:
    """The thin-plate spline that takes `places` (B, K, d) to `landmarks` (K, d), at (B, J, d)."""
    centre = landmarks.mean(0)
    size = (landmarks - centre).abs().max()
    origin = places.mean(1, keepdim=True)
    places, points = (places - origin) / size, (points - origin) / size
    (count, axes), batch = landmarks.shape, places.shape[0]

    def basis(at: Tensor) -> Tensor:
        return torch.cat([_kernel(at, places), torch.ones_like(at[..., :1]), at], -1)

    top = basis(places)
    bottom = torch.nn.functional.pad(top[..., count:].mT, (0, axes + 1))
    ridge = _RIDGE * torch.eye(count + axes + 1, dtype=top.dtype, device=top.device)
    targets = torch.nn.functional.pad(landmarks - centre, (0, 0, 0, axes + 1))
    weights = solve(torch.cat([top, bottom], 1) + ridge, targets.expand(batch, -1, -1))
    if torch.compiler.is_compiling():  # the sizes must stay open
        return basis(points) @ weights + centre
    pieces = points.split(max(1, MAPPED_PAIRS // max(1, batch * count)), 1)
    return torch.cat([basis(piece) @ weights for piece in pieces], 1) + centre


def bending(landmarks: Tensor) -> Tensor:
    """(K, K): the spline that gives the landmarks the values v has the energy v @ this @ v."""
    centred = landmarks - landmarks.mean(0)
    centred, count = centred / centred.abs().max(), len(landmarks)
    affine = torch.cat([torch.ones_like(centred[:, :1]), centred], 1)
    top = torch.cat([_kernel(centred, centred), affine], 1)
    system = torch.cat([top, torch.nn.functional.pad(affine.T, (0, affine.shape[1]))])
    return torch.linalg.pinv(system, hermitian=True)[:count, :count]


def monomials(parameters: Tensor, factors: Tensor) -> Tensor:
    """(B, m) -> (B, T). A row of `factors` lists columns from 1 on, and 0 for none."""
    padded = torch.nn.functional.pad(parameters, (1, 0), value=1.0)
    first, second, third = (padded.index_select(1, column) for column in factors.unbind(1))
    return first * second * third


def outline(domain: Mapping[str, Tensor], alpha: Tensor) -> Tensor:
    """(B, Z): the numbers that describe each run's shape, the places of the landmarks first."""
    parameters = (alpha.index_select(1, domain["parameters"]) - domain["shift"]) / domain["scale"]
    explained = monomials(parameters, domain["factors"]) @ domain["coefficients"]
    if len(domain["bumps"]):
        offsets = (parameters * domain["widths"])[:, None] - domain["centres"]
        explained = explained + (-(offsets * offsets).sum(-1)).exp() @ domain["bumps"]
    if not len(domain["modes"]):
        return explained
    return explained + alpha.index_select(1, domain["scores"]) @ domain["modes"]


def to_reference(
    domain: Mapping[str, Tensor], alpha: Tensor, points: Tensor, solve: Solver = solve
) -> Tensor:
    """Points (1 or B, J, d) of the runs with these alpha (B, m), on the reference shape."""
    landmarks = domain["landmarks"]
    places = outline(domain, alpha)[:, : landmarks.numel()].unflatten(1, landmarks.shape)
    return spline(places, landmarks, points, solve)
