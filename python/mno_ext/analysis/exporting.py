"""Write a model as an ONNX or torch.export program that runs without this package."""

import contextlib
import copy
import importlib.util
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mno_ext._files import atomic_write
from mno_ext.analysis.export_module import Keyed, Standalone, find_ports
from mno_ext.models import Affine, OutputScale, Radial, Surrogate
from mno_ext.models.examples import example_records
from mno_ext.ops import backend
from mno_ext.schema import ROLES

SUFFIXES = (".onnx", ".pt2")
ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
# The one in which torch writes its translations. It does not convert those in a loop to another.
OPSET = 18
# Batch and point counts, and a rollout's steps: those that are traced, and the others at which the
# file is checked. In many more steps, a chaotic system would magnify rounding past the tolerance.
TRACED, CHECKED = (5, 7, 8), ((1, 1, 2), (3, 40, 16))
# The largest difference from the model, relative to the size of a channel.
TOLERANCE = 1e-3
# float32 is refused the interface where its rounding passes this share of a column's scale.
ROUNDING = 1e-4

# Where a program keeps the schema: in ONNX's metadata, or among the extra files of a .pt2.
SCHEMA_KEY = "schema.json"

Shapes = dict[str, tuple[int | str, ...]]
# From the inputs in order to the outputs in order.
Program = Callable[[list[Tensor]], list[Tensor]]


class Exported(NamedTuple):
    shapes: Shapes  # of the inputs in order, and then of the outputs
    dtype: torch.dtype
    error: float  # the largest relative difference from the model that the check found


def export(
    model: Surrogate,
    path: str | os.PathLike[str],
    *,
    per_sample_points: bool = False,
    dtype: torch.dtype | None = None,
    overwrite: bool = False,
    by_name: bool = False,
) -> Exported:
    """Write an .onnx or .pt2 file, after running it and comparing it with the model.

    The program maps alpha (batch, m), u (batch, q) and x (points, d) to y, in physical units.

    Args:
        per_sample_points: Take x as (batch, points, d).
        dtype: Of the inputs and y. By default float32, unless the model is float64 or its data
            sits on an offset or at a magnitude that float32 cannot resolve.
        by_name: Take one input for each named quantity, and give one output for each channel.
    """
    path = Path(path)
    if path.suffix not in SUFFIXES:
        raise ValueError(f"{path} must end in .onnx for ONNX, or in .pt2 for torch.export")
    if dtype not in (None, torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float32 or torch.float64, got {dtype!r}")
    as_onnx = path.suffix == ".onnx"
    if as_onnx and (missing := [p for p in ONNX_PACKAGES if not importlib.util.find_spec(p)]):
        raise ValueError(
            f"ONNX export needs {', '.join(missing)}: pip install '.[export]' in a clone, "
            "or export to a .pt2 file, which needs only torch"
        )
    if by_name and not any(map(model.schema.is_named, ROLES)):
        raise ValueError("this model's columns have no names, so it cannot be exported by name")
    model = copy.deepcopy(model).cpu().eval().requires_grad_(False)
    dtype = dtype or _interface(model)
    # onnxruntime lacks float64 kernels for activations and convolutions.
    module = Standalone(copy.deepcopy(model).float() if as_onnx else model, by_name).eval()
    leading = {"x": ("batch", "points")[not per_sample_points :], "y": ("batch", "points")}
    shapes: Shapes = {
        port.name: (*leading.get(port.role, ["batch"]), *port.axes)
        for port in module.inputs + module.outputs
    }
    schema = json.dumps(replace(model.schema, reading=None, samples={}).to_dict())

    def case(batch: int, points: int, steps: int) -> tuple[dict[str, Tensor], list[Tensor]]:
        found = example_records(model, batch, [batch, points][not per_sample_points :], steps)
        arrays = {role: values.to(dtype) for role, values in found.items()}
        ports = find_ports(model, by_name, arrays.get("u"))[: len(module.inputs)]
        return arrays, [port.cut(arrays[port.role]).clone() for port in ports]

    # A .pt2 keeps the inputs that it was traced with, and those may be training data.
    blank = [torch.zeros(each.shape, dtype=dtype) for each in case(*TRACED)[1]]

    with atomic_write(path, overwrite) as temporary, _quiet():
        write = _write_onnx if as_onnx else _write_pt2
        try:
            program = write(module, blank, shapes, schema, temporary)
        except OSError:
            raise
        except Exception as cause:  # torch and onnxruntime have many kinds, with no common base
            reason = str(cause.__cause__ or cause).strip().partition("\n")[0]
            raise ValueError(f"cannot export this {type(model).__name__}: {reason}") from cause
        cases = (case(*sizes) for sizes in CHECKED)
        error = max(_error(model, arrays, program(inputs), dtype) for arrays, inputs in cases)
        if not error <= TOLERANCE:
            raise ValueError(f"the program differs from the model by {error:.2g}; nothing written")
    return Exported(shapes, dtype, error)


def _interface(model: Surrogate) -> torch.dtype:
    limits = torch.finfo(torch.float32)
    for name in ("alpha", "u", "x", "y"):
        if (affine := getattr(model.scaling, name, None)) is not None:
            ends = torch.stack([affine.low, affine.high])
            blurred = limits.eps * ends.abs() + limits.tiny > ROUNDING * _units(affine, ends)
            if (blurred & (affine.high > affine.low)).any() or ends.abs().max() > limits.max / 10:
                return torch.float64
    return torch.promote_types(model._like().dtype, torch.float32)


def _units(affine: Affine, ends: Tensor) -> Tensor:
    """What the ends of a range must be resolved against. An amplitude makes that relative."""
    if isinstance(affine, Radial):
        return affine.unit(ends).where(affine.weights == 0, ends.abs().amax(0))
    if isinstance(affine, OutputScale) and affine.growth is not None:
        plain = affine.unit(ends, torch.ones(()))
        return plain.where(~affine.growth.any(0), ends.abs().amax(0))
    return affine.unit(ends)


def _error(
    model: Surrogate, arrays: dict[str, Tensor], outputs: list[Tensor], dtype: torch.dtype
) -> float:
    with backend("reference"):
        expected = torch.atleast_3d(
            model(arrays.get("alpha"), arrays.get("u"), arrays["x"])
        ).double()
    found = torch.cat([torch.atleast_3d(each) for each in outputs], -1)
    if found.shape != expected.shape:
        return torch.inf
    size = expected.abs().amax((0, 1)) + 1
    if (scaling := model.scaling) is not None:
        given = expected, scaling.amplitude(arrays.get("alpha"), arrays.get("u"))
        size = (scaling.y.standardize(*given).abs().amax((0, 1)) + 1) * scaling.y.unit(*given)
    size = size + 4 * torch.finfo(dtype).eps * expected.abs() / TOLERANCE
    return float(((found - expected).abs() / size).nan_to_num(torch.inf).max())


def _trace(
    module: Standalone, inputs: list[Tensor], shapes: Shapes, keyed: bool = False
) -> torch.export.ExportedProgram:
    dims: dict[Any, Any] = {name: torch.export.Dim(name) for name in ("batch", "points")}
    samples = torch.export.Dim("samples", min=1)
    for axis in filter(None, (port.growing for port in module.inputs)):
        scaled = axis.rate * samples if axis.rate > 1 else samples
        dims[str(axis)] = scaled + axis.fixed if axis.fixed else scaled
    names = [port.name for port in module.inputs]
    dynamic = tuple({i: dims[n] for i, n in enumerate(shapes[k]) if n in dims} for k in names)
    if not keyed:
        return torch.export.export(module, tuple(inputs), dynamic_shapes=(dynamic,), strict=False)
    example, by_key = (dict(zip(names, each, strict=True)) for each in (inputs, dynamic))
    return torch.export.export(Keyed(module), (example,), dynamic_shapes=(by_key,), strict=False)


def _write_pt2(
    module: Standalone, inputs: list[Tensor], shapes: Shapes, schema: str, path: Path
) -> Program:
    for name in (port.name for port in module.inputs):
        if set(name) & set("'\"\\") or not name.isprintable():  # torch pastes it into Python code
            raise ValueError(
                f"a .pt2 program cannot take an input named {name!r}, with a quote, a backslash or "
                "a control character; export it to ONNX, or not by name"
            )
    traced = _trace(module, inputs, shapes, keyed=module.by_name)
    for part in traced.graph_module.modules():  # the program, and the bodies of its loops
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it would publish this machine's paths
    with path.open("w+b") as file:
        torch.export.save(traced, file, extra_files={SCHEMA_KEY: schema})
        file.seek(0)
        loaded = torch.export.load(file).module()
    if module.by_name:
        return lambda inputs: list(loaded(dict(zip(shapes, inputs, strict=False))).values())
    return lambda inputs: [loaded(*inputs)]


def _write_onnx(
    module: Standalone, inputs: list[Tensor], shapes: Shapes, schema: str, path: Path
) -> Program:
    import onnxruntime

    converted = torch.onnx.export(
        _trace(module, inputs, shapes), opset_version=OPSET, verbose=False
    )
    assert converted is not None
    graph: Any = converted.model.graph
    # With torch 2.14, onnxscript 0.7 can leave the limits of a clamp out of the graph.
    for value in (v for node in graph for v in node.inputs if v is not None):
        if value.const_value is not None and not (value.producer() or value.is_initializer()):
            graph.register_initializer(value)
    nodes = list(graph.all_nodes())  # with those in loops
    inner = [*graph.initializers.values(), *(v for node in nodes for v in node.outputs)]
    for value in inner:
        while value.name in shapes:  # a user's name, such as "add", comes first
            value.name = f"{value.name}/inner"
    for value, (name, shape) in zip([*graph.inputs, *graph.outputs], shapes.items(), strict=True):
        value.name, value.shape = name, type(value.shape)(shape)
    for node in nodes:
        node.metadata_props.clear()  # as above, paths
    for body in graph.subgraphs():  # onnxruntime would warn of these at each load
        for name, value in list(body.initializers.items()):
            if not (value.uses() or value.is_graph_output()):
                del body.initializers[name]
    converted.model.metadata_props[SCHEMA_KEY] = schema
    converted.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])

    def run(inputs: list[Tensor]) -> list[Tensor]:
        feed = {name: values.numpy() for name, values in zip(shapes, inputs, strict=False)}
        return list(map(torch.from_numpy, session.run(None, feed)))

    return run


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's notes about torch's own deprecations and about torchvision."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=FutureWarning)
            warnings.filterwarnings("ignore", category=DeprecationWarning)
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            yield
    finally:
        logger.setLevel(level)
