"""A study's folder: the journal that lets it resume, and its table and plot."""

import csv
import json
import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mno_ext._files import atomic_write
from mno_ext.analysis.studies.results import SIZES, Run, Study
from mno_ext.analysis.studies.setting import Setting

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
JOURNAL, TABLE, SUMMARY, PLOT = FILES = ("study.json", "study.csv", "study.md", "study.png")


def open_folder(
    folder: Path, settings: dict[str, Any], repeats: int, *, resume: bool, overwrite: bool
) -> list[Run]:
    """The finished runs to keep. Refuses to replace a study unasked, or to resume another."""
    if resume and (folder / JOURNAL).exists():
        saved, runs = _read_journal(folder / JOURNAL)
        asked = json.loads(json.dumps(settings))
        for name in asked:
            if saved.get(name) != asked[name]:
                raise ValueError(
                    f"cannot resume {folder} with other settings: {name} was {saved.get(name)}, "
                    f"and is now {asked[name]}"
                )
        if (begun := max((run.repeat + 1 for run in runs), default=0)) > repeats:
            raise ValueError(f"cannot resume {folder} with fewer than its {begun} repeats")
        return runs
    for name in FILES:
        if os.path.lexists(folder / name) and not overwrite:
            raise ValueError(
                f"{folder / name} exists; choose another folder, or ask to resume or to overwrite"
            )
    return []


def _read_journal(path: Path) -> tuple[dict[str, Any], list[Run]]:
    try:
        journal = json.loads(path.read_text(encoding="utf-8"))
        if journal["format_version"] != FORMAT_VERSION:
            raise ValueError(f"its format is {journal['format_version']!r}, not {FORMAT_VERSION}")
        runs = [Run(**run | {"setting": Setting(**run["setting"])}) for run in journal["runs"]]
        for run in runs:
            if not (0 <= run.error < math.inf and run.samples > 0 and run.repeat >= 0):
                raise ValueError("a run has an impossible result")
        if len({(run.setting, run.repeat) for run in runs}) < len(runs):
            raise ValueError("it holds a run twice")
        return dict(journal["settings"]), runs
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a study that can be resumed: {error}") from None


def write_journal(folder: Path, settings: dict[str, Any], runs: list[Run]) -> None:
    """Record the runs so far, and remove the results of fewer or other runs."""
    journal = {"format_version": FORMAT_VERSION, "settings": settings}
    with atomic_write(folder / JOURNAL, overwrite=True) as temporary:
        text = json.dumps(journal | {"runs": list(map(asdict, runs))}, indent=1)
        temporary.write_text(text + "\n", encoding="utf-8")
    for name in (TABLE, SUMMARY, PLOT):
        (folder / name).unlink(missing_ok=True)


def write_results(folder: Path, study: Study) -> None:
    rows = study.rows()
    with (
        atomic_write(folder / TABLE, overwrite=True) as temporary,
        temporary.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    with atomic_write(folder / SUMMARY, overwrite=True) as temporary:
        temporary.write_text(f"{study}\n\n![The sweeps]({PLOT})\n", encoding="utf-8")
    with atomic_write(folder / PLOT, overwrite=True) as temporary:
        _figure(study).savefig(temporary, format="png", dpi=110)


def _figure(study: Study) -> "Figure":
    from mno_ext.analysis.report import plots  # loads matplotlib

    figure, (row,) = plots.panels(1, len(study.sweep), 4.0)
    everything = np.array([[entry["low"], entry["high"]] for entry in study.rows()])
    for axes, (variable, values) in zip(row, study.sweep.items(), strict=True):
        settings = [study.base.having(variable, value) for value in values]
        mean, low, high = np.array([study.estimate(setting) for setting in settings]).T
        bars = [mean - low, high - mean]
        axes.errorbar(values, mean, bars, fmt="o-", capsize=4, color=plots.BLUE, label="mean, 95%")
        repeats = [study.errors(setting) for setting in settings]
        axes.plot(values, repeats, ".", color=plots.GREY, alpha=0.5)[0].set_label("one repeat")
        if variable == "n_alpha" and (theory := study.theory()):
            label = "Theorem 3.4, constant matched"
            axes.plot(list(theory), list(theory.values()), "--", color=plots.ORANGE, label=label)
        if variable in SIZES:
            axes.set_xscale("log")
            axes.set_xticks(values, map(str, values))
        axes.set_xlabel(variable)
        if axes is not row[0]:
            axes.sharey(row[0])
        plots.log_scale(axes, everything)
        axes.minorticks_off()
    row[0].set_ylabel("expected squared error (Def. 2.7)")
    labelled = row[list(study.sweep).index("n_alpha")] if study.theory() else row[0]
    figure.legend(*labelled.get_legend_handles_labels(), frameon=False, ncols=3, loc="upper center")
    return figure
