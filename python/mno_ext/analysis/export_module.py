"""A model as a module with the inputs and outputs of an exported program."""

import copy
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mno_ext.models import Rollout, Surrogate
from mno_ext.schema import ROLES, Schema


class Growing(NamedTuple):
    """The axis of a port that has `rate * samples + fixed` entries for a record of any length."""

    axis: int  # of one row
    rate: int
    fixed: int

    def __str__(self) -> str:
        return f"{self.rate}*" * (self.rate > 1) + "samples" + f" + {self.fixed}" * bool(self.fixed)


class Port(NamedTuple):
    """An input or output of a program: some columns of one array."""

    name: str
    role: str
    columns: slice
    shape: tuple[int, ...]  # of one row
    growing: Growing | None = None

    @property
    def axes(self) -> tuple[int | str, ...]:
        """The shape, with a formula for the axis that grows."""
        at = self.growing and self.growing.axis
        return tuple(str(self.growing) if k == at else n for k, n in enumerate(self.shape))

    def cut(self, array: Tensor) -> Tensor:
        return array[..., self.columns].reshape(*array.shape[:-1], *self.shape)


def find_ports(model: Surrogate, by_name: bool, u: Tensor | None = None) -> list[Port]:
    """One for each array, or `by_name` for each named quantity and each channel.

    A rollout's columns are those of records as long as `u`, which has two samples or more.
    """
    if not (isinstance(model, Rollout) and model.lags):
        return _ports(model, model.schema, by_name)
    count = 2 if u is None else model.record_length(u.shape[1])
    ports, longer = (_ports(model, model.schema_for(n), by_name) for n in (count, count + 1))
    for index, (port, twin) in enumerate(zip(ports, longer, strict=True)):
        for axis, (size, more) in enumerate(zip(port.shape, twin.shape, strict=True)):
            if rate := more - size:
                ports[index] = port._replace(growing=Growing(axis, rate, size - rate * count))
    return ports


def _ports(model: Surrogate, schema: Schema, by_name: bool) -> list[Port]:
    ports = []
    for role in ROLES:
        size = schema.size(role)
        if not (by_name and schema.is_named(role)):
            shape = () if role == "y" and model.channels is None else (size,)
            ports += [Port(role, role, slice(0, size), shape)] if size else []
        elif role == "y":
            ports += [
                Port(n, role, slice(i, i + 1), ()) for i, n in enumerate(schema.columns(role))
            ]
        else:
            for quantity, columns in schema.spans(role):
                shape = quantity.shape if quantity.size > 1 else ()
                ports.append(Port(str(quantity), role, columns, shape))
    counts = Counter(port.name for port in ports)  # a field may be both an input and an output
    return [p._replace(name=f"{p.role}.{p.name}") if counts[p.name] > 1 else p for p in ports]


class Standalone(nn.Module):
    """Takes a tensor for each input port in turn. It returns y, or `by_name` a tuple."""

    def __init__(self, model: Surrogate, by_name: bool = False) -> None:
        super().__init__()
        ports = find_ports(model, by_name)
        self.inputs = [port for port in ports if port.role != "y"]
        self.outputs = [port for port in ports if port.role == "y"]
        self.model, self.by_name = copy.deepcopy(model).exportable(), by_name

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        pieces: dict[str, list[Tensor]] = {}
        for port, values in zip(self.inputs, inputs, strict=True):
            columns = values.flatten(-len(port.shape)) if port.shape else values[..., None]
            pieces.setdefault(port.role, []).append(columns)
        given = {role: torch.cat(p, -1) if len(p) > 1 else p[0] for role, p in pieces.items()}
        y = self.model(given.get("alpha"), given.get("u"), given["x"]).to(inputs[0].dtype)
        # ONNX does not check that signals are equally long, and the tracer takes them to be.
        lengths = [
            torch.ones_like(values[0], dtype=torch.long).sum(port.growing.axis).max()
            for port, values in zip(self.inputs, inputs, strict=True)
            if port.growing
        ]
        for length in lengths[1:]:
            y = y.where(length == lengths[0], torch.nan)
        return tuple(port.cut(torch.atleast_3d(y)) for port in self.outputs) if self.by_name else y


class Keyed(nn.Module):
    """`Standalone` from a dictionary to a dictionary, since a name need not be an identifier."""

    def __init__(self, module: Standalone) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs = self.module(*(inputs[port.name] for port in self.module.inputs))
        return {port.name: y for port, y in zip(self.module.outputs, outputs, strict=True)}
