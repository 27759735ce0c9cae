"""Multiple Neural Operators: learn a whole family of operators G[alpha][u](x)."""

from .models import MNO, DeepONetC, MIONet, SeparableMNO, load, save
from .ops import backend

__all__ = ["MNO", "DeepONetC", "MIONet", "SeparableMNO", "backend", "load", "save"]
