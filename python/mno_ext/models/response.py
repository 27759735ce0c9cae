"""A model as a function of alpha alone, for fixed inputs and points."""

import copy

import torch
from torch import Tensor

from ..ops import backend
from . import pipeline
from .scaling import Affine, Scaling
from .surrogate import Surrogate

# Of a finite difference, in prior standard deviations. In float64 it leaves six good digits.
STEP = 1e-6
ROUGH_STEP = 1e-2  # for float32, where it leaves two or three


def frozen(model: Surrogate, dtype: torch.dtype = torch.float64) -> Surrogate:
    """A copy on the CPU, in evaluation mode and with a scaling, for `Response`."""
    model = copy.deepcopy(model).cpu().to(dtype).eval().requires_grad_(False)
    if model.scaling is None:
        unit = Affine(0, 1, 0, 0)
        model.scaling = Scaling(alpha=unit, u=unit, x=unit, y=unit)
    return model


class Response:
    """Calls `model.response` in physical units, and finds its slopes.

    Args:
        model: from `frozen`.
        u, x, mask: I experiments in physical units, as (I, q), (J, d) or (I, J, d), and (I, J).
        device: where the model is called. Arguments and results are on the CPU.
    """

    def __init__(
        self,
        model: Surrogate,
        u: Tensor | None,
        x: Tensor,
        mask: Tensor,
        device: torch.device | None = None,
    ) -> None:
        assert model.scaling is not None
        scaling, self.clip, self.count = model.scaling, model.clip, len(mask)
        _, x, _ = pipeline.group_points(x, mask, [self.count], scaling.x)
        self.x, self.y = scaling.x.standardize(x), scaling.y  # x is (1 or I, J, d)
        self.scaling, self.u = scaling, pipeline.standardize(scaling.u, u)
        self.device = device = device or x.device
        placed = model if device == x.device else copy.deepcopy(model).to(device)
        self.outputs = placed.response(
            None if self.u is None else self.u.to(device), self.x.to(device)
        )
        self.is_wide = model._like().dtype == torch.float64
        self.step = STEP if self.is_wide else ROUGH_STEP
        if model.physical_units and (affine := scaling.alpha) is not None:
            # A step must survive being added to alpha's offset.
            rounding = torch.finfo(torch.float64).eps * (affine.shift / affine.scale).abs().max()
            self.step = max(self.step, float(rounding.sqrt()))

    def __call__(self, alpha: Tensor) -> Tensor:
        """Physical outputs (S, I, J, C) for standardized tasks (S, m)."""
        with backend("reference" if self.is_wide else "auto"):  # the kernels are float32
            y = self.y.restore(self.outputs(alpha.to(self.device)).cpu(), self.amplitude(alpha))
        y = y.expand(-1, self.count, -1, -1)
        return y if self.clip is None else y.clamp(-self.clip, self.clip)

    def amplitude(self, alpha: Tensor) -> Tensor | None:
        return self.scaling.amplitude(alpha[:, None], self.u, standardized=True)

    def unit(self, alpha: Tensor, y: Tensor) -> Tensor:
        """The physical size of a standardized unit, at the outputs (I, J, C) of one task (m,)."""
        return self.y.unit(y[None], self.amplitude(alpha[None]))[0]

    def linearized(self, alpha: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and their slopes (S, r, I, J, C) along `directions` (r, m)."""
        steps = torch.cat([torch.zeros_like(directions[:1]), self.step * directions])
        y = self((alpha[:, None] + steps).flatten(0, 1)).unflatten(0, (len(alpha), -1))
        return y[:, 0], (y[:, 1:] - y[:, :1]) / self.step
