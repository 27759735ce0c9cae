"""Arguments for `spectral_layers`, and a comparison with the float64 reference."""

import torch

import mno_ext as mno
from mno_ext.ops import spectral_layers


def arguments(grid=(4, 6), samples=2, channels=3, hidden=5, layers=2, rank=2):
    """The multipliers are not Hermitian anywhere."""
    modes = *grid[:-1], grid[-1] // 2 + 1
    return [
        torch.randn(samples, *grid, channels),
        torch.randn(samples, layers, rank),
        torch.randn(layers, rank, *modes, 2, channels) * 0.4,
        torch.randn(samples, layers, 2 * hidden),
        torch.randn(layers, 2 * hidden, 2 * channels) * 0.5 / max(channels, 1) ** 0.5,
        torch.randn(layers, channels, hidden) * 0.4 / max(hidden, 1) ** 0.5,
    ]


def results(tensors, function=spectral_layers):
    """The output, and the six gradients of a weighted sum of it."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = function(*leaves)
    weights = torch.arange(y.numel(), dtype=torch.float64).square().cos().view(y.shape).to(y)
    return [y.detach(), *torch.autograd.grad(y, leaves, weights)]


def assert_matches(tensors, tolerance=1e-5, device="cpu", function=spectral_layers):
    with mno.backend("reference"):
        expected = results([tensor.double() for tensor in tensors])
    tensors = [tensor.to(device) for tensor in tensors]
    found = results(tensors, function)
    names = "y", "h", "tasks", "multipliers", "shifts", "up", "down"
    for name, a, b in zip(names, found, expected, strict=True):
        # A lone entry may cancel to nearly nothing, so small norms count as one.
        assert a.shape == b.shape, name
        assert (a.cpu() - b).norm() <= tolerance * b.norm().clamp(min=1), name
    return found
