"""Multiple Neural Operators: learn a whole family of operators G[alpha][u](x)."""

import importlib
from typing import TYPE_CHECKING, Any

from .models import (
    MNO,
    DeepONetC,
    Exact,
    KernelMNO,
    Mean,
    MIONet,
    ModalMNO,
    Morphed,
    Rollout,
    SeparableMNO,
    SpectralMNO,
    Surrogate,
    Wrapper,
    load,
    save,
)
from .ops import backend
from .schema import Quantity, Schema

if TYPE_CHECKING:
    from . import analysis, problems, theory
    from .analysis import (
        evaluate,
        export,
        invert,
        predict,
        predict_band,
        read_for,
        sensitivity,
        suggest,
        unsupported,
    )
    from .data import Dataset, load_data, save_data
    from .training import Physics, calibrate, fit, set_support

__all__ = [
    "MNO",
    "Dataset",
    "DeepONetC",
    "Exact",
    "KernelMNO",
    "MIONet",
    "Mean",
    "ModalMNO",
    "Morphed",
    "Physics",
    "Quantity",
    "Rollout",
    "Schema",
    "SeparableMNO",
    "SpectralMNO",
    "Surrogate",
    "Wrapper",
    "analysis",
    "backend",
    "calibrate",
    "evaluate",
    "export",
    "fit",
    "invert",
    "load",
    "load_data",
    "predict",
    "predict_band",
    "problems",
    "read_for",
    "save",
    "save_data",
    "sensitivity",
    "set_support",
    "suggest",
    "theory",
    "unsupported",
]

# These load at their first use, so that a program that wants only the models imports no more.
_ON_DEMAND = {
    "analysis": (
        "evaluate",
        "export",
        "invert",
        "predict",
        "predict_band",
        "read_for",
        "sensitivity",
        "suggest",
        "unsupported",
    ),
    "data": ("Dataset", "load_data", "save_data"),
    "problems": (),
    "theory": (),
    "training": ("Physics", "calibrate", "fit", "set_support"),
}


def __getattr__(name: str) -> Any:
    for package, names in _ON_DEMAND.items():
        if name == package or name in names:
            module = importlib.import_module(f"{__name__}.{package}")
            return module if name == package else getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_ON_DEMAND})
