"""The dataset: checked arrays in either layout, read through one flat sample index."""

import copy
import math
import warnings
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mno_ext.data.alignment import Alignment
from mno_ext.data.complex_data import real_arrays, with_both_parts
from mno_ext.data.descriptions import DESCRIPTIONS, describe, sizes_of
from mno_ext.data.duplicates import rounded_row_ids
from mno_ext.data.formats.arrays import Array, blocks, in_memory
from mno_ext.data.geometry.regridding import Regridding
from mno_ext.data.geometry.runs import Run, Runs
from mno_ext.data.layouts import as_mask, as_real, find_layout, non_finite, real_dtype
from mno_ext.data.run_names import BadRuns, check_bad_runs, run_names
from mno_ext.data.stored import OnDisk, read_rows
from mno_ext.schema import INPUTS, Quantity, Schema

# Values handled at once in a pass over the data: 8 MB as float64, so temporaries stay small.
CHUNK_VALUES = 1 << 20
# Each sample costs some tens of bytes in memory, even where all tasks share their inputs.
MAX_SAMPLES = 1 << 28


class Samples(NamedTuple):
    """Some samples, with the same leading axes on everything but shared points."""

    alpha: Tensor | None  # (..., m)
    u: Tensor | None  # (..., q)
    x: Tensor  # (J, d) or (..., J, d)
    y: Tensor | None  # (..., J) or (..., J, C)
    mask: Tensor | None  # (..., J)

    def columns(self, name: str) -> Tensor:
        """The values of one array that count, as (n, columns), for samples that are rows."""
        values: Tensor = getattr(self, name)
        if name == "y" and values.ndim == 2:
            values = values[..., None]
        if self.mask is not None and name in ("x", "y"):
            return values[self.mask.any(0) if values.ndim == 2 else self.mask]
        return values.flatten(0, -2)


class Dataset:
    """Samples of a multiple operator map, from numpy arrays or tensors.

    ======= ====== ====================== ====================== =========================
    layout  alpha  u                      x                      y
    ======= ====== ====================== ====================== =========================
    grouped (A, m) (A, I, q) or (1, I, q) (J, d) or (A, I, J, d) (A, I, J) or (A, I, J, C)
    rows    (S, m) (S, q)                 (J, d) or (S, J, d)    (S, J) or (S, J, C)
    ======= ====== ====================== ====================== =========================

    `alpha` or `u` may be absent, and `y` too if the data is only for prediction. `mask`, shaped
    like `y` without channels, marks the points that count; `x` and `y` may hold anything at the
    others. `u_shape` and `alpha_shape` give the grid that a flattened function came from.
    `u_parts` and `alpha_parts` give the sizes of the separate quantities joined into an input.
    `schema` gives the columns' names, units, labels and sensors. `source_rows` (S, J) numbers the
    row of a tall table that each point came from, with -1 for padding.

    A complex `alpha`, `u` or `y` gets twice the columns: the real parts, then the imaginary ones.

    NaN or infinity in a value that counts is an error. With `bad_runs="drop"`, those samples are
    `dropped` instead: they keep their numbers, and have no points that count.

    The arrays stay in their layout as CPU tensors, sharing memory with the arguments where
    possible. Samples are numbered in row-major order, so (a, i) is sample `a * I + i`.

    An array that `load_data` left on disk is an `OnDisk`, with a shape and a dtype only.
    `take`, `block` and `chunks` read its values.
    """

    u_shape: tuple[int, ...] | None
    alpha_shape: tuple[int, ...] | None
    u_parts: tuple[int, ...] | None
    alpha_parts: tuple[int, ...] | None
    runs: Runs | None = None  # what `mno convert` kept of each sample's own mesh and sensors
    absent_outputs: tuple[Quantity, ...] = ()  # what the given schema says of a y that is not here
    unresolved: Tensor | None = None  # (S,): the records whose signals lost much on a new clock

    def __init__(
        self,
        *,
        alpha: Any = None,
        u: Any = None,
        x: Any = None,
        y: Any = None,
        mask: Any = None,
        u_shape: Any = None,
        alpha_shape: Any = None,
        u_parts: Any = None,
        alpha_parts: Any = None,
        schema: Any = None,
        source_rows: Any = None,
        bad_runs: Any = "stop",
    ) -> None:
        check_bad_runs(bad_runs)
        if alpha is None and u is None:
            raise ValueError("alpha and u are both missing; at least one is needed")
        if x is None:
            raise ValueError(
                "x is missing; give the points of y as (J, d). For outputs that are plain "
                "numbers, give one point, x=[0], and y as (S, 1) or (S, 1, C)"
            )
        split = real_arrays({"alpha": alpha, "u": u, "x": x, "y": y, "mask": mask})
        alpha, u, y = split.get("alpha", alpha), split.get("u", u), split.get("y", y)
        self._stored_ids: dict[str, tuple[int, Tensor]] = {}
        self.dropped = torch.empty(0, dtype=torch.long)
        self.alpha = None if alpha is None else _as_columns(_adopt("alpha", alpha))
        self.u = None if u is None else _adopt("u", u)
        self.x = _as_columns(_adopt("x", x))
        self.y = None if y is None else _adopt("y", y)
        self.mask = None if mask is None else _adopt("mask", mask)
        shapes = {name: tuple(values.shape) for name, values in self.arrays().items()}
        self.layout, self.sample_shape = find_layout(shapes)
        if math.prod(self.sample_shape) > MAX_SAMPLES:
            sizes_text = " x ".join(f"{size:,}" for size in self.sample_shape)
            raise ValueError(
                f"{sizes_text} samples pass the limit of {MAX_SAMPLES:,}; give them in parts"
            )
        used = self._used_points()
        if isinstance(self.mask, Tensor):
            self.mask = self.mask.expand(*self.sample_shape, -1)

        columns = {name: shape[-1] for name, shape in shapes.items() if name != "mask"}
        columns |= {"y": self.channels or 1} if y is not None else {}
        given = dict(zip(DESCRIPTIONS, (u_shape, alpha_shape, u_parts, alpha_parts), strict=True))
        columns |= {name: columns[name] // 2 for name in split}
        self.schema, sizes = describe(schema, given, columns, self._shared_x())
        if y is None and isinstance(schema, Schema):
            self.absent_outputs = schema.y
        if split:
            self.schema = with_both_parts(self.schema, split)
            sizes |= sizes_of(self.schema)
        vars(self).update({name: sizes.get(name) for name in DESCRIPTIONS})
        self.source_rows = None if source_rows is None else np.asarray(source_rows, np.int64)
        if self.source_rows is not None and self.source_rows.shape != (len(self), self.points):
            raise ValueError(f"source_rows must have shape {(len(self), self.points)}")
        self._check_finite(used, bad_runs)

    def _shared_x(self) -> np.ndarray | None:
        return self.x.numpy() if self.shared_points else None

    def _regridding(self, schema: Schema) -> Regridding:
        has_meshes = self.runs is not None and self.runs.has_meshes
        return Regridding(self.schema, schema, has_meshes=has_meshes, points=self._shared_x())

    def aligned_to(self, schema: Schema) -> "Dataset":
        """The same samples, with the columns and sensors of `schema`. Arrays on disk stay there."""
        regridding, data = self._regridding(schema), copy.copy(self)
        alignment, moved = regridding.alignment, self._regridded(regridding)
        data.schema, sizes = alignment.schema, sizes_of(alignment.schema)
        for name in alignment.changes.keys() | moved.keys():
            setattr(data, name, moved[name] if name in moved else self._changed(name, alignment))
            data._stored_ids = {}
            for label in {f"{name}_shape", f"{name}_parts"} & {*DESCRIPTIONS}:
                setattr(data, label, sizes.get(label))
        return data

    def _regridded(self, regridding: Regridding) -> dict[str, Tensor | None]:
        """alpha and u, if they have to be made again from each run's own sensors or mesh."""
        if not regridding.kept:
            return {}
        pieces = []
        for samples in torch.arange(len(self)).split(max(1, CHUNK_VALUES // self.sample_values)):
            roles = [role for role in INPUTS if getattr(self, role) is not None]
            given = {role: self.read(role, self.rows_of(role, samples)).numpy() for role in roles}
            runs = [self.runs[k] if self.runs else Run(None, {}) for k in samples.tolist()]
            names = [run_names(self.schema, self.sample_shape, [k]) for k in samples.tolist()]
            pieces.append(regridding(given, runs, names))
        found = {k: torch.from_numpy(np.concatenate([p[k] for p in pieces])) for k in pieces[0]}
        found = {role: values.unflatten(0, self.sample_shape) for role, values in found.items()}
        if self.layout == "grouped" and "alpha" in found:
            found["alpha"] = found["alpha"][:, 0]
        return dict.fromkeys(INPUTS) | found

    def _changed(self, name: str, alignment: Alignment) -> Tensor | OnDisk:
        values = getattr(self, name)
        has_columns = name != "y" or self.channels is not None
        shape = (*values.shape[:-1], alignment.wanted.size(name)) if has_columns else values.shape

        def change(rows: np.ndarray) -> np.ndarray:
            return (
                alignment(name, rows) if has_columns else alignment(name, rows[..., None])[..., 0]
            )

        if isinstance(values, OnDisk):
            array = Array(shape, np.dtype(float), lambda at: change(values.array.read(at)))
            return OnDisk(name, array, torch.float64)
        pieces = [change(rows.numpy()) for _, rows in self.row_blocks(name)]
        return torch.from_numpy(np.concatenate(pieces)).view(shape)

    def _used_points(self) -> Tensor | None:
        """(J,) booleans: the points that count in any sample."""
        if self.mask is None:
            return None
        used = torch.zeros(self.points, dtype=torch.bool)
        mask = self.mask.array if isinstance(self.mask, OnDisk) else in_memory(self.mask.numpy())
        for index in blocks(mask.shape[:-1], CHUNK_VALUES // self.points):
            used |= as_mask(mask.read(index)).reshape(-1, self.points).any(0)
        if not used.any():
            raise ValueError("mask is False everywhere; True marks the points that count")
        return used

    def _check_finite(self, used: Tensor | None, bad_runs: BadRuns) -> None:
        first, failed = "", torch.tensor(False)
        for name, whole in self.arrays().items():
            shared, found = name == "x" and self.shared_points, []
            for rows, values in self.row_blocks(name) if name != "mask" else ():
                if (
                    (bad := non_finite(values)) is not None
                    and used is not None
                    and name in ("x", "y")
                ):
                    counted = used[rows] if shared else self.read("mask", rows)
                    bad &= counted.view(*counted.shape, *[1] * (bad.ndim - counted.ndim))
                if bad is None or not bad.any():
                    continue
                found += rows[bad.flatten(1).any(1)].tolist()
                if not first or shared:
                    place = int(bad.numpy().argmax())
                    at = np.unravel_index(int(rows[0]) * values[0].numel() + place, whole.shape)
                    kind = "NaN" if values.flatten()[place].isnan() else "infinite"
                    first = f"{name}{list(map(int, at))} is {kind}"
                if shared:
                    raise ValueError(first)
            if found:
                rows = self.rows_of(name, torch.arange(len(self)))
                failed = failed | torch.isin(rows, torch.tensor(found))
        if not first:
            return
        if failed.all():
            raise ValueError(f"{first}, and no run is finite; a mask can leave out points of y")
        samples = failed.nonzero()[:, 0]
        names = run_names(self.schema, self.sample_shape, samples.tolist())
        runs = f"{len(samples)} of {len(self)} runs with NaN or infinity"
        if bad_runs != "drop":
            error: Any = ValueError(first)
            error.__notes__ = [  # a traceback shows these below the message
                f"There {'is' if len(samples) == 1 else 'are'} {runs}: {names}. "
                + "Such runs cannot be kept. " * (bad_runs == "keep")
                + "To leave them out, pass --bad-runs drop to `mno train` or `mno evaluate`, or "
                "bad_runs='drop' to load_data or Dataset."
            ]
            raise error
        self.dropped = samples
        warnings.warn(f"dropped {runs}: {names}", stacklevel=3)

    def without(self, samples: Tensor) -> "Dataset":
        """The same arrays and sample numbers, with these samples `dropped` as well."""
        data = copy.copy(self)
        data.dropped = torch.cat([self.dropped, samples]).unique()
        return data

    @property
    def on_disk(self) -> bool:
        """Whether any array is read from its file on demand."""
        return any(isinstance(values, OnDisk) for values in self.arrays().values())

    def descriptions(self) -> dict[str, tuple[int, ...]]:
        """Those of u_shape, alpha_shape, u_parts and alpha_parts that are present."""
        return {name: getattr(self, name) for name in DESCRIPTIONS if getattr(self, name)}

    def arrays(self) -> dict[str, Tensor | OnDisk]:
        """Those of alpha, u, x, y and mask that are present."""
        named = {name: getattr(self, name) for name in Samples._fields}
        return {name: values for name, values in named.items() if values is not None}

    def __len__(self) -> int:
        return math.prod(self.sample_shape)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={tuple(v.shape)}" for name, v in self.arrays().items())
        return f"Dataset({self.layout}: {shapes})"

    @property
    def alpha_dim(self) -> int | None:
        return None if self.alpha is None else self.alpha.shape[-1]

    @property
    def u_dim(self) -> int | None:
        return None if self.u is None else self.u.shape[-1]

    @property
    def x_dim(self) -> int:
        return self.x.shape[-1]

    @property
    def points(self) -> int:
        """J, the number of points of a sample, padding included."""
        return self.x.shape[-2]

    @property
    def shared_points(self) -> bool:
        return self.x.ndim == 2

    @property
    def channels(self) -> int | None:
        """C, or None if y has no channel axis."""
        if self.y is None or self.y.ndim == len(self.sample_shape) + 1:
            return None
        return self.y.shape[-1]

    @property
    def sample_values(self) -> int:
        """How many numbers one sample holds."""
        per_point = (self.channels or 1) + (0 if self.shared_points else self.x_dim)
        return self.points * per_point + (self.alpha_dim or 0) + (self.u_dim or 0)

    def point_counts(self) -> Tensor:
        """(S,) integers: how many points of each sample count."""
        counts = torch.full((len(self),), self.points)
        for rows, mask in self.row_blocks("mask") if self.mask is not None else ():
            counts[rows] = mask.sum(-1)
        counts[self.dropped] = 0
        return counts

    def counted_samples(self) -> Tensor:
        """The numbers of the samples that have at least one point."""
        return self.point_counts().nonzero()[:, 0]

    def task_ids(self) -> Tensor:
        """(S,) integers, equal for samples whose alpha is equal, up to rounding."""
        if self.alpha is None:
            return torch.zeros(len(self), dtype=torch.long)
        return self._ids("alpha").repeat_interleave(len(self) // len(self.alpha))

    def input_ids(self) -> Tensor:
        """(S,) integers, equal for samples whose u is equal, up to rounding."""
        if self.u is None:
            return torch.zeros(len(self), dtype=torch.long)
        ids = self._ids("u")
        return ids.repeat(len(self) // len(ids))

    def _ids(self, name: str) -> Tensor:
        values = getattr(self, name)
        # An array in memory is the caller's, who may have changed it.
        state = 0 if isinstance(values, OnDisk) else zlib.crc32(values.contiguous().numpy().data)
        if name not in self._stored_ids or self._stored_ids[name][0] != state:

            def reader(rows: np.ndarray) -> np.ndarray:
                return self.read(name, torch.from_numpy(rows)).numpy()

            ids = rounded_row_ids(reader, math.prod(values.shape[:-1]), values.shape[-1])
            self._stored_ids[name] = state, torch.from_numpy(ids)
        return self._stored_ids[name][1]

    def rows_of(self, name: str, samples: Tensor) -> Tensor:
        """The rows of an array that these samples have, numbered as by `row_blocks`."""
        rows = math.prod(getattr(self, name).shape[: self._leading_axes(name)])
        # The remainder wraps for a u of shape (1, I, q).
        return samples // (len(self) // rows) if name == "alpha" else samples % rows

    def take(self, samples: Tensor) -> Samples:
        """The samples with these numbers, one per row. On disk, neighbours are read together."""
        alpha = None if self.alpha is None else self.read("alpha", self.rows_of("alpha", samples))
        u = None if self.u is None else self.read("u", self.rows_of("u", samples))
        x = self.x if self.shared_points else self.read("x", samples)
        y = None if self.y is None else self.read("y", samples)
        return Samples(alpha, u, x, y, None if self.mask is None else self.read("mask", samples))

    def block(self, start: int, stop: int) -> Samples:
        """Consecutive samples, which are the cheapest to read from disk."""
        return self.take(torch.arange(start, min(stop, len(self))))

    def chunks(self, samples: Tensor, at_most: int = CHUNK_VALUES) -> Iterator[Samples]:
        """`take` in pieces of bounded size, and of `at_most` samples."""
        size = max(1, min(at_most, CHUNK_VALUES // self.sample_values))
        return map(self.take, samples.split(size))

    def row_blocks(self, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        """One array in bounded pieces, as (row numbers, rows), with its sample axes flattened."""
        shape, axes = getattr(self, name).shape, self._leading_axes(name)
        count, step = math.prod(shape[:axes]), max(1, CHUNK_VALUES // math.prod(shape[axes:]))
        for start in range(0, count, step):
            rows = torch.arange(start, min(start + step, count))
            yield rows, self.read(name, rows)

    def _leading_axes(self, name: str) -> int:
        shared = name == "x" and self.shared_points
        return 1 if name == "alpha" or shared else len(self.sample_shape)

    def read(self, name: str, rows: Tensor) -> Tensor:
        """Rows of one array, numbered as by `row_blocks`."""
        values, axes = getattr(self, name), self._leading_axes(name)
        if isinstance(values, OnDisk):
            return read_rows(values.array, axes, rows, values.dtype)
        return values.flatten(0, axes - 1).index_select(0, rows)


def _adopt(name: str, values: Any) -> Any:
    """A tensor, or an `OnDisk` for a reader's array."""
    if isinstance(values, OnDisk):
        values = values.array
    if not isinstance(values, Array):
        return as_mask(values) if name == "mask" else as_real(name, values)
    real = torch.float32 if real_dtype(values.dtype) == np.float32 else torch.float64
    return OnDisk(name, values, torch.bool if name == "mask" else real)


def _as_columns(values: Any) -> Any:
    """Read a vector as one number per row."""
    return values[:, None] if values.ndim == 1 else values
