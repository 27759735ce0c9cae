"""The keyword arguments of `fit`, and their checks."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from mno_ext.data import Dataset
from mno_ext.models import MODELS, OperatorModel
from mno_ext.models.datasets import check_compatible
from mno_ext.training.constraints import Projection
from mno_ext.training.physics import Physics


@dataclass(frozen=True)
class Options:
    """`fit` documents these. `architecture` holds the keywords that it does not know."""

    seconds: float | None = None
    steps: int | None = None
    seed: int = 0
    device: str | torch.device | None = None
    learning_rate: float | None = None
    bounds: Projection | None = None
    density: float | None = None
    physics: Physics | Sequence[Physics] | None = None
    coverage: float | None = None
    checkpoint: str | os.PathLike[str] | None = None
    resume: bool = False
    distributed: bool = False
    progress: bool = True
    architecture: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> "Options":
        names = keywords.keys() & {each.name for each in fields(cls)} - {"architecture"}
        others = {name: value for name, value in keywords.items() if name not in names}
        return cls(**{name: keywords[name] for name in names}, architecture=others)

    @property
    def equations(self) -> list[Physics]:
        given = [] if self.physics is None else self.physics
        return list(given) if isinstance(given, Sequence) else [given]

    def check(self, data: Dataset, model: str | OperatorModel) -> None:
        if not isinstance(data, Dataset):
            raise TypeError(f"data must be a Dataset, as from load_data; got {type(data).__name__}")
        if data.y is None:
            raise ValueError("array y is missing; training needs it")
        if not 0 <= self.seed < 1 << 63:
            raise ValueError(f"seed must be from 0 to 2**63 - 1, got {self.seed}")
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate must be positive and finite, got {self.learning_rate}")
        if self.density is not None and not 0 < self.density <= 1:
            raise ValueError(f"density must lie in (0, 1], got {self.density}")
        if self.resume and self.checkpoint is None:
            raise ValueError("resume needs a checkpoint, the file to continue from")
        if not all(isinstance(equation, Physics) for equation in self.equations):
            raise TypeError("physics must be a Physics(residual, data), or a list of them")
        if not isinstance(model, OperatorModel):
            if model not in MODELS:
                raise ValueError(
                    f"model must be one of {', '.join(MODELS)} or a model, got {model!r}"
                )
        elif self.architecture:
            names = ", ".join(self.architecture)
            raise ValueError(f"{names}: give this to the model's class, not to fit")
        else:
            check_compatible(model, data)
