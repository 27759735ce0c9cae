"""The first pass of a conversion: the shapes to declare, and the schema that all parts get."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mno_ext.data.conversion.parts import Part
from mno_ext.data.conversion.specs import FILE, ROW
from mno_ext.data.conversion.survey import surveyed
from mno_ext.data.conversion.units import Parts
from mno_ext.data.formats.meshes import Mesh
from mno_ext.data.geometry.regridding import Regridding
from mno_ext.data.geometry.runs import mesh_arrays
from mno_ext.data.interpolation import ROUNDING
from mno_ext.data.layouts import real_dtype
from mno_ext.schema import INPUTS, ROLES, Quantity, Schema

# A mesh that all runs share is kept in the schema, and so in the model, up to this size.
MAX_MESH_BYTES = 8 << 20


class _SensorSets:
    """Counts the different sets of sensors that an input has, in any order and but for rounding."""

    COMPARED = 8

    def __init__(self) -> None:
        self.count, self.moving, self.last = 0, False, Quantity()
        self.recent: deque[tuple[object, np.ndarray]] = deque(maxlen=self.COMPARED)

    def add(self, quantity: Quantity) -> None:
        self.moving |= quantity.moving
        if self.count and (not quantity.sensors or quantity is self.last):
            return
        self.last = quantity
        columns = [np.sort(at, None) for at in quantity.sensors.values()]
        at = np.concatenate([np.empty(0), *columns])
        slack = np.repeat([ROUNDING * np.ptp(each) for each in columns], list(map(len, columns)))
        kind = quantity.sensor_units, len(at)
        if not any(kind == other and (abs(at - old) <= slack).all() for other, old in self.recent):
            self.recent.append((kind, at))
            self.count += 1


class Plan:
    """It reads no more than the coordinates, unless runs have their own meshes or sensors.

    Every part is aligned to the first, or its inputs to those of a model's schema `like`.
    """

    def __init__(self, parts: Parts, like: Schema | None = None) -> None:
        self.parts, self.like = parts, like
        self.first, self.schema = next(iter(parts))
        self.count = self.points = 0
        self.counts: list[int] = []
        self.shares_mesh = True
        self._last: tuple[object, Regridding] | None = None
        self.dtypes: dict[str, np.dtype] = {}
        # The points of all the samples, or None once two have differed.
        self.x: np.ndarray | None = self.first.coordinates(next(self.first.windows()))[0].copy()
        self._sensors: dict[tuple[str, str], _SensorSets] = defaultdict(_SensorSets)
        self.names, names = parts.names(), defaultdict(list)
        heading = FILE if len({lead.source for lead in parts.leads}) > 1 else "name"
        for name, (part, schema) in zip(self.names, parts, strict=True):
            self._add(part, schema, name)
            if len(self.names) > 1:
                names[heading].append((name, part.count))
            for view in part.views["group"] if ROW in part.views else ():
                if len(view.sizes) == 1:
                    names[view.title] += [(str(each), 1) for each in view.read(list(view.sizes))]
        self.schema = replace(self.schema, samples=dict(names))
        if like is not None:
            self.schema = replace(self.schema, alpha=like.alpha, u=like.u, domain=like.domain)
            return
        own = [(r, str(q)) for r in INPUTS for q in self.schema[r] if self._is_own(r, q)]
        if own or not self.shares_mesh:
            self.schema = surveyed(self.schema, parts, self.counts, own, not self.shares_mesh)
        if self.first.mesh and self.shares_mesh:
            arrays = mesh_arrays(self.first.mesh)
            is_small = sum(each.nbytes for each in arrays.values()) <= MAX_MESH_BYTES
            self.schema = replace(self.schema, mesh=arrays if is_small else None)
        if not (self.schema.alpha or self.schema.u):
            raise ValueError("the meshes all have one shape, so give --alpha or --u, or both")

    def _add(self, part: Part, schema: Schema, name: str) -> None:
        alignment = self.regridding(schema, name, ("x", "y")).alignment
        self.counts.append(part.count)
        self.shares_mesh = self.shares_mesh and _is_same(part.mesh, self.first.mesh)
        self.count += part.count
        self.points = max(self.points, part.point_count)
        for role in ROLES:
            dtypes = [view.dtype for view in part.views[role]]
            if set(schema.units(role)) != set((self.like or self.schema).units(role)):
                dtypes.append(np.dtype(float))  # times from another epoch may need its digits
            if part.views[role]:
                self.dtypes[role] = real_dtype(*dtypes, self.dtypes.get(role, dtypes[0]))
        for role in INPUTS if self.like is None else ():
            for each in schema[role]:
                self._sensors[role, str(each)].add(each)
        for window in part.windows() if self.x is not None else ():
            if not _all_equal(alignment("x", part.coordinates(window)), self.x):
                self.x = None
            if self.x is None or not part.moves:
                break

    def _is_own(self, role: str, quantity: Quantity) -> bool:
        """Whether its sensors differ by sample, and not just between a few files of many."""
        seen = self._sensors[role, str(quantity)]
        is_single = self.count == len(self.counts)
        return seen.moving or (seen.count > 1 and (is_single or 2 * seen.count > self.count))

    def regridding(self, schema: Schema, name: str, roles: Sequence[str] = ROLES) -> Regridding:
        """The last one serves again while the parts are alike."""
        key = *(schema[role] for role in roles), self.schema
        if self._last is None or self._last[0] != key:
            self._last = key, self._regridding(schema, name, roles)
        return self._last[1]

    def _regridding(self, schema: Schema, name: str, roles: Sequence[str]) -> Regridding:
        is_first = self.like is None
        options = {"has_meshes": self.first.mesh is not None, "checks": not is_first}
        owner = self.names[0] if is_first else "the model"
        try:
            return Regridding(schema, self.schema, owner, roles=roles, exact=is_first, **options)
        except ValueError as error:
            raise ValueError(f"{name}: {error}" if name else str(error)) from None


def _all_equal(x: np.ndarray, shared: np.ndarray | None) -> bool:
    return shared is not None and x.shape[1:] == shared.shape and bool((x == shared).all())


def _is_same(mesh: Mesh | None, other: Mesh | None) -> bool:
    return mesh is None or other is None or np.array_equal(mesh.points, other.points)
