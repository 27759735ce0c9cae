"""Pictures of a run. This module imports matplotlib, so the package does not import it.

Margins are fixed, because matplotlib's layout engines would double the time to draw.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from torch import Tensor

from mno_ext.schema import Schema, is_time
from mno_ext.training import History

BLUE, ORANGE, GREY = "#1f6fb2", "#d9622b", "#6b7280"
WIDTH = 11.0  # inches
_ERROR = "relative L2 error, %"
_MARKERS = 10_000  # more would only hide each other
THINNEST = 20  # a domain that is longer than this for its width would be drawn as a line


def panels(rows: int, columns: int, height: float, top: float = 0.35) -> tuple[Figure, np.ndarray]:
    """A figure and its (rows, columns) axes; `height` of a row and `top` margin in inches."""
    total = rows * height + top
    figure = Figure(figsize=(WIDTH, total))
    margins = {"left": 0.08, "right": 0.95, "bottom": 0.55 / total, "top": 1 - top / total}
    spacing = {"wspace": 0.36, "hspace": 0.95 / (height - 0.85)}
    return figure, figure.subplots(rows, columns, squeeze=False, gridspec_kw=margins | spacing)


def log_scale(axes: Axes, values: np.ndarray) -> None:
    """Make the vertical axis logarithmic, with plain labels, if it has positive values."""
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    values = values[np.isfinite(values) & (values > 0)]
    if len(values) and values.max() > 8 * values.min():
        axes.set_yscale("log")
        steps = (1,) if values.max() > 300 * values.min() else (1, 2, 5)
        axes.yaxis.set_major_locator(LogLocator(subs=steps))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.minorticks_off()


def loss_figure(history: History) -> Figure:
    figure, ((axes,),) = panels(1, 1, 3.0, top=0.15)
    steps = [record.step for record in history.records]
    losses = np.array([[record.train_loss, record.validation_loss] for record in history.records])
    axes.plot(steps, losses[:, 0], ".-", color=GREY, label="training")
    axes.plot(steps, losses[:, 1], ".-", color=BLUE, label="validation")
    best = history.best
    axes.plot(best.step, best.validation_loss, "o", color=ORANGE, label="weights kept")
    measure = "residual" if history.of_residual else "error"
    axes.set(xlabel="step", ylabel=f"standardized squared {measure}")
    log_scale(axes, losses)
    axes.legend(frameon=False, loc="upper right", ncols=3)
    return figure


def horizon_figure(spans: Sequence[Mapping[str, float]]) -> Figure:
    figure, ((axes,),) = panels(1, 1, 3.0)
    errors = 100 * np.array([each["relative_l2"] for each in spans])
    axes.plot([each["until"] for each in spans], errors, ".-", color=BLUE)
    axes.set(xlabel="time since the start", ylabel=_ERROR)
    log_scale(axes, errors)
    return figure


def task_figure(ranks: np.ndarray, errors: np.ndarray, means: np.ndarray) -> Figure:
    """Each sample's error over the rank of its task, and the mean of each task in rank order."""
    figure, ((axes,),) = panels(1, 1, 3.0)
    axes.plot(ranks + 1, errors, ".", color=GREY, alpha=0.4, label="sample")
    size = 7 if len(means) < 60 else 3
    axes.plot(np.arange(len(means)) + 1, means, "D", color=BLUE, ms=size, label="task mean")
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    axes.set(xlabel="tasks, from best to worst", ylabel=_ERROR)
    log_scale(axes, errors)
    axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 0.98), ncols=2)
    return figure


def sample_figure(errors: np.ndarray) -> Figure:
    """The errors in rising order, for data that is all one task."""
    figure, ((axes,),) = panels(1, 1, 3.0, top=0.15)
    axes.plot(np.arange(len(errors)) + 1, np.sort(errors), ".", color=BLUE)
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    axes.set(xlabel="samples, from best to worst", ylabel=_ERROR)
    log_scale(axes, errors)
    return figure


def field_figure(x: Tensor, cases: dict[str, tuple[Tensor, Tensor]], schema: Schema) -> Figure:
    """Truth, prediction and error at the points x (J, d): a row for each titled pair of (J,).

    Curves if one coordinate varies, maps if two do, and otherwise prediction against truth.
    """
    points = x.double().numpy()
    varying = np.flatnonzero(np.ptp(points, axis=0)).tolist()
    points, names = points[:, varying], [literal(schema.titles("x")[axis]) for axis in varying]
    draw: Any = {1: _curves, 2: _maps}.get(len(names), _parity)
    figure, rows = panels(len(cases), 3 if draw is _maps else 2, 3.1)
    if draw is _maps:
        draw = partial(_maps, proportion=_proportion(points, schema, varying))
    for row, (title, (truth, predicted)) in zip(rows, cases.items(), strict=True):
        draw(row, points, truth.double().numpy(), predicted.double().numpy(), names)
        label_row(row[0], title)
    return figure


def label_row(first: Axes, title: str) -> None:
    place = first.get_position(original=True)
    height = (place.y0 + place.y1) / 2
    first.figure.text(0.004, height, literal(title), rotation=90, va="center", weight="bold")


def map_styles(truth: np.ndarray, predicted: np.ndarray) -> dict[str, tuple[np.ndarray, Any]]:
    """The values and the colour scale of each of three maps."""
    error, both = predicted - truth, [truth, predicted]
    shared, largest = {"vmin": np.nanmin(both), "vmax": np.nanmax(both)}, np.nanmax(abs(error))
    return {
        "Truth": (truth, shared),
        "Prediction": (predicted, shared),
        "Prediction - truth": (error, {"vmin": -largest, "vmax": largest, "cmap": "RdBu_r"}),
    }


def literal(text: str) -> str:
    """A user's text, which matplotlib must not read as mathematics."""
    return text.replace("$", r"\$")


def _proportion(points: np.ndarray, schema: Schema, axes: list[int]) -> float | None:
    """The domain's second extent over its first, if the two are lengths in one unit."""
    counts = [each.made_up for each in schema.x for _ in range(each.size)]
    names, units = schema.columns("x"), [schema.units("x")[axis] for axis in axes]
    names, cells = [names[axis] for axis in axes], [counts[axis] for axis in axes]
    if units[0] != units[1] or any(map(is_time, names)) or bool(cells[0]) != bool(cells[1]):
        return None
    width, height = np.ptp(points, axis=0) * [count or 1 for count in cells]
    return height / width


def _curves(
    row: np.ndarray, x: np.ndarray, truth: np.ndarray, predicted: np.ndarray, names: Sequence[str]
) -> None:
    order = x[:, 0].argsort()
    at, marker = x[order, 0], "." if len(x) <= 100 else ""
    row[0].plot(at, truth[order], marker=marker, color=GREY, linewidth=2.5, label="truth")
    row[0].plot(at, predicted[order], "--", marker=marker, color=ORANGE, label="prediction")
    row[0].legend(frameon=False, loc="best" if len(x) < _MARKERS else "upper right")
    row[0].set(title="Truth and prediction", xlabel=names[0])
    row[1].axhline(0, color=GREY, linewidth=0.5)
    row[1].plot(at, (predicted - truth)[order], marker=marker, color=BLUE)
    row[1].set(title="Prediction - truth", xlabel=names[0])


def _maps(
    row: np.ndarray,
    x: np.ndarray,
    truth: np.ndarray,
    predicted: np.ndarray,
    names: Sequence[str],
    proportion: float | None,
) -> None:
    if proportion is None:  # as for (t, x), whose time runs upward
        x, names = x[:, ::-1], names[::-1]
    elif not 1 / THINNEST <= proportion <= THINNEST:
        names, proportion = [f"{names[0]} (not to scale)", names[1]], None
    fields = map_styles(truth, predicted)
    (horizontal, across), (vertical, down) = (np.unique(a, return_inverse=True) for a in x.T)
    is_grid = len(x) >= 16 and len(vertical) * len(horizontal) <= 4 * len(x)  # perhaps with holes
    for axes, (title, (values, style)) in zip(row, fields.items(), strict=True):
        if is_grid:
            image = np.full((len(vertical), len(horizontal)), np.nan)
            image[down, across] = values
            drawn = axes.pcolormesh(horizontal, vertical, image, **style)
        else:
            some = _thinned(len(x))
            size = np.clip(20_000 / len(some), 3, 60)
            drawn = axes.scatter(*x[some].T, size, values[some], linewidths=0, **style)
        axes.figure.colorbar(drawn, ax=axes)
        axes.set(title=title, xlabel=names[0], facecolor="#d8dbe0")
        if proportion is not None:
            axes.set_aspect(proportion * np.ptp(x[:, 0]) / np.ptp(x[:, 1]), anchor="C")
    row[0].set_ylabel(names[1])


def _parity(
    row: np.ndarray, x: np.ndarray, truth: np.ndarray, predicted: np.ndarray, names: Sequence[str]
) -> None:
    some = _thinned(len(x))
    row[0].axline((truth[0], truth[0]), slope=1, color=GREY, linewidth=0.5)
    row[0].plot(truth[some], predicted[some], ".", color=BLUE)
    row[0].set(title="Prediction against truth", xlabel="truth")
    row[1].axhline(0, color=GREY, linewidth=0.5)
    row[1].plot((x[:, 0] if names else truth)[some], (predicted - truth)[some], ".", color=BLUE)
    row[1].set(title="Prediction - truth", xlabel=names[0] if names else "truth")


def _thinned(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)[:_MARKERS]
