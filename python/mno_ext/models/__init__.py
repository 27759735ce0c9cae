"""The four models, their scaling and their file."""

from .architectures import MNO, MODELS, DeepONetC, MIONet, SeparableMNO
from .base import OperatorModel
from .check import CheckResult, self_check
from .networks import MLP, ConvBranch
from .scaling import Affine, Scaling
from .storage import load, save

__all__ = [
    "MLP",
    "MNO",
    "MODELS",
    "Affine",
    "CheckResult",
    "ConvBranch",
    "DeepONetC",
    "MIONet",
    "OperatorModel",
    "Scaling",
    "SeparableMNO",
    "load",
    "save",
    "self_check",
]
