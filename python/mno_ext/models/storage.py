"""A model as one safetensors file; docs/model-file.md specifies the format."""

import contextlib
import copy
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .._files import atomic_write
from .configuration import encode
from .morphed import Morphed
from .operator_model import NETWORKS, OperatorModel
from .packing import pack
from .rebuilding import (
    BUILT_IN,
    FORMAT_VERSION,
    RECORDS,
    checked_points,
    fixed_outputs,
    new_model,
    rebuild,
    surrogates_in,
)
from .surrogate import Surrogate

_KEY = "mno_ext"
_DAMAGE = safetensors.SafetensorError, ValueError, TypeError, RuntimeError, OverflowError
_NAMES = {kind: name for name, kind in BUILT_IN.items()}
# How far a rebuilt model's outputs may be from the saved ones, relative to their size: on the
# machine that saves them, and on any other.
SAVING_TOLERANCE, LOADING_TOLERANCE = 1e-6, 1e-3


def save(model: Surrogate, path: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Write `model` with all that it carries, or nothing.

    A model with a class of your own is first rebuilt from what would be written, and refused if
    that gives other outputs.
    """
    if not isinstance(model, Surrogate):
        raise TypeError(
            f"save takes a Surrogate, got {type(model).__name__}; "
            "pass the model inside a compiled or DDP wrapper"
        )
    writer = _Writer(model)
    header = {"format_version": FORMAT_VERSION} | writer.header()
    # Copied, because safetensors refuses tensors that share memory.
    tensors = {k: v.detach().cpu().contiguous().clone() for k, v in writer.tensors.items()}
    _check_finite(tensors)
    if any(type(part) not in _NAMES or getattr(part, "transform", None) for part in writer.paths):
        header["outputs"] = fixed_outputs(model).tolist()
        with _rebuilding(model):
            own = copy.deepcopy(writer.own)
            rebuild(json.loads(json.dumps(header)), tensors, own, SAVING_TOLERANCE)
    with atomic_write(path, overwrite) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, {_KEY: json.dumps(header)}))


def load(path: str | os.PathLike[str], **own_modules: Any) -> Surrogate:
    """Read a model onto the CPU, in evaluation mode. Nothing is imported or unpickled.

    The file holds no code. So import a class of your own first, and pass a new instance of a
    module that you gave to the constructor, as in `load(path, u_branch=MyBranch())`.
    """
    if os.path.isdir(path):
        raise ValueError(f"{path} is a folder; a run's model is model.safetensors inside it")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if _KEY not in metadata:
                raise ValueError("it has no mno-ext header")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        _check_finite(tensors)
        return rebuild(json.loads(metadata[_KEY]), tensors, own_modules, LOADING_TOLERANCE)
    except KeyError as error:
        raise ValueError(f"cannot load the model {path}: {error} is missing or unknown") from error
    except safetensors.SafetensorError as error:
        cause = f"it is not a model file, or is damaged ({error})"
        raise ValueError(f"cannot load the model {path}: {cause}") from error
    except _DAMAGE as error:
        raise ValueError(f"cannot load the model {path}: {error}") from error


class _Unstorable(Exception):
    """An argument that is code, so that the user must pass it to `load`."""


class _Writer:
    def __init__(self, model: Surrogate) -> None:
        self.paths = {part: prefix for prefix, part in surrogates_in(model).items()}
        self.tensors = dict(model.state_dict())
        self.own: dict[str, Any] = {}
        self.passed = {model}  # those that `load` constructs; a constructor makes the others

    def header(self) -> dict[str, Any]:
        parts = {prefix: self._describe(part, prefix) for part, prefix in self.paths.items()}
        return parts.pop("") | {"parts": parts, "own_modules": list(self.own)}

    def _describe(self, model: Surrogate, prefix: str) -> dict[str, Any]:
        entry = self._recipe(model, prefix) if model in self.passed else {}
        if isinstance(model, Morphed):  # its member carries it all
            return entry
        entry |= {"clip": model.clip, "schema": model.schema.to_dict()}
        if model.points is not None:
            self.tensors[f"{prefix}points"] = checked_points(model, model.points)
        for name in RECORDS:
            if (record := getattr(model, name)) is not None:
                entry[name] = pack(record, f"{prefix}{name}.", self.tensors)
        return entry

    def _recipe(self, model: Surrogate, prefix: str) -> dict[str, Any]:
        kind, config = type(model), {}
        for name, value in model.config.items():
            try:
                config[name] = encode(value, self._refer)
            except _Unstorable:
                self.own[prefix + name] = value
        if isinstance(model, OperatorModel):
            self.own |= {prefix + name: getattr(model, name) for name in _own_networks(model)}
        if kind in _NAMES:
            return {"model": _NAMES[kind], "config": config}
        return {"model": kind.__qualname__, "module": kind.__module__, "config": config}

    def _refer(self, value: Any) -> dict[str, str]:
        if isinstance(value, Surrogate) and value in self.paths:
            self.passed.add(value)
            return {"part": self.paths[value]}
        is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        if not (is_array or isinstance(value, Tensor)):
            raise _Unstorable
        name = f"config.{len(self.tensors)}"
        self.tensors[name] = torch.from_numpy(value.copy()) if is_array else value
        return {"array" if is_array else "tensor": name}


def _own_networks(model: OperatorModel) -> list[str]:
    """The networks that the constructor would not rebuild from the config."""
    with _rebuilding(model):
        rebuilt = new_model(type(model), copy.deepcopy(model.config))

    def structure(owner: Surrogate, name: str) -> object:
        network = getattr(owner, name)
        keys = None if network is None else list(network.state_dict())
        return type(network), repr(network), getattr(network, "activation", None), keys

    return [name for name in NETWORKS if structure(model, name) != structure(rebuilt, name)]


@contextlib.contextmanager
def _rebuilding(model: Surrogate) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, KeyError, AttributeError) as error:
        raise ValueError(
            f"cannot save this {type(model).__name__}, because it cannot be rebuilt from its "
            f"config and its state dict: {error}"
        ) from error


def _check_finite(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity")
