"""A constructor's arguments: read back from a model, given to its class, and written as JSON."""

import inspect
import numbers
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from typing import Any

import numpy as np
from torch import Tensor, nn


def read_config(model: nn.Module, kind: type, skipped: Collection[str] = ()) -> dict[str, Any]:
    """The arguments of `kind`, and of the bases to which it passes `*args` or `**kwargs`."""
    config: dict[str, Any] = {}
    for base in (base for base in kind.__mro__ if "__init__" in vars(base)):
        passes_on, signature = False, inspect.signature(vars(base)["__init__"])
        for name, parameter in list(signature.parameters.items())[1:]:
            is_starred = parameter.kind is Parameter.VAR_POSITIONAL
            if parameter.kind is Parameter.VAR_KEYWORD or (is_starred and not hasattr(model, name)):
                passes_on = True
            elif name not in skipped:
                if not hasattr(model, name):
                    raise ValueError(
                        f"{kind.__name__} could not be saved, because it does not keep its "
                        f"argument {name}; set self.{name} = {name} in __init__, or override config"
                    )
                config[name] = getattr(model, name)
        if not passes_on:
            break
    return config


def construct(kind: type, config: Mapping[str, Any]) -> Any:
    """`kind(**config)`, also for a class that takes some arguments by position only."""
    parameters = inspect.signature(kind).parameters
    kinds = {parameter.kind: name for name, parameter in parameters.items()}
    star, named = kinds.get(Parameter.VAR_POSITIONAL), dict(config)
    if star is None or (star not in named and Parameter.VAR_KEYWORD in kinds):
        return kind(**named)
    first = [named.pop(name) for name in list(parameters)[: list(parameters).index(star)]]
    if star in named:
        return kind(*first, *named.pop(star), **named)
    return kind(*first, *[named.pop(name) for name in config if name not in parameters], **named)


def encode(value: Any, refer: Callable[[Any], Any]) -> Any:
    """`value` for JSON, keeping tuples and the types of keys. `refer` stands in for all else."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is dict or isinstance(value, nn.ModuleDict):
        return {"dict": [[encode(key, refer), encode(each, refer)] for key, each in value.items()]}
    if type(value) in (list, tuple, nn.ModuleList):
        entries = [encode(each, refer) for each in value]
        return {"tuple": entries} if isinstance(value, tuple) else entries
    return refer(value)


def decode(value: Any, resolve: Callable[[str, Any], Any]) -> Any:
    """Undo `encode`, where `refer` gave `{tag: content}` and `resolve` takes those two."""
    if isinstance(value, list):
        return [decode(each, resolve) for each in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag in ("tuple", "dict"):
        return {"tuple": tuple, "dict": dict}[tag](decode(content, resolve))
    return resolve(tag, content)


def summarize(value: Any) -> Any:
    """`value` for people to read and for runs to compare: plain JSON, with no weights or code."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | numbers.Real):
        return value
    if isinstance(value, Mapping | nn.ModuleDict):
        return {k if isinstance(k, int) else str(k): summarize(v) for k, v in value.items()}
    if isinstance(value, list | tuple | nn.ModuleList):
        return tuple(map(summarize, value))
    if isinstance(value, Tensor | np.ndarray):
        return f"an array of shape {tuple(value.shape)}"
    name = getattr(value, "__name__", type(value).__name__)
    config = getattr(value, "config", None)
    return {name: summarize(config)} if isinstance(config, dict) else name
