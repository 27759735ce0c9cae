"""The report's chart of Sobol indices. It imports matplotlib, so the package does not import it."""

import math
import time
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mno_ext.analysis.design import sobol
from mno_ext.analysis.design.factors import Space
from mno_ext.analysis.design.runs import Runs
from mno_ext.analysis.report.plots import BLUE, GREY, ORANGE, WIDTH, literal
from mno_ext.models import Surrogate

SECONDS, SAMPLES = 2.0, 2048
_FACTORS, _CHANNELS, _NAME = 12, 4, 28  # shown at most


def influence(model: Surrogate) -> dict[str, Any] | None:
    """The section's `figure`, if there is one, and its `notes`. None if only one input varies."""
    try:
        space = Space.of(Runs.of(model))
        if len(space.factors) == len(space.factors[0].parts) == 1:
            return None
        affordable = min(SAMPLES, SECONDS / _seconds_per_sample(space))
        if affordable < sobol.FEWEST_SAMPLES:
            return {"figure": None, "notes": ["The indices would take too long for this page."]}
        found = sobol.indices(space, 1 << int(math.log2(affordable)))
    except ValueError as error:
        return {"figure": None, "notes": [f"There are no indices: {error}."]}
    varying = np.flatnonzero(found.total.isfinite().all(1))
    if not len(varying):
        return None
    notes = [f"The chart has {_CHANNELS} of the channels."] * (len(varying) > _CHANNELS)
    notes += [f"The chart has the {_FACTORS} largest factors."] * (len(found.factors) > _FACTORS)
    return {"figure": _figure(found, varying[:_CHANNELS]), "notes": notes + found.notes}


def _seconds_per_sample(space: Space) -> float:
    x, count = space.runs.points[: sobol.POINTS], len(space.factors)
    for rows in (1, 16, 256):  # a small call is mostly overhead, but a slow model affords no more
        start = time.perf_counter()
        sobol.outputs(space, np.full((rows, count), 0.5), x)
        if (seconds := time.perf_counter() - start) > SECONDS / 20 and rows > 1:
            break
    return seconds / rows * (count + 2)


def _figure(found: sobol.Sensitivity, channels: np.ndarray) -> Figure:
    shown = found.total[channels].amax(0).argsort(stable=True)[-_FACTORS:].numpy()
    height = 1.2 + 0.36 * len(shown)
    figure = Figure(figsize=(WIDTH, height))
    margins = {"left": 0.21, "right": 0.97, "bottom": 0.8 / height, "top": 1 - 0.35 / height}
    (row,) = figure.subplots(1, len(channels), squeeze=False, sharey=True, gridspec_kw=margins)
    kinds = (
        ("first order: alone", BLUE, 0.2, found.first_order, found.first_order_interval),
        ("total: with its interactions", ORANGE, -0.2, found.total, found.total_interval),
    )
    places = np.arange(len(shown))
    for axes, channel in zip(row, channels, strict=True):
        for label, colour, shift, values, edges in kinds:
            axes.barh(
                places + shift, values[channel, shown].numpy(), 0.38, color=colour, label=label
            )
            axes.hlines(places + shift, *edges[channel, shown].numpy().T, color=GREY, linewidth=1)
        axes.set(title=literal(found.channels[channel]), xlim=(0, 1), xticks=[0, 0.5, 1])
        axes.spines[["top", "right"]].set_visible(False)
    names = [found.factors[at] for at in shown]
    row[0].set_yticks(places, [literal(n[:_NAME] + "…" * (len(n) > _NAME)) for n in names])
    figure.legend(*row[0].get_legend_handles_labels(), frameon=False, loc="lower center", ncols=2)
    return figure
