"""Points on a reference boundary, and the places that correspond to them on another run's."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
import torch

from mno_ext._morph import bending
from mno_ext.data.geometry.skin import Skin

# For each dimension of the boundary. A map costs the cube of their number, and that many a point.
LANDMARKS = 96
# More patches than this are the steps of a staircase or the noise of a scan.
MAX_GROUPS = 64
CREASES = (40, 60, 25, 75, 12)  # the degrees from which a bend is a corner, the likeliest first
_FLAT = 0.999  # the length of a patch's mean normal


class Groups(NamedTuple):
    """The patches of a skin, its pieces, or all of it."""

    labels: np.ndarray  # (f,)
    low: np.ndarray  # (g, d)
    high: np.ndarray
    normals: np.ndarray  # (g, d), the mean; it is shorter the more a group curves

    @classmethod
    def of(cls, skin: Skin, labels: np.ndarray) -> "Groups":
        order = labels.argsort(kind="stable")
        starts = labels[order].searchsorted(np.arange(labels.max() + 1))
        corners = skin.points[skin.facets[order]]
        normals = np.add.reduceat(skin.normals[order], starts)
        return cls(
            labels,
            np.minimum.reduceat(corners.min(1), starts),
            np.maximum.reduceat(corners.max(1), starts),
            normals / np.bincount(labels, skin.areas)[:, None],
        )

    def traits(self, is_oriented: bool) -> np.ndarray:
        """What tells the groups of one skin apart, whatever its size."""
        origin, size = self.low.min(0), self.high.max(0) - self.low.min(0)
        ends = [(end - origin) / np.where(size > 0, size, 1) for end in (self.low, self.high)]
        return np.hstack([*ends, self.normals if is_oriented else abs(self.normals)])


def usual_crease(skins: Sequence[Skin]) -> float:
    """The angle at which the most skins fall into equally many patches."""

    def agreeing(crease: float) -> int:
        counts = np.array([skin.patches(crease).max() for skin in skins])
        return int(np.bincount(counts[counts < MAX_GROUPS], minlength=1).max())

    return CREASES[0] if agreeing(CREASES[0]) == len(skins) else max(CREASES, key=agreeing)


def _levels(skin: Skin, crease: float) -> list[np.ndarray]:
    """Ways to group the facets, from the finest to the coarsest."""
    found = [skin.patches(crease), skin.patches(), np.zeros(len(skin.facets), int)]
    return [labels for labels in found if labels.max() < MAX_GROUPS]


def choose(skin: Skin, crease: float) -> np.ndarray:
    """The points of the skin to follow: spread over each patch, and from its corners on."""
    labels = _levels(skin, crease)[0]
    groups, axes = Groups.of(skin, labels), skin.points.shape[1]
    is_flat = np.linalg.norm(groups.normals, axis=1) > _FLAT
    weights = np.sqrt(np.linalg.norm(groups.high - groups.low, axis=1)) * (2 - is_flat)
    counts = np.maximum(2 * axes - 2, LANDMARKS * (axes - 1) * weights / weights.sum())
    members = [np.unique(skin.facets[labels == group]) for group in range(len(weights))]
    is_shared = np.bincount(np.concatenate(members)) > 1
    chosen: list[int] = []
    for own, count, flat in zip(members, counts, is_flat, strict=True):
        if flat and axes == 3 and is_shared[own].any():  # a hole may slide within a flat face
            own = own[is_shared[own]]
        points = skin.points[own]
        distances = np.linalg.norm(points - points.mean(0), axis=1)
        for number in range(min(int(count), len(own))):
            chosen.append(own[farthest := distances.argmax()])
            new = np.linalg.norm(points - points[farthest], axis=1)
            distances = np.minimum(distances, new) if number else new
    return np.unique(chosen)


class Landmarks:
    """Each goes with the smallest patch that it lies on. It keeps its place in that patch's
    bounding box, or its share of a curve's length, and is then laid onto the patch."""

    def __init__(self, skin: Skin, chosen: np.ndarray, crease: float) -> None:
        self.skin, self.chosen, self.points, self.crease = skin, chosen, skin.points[chosen], crease
        self.levels = [Groups.of(skin, labels) for labels in _levels(skin, crease)]
        patches = self.levels[0]
        sizes = np.linalg.norm(patches.high - patches.low, axis=1)[patches.labels]
        order = sizes.argsort(kind="stable")
        firsts = np.unique(skin.facets[order], return_index=True)[1] // skin.facets.shape[1]
        self.facets = order[firsts[chosen]]
        own = (skin.facets[:, :, None] == chosen).any(1) if skin.points.shape[1] == 2 else None
        if own is not None:  # those between two segments of one patch may slide
            same = patches.labels[:, None] == patches.labels[self.facets]
            self.is_inner = (own.sum(0) == 2) & ((own & same).sum(0) == 2)
            self.bending = bending(torch.from_numpy(self.points)).numpy()

    def on(self, skin: Skin) -> tuple[np.ndarray, np.ndarray]:
        """Their places (K, d) on another skin, and its normals there.

        Where the patches do not pair up, the pieces are followed, or else the whole.
        """
        ways = itertools.product(self.levels, (180, self.crease, *CREASES))
        own, labels = next(
            (
                (own, skin.patches(at))
                for own, at in ways
                if skin.patches(at).max() == own.labels.max()
            ),
            (self.levels[-1], np.zeros(len(skin.facets), int)),
        )
        other = Groups.of(skin, labels)
        traits = (each.traits(self.skin.is_boundary) for each in (own, other))
        partners = scipy.optimize.linear_sum_assignment(
            scipy.spatial.distance.cdist(*traits, "sqeuclidean")
        )[1]
        here = own.labels[self.facets]
        there, size = partners[here], (own.high - own.low)[here]
        is_thin = size <= 1e-6 * size.max(1, keepdims=True)
        share = np.where(is_thin, 0.5, (self.points - own.low[here]) / np.where(is_thin, 1, size))
        places = other.low[there] + share * (other.high - other.low)[there]
        is_curve = (np.linalg.norm([own.normals, other.normals[partners]], axis=2) < _FLAT).any(0)
        for group in np.flatnonzero(is_curve) if places.shape[1] == 2 else ():
            first = self.skin.chain(np.flatnonzero(own.labels == group))
            second = skin.chain(np.flatnonzero(labels == partners[group]))
            members = np.flatnonzero(here == group)
            if first is None or second is None or not np.isin(self.chosen[members], first).all():
                continue
            at = (first == self.chosen[members, None]).argmax(1)
            shares = _shares(self.skin.points[first])[at]
            places[members] = _along(skin.points[second], shares, places[members])
        apart = 4 * np.ptp(skin.points, axis=0).sum()  # keeps each search within its own group
        tree = scipy.spatial.KDTree(np.column_stack([skin.centres, apart * labels]))
        for _ in range(2):
            nearest = tree.query(np.column_stack([places, apart * there]))[1]
            normals = skin.directions[nearest]
            places -= normals * ((places - skin.centres[nearest]) * normals).sum(1, keepdims=True)
        if places.shape[1] == 2 and own is self.levels[0]:
            free = self.is_inner & ~is_curve[here]
            slid = self._slid(places, normals[free, ::-1] * [1, -1], free)
            places[free] = slid.clip(other.low[there][free], other.high[there][free])
        return places, normals

    def _slid(self, places: np.ndarray, tangents: np.ndarray, free: np.ndarray) -> np.ndarray:
        """Along straight edges, to where the map bends least: a wall follows a hole beside it."""
        forces = (self.bending[free] @ (places - places.mean(0)) * tangents).sum(1)
        stiffness = self.bending[free][:, free] * (tangents @ tangents.T)
        return places[free] - np.linalg.solve(stiffness, forces)[:, None] * tangents


def _shares(curve: np.ndarray) -> np.ndarray:
    lengths = np.concatenate([[0], np.linalg.norm(np.diff(curve, axis=0), axis=1).cumsum()])
    return lengths / lengths[-1]


def _along(curve: np.ndarray, shares: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """The places at these shares of a curve's length, counted the way that suits the guesses."""
    own, is_loop = _shares(curve), (curve[0] == curve[-1]).all()

    def places(at: np.ndarray) -> np.ndarray:
        return np.stack([np.interp(at % 1 if is_loop else at, own, each) for each in curve.T], -1)

    def best(choices: np.ndarray) -> np.ndarray:
        return choices[((places(choices) - guesses) ** 2).sum((1, 2)).argmin()]

    found = np.stack([shares, 1 - shares])
    if not (is_loop and len(shares)):
        return places(best(found))
    for reach in (1 / 2, 1 / 32, 1 / 512):  # a loop may start anywhere
        starts = np.linspace(-reach, reach, 33)[:, None, None]
        found = best((found + starts).reshape(-1, len(shares)))
    return places(found)
