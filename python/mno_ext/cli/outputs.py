"""Check where results will go before the work starts, and lay out tables."""

import tempfile
from pathlib import Path
from typing import Any

from mno_ext.analysis import Evaluation
from mno_ext.analysis.cautions import Cautions
from mno_ext.analysis.evaluation import percent
from mno_ext.schema import title

MODEL_FILE = "model.safetensors"
HISTORY_FILE = "history.json"
REPORT_FILE = "report.html"
CHECKPOINT_FILE = "checkpoint.safetensors"
RUN_FILES = (MODEL_FILE, HISTORY_FILE, REPORT_FILE)


def prepare_outputs(*paths: Path, overwrite: bool) -> None:
    """Make sure that these files can be written, so that no finished work is lost."""
    for path in paths:
        if path.is_dir():
            raise ValueError(f"{path} is a folder, but a file is to be written there")
        if (path.exists() or path.is_symlink()) and not overwrite:
            raise ValueError(f"{path} exists; choose another --out, or pass --overwrite")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            reason = "it is a file" if path.parent.is_file() else error.strerror
            raise ValueError(f"cannot write into {path.parent}: {reason}") from None


def error_table(evaluation: Evaluation) -> str:
    report = evaluation.to_dict()
    trained = report["trained"]
    counted = f"{report['samples'] - trained['samples']} other" if trained else report["samples"]
    sections: dict[str, Any] = {f"{counted} samples": report}
    if len(report["channels"]) > 1 or (evaluation.schema and evaluation.schema.is_named("y")):
        channels = {printable(title(c["name"], c["unit"])): c for c in report["channels"]}
        is_one = len(channels) == 1
        sections = (
            {f"{next(iter(sections))} of {next(iter(channels))}": report}
            if is_one
            else sections | channels
        )
    if trained:
        sections[f"{trained['samples']} trained on"] = trained
    rows = [["Relative L2 error", *report["relative_l2"], "RMSE", "/variation"]]
    notes = _training_notes(evaluation) + support_notes(evaluation.cautions)
    for name, part in sections.items():
        rows.append([name, *map(percent, part["relative_l2"].values()), f"{part['rmse']:.3g}"])
        rows[-1].append(
            "constant" if part["of_variation"] is None else percent(part["of_variation"])
        )
        if part["zero_targets"]:
            notes.append(
                f"{name}: y is all zero in {part['zero_targets']}; only RMSE counts those."
            )
    worst = ", of the worst channel in the first row" * (len(sections) > 1)
    notes.append(f"/variation is the RMSE over the standard deviation of y{worst}.")
    if spans := report["horizon"]:
        shown = [
            f"{percent(each['relative_l2'])} until {each['until']:.4g}"
            for each in spans[::-2][::-1]
        ]
        notes.append(f"By time since the start, the worst channel has {', '.join(shown)}.")
    if bands := report["bands"]:
        nominal, covered = percent(bands["coverage"]), percent(bands["covered"])
        where = " in the supported samples" if report["unsupported"] else ""
        notes.append(f"The {nominal} bands cover {covered} of the points{where}.")
    width = 1 + max(len(name) for name, *_ in rows)
    lines = [f"{name:<{width}}" + "".join(f"{c:>11}" for c in cells) for name, *cells in rows]
    return "\n".join(_worst_channel(report["channels"]) + lines + notes)


def _worst_channel(channels: list[dict[str, Any]]) -> list[str]:
    """This comes first, since an error over all channels follows the one with the largest y."""
    varying = [each for each in channels if each["of_variation"] is not None]
    if len(channels) < 2 or not varying:
        return []
    worst = max(varying, key=lambda each: each["of_variation"])
    return [
        f"The worst channel is {printable(title(worst['name'], worst['unit']))}: its RMSE is "
        f"{percent(worst['of_variation'])} of its variation.",
        "The first row pools the channels, so its relative errors follow the largest one.",
    ]


def _training_notes(evaluation: Evaluation) -> list[str]:
    total, notes = len(evaluation.samples), []
    count = 0 if evaluation.trained_on is None else int(evaluation.trained_on.sum())
    if count == total:
        notes.append(
            f"The model was trained on all {total} of these samples, so these figures say nothing "
            "about new ones. Evaluate it on other data."
        )
    elif count:
        notes.append(f"The model was trained on {count} of {total} samples; they are scored apart.")
    if evaluation.trained_tasks:
        notes.append(
            f"{evaluation.trained_tasks} {'other ' * bool(count)}samples are of tasks that the "
            "model was trained on; the error on new tasks may be larger."
        )
    if evaluation.may_miss and count < total:
        notes.append(
            "The model remembers only a part of its training samples, so it may miss some."
        )
    return notes


def support_notes(cautions: Cautions) -> list[str]:
    if not cautions.unsupported:
        return []
    count = f"{cautions.unsupported} of {cautions.samples} samples are unsupported"
    reasons = [f"  {printable(reason)}" for reason in cautions.reasons()]
    return [f"{count}: the model has seen nothing like them, and no band covers them.", *reasons]


def printable(text: str) -> str:
    """A name from a file may hold control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
