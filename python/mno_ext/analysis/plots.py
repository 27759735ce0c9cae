"""Pictures of predictions. This module imports matplotlib, so the package does not import it."""

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor


def field_figure(
    x: Tensor, cases: dict[str, tuple[Tensor, Tensor]], axis_names: tuple[str, str]
) -> Figure:
    """Truth, prediction and error, with one row for each titled (truth, prediction) pair.

    `x` is (J, 2), a full grid in any order, and the fields are (J,).
    """
    vertical, horizontal = (np.unique(axis) for axis in x.numpy().T)
    order = np.lexsort(x.numpy().T[::-1])
    figure = Figure(figsize=(12, 3.4 * len(cases)), layout="constrained")
    rows = figure.subfigures(len(cases), squeeze=False)[:, 0]
    for row, (title, pair) in zip(rows, cases.items(), strict=True):
        truth, predicted = (field.numpy()[order].reshape(len(vertical), -1) for field in pair)
        error = predicted - truth
        shared = {"vmin": truth.min(), "vmax": truth.max(), "cmap": "viridis"}
        signed = {"vmin": -abs(error).max(), "vmax": abs(error).max(), "cmap": "RdBu_r"}
        panels = {
            "Truth": (truth, shared),
            "Prediction": (predicted, shared),
            "Prediction - truth": (error, signed),
        }
        row.suptitle(title, fontweight="bold")
        for axes, (name, (field, style)) in zip(row.subplots(1, 3), panels.items(), strict=True):
            row.colorbar(axes.pcolormesh(horizontal, vertical, field, **style), ax=axes)
            axes.set(title=name, ylabel=axis_names[0], xlabel=axis_names[1])
    return figure
