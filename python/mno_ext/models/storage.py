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
from torch import Tensor, nn

from .._files import atomic_write
from ..ops import backend
from ..schema import Schema
from . import hyperparameters
from .architectures import MODELS
from .configuration import construct, decode, encode
from .datasets import evaluating
from .examples import example_inputs
from .mean import Mean
from .operator_model import NETWORKS, OperatorModel
from .records import Bands, Seen, TaskStatistics
from .scaling import read_scaling
from .surrogate import CLASSES, Surrogate

FORMAT_VERSION = 2
_KEY = "mno_ext"
_DAMAGE = safetensors.SafetensorError, ValueError, TypeError, RuntimeError, OverflowError
_RECORDS = {"statistics": TaskStatistics, "bands": Bands, "seen": Seen}
_BUILT_IN: dict[str, type[Surrogate]] = {**MODELS, "mean": Mean}
_NAMES = {kind: name for name, kind in _BUILT_IN.items()}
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
    if any(type(part) not in _NAMES for part in writer.paths):
        header["outputs"] = _outputs(model).tolist()
        with _rebuilding(model):
            own = copy.deepcopy(writer.own)
            _build(json.loads(json.dumps(header)), tensors, own, SAVING_TOLERANCE)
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
        return _build(json.loads(metadata[_KEY]), tensors, own_modules, LOADING_TOLERANCE)
    except KeyError as error:
        raise ValueError(f"cannot load the model {path}: {error} is missing or unknown") from error
    except _DAMAGE as error:
        raise ValueError(f"cannot load the model {path}: {error}") from error


def surrogates_in(model: nn.Module, prefix: str = "") -> dict[str, Surrogate]:
    """`model` and each surrogate inside it, by the prefix of its names in the state dict."""
    found = ((name, part) for name, part in model.named_modules() if isinstance(part, Surrogate))
    return {prefix + (name and f"{name}."): part for name, part in found}


def tensors_under(prefix: str, tensors: dict[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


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
        entry |= {"clip": model.clip, "schema": model.schema.to_dict()}
        if model.points is not None:
            self.tensors[f"{prefix}points"] = _checked_points(model, model.points)
        for name in _RECORDS:
            if (record := getattr(model, name)) is not None:
                held = {k: v for k, v in vars(record).items() if torch.is_tensor(v)}
                entry[name] = {k: v for k, v in vars(record).items() if k not in held}
                self.tensors |= {f"{prefix}{name}.{k}": v for k, v in held.items()}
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
        rebuilt = _construct(type(model), copy.deepcopy(model.config))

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


@contextlib.contextmanager
def _fixed_draws() -> Iterator[None]:
    """A user's code draws the same numbers at each load, and none from the program's stream."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0x5AFE)
        yield


def _construct(kind: type[Surrogate], config: dict[str, Any]) -> Surrogate:
    # The meta device allocates nothing, so a header cannot ask for more than the file holds. A
    # user's class may compute tensors that no state dict has, so it needs a real device.
    with torch.device("meta") if kind in MODELS.values() else _fixed_draws():
        return construct(kind, config)


@torch.no_grad()
def _outputs(model: Surrogate) -> Tensor:
    """(3, 5, C): what the model gives at fixed inputs, less the mean of its training outputs."""
    model = model if model._like().is_cpu else copy.deepcopy(model).cpu()
    inputs = example_inputs(model, 3, [5])
    exact = torch.autocast("cpu", enabled=False)
    with _fixed_draws(), backend("reference"), evaluating(model), exact:
        y = torch.atleast_3d(model(inputs.get("alpha"), inputs.get("u"), inputs["x"])).double()
    return (y if model.scaling is None else y - model.scaling.y.shift).nan_to_num(0, 0, 0)


def _check_finite(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity")


def _checked_points(model: Surrogate, points: Tensor) -> Tensor:
    if points.shape[1:] != (model.x_dim,) or points.dtype != torch.float64:
        raise ValueError(f"points must be float64 of shape (J, {model.x_dim})")
    return points


def _build(
    header: Any, tensors: dict[str, Tensor], own: dict[str, Any], tolerance: float
) -> Surrogate:
    if header["format_version"] not in (1, FORMAT_VERSION):
        raise ValueError(
            f"it has format version {header['format_version']}, and this release reads "
            f"versions up to {FORMAT_VERSION}; upgrade mno-ext"
        )
    if set(header["own_modules"]) != set(own):
        names = (f"{n}=..." if "." not in n else f"**{{{n!r}: ...}}" for n in header["own_modules"])
        wanted = ", ".join(names) or "no modules"
        raise ValueError(f"load it with {wanted}, to match the modules that it was saved with")
    if header["format_version"] == 1 and "periodic" in header["config"]:  # its keys were text
        periods = dict(header["config"]["periodic"]).items()
        header["config"]["periodic"] = {"dict": [[int(axis), each] for axis, each in periods]}
    model = _Reader({**header.get("parts", {}), "": header}, tensors, own).build("").eval()
    if "outputs" in header:
        saved = torch.tensor(header["outputs"], dtype=torch.float64)
        tolerance += 4 * torch.finfo(model._like().dtype).eps
        found, sizes = _outputs(model), saved.abs().amax((0, 1))
        if found.shape != saved.shape or ((found - saved).abs() > tolerance * sizes).any():
            raise ValueError(
                f"the rebuilt {type(model).__name__} gives other outputs than the one that was "
                "saved. Its code must be the same, and all that decides its outputs must be an "
                "argument in its config, a parameter or a buffer"
            )
    return model


def _find_class(entry: dict[str, Any]) -> type[Surrogate]:
    if "module" not in entry:
        return _BUILT_IN[entry["model"]]
    module, name = str(entry["module"]), str(entry["model"])
    if (module, name) in CLASSES:
        return CLASSES[module, name]
    namesakes = [
        kind
        for (home, _), kind in CLASSES.items()
        if kind.__name__ == name.rpartition(".")[2] and not home.startswith(f"{__package__}.")
    ]
    if len(namesakes) != 1:
        homes = " and ".join(kind.__module__ for kind in namesakes)
        raise ValueError(
            f"it needs the class {name} of the module {module}"
            f"{homes and f', and {homes} each have one of that name'}. Import that class first, "
            "or on the command line pass its file to --code"
        )
    return namesakes[0]


class _Reader:
    def __init__(self, parts: dict[str, Any], tensors: dict[str, Tensor], own: dict[str, Any]):
        self.parts, self.own = parts, own
        self.tensors = dict(tensors)  # all but the state dict's are taken out as they are read
        self.built: dict[str, Surrogate] = {}
        self.restored: set[Surrogate] = set()

    def build(self, prefix: str) -> Surrogate:
        if prefix in self.built:
            return self.built[prefix]
        kind = _find_class(entry := self.parts[prefix])
        config = {k: decode(v, self._resolve) for k, v in dict(entry["config"]).items()}
        own = {k: v for k, v in tensors_under(prefix, self.own).items() if "." not in k}
        if is_empty := kind in MODELS.values():
            _check_config(config, len(self.tensors) + (100 if own else 0))  # it may be shallower
        model = self.built[prefix] = _construct(kind, config | own)
        for path, part in surrogates_in(model, prefix).items():
            if part not in self.restored:
                self._restore(part, path)
        weights = tensors_under(prefix, self.tensors)
        if not is_empty:
            _take_dtypes(model, weights)
        _check_shapes(model, weights)
        if is_empty:
            assert isinstance(model, OperatorModel)
            model._write_unstored(weights)
        model.load_state_dict(weights, assign=is_empty)
        return model

    def _resolve(self, tag: str, name: str) -> Any:
        if tag == "part":
            return self.build(name)
        tensor = self.tensors.pop(name).clone()
        return tensor.numpy() if tag == "array" else tensor

    def _restore(self, model: Surrogate, prefix: str) -> None:
        """Give a new model all that it carries, and make room for its weights."""
        entry, held = self.parts[prefix], tensors_under(prefix, self.tensors)
        self.restored.add(model)
        if isinstance(model, OperatorModel) and "pattern.indices" in held:
            model._make_sparse(held["pattern.indices"])
        model.scaling = read_scaling(held, model._sizes())
        if "schema" in entry:
            model.schema = Schema.from_dict(entry["schema"])
            model.clip = hyperparameters.clip(entry["clip"])
        else:  # version 1
            model.schema = hyperparameters.with_grids(model.schema, **entry.get("grids", {}))
        points = self.tensors.pop(f"{prefix}points", None)
        model.points = None if points is None else _checked_points(model, points)
        for name, kind in _RECORDS.items():
            record = None
            if name in entry:
                keys = tensors_under(f"{name}.", held)
                values = {key: self.tensors.pop(f"{prefix}{name}.{key}") for key in keys}
                record = kind(**entry[name], **values)
                record.check(model.alpha_dim, model.channels or 1)
            setattr(model, name, record)


def _check_config(config: dict[str, Any], most_layers: int) -> None:
    if tensors_or_modules := {"theta", *NETWORKS} & set(config):
        raise ValueError(f"its config cannot hold {sorted(tensors_or_modules)}")
    depths = config["depth"] if isinstance(config["depth"], list | tuple) else [config["depth"]]
    if max(depths) > most_layers:
        raise ValueError("its header declares more layers than it holds")


def _check_shapes(model: Surrogate, weights: dict[str, Tensor]) -> None:
    for name, tensor in model.state_dict().items():
        if weights[name].shape != tensor.shape:
            raise ValueError(
                f"{name} has shape {tuple(weights[name].shape)}, not {tuple(tensor.shape)}"
            )


def _take_dtypes(model: Surrogate, weights: dict[str, Tensor]) -> None:
    """In place, so that tied weights stay tied."""
    state, like = model.state_dict(keep_vars=True), model._like()
    for name, tensor in state.items():
        if tensor is like and weights[name].dtype != like.dtype:
            model.to(weights[name].dtype)  # also the buffers that no state dict holds
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = tensor.data.to(weights[name].dtype)
