"""neuraloperator's Fourier neural operator, for bench/accuracy.py.

It gets scaled inputs and outputs, `alpha` as further channels, a rate that warms up and then
follows a cosine of the clock, and the relative L2 error as its loss. It trains on the whole file.
Axes of the output that the input lacks, such as time, become output channels.
"""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import scipy.fft
import torch
from neuralop.models import FNO
from timing import now
from torch import Tensor

import mno_ext as mno
from mno_ext.training.soap import Soap


class Size(NamedTuple):
    modes: int  # along each axis
    width: int
    batch: int


SIZES = {1: Size(32, 32, 16), 2: Size(16, 16, 8), 3: Size(8, 16, 8)}  # by the number of axes
LAYERS, RATE, WARM_UP_STEPS = 4, 0.01, 30
WEIGHT_DECAY = {"adamw": 1e-4, "soap": 0.01}
PADDING = 2  # the least number of points added to a bounded axis


def read(path: Path) -> tuple[Tensor, Tensor]:
    """A data file's inputs and outputs, each `(samples, channels, *grid)`."""
    data = mno.load_data(path)
    alpha, u, x, y, mask = data.block(0, len(data))
    grid = data.u_shape or ()
    on_grid = u is not None and all(each.sensors for each in data.schema.u)
    if not (len(grid) in SIZES and on_grid and x.ndim == 2 and mask is None):
        raise ValueError(f"{path}: the FNO needs u and y on one full grid; see u_shape")
    axes = x[: math.prod(grid), -len(grid) :].T.reshape(-1, *grid)
    for field in data.schema.u:
        for at, axis in zip(field.sensors.values(), axes, strict=True):
            if len(x) % axis.numel() or not torch.allclose(axis, torch.tensor(at).to(axis)):
                raise ValueError(f"{path}: the FNO needs the sensors of u at the last axes of x")

    channels = [u.reshape(len(u), -1, *grid)]
    for quantity, columns in data.schema.spans("alpha"):
        if quantity.is_field and quantity.grid != grid:
            raise ValueError(f"{path}: the FNO needs a field in alpha on the grid of u")
        shape = grid if quantity.is_field else [1] * len(grid)
        channels.append(alpha[:, columns].reshape(len(u), -1, *shape).expand(-1, -1, *grid))
    y = y.reshape(len(y), len(x), -1).mT.reshape(len(y), -1, *grid)
    return torch.cat(channels, 1).float(), y.float()


def is_bounded(fields: Tensor, axis: int) -> bool:
    """Whether some channel bends much more where the ends of `axis` meet than it does elsewhere."""
    bends = fields.roll(1, axis) - 2 * fields + fields.roll(-1, axis)
    sizes = bends.movedim(axis, 2).abs().transpose(0, 2).flatten(2).mean(2)  # (position, channel)
    return bool((sizes[[0, -1]].mean(0) > 2 * sizes[1:-1].mean(0)).any())


def relative_errors(prediction: Tensor, truth: Tensor) -> Tensor:
    return (prediction - truth).flatten(1).norm(dim=1) / truth.flatten(1).norm(dim=1)


def stepper(optimiser: str, parameters: list[Tensor]) -> Callable[[float], None]:
    """A function of the rate, which applies the gradients and clears them."""

    def real(tensor: Tensor) -> Tensor:
        return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).squeeze()

    # SOAP and the fused AdamW take only real tensors. These views share the weights' memory.
    views = [torch.atleast_1d(real(each.detach())) for each in parameters]
    if optimiser == "soap":
        apply = Soap(views, betas=(0.9, 0.95), weight_decay=WEIGHT_DECAY[optimiser]).step
    else:
        adamw = torch.optim.AdamW(views, weight_decay=WEIGHT_DECAY[optimiser], fused=True)

        def apply(rate: float) -> None:
            adamw.param_groups[0]["lr"] = rate
            adamw.step()

    def step(rate: float) -> None:
        for view, parameter in zip(views, parameters, strict=True):
            view.grad = real(parameter.grad.resolve_conj()).reshape(view.shape).contiguous()
            parameter.grad = None
        apply(rate)

    return step


def train(optimiser: str, inputs: Tensor, y: Tensor, seconds: float) -> Callable[[Tensor], Tensor]:
    torch.manual_seed(0)
    start, grid = now(), y.shape[2:]
    axes = range(2, y.ndim)
    (in_std, in_mean), (y_std, y_mean) = (
        torch.std_mean(each, [0, *axes], keepdim=True) for each in (inputs, y)
    )
    in_std = in_std.where(in_std > 0, 1)
    # The library's own padding is the same at both ends, so an odd length stays odd and slow.
    padded = [
        scipy.fft.next_fast_len(points + PADDING, real=True)
        if any(is_bounded(each[:1000], axis) for each in (inputs, y))
        else points
        for axis, points in zip(axes, grid, strict=True)
    ]
    margins = [m for new, old in zip(padded[::-1], grid[::-1], strict=True) for m in (0, new - old)]
    size = SIZES[len(grid)]
    network = FNO(
        n_modes=tuple(min(size.modes, points) for points in grid),
        in_channels=inputs.shape[1],
        out_channels=y.shape[1],
        hidden_channels=size.width,
        n_layers=LAYERS,
    )

    def predict(batch: Tensor) -> Tensor:
        outputs = network(torch.nn.functional.pad((batch - in_mean) / in_std, margins))
        return outputs[(..., *map(slice, grid))] * y_std + y_mean

    step, steps, batches = stepper(optimiser, list(network.parameters())), 0, []
    while (spent := (now() - start) / seconds) < 1:
        batches = batches or list(torch.randperm(len(y)).split(size.batch))
        rows = batches.pop()
        relative_errors(predict(inputs[rows]), y[rows]).mean().backward()
        steps += 1
        step(RATE * min(1, steps / WARM_UP_STEPS) * (1 + math.cos(math.pi * spent)) / 2)
    print(f"FNO with {optimiser}: {steps:,} steps on a grid of {padded}", file=sys.stderr)
    return predict


def errors(optimiser: str, files: list[Path], seconds: float) -> list[float]:
    """Train on the first file, and return the mean relative L2 error on each of the others."""
    torch.set_flush_denormal(True)  # as our kernels do
    torch.optim.AdamW([torch.zeros(1)]).step()  # its slow first import is start-up, not training
    predict = train(optimiser, *read(files[0]), seconds)
    with torch.no_grad():
        return [
            float(relative_errors(torch.cat([predict(b) for b in inputs.split(32)]), y).mean())
            for inputs, y in map(read, files[1:])
        ]
