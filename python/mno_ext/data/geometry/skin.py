"""A mesh's boundary, as segments in a plane or triangles in space, and its smooth patches."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from mno_ext.data.formats.meshes import Mesh

# The faces of each solid by its corners, which come first in cells of any order.
_FACES = {
    "tetra": "012 013 023 123",
    "pyramid": "0123 014 124 234 304",
    "wedge": "012 345 0143 1254 2035",
    "hexahedron": "0123 4567 0154 1265 2376 3047",
}
_CORNERS = {"line": 2, "triangle": 3, "quad": 4, "polygon": None}
_LAGRANGE = {"curve": "line", "quadrilateral": "quad", "tetrahedron": "tetra"}


def merged(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first of each distinct point, and the place of every point among those."""
    order = np.lexsort(points.T[::-1])
    is_new = np.concatenate([[True], (np.diff(points[order], axis=0) != 0).any(1)])
    places = np.empty(len(points), int)
    places[order] = is_new.cumsum() - 1
    return order[is_new], places


def _kind(name: str) -> str:
    plain = re.sub(r"^vtk_lagrange_|\d+$", "", name.lower())
    return _LAGRANGE.get(plain, plain)


def _keys(rows: np.ndarray) -> np.ndarray:
    """Equal for rows that hold the same points, in any order."""
    mixed = (rows + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    return np.einsum("ij->i", mixed ^ mixed >> np.uint64(32))


def _simplices(rings: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Polygons as fans of triangles, each with its polygon's owner. Segments stay."""
    fans = [
        (ring[:, [0, k, k + 1]] if ring.shape[1] > 2 else ring, owners)
        for ring, owners in rings
        for k in range(1, max(2, ring.shape[1] - 1))
    ]
    return np.concatenate([fan for fan, _ in fans]), np.concatenate([own for _, own in fans])


def facets(mesh: Mesh, corners: int) -> tuple[np.ndarray, np.ndarray, bool] | None:
    """Segments (2 corners) or triangles (3): the cells themselves, or else those that bound them.

    It also gives the cell of each, and whether they are a boundary.
    """
    whole, sides, start = [], [], 0
    for name, nodes in mesh.cells:
        kind, owners = _kind(name), np.arange(start, start := start + len(nodes))
        if kind in _FACES and corners == 3:
            sides += [(nodes[:, list(map(int, face))], owners) for face in _FACES[kind].split()]
        elif kind not in _CORNERS or (kind == "line" and corners == 3):
            return None
        elif (ring := nodes[:, : _CORNERS[kind]]).shape[1] == 2 or corners == 3:
            whole.append((ring, owners))
        else:
            sides += [(ring[:, [k - 1, k]], owners) for k in range(ring.shape[1])]
    if not sides:
        return (*_simplices(whole), False) if whole else None
    # Some solvers repeat a point for each of its cells.
    places = merged(mesh.points)[1]
    keys = np.concatenate([_keys(places[ring]) for ring, _ in sides])
    order = keys.argsort()
    differs = np.concatenate([[True], np.diff(keys[order]) != 0, [True]])
    is_alone = np.empty(len(keys), bool)
    is_alone[order] = differs[:-1] & differs[1:]
    chosen = np.split(is_alone, np.cumsum([len(ring) for ring, _ in sides])[:-1])
    rings = [(ring[at], owners[at]) for (ring, owners), at in zip(sides, chosen, strict=True)]
    return (*_simplices(rings), True) if is_alone.any() else None


@dataclass(frozen=True, eq=False)
class Skin:
    points: np.ndarray  # (n, d)
    facets: np.ndarray  # (f, d)
    normals: np.ndarray  # (f, d), as long as the facet is large; outward, on a boundary
    is_boundary: bool

    @classmethod
    def of(cls, mesh: Mesh, axes: np.ndarray) -> "Skin | None":
        """None for a mesh on a line, and for cells whose faces are not known."""
        if len(axes) < 2 or not (found := facets(mesh, len(axes))):
            return None
        nodes, owners, is_boundary = found
        corners = mesh.points[nodes][..., axes].astype(float)
        edges = corners[:, 1:] - corners[:, :1]
        normals = edges[:, 0, ::-1] * [1, -1] if len(axes) == 2 else np.cross(*edges.swapaxes(0, 1))
        if is_boundary:
            outward = corners[:, 0] - mesh.centres_of(owners)[:, axes]
            normals *= np.where((normals * outward).sum(1) < 0, -1, 1)[:, None]
        is_real = normals.any(1)
        firsts, places = merged(points := corners[is_real].reshape(-1, len(axes)))
        return cls(points[firsts], places.reshape(-1, len(axes)), normals[is_real], is_boundary)

    @cached_property
    def _patches(self) -> dict[float, np.ndarray]:
        return {}

    @cached_property
    def centres(self) -> np.ndarray:
        return self.points[self.facets].mean(1)

    @cached_property
    def areas(self) -> np.ndarray:
        return np.linalg.norm(self.normals, axis=1)

    @cached_property
    def directions(self) -> np.ndarray:
        return self.normals / self.areas[:, None]

    @cached_property
    def widths(self) -> np.ndarray:
        return self.areas ** (1 / (self.points.shape[1] - 1))

    @cached_property
    def _neighbours(self) -> np.ndarray:
        """(2, pairs): the facets that share an end or an edge."""
        corners = self.facets.shape[1]
        keys = np.concatenate([_keys(np.delete(self.facets, k, 1)) for k in range(corners)])
        order = keys.argsort()
        same = np.flatnonzero(np.diff(keys[order]) == 0)
        return np.stack([order[same], order[same + 1]]) % len(self.facets)

    def _groups(self, pairs: np.ndarray) -> np.ndarray:
        links = np.ones(pairs.shape[1]), tuple(pairs)
        graph = scipy.sparse.csr_array(links, shape=(len(self.facets),) * 2)
        return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]

    def patches(self, crease: float = 180) -> np.ndarray:
        """(f,): which patch each facet is in, if the skin is cut where it bends by over so many
        degrees. Uncut, the patches are its connected pieces, such as the outline and each hole."""
        if crease not in self._patches:
            cosines = self.directions[self._neighbours].prod(0).sum(1)
            angles = np.arccos((cosines if self.is_boundary else abs(cosines)).clip(-1, 1))
            self._patches[crease] = self._groups(self._neighbours[:, np.degrees(angles) <= crease])
        return self._patches[crease]

    def chain(self, chosen: np.ndarray) -> np.ndarray | None:
        """The points of some segments in their order, with the first again if they close a loop."""
        beside = defaultdict(list)
        for one, other in self.facets[chosen].tolist():
            beside[one].append(other)
            beside[other].append(one)
        if any(len(each) > 2 for each in beside.values()):
            return None
        start = min(beside, key=lambda point: len(beside[point]))
        found = [start, beside[start][0]]
        while len(found) <= len(chosen) and len(beside[found[-1]]) == 2:
            found.append(sum(beside[found[-1]]) - found[-2])
        return np.array(found)

    def distances(self, points: np.ndarray) -> np.ndarray:
        """To the nearest facet, taken as a disc; negative inside a boundary."""
        nearest = scipy.spatial.KDTree(self.centres).query(points)[1]
        offsets = points - self.centres[nearest]
        across = (offsets * self.directions[nearest]).sum(1)
        along = np.sqrt(((offsets**2).sum(1) - across**2).clip(0)) - self.widths[nearest] / 2
        distances = np.hypot(across, along.clip(0))
        return np.copysign(distances, across) if self.is_boundary else distances
