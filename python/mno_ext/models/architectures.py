"""The architectures that `fit` and the model file know by name."""

from .deeponet import DeepONetC
from .mionet import MIONet
from .mno import MNO
from .operator_model import OperatorModel
from .separable import SeparableMNO

MODELS: dict[str, type[OperatorModel]] = {
    "separable": SeparableMNO,
    "mno": MNO,
    "deeponet": DeepONetC,
    "mionet": MIONet,
}
