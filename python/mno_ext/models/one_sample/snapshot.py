"""A model at fixed points, as it was at one moment."""

import copy
import reprlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import calls
from . import memory


class Snapshot:
    """What `Surrogate.at` returns. Its model is its own, so no call looks for changes."""

    def __init__(self, model: Any, x: Any) -> None:
        self._device = model._like().device
        x = calls.check_tensor("x", self._tensor("x", x), self._device)
        if x.ndim != 2 or x.shape[1] != model.x_dim:
            raise ValueError(f"x must have shape (J, {model.x_dim}), got {tuple(x.shape)}")
        with torch.inference_mode(False):  # or no later call could be differentiated
            self._x = x.detach().clone(memory_format=torch.contiguous_format)
            self._model = copy.deepcopy(model).requires_grad_(False).eval()
        memory.freeze(self._model)

    def __call__(self, alpha: Any, u: Any) -> Any:
        """The outputs (..., J) or (..., J, C): a tensor if alpha or u is one, or else an array."""
        y = self._model(self._tensor("alpha", alpha), self._tensor("u", u), self._x)
        return y if isinstance(alpha, Tensor) or isinstance(u, Tensor) else y.numpy(force=True)

    def _tensor(self, name: str, values: Any) -> Any:
        if values is None or isinstance(values, Tensor):
            return values
        array = np.array(values, order="C")  # a copy, which can be written and has plain strides
        if array.dtype.kind != "f":
            if array.dtype.kind not in "iub":
                raise TypeError(f"{name} must hold real numbers, got {reprlib.repr(values)}")
            array = array.astype(float)
        elif not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder())
        if isinstance(values, np.ma.MaskedArray):  # as netCDF gives; it hides a fill value
            array[np.ma.getmaskarray(values)] = np.nan
        tensor = torch.from_numpy(array)
        return tensor if self._device.type == "cpu" else tensor.to(self._device)
