"""A record, and the records inside it, as JSON and named tensors."""

import functools
from dataclasses import is_dataclass
from typing import Any, get_args, get_origin, get_type_hints

from torch import Tensor

_hints = functools.cache(get_type_hints)


def pack(record: Any, prefix: str, tensors: dict[str, Tensor]) -> Any:
    """The record's JSON. Its tensors are added to `tensors`, each under its path."""
    if isinstance(record, tuple):
        return [pack(each, f"{prefix}{index}.", tensors) for index, each in enumerate(record)]
    if not is_dataclass(record):
        return record
    held = {name: value for name, value in vars(record).items() if isinstance(value, Tensor)}
    tensors |= {prefix + name: value for name, value in held.items()}
    rest = {k: v for k, v in vars(record).items() if k not in held and v is not None}
    return {name: pack(value, f"{prefix}{name}.", tensors) for name, value in rest.items()}


def unpack(kind: Any, entry: Any, prefix: str, tensors: dict[str, Tensor]) -> Any:
    """The record of this type, whose tensors are taken out of `tensors`."""
    if get_origin(kind) is tuple:
        items = enumerate(entry)
        return tuple(unpack(get_args(kind)[0], e, f"{prefix}{i}.", tensors) for i, e in items)
    record: Any = next(filter(is_dataclass, (kind, *get_args(kind))), None)
    if record is None:
        return entry
    hints = _hints(record)
    held = {name: tensors.pop(prefix + name) for name in hints if prefix + name in tensors}
    rest = {k: unpack(hints[k], v, f"{prefix}{k}.", tensors) for k, v in dict(entry).items()}
    return record(**rest, **held)
