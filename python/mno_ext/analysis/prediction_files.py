"""Write predictions a block at a time: as arrays, or as a table with a row for each point."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mno_ext._files import atomic_write
from mno_ext.analysis.bands import has_bands
from mno_ext.analysis.cautions import Cautions
from mno_ext.analysis.prediction import Band, Predictor
from mno_ext.data import Dataset, write_arrays
from mno_ext.data.dataset import CHUNK_VALUES
from mno_ext.data.files import copy_array
from mno_ext.data.formats.spreadsheet import as_text
from mno_ext.models import Surrogate
from mno_ext.schema import INPUTS, Quantity, split_unit

# A longer input is a function rather than parameters, and is not repeated on every row.
MAX_LISTED_COLUMNS = {"alpha": 32, "u": 8, "x": math.inf}

Shapes = dict[str, tuple[int, ...]]


def write_predictions(
    model: Surrogate, data: Dataset, path: str | os.PathLike[str], overwrite: bool = False
) -> tuple[Shapes, Cautions]:
    """Write a .csv, .npz or .h5 file; return the shapes of its columns or arrays, and counts."""
    predictor = Predictor(model, data)
    write = _write_table if Path(path).suffix.lower() == ".csv" else _write_arrays
    shapes = write(predictor, path, overwrite)
    predictor.cautions.warn(model.clip)
    return shapes, predictor.cautions


def _blocks(predictor: Predictor, values: int) -> Iterator[tuple[range, dict[str, np.ndarray]]]:
    """Consecutive samples with about so many values, and their y and its edges as (B, J, C)."""
    data, model = predictor.data, predictor.model
    step = max(1, values // (data.points * (model.channels or 1)))
    for start in range(0, len(data), step):
        block = range(len(data))[start : start + step]
        arrays = predictor.band(block) if has_bands(model) else [predictor.values(block)]
        yield block, {k: v.numpy() for k, v in zip(Band._fields, arrays, strict=False)}


def _write_arrays(predictor: Predictor, path: str | os.PathLike[str], overwrite: bool) -> Shapes:
    data, shape = predictor.data, predictor.shape
    shapes = dict.fromkeys(Band._fields if has_bands(predictor.model) else ("y",), shape)
    with write_arrays(path, overwrite) as writer:
        for name in shapes:
            writer.declare(name, shape, float)
        for block, arrays in _blocks(predictor, CHUNK_VALUES):
            for name, values in arrays.items():
                writer.append(name, values.reshape(len(block), *shape[len(data.sample_shape) :]))
        writer.put("unsupported", predictor.unsupported.view(data.sample_shape).numpy())
        shapes["unsupported"] = data.sample_shape
        for name in ("alpha", "x") if data.alpha is not None else ("x",):
            shapes[name] = copy_array(data, name, writer)
        if data.source_rows is not None:
            writer.put("source_rows", data.source_rows)
            shapes["source_rows"] = data.source_rows.shape
    return shapes


def _write_table(predictor: Predictor, path: str | os.PathLike[str], overwrite: bool) -> Shapes:
    import pandas

    data, rows = predictor.data, 0
    origins = {
        heading: np.repeat(np.array([as_text(n) for n, _ in runs], object), [c for _, c in runs])
        for heading, runs in data.schema.samples.items()
        if sum(count for _, count in runs) == len(data)
    }
    # The rows of a tall table go back into their own order, so they wait until all are predicted.
    is_tall, waiting = data.source_rows is not None, list[Any]()
    with atomic_write(path, overwrite) as temporary, temporary.open("w", encoding="utf-8") as file:
        for block, arrays in _blocks(predictor, CHUNK_VALUES // 16):
            columns, exists = _columns(predictor, block, arrays, origins)
            table = pandas.DataFrame(
                {name: np.broadcast_to(v, exists.shape)[exists] for name, v in columns.items()}
            )
            if is_tall:
                waiting.append(table)
                if block.stop < len(data):
                    continue
                table = pandas.concat(waiting, ignore_index=True)
                files = [pandas.factorize(table["file"])[0]] if "file" in origins else []
                table = table.iloc[np.lexsort([table["row"], *files])]
            table.to_csv(file, header=not rows, index=False, na_rep="NaN", lineterminator="\n")
            rows += len(table)
    return dict.fromkeys(columns, (rows,))


def _columns(
    predictor: Predictor,
    block: range,
    arrays: dict[str, np.ndarray],
    origins: dict[str, np.ndarray],
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The table's columns, which broadcast to (B, J), and which of those points are no padding."""
    data, at = predictor.data, slice(block.start, block.stop)
    named: list[tuple[str, str, np.ndarray]] = []
    sources = {
        role: data if data.schema.is_named(role) else predictor.aligned for role in (*INPUTS, "x")
    }
    if any(each.made_up for each in predictor.aligned.schema.x):  # it knows the points' names
        sources["x"] = predictor.aligned
    taken = {id(each): each.block(block.start, block.stop) for each in sources.values()}
    for role, source in sources.items():
        values = getattr(taken[id(source)], role)
        for quantity, span in source.schema.spans(role):
            is_short = quantity.labels or quantity.size <= MAX_LISTED_COLUMNS[role]
            part = values.numpy()[..., span]
            part = part if role == "x" else part[:, None]
            titles = source.schema.columns(role)[span]
            named += [(role, *each) for each in _cells(quantity, titles, part) if is_short]
    titles = predictor.channel_names
    for edge, values in arrays.items():
        for title, channel in zip(titles, np.moveaxis(values, -1, 0), strict=True):
            plain, suffix = split_unit(title)[0], f"_{edge}" * (edge != "y")
            named.append(("y", title.replace(plain, plain + suffix, 1), channel))

    columns = {"sample": np.array(block)[:, None]}
    x = taken[id(sources["x"])].x.numpy()
    exists = np.broadcast_to(np.isfinite(x).all(-1), (len(block), data.points))
    if data.source_rows is not None:
        columns["row"], exists = data.source_rows[at], data.source_rows[at] >= 0
    own = {title for _, title, _ in named} - {"file"}  # a parameter may also name the samples
    first = [
        ("name", title, names[at, None]) for title, names in origins.items() if title not in own
    ]
    for role, title, values in first + named:
        title = as_text(title)
        while title in columns or title == "unsupported":
            title += f" ({role})"
        columns[title] = values
    columns["unsupported"] = predictor.unsupported[at, None].numpy().astype(np.uint8)
    return columns, exists


def _cells(
    quantity: Quantity, titles: list[str], values: np.ndarray
) -> list[tuple[str, np.ndarray]]:
    """The columns that stand for a quantity, from its values (..., size)."""
    if quantity.labels:
        return [(str(quantity), np.array([*map(as_text, quantity.labels)])[values.argmax(-1)])]
    if quantity.made_up and quantity.entries:
        places = np.nan_to_num(values[..., 0] * quantity.made_up).round().astype(int)
        return [(str(quantity), np.array([*map(as_text, quantity.entries)])[places])]
    if quantity.is_field or quantity.made_up == 1:
        return []
    return list(zip(titles, np.moveaxis(values, -1, 0), strict=True))
