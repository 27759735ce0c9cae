"""From the header and the tensors of a model file to the model."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import backend
from ..schema import Schema
from . import hyperparameters
from .architectures import MODELS
from .configuration import construct, decode
from .datasets import evaluating
from .exact import Exact
from .examples import example_inputs
from .kernel.model import KernelMNO
from .mean import Mean
from .modal import ModalMNO
from .morphed import Morphed
from .operator_model import NETWORKS, OperatorModel
from .packing import unpack
from .records import Accuracy, Bands, Seen, TaskStatistics
from .rollout import Dense, Rollout
from .scaling import read_scaling
from .spectral import SpectralMNO
from .support.record import Support
from .surrogate import CLASSES, Surrogate

FORMAT_VERSION = 4
RECORDS = {
    "statistics": TaskStatistics,
    "bands": Bands,
    "seen": Seen,
    "support": Support,
    "accuracy": Accuracy,
}
BUILT_IN: dict[str, type[Surrogate]] = {
    **MODELS,
    "kernel": KernelMNO,
    "spectral": SpectralMNO,
    "modal": ModalMNO,
    "mean": Mean,
    "morphed": Morphed,
    "exact": Exact,
    "rollout": Rollout,
    "dense": Dense,
}


def surrogates_in(model: nn.Module, prefix: str = "") -> dict[str, Surrogate]:
    """`model` and each surrogate inside it, by the prefix of its names in the state dict."""
    found = ((name, part) for name, part in model.named_modules() if isinstance(part, Surrogate))
    return {prefix + (name and f"{name}."): part for name, part in found}


def tensors_under(prefix: str, tensors: dict[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


@contextlib.contextmanager
def _fixed_draws() -> Iterator[None]:
    """A user's code draws the same numbers at each load, and none from the program's stream."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0x5AFE)
        yield


def new_model(kind: type[Surrogate], config: dict[str, Any]) -> Surrogate:
    # The meta device allocates nothing, so a header cannot ask for more than the file holds. A
    # user's class may compute tensors that no state dict has, so it needs a real device.
    with torch.device("meta") if kind in MODELS.values() else _fixed_draws():
        return construct(kind, config)


@torch.no_grad()
def fixed_outputs(model: Surrogate) -> Tensor:
    """(3, 5, C): what the model gives at fixed inputs, less the mean of its training outputs."""
    model = model if model._like().is_cpu else copy.deepcopy(model).cpu()
    inputs = example_inputs(model, 3, [5])
    exact = torch.autocast("cpu", enabled=False)
    with _fixed_draws(), backend("reference"), evaluating(model), exact:
        y = torch.atleast_3d(model(inputs.get("alpha"), inputs.get("u"), inputs["x"])).double()
    if (scaling := model.scaling) is not None:
        amplitude = scaling.amplitude(inputs.get("alpha"), inputs.get("u"))
        y = scaling.y.warped(y, amplitude) - scaling.y.shift
    return y.nan_to_num(0, 0, 0)


def checked_points(model: Surrogate, points: Tensor) -> Tensor:
    if points.shape[1:] != (model.x_dim,) or points.dtype != torch.float64:
        raise ValueError(f"points must be float64 of shape (J, {model.x_dim})")
    return points


def rebuild(
    header: Any, tensors: dict[str, Tensor], own: dict[str, Any], tolerance: float
) -> Surrogate:
    if header["format_version"] not in range(1, FORMAT_VERSION + 1):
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
        found, sizes = fixed_outputs(model), saved.abs().amax((0, 1))
        if found.shape != saved.shape or ((found - saved).abs() > tolerance * sizes).any():
            raise ValueError(
                f"the rebuilt {type(model).__name__} gives other outputs than the one that was "
                "saved. Its code must be the same, and all that decides its outputs must be an "
                "argument in its config, a parameter or a buffer"
            )
    return model


def _find_class(entry: dict[str, Any]) -> type[Surrogate]:
    if "module" not in entry:
        return BUILT_IN[entry["model"]]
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
        if kind in (SpectralMNO, ModalMNO):
            _check_size(config, sum(each.numel() for each in self.tensors.values()))
        model = self.built[prefix] = new_model(kind, config | own)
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
        if isinstance(model, Morphed):  # its member carries it all
            return
        if isinstance(model, OperatorModel) and "pattern.indices" in held:
            model._make_sparse(held["pattern.indices"])
        model.scaling = read_scaling(held, model._sizes())
        if "schema" in entry:
            model.schema = Schema.from_dict(entry["schema"])
            model.clip = hyperparameters.clip(entry["clip"])
        else:  # version 1
            model.schema = hyperparameters.with_grids(model.schema, **entry.get("grids", {}))
        points = self.tensors.pop(f"{prefix}points", None)
        model.points = None if points is None else checked_points(model, points)
        for name, kind in RECORDS.items():
            record = None
            if name in entry:
                record = unpack(kind, entry[name], f"{prefix}{name}.", self.tensors)
                record.check(model._sizes())
            setattr(model, name, record)


def _check_config(config: dict[str, Any], most_layers: int) -> None:
    if tensors_or_modules := {"theta", *NETWORKS} & set(config):
        raise ValueError(f"its config cannot hold {sorted(tensors_or_modules)}")
    depths = config["depth"] if isinstance(config["depth"], list | tuple) else [config["depth"]]
    if max(depths) > most_layers:
        raise ValueError("its header declares more layers than it holds")


def _check_size(config: dict[str, Any], numbers: int) -> None:
    """These models are built in memory, so a header must not ask for more than is stored."""
    depth, width = config["depth"], config["width"]
    if "ranks" in config:
        p, r = config["ranks"]
        least = max(depth * width * max(width, p * r), r * r)
    else:
        least = width * max((depth - 1) * width, config["modes"] * (1 + config["layout"]["affine"]))
    if least > numbers:
        raise ValueError("its header declares more weights than it holds")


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
