"""What each run has of its own, beside the dataset's arrays: its mesh, and its inputs as given.

With these, a data file can be moved onto the sensors and the reference shape of any model.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import IO, NamedTuple

import numpy as np
import safetensors.numpy

from mno_ext.data.formats.arrays import Array
from mno_ext.data.formats.meshes import Mesh
from mno_ext.data.formats.writer import ArrayWriter

BYTES, SPANS = "runs", "run_spans"  # the arrays of a data file
_COPIED_BYTES = 1 << 24


class Sampled(NamedTuple):
    """An input at a run's own n sensors."""

    at: Mapping[str, np.ndarray]  # (n,) by coordinate
    values: np.ndarray  # (k, n), where k counts the entries of its other axes, such as times


class Run(NamedTuple):
    mesh: Mesh | None
    inputs: Mapping[tuple[str, str], Sampled]  # by role and name


def mesh_arrays(mesh: Mesh) -> dict[str, np.ndarray]:
    index = np.min_scalar_type(len(mesh.points))
    blocks = {f"{k} {kind}": nodes.astype(index) for k, (kind, nodes) in enumerate(mesh.cells)}
    return {"points": np.ascontiguousarray(mesh.points), **blocks}


def mesh_from(arrays: Mapping[str, np.ndarray]) -> Mesh:
    blocks = sorted((int(key.split()[0]), key) for key in arrays if key != "points")
    return Mesh(arrays["points"], [(key.split()[1], arrays[key].astype(int)) for _, key in blocks])


class Runs:
    """Two safetensors records for each sample. `spans` (S, 2, 2) says where their bytes lie."""

    def __init__(self, held: Array, spans: np.ndarray, count: int) -> None:
        if spans.shape != (count, 2, 2) or held.dtype != np.uint8 or len(held.shape) != 1:
            raise ValueError(f"{BYTES} and {SPANS} are damaged")
        self.held, self.spans = held, spans
        self.has_meshes = bool((spans[:, 0, 0] < spans[:, 0, 1]).all())

    def _record(self, sample: int, which: int) -> dict[str, np.ndarray]:
        start, stop = map(int, self.spans[sample, which])
        if start == stop:
            return {}
        try:
            return safetensors.numpy.load(self.held.read((slice(start, stop),)).tobytes())
        except safetensors.SafetensorError as error:
            raise ValueError(f"the record of sample {sample} is damaged: {error}") from None

    def mesh(self, sample: int) -> Mesh | None:
        return mesh_from(arrays) if (arrays := self._record(sample, 0)) else None

    def __getitem__(self, sample: int) -> Run:
        arrays = {tuple(json.loads(key)): v for key, v in self._record(sample, 1).items()}
        inputs = {
            key: Sampled({k[2]: at for k, at in arrays.items() if k[:2] == key != k}, values)
            for key, values in arrays.items()
            if len(key) == 2
        }
        return Run(self.mesh(sample), inputs)

    def write(self, writer: ArrayWriter) -> None:
        writer.put(SPANS, self.spans)
        writer.declare(BYTES, self.held.shape, np.uint8)
        for start in range(0, self.held.size, _COPIED_BYTES):
            writer.append(BYTES, self.held.read((slice(start, start + _COPIED_BYTES),)))


class RunsSpool:
    """Gathers runs in a temporary file. What several have in common is kept once."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.spans = file, list[list[tuple[int, int]]]()
        self._known: dict[bytes, tuple[int, int]] = {}

    def add(self, run: Run) -> None:
        inputs = {json.dumps(key): each.values for key, each in run.inputs.items()}
        for key, each in run.inputs.items():
            inputs |= {json.dumps([*key, name]): at for name, at in each.at.items()}
        self.spans.append(
            [self._kept(mesh_arrays(run.mesh) if run.mesh else {}), self._kept(inputs)]
        )

    def _kept(self, arrays: Mapping[str, np.ndarray]) -> tuple[int, int]:
        if not arrays:
            return 0, 0
        record = safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in arrays.items()})
        if (digest := hashlib.sha256(record).digest()) not in self._known:
            self._known[digest] = (start := self.file.tell()), start + self.file.write(record)
        return self._known[digest]

    def finished(self) -> Runs:
        def fetch(index: tuple[slice, ...]) -> np.ndarray:
            self.file.seek(index[0].start)
            return np.frombuffer(self.file.read(index[0].stop - index[0].start), np.uint8)

        held = Array((self.file.tell(),), np.dtype(np.uint8), fetch)
        return Runs(held, np.array(self.spans), len(self.spans))
