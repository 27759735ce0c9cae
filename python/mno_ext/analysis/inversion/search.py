"""The modes of the posterior, by Gauss-Newton steps from several starts at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from mno_ext.analysis.inversion.prior import Prior
from mno_ext.models.response import Response

MAX_STEPS = 60
# Each step tries all of these lengths in one call of the model.
STEP_LENGTHS = (1.0, 0.5, 0.25, 0.1, 0.03, 0.01, 0.001)
# A bound is a quadratic wall, this many times steeper than the posterior at the prior's mean.
STIFFNESS = 100.0
WALL_ROUNDS = 8
CONVERGED = 1e-3  # a fall in the cost, which is a chi-squared
# Another mode counts if it has this share of the best one's mass, and is this far from the others
# in squared posterior deviations.
RIVAL_MASS, RIVAL_DISTANCE = 0.05, 4.0


class Mode(NamedTuple):
    """A local optimum, in the prior's coordinates w."""

    w: Tensor  # (r,)
    covariance: Tensor  # (r, r)
    chi_squared: float  # of the readings
    pull: Tensor  # (r,), the step that the mode would take without the bounds


class Search:
    """Minimises |(response(alpha) - observed) weight|^2 + |w|^2 within the bounds."""

    def __init__(self, response: Response, prior: Prior, observed: Tensor, weight: Tensor) -> None:
        self.response, self.prior, self.observed, self.weight = response, prior, observed, weight
        spread = prior.basis.norm(dim=0)
        steepness = self._quadratic(torch.zeros_like(prior.basis[:, 0])[None])[0][0].trace().sqrt()
        self.stiffness = (STIFFNESS * steepness / spread).where(spread > 1e-6 * spread.max(), 0)

    def alpha(self, w: Tensor) -> Tensor:
        return self.prior.mean + w @ self.prior.basis

    def _excess(self, w: Tensor) -> Tensor:
        alpha = self.alpha(w)
        return (alpha - alpha.clamp(self.prior.low, self.prior.high)) * self.stiffness

    def _residual(self, y: Tensor) -> Tensor:
        return ((y - self.observed) * self.weight).flatten(1)

    def _cost(self, w: Tensor) -> Tensor:
        parts = self._residual(self.response(self.alpha(w))), w, self._excess(w)
        return torch.cat(parts, dim=1).square().sum(1).nan_to_num(torch.inf, torch.inf)

    def _quadratic(self, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Half the Hessian and the gradient of the cost without its walls, and the residuals."""
        y, slopes = self.response.linearized(self.alpha(w), self.prior.basis)
        jacobian, residual = (slopes * self.weight).flatten(2), self._residual(y)
        precision = jacobian @ jacobian.mT + torch.eye(w.shape[1])
        return precision, (jacobian @ residual[..., None])[..., 0] + w, residual

    def _step(self, w: Tensor) -> Tensor:
        """The minimum of the quadratic model with the walls that it runs into."""
        precision, gradient, _ = self._quadratic(w)
        walls, step = self.prior.basis * self.stiffness, torch.zeros_like(w)
        touched = None
        for _ in range(WALL_ROUNDS):
            excess = self._excess(w + step)
            if touched is not None and torch.equal(touched, excess != 0):
                break
            touched = excess != 0
            slope = gradient + (precision @ step[..., None])[..., 0] + excess @ walls.T
            step = step - torch.linalg.solve(precision + walls * touched[:, None] @ walls.T, slope)
        return step

    def drift(self, mode: Mode, offsets: Tensor) -> Tensor:
        """The covariance of the mode's moves under errors that look like `offsets`.

        More experiments do not average this part of the model's error away.
        """
        rank, directions = len(mode.w), torch.cat([self.prior.basis, offsets])
        _, slopes = self.response.linearized(self.alpha(mode.w)[None], directions)
        slopes = (slopes[0] * self.weight).flatten(1)
        moves = slopes[rank:] @ slopes[:rank].T @ mode.covariance
        return moves.T @ moves / len(moves)

    def modes(self, starts: int, seed: int) -> list[Mode]:
        """The best optimum, and then those that rival it."""
        rank = len(self.prior.basis)
        uniform = torch.quasirandom.SobolEngine(rank, scramble=True, seed=seed).draw(starts)
        w = torch.special.ndtri(0.04 + 0.92 * uniform.double())
        w[0] = 0
        cost, moving = self._cost(w), torch.arange(starts)
        if not cost.isfinite().all():
            raise ValueError("the misfit is not finite; are the readings in the model's units?")
        lengths = w.new_tensor([*STEP_LENGTHS, 0])[:, None]
        for _ in range(MAX_STEPS):
            tried = w[moving, None] + lengths * self._step(w[moving])[:, None]
            lowest, best = self._cost(tried.flatten(0, 1)).view(len(moving), -1).min(1)
            fall = cost[moving] - lowest
            w[moving], cost[moving] = tried[torch.arange(len(moving)), best], lowest
            moving = moving[fall > CONVERGED]
            if not len(moving):
                break

        precision, gradient, residual = self._quadratic(w)
        log_mass = -(cost + precision.logdet()) / 2
        kept: list[int] = []
        for index in cost.argsort(stable=True).tolist():
            distances = [(w[index] - w[k]) @ precision[k] @ (w[index] - w[k]) for k in kept]
            heavy = not kept or (log_mass[index] - log_mass[kept[0]]).exp() >= RIVAL_MASS
            if heavy and all(distance > RIVAL_DISTANCE for distance in distances):
                kept.append(index)
        covariance, squares = precision.inverse(), residual.square().sum(1)
        return [
            Mode(w[k], covariance[k], float(squares[k]), -covariance[k] @ gradient[k]) for k in kept
        ]
