"""One self-contained HTML page about a training run."""

import base64
import io
import os
from importlib import resources
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mno_ext._files import atomic_write
from mno_ext.analysis.evaluation import Evaluation, headline, percent
from mno_ext.analysis.prediction import Cautions, predict_chunks
from mno_ext.analysis.report.comparison import Comparison, compare
from mno_ext.data import Dataset
from mno_ext.models import Surrogate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from mno_ext.training import History

PICTURED_CHANNELS, LISTED_TASKS, _LISTED_ALPHA = 4, 5, 6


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

    with atomic_write(path, overwrite=overwrite) as temporary:
        comparison = compare(model, data, history.split)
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
            losses=plots.loss_figure(history),
            tasks=_tasks(data, evaluation) if relative else None,
            cases=_cases(model, data, evaluation),
            pictured_channels=PICTURED_CHANNELS,
        )
        temporary.write_text(page, encoding="utf-8", errors="replace")
    return comparison


def _png(figure: "Figure") -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _methods(comparison: Comparison, history: "History") -> list[dict[str, Any]]:
    rows = [("Model", comparison.model, f"all {len(history.split.train):,} samples")]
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


def _cases(model: Surrogate, data: Dataset, evaluation: Evaluation) -> list[dict[str, Any]]:
    from mno_ext.analysis.report import plots

    ranking = evaluation.errors.argsort(stable=True)  # undefined errors come last
    count = max(1, int((~evaluation.errors.isnan()).sum()))
    channels = range(len(evaluation.channel_rmse))
    shown = sorted(sorted(channels, key=lambda c: -headline(evaluation, c))[:PICTURED_CHANNELS])
    cases = []
    for name, row in (("Typical", ranking[(count - 1) // 2]), ("Worst", ranking[count - 1])):
        sample = evaluation.samples[row]
        ((_, chunk, predicted),) = predict_chunks(model, data, sample[None], Cautions())
        assert chunk.y is not None
        counted = slice(None) if chunk.mask is None else chunk.mask[0]
        truth, predicted = chunk.y.reshape(predicted.shape)[0, counted], predicted[0, counted]
        errors = evaluation.channel_errors[row].tolist()
        titles = [f"channel {c}: {percent(errors[c])}" * (len(channels) > 1) for c in channels]
        fields = {titles[c]: (truth[:, c], predicted[:, c]) for c in shown}
        cases.append(
            {
                "name": name,
                "error": float(evaluation.errors[row]),
                "place": _place(data, int(sample)),
                "alpha": _alpha_text(data, sample),
                "figure": plots.field_figure(chunk.x.flatten(0, -2)[counted], fields),
            }
        )
    return cases


def _place(data: Dataset, sample: int) -> str:
    """The sample as an index into the user's array."""
    index = divmod(sample, data.sample_shape[1]) if len(data.sample_shape) == 2 else (sample,)
    return f"y[{', '.join(map(str, index))}]"


def _alpha_text(data: Dataset, sample: Tensor) -> str:
    alpha = data.take(sample[None]).alpha
    if alpha is None:
        return ""
    shown = ", ".join(f"{value:.4g}" for value in alpha[0, :_LISTED_ALPHA].tolist())
    return f"({shown}{', …' if alpha.shape[1] > _LISTED_ALPHA else ''})"
