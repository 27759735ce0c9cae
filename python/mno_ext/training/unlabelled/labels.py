"""What the labels are to an equation: solved runs that validate it, or one more condition."""

import warnings

import numpy as np
import torch

from mno_ext.data import Dataset
from mno_ext.data.subsets import random_part
from mno_ext.models import MODELS, Surrogate
from mno_ext.models.datasets import align
from mno_ext.models.mean import kernels_in
from mno_ext.models.support.judging import Judge
from mno_ext.training.auto.job import Job
from mno_ext.training.options import Options
from mno_ext.training.skill import FitWarning
from mno_ext.training.unlabelled.setting import make_sketch
from mno_ext.training.unlabelled.sketch import Sketch
from mno_ext.training.unlabelled.terms import SAMPLES, Term, are_boundary_values, equation_terms

# The share of an equation's samples that may lie outside what the labels support.
OUTSIDE = 0.25


def has_no_solved_runs(job: Job, model: str | Surrogate) -> bool:
    """Whether y is absent or is a condition. It is one if it is the same for every sample, or if it
    lies on the boundary and the equations need it. Anything else, such as a final state, validates.
    """
    options = job.options
    if not options.equations:
        return False
    data = job.data if isinstance(model, str) else align(model, job.data)
    obstacle = _obstacle(model, options)
    if data.y is not None and (saved := job.checkpoints.saved):
        if saved["settings"].get("validation") != "residual":
            return False
    elif data.y is not None and not _is_same_for_all(data):
        if obstacle or not are_boundary_values(data, options.equations):
            return False
        sketch = _sketch(job, model, equation_terms(data, options.equations))
        return job.processes.lead(lambda: sketch is not None and sketch.is_loose())
    if obstacle:
        raise ValueError(obstacle)
    return True


def _is_same_for_all(data: Dataset) -> bool:
    some = data.take(random_part(data.counted_samples(), SAMPLES))
    assert some.y is not None
    y = some.y if some.mask is None else some.columns("y")
    return len(some.y) > 1 and bool((y == y[0]).all())


def _obstacle(model: str | Surrogate, options: Options) -> str | None:
    if options.coverage is not None:
        return (
            "bands need solved runs, since a residual is no error in y; fit without coverage, and "
            "then call calibrate on some solved runs"
        )
    for name in ("loss", "density", "bounds"):
        if getattr(options, name) is not None:
            return f"{name} needs solved runs"
    if {*np.atleast_1d(options.output_scale)} - {"auto", "linear"}:
        return "without solved runs, y is learned on a linear scale"
    if model not in ("auto", *MODELS) if isinstance(model, str) else kernels_in(model):
        return "that model needs solved runs; leave it out, or name 'separable'"
    if not isinstance(model, str) and model.scaling is not None and not options.forget:
        return (
            "a fitted model would lose its old tasks to an equation alone; put them in the data, "
            "and pass forget=True"
        )
    return None


def _sketch(job: Job, model: str | Surrogate, terms: list[Term]) -> Sketch | None:
    """Of the equations alone, if they allow one."""
    domain = terms[0].data
    try:
        return make_sketch(job, model, terms, domain, torch.arange(len(domain)))
    except Exception:  # with labels, a residual may have any shape and may need its own model
        return None


def check_beyond_labels(job: Job, model: Surrogate) -> None:
    """Warn of an equation with many solutions that is applied beyond the solved runs. Validation
    cannot show it, since it has only samples like those."""
    terms = equation_terms(align(model, job.data), job.options.equations)
    domain = terms[0].data
    samples = random_part(torch.arange(len(domain)), SAMPLES)
    rows = [finding.rows for finding in Judge(model)(domain.take(samples))]
    if not rows or (share := float(torch.stack(rows).any(0).double().mean())) <= OUTSIDE:
        return
    if (sketch := _sketch(job, model, terms)) and sketch.is_free():
        warnings.warn(
            f"the residuals have many solutions, and {share:.0%} of their samples lie beyond the "
            "solved runs, where the model may have learned a wrong one; add the initial and "
            "boundary conditions",
            FitWarning,
            stacklevel=5,
        )
