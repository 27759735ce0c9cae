"""Refuses float32 where its rounding would blur a column, such as Unix times."""

from typing import Any, NoReturn

import torch

from ..schema import Schema
from .scaling import Affine, Scaling

# The coarsest step of float32 that is allowed, in standardized units. A field varies faster along
# its coordinates than with its inputs; either limit costs an error of some 0.3%.
COARSEST = {"alpha": 1e-2, "u": 1e-2, "x": 1e-3}


def is_narrow(values: Any) -> bool:
    return values is not None and values.dtype != torch.float64 and values.dtype.is_floating_point


def check_precision(scaling: Scaling | None, schema: Schema, **arrays: Any) -> None:
    """It reads only the arrays' dtypes, and a number that the scaling holds ready."""
    for name, values in arrays.items() if scaling is not None else ():
        affine: Affine | None = getattr(scaling, name)
        if affine is not None and affine.blur > COARSEST[name] and is_narrow(values):
            column = int(affine.blurs().argmax())
            spread = f"varies by about {affine.scale[column]:.3g}"
            refuse(schema.titles(name)[column], values.dtype, float(affine.shift[column]), spread)


def refuse(title: str, dtype: torch.dtype, value: float, finding: str) -> NoReturn:
    step = torch.finfo(dtype).eps * 2.0 ** (int(torch.tensor(value).frexp().exponent) - 1)
    raise ValueError(
        f"{title} is {str(dtype).removeprefix('torch.')}, which has steps of {step:.3g} near "
        f"{value:.6g}, but it {finding}; give it as float64 from its source, since converting it "
        "now does not bring the lost digits back"
    )
