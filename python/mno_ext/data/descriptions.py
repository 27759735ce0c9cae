"""A dataset's schema, from what the user gave: names, grids, parts, or nothing at all."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mno_ext.schema import INPUTS, ROLES, Quantity, Schema

DESCRIPTIONS = ("u_shape", "alpha_shape", "u_parts", "alpha_parts")
MAX_GRID_AXES = 8

Sizes = dict[str, tuple[int, ...]]  # by the names in DESCRIPTIONS


def describe(
    schema: Any, given: Mapping[str, Any], columns: Mapping[str, int], points: np.ndarray | None
) -> tuple[Schema, Sizes]:
    """A schema for every array, and the grids and parts that go with it.

    `columns` counts those of each array that is present, and `points` are the shared ones.
    """
    if isinstance(schema, np.ndarray):  # as a data file holds it
        schema = Schema.from_bytes(schema)
    if not isinstance(schema, Schema | None):
        raise TypeError(f"schema must be a mno.Schema, got {type(schema).__name__}")
    schema = schema or Schema()
    sizes = {name: _sizes(name, given[name], columns) for name in given if given[name] is not None}
    for role in ROLES:
        if role not in columns:
            if schema[role] and role != "y":
                raise ValueError(f"the schema describes {role}, but that array is missing")
            schema = schema.having(role, [])
            continue
        shape, parts = sizes.get(f"{role}_shape"), sizes.get(f"{role}_parts")
        _check_totals(role, shape, parts, columns[role])
        quantities = list(schema[role]) or _unnamed(shape, parts, columns[role])
        quantities = _completed(role, quantities, shape, parts, columns[role])
        if sum(quantity.size for quantity in quantities) != columns[role]:
            listed = ", ".join(f"{each} ({each.size})" for each in quantities[:12])
            raise ValueError(f"{role} has {columns[role]} column(s), but its schema has {listed}")
        schema = schema.having(role, quantities)
    if "u_shape" in sizes and points is not None and schema.reading is None:
        schema = schema.having("u", _on_output_grid(schema, sizes["u_shape"], points))
    return schema, sizes_of(schema) | sizes


def sizes_of(schema: Schema) -> Sizes:
    """Each input's parts if it has several, and their grid if all are fields on one."""
    sizes: Sizes = {}
    for role in INPUTS:
        quantities = schema[role]
        if len(quantities) > 1:
            sizes[f"{role}_parts"] = tuple(quantity.size for quantity in quantities)
        grids = {(each.grid, tuple(each.axes)) for each in quantities}
        if len(grids) == 1 and len(quantities[0].grid) > 1:
            sizes[f"{role}_shape"] = quantities[0].grid
    return sizes


def _sizes(label: str, sizes: Any, columns: Mapping[str, int]) -> tuple[int, ...]:
    role, kind = label.split("_")
    if role not in columns:
        raise ValueError(f"{label} is given, but {role} is missing")
    array, most = np.atleast_1d(sizes), MAX_GRID_AXES if kind == "shape" else columns[role]
    is_list = array.ndim == 1 and 0 < len(array) <= most and array.dtype.kind in "iuf"
    if not (is_list and (np.isfinite(array) & (array >= 1) & (array == np.floor(array))).all()):
        raise ValueError(f"{label} must be a list of up to {most} positive integers")
    return tuple(int(size) for size in array)


def _check_totals(
    role: str, shape: tuple[int, ...] | None, parts: tuple[int, ...] | None, columns: int
) -> None:
    """A grid holds the whole input, or each of its parts."""
    if parts and sum(parts) != columns:
        raise ValueError(f"{role}_parts {parts} has {sum(parts)} sensors, but {role} has {columns}")
    if shape and math.prod(shape) != columns and set(parts or ()) != {math.prod(shape)}:
        raise ValueError(
            f"{role}_shape {shape} has {math.prod(shape)} sensors, but {role} has {columns}; for "
            f"several fields on that grid, give {role}_parts too"
        )


def _unnamed(
    shape: tuple[int, ...] | None, parts: tuple[int, ...] | None, columns: int
) -> list[Quantity]:
    if shape and math.prod(shape) == columns and not parts:
        return [Quantity(shape=shape, is_field=True)]
    return [Quantity(shape=size, is_field=bool(shape) or None) for size in parts or (columns,)]


def _completed(
    role: str,
    quantities: list[Quantity],
    shape: tuple[int, ...] | None,
    parts: tuple[int, ...] | None,
    columns: int,
) -> list[Quantity]:
    """Give a quantity that has only a name its part's size, and a flat one its grid."""
    sizes = parts or ((columns,) if len(quantities) == 1 else ())
    if len(sizes) != len(quantities):
        return quantities
    found = []
    for quantity, size in zip(quantities, sizes, strict=True):
        if not quantity.shape and size > 1:
            quantity = replace(quantity, shape=size)
        is_flat = len(quantity.shape) == 1 and not (quantity.sensors or quantity.labels)
        if shape and math.prod(shape) == quantity.size and is_flat:
            quantity = replace(quantity, shape=shape, is_field=True, axes=())
        found.append(quantity)
    return found


def _on_output_grid(schema: Schema, shape: tuple[int, ...], points: np.ndarray) -> list[Quantity]:
    """The quantities of u, at the sensors of the last axes of x if those form its grid."""
    quantities, count, size = list(schema.u), len(shape), math.prod(shape)
    if count > points.shape[1] or len(points) % size:
        return quantities
    grids = points[:, -count:].reshape(-1, *shape, count)
    axes = [np.moveaxis(grids[0, ..., k], k, 0).reshape(shape[k], -1)[:, 0] for k in range(count)]
    is_grid = (grids == np.stack(np.meshgrid(*axes, indexing="ij"), -1)).all()
    if not is_grid or any(len(np.unique(axis)) < len(axis) for axis in axes):
        return quantities
    names, units = schema.columns("x")[-count:], schema.units("x")[-count:]
    sensors = dict(zip(names, axes, strict=True))
    known = {name: unit for name, unit in zip(names, units, strict=True) if unit}
    return [
        replace(each, sensors=sensors, sensor_units=known)
        if each.shape == shape and not (each.sensors or each.moving)
        else each
        for each in quantities
    ]
