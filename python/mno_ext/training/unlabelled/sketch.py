"""Rough solutions of a user's equation for a few samples, as polynomials.

They give what labels would: the size of y, and the size of a residual that goes with it. They also
show whether the equation has one solution, and whether that is linear in u.
"""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mno_ext.data import Samples
from mno_ext.models import Surrogate
from mno_ext.training.skill import FitWarning
from mno_ext.training.unlabelled.polynomials import Polynomials
from mno_ext.training.unlabelled.terms import Term

ITERATIONS, SHORTENINGS = 12, 10
# A typical change of y has a part of degree k that falls with this power of 1 + k.
SMOOTHNESS = 3.0
# The least response of the residuals to any change of y, relative to that to a typical one: below
# the first y is free, and below the second it is if a higher degree lowers that by the third.
FREE, LOOSE, FALLING = 1e-4, 3e-2, 0.4
LINEAR_MISFIT = 1e-3
# Relative to how a residual moves without the exact conditions: they decide one that moves less
# than the first, and contradict it if it is then above the second.
DECIDED, CONTRADICTED = 1e-6, 0.1


class Sketch:
    """Solves `terms` on their `batches` by Gauss-Newton. The first term has the domain's points."""

    def __init__(
        self, raw: Polynomials, model: Surrogate, terms: Sequence[Term], batches: Sequence[Samples]
    ) -> None:
        """`model` is `raw` inside any exact conditions. All that a sketch holds is on the CPU."""
        self.raw, self.model, self.terms, self.batches = raw, model, terms, batches
        self.degrees = raw.orders.sum(1)
        count = next(len(each) for each in batches[0][:2] if each is not None)
        shape = count, len(self.degrees), raw.channels or 1
        for level in (0.0, 1.0):  # an equation may divide by y
            self.found = self._constant(torch.full(shape[2:], level).double(), count)
            if finite := self._sizes(self.residuals(self.found)).isfinite().all():
                break
        if not finite:
            raise ValueError("a residual is not finite, neither for y = 0 nor for y = 1")
        for iteration in range(ITERATIONS):
            if self._improve() and iteration:
                break
        self._weigh()

    def _constant(self, levels: Tensor, count: int) -> Tensor:
        return ((self.degrees == 0)[:, None] * levels).repeat(count, 1, 1)

    def residuals(
        self,
        coefficients: Tensor,
        batches: Sequence[Samples] | None = None,
        model: Surrogate | None = None,
    ) -> list[Tensor]:
        self.raw.coefficients, model = coefficients, self.model if model is None else model
        pairs = zip(self.terms, batches or self.batches, strict=True)
        return [r.double().cpu() for term, batch in pairs for r in term.residuals(model, batch)]

    def outputs(self, x: Tensor | None = None, raw: bool = False) -> Tensor:
        """(B, J, C): the solutions, or what they are before the conditions."""
        self.raw.coefficients, (alpha, u, own, _, _) = self.found, self.batches[0]
        x = own.double() if x is None else x.to(own.device, torch.float64)
        return torch.atleast_3d((self.raw if raw else self.model)(alpha, u, x)).cpu()

    def factors(self, batches: Sequence[Samples]) -> list[float]:
        """For each residual. On these batches, a y that is the same everywhere then has a loss of
        1, as the mean has with labels."""
        level = self._constant(self.outputs(raw=True).mean((0, 1)), 1)
        loss = (self._sizes(self.residuals(level, batches)).mean(1) / self.units**2).sum()
        return (1 / (self.units * loss.sqrt().nan_to_num(1, 1).clamp(min=1e-3))).tolist()

    @staticmethod
    def _sizes(residuals: Sequence[Tensor]) -> Tensor:
        """(blocks, B): the mean squares."""
        return torch.stack([each.detach().square().mean(1) for each in residuals])

    def _linearize(self) -> list[Tensor]:
        """Find the slopes (B, values, K, C) of the outputs and each residual, which it returns."""
        held, self.found = self.found, self.found.clone().requires_grad_()
        blocks = [self.outputs().flatten(1), *self.residuals(self.found)]
        if not all(each.requires_grad for each in blocks):
            raise ValueError("a residual must be a tensor computed from the model, not detached")
        # A gradient is linear in its seeds, so its own gradient is a column of the Jacobian.
        seeds = [torch.zeros_like(each, requires_grad=True) for each in blocks]
        (pulled,) = torch.autograd.grad(blocks, self.found, seeds, create_graph=True)
        columns = [
            torch.autograd.grad(each, seeds, retain_graph=True, materialize_grads=True)
            for each in pulled.sum(0).flatten()
        ]
        self.output_slopes, *self.slopes = (
            torch.stack(each, 2).nan_to_num(0, 0, 0).unflatten(2, held.shape[1:])
            for each in zip(*columns, strict=True)
        )
        self.found = held
        return [each.detach() for each in blocks[1:]]

    def _weigh(self) -> None:
        """Set each residual's unit: how much it moves with a typical change of y."""
        y = self.outputs()
        self.spread = y.std((0, 1)).maximum(1e-6 * y.abs().amax((0, 1)))
        self.spread = self.spread.where(self.spread > 0, 1)
        typical = (1.0 + self.degrees[:, None]) ** -SMOOTHNESS
        moves = (self.output_slopes * typical).square().sum(2).mean((0, 1)) * y.shape[2]
        self.typical = typical * self.spread / moves.sqrt().clamp(min=1e-300)
        units = torch.stack(
            [(s * self.typical).square().sum((2, 3)).mean().sqrt() for s in self.slopes]
        )
        self.unheld = units if self.model is self.raw else self._units_without_conditions()
        self.units = units.where(units > DECIDED * self.unheld, math.inf)

    def _units_without_conditions(self) -> Tensor:
        change = self.typical * torch.from_numpy(
            np.random.default_rng(0).normal(size=self.found.shape)
        )
        before, after = (self.residuals(self.found + c, model=self.raw) for c in (0, change))
        moves = [new - old for new, old in zip(after, before, strict=True)]
        return self._sizes(moves).mean(1).sqrt().nan_to_num(0, 0)

    def _stacked(self, blocks: Sequence[Tensor]) -> Tensor:
        pairs = zip(blocks, self.units, strict=True)
        return torch.cat([each / (unit * each.shape[1] ** 0.5) for each, unit in pairs], 1)

    def _step(self, residuals: Sequence[Tensor]) -> Tensor:
        """The change of the coefficients that removes most of these residuals, to first order."""
        matrix, wanted = self._stacked(self.slopes).flatten(2), -self._stacked(residuals)
        gram = matrix.mT @ matrix
        sizes = gram.diagonal(dim1=1, dim2=2).sqrt()
        least = 1e-3 / self.typical.amax(0).expand_as(self.typical).flatten()
        sizes = sizes.maximum(least)[..., None]
        gram = gram / sizes / sizes.mT + 1e-10 * torch.eye(gram.shape[1])
        step = torch.linalg.solve(gram, matrix.mT @ wanted[..., None] / sizes) / sizes
        return step.view_as(self.found)

    def error_of(self, model: Surrogate) -> float:
        """An estimate of a trained model's error, relative to the variation of its worst channel:
        the change of y that would remove its residuals."""
        step = self._step([each.detach() for each in self.residuals(self.found, model=model)])
        change = torch.einsum("bvkc,bkc->bv", self.output_slopes, step)
        return (
            float((change.reshape(-1, len(self.spread)) / self.spread).square().mean(0).max())
            ** 0.5
        )

    def _improve(self) -> bool:
        """One step for each sample. It returns whether that gained little."""
        residuals = self._linearize()
        self._weigh()
        start, step = self.found, self._step(residuals)
        best = before = self._stacked(residuals).square().sum(1)
        for _ in range(SHORTENINGS):
            misfit = self._stacked(self.residuals(start + step)).detach().square().sum(1)
            gains = misfit < best
            self.found = torch.where(gains[:, None, None], start + step, self.found)
            best, step = misfit.where(gains, best), step / 4
            if (best <= 1.0001 * before).all() and (misfit <= 1.1 * before + 1e-8).all():
                break
        self.misfit = float(best.median().sqrt())
        return bool(best.sum() > 0.8 * before.sum() or before.mean() < 1e-6)

    def _least_response(self, degree: int) -> float:
        """Of the residuals to any change of y up to this degree, in the median of the samples."""
        kept, scale = self.degrees <= degree, self.typical.amax(0)
        outputs = (
            self.output_slopes[:8]
            / self.spread.repeat(self.output_slopes.shape[1] // len(scale))[:, None, None]
        )
        outputs = (outputs[:, :, kept] * scale).flatten(2) / (outputs.shape[1] / len(scale)) ** 0.5
        slopes = (self._stacked([each[:8] for each in self.slopes])[:, :, kept] * scale).flatten(2)
        least = []
        for output, slope in zip(outputs, slopes, strict=True):
            _, sizes, axes = torch.linalg.svd(output, full_matrices=False)
            seen = sizes > 1e-3 * sizes[0]
            responses = torch.linalg.svdvals(slope @ (axes[seen].T / sizes[seen]))
            least.append(float(responses[-1]) if len(responses) == seen.sum() else 0.0)
        return float(np.median(least))

    def is_free(self) -> bool:
        """Whether y can change while the residuals do not."""
        return self._least_response(self.raw.degree) < FREE

    def is_loose(self) -> bool:
        """Whether the residuals hardly notice some change of y, or not at all."""
        coarser = self._least_response(max(1, self.raw.degree // 2))
        return self._least_response(self.raw.degree) < max(FREE, min(LOOSE, FALLING * coarser))

    def check(self, has_labels: bool) -> None:
        """Refuse residuals that have many solutions, only y = 0, or contradict exact conditions.
        With labels, which may be all that the user wants predicted, the first is only a warning."""
        sizes = self._sizes(self.residuals(self.found)).mean(1).sqrt()
        if (self.units.isinf() & (sizes > CONTRADICTED * self.unheld) & (self.unheld > 0)).any():
            raise ValueError(
                "a residual contradicts the exact conditions: they alone decide it, and it is not "
                "zero. Give each condition once"
            )
        advice = "add the missing initial or boundary condition, as a residual or with `exact`"
        if not has_labels and self.is_free():
            raise ValueError(
                f"the residuals have many solutions, and no solved run picks one; {advice}"
            )
        if not self.outputs().any():
            raise ValueError(
                "y = 0 meets all the residuals; add the source, or the initial or boundary values"
            )
        if self.is_loose():
            warnings.warn(
                "the residuals hardly fix y, so a small residual may go with a large error; check "
                f"the model on a solved run, or {advice}",
                FitWarning,
                stacklevel=6,
            )

    def is_affine(self) -> bool:
        """Whether the residuals are affine in u and y together, so that y is affine in u."""
        if self.batches[0].u is None or any(
            b.y is not None and (b.y != b.y[:1]).any() for b in self.batches
        ):
            return False

        def mixed(share: float) -> Tensor:
            batches = [
                b._replace(u=b.u.lerp(b.u.roll(1, 0), share))
                for b in self.batches
                if b.u is not None
            ]
            coefficients = self.found.lerp(self.found.roll(1, 0), share)
            return self._stacked(self.residuals(coefficients, batches)).detach()

        bend = mixed(0.0) + mixed(1.0) - 2 * mixed(0.5)
        return bool(bend.square().sum(1).mean().sqrt() < LINEAR_MISFIT)
