"""A warning for an equation with many solutions that is applied beyond the solved runs."""

import warnings

import torch

from mno_ext.data.subsets import random_part
from mno_ext.models import Surrogate
from mno_ext.models.datasets import align
from mno_ext.models.support.judging import Judge
from mno_ext.training.auto.job import Job
from mno_ext.training.skill import FitWarning
from mno_ext.training.unlabelled.setting import make_sketch
from mno_ext.training.unlabelled.sketch import FREE
from mno_ext.training.unlabelled.terms import SAMPLES, equation_terms

# The share of an equation's samples that may lie outside what the labels support.
OUTSIDE = 0.25


def check_beyond_labels(job: Job, model: Surrogate) -> None:
    """Validation cannot show it, since it has only samples like the solved runs."""
    terms = equation_terms(align(model, job.data), job.options.equations)
    domain = terms[0].data
    samples = random_part(torch.arange(len(domain)), SAMPLES)
    rows = [finding.rows for finding in Judge(model)(domain.take(samples))]
    if not rows or (share := float(torch.stack(rows).any(0).double().mean())) <= OUTSIDE:
        return
    try:
        sketch = make_sketch(job, model, terms, domain, samples)
        least = sketch.least_response(sketch.raw.degree)
    except Exception:  # with labels, a residual may have any shape and may need its own model
        return
    if least < FREE:
        warnings.warn(
            f"the residuals have many solutions, and {share:.0%} of their samples lie beyond the "
            "solved runs, where the model may have learned a wrong one; add the initial and "
            "boundary conditions",
            FitWarning,
            stacklevel=4,
        )
