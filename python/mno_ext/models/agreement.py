"""Compares the kernels on this machine with the float64 reference."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..ops import choice, libraries
from .architectures import MODELS
from .operator_model import OperatorModel

# The largest relative error in an output or a gradient, for each precision of the products.
TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "bf16": 1e-1}


class CheckResult(NamedTuple):
    backend: str
    model: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def _results(model: OperatorModel, alpha: Tensor, u: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
    like = next(model.parameters())
    inputs = [tensor.to(like).requires_grad_() for tensor in (alpha.clone(), u.clone(), x.clone())]
    loss = model(*inputs, target=y.to(like))
    found = [model(*inputs), loss, *torch.autograd.grad(loss, [*inputs, *model.parameters()])]
    return [tensor.detach().cpu().double() for tensor in found]


def _error(model: OperatorModel, device: torch.device) -> float:
    errors = []
    alpha, u, y = torch.randn(3, 1, 5), torch.randn(3, 4, 19), torch.randn(3, 4, 150, 2)
    for x in (torch.rand(150, 2), torch.rand(3, 4, 150, 2)):
        with ops.backend("reference"):
            expected = _results(copy.deepcopy(model).double(), alpha, u, x, y)
        with ops.backend("native"):
            found = _results(copy.deepcopy(model).to(device), alpha, u, x, y)
        errors += [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
    return float(torch.stack(errors).max())


def _spectral_error(device: torch.device) -> float:
    shapes = (3, 12, 10, 19), (3, 2, 2), (2, 2, 12, 6, 2, 19), (3, 2, 42), (2, 42, 38), (2, 19, 21)
    scales = 1, 1, 0.5, 1, 0.1, 0.1
    tensors = [scale * torch.randn(shape) for scale, shape in zip(scales, shapes, strict=True)]
    upstream = torch.randn(shapes[0])

    def results(backend: str, like: Tensor) -> list[Tensor]:
        leaves = [tensor.to(like).detach().requires_grad_() for tensor in tensors]
        with ops.backend(backend):
            y = ops.spectral_layers(*leaves)
            found = y, *torch.autograd.grad(y, leaves, upstream.to(like))
        return [tensor.detach().cpu().double() for tensor in found]

    found, expected = (
        results("native", upstream.to(device)),
        results("reference", upstream.double()),
    )
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
    return float(torch.stack(errors).max())


def self_check() -> list[CheckResult]:
    """Outputs, loss and gradients of every model, on every device that has kernels."""
    devices = [torch.device("cpu")]
    devices += [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    results = []
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        models = {
            name: kind(5, 19, 2, (7, 11, 13)[: kind.rank_counts[-1]], 50, 3, "gelu", 2, channels=2)
            for name, kind in MODELS.items()
        }
        models["separable, sparse"] = models["separable"].pruned(0.3)
        for device in devices:
            try:
                libraries.library(device)
            except libraries.Unavailable:
                continue
            tolerance = TOLERANCES[choice.precision(device)]
            for name, model in models.items():
                results.append(CheckResult(str(device), name, _error(model, device), tolerance))
            error = _spectral_error(device)
            results.append(CheckResult(str(device), "spectral layers", error, tolerance))
    return results
