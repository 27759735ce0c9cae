"""Turn a user's arrays into tensors, and say exactly what is wrong with those that do not fit."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

Layout = Literal["grouped", "rows"]
Shapes = Mapping[str, tuple[int, ...]]

# The shapes that each array may have. A letter has one size across all the arrays.
_FORMS: dict[Layout, dict[str, tuple[str, ...]]] = {
    "grouped": {
        "alpha": ("Am",),
        "u": ("AIq", "1Iq"),
        "x": ("Jd", "AIJd"),
        "y": ("AIJ", "AIJC"),
        "mask": ("AIJ", "J"),
    },
    "rows": {
        "alpha": ("Sm",),
        "u": ("Sq",),
        "x": ("Jd", "SJd"),
        "y": ("SJ", "SJC"),
        "mask": ("SJ", "J"),
    },
}


def _as_array(name: str, values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu().resolve_conj()
        if values.dtype == torch.bfloat16:  # numpy has no such type
            values = values.float()
    if np.ma.is_masked(values):
        raise ValueError(f"{name} is a masked array; pass plain values, and mask= for the points")
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} has rows of unequal length; pad them and give a mask") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, but its dtype is {array.dtype}")
    if array.size == 0:
        raise ValueError(f"{name} is empty: its shape is {array.shape}")
    return array


def as_real(name: str, values: Any) -> Tensor:
    """A contiguous float32 tensor, or a float64 one where float32 would lose digits."""
    array = _as_array(name, values)
    return torch.from_numpy(np.require(array, real_dtype(array.dtype), ["C", "A", "W"]))


def real_dtype(*dtypes: np.dtype) -> np.dtype:
    return np.dtype("f4" if all(np.can_cast(dtype, np.float32) for dtype in dtypes) else "f8")


def as_mask(values: Any) -> Tensor:
    array = _as_array("mask", values)
    mask = array != 0
    if array.dtype != bool and (array != mask).any():
        raise ValueError("mask must be boolean, or hold only 0 and 1")
    return torch.from_numpy(np.require(mask, bool, ["C"]))


def _match(layout: Layout, shapes: Shapes) -> dict[str, int]:
    """The size of each letter, if the arrays are in this layout."""
    sizes = {"1": 1}
    source: dict[str, str] = {}
    for name, shape in shapes.items():
        forms = _FORMS[layout][name]
        if (layout, name) == ("grouped", "u") and shape[:1] == (1,) and "alpha" in shapes:
            forms = ("1Iq",)
        form = next((form for form in forms if len(form) == len(shape)), None)
        if form is None:
            expected = " or ".join(f"({', '.join(form)})" for form in forms)
            raise ValueError(f"{name} has shape {shape}, but the {layout} layout needs {expected}")
        for axis, (letter, size) in enumerate(zip(form, shape, strict=True)):
            source.setdefault(letter, name)
            if sizes.setdefault(letter, size) != size:
                other = source[letter]
                raise ValueError(
                    f"{name} has shape {shape}, read as ({', '.join(form)}), but axis {axis} "
                    f"must be {letter} = {sizes[letter]} to match {other} of shape {shapes[other]}"
                )
    return sizes


def _layout_without_u(shapes: Shapes) -> Layout:
    x, y, mask = shapes["x"], shapes.get("y", ()), shapes.get("mask", ())
    if len(x) == 4 or len(y) == 4 or len(mask) == 3:
        return "grouped"
    if len(x) != 2 or len(y) != 3 or len(mask) == 2 or y[2] != x[0]:
        return "rows"
    if y[1] == x[0]:
        raise ValueError(
            f"y has shape {y}, which without u could be grouped (A, I, J) or rows (S, J, C); "
            "give it all four axes (A, I, J, C)"
        )
    return "grouped"


def find_layout(shapes: Shapes) -> tuple[Layout, tuple[int, ...]]:
    """The layout of arrays with these shapes, and its sample axes: (A, I) or (S,)."""
    shapes = {
        name: (*shape, 1) if name in ("alpha", "x") and len(shape) == 1 else shape
        for name, shape in shapes.items()
    }
    if "u" not in shapes:
        layout = _layout_without_u(shapes)
    elif len(shapes["u"]) in (2, 3):
        layout = "rows" if len(shapes["u"]) == 2 else "grouped"
    else:
        raise ValueError(
            f"u has shape {shapes['u']}, but must be (S, q), (A, I, q) or (1, I, q); "
            "flatten a grid into the last axis"
        )
    sizes = _match(layout, shapes)
    return layout, (sizes["S"],) if layout == "rows" else (sizes["A"], sizes["I"])


def non_finite(values: Tensor) -> Tensor | None:
    """Where the values are NaN or infinite, or None if none is."""
    return None if all(bound.isfinite() for bound in values.aminmax()) else ~values.isfinite()
