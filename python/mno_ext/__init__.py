"""Multiple Neural Operators: learn a whole family of operators G[alpha][u](x)."""

from . import analysis, problems, theory
from .analysis import evaluate, export, invert, predict, predict_band
from .data import Dataset, load_data, save_data
from .models import MNO, DeepONetC, MIONet, SeparableMNO, load, save
from .ops import backend
from .training import Physics, calibrate, fit

__all__ = [
    "MNO",
    "Dataset",
    "DeepONetC",
    "MIONet",
    "Physics",
    "SeparableMNO",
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
    "save",
    "save_data",
    "theory",
]
