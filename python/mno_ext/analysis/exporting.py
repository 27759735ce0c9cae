"""Write a model as an ONNX or torch.export program that runs without this package."""

import contextlib
import copy
import importlib.util
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mno_ext._files import atomic_write
from mno_ext.analysis.export_module import Standalone
from mno_ext.models import OperatorModel
from mno_ext.ops import backend

SUFFIXES = (".onnx", ".pt2")
ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
# Batch and point counts: those that are traced, and the others at which the file is checked.
TRACED, CHECKED = (5, 7), ((1, 1), (3, 40))
# The largest difference from the model, relative to the size of a channel.
TOLERANCE = 1e-3
# float32 is refused the interface where its rounding passes this share of a column's scale.
ROUNDING = 1e-4

Program = Callable[[list[Tensor]], Tensor]


class Exported(NamedTuple):
    shapes: dict[str, tuple[int | str, ...]]  # of the inputs in order, and then of y
    dtype: torch.dtype
    error: float  # the largest relative difference from the model that the check found


def export(
    model: OperatorModel,
    path: str | os.PathLike[str],
    *,
    per_sample_points: bool = False,
    dtype: torch.dtype | None = None,
    overwrite: bool = False,
) -> Exported:
    """Write an .onnx or .pt2 file, after running it and comparing it with the model.

    The program maps alpha (batch, m), u (batch, q) and x (points, d) to y, in physical units.

    Args:
        per_sample_points: Take x as (batch, points, d).
        dtype: Of the inputs and y. By default float32, unless the model is float64 or its data
            sits on an offset or at a magnitude that float32 cannot resolve.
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
    model = copy.deepcopy(model).cpu().eval().requires_grad_(False)
    dtype = dtype or _interface(model)
    # onnxruntime lacks float64 kernels for activations and convolutions.
    module = Standalone(copy.deepcopy(model).float() if as_onnx else model).eval()
    shapes: dict[str, tuple[int | str, ...]] = {
        name: ("batch", getattr(model, f"{name}_dim")) for name in module.names
    }
    shapes["x"] = ("batch", "points", model.x_dim)[not per_sample_points :]
    dims = {name: torch.export.Dim(name) for name in ("batch", "points")}
    dynamic = tuple({i: dims[n] for i, n in enumerate(s) if n in dims} for s in shapes.values())

    with atomic_write(path, overwrite) as temporary, _quiet():
        example = tuple(_example(model, shapes, TRACED, dtype))
        traced = torch.export.export(module, example, dynamic_shapes=(dynamic,), strict=False)
        program = (
            _write_onnx(traced, temporary, shapes) if as_onnx else _write_pt2(traced, temporary)
        )
        error = max(_error(model, program, shapes, sizes, dtype) for sizes in CHECKED)
        if not error <= TOLERANCE:
            raise ValueError(f"the program differs from the model by {error:.2g}; nothing written")
    channels = (model.channels,) if model.channels else ()
    return Exported(shapes | {"y": ("batch", "points", *channels)}, dtype, error)


def _interface(model: OperatorModel) -> torch.dtype:
    limits = torch.finfo(torch.float32)
    for name in ("alpha", "u", "x", "y"):
        if (affine := getattr(model.scaling, name, None)) is not None:
            ends = torch.stack([affine.low, affine.high])
            blurred = limits.eps * ends.abs() + limits.tiny > ROUNDING * affine.unit(ends)
            if (blurred & (affine.high > affine.low)).any() or ends.abs().max() > limits.max / 10:
                return torch.float64
    return torch.promote_types(model._like().dtype, torch.float32)


def _example(
    model: OperatorModel, shapes: dict[str, Any], sizes: tuple[int, int], dtype: torch.dtype
) -> list[Tensor]:
    """Inputs within the training ranges."""
    generator, inputs = torch.Generator().manual_seed(0), []
    counts = dict(zip(("batch", "points"), sizes, strict=True))
    for name, shape in shapes.items():
        values = torch.rand([counts.get(n, n) for n in shape], generator=generator).double()
        if (affine := getattr(model.scaling, name, None)) is not None:
            low, high = affine.standardize(affine.low), affine.standardize(affine.high)
            values = affine.restore(low + values * (high - low))
        inputs.append(values.to(dtype))
    return inputs


def _error(
    model: OperatorModel,
    program: Program,
    shapes: dict[str, Any],
    sizes: tuple[int, int],
    dtype: torch.dtype,
) -> float:
    inputs = _example(model, shapes, sizes, dtype)
    named = dict(zip(shapes, inputs, strict=True))
    with backend("reference"):
        expected = model(named.get("alpha"), named.get("u"), named["x"]).double()
    found = program(inputs)
    if found.shape != expected.shape:
        return torch.inf
    shift, scale = (0, 1) if model.scaling is None else model.scaling.y.table[:2]
    rounding = 4 * torch.finfo(dtype).eps * expected.abs()
    size = (expected - shift).abs().amax((0, 1)) + scale + rounding / TOLERANCE
    return float(((found - expected).abs() / size).nan_to_num(torch.inf).max())


def _write_pt2(traced: torch.export.ExportedProgram, path: Path) -> Program:
    for node in traced.graph.nodes:
        node.meta.pop("stack_trace", None)  # it would publish this machine's paths
    with path.open("w+b") as file:
        torch.export.save(traced, file)
        file.seek(0)
        module = torch.export.load(file).module()
    return lambda inputs: module(*inputs)


def _write_onnx(
    traced: torch.export.ExportedProgram, path: Path, shapes: dict[str, Any]
) -> Program:
    import onnxruntime

    converted = torch.onnx.export(
        traced, input_names=list(shapes), output_names=["y"], verbose=False
    )
    assert converted is not None
    graph: Any = converted.model.graph
    for value, shape in zip(graph.inputs, shapes.values(), strict=True):
        value.shape = type(value.shape)(shape)
    output = graph.outputs[0]
    output.shape = type(output.shape)(["batch", "points", *output.shape[2:]])
    for node in graph:
        node.metadata_props.clear()  # as above, paths
    converted.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])

    def run(inputs: list[Tensor]) -> Tensor:
        feed = {name: values.numpy() for name, values in zip(shapes, inputs, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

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
