"""The surrogate interface, the architectures, their scaling and their file."""

from .agreement import CheckResult, self_check
from .architectures import MODELS
from .deeponet import DeepONetC
from .exact import Exact
from .kernel.model import KernelMNO
from .mean import Mean
from .mionet import MIONet
from .mno import MNO
from .modal import ModalMNO
from .morphed import Morphed
from .networks import MLP, ConvBranch
from .one_sample import routes  # noqa: F401 (it registers them)
from .operator_model import OperatorModel
from .records import Bands, Seen, TaskStatistics
from .rollout import Rollout
from .scaling import Affine, OutputScale, Radial, Scaling, choose_knees, warp
from .separable import SeparableMNO
from .spectral import SpectralMNO
from .statistics import measure_tasks
from .storage import load, save
from .support.record import Support
from .surrogate import Surrogate
from .wrapper import Wrapper

__all__ = [
    "MLP",
    "MNO",
    "MODELS",
    "Affine",
    "Bands",
    "CheckResult",
    "ConvBranch",
    "DeepONetC",
    "Exact",
    "KernelMNO",
    "MIONet",
    "Mean",
    "ModalMNO",
    "Morphed",
    "OperatorModel",
    "OutputScale",
    "Radial",
    "Rollout",
    "Scaling",
    "Seen",
    "SeparableMNO",
    "SpectralMNO",
    "Support",
    "Surrogate",
    "TaskStatistics",
    "Wrapper",
    "choose_knees",
    "load",
    "measure_tasks",
    "save",
    "self_check",
    "warp",
]
