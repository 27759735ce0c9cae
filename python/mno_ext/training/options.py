"""The keyword arguments of `fit`, and their checks."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch

from mno_ext.data import Dataset
from mno_ext.data.run_names import BadRuns
from mno_ext.models import (
    MODELS,
    KernelMNO,
    ModalMNO,
    OperatorModel,
    Rollout,
    SpectralMNO,
    Surrogate,
)
from mno_ext.models.exact.conditions import Transform
from mno_ext.models.mean import kernels_in
from mno_ext.training.constraints import Projection
from mno_ext.training.loop import Callback
from mno_ext.training.loss import Loss
from mno_ext.training.output_choice import wanted_kinds
from mno_ext.training.physics import Physics

Declared = str | Transform | Sequence[str | Transform]
# What `fit` takes as a model's name, and the class whose arguments go with it.
NAMES: dict[str, type[Surrogate]] = {
    "auto": MODELS["separable"],
    **MODELS,
    "spectral": SpectralMNO,
    "modal": ModalMNO,
    "kernel": KernelMNO,
}
ROLLOUT_OPTIONS = {"history", "step", "clip", "periodic"}


@dataclass(frozen=True)
class Options:
    """`fit` documents these. `architecture` holds the keywords that it does not know."""

    seconds: float | None
    steps: int | None
    seed: int
    device: str | torch.device | None
    learning_rate: float | None
    bounds: Projection | None
    density: float | None
    physics: Physics | Sequence[Physics] | None
    exact: Declared | None
    coverage: float | None
    checkpoint: str | os.PathLike[str] | None
    forget: bool
    time: str | int | None
    resume: bool
    distributed: bool
    progress: bool
    loss: Loss | None
    callback: Callback | None
    bad_runs: BadRuns
    output_scale: str | Sequence[str]
    architecture: dict[str, Any]

    @property
    def equations(self) -> list[Physics]:
        given = [] if self.physics is None else self.physics
        return list(given) if isinstance(given, Sequence) else [given]

    def narrow(self, model: str | Surrogate) -> str | Surrogate:
        """`model`, or "separable" if that is "auto" and an option is the separable model's."""
        own = (self.bounds, self.density, *self.architecture.values())
        is_separable = (
            model == "auto" and self.time is None and any(each is not None for each in own)
        )
        return "separable" if is_separable else model

    def check(self, data: Dataset, model: str | Surrogate) -> None:
        if not isinstance(data, Dataset):
            raise TypeError(f"data must be a Dataset, as from load_data; got {type(data).__name__}")
        if data.y is None and not self.equations:
            raise ValueError("array y is missing; training needs it, or an equation as `physics`")
        if not 0 <= self.seed < 1 << 63:
            raise ValueError(f"seed must be from 0 to 2**63 - 1, got {self.seed}")
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate must be positive and finite, got {self.learning_rate}")
        if self.density is not None and not 0 < self.density <= 1:
            raise ValueError(f"density must lie in (0, 1], got {self.density}")
        wanted_kinds(self.output_scale, data.channels or 1)
        if self.resume and self.checkpoint is None:
            raise ValueError("resume needs a checkpoint, the file to continue from")
        if not all(isinstance(equation, Physics) for equation in self.equations):
            raise TypeError("physics must be a Physics(residual, data), or a list of them")
        for name, form in (("loss", "(predicted, target)"), ("callback", "(model, record)")):
            if (given := getattr(self, name)) is not None and not callable(given):
                raise TypeError(f"{name} must be a function of {form}, got {given!r}")
        if self.time is not None or isinstance(model, Rollout):
            self._check_rollout(model)
        if not isinstance(model, Surrogate):
            if model not in NAMES:
                raise ValueError(
                    f"model must be one of {', '.join(NAMES)} or a Surrogate, got {model!r}"
                )
            known = {*signature(NAMES[model]).parameters}
            if self.time is not None:
                known = ROLLOUT_OPTIONS | ({"width", "depth"} if model == "auto" else known)
            if unknown := self.architecture.keys() - known:
                raise TypeError(f"neither fit nor the {model} model takes {min(unknown)}")
            is_bounded = self.density is not None or self.bounds is not None
            if is_bounded and model in ("spectral", "modal"):
                raise ValueError(f"density and bounds are not for the {model} model")
        elif self.architecture:
            names = ", ".join(self.architecture)
            raise ValueError(f"{names}: give this to the model's class, not to fit")
        else:
            self._check_trainable(model)

    def _check_rollout(self, model: str | Surrogate) -> None:
        for name in ("physics", "exact", "loss", "density", "bounds"):
            if getattr(self, name) not in (None, [], ()):
                raise ValueError(
                    f"{name} cannot go with time, which learns a step from the outputs"
                )
        if isinstance(model, Surrogate) and not isinstance(model, Rollout):
            raise ValueError(
                "with time, model is a name or a Rollout; for a step of "
                "your own, pass its class as step"
            )
        if model == "modal":
            raise ValueError("the modal model learns whole runs, so it cannot go with time")
        if "amplitude" in self.output_scale:
            raise ValueError("with time, output_scale is linear or log")

    def _check_trainable(self, model: Surrogate) -> None:
        kind = type(model).__name__
        for name in ("density", "bounds"):
            if getattr(self, name) is not None and not isinstance(model, OperatorModel):
                raise ValueError(
                    f"{name} is for the models made of theta, branches and a trunk, and {kind} "
                    "is none of them"
                )
        dtypes = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
        if not dtypes and not kernels_in(model.step if isinstance(model, Rollout) else model):
            raise ValueError(f"this {kind} has no parameters to train")
        if len(dtypes) > 1 or any(dtype.is_complex for dtype in dtypes):
            found = " and ".join(sorted(map(str, dtypes)))
            raise ValueError(f"the parameters of {kind} must be real and of one dtype, got {found}")
