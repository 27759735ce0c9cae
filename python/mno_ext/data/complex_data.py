"""A dataset's complex arrays become real ones with twice the columns."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from mno_ext.data.formats.arrays import Array, in_memory
from mno_ext.data.formats.complex_values import PARTS, part_title, side_by_side
from mno_ext.data.layouts import find_layout
from mno_ext.schema import INPUTS, Quantity, Schema


def real_arrays(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """What replaces each of alpha, u and y that is complex."""
    found = {}
    for name in (*INPUTS, "y"):
        values = arrays[name]
        if isinstance(values, Tensor) and values.is_complex():
            values = values.detach().cpu().resolve_conj().numpy()
        if isinstance(values, np.ndarray | Array) and values.dtype.kind == "c" and values.size:
            if np.ma.is_masked(values):
                continue  # refused like any masked array
            shapes = {key: tuple(np.shape(v)) for key, v in arrays.items() if v is not None}
            axes = len(find_layout(shapes)[1]) + 1 if name == "y" else 1
            array = values if isinstance(values, Array) else in_memory(values)
            real = side_by_side(array, new_axis=len(array.shape) == axes)
            found[name] = real if array is values else real.read()
    return found


def with_both_parts(schema: Schema, roles: Collection[str]) -> Schema:
    """Each quantity of these roles twice: first all the real parts, then the imaginary ones."""
    for role in roles:
        quantities = schema[role]
        if role == "y" and not schema.is_named(role):
            quantities = (Quantity(role, shape=size if (size := schema.size(role)) > 1 else ()),)
        parts = [
            replace(
                each,
                name=each.name and part_title(each.name, part),
                entries=[part_title(entry, part) for entry in each.entries],
            )
            for part in PARTS
            for each in quantities
        ]
        schema = schema.having(role, parts)
    return schema
