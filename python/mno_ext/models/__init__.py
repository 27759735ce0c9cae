"""The four models, their scaling and their file."""

from .agreement import CheckResult, self_check
from .architectures import MNO, MODELS, DeepONetC, MIONet, SeparableMNO
from .base import OperatorModel
from .networks import MLP, ConvBranch
from .records import Bands, Seen, TaskStatistics
from .scaling import Affine, Scaling, choose_knees, warp
from .statistics import measure_tasks
from .storage import load, save

__all__ = [
    "MLP",
    "MNO",
    "MODELS",
    "Affine",
    "Bands",
    "CheckResult",
    "ConvBranch",
    "DeepONetC",
    "MIONet",
    "OperatorModel",
    "Scaling",
    "Seen",
    "SeparableMNO",
    "TaskStatistics",
    "choose_knees",
    "load",
    "measure_tasks",
    "save",
    "self_check",
    "warp",
]
