"""One self-contained HTML page about a training run."""

import base64
import io
import os
from bisect import bisect_right
from importlib import resources
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mno_ext._files import atomic_write
from mno_ext.analysis.cautions import Cautions
from mno_ext.analysis.evaluation import Evaluation, headline, percent
from mno_ext.analysis.report.comparison import Comparison, compare, held_out_predictions, scored_on
from mno_ext.data import Dataset, Split
from mno_ext.models import Surrogate
from mno_ext.models.datasets import align
from mno_ext.schema import ROLES, title

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from mno_ext.training import History

PICTURED_CHANNELS, LISTED_TASKS, _LISTED_ALPHA = 4, 5, 6
_CONDITION = "held-out values of a condition, which say nothing of the error elsewhere"


def write_report(
    model: Surrogate,
    data: Dataset,
    history: "History",
    path: str | os.PathLike[str],
    *,
    title: str = "Training report",
    overwrite: bool = False,
) -> Comparison:
    """Write the page for a run of `fit_with_history` on `data`, and return its comparison."""
    import jinja2  # these two load slowly, and only a report needs them

    from mno_ext.analysis.report import plots
    from mno_ext.analysis.report.influence import influence

    if history.of_residual and data.y is None:
        raise ValueError(
            f"this run had no solved runs, and was validated on {history.split.description}; "
            "a report needs errors in y, which `evaluate` gives on some solved runs"
        )
    split, known = history.split, history.out_of_fold
    with atomic_write(path, overwrite=overwrite) as temporary:
        comparison, data = compare(model, data, split), align(model, data)
        evaluation = comparison.model
        relative = evaluation.relative_l2["mean"] is not None
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        environment.filters |= {"percent": percent, "png": _png}
        template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
        page = environment.from_string(template).render(
            title=title,
            data=data,
            history=history,
            comparison=comparison,
            methods=_methods(comparison, history),
            quantities=_quantities(data),
            scored_on=_CONDITION if history.of_residual else scored_on(split),
            held_out=len(split.validation if known is None else known.samples),
            horizon=evaluation.horizon and plots.horizon_figure(evaluation.horizon),
            influence=influence(model),
            losses=plots.loss_figure(history) if history.records[-1].step else None,
            tasks=_tasks(data, evaluation) if relative else None,
            cases=_cases(model, data, split, evaluation) if data.points > 1 else [],
            parity=None if data.points > 1 else _parity(model, data, split, evaluation),
            worst=_place(data, int(evaluation.samples[evaluation.errors.nan_to_num().argmax()])),
            pictured_channels=PICTURED_CHANNELS,
        )
        temporary.write_text(page, encoding="utf-8", errors="replace")
    return comparison


def _png(figure: "Figure") -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _methods(comparison: Comparison, history: "History") -> list[dict[str, Any]]:
    fitted = f"all {len(history.split.train):,} samples"
    rows = [
        ("Model", comparison.model, "other samples; see below" if history.out_of_fold else fitted)
    ]
    rows += [
        (b.name, b.evaluation, f"{b.fitted}; {b.settings}".rstrip("; "))
        for b in reversed(comparison.baselines)
    ]
    channels = [None, *range(len(comparison.model.channel_rmse))]
    best = [winner.name if (winner := comparison.winner(c)) else "Model" for c in channels]
    return [
        evaluation.to_dict() | {"name": name, "fitted": fitted, "best": [name == b for b in best]}
        for name, evaluation, fitted in rows
    ]


def _tasks(data: Dataset, evaluation: Evaluation) -> dict[str, Any]:
    from mno_ext.analysis.report import plots

    defined = ~evaluation.errors.isnan()
    samples, errors = evaluation.samples[defined], evaluation.errors[defined]
    if data.alpha is None:
        return {"figure": plots.sample_figure(100 * errors.numpy()), "worst": []}
    _, task, counts = data.task_ids()[samples].unique(return_inverse=True, return_counts=True)
    means, order = (torch.bincount(task, errors) / counts).sort(stable=True)
    ranks = order.argsort()[task]
    worst = []
    for rank in reversed(range(len(means))[-LISTED_TASKS:]):
        members = ranks == rank
        sample = samples[members][errors[members].argmax()]
        worst.append(
            {
                "alpha": _alpha_text(data, sample),
                "samples": int(members.sum()),
                "mean": float(means[rank]),
                "max": float(errors[members].max()),
                "place": _place(data, int(sample)),
            }
        )
    percentages = 100 * errors.numpy(), 100 * means.numpy()
    figure = plots.task_figure(ranks.numpy(), *percentages)
    return {"figure": figure, "worst": worst}


def _cases(
    model: Surrogate, data: Dataset, split: Split, evaluation: Evaluation
) -> list[dict[str, Any]]:
    from mno_ext.analysis.report import meshes, plots

    ranking = evaluation.errors.argsort(stable=True)  # undefined errors come last
    count = max(1, int((~evaluation.errors.isnan()).sum()))
    channels = range(len(evaluation.channel_rmse))
    shown = sorted(sorted(channels, key=lambda c: -headline(evaluation, c))[:PICTURED_CHANNELS])
    cases = []
    for name, row in (("Typical", ranking[(count - 1) // 2]), ("Worst", ranking[count - 1])):
        sample = evaluation.samples[row]
        ((chunk, predicted),) = held_out_predictions(model, data, split, sample[None], Cautions())
        assert chunk.y is not None
        counted = slice(None) if chunk.mask is None else chunk.mask[0]
        truth, predicted = chunk.y.reshape(predicted.shape)[0, counted], predicted[0, counted]
        errors = evaluation.channel_errors[row].tolist()
        titles = [
            f"{n}: {percent(e)}" for n, e in zip(data.schema.titles("y"), errors, strict=True)
        ]
        fields = {titles[c]: (truth[:, c], predicted[:, c]) for c in shown}
        x, mesh = chunk.x.flatten(0, -2)[counted], data.runs and data.runs.mesh(int(sample))
        figure = meshes.mesh_figure(mesh, x, fields, data.schema) if mesh else None
        cases.append(
            {
                "name": name,
                "error": float(evaluation.errors[row]),
                "place": _place(data, int(sample)),
                "alpha": _alpha_text(data, sample),
                "figure": figure or plots.field_figure(x, fields, data.schema),
            }
        )
    return cases


def _parity(model: Surrogate, data: Dataset, split: Split, evaluation: Evaluation) -> "Figure":
    """Every sample's prediction against its truth, where a sample is one point."""
    from mno_ext.analysis.report import plots

    chunks = list(held_out_predictions(model, data, split, evaluation.samples, Cautions()))
    predicted = torch.cat([values for _, values in chunks])[:, 0]
    truth = torch.cat([chunk.columns("y") for chunk, _ in chunks])
    titles = data.schema.titles("y")[:PICTURED_CHANNELS]
    fields = {name: (truth[:, c], predicted[:, c]) for c, name in enumerate(titles)}
    return plots.field_figure(torch.zeros(len(truth), data.x_dim), fields, data.schema)


def _place(data: Dataset, sample: int) -> str:
    """The sample as an index into the user's array."""
    index = divmod(sample, data.sample_shape[1]) if len(data.sample_shape) == 2 else (sample,)
    names = [
        f"{heading} {runs[bisect_right([*accumulate(count for _, count in runs)], sample)][0]}"
        for heading, runs in data.schema.samples.items()
        if sum(count for _, count in runs) == len(data)
    ]
    return ", ".join([f"y[{', '.join(map(str, index))}]", *names])


def _alpha_text(data: Dataset, sample: Tensor) -> str:
    alpha = data.take(sample[None]).alpha
    if alpha is None:
        return ""
    shown = []
    for quantity, span in data.schema.spans("alpha"):
        values, names = alpha[0, span].tolist(), data.schema.titles("alpha")[span]
        if quantity.labels:
            shown.append(f"{quantity} = {quantity.labels[values.index(max(values))]}")
        else:
            shown += [f"{name} = {value:.4g}" for name, value in zip(names, values, strict=True)]
    return ", ".join(shown[:_LISTED_ALPHA]) + ", …" * (len(shown) > _LISTED_ALPHA)


def _quantities(data: Dataset) -> dict[str, str]:
    """For each named array, its quantities with their units and sizes."""
    return {
        role: ", ".join(
            title(str(each), each.unit) + f" ({' x '.join(map(str, each.grid))})" * (each.size > 1)
            for each in data.schema[role]
        )
        for role in ROLES
        if data.schema.is_named(role) and data.schema[role][0].made_up != 1
    }
