"""Several kernels for the same coefficients, and their average.

Settings are tuned without a fold. Each of its runs is then predicted from all the other runs, which
has a closed form. So no run helps to predict itself, and hardly any data is withheld from it.
"""

import time
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mno_ext.data.subsets import random_part
from mno_ext.models.kernel.covariance import Settings, gram, kernel, warped
from mno_ext.training.kernel.effort import MODE_GROUPS, WARM_EVALUATIONS, Clock, Plan
from mno_ext.training.kernel.features import Group
from mno_ext.training.kernel.prior import BLEND_SPREAD, Prior
from mno_ext.training.kernel.tuning import Solved, tune

# A member's weight goes with its error to the minus this power. Smaller weights are dropped.
POWER, LEAST_WEIGHT = 6, 0.04


class Fold(NamedTuple):
    """Rows of the runs. A scored row is predicted without any row of its block."""

    train: Tensor
    scored: Tensor
    blocks: Tensor  # (n,) integers


class Tuned(NamedTuple):
    factors: Tensor
    settings: Tensor
    modes: slice


class Fitted(NamedTuple):
    """One kernel's part of the coefficients (n, C, modes)."""

    tuned: Tuned
    theta: Tensor
    mean: Tensor  # (C, modes)
    variances: Tensor  # (C,)


class Average(NamedTuple):
    terms: list[Fitted]  # with their weights in them
    errors: Tensor  # (scored, C, 1 + N), of the folds in turn
    variances: Tensor  # (scored, C), that the process expects of those


def _blends(z: Tensor, y: Tensor, prior: Prior, free: Tensor) -> Tensor:
    """Two directions along which the slope of the plain fit varies most, as free numbers."""
    vector = prior.settings(free)
    at = Settings.of(vector, z.shape[1])
    theta, _ = Solved.of(gram(z, z, vector, prior.factors), at.noise).weights(y)
    with torch.enable_grad():
        points = z[:128].clone().requires_grad_()
        (stretch,) = torch.autograd.grad(warped(points, at.bend, at.focus, at.centre).sum(), points)
        outputs = (kernel(points, z, vector, prior.factors) @ theta).sum(0)
        leading = outputs[y.var(0).argsort(descending=True, stable=True)[:6]]
        slopes = [torch.autograd.grad(each, points, retain_graph=True)[0] for each in leading]
    varied = torch.cat([each / stretch - (each / stretch).mean(0) for each in slopes])
    _, sizes, axes = torch.linalg.svd(
        varied[:, prior.blended].nan_to_num(0, 0, 0), full_matrices=False
    )
    rows = axes[:2] * (sizes[:2] / sizes[0].clamp(min=1e-300))[:, None]
    return (rows * 0.7 * at.sharpness.max().exp() / BLEND_SPREAD).clamp(-3, 3)


def _tune_members(
    z: Tensor, coefficients: Tensor, priors: dict[str, Prior], plan: Plan, deadline: float
) -> list[list[Tuned]]:
    y, found = coefficients.flatten(1), {}
    prior, everything = priors["plain"], slice(0, coefficients.shape[2])
    free = found["plain"] = tune(z, y, prior, prior.usual(), plan.evaluations, deadline)
    members = [[Tuned(prior.factors, prior.settings(free), everything)]]
    blends = _blends(z, y, prior, free) if "blended" in plan.members else None
    for name in plan.members[1:]:
        if name == "by mode":
            edges = [0, *(mode for mode in MODE_GROUPS if mode < everything.stop), everything.stop]
            spans = [slice(*ends) for ends in pairwise(edges)]
            spans = [span for span in spans if coefficients[..., span].any()]
            base = "plain" if blends is None else "blended"
            prior, start, evaluations = priors[base], found[base], WARM_EVALUATIONS
        else:
            assert blends is not None
            prior, spans, evaluations = priors[name], [everything], plan.evaluations
            start = prior.usual()
            if name == "blended":
                start[: len(found["plain"])] = found["plain"]
                start[0] = (start[0] - 0.3).clamp(min=-4)  # longer, as the blends add distance
            rows = blends.flatten() if name == "blended" else blends[0]
            start[-len(rows) :] = rows
        members.append([])
        for span in spans:
            part = coefficients[..., span].flatten(1)
            free = found[name] = tune(z, part, prior, start, evaluations, deadline)
            members[-1].append(Tuned(prior.factors, prior.settings(free), span))
    return members


def left_out(precision: Tensor, theta: Tensor, fold: Fold) -> tuple[Tensor, Tensor]:
    """The errors (scored, N) and their variances (scored,), relative to the process's."""
    variances = 1 / precision.diagonal().clamp(min=1e-300)
    errors = theta * variances[:, None]
    wanted = fold.blocks[fold.scored].unique()
    for block in wanted[fold.blocks.bincount()[wanted] > 1]:
        rows = (fold.blocks == block).nonzero()[:, 0]
        inverse = torch.linalg.inv_ex(precision[rows[:, None], rows]).inverse
        errors[rows], variances[rows] = inverse @ theta[rows], inverse.diagonal()
    return errors[fold.scored].nan_to_num(0, 0, 0), variances[fold.scored].abs().nan_to_num(0, 0, 0)


def _solve(z: Tensor, coefficients: Tensor, tuned: Tuned) -> tuple[Fitted, Tensor]:
    """And the precision."""
    y = coefficients[..., tuned.modes]
    solved = Solved.of(gram(z, z, tuned.settings, tuned.factors), tuned.settings[-1])
    theta, mean = solved.weights(y.flatten(1))
    theta, mean = theta.view(y.shape), mean.view(y.shape[1:])
    variances = (theta * (y - mean)).sum((0, 2)).abs() / max(1, len(y) - 1)
    return Fitted(tuned, theta, mean, variances), solved.precision


def _fold_variances(term: Fitted, precision: Tensor, fold: Fold) -> Tensor:
    """Those of a fold's process, made about as overconfident as the final model's.

    That is tuned on every run that gives its variance, but on more runs than a fold. So this is
    halfway between the variance of the runs that were tuned on and that of all.
    """
    rest = torch.ones(len(precision), dtype=torch.bool).index_fill_(0, fold.train, False)
    theta = term.theta[rest]
    errors = torch.linalg.solve_ex(precision[rest][:, rest], theta.flatten(1)).result
    energy = term.variances * (len(rest) - 1) - (theta * errors.view_as(theta)).sum((0, 2))
    tuned = (energy / max(1, len(fold.train) - 1)).nan_to_num(0, 0, 0)
    return (tuned.maximum(term.variances / 100) * term.variances).sqrt()


def average(
    z: Tensor,
    coefficients: Tensor,
    groups: list[Group],
    folds: Sequence[Fold],
    plan: Plan,
    clock: Clock,
) -> Average:
    """For coefficients (n, C, 1 + N). With a single fold, its settings are the final ones."""
    priors = {"plain": Prior.of(groups), "blended": Prior.of(groups, blends=2)}
    priors |= {"product": Prior.of(groups, True, 1)} if "product" in plan.members else {}

    def tuned_on(rows: Tensor) -> list[list[Tuned]]:
        rows = random_part(rows, plan.rows)
        return _tune_members(z[rows], coefficients[rows], priors, plan, clock.next_round())

    final = tuned_on(torch.arange(len(z))) if len(folds) > 1 else None
    errors, variances, fitted = [], [], list[list[Fitted]]()
    for fold in folds:
        errors.append(coefficients[fold.scored].repeat(len(plan.members), 1, 1, 1).zero_())
        variances.append(torch.zeros_like(errors[-1][..., 0]))
        fitted = [[] for _ in plan.members]
        for index, member in enumerate(tuned_on(fold.train)):
            if index and final is None and time.perf_counter() > clock.deadline:
                errors[-1], variances[-1] = errors[-1][:index], variances[-1][:index]
                break
            for tuned in member:
                term, precision = _solve(z, coefficients, tuned)
                error, variance = left_out(precision, term.theta.flatten(1), fold)
                errors[-1][index, ..., tuned.modes] = error.view(-1, *term.mean.shape)
                own = term.variances if final is None else _fold_variances(term, precision, fold)
                variances[-1][index] += variance[:, None] * own
                fitted[index].append(term)
    error, variance = torch.cat(errors, 1), torch.cat(variances, 1)
    sizes = error.flatten(2).norm(dim=2).mean(1).clamp(min=1e-300)
    weights = (sizes.min() / sizes) ** POWER
    weights = weights * (weights > LEAST_WEIGHT * weights.sum())
    weights, terms = weights / weights.sum(), []
    for index in weights.nonzero()[:, 0].tolist():
        kept = (
            fitted[index]
            if final is None
            else [_solve(z, coefficients, t)[0] for t in final[index]]
        )
        terms += [
            Fitted(term.tuned, *(weights[index] * each for each in term[1:])) for term in kept
        ]
    return Average(terms, torch.tensordot(weights, error, 1), torch.tensordot(weights, variance, 1))
