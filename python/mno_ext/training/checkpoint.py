"""A run's whole state as one safetensors file; docs/large-runs.md specifies the format."""

import json
import signal
import tempfile
import threading
import time
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from mno_ext._files import atomic_write
from mno_ext.data import Dataset
from mno_ext.training.processes import Processes

FORMAT_VERSION = 4
_KEY = "mno_ext_checkpoint"
# Checkpoints are this many seconds apart, or more if writing would take over this share of a run.
INTERVAL, WRITING_SHARE = 10.0, 0.01

# Nested dictionaries, whose leaves are tensors or what JSON holds.
State = dict[str, Any]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped the run, and its checkpoint is saved."""

    def __init__(self, number: int, step: int, path: Path) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}; step {step} is in {path}")
        self.signal = number


def write_state(state: State, path: Path) -> None:
    tensors: dict[str, Tensor] = {}

    def without_tensors(tree: State, prefix: str) -> State:
        rest = {}
        for key, value in tree.items():
            if isinstance(value, Tensor):  # copied, because safetensors refuses shared memory
                tensors[prefix + key] = value.detach().cpu().contiguous().clone()
            else:
                is_tree = isinstance(value, dict)
                rest[key] = without_tensors(value, f"{prefix}{key}/") if is_tree else value
        return rest

    text = json.dumps({"format_version": FORMAT_VERSION} | without_tensors(state, ""))
    metadata = {_KEY: text, "crc32": _checksum(text, tensors)}
    with atomic_write(path, overwrite=True) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, metadata))


def read_state(path: Path) -> State:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if _KEY not in metadata:
                raise ValueError("it is not a checkpoint")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        state = json.loads(metadata[_KEY])
        if state["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"it has format version {state['format_version']}, and this release reads "
                f"versions up to {FORMAT_VERSION}"
            )
        if metadata.get("crc32") != _checksum(metadata[_KEY], tensors):
            raise ValueError("it is damaged")
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"cannot resume from {path}: {error}") from error
    for name, tensor in tensors.items():
        *keys, leaf = name.split("/")
        tree = state
        for key in keys:
            tree = tree[key]
        tree[leaf] = tensor
    return state


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
    checksum = zlib.crc32(text.encode())
    for _, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def describe_data(data: Dataset) -> dict[str, str]:
    """Each array's shape and checksum, which are the same in memory and on disk."""
    described = {name: str(sizes) for name, sizes in data.descriptions().items()}
    for name, values in data.arrays().items():
        checksum = 0
        for _, rows in data.row_blocks(name):
            checksum = zlib.crc32(rows.contiguous().numpy().data, checksum)
        described[name] = f"{tuple(values.shape)} with checksum {checksum:08x}"
    return described


def differences(there: State, here: State) -> str:
    """The entries that differ, by name; empty if none do."""
    return "; ".join(
        f"{name} is {there.get(name)} there, but {here.get(name)} here"
        for name in there | here
        if there.get(name) != here.get(name)
    )


class Checkpoints:
    """Reads and writes a run's checkpoint, if it has a `path`, and notes signals to stop."""

    def __init__(self, path: Path | None, resume: bool, processes: Processes) -> None:
        self.path, self.processes = path, processes
        self.saved = None if path is None else processes.lead(lambda: _open(path, resume))
        self.header: State = {}
        self.outer: State = {}  # what `auto` keeps of the stages before this run
        self.signal = 0
        self.next_time = time.perf_counter() + INTERVAL

    def identify(self, data: dict[str, str], settings: State, cores: int) -> None:
        """Name the run, and refuse a checkpoint or a leader with other data or settings."""
        self.header = json.loads(json.dumps({"data": data, "settings": settings, "cores": cores}))
        for rank, other in enumerate(headers := self.processes.gather(self.header)):
            _refuse_unlike(headers[0], other, f"process {rank} differs from process 0 in its")
        if self.saved is not None:
            here = self.header if self.saved["format_version"] > 1 else _without_schema(self.header)
            _refuse_unlike(self.saved, here, f"cannot resume: {self.path} has other")

    def due(self) -> bool:
        return self.path is not None and time.perf_counter() >= self.next_time

    def write(self, state: State, needed: bool = False) -> None:
        """Unless it is `needed`, a failure is only a warning: the run can still finish."""
        assert self.path is not None
        path, start = self.path, time.perf_counter()
        try:
            self.processes.lead(lambda: write_state(self.outer | self.header | state, path))
        except OSError as error:
            if needed:
                raise
            message = f"cannot write the checkpoint {path}: {error.strerror}; training goes on"
            warnings.warn(message, stacklevel=1)
        now = time.perf_counter()
        self.next_time = now + max(INTERVAL, (now - start) / WRITING_SHARE)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Inside the block, SIGINT and SIGTERM set `signal`. A second Ctrl-C stops at once."""

        def note(number: int, _: object) -> None:
            if number == self.signal == signal.SIGINT:
                raise KeyboardInterrupt
            self.signal = number

        catches = self.path is not None and threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if catches else ()
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _open(path: Path, resume: bool) -> State | None:
    if path.is_dir():
        raise ValueError(f"checkpoint must name a file, but {path} is a folder")
    if path.exists() and not resume:
        raise FileExistsError(f"{path} exists; pass resume=True, or remove it to start again")
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()
    return read_state(path) if path.exists() else None


def _without_schema(tree: Any) -> Any:
    """A header as version 1 wrote it, in which no dataset's description had a "schema"."""
    if isinstance(tree, dict):
        return {key: _without_schema(value) for key, value in tree.items() if key != "schema"}
    return list(map(_without_schema, tree)) if isinstance(tree, list) else tree


def _refuse_unlike(there: State, here: State, opening: str) -> None:
    for part in ("data", "settings"):
        if found := differences(there[part], here[part]):
            raise ValueError(f"{opening} {part}: {found}")
