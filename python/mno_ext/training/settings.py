"""A run's settings, for its history and to tell its checkpoint from another's."""

import zlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mno_ext.data.stream import needs_streaming
from mno_ext.training.checkpoint import describe_data

if TYPE_CHECKING:
    from mno_ext.training.run import Run


def identify(run: "Run", cores: int) -> None:
    settings = describe_run(run)
    for name, value in settings.pop("architecture").items():
        settings[f"the model's {name}" if name in settings else name] = value
    meaning = replace(run.data.schema, reading=None, samples={}).to_bytes()
    described = describe_data(run.data) | {"schema": f"checksum {zlib.crc32(meaning.data):08x}"}
    run.checkpoints.identify(described, settings, cores)


def describe_run(run: "Run") -> dict[str, Any]:
    """All that a resumed run must share with its checkpoint, beside the data."""
    model, options = run.model, run.options
    equations = [
        {
            "residual": _name(each.residual),
            "weight": float(each.weight),
            "data": describe_data(each.data),
        }
        for each in options.equations
    ]
    return {
        "model": type(model).__name__,
        "architecture": run.architecture,
        "dtype": str(model._like().dtype).removeprefix("torch."),
        "frozen": [n for n, p in model.named_parameters() if not p.requires_grad] or None,
        "start": run.origin,
        "seconds": run.budget.seconds,
        "steps": run.budget.steps,
        "seed": int(options.seed),
        "learning_rate": float(run.recipe.learning_rate),
        "weight_decay": run.recipe.weight_decay,
        "betas": run.recipe.betas,
        "bounds": None if options.bounds is None else repr(options.bounds),
        "density": options.density and float(options.density),
        "loss": options.loss and _name(options.loss),
        "output_scale": None if set(run.kinds) == {"auto"} else run.kinds,
        "forget": options.forget or None,
        "physics": equations or None,
        "coverage": options.coverage and float(options.coverage),
        "dropped": run.data.dropped.tolist() or None,
        "streamed": needs_streaming(run.data, run.split.train),
        "processes": run.processes.size,
    }


def _name(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)
