"""A model as one safetensors file; docs/model-file.md specifies the format."""

import json
import os
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from .._files import atomic_write
from .architectures import MODELS
from .base import OperatorModel
from .pattern import Pattern
from .records import Bands, Seen, TaskStatistics
from .scaling import Affine, Scaling

FORMAT_VERSION = 1
_KEY = "mno_ext"
_DAMAGE = safetensors.SafetensorError, ValueError, TypeError, RuntimeError, OverflowError
_RECORDS = {"statistics": TaskStatistics, "bands": Bands, "seen": Seen}


def save(model: OperatorModel, path: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Write `model` with its scaling and clip, all or nothing."""
    names = {kind: name for name, kind in MODELS.items()}
    if type(model) not in names:
        raise TypeError(
            f"save takes one of {[kind.__name__ for kind in names]}, got {type(model).__name__}; "
            "pass the model inside a compiled or DDP wrapper, or save a subclass's state_dict"
        )
    header: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "model": names[type(model)],
        "config": model.config,
        "own_modules": _own_modules(model),
        "grids": model.grids,
    }
    tensors = dict(model.state_dict())
    for name in _RECORDS:
        if (record := getattr(model, name)) is not None:
            header[name] = {k: v for k, v in vars(record).items() if not torch.is_tensor(v)}
            tensors |= {f"{name}.{k}": v for k, v in vars(record).items() if torch.is_tensor(v)}
    # Copied, because safetensors refuses tensors that share memory.
    tensors = {k: v.detach().cpu().contiguous().clone() for k, v in tensors.items()}
    _check_finite(tensors)
    with atomic_write(path, overwrite) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, {_KEY: json.dumps(header)}))


def _own_modules(model: OperatorModel) -> list[str]:
    """The networks that the constructor would not rebuild from the config."""
    with torch.device("meta"):
        rebuilt = type(model)(**model.config)

    def structure(owner: OperatorModel, name: str) -> object:
        network = getattr(owner, name)
        keys = None if network is None else list(network.state_dict())
        return type(network), repr(network), getattr(network, "activation", None), keys

    networks = ("alpha_branch", "u_branch", "trunk")
    return [name for name in networks if structure(model, name) != structure(rebuilt, name)]


def load(path: str | os.PathLike[str], **own_modules: nn.Module) -> OperatorModel:
    """Read a model onto the CPU, in evaluation mode. Nothing is unpickled.

    The file holds the weights of a module of your own but not its code, so pass a new instance
    under the constructor's name for it, as in `load(path, u_branch=MyBranch())`.
    """
    if os.path.isdir(path):
        raise ValueError(f"{path} is a folder; a run's model is model.safetensors inside it")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if _KEY not in metadata:
                raise ValueError("it has no mno-ext header")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return _build(json.loads(metadata[_KEY]), tensors, own_modules)
    except KeyError as error:
        raise ValueError(f"cannot load the model {path}: {error} is missing or unknown") from error
    except _DAMAGE as error:
        raise ValueError(f"cannot load the model {path}: {error}") from error


def _check_finite(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity")


def _build(header: Any, tensors: dict[str, Tensor], own: dict[str, Any]) -> OperatorModel:
    if header["format_version"] != FORMAT_VERSION:
        raise ValueError(
            f"it has format version {header['format_version']}, and this release reads "
            f"version {FORMAT_VERSION}; upgrade mno-ext"
        )
    if set(header["own_modules"]) != set(own):
        wanted = ", ".join(f"{name}=..." for name in header["own_modules"]) or "no modules"
        raise ValueError(f"load it with {wanted}, to match the modules that it was saved with")
    kind, config = MODELS[header["model"]], header["config"]
    if tensors_or_modules := {"theta", "alpha_branch", "u_branch", "trunk"} & set(config):
        raise ValueError(f"its config cannot hold {sorted(tensors_or_modules)}")
    depths = config["depth"] if isinstance(config["depth"], list) else [config["depth"]]
    if max(depths) > len(tensors) + (100 if own else 0):  # an own module may be shallower
        raise ValueError("its header declares more layers than it holds")
    if "periodic" in config:  # JSON's keys are text
        config["periodic"] = {int(k): period for k, period in dict(config["periodic"]).items()}
    _check_finite(tensors)

    # The meta device allocates nothing, so a header cannot ask for more than the file holds,
    # and it draws no random numbers.
    with torch.device("meta"):
        model = kind(**config, **own)
    indices = tensors.get("pattern.indices")
    if indices is not None and model.theta is not None:
        model.theta = nn.Parameter(torch.empty(indices.shape[-1:], device="meta"))
        model.pattern = Pattern(indices.to("meta"), model.factors, stored=True)
    if "scaling.y.table" in tensors:
        model.scaling = _scaling(model, tensors)
    expected = model.state_dict()
    for name, tensor in expected.items():
        if tensors[name].shape != tensor.shape:
            raise ValueError(
                f"{name} has shape {tuple(tensors[name].shape)}, not {tuple(tensor.shape)}"
            )
    if model.pattern is not None:
        stored = model.theta is not None
        indices = tensors["pattern.indices"] if stored else model._fixed_pattern()
        assert indices is not None
        model.pattern = Pattern(indices, model.factors, stored=stored)
    model._set_periodicity()
    grids = dict(header.get("grids", {}))
    model.remember_grids(grids.get("alpha"), grids.get("u"))
    for name, kind_of_record in _RECORDS.items():
        if name in header:
            keys = [key for key in tensors if key.startswith(f"{name}.")]
            held = {key.removeprefix(f"{name}."): tensors.pop(key) for key in keys}
            record = kind_of_record(**header[name], **held)
            record.check(model.alpha_dim, model.channels or 1)
            setattr(model, name, record)
    model.load_state_dict(tensors, assign=True)
    return model.eval()


def _scaling(model: OperatorModel, tensors: dict[str, Tensor]) -> Scaling:
    def affine(name: str, size: int | None) -> Any:
        if size is None:
            return None
        table = tensors[f"scaling.{name}.table"]
        if table.shape not in ((4, size), (4, 1)) or table.dtype != torch.float64:
            raise ValueError(f"the scaling of {name} must be float64 of shape (4, {size})")
        knee = tensors.get(f"scaling.{name}.knee")
        if knee is not None and (knee.shape != table.shape[1:] or knee.dtype != table.dtype):
            raise ValueError(f"the knees of {name} must be float64, one for each column")
        shift, scale, low, high = table
        return Affine(shift, scale, low, high, knee)

    return Scaling(
        alpha=affine("alpha", model.alpha_dim),
        u=affine("u", model.u_dim),
        x=affine("x", model.x_dim),
        y=affine("y", model.channels or 1),
    )
