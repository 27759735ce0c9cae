"""A shape that changes from run to run: its reference, and how much of it the parameters explain.

Each mesh is described by an *outline*: the places of landmarks on its boundary or, where those
cannot be followed, the corners of its bounding box and its distance from a grid of probes. A
regression on the parameters gives what it can of the outline. The leading modes of the rest become
the input `shape`. So the map onto the reference is a function of alpha, and a model can apply it.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import scipy
import torch

from mno_ext import _morph as morph
from mno_ext.data.formats.meshes import Mesh
from mno_ext.data.geometry import landmarks
from mno_ext.data.geometry.skin import Skin

SHAPE = "shape"  # the name of the input
MAX_MODES, MAX_TERMS, PROBES = 24, 48, 1000
# Meshes of one curved boundary differ by this share of a facet's width, and by rounding.
FACETING, ROUNDING = 0.05, 1e-5
# The share of its movement that may stay unexplained, at a landmark and at all but a few probes.
LEFT_OF_LANDMARK, LEFT_OF_PROBES, ODD_PROBES = 0.08, 0.35, 0.01
_CHECKED_RUNS, _CHECKED_POINTS = 12, 200
# The side of a hexagon lies 0.27 of its half-length from the circle that it stands for.
_SAG = 0.5
# A model's header holds the reference boundary, and has to stay well below 100 MB.
MAX_FACETS = 100_000

Arrays = dict[str, np.ndarray]


class Domain:
    """What `Schema.domain` holds; docs/meshes.md lists the arrays."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays, self.axes = dict(arrays), arrays["axes"]

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: torch.tensor(self.arrays[name]) for name in morph.ARRAYS}

    @cached_property
    def _landmarks(self) -> landmarks.Landmarks | None:
        held = self.arrays
        if "chosen" not in held:
            return None
        skin = Skin(held["points"], held["facets"], held["normals"], bool(held["is_boundary"]))
        return landmarks.Landmarks(skin, held["chosen"], float(held["crease"]))

    def outline(self, mesh: Mesh, skin: Skin | None = None) -> tuple[np.ndarray, np.ndarray | None]:
        """(Z,), and the normals (K, d) at the landmarks if those are followed."""
        probes = self.arrays.get("probes")
        if self._landmarks is not None or probes is not None:
            skin = skin or Skin.of(mesh, self.axes)
            if skin is None:
                raise ValueError("its cells do not give it a boundary, as the other meshes have")
            if self._landmarks is not None:
                places, normals = self._landmarks.on(skin)
                return places.ravel(), normals
        corners = _corners(mesh.points[:, self.axes])
        if probes is None or skin is None:
            return corners.ravel(), None
        distances = skin.distances(corners[0] + probes * (corners[-1] - corners[0]))
        return np.concatenate([corners.ravel(), distances]), None

    def _rest(self, alpha: np.ndarray, outlines: np.ndarray) -> np.ndarray:
        return (
            outlines - morph.outline(self.tensors, torch.tensor(alpha, dtype=torch.double)).numpy()
        )

    def scores(self, alpha: np.ndarray, mesh: Mesh) -> np.ndarray:
        """The input `shape` of a run, whose own columns of alpha (m,) are still zero."""
        modes = self.arrays["modes"]
        return modes @ self._rest(alpha[None], self.outline(mesh)[0])[0] / (modes**2).sum(1)

    def misfit(self, alpha: np.ndarray, mesh: Mesh) -> float:
        """How far the mesh lies from the shape that alpha (m,) stands for, or 0 if that is no
        further than in the training runs."""
        outline, normals = self.outline(mesh)
        gaps = abs(_across(self._rest(alpha[None], outline)[0], normals))
        return float((gaps * (gaps > self.arrays["tolerance"])).max())

    def to_reference(self, alpha: np.ndarray, points: np.ndarray) -> np.ndarray:
        """One run's points (J, d), on the reference shape."""
        row, at = (torch.tensor(each[None], dtype=torch.double) for each in (alpha, points))
        return morph.to_reference(self.tensors, row, at)[0].numpy()


def departure(mesh: Mesh, shared: Mesh) -> float:
    """How far a mesh's boundary lies from that of the mesh which all training runs had.

    It is 0 for the same shape in other cells, and for a slice or bare points, which have no shape.
    """
    if np.array_equal(mesh.points, shared.points) and [len(c) for _, c in mesh.cells] == [
        len(c) for _, c in shared.cells
    ]:
        return 0.0
    sizes = np.ptp(shared.points, axis=0)
    one, other = (
        Skin.of(m, np.flatnonzero(sizes > ROUNDING * sizes.max())) for m in (mesh, shared)
    )
    if one is None or other is None or one.is_boundary != other.is_boundary:
        return 0.0
    return max(_beyond_facets(one, other), _beyond_facets(other, one))


def _beyond_facets(skin: Skin, other: Skin) -> float:
    """The largest distance from `skin` to `other`, of those that coarse facets do not explain."""
    reach = [
        np.linalg.norm(each.points[each.facets] - each.centres[:, None], axis=2).max(1)
        for each in (skin, other)
    ]

    def gaps(rows: np.ndarray, near: np.ndarray) -> np.ndarray:
        """From some facets' centres to the nearest of each one's `near` facets, taken as discs."""
        offsets = skin.centres[rows, None] - other.centres[near]
        across = (offsets * other.directions[near]).sum(2)
        along = np.sqrt(((offsets**2).sum(2) - across**2).clip(0)) - reach[1][near]
        found = np.hypot(across, along.clip(0))
        return (found * (found > _SAG * np.maximum(reach[0][rows, None], reach[1][near]))).min(1)

    nearest = scipy.spatial.KDTree(other.centres).query(skin.centres, [1])[1]
    rough, everything = gaps(np.arange(len(nearest)), nearest), np.arange(len(other.facets))[None]
    # A long facet may be the nearest though its centre is not, so try the suspects against all.
    suspects = np.flatnonzero(rough)[rough[rough > 0].argsort()][::-1]
    suspects = suspects[:: 1 + len(suspects) // _CHECKED_POINTS]
    return float(max((gaps(row[None], everything)[0] for row in suspects), default=0))


def _corners(points: np.ndarray) -> np.ndarray:
    ends = zip(points.min(0), points.max(0), strict=True)
    return np.array(list(itertools.product(*ends)), float)


def _across(moves: np.ndarray, normals: np.ndarray | None) -> np.ndarray:
    """Of changes in outlines (..., Z), the part that changes the shape: a landmark may slide."""
    return moves if normals is None else (moves.reshape(normals.shape) * normals).sum(-1)


def learn(meshes: Sequence[Mesh], axes: np.ndarray, given: np.ndarray) -> Arrays | None:
    """The arrays of a `Domain`, or None if all the meshes have one shape.

    The parameters `given` (S, m) may explain it. The columns of `shape` are to follow theirs.
    """
    skins = [Skin.of(mesh, axes) for mesh in meshes]
    known = [skin for skin in skins if skin is not None]
    described = _by_landmarks(meshes, known, axes) if len(known) == len(skins) else None
    held, outlines, normals, noise = described or _by_boxes(meshes, skins, axes)
    centred = outlines - outlines.mean(0)
    movement = np.sqrt((_across(centred, normals) ** 2).mean(0))
    if (movement <= noise).all():
        return None
    exact = len(movement) - len(held.get("probes", ()))

    def is_explained(rest: np.ndarray) -> bool:
        left = np.sqrt((_across(rest, normals) ** 2).mean(0))
        probed = (left > LEFT_OF_PROBES * movement + noise)[exact:]
        is_close = (left <= LEFT_OF_LANDMARK * movement + noise)[:exact].all()
        return bool(is_close and probed.sum() <= ODD_PROBES * len(probed))

    shift, scale = given.mean(0), np.where(np.ptp(given, axis=0) > 0, given.std(0), 1)
    standardized = torch.from_numpy((given - shift) / scale)
    factors = _terms(standardized, centred / (centred.std(0) + np.median(noise)))
    design = morph.monomials(standardized, torch.from_numpy(factors)).numpy()
    coefficients = np.linalg.lstsq(design, outlines, rcond=None)[0]
    rest = outlines - design @ coefficients
    modes, count = np.linalg.svd(rest, full_matrices=False)[2], 0
    # As they would be for runs that the polynomial has not seen.
    rest /= (1 - (np.linalg.qr(design)[0] ** 2).sum(1, keepdims=True)).clip(1e-3)
    while not is_explained(rest) and count < min(MAX_MODES, len(modes), len(rest) - len(factors)):
        rest, count = rest - np.outer(rest @ modes[count], modes[count]), count + 1
    centres, bumps = np.zeros((0, given.shape[1])), np.zeros((0, outlines.shape[1]))
    widths = np.zeros(given.shape[1])
    for trial in _with_bumps(standardized.numpy(), factors, design, outlines) if count else ():
        if is_explained(trial[0]):  # so the parameters do decide it, though not as a polynomial
            (rest, coefficients, widths, bumps), centres, count = trial, standardized.numpy(), 0
            break
    modes = modes[:count] / abs(modes[:count]).max(1, keepdims=True)  # a score is then a length
    tolerance = 3 * (abs(_across(rest, normals)).max(0) + noise) + LEFT_OF_LANDMARK * movement
    tolerance[exact:] = np.maximum(tolerance[exact:], tolerance[exact:].max(initial=0) / 2)
    return held | {
        "parameters": np.arange(given.shape[1]),
        "shift": shift,
        "scale": scale,
        "factors": factors,
        "coefficients": coefficients,
        "centres": centres * widths,
        "widths": widths,
        "bumps": bumps,
        "scores": given.shape[1] + np.arange(count),
        "modes": modes,
        "tolerance": tolerance,
    }


def _with_bumps(
    parameters: np.ndarray, factors: np.ndarray, design: np.ndarray, outlines: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
    """Fits with a Gaussian bump at each run, over the parameters that the polynomial uses: the
    leave-one-out errors, the polynomial's coefficients, and the bumps' widths and heights."""
    used = np.isin(np.arange(parameters.shape[1]) + 1, factors)
    if len(design) < _CHECKED_RUNS:
        return
    for width, ridge in itertools.product((0.5, 1, 0.25, 2), (1e-6, 1e-3)) if used.any() else ():
        scaled = parameters * (widths := used * width / used.sum() ** 0.5)
        gram = np.exp(-((scaled[:, None] - scaled) ** 2).sum(-1)) + design @ design.T
        inverse = np.linalg.inv(gram + ridge * np.eye(len(gram)))
        heights = inverse @ (outlines - outlines.mean(0))
        coefficients = design.T @ heights
        coefficients[0] += outlines.mean(0)
        yield heights / inverse.diagonal()[:, None], coefficients, widths, heights


Described = tuple[Arrays, np.ndarray, np.ndarray | None, np.ndarray]


def _by_landmarks(meshes: Sequence[Mesh], skins: list[Skin], axes: np.ndarray) -> Described | None:
    """None unless the landmarks take each boundary onto the reference's, and fold nothing."""
    if len({int(skin.patches().max()) for skin in skins}) > 1 or len(skins[0].facets) > MAX_FACETS:
        return None

    crease = landmarks.usual_crease(skins[: 4 * _CHECKED_RUNS])

    def following(skin: Skin) -> Domain:
        held = {name: np.asarray(getattr(skin, name)) for name in Skin.__dataclass_fields__}
        return Domain(
            held
            | {"axes": axes, "chosen": landmarks.choose(skin, crease), "crease": np.array(crease)}
        )

    # The reference is the most central of the runs that have the usual number of patches.
    counts = np.array([skin.patches(crease).max() for skin in skins])
    usual = np.flatnonzero(counts == np.bincount(counts).argmax())[: 4 * _CHECKED_RUNS]
    first = following(skins[usual[0]])
    trial = np.array([first.outline(meshes[k], skins[k])[0] for k in usual])
    trial = (trial - trial.mean(0)) / (trial.std(0) + ROUNDING * np.ptp(trial))
    reference = skins[usual[(trial**2).sum(1).argmin()]]
    domain = following(reference)
    found = [domain.outline(mesh, skin) for mesh, skin in zip(meshes, skins, strict=True)]
    outlines, normals = (np.array(each) for each in zip(*found, strict=True))
    marks = reference.points[domain.arrays["chosen"]]
    unusual = np.linalg.norm(outlines - marks.ravel(), axis=1).argsort()
    checked = unusual[np.linspace(0, len(skins) - 1, _CHECKED_RUNS).astype(int)]
    fits = [
        _fits(meshes[k].centres[:, axes], skins[k], outlines[k], reference, marks) for k in checked
    ]
    if np.mean(fits) < 0.75:
        return None
    assert domain._landmarks is not None
    noise = FACETING * np.maximum(reference.widths[domain._landmarks.facets], _coarsest(skins))
    return domain.arrays | {"landmarks": marks}, outlines, normals, noise


def _coarsest(skins: Sequence[Skin]) -> float:
    return float(np.median([np.median(skin.widths) for skin in skins]))


def _fits(
    inside: np.ndarray, skin: Skin, outline: np.ndarray, reference: Skin, marks: np.ndarray
) -> bool:
    def mapped(points: np.ndarray) -> np.ndarray:
        places, at = torch.from_numpy(outline).view(1, *marks.shape), torch.from_numpy(points)
        return morph.spline(places, torch.from_numpy(marks), at[None])[0].numpy()

    size, axes = np.ptp(marks, axis=0).max(), marks.shape[1]
    on, inside = (at[:: 1 + len(at) // _CHECKED_POINTS] for at in (skin.centres, inside))
    gaps = abs(reference.distances(mapped(on)))
    if np.quantile(gaps, 0.95) > 0.02 * size + FACETING * reference.widths.max():
        return False
    steps = np.vstack([np.zeros(axes), ROUNDING * size * np.eye(axes)])
    moved = mapped((inside[:, None] + steps).reshape(-1, axes)).reshape(len(inside), -1, axes)
    return bool((np.linalg.det(moved[:, 1:] - moved[:, :1]) > 0).mean() > 0.98)


def _by_boxes(meshes: Sequence[Mesh], skins: Sequence[Skin | None], axes: np.ndarray) -> Described:
    boxes = np.array([_corners(mesh.points[:, axes]) for mesh in meshes])
    held = {"axes": axes, "landmarks": boxes.mean(0)}
    sides, known = np.ptp(held["landmarks"], axis=0), [skin for skin in skins if skin is not None]
    noise = np.full(boxes[0].size, ROUNDING * sides.max())
    if len(known) == len(skins):
        counts = (sides * (PROBES / sides.prod()) ** (1 / len(sides))).clip(3, PROBES**0.5 * 3)
        centres = [(np.arange(count) + 0.5) / count for count in counts.astype(int)]
        held["probes"] = np.array(list(itertools.product(*centres)))
        noise = np.full(boxes[0].size + len(held["probes"]), FACETING * _coarsest(known))
        noise[boxes[0].size :] *= 4  # a facet is taken for a disc
    domain = Domain(held)
    outlines = [domain.outline(mesh, skin)[0] for mesh, skin in zip(meshes, skins, strict=True)]
    return held, np.array(outlines), None, noise


def _terms(parameters: torch.Tensor, targets: np.ndarray) -> np.ndarray:
    """(T, 3) factors of monomials, each added while it clearly lowers the leave-one-out error."""
    runs, size = parameters.shape
    left, values, _ = np.linalg.svd(targets, full_matrices=False)
    rest, basis = (left * values)[:, :MAX_TERMS], np.full((runs, 1), runs**-0.5)
    terms, error = [(0, 0, 0)], (rest**2).sum() / (1 - 1 / runs) ** 2
    least = 1e-10 * error
    while size and len(terms) < min(MAX_TERMS, runs - 2) and error > least:
        grown = {(*sorted([*t[1:], k + 1]),) for t in terms if not t[0] for k in range(size)}
        grown |= {(0, k + 1, k + 1) for k in range(size)}
        choices = sorted(grown - set(terms))
        if not choices:
            break
        new = morph.monomials(parameters, torch.tensor(choices)).numpy()
        new = new - basis @ (basis.T @ new)
        lengths = np.linalg.norm(new, axis=0)
        new = new / np.where(lengths > 1e-6, lengths, np.inf)
        # Among so many choices, one would gain about this much by chance.
        spectrum = np.linalg.svd(rest, compute_uv=False) ** 2
        luck = 2 * np.log(1 + len(choices)) * (spectrum**2).sum() / spectrum.sum() ** 2
        chance = min(0.4, (2 * luck + 2 * luck**0.5) / runs)
        column = new[:, [best := int(((new.T @ rest) ** 2).sum(1).argmax())]]
        basis, rest = np.hstack([basis, column]), rest - column @ (column.T @ rest)
        found = ((rest / (1 - (basis**2).sum(1, keepdims=True)).clip(1e-9)) ** 2).sum()
        if found > (1 - chance) * error:
            break
        terms, error = [*terms, choices[best]], found  # type: ignore[list-item]
    return np.array(terms)
