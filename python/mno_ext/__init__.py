"""Multiple Neural Operators: learn a whole family of operators G[alpha][u](x)."""

from . import theory
from .analysis import evaluate, predict
from .data import Dataset, load_data, save_data
from .models import MNO, DeepONetC, MIONet, SeparableMNO, load, save
from .ops import backend
from .training import fit

__all__ = [
    "MNO",
    "Dataset",
    "DeepONetC",
    "MIONet",
    "SeparableMNO",
    "backend",
    "evaluate",
    "fit",
    "load",
    "load_data",
    "predict",
    "save",
    "save_data",
    "theory",
]
