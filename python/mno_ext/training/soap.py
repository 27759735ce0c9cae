"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of Shampoo's factors.

A fused training step takes a few milliseconds, so the optimiser's own time matters. This one
keeps the momentum and the factors rotated, and updates the factors only every few steps. In
float32 on a CPU a step is one call of csrc/cpu/soap.cpp, which also finds the new bases of small
tensors; elsewhere tensors of equal shape are batched.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from mno_ext.ops import choice, libraries, matmul

# Longer axes are not rotated: a refresh costs the cube of the length.
MAX_ROTATED_AXIS = 512
# Up to this length, finding a new basis costs less than torch's calls for it do.
MAX_NATIVE_BASIS = 64
# Relative to a factor's mean eigenvalue; keeps the whitening from blowing up rounding errors.
DAMPING = 1e-4


def _around(stack: Tensor, axis: int) -> Tensor:
    """View (G, ...) as (G, before, size, after) around `axis`."""
    return stack.view(len(stack), math.prod(stack.shape[1:axis]), stack.shape[axis], -1)


def _multiply(stack: Tensor, matrices: Tensor, axis: int) -> Tensor:
    """Contract `axis` of each of G tensors with the rows of its own matrix, without copies."""
    view = _around(stack, axis)
    if view.shape[3] == 1:
        return matmul(view[..., 0], matrices).view(stack.shape)
    return matmul(matrices.mT[:, None], view).view(stack.shape)


def _gram(stack: Tensor, axis: int) -> Tensor:
    """(G, size, size): the products of the slices along `axis`."""
    rows = _around(stack, axis).transpose(1, 2).flatten(2)
    return matmul(rows, rows.mT)


class _Stack:
    """The state of G parameters of one shape, as tensors (G, ...).

    Each factor is held in its own basis, so its diagonal estimates its eigenvalues.
    """

    def __init__(self, like: Tensor, count: int, shape: tuple[int, ...]) -> None:
        self.gradient, self.update, self.mean, self.square = like.new_zeros(4, count, *shape)
        self.factors = {
            axis: like.new_zeros(count, size, size)
            for axis, size in enumerate(shape, start=1)
            if len(shape) > 1 and 1 < size <= MAX_ROTATED_AXIS
        }
        self.bases = {axis: torch.zeros_like(factor) for axis, factor in self.factors.items()}
        self.small = all(shape[axis - 1] <= MAX_NATIVE_BASIS for axis in self.factors)

    def operands(self) -> tuple[Any, ...]:
        """A `Stack` of csrc/cpu/bindings.cpp. The state only ever changes in place."""
        axes = range(1, self.mean.ndim)
        factors, bases = (list(map(part.get, axes)) for part in (self.factors, self.bases))
        return self.mean, self.square, factors, bases, self.small

    def rotate(self, stack: Tensor, back: bool = False) -> Tensor:
        for axis, basis in self.bases.items():
            stack = _multiply(stack, basis.mT if back else basis, axis)
        return stack

    def start(self, decay: float) -> None:
        for axis, factor in self.factors.items():
            # eigh raises on NaN; a diverged run is reported from its loss instead.
            gram = _gram(self.gradient, axis).nan_to_num(0, 0, 0)
            values, vectors = torch.linalg.eigh(gram.double())
            self.bases[axis].copy_(vectors.flip(-1))
            factor.copy_(torch.diag_embed((1 - decay) * values.flip(-1)))

    def update_factors(self, rotated: Tensor, decay: float) -> None:
        """From the rotated gradient, whitened along the other axes.

        Shampoo's plain products let the few large directions of one axis decide the basis of
        the others.
        """
        weights = {}
        for axis, factor in self.factors.items():
            values = factor.diagonal(dim1=1, dim2=2).abs()
            values = values / values.mean(1, keepdim=True).clamp(min=1e-30)
            weights[axis] = (values + DAMPING).rsqrt()[:, None, :, None]
        for axis, factor in self.factors.items():
            whitened = rotated
            for other in sorted(weights.keys() - {axis}):
                whitened = (_around(whitened, other) * weights[other]).view(whitened.shape)
            factor.lerp_(_gram(whitened, axis), 1 - decay)

    def refresh_bases(self) -> None:
        """One step of orthogonal iteration, carrying Adam's moments over to the new bases."""
        for axis, factor in self.factors.items():
            order = factor.diagonal(dim1=1, dim2=2).argsort(descending=True, stable=True)
            turn = torch.linalg.qr(factor.gather(2, order[:, None].expand_as(factor))).Q
            self.bases[axis].copy_(matmul(self.bases[axis], turn))
            factor.copy_(matmul(turn.mT, matmul(factor, turn)))
            self.mean.copy_(_multiply(self.mean, turn, axis))
            square = _around(self.square, axis)
            square.copy_(square.gather(2, order[:, None, :, None].expand_as(square)))


class Soap:
    """Updates parameters of one dtype and device. Vectors get plain Adam and no weight decay.

    `subspaces` maps a weight (out, in) to a matrix B (in, r). The weight then moves as W B^T would
    if W (out, r) were the parameter. A parameter in `stacked` moves as its slices along the first
    axis would if each were a parameter, and costs much less.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        *,
        subspaces: Mapping[Tensor, Tensor] | None = None,
        stacked: Iterable[Tensor] = (),
        betas: tuple[float, float] = (0.9, 0.9),
        weight_decay: float = 0.0,
        eps: float = 1e-11,
        factors_every: int = 4,
        bases_every: int = 20,
    ) -> None:
        self.betas, self.weight_decay, self.eps = betas, weight_decay, eps
        self.factors_every, self.bases_every = factors_every, bases_every
        self.steps = 0

        subspaces = subspaces or {}
        by_shape: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        listed, whole = set(stacked), []
        for parameter in parameters:
            if parameter in listed:
                whole.append(parameter)
                continue
            basis = subspaces.get(parameter)
            shape = parameter.shape if basis is None else (len(parameter), basis.shape[1])
            by_shape[tuple(shape)].append(parameter)
        self.parameters = [parameter for group in by_shape.values() for parameter in group]
        self.matrices = [parameter for parameter in self.parameters if parameter.ndim > 1]
        self.matrices += [parameter for parameter in whole if parameter.ndim > 2]
        self.parameters += whole
        self.subspaces = {
            i: subspaces[p].contiguous() for i, p in enumerate(self.parameters) if p in subspaces
        }
        self.stacks = [_Stack(group[0], len(group), shape) for shape, group in by_shape.items()]
        self.slots = [slot for stack in self.stacks for slot in stack.gradient]
        self.stacks += [_Stack(each, len(each), tuple(each.shape[1:])) for each in whole]
        self.slots += [stack.gradient for stack in self.stacks[len(by_shape) :]]
        self._groups = len(by_shape)
        self._operands = [stack.operands() for stack in self.stacks]
        self.has_kernel = all(
            p.is_cpu and p.dtype == torch.float32 and p.is_contiguous() and p.numel()
            for p in self.parameters
        )

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"steps": self.steps}
        for index, stack in enumerate(self.stacks):
            state[str(index)] = (
                {"mean": stack.mean, "square": stack.square}
                | {f"factor{axis}": factor for axis, factor in stack.factors.items()}
                | {f"basis{axis}": basis for axis, basis in stack.bases.items()}
            )
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up the state of an optimiser that has made at least one step."""
        self.steps = state["steps"]
        for index, stack in enumerate(self.stacks):
            saved = state[str(index)]
            stack.mean.copy_(saved["mean"])
            stack.square.copy_(saved["square"])
            for axis, factor in stack.factors.items():
                factor.copy_(saved[f"factor{axis}"])
                stack.bases[axis].copy_(saved[f"basis{axis}"])

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Apply the parameters' gradients, and clear them."""
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        fused = self.has_kernel and self.steps and choice.chosen_backend() != "reference"
        refresh = self.steps > 0 and self.steps % self.bases_every == 0
        for stack in self.stacks if refresh else ():
            if not (fused and stack.small):
                stack.refresh_bases()
        due = self.steps % self.factors_every == 0
        decay = self.betas[1] ** self.factors_every if due else 1.0
        shrink = 1 - self.factors_every * rate * self.weight_decay if due else 1.0
        self.steps += 1
        if fused:
            self._kernel_step(gradients, rate, decay, shrink, refresh)
        else:
            self._torch_step(gradients, rate, decay, shrink)

    def _kernel_step(
        self, gradients: list[Tensor], rate: float, decay: float, shrink: float, refresh: bool
    ) -> None:
        like = self.parameters[0]
        libraries.library(like.device).soap(
            (like, 0, 0, torch.get_num_threads()),
            self._operands,
            self.parameters,
            [gradient.contiguous() for gradient in gradients],
            [self.subspaces.get(index) for index in range(len(gradients))],
            *(rate, *self.betas, self.eps, self.steps, 1 - decay, DAMPING, shrink, refresh),
        )
        torch.autograd.graph.increment_version(self.parameters)

    def _torch_step(
        self, gradients: list[Tensor], rate: float, decay: float, shrink: float
    ) -> None:
        for index, basis in self.subspaces.items():
            gradients[index] = gradients[index] @ basis
        torch._foreach_copy_(self.slots, gradients)
        rotated = []
        for stack in self.stacks:
            if self.steps == 1:
                stack.start(decay)
            rotated.append(stack.rotate(stack.gradient))
            if decay < 1:
                stack.update_factors(rotated[-1], decay)

        self._adam(rotated, rate)
        stacks = [stack.rotate(stack.update, back=True) for stack in self.stacks]
        updates = [row for rows in stacks[: self._groups] for row in rows] + stacks[self._groups :]
        for index, basis in self.subspaces.items():
            updates[index] = updates[index] @ basis.T
        if shrink != 1 and self.matrices:
            torch._foreach_mul_(self.matrices, shrink)
        torch._foreach_add_(self.parameters, updates)

    def _adam(self, gradients: list[Tensor], rate: float) -> None:
        """Leave Adam's step in each stack's `update`, by taking it from zero."""
        updates = [stack.update for stack in self.stacks]
        torch._foreach_zero_(updates)
        steps = updates[0].new_full((), self.steps, dtype=torch.float32)
        torch._fused_adam_(
            updates,
            gradients,
            [stack.mean for stack in self.stacks],
            [stack.square for stack in self.stacks],
            [],
            [steps] * len(updates),
            lr=rate,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=0.0,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
        )
